"""Optimizers that train one model on many peers."""

from zswarm.optim.diloco import DiLoCo
from zswarm.optim.optimizer import Optimizer

__all__ = ["DiLoCo", "Optimizer"]

"""Optimizers that train one model on many peers."""

from zswarm.optim.data.loader import DataLoader
from zswarm.optim.diloco import DiLoCo
from zswarm.optim.optimizer import Optimizer
from zswarm.optim.sparseloco import SparseLoCo

__all__ = ["DataLoader", "DiLoCo", "Optimizer", "SparseLoCo"]

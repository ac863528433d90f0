"""Refuses a framework's gradient clipping where it would clip the wrong gradient."""

from __future__ import annotations

from zswarm.errors import ConfigError
from zswarm.optim.base import SwarmOptimizer


def require_no_clipping(optimizer: SwarmOptimizer, setting: str, value: float | None) -> None:
    """Raise `ConfigError` if the training method does not let a framework clip each batch."""
    if value and value > 0 and (advice := optimizer.algorithm.clipping_advice(value)):
        raise ConfigError(f"{setting} is {value:g}, {advice}")

"""Refuses a framework's gradient clipping where it would clip the wrong gradient."""

from __future__ import annotations

from zswarm.errors import ConfigError
from zswarm.optim import Optimizer
from zswarm.optim.base import SwarmOptimizer


def require_no_clipping(optimizer: SwarmOptimizer, setting: str, value: float | None) -> None:
    """Raise `ConfigError` if the framework's `setting` would clip an `Optimizer`'s local batches.

    DiLoCo's local steps are ordinary ones, so a framework may clip those.
    """
    if value and value > 0 and isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"{setting} is {value:g}, which would clip each local batch and not the global "
            f"gradient. Set it to 0, and pass max_grad_norm={value:g} to zswarm.Optimizer."
        )

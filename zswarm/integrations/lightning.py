"""A Lightning callback that stops, saves and logs by the run's global steps."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.integrations.clipping import require_no_clipping
from zswarm.optim.base import SwarmOptimizer


class SwarmCallback(Callback):
    """Makes a Lightning `Trainer` count the run's global steps, not this peer's batches.

    Pass it in the Trainer's `callbacks`, with a module whose configure_optimizers() returns a
    zswarm optimizer. Whatever the module logs has the global step as its step, and the loss goes to
    the dashboard.

    Args:
        max_steps: The global step at which training stops.
        save_every: Write `step-N.ckpt` after each such number of global steps, and at the end.
        dirpath: Where to write. By default the Trainer's `default_root_dir`.

    Raises:
        ConfigError: An argument is wrong. Also when training starts, if there is no zswarm
            optimizer, if the Trainer has a `max_steps` of its own, or if it clips the gradients of
            a `zswarm.Optimizer`.
    """

    def __init__(
        self,
        max_steps: int,
        *,
        save_every: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        if tuple(map(int, re.findall("[0-9]+", lightning.__version__)[:3])) < (2, 5, 2):
            warnings.warn(
                f"Lightning {lightning.__version__} may resume at another batch than the one that "
                "it saved at, and log steps as floats. zswarm supports 2.5.2 and later.",
                stacklevel=2,
            )
        self.max_steps = arguments.whole("max_steps", max_steps, 1, 2**59)
        if save_every is not None:
            save_every = arguments.whole("save_every", save_every, 1, 2**59)
        self.save_every, self.dirpath = save_every, dirpath
        self._step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = _optimizer_of(trainer)
        if trainer.max_steps != -1:
            raise ConfigError(
                "the Trainer's max_steps counts only this peer's batches: leave it out, and let "
                "SwarmCallback's max_steps end the training"
            )
        require_no_clipping(optimizer, "the Trainer's gradient_clip_val", trainer.gradient_clip_val)
        self._step = optimizer.local_epoch
        trainer.should_stop |= self._step >= self.max_steps

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        optimizer = _optimizer_of(trainer)
        before, self._step = self._step, optimizer.local_epoch
        self._log_step(pl_module)
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            # Lightning has divided the loss by the number of batches that it accumulates.
            optimizer.report(loss=outputs["loss"] * trainer.accumulate_grad_batches)
        done = self._step >= self.max_steps
        trainer.should_stop |= done
        # A peer that catches up passes several steps at once, and any of them may be due.
        if self.save_every and (done or self._step // self.save_every > before // self.save_every):
            folder = self.dirpath or trainer.default_root_dir
            trainer.save_checkpoint(os.path.join(folder, f"step-{self._step}.ckpt"))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_step(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_step(pl_module)

    def _log_step(self, module: LightningModule) -> None:
        """Loggers take a metric of this name as the position of all the others."""
        if module.trainer.loggers:
            module.log("step", float(self._step), batch_size=1, sync_dist=False)


def _optimizer_of(trainer: Trainer) -> SwarmOptimizer:
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, SwarmOptimizer):
            return optimizer
    raise ConfigError("configure_optimizers() must return a zswarm.Optimizer or zswarm.DiLoCo")

"""A Lightning callback that stops, saves and logs by the run's global steps and epochs."""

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
from zswarm.integrations.epochs import EpochPasses, shared_loader
from zswarm.optim import DataLoader
from zswarm.optim.base import SwarmOptimizer


class SwarmCallback(Callback):
    """Makes a Lightning `Trainer` count the run's global steps and epochs, not this peer's.

    Pass it in the Trainer's `callbacks`, with a module whose configure_optimizers() returns a
    zswarm optimizer. Whatever the module logs has the global step as its step, and the loss goes to
    the dashboard.

    Args:
        max_steps: The global step with which the run ends. None takes the Trainer's `max_steps` and
            `max_epochs` as those of the run.
        save_every: Write `step-N.ckpt` after each such number of global steps, and at the end.
        dirpath: Where to write. By default the Trainer's `default_root_dir`.
        exact_epochs: Whether the peers share one dataset through a `zswarm.DataLoader`, so that
            each sample counts once an epoch. By default they do if the run has `max_epochs`.
        seed: Of the order of those epochs. All peers must have the same.

    Raises:
        ConfigError: An argument is wrong. Also when training starts: if there is no zswarm
            optimizer, if both this and the Trainer have a `max_steps`, if the Trainer clips the
            gradients of a `zswarm.Optimizer`, or if the data cannot have exact epochs.
    """

    def __init__(
        self,
        max_steps: int | None = None,
        *,
        save_every: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        exact_epochs: bool | None = None,
        seed: int = 0,
    ) -> None:
        if tuple(map(int, re.findall("[0-9]+", lightning.__version__)[:3])) < (2, 5, 2):
            warnings.warn(
                f"Lightning {lightning.__version__} may resume at another batch than the one that "
                "it saved at, and log steps as floats. zswarm supports 2.5.2 and later.",
                stacklevel=2,
            )
        if max_steps is not None:
            max_steps = arguments.whole("max_steps", max_steps, 1, 2**59)
        if save_every is not None:
            save_every = arguments.whole("save_every", save_every, 1, 2**59)
        if exact_epochs is not None:
            arguments.flag("exact_epochs", exact_epochs)
        self.max_steps, self.save_every, self.dirpath = max_steps, save_every, dirpath
        self.exact_epochs, self.seed = exact_epochs, arguments.whole("seed", seed, 0, 2**63 - 1)
        self._step = 0
        self._ended = False
        self._passes: EpochPasses | None = None  # the data, if the peers share its epochs
        self._trainers_max_steps = -1  # taken from it for the time of fit()
        self._trainers_minima: tuple[int | None, int | None] | None = None  # epochs and steps, too

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = _optimizer_of(trainer)
        if trainer.max_steps != -1 and self.max_steps is not None:
            raise ConfigError(
                "the Trainer's max_steps counts only this peer's batches while SwarmCallback has "
                "one of its own: leave one of them out"
            )
        require_no_clipping(optimizer, "the Trainer's gradient_clip_val", trainer.gradient_clip_val)
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
        by_epochs = self.max_steps is None and epochs is not None
        exact = by_epochs if self.exact_epochs is None else self.exact_epochs
        if by_epochs and not exact:
            raise ConfigError("peers share no epochs: set max_epochs=-1, and a max_steps")
        if trainer.max_steps != -1:
            optimizer.max_steps = self._trainers_max_steps = trainer.max_steps
            trainer.fit_loop.epoch_loop.max_steps = -1
        elif self.max_steps is not None:
            optimizer.max_steps = self.max_steps
        self._supply_data(trainer, exact, epochs)

    def _supply_data(self, trainer: Trainer, exact: bool, epochs: int | None) -> None:
        """No hook can replace the loader that fit() was given, so this goes to where it is kept."""
        loop = trainer.fit_loop
        source: Any = loop._data_source

        def dataloader() -> Any:
            given = type(source).dataloader(source)
            if not (exact or isinstance(given, DataLoader)):
                return given
            _require_whole_epochs(trainer)
            accumulated = trainer.accumulate_grad_batches
            loader = shared_loader(_optimizer_of(trainer), given, epochs, self.seed, accumulated)
            loader.batches_per_step = accumulated
            self._passes = EpochPasses(loader)
            return self._passes

        source.dataloader = dataloader
        if exact:
            loop._combined_loader = None  # `estimated_stepping_batches` has set up the script's

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Give the Trainer its own settings back."""
        vars(trainer.fit_loop._data_source).pop("dataloader", None)
        if self._trainers_max_steps != -1:
            trainer.fit_loop.epoch_loop.max_steps = self._trainers_max_steps
        if self._trainers_minima is not None:
            loop = trainer.fit_loop
            loop.min_epochs, loop.epoch_loop.min_steps = self._trainers_minima
        self._passes, self._trainers_max_steps, self._trainers_minima = None, -1, None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = _optimizer_of(trainer)
        self._step, self._ended = optimizer.local_epoch, optimizer.finished
        self._stop_if_ended(trainer)

    def _stop_if_ended(self, trainer: Trainer) -> None:
        """Lightning would go on until its `min_epochs` and `min_steps`, which may never come."""
        trainer.should_stop |= self._ended
        if self._ended and self._trainers_minima is None:
            loop = trainer.fit_loop
            self._trainers_minima = loop.min_epochs, loop.epoch_loop.min_steps
            loop.min_epochs = loop.epoch_loop.min_steps = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._passes is not None:
            self._passes.begin_batch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            # Lightning has divided the loss by the number of batches that it accumulates.
            _optimizer_of(trainer).report(loss=outputs["loss"] * trainer.accumulate_grad_batches)
        self._follow_run(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt_epoch(trainer)

    def _adopt_epoch(self, trainer: Trainer) -> None:
        """Make `current_epoch` the run's. A late joiner or a slow peer has missed some."""
        if self._passes is not None:
            count = trainer.fit_loop.epoch_progress.current
            missed = self._passes.epoch - count.completed
            for name in ("ready", "started", "processed", "completed"):
                setattr(count, name, getattr(count, name) + missed)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ended_without_a_batch = _optimizer_of(trainer).finished and not self._ended
        self._follow_run(trainer)
        # The others may finish during a validation, and Lightning needs a batch for the next one.
        if ended_without_a_batch and trainer.enable_validation and trainer.val_dataloaders:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def _follow_run(self, trainer: Trainer) -> None:
        optimizer = _optimizer_of(trainer)
        before, self._step = self._step, optimizer.local_epoch
        ends, self._ended = optimizer.finished and not self._ended, optimizer.finished
        self._log_step(trainer.lightning_module)
        self._stop_if_ended(trainer)
        if ends:
            self._adopt_epoch(trainer)
        # A peer that catches up passes several steps at once, and any of them may be due.
        if self.save_every and (ends or self._step // self.save_every > before // self.save_every):
            folder = self.dirpath or trainer.default_root_dir
            trainer.save_checkpoint(os.path.join(folder, f"step-{self._step}.ckpt"))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_step(pl_module)

    def _log_step(self, module: LightningModule) -> None:
        """Loggers take a metric of this name as the position of all the others."""
        if module.trainer.loggers:
            module.log("step", float(self._step), batch_size=1, sync_dist=False)


def _require_whole_epochs(trainer: Any) -> None:
    limit = trainer.limit_train_batches
    limited = isinstance(limit, int) or limit != 1.0
    if limited or trainer.overfit_batches or trainer.reload_dataloaders_every_n_epochs:
        raise ConfigError(
            "exact epochs cover one whole dataset, so leave out limit_train_batches, fast_dev_run, "
            "overfit_batches and reload_dataloaders_every_n_epochs. To train on a part, pass a "
            "torch.utils.data.Subset."
        )


def _optimizer_of(trainer: Trainer) -> SwarmOptimizer:
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, SwarmOptimizer):
            return optimizer
    raise ConfigError("configure_optimizers() must return a zswarm.Optimizer, DiLoCo or SparseLoCo")

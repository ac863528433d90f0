"""A callback that makes the transformers `Trainer` count the run's global steps."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from transformers import (
    DefaultFlowCallback,
    Trainer,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    get_scheduler,
)

from zswarm.errors import ConfigError
from zswarm.integrations.clipping import require_no_clipping
from zswarm.optim.base import SwarmOptimizer

_ENDLESS = 10**12  # local steps


class SwarmCallback(DefaultFlowCallback):
    """Makes a transformers `Trainer` count the run's global steps, not this peer's batches.

    `max_steps`, `logging_steps`, `eval_steps`, `save_steps` and the learning rate's schedule then
    go by global step. Install it with `attach`:

        trainer = Trainer(model, args, train_dataset=data, optimizers=(opt, None))
        SwarmCallback.attach(trainer)
    """

    def __init__(self, optimizer: SwarmOptimizer) -> None:
        self._optimizer = optimizer
        self._step = 0
        self._began = self._logged = 0  # the Trainer's step at those times
        self._batches = self._batches_logged = 0

    @classmethod
    def attach(cls, trainer: Trainer) -> SwarmCallback:
        """Install the callback in place of the Trainer's `DefaultFlowCallback`.

        If the optimizer has no `batch_size_per_step` or no scheduler, it gets those of the Trainer.

        Args:
            trainer: A Trainer made with `optimizers=(opt, None)`, before `train()`.

        Returns:
            The callback.

        Raises:
            ConfigError: The Trainer has no zswarm optimizer or no `max_steps`, it clips the
                gradients of a `zswarm.Optimizer`, or transformers is too old.
        """
        args = trainer.args
        if not hasattr(trainer, "set_initial_training_values"):
            raise ConfigError("this release of transformers is too old: install 4.50 or later")
        optimizer: Any = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if not isinstance(optimizer, SwarmOptimizer):
            raise ConfigError("this Trainer has no zswarm optimizer: pass optimizers=(opt, None)")
        if args.max_steps <= 0:
            raise ConfigError("peers share no epochs: set max_steps, which counts global steps")
        require_no_clipping(optimizer, "the Trainer's max_grad_norm", args.max_grad_norm)
        if optimizer.batch_size_per_step is None:
            optimizer.batch_size_per_step = args.train_batch_size * args.gradient_accumulation_steps
        if optimizer.scheduler is None:
            optimizer.scheduler = trainer.lr_scheduler or _scheduler(args, optimizer)
        trainer.lr_scheduler = optimizer.scheduler

        callback, callbacks = cls(optimizer), trainer.callback_handler.callbacks
        # First in the list, so that the callbacks that report see the global step.
        callbacks[:] = [callback, *(c for c in callbacks if not isinstance(c, DefaultFlowCallback))]
        _lift_epoch_limit(trainer)
        return callback

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._began = self._logged = state.global_step
        self._batches = self._batches_logged = 0
        self._step = state.global_step = self._optimizer.local_epoch

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> TrainerControl:
        self._batches += 1
        before, self._step = self._step, self._optimizer.local_epoch
        # A peer that catches up passes several steps at once, and any of them may be due.
        for step in range(before + 1, self._step + 1):
            state.global_step = step
            super().on_step_end(args, state, control)
        state.global_step = self._step
        control.should_training_stop |= self._step >= state.max_steps
        return control

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        """Correct the logged loss: the Trainer divides its sum by global steps, not by batches."""
        logs = given["logs"]
        if "loss" in logs:
            name, steps = "loss", state.global_step - self._logged
            batches = self._batches - self._batches_logged
            self._logged, self._batches_logged = state.global_step, self._batches
        elif "train_loss" in logs:
            name, steps, batches = "train_loss", state.global_step - self._began, self._batches
        else:
            return
        logs[name] = state.log_history[-1][name] = logs[name] * steps / max(batches, 1)
        if name == "loss":
            self._optimizer.report(loss=logs[name])


def _scheduler(args: TrainingArguments, optimizer: SwarmOptimizer) -> Any:
    """Build the scheduler that `args` ask for. DiLoCo steps it once for each local step."""
    each = optimizer.algorithm.scheduler_steps
    options = args.lr_scheduler_kwargs
    return get_scheduler(
        args.lr_scheduler_type,
        optimizer.wrapped,
        num_warmup_steps=each * args.get_warmup_steps(args.max_steps),
        num_training_steps=each * args.max_steps,
        scheduler_specific_kwargs=options if isinstance(options, dict) else None,
    )


def _lift_epoch_limit(trainer: Any) -> None:
    """Keep the Trainer from stopping after `max_steps` batches.

    It fixes that limit when training starts, and no callback can change it afterwards.
    """
    plan = trainer.set_initial_training_values

    def endless_plan(args: TrainingArguments, *rest: Any, **named: Any) -> tuple[Any, ...]:
        endless = copy.copy(args)
        endless.max_steps = _ENDLESS
        values, own = list(plan(endless, *rest, **named)), plan(args, *rest, **named)
        if None in values:  # the length of the data, in releases that then count the batches
            warnings.warn(
                "this release of transformers restarts a dataset without a length after every "
                "max_steps batches, so a stream may repeat its beginning: upgrade transformers",
                stacklevel=2,
            )
        values[3], values[-1] = own[3], own[-1]  # the samples and the steps that it reports
        return tuple(values)

    trainer.set_initial_training_values = endless_plan

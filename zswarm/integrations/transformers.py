"""A callback that makes the transformers `Trainer` count the run's global steps and epochs."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

from transformers import (
    DefaultFlowCallback,
    Trainer,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_pt_utils import find_batch_size

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.integrations import trainer_schedule
from zswarm.integrations.clipping import require_no_clipping
from zswarm.integrations.epochs import EpochPasses, shared_loader
from zswarm.optim import DataLoader
from zswarm.optim.base import SwarmOptimizer
from zswarm.optim.state.lr_scheduler import required_arguments

_ENDLESS = 10**12  # local steps
_METRIC_SCHEDULES = ("reduce_lr_on_plateau", "greedy")


class SwarmCallback(DefaultFlowCallback):
    """Makes a transformers `Trainer` count the run's global steps, not this peer's batches.

    `max_steps`, `logging_steps`, `eval_steps`, `save_steps` and the learning rate's schedule then
    go by global step, and `num_train_epochs` by the samples of all peers. Install it with `attach`:

        trainer = Trainer(model, args, train_dataset=data)
        opt = zswarm.Optimizer(swarm, trainer.create_optimizer(), ...)
        SwarmCallback.attach(trainer, opt)
    """

    def __init__(self, optimizer: SwarmOptimizer) -> None:
        self._optimizer = optimizer
        self._step = 0
        self._began = self._logged = 0  # the Trainer's step at those times
        self._batches = self._batches_logged = 0
        self._rows = self._most_rows = 0  # of the local step in progress, and of any
        self._full_size: int | None = None  # `batch_size_per_step` as training began
        self._short_size: int | None = None  # what stands in for it during this step
        self._passes: EpochPasses | None = None  # the data, if the peers share its epochs
        self._schedule: trainer_schedule.ScheduleBySamples | None = None
        self._ended = False

    @classmethod
    def attach(
        cls,
        trainer: Trainer,
        optimizer: SwarmOptimizer | None = None,
        *,
        exact_epochs: bool | None = None,
    ) -> SwarmCallback:
        """Install the callback in place of the Trainer's `DefaultFlowCallback`.

        If the optimizer has no `batch_size_per_step` or no scheduler, it gets those of the Trainer.

        Args:
            trainer: A Trainer, before `train()`.
            optimizer: The zswarm optimizer, usually around `trainer.create_optimizer()`. Not needed
                if the Trainer was made with `optimizers=(opt, None)`.
            exact_epochs: Whether the peers share one dataset through a `zswarm.DataLoader`, so that
                each sample counts once an epoch. By default they do unless there is a `max_steps`.

        Returns:
            The callback.

        Raises:
            ConfigError: There is no zswarm optimizer, transformers is too old, or the Trainer
                clips the gradients of a `zswarm.Optimizer`, schedules by a metric, or would replace
                the optimizer or its parameters. Nothing has changed. train() raises it if its
                data cannot have exact epochs, as a stream cannot.
        """
        args = trainer.args
        if not hasattr(trainer, "set_initial_training_values"):
            raise ConfigError("this release of transformers is too old: install 4.50 or later")
        found: Any = trainer.optimizer if optimizer is None else optimizer
        while not isinstance(found, SwarmOptimizer) and hasattr(found, "optimizer"):
            found = found.optimizer  # accelerate's wrapper
        if not isinstance(found, SwarmOptimizer):
            raise ConfigError(
                "this Trainer has no zswarm optimizer: wrap trainer.create_optimizer() in one, and "
                "call SwarmCallback.attach(trainer, opt)"
            )
        by_epochs = args.max_steps <= 0
        exact = by_epochs if exact_epochs is None else arguments.flag("exact_epochs", exact_epochs)
        if by_epochs and not exact:
            raise ConfigError("peers share no epochs: set max_steps, which counts global steps")
        _check(trainer, found)
        if found.scheduler is None and trainer.lr_scheduler is not None:
            found.scheduler = trainer.lr_scheduler
        elif found.scheduler is None and not by_epochs:
            found.scheduler = trainer_schedule.by_steps(args, found)
        if found.batch_size_per_step is None and not exact:
            found.batch_size_per_step = _nominal_size(args)
        found.algorithm.replica.schedule.warns_of_steps = False  # the Trainer cannot but step it
        trainer.optimizer, trainer.lr_scheduler = found, found.scheduler
        trainer._created_lr_scheduler = False  # or train() would make a second one

        callback, callbacks = cls(found), trainer.callback_handler.callbacks
        # First in the list, so that the callbacks that report see the global step.
        callbacks[:] = [callback, *(c for c in callbacks if not isinstance(c, DefaultFlowCallback))]
        callback._count_rows(trainer)
        callback._supply_data(trainer, exact)
        callback._lift_limits(trainer)
        return callback

    def _supply_data(self, trainer: Any, exact: bool) -> None:
        """train() asks for its loader before all else, so this also gives the run its end."""
        own_loader, optimizer = trainer.get_train_dataloader, self._optimizer

        def get_train_dataloader() -> Any:
            args, given = trainer.args, own_loader()
            self._passes = self._schedule = None
            if args.max_steps > 0:
                optimizer.max_steps = args.max_steps
            if not (exact or isinstance(given, DataLoader)):
                return given
            epochs = None if args.max_steps > 0 else args.num_train_epochs
            accumulated = args.gradient_accumulation_steps
            # Not `args.seed`, which may differ from peer to peer.
            loader = shared_loader(optimizer, given, epochs, args.data_seed or 0, accumulated)
            loader.batches_per_step = accumulated
            args.ignore_data_skip = True  # the run's history knows where its data stands
            if optimizer.scheduler is None:
                self._schedule = trainer_schedule.ScheduleBySamples(args, loader)
                trainer.lr_scheduler = self._schedule.scheduler
            self._passes = _TrainerPasses(loader, lambda: self._on_pass_end(trainer))
            return self._passes

        trainer.get_train_dataloader = get_train_dataloader

    def _on_pass_end(self, trainer: Trainer) -> None:
        """The Trainer would go on asking for batches. The run may have ended inside the loader."""
        trainer.control.should_epoch_stop = True
        self._follow_run(trainer.args, trainer.state, trainer.control)

    def _lift_limits(self, trainer: Any) -> None:
        """Keep the Trainer from stopping by its own count of batches or epochs.

        It fixes those limits when training starts, and no callback can change them afterwards.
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
            if self._passes is not None:
                values[0] = 0 if self._optimizer.finished else _ENDLESS  # the epochs
                if args.max_steps <= 0:
                    values[-1] = trainer_schedule.nominal_steps(args, self._passes.loader)
            return tuple(values)

        trainer.set_initial_training_values = endless_plan

    def _count_rows(self, trainer: Any) -> None:
        """No event of a callback shows the batch."""
        training_step = trainer.training_step

        def counting_step(model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            if self._passes is not None:  # the loader tells step() the size
                self._passes.begin_batch()
            else:
                full = trainer.args.train_batch_size
                self._rows += min(_rows_of(inputs) or full, full)
            return training_step(model, inputs, *rest, **named)

        trainer.training_step = counting_step

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._began = self._logged = state.global_step
        self._batches = self._batches_logged = self._rows = 0
        self._step = state.global_step = self._optimizer.local_epoch
        self._restore_size()  # the last train() may have raised inside step()
        self._full_size = self._optimizer.batch_size_per_step
        self._ended = False
        if self._passes is not None:
            state.epoch = self._passes.loader.epoch
            state.num_train_epochs = math.ceil(self._passes.loader.epochs or 0)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Weigh a short batch, such as the last of an epoch, by its true size."""
        if self._schedule is not None:
            self._schedule.update()
        rows, self._rows, full = self._rows, 0, self._full_size
        self._most_rows = max(self._most_rows, rows)
        if not rows or full is None or self._optimizer.batch_size_per_step != full:
            return  # the script sets the size of each batch itself
        # Any other size than the arguments' counts something else, such as tokens.
        size = rows if full == _nominal_size(args) else -(-full * rows // self._most_rows)
        self._optimizer.batch_size_per_step = self._short_size = size

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._restore_size()

    def _restore_size(self) -> None:
        short, self._short_size = self._short_size, None
        if short is not None and short == self._optimizer.batch_size_per_step:
            self._optimizer.batch_size_per_step = self._full_size

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> TrainerControl:
        self._batches += 1
        self._follow_run(args, state, control)
        return control

    def _follow_run(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> None:
        """Ask for the logs, evaluations and saves that have come due, and stop with the run."""
        before, self._step = self._step, self._optimizer.local_epoch
        finished = self._optimizer.finished
        if self._passes is not None:
            state.epoch = self._passes.loader.epoch
            # Until the end it is only an estimate, at which the Trainer must not stop.
            state.max_steps = self._step if finished else max(state.max_steps, self._step + 1)
        if finished and not self._ended:
            self._ended, before = True, min(before, self._step - 1)  # an end may take no step
        # A peer that catches up passes several steps at once, and any of them may be due.
        for step in range(max(before, 0) + 1, self._step + 1):
            state.global_step = step
            super().on_step_end(args, state, control)
        state.global_step = self._step
        control.should_training_stop |= finished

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


class _TrainerPasses(EpochPasses):
    def __len__(self) -> int:
        """Never reached. Without a length, the Trainer insists on `max_steps`."""
        return _ENDLESS


def _check(trainer: Trainer, optimizer: SwarmOptimizer) -> None:
    """Raise ConfigError for the settings under which the Trainer would not train the run."""
    args = trainer.args
    require_no_clipping(optimizer, "the Trainer's max_grad_norm", args.max_grad_norm)
    if trainer.model_init is not None:
        raise ConfigError(
            "with model_init, train() replaces the model and the optimizer: pass model instead"
        )
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ConfigError(
            "with fsdp or deepspeed, train() replaces the optimizer's parameters. Use DDP, or a "
            "loop of your own that calls fully_shard() before it makes the optimizer."
        )
    if optimizer.scheduler is not None:
        return
    if trainer.lr_scheduler is None:
        name = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
        by_metric = name in _METRIC_SCHEDULES
    else:
        name = type(trainer.lr_scheduler).__name__
        by_metric = bool(required_arguments(trainer.lr_scheduler))
    if by_metric:
        raise ConfigError(
            f"the schedule '{name}' goes by evaluations, of which each peer has its own and a "
            "joiner has none. Choose an lr_scheduler_type that goes by step, such as 'cosine'."
        )


def _nominal_size(args: TrainingArguments) -> int:
    return int(args.train_batch_size * args.gradient_accumulation_steps)


def _rows_of(inputs: Any) -> int | None:
    """The samples in a batch, if that can be told."""
    if not isinstance(inputs, Mapping):
        return None
    # Not just any tensor: some models get several images or patches for each sample.
    rows: int | None = find_batch_size([inputs.get("input_ids"), inputs.get("labels"), inputs])
    if rows == 1 and (positions := inputs.get("position_ids")) is not None:
        return int((positions == 0).sum())  # the collator has packed them into one row
    return rows

"""Builds the learning rate schedule that a transformers `Trainer`'s arguments describe."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from transformers import TrainingArguments, get_scheduler

from zswarm.optim import DataLoader
from zswarm.optim.base import SwarmOptimizer

_LENGTHS = ("num_stable_steps", "num_decay_steps", "timescale")  # in lr_scheduler_kwargs


def by_steps(args: TrainingArguments, optimizer: SwarmOptimizer) -> Any:
    """A scheduler for `max_steps`, which zswarm steps. DiLoCo does so once for each local step."""
    return _scheduler(args, optimizer.wrapped, args.max_steps, optimizer.algorithm.scheduler_steps)


def _scheduler(args: TrainingArguments, optimizer: Any, steps: int, each: int) -> Any:
    """For `steps` global steps, in each of which it is stepped `each` times."""
    options = dict(args.lr_scheduler_kwargs) if isinstance(args.lr_scheduler_kwargs, dict) else {}
    options |= {key: each * options[key] for key in _LENGTHS if options.get(key)}
    return get_scheduler(
        args.lr_scheduler_type,
        optimizer,
        num_warmup_steps=each * args.get_warmup_steps(steps),
        num_training_steps=each * steps,
        scheduler_specific_kwargs=options,
    )


class ScheduleBySamples:
    """Makes the schedule end with the data, however many global steps that takes.

    Their number is not known beforehand: batches overshoot `target_batch_size`, and a step of
    DiLoCo grows with the peers. So the schedule's position is the run's samples, in steps of
    nominal size. It follows from the history, and a joiner or a resumed peer needs no state for it.

    Attributes:
        scheduler: For the Trainer, which logs its rate. Its own count of steps has no effect.
    """

    def __init__(self, args: TrainingArguments, loader: DataLoader) -> None:
        self._loader, self._algorithm = loader, loader.optimizer.algorithm
        self._step_size = nominal_step_size(args, loader)
        steps, each = nominal_steps(args, loader), self._algorithm.scheduler_steps
        self.scheduler = _scheduler(args, loader.optimizer, steps, each)
        self.scheduler.lr_lambdas = list(map(self._at_position, self.scheduler.lr_lambdas))

    def update(self) -> None:
        """Before each step(), since the run may have moved on while the loader waited."""
        scheduler = self.scheduler
        parts = scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas
        for group, base, factor in zip(*parts, strict=True):
            group["lr"] = base * factor(0)

    def _at_position(self, factor: Callable[[float], float]) -> Callable[[int], float]:
        return lambda _: factor(self._position())

    def _position(self) -> float:
        loader, algorithm = self._loader, self._algorithm
        samples = round(loader.epoch * len(loader.dataset))
        if algorithm.rule.local_steps:
            samples += min(algorithm.model_state().samples)
        return algorithm.scheduler_steps * samples / self._step_size


def nominal_step_size(args: TrainingArguments, loader: DataLoader) -> int:
    """The samples of a global step. Under DiLoCo, if this peer were alone."""
    local = loader.batch_size * args.gradient_accumulation_steps * args.world_size
    alone = local * loader.optimizer.algorithm.scheduler_steps
    return int(getattr(loader.optimizer, "target_batch_size", alone))


def nominal_steps(args: TrainingArguments, loader: DataLoader) -> int:
    """The global steps that the loader's epochs take, if each has its nominal size."""
    assert loader.epochs is not None
    return math.ceil(loader.epochs * len(loader.dataset) / nominal_step_size(args, loader))

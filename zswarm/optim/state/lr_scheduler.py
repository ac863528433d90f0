"""Holds the learning rate scheduler, which only zswarm may step, and saves and loads it."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from zswarm.errors import ConfigError
from zswarm.optim.state.hyperparameters import as_number, read_hyper, write_hyper
from zswarm.optim.state.serialization import plain, restore
from zswarm.text import printable
from zswarm.wire.training import Hyperparameters, Tally

logger = logging.getLogger("zswarm.optim")


class SchedulerSlot:
    """The scheduler of one wrapped optimizer, if it has one.

    While a scheduler is attached its own step() does nothing, since frameworks call that after
    each batch and not after each global step.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.scheduler: Any = None
        self._kind: Any = None
        self.warns_of_steps = True  # once; off where a framework's calls are expected
        # Frameworks make the scheduler after the optimizer, which may have joined a run by then.
        self._kept: dict[str, Any] | None = None

    def attach(self, scheduler: Any) -> None:
        if callable(scheduler) and not hasattr(scheduler, "step"):
            scheduler = scheduler(self._optimizer)
        scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate's wrapper
        if scheduler is self.scheduler:
            return
        if scheduler is not None:
            self._check(scheduler)
        self.release()
        self.scheduler = scheduler
        if scheduler is None:
            return
        self._kind = type(scheduler)
        scheduler.__class__ = _guarded(self._kind, self)
        self.load(self._kept)

    def _check(self, scheduler: Any) -> None:
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise ConfigError(
                "scheduler must be a learning rate scheduler, or a function that makes one from "
                f"the optimizer, not a {type(scheduler).__name__}"
            )
        if needed := required_arguments(scheduler):
            raise ConfigError(
                f"scheduler is a {type(scheduler).__name__}, whose step() needs '{needed[0]}', "
                "which zswarm does not have. Leave scheduler out, and step it yourself."
            )
        groups = getattr(getattr(scheduler, "optimizer", self._optimizer), "param_groups", None)
        if groups is not self._optimizer.param_groups:
            raise ConfigError("scheduler was made for another optimizer than the one given")

    def release(self) -> None:
        """Give the scheduler its own step() back."""
        if self.scheduler is not None:
            self.scheduler.__class__ = self._kind

    def step(self) -> None:
        if self.scheduler is None:
            if self._kept is not None:
                self._kept = {**self._kept, "missed": self._kept["missed"] + 1}
        elif getattr(self.scheduler, "last_epoch", 0) == 0:
            with warnings.catch_warnings():
                # A joiner's first scheduler step may come before its first optimizer step.
                warnings.filterwarnings("ignore", ".*lr_scheduler.step", UserWarning)
                self._kind.step(self.scheduler)
        else:
            self._kind.step(self.scheduler)

    def save(self) -> Any:
        if self.scheduler is None:
            return self._kept
        return {"kind": self._kind.__name__, "state": plain(self.scheduler.state_dict())}

    def check(self, saved: Any) -> None:
        """Raise some ValueError, TypeError or LookupError if save() cannot have made this."""
        if saved is None:
            return
        if not (isinstance(saved["kind"], str) and isinstance(saved["state"], Mapping)):
            raise TypeError("scheduler")
        msgspec.convert(saved.get("hyper", {}), Hyperparameters)
        msgspec.convert(saved.get("missed", 0), Tally)
        if self.scheduler is not None and saved["kind"] == self._kind.__name__:
            for key, own in self.scheduler.state_dict().items():
                if type(own) in (int, float) and as_number(saved["state"].get(key, own)) is None:
                    raise ValueError(f"the scheduler's {key!r}")

    def load(self, saved: Any) -> None:
        self._kept = None
        if saved is None:
            return
        if self.scheduler is None:
            self._kept = {"hyper": read_hyper(self._optimizer.param_groups), "missed": 0, **saved}
        elif saved["kind"] != self._kind.__name__:
            logger.warning(
                "the loaded state has a %s scheduler, so this peer's %s keeps its own position",
                printable(saved["kind"], 80),
                self._kind.__name__,
            )
        else:
            own = self.scheduler.state_dict()
            known = {key: value for key, value in saved["state"].items() if key in own}
            self.scheduler.load_state_dict({**own, **restore(known, own)})
            write_hyper(self._optimizer.param_groups, saved.get("hyper", {}))
            for _ in range(saved.get("missed", 0)):
                self.step()


def required_arguments(scheduler: Any) -> list[str]:
    """Those of its step(), such as the metric of ReduceLROnPlateau."""
    return [
        name
        for name, given in inspect.signature(scheduler.step).parameters.items()
        if given.default is given.empty
        and given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)
    ]


def _guarded(kind: Any, slot: SchedulerSlot) -> type:
    """A subclass whose step() does nothing. An instance attribute would land in state_dict()."""

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        if slot.warns_of_steps:
            slot.warns_of_steps = False
            warnings.warn(
                "zswarm steps this scheduler itself, so scheduler.step() has no effect",
                stacklevel=2,
            )

    return type(kind.__name__, (kind,), {"step": step, "__slots__": ()})

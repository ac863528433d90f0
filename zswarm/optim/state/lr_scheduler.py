"""Holds the learning rate schedulers, which only zswarm may step, and saves and loads them."""

from __future__ import annotations

import contextlib
import inspect
import logging
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch

from zswarm.errors import ConfigError
from zswarm.optim.state.attributes import Attributes
from zswarm.optim.state.hyperparameters import as_number, read_hyper, write_hyper
from zswarm.optim.state.optimizer_list import members, parameters_of
from zswarm.optim.state.serialization import TAG, Decoder, Encoder
from zswarm.text import printable
from zswarm.wire.training import Hyperparameters, Tally

logger = logging.getLogger("zswarm.optim")

_GUARDED = "_stepped_by_zswarm"

Load = Callable[[contextlib.ExitStack], None]  # it notes on the stack how to undo its work


class SchedulerList(list[Any]):
    """The schedulers of a list of optimizers. A framework may treat it as one scheduler."""

    def step(self) -> None:
        for scheduler in self._present():
            scheduler.step()

    def get_last_lr(self) -> list[Any]:
        return [rate for scheduler in self._present() for rate in scheduler.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self._present()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for scheduler, part in zip(self._present(), state["schedulers"], strict=True):
            scheduler.load_state_dict(part)

    def _present(self) -> list[Any]:
        return [scheduler for scheduler in self if scheduler is not None]


class SchedulerSlot:
    """The scheduler of the wrapped optimizer, or those of a list of optimizers, if there are any.

    While a scheduler is attached its own step() does nothing, since frameworks call that after
    each batch and not after each global step.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.scheduler: Any = None
        self._attached: list[_Attached] = []
        self.warns_of_steps = True  # once; off where a framework's calls are expected
        # Frameworks make the scheduler after the optimizer, which may have joined a run by then.
        self._kept: dict[str, Any] | None = None

    def attach(self, scheduler: Any) -> None:
        """Raises ConfigError, and then nothing has changed."""
        given = self._made(scheduler)
        schedulers = [each for each in given if each is not None]
        if list(map(id, schedulers)) == [id(each.scheduler) for each in self._attached]:
            return
        self._check(schedulers)
        with contextlib.ExitStack() as undo:
            undo.callback(self._take, [each.scheduler for each in self._attached], self.scheduler)
            self._take(schedulers, given[0] if len(given) == 1 else SchedulerList(given))
            self.prepare(self._kept)(undo)
            undo.pop_all()
        if schedulers:
            self.finish_load(self._kept)

    def _made(self, scheduler: Any) -> list[Any]:
        optimizers = members(self._optimizer)
        given = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
        if _is_factory(scheduler):
            given = [scheduler] * len(optimizers)
        if any(map(_is_factory, given)):
            if len(given) != len(optimizers):
                raise ConfigError(
                    f"scheduler lists {len(given)} entries for {len(optimizers)} optimizers: give "
                    "one for each, with None for an optimizer that has no scheduler"
                )
            pairs = zip(given, optimizers, strict=True)
            given = [each(optimizer) if _is_factory(each) else each for each, optimizer in pairs]
        return [getattr(each, "scheduler", each) for each in given]  # accelerate's wrapper

    def _check(self, schedulers: list[Any]) -> None:
        ours = [_group_ids(each) for each in (self._optimizer, *members(self._optimizer))]
        for scheduler in schedulers:
            if not all(hasattr(scheduler, n) for n in ("step", "state_dict", "load_state_dict")):
                raise ConfigError(
                    "scheduler must be a learning rate scheduler, or a function that makes one "
                    f"from the optimizer, not a {type(scheduler).__name__}"
                )
            if needed := required_arguments(scheduler):
                raise ConfigError(
                    f"scheduler is a {type(scheduler).__name__}, whose step() needs '{needed[0]}', "
                    "which zswarm does not have. Leave scheduler out, and step it yourself."
                )
            attached = any(each.scheduler is scheduler for each in self._attached)
            if hasattr(scheduler, _GUARDED) and not attached:
                raise ConfigError(
                    "scheduler is held already by an open wrapper, of the same run_id or another: "
                    "call close() on that one, and make a scheduler for this optimizer"
                )
            if _group_ids(getattr(scheduler, "optimizer", self._optimizer)) not in ours:
                raise ConfigError("scheduler was made for another optimizer than the one given")
        if len(set(map(id, schedulers))) < len(schedulers):
            raise ConfigError("scheduler lists one scheduler twice")

    def _take(self, schedulers: list[Any], shown: Any) -> None:
        self.release()
        parameters = parameters_of(self._optimizer)
        self._attached = [_Attached(scheduler, parameters, self) for scheduler in schedulers]
        self.scheduler = shown if schedulers else None

    def release(self) -> None:
        """Give the schedulers their own step() back."""
        for attached in self._attached:
            attached.release()

    def step(self) -> None:
        for attached in self._attached:
            attached.step()
        if self._kept is not None:
            self._kept = {**self._kept, "missed": self._kept["missed"] + 1}

    def save(self) -> Any:
        if not self._attached:
            return self._kept
        parts = [attached.save() for attached in self._attached]
        if len(parts) == 1:
            return parts[0]
        return {"kind": self._kind(), "state": {}, "parts": parts}

    def prepare(self, saved: Any) -> Load:
        """Decode what save() gave. The result loads it, and finish_load() must follow that.

        Raises ConfigError, or for damage some ValueError, TypeError or LookupError.
        """
        loads: list[Load] = []
        if saved is not None:
            if not (isinstance(saved["kind"], str) and isinstance(saved["state"], Mapping)):
                raise TypeError("scheduler")
            msgspec.convert(saved.get("hyper", {}), Hyperparameters)
            msgspec.convert(saved.get("missed", 0), Tally)
            if self._attached and saved["kind"] == self._kind():
                parts = zip(self._attached, saved.get("parts", [saved]), strict=True)
                loads = [attached.prepare(part) for attached, part in parts]

        def load(undo: contextlib.ExitStack) -> None:
            for each in loads:
                each(undo)

        return load

    def finish_load(self, saved: Any) -> None:
        """Once the optimizer has its loaded groups."""
        self._kept = None
        if saved is None:
            return
        if not self._attached:
            self._kept = {"hyper": read_hyper(self._optimizer.param_groups), "missed": 0, **saved}
        elif saved["kind"] != self._kind():
            logger.warning(
                "the loaded state has a %s scheduler, so this peer's %s keeps its own position",
                printable(saved["kind"], 80),
                self._kind(),
            )
        else:
            write_hyper(self._optimizer.param_groups, saved.get("hyper", {}))
            for _ in range(saved.get("missed", 0)):
                self.step()

    def _kind(self) -> str:
        return " + ".join(attached.kind.__name__ for attached in self._attached)


class _Attached:
    """One scheduler, whose class is a guarded one until release()."""

    def __init__(
        self, scheduler: Any, parameters: Sequence[torch.Tensor], slot: SchedulerSlot
    ) -> None:
        self.scheduler, self.kind, self._parameters = scheduler, type(scheduler), parameters
        self._attributes = Attributes(scheduler, parameters)
        scheduler.__class__ = self._guarded = _guarded(self.kind, slot)

    def release(self) -> None:
        if type(self.scheduler) is self._guarded:  # and not that of a later wrapper
            self.scheduler.__class__ = self.kind

    def step(self) -> None:
        if getattr(self.scheduler, "last_epoch", 0) == 0:
            with warnings.catch_warnings():
                # A joiner's first scheduler step may come before its first optimizer step.
                warnings.filterwarnings("ignore", ".*lr_scheduler.step", UserWarning)
                self.kind.step(self.scheduler)
        else:
            self.kind.step(self.scheduler)

    def save(self) -> dict[str, Any]:
        encoder, name = Encoder(self._parameters, self.scheduler), self.kind.__name__
        state = dict(self.scheduler.state_dict())
        saved = {"kind": name, "state": encoder.encode(state, f"the state of {name}")}
        return {**saved, "attributes": self._attributes.save(encoder, state)}

    def prepare(self, saved: Mapping[str, Any]) -> Load:
        scheduler, decoder = self.scheduler, Decoder(self._parameters)
        own = scheduler.state_dict()
        for key, value in own.items():
            if type(value) in (int, float) and not _may_be_number(saved["state"].get(key, value)):
                raise ValueError(f"the scheduler's {key!r}")
        # A key that we lack may have come with the first step. It must not hide a method.
        theirs = {
            key: value
            for key, value in saved["state"].items()
            if key in own or not (key == "optimizer" or callable(getattr(scheduler, key, None)))
        }
        state = {**own, **decoder.decode(theirs, own, f"the state of {self.kind.__name__}")}
        assign = None
        if "attributes" in saved:
            assign = self._attributes.prepare(saved["attributes"], decoder, state)

        def load(undo: contextlib.ExitStack) -> None:
            undo.callback(_put_back, scheduler, dict(own), dict(getattr(scheduler, "__dict__", {})))
            scheduler.load_state_dict(state)
            if assign is not None:
                assign()

        return load


def required_arguments(stepped: Any) -> list[str]:
    """Those of its step(), such as the metric of ReduceLROnPlateau."""
    # By its class, since a scheduler replaces its optimizer's method with one of a false signature.
    step = types.MethodType(type(stepped).step, stepped)
    return [
        name
        for name, given in inspect.signature(step).parameters.items()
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

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle is no part of the run, and is an ordinary scheduler."""
        state = kind.__reduce_ex__(self, 2)[2]
        if isinstance(state, dict) and hasattr(state.get("optimizer"), "wrapped"):
            state = {**state, "optimizer": state["optimizer"].wrapped}
        return object.__new__, (kind,), state

    methods = {"step": step, "__reduce_ex__": __reduce_ex__, _GUARDED: True, "__slots__": ()}
    return type(kind.__name__, (kind,), methods)


def _put_back(scheduler: Any, state: dict[str, Any], attributes: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):  # it may be the method that has just failed
        scheduler.load_state_dict(state)  # reaches the schedulers and the callables inside it
    if attributes:
        vars(scheduler).clear()
        vars(scheduler).update(attributes)


def _may_be_number(saved: Any) -> bool:
    return as_number(saved) is not None or (isinstance(saved, tuple) and saved[:1] == (TAG,))


def _is_factory(scheduler: Any) -> bool:
    return isinstance(scheduler, type) or (callable(scheduler) and not hasattr(scheduler, "step"))


def _group_ids(optimizer: Any) -> list[int]:
    return [id(group) for group in getattr(optimizer, "param_groups", ())]

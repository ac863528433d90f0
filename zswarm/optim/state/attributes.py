"""Carries the attributes that an optimizer or a scheduler changes, and leaves out of state_dict().

Only those that have changed since wrapping travel. The others are settings, and may be this
machine's own, as a rank is.
"""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zswarm.optim.state.serialization import (
    OPAQUE,
    Decoder,
    Encoder,
    UnportableState,
    digest,
    tensors_in,
)
from zswarm.text import printable

logger = logging.getLogger("zswarm.optim")

# What torch, its schedulers and GradScaler put on an optimizer or a scheduler.
_TORCH_ATTRIBUTES = ("state", "param_groups", "defaults", "grad_scale", "found_inf", "_opt_called")
_TORCH_PREFIXES = ("_optimizer_", "_warned_", "_zero_grad_", "_step_supports_")
_KEPT_ELEMENTS = 4096  # an attribute with more is not copied for the sake of a rollback
_INNER_STATE = ".state"


class Attributes:
    """Of one owner. The state of an optimizer that it holds, as SAM does, counts as one of them."""

    def __init__(self, owner: Any, parameters: Sequence[Tensor]) -> None:
        self._owner, self._parameters = owner, parameters
        self._changed: set[str] = set()
        self._digests: dict[str, str] = {}
        self._settings: dict[str, Any] = {}  # cannot be saved, and were there at wrapping
        self._warned: set[str] = set()
        self._at_first: dict[str, Any] = {}
        for name, value in self._values().items():
            try:
                encoded = self._alone(name, value)
            except UnportableState:
                if not isinstance(value, Iterator) or _is_exhausted(value):
                    self._settings[name] = value
                continue  # for any other, save() says why
            self._digests[name] = digest(encoded)
            if sum(tensor.numel() for tensor in tensors_in(encoded)) <= _KEPT_ELEMENTS:
                self._at_first[name] = copy.deepcopy(encoded)

    def save(self, encoder: Encoder, state_dict: Collection[str]) -> dict[str, Any]:
        """The changed ones that the owner's `state_dict` lacks."""
        saved, values = {}, self._values()
        covered = _covered(values, state_dict)
        for name, value in values.items():
            if name in covered:
                continue
            if name in self._settings and self._settings[name] is value:
                self._warn_of_own(name, value)
                continue
            if name not in self._changed:
                encoded = self._alone(name, value)
                if encoded is OPAQUE or digest(encoded) == self._digests.get(name):
                    continue
                self._changed.add(name)
            saved[name] = encoder.encode(value, self._where(name))
        return saved

    def prepare(
        self, saved: dict[str, Any], decoder: Decoder, state_dict: Collection[str]
    ) -> Callable[[], None]:
        """Decode what save() gave. Returns the function that sets them, which cannot fail."""
        own, values = self._values(), {}
        for name, item in saved.items():
            settable = (
                name.isidentifier() and not name.startswith("__") and not _belongs_to_torch(name)
            )
            if not (name in own or settable) or callable(getattr(type(self._owner), name, None)):
                raise ValueError(self._where(name))
            values[name] = decoder.decode(item, own.get(name), self._where(name))
        # A checkpoint from before our own changes takes them back.
        kept = saved.keys() | set(state_dict) | _covered(own, self._owner.state_dict())
        for name in self._at_first.keys() & own.keys() - kept:
            if digest(self._alone(name, own[name])) != self._digests[name]:
                first = self._at_first[name]
                values[name] = Decoder(self._parameters).decode(first, own[name], self._where(name))

        def assign() -> None:
            for name, value in values.items():
                self._set(name, own.get(name), value)

        return assign

    def _warn_of_own(self, name: str, value: Any) -> None:
        if name not in self._warned and not _is_exhausted(value):
            self._warned.add(name)
            logger.warning(
                "each peer keeps its own %s, and checkpoints lack it, as it cannot be saved",
                printable(self._where(name)),
            )

    def _set(self, name: str, own: Any, value: Any) -> None:
        if name.endswith(_INNER_STATE):
            state = vars(self._owner)[name.removesuffix(_INNER_STATE)].state
            state.clear()
            state.update(value)
        elif _layout(own) is not None and _layout(own) == _layout(value):
            own.copy_(value)  # the state may hold views of it
        else:
            vars(self._owner)[name] = value

    def _values(self) -> dict[str, Any]:
        owner = self._owner
        values = {
            k: v
            for k, v in dict(getattr(owner, "__dict__", {})).items()
            if not _belongs_to_torch(k)
        }
        if isinstance(owner, torch.optim.Optimizer):
            for name, value in list(values.items()):
                if isinstance(value, torch.optim.Optimizer) and value.state is not owner.state:
                    values[name + _INNER_STATE] = dict(value.state)
        return values

    def _alone(self, name: str, value: Any) -> Any:
        return Encoder(self._parameters, self._owner).encode(value, self._where(name))

    def _where(self, name: str) -> str:
        return f"{type(self._owner).__name__}.{name}"


def _covered(values: dict[str, Any], state_dict: Collection[str]) -> set[str]:
    """The attributes that `state_dict` holds already, by their name or by all their tensors."""
    known = set(map(id, tensors_in(state_dict))) if values else set()
    return {
        name
        for name, value in values.items()
        if name in state_dict or ((own := set(map(id, tensors_in(value)))) and own <= known)
    }


def _is_exhausted(value: Any) -> bool:
    """As the result of model.parameters() is, once an optimizer has read it."""
    return inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CLOSED


def _belongs_to_torch(name: str) -> bool:
    return name in _TORCH_ATTRIBUTES or name.startswith(_TORCH_PREFIXES)


def _layout(value: Any) -> tuple[Any, ...] | None:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else None

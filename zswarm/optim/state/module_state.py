"""Carries what a model keeps beside its trainable parameters and its buffers.

That is the other entries of its state_dict(), as from get_extra_state(), and the parameters that
the optimizer lacks and the script changes, as an EMA teacher's.
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zswarm.errors import ConfigError
from zswarm.optim.state import tensor_views
from zswarm.optim.state.serialization import Decoder, Encoder, UnportableState, digest
from zswarm.text import printable

logger = logging.getLogger("zswarm.optim")

_SAMPLE = 1024  # hashing all of a frozen base model for each checkpoint would take too long
_EXTRA_STATE = "_extra_state"


class ExtraEntries:
    """The entries of the model's state_dict() that are neither parameters nor buffers."""

    def __init__(self, model: nn.Module | None, parameters: Sequence[Tensor]) -> None:
        self._model, self._parameters = model, parameters
        self._constants: dict[str, str] = {}
        self._captured: dict[str, Any] | None = None
        if model is None:
            return
        entries = self._entries(model.state_dict(keep_vars=True))
        if not entries and not any(map(_saves_in_its_own_way, model.modules())):
            self._model = None
        # Those of a frozen module, such as a quantised layer's scales, travel only if they change.
        modules = dict(model.named_modules(remove_duplicate=False))
        for key, value in entries.items():
            path = key
            while path not in modules:
                path = path.rpartition(".")[0]
            trained = any(p.requires_grad for p in modules[path].parameters())
            if not trained and not key.endswith(_EXTRA_STATE):
                self._constants[key] = self._digest(value)

    def capture(self) -> None:
        """For joiners under FSDP, whose state_dict() reshards and so needs the trainer's thread."""
        if self._model is not None:
            self._captured = copy.deepcopy(self.save(for_joiner=False))

    def save(self, for_joiner: bool) -> dict[str, Any]:
        if self._model is None:
            return {}
        if for_joiner and self._captured is not None:
            return self._captured
        encoder, saved = Encoder(self._parameters), {}
        for key, value in self._entries(self._model.state_dict(keep_vars=True)).items():
            if key not in self._constants or self._constants[key] != self._digest(value):
                self._constants.pop(key, None)
                saved[key] = encoder.encode(value, _where(key))
        return saved

    def prepare(self, saved: Mapping[str, Any]) -> Callable[[contextlib.ExitStack], None]:
        """Decode what save() gave. Returns the function that loads it, and notes how to undo so."""
        if not saved:
            return lambda undo: None
        if (model := self._model) is None:
            raise UnportableState(
                f"the checkpoint has {printable(_where(next(iter(saved))))}, and this peer has no "
                "place for it: pass the same model as model="
            )
        whole = model.state_dict(keep_vars=True)
        own = self._entries(whole)
        if taken := [key for key in saved if key in whole and key not in own]:
            raise ValueError(_where(taken[0]))
        decoder = Decoder(self._parameters)
        theirs = {key: decoder.decode(v, own.get(key), _where(key)) for key, v in saved.items()}

        def put(entries: dict[str, Any]) -> None:
            # A module's loader may need all of its entries. The others are copied onto themselves.
            merged = copy.copy(whole)
            merged.update(entries)
            model.load_state_dict(merged, strict=False)

        def load(undo: contextlib.ExitStack) -> None:
            ours = {key: own[key] for key in theirs if key in own}
            encoded = Encoder(self._parameters).encode(ours, "the model")
            undo.callback(put, Decoder(self._parameters).decode(encoded, ours, "the model"))
            put(theirs)

        return load

    def _entries(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        assert self._model is not None
        tensors = {
            **dict(self._model.named_parameters(remove_duplicate=False)),
            **dict(self._model.named_buffers(remove_duplicate=False)),
        }
        known = set(map(id, tensors.values()))
        return {
            key: value
            for key, value in whole.items()
            if key.endswith(_EXTRA_STATE) or not (key in tensors or id(value) in known)
        }

    def _digest(self, value: Any) -> str:
        try:
            return digest(Encoder(self._parameters).encode(value, "the model"))
        except (ConfigError, RuntimeError, TypeError):  # packed weights, which nothing trains
            return ""


class ChangedFrozen:
    """Finds the frozen parameters that the script has changed since wrapping, by a sample.

    Attributes:
        shared: With False they are each peer's own, as a personal head is. Checkpoints hold them.
    """

    def __init__(self, frozen: Mapping[str, Tensor]) -> None:
        self._frozen = dict(frozen)
        self._samples = {name: sample_of(p) for name, p in frozen.items()}  # of the unchanged
        self._warned = False
        self.shared = True

    def leave_out(self, parameters: Sequence[Tensor]) -> None:
        """Another run trains these."""
        trained = set(map(id, parameters))
        self._frozen = {name: p for name, p in self._frozen.items() if id(p) not in trained}

    def save(self, for_joiner: bool) -> dict[str, Tensor]:
        for name, p in self._frozen.items():
            if name in self._samples and not _equal(self._samples[name], sample_of(p)):
                del self._samples[name]
        frozen = self._frozen.items() if self.shared or not for_joiner else ()
        return {name: tensor_views.local(p) for name, p in frozen if name not in self._samples}

    def samples(self) -> dict[str, Tensor]:
        """Of those that all peers must have alike, and that the latest `save` left behind."""
        shared = self._frozen if self.shared else ()
        return {name: self._samples[name] for name in shared if name in self._samples}

    def digests(self) -> dict[str, str]:
        """Of those that stay behind."""
        return {
            name: digest(self._samples[name] if name in self._samples else sample_of(p))
            for name, p in self._frozen.items()
            if name in self._samples or not self.shared
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        for name, theirs in saved.items():
            if not isinstance(theirs, Tensor):
                raise TypeError(name)
            own = self._frozen.get(name)
            if own is None or tensor_views.local(own).shape != theirs.shape:
                raise UnportableState(
                    f"the checkpoint has the parameter '{printable(name)}' {tuple(theirs.shape)}, "
                    "which its script changed outside the optimizer, and this model has no such one"
                )

    def load(
        self, saved: Mapping[str, Tensor], digests: Mapping[str, str], from_peer: bool
    ) -> None:
        if from_peer and not self.shared:
            saved, digests = {}, {**digests, **dict.fromkeys(saved, "changed")}
        for name, theirs in saved.items():
            tensor_views.local(self._frozen[name]).copy_(theirs)
            self._samples.pop(name, None)
        own = self.digests() if digests and not self._warned else {}
        if others := [name for name, mine in own.items() if digests.get(name, mine) != mine]:
            self._warned = True
            logger.warning(
                "this peer keeps its own '%s' (and %d more parameters that the optimizer lacks), "
                "which differs from the run's. To share it, seed all peers alike and leave "
                "check_frozen on, or make it a buffer.",
                *(printable(others[0]), len(others) - 1),
            )


def _saves_in_its_own_way(module: nn.Module) -> bool:
    """Its entries may appear only later."""
    return any(
        {"state_dict", "_save_to_state_dict"} & vars(kind).keys()
        for kind in type(module).__mro__
        if kind is not nn.Module
    )


def _where(key: str) -> str:
    return f"the model's {key!r}"


def sample_of(parameter: Tensor) -> Tensor:
    part = tensor_views.local(parameter)
    if type(part) is not Tensor or part.layout != torch.strided or part.is_quantized:
        return torch.empty(0, device="cpu")  # packed in some way, so no script averages into it
    while part.numel() > _SAMPLE:
        longest = max(range(part.dim()), key=part.size)
        part = part[(*[slice(None)] * longest, slice(None, None, 2))]
    return part.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _equal(before: Tensor, now: Tensor) -> bool:
    """A cast of the whole model changes nothing that another peer needs."""
    return digest(before.to(now.dtype)) == digest(now)

"""Shows a model's persistent buffers as plain tensors of a fixed shape, whatever their layout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zswarm.errors import ConfigError
from zswarm.optim.state import tensor_views
from zswarm.text import printable
from zswarm.wire.schema import ITEM_BYTES

_REMEDY = (
    "A run's buffers keep their shape and kind: run one forward pass, or prune, before wrapping "
    "the optimizer; or register the buffer with persistent=False, so that each peer keeps its own."
)
_SENDABLE = {getattr(torch, name, None) for name in ITEM_BYTES}


@dataclass
class _Buffer:
    """A module's attribute, which is looked up each time, as forward() may assign a new tensor."""

    name: str
    owner: nn.Module
    key: str
    shape: torch.Size
    dtype: torch.dtype
    opaque: bool

    def current(self) -> Tensor:
        tensor = getattr(self.owner, self.key, None)
        if not isinstance(tensor, Tensor):
            raise self.refusal("was removed or set to None")
        tensor = tensor.detach()  # whose shape stays, even if forward() resizes the buffer now
        both_float = tensor.is_floating_point() and self.dtype.is_floating_point
        if _shape(tensor) != self.shape or not (tensor.dtype == self.dtype or both_float):
            was, now = (self.shape, self.dtype), (_shape(tensor), tensor.dtype)
            raise self.refusal(
                f"changed from {tensor_views.describe(*was)} to {tensor_views.describe(*now)}"
            )
        if tensor_views.is_opaque(tensor) != self.opaque:
            raise self.refusal("changed between dense and sparse, quantized or wrapped")
        return tensor

    def refusal(self, what: str) -> ConfigError:
        return ConfigError(
            f"buffer '{printable(self.name)}' {what} after the optimizer was wrapped. {_REMEDY}"
        )


class ModelBuffers:
    """The buffers in the model's state_dict().

    Attributes:
        names: Of those that rounds, joiners and checkpoints carry.
        constants: The sparse, quantized and wrapped ones, by name. They cannot be averaged, and
            are treated as frozen parameters are.
    """

    def __init__(self, model: nn.Module | None, parameters: Sequence[Tensor]) -> None:
        self._model = nn.Module() if model is None else model
        _size_observers(self._model)
        found = _persistent_buffers(self._model)
        self._carried = [buffer for buffer in found if not buffer.opaque]
        self._constant = [buffer for buffer in found if buffer.opaque]
        self.names = [buffer.name for buffer in self._carried]
        self.constants = {b.name: getattr(b.owner, b.key) for b in self._constant}
        self._hashes = {n: tensor_views.fingerprint([t]) for n, t in self.constants.items()}
        self._hashed = {name: (t, _version(t)) for name, t in self.constants.items()}
        self._local_names: set[str] = set()
        self._stand_ins: dict[str, Tensor] | None = None
        # For a buffer that is a view of trainable parameters: those parameters.
        self._aliases: dict[str, list[Tensor]] = {}
        count = len(parameters)
        for first, second in tensor_views.overlaps([*parameters, *self._tensors()]):
            if first < count <= second:
                self._aliases.setdefault(self.names[second - count], []).append(parameters[first])

    def _tensors(self) -> list[Tensor]:
        return [buffer.current() for buffer in self._carried]

    def values(self) -> list[Tensor]:
        """Real, dense, local tensors, to be written only inside `writing`.

        Raises:
            ConfigError: A buffer no longer has the shape or the kind that it had.
        """
        return [self._value(buffer) for buffer in self._carried]

    def _value(self, buffer: _Buffer) -> Tensor:
        tensor = tensor_views.local(buffer.current())
        narrow = str(tensor.dtype).startswith("torch.float8")
        if not (narrow or tensor.is_complex() or tensor.dtype in _SENDABLE):
            tensor = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))  # packed bits
        if not (
            narrow or tensor.is_conj() or _is_read_only(tensor) or buffer.name in self._aliases
        ):
            return tensor_views.real(tensor)
        # A copy stands in. torch has hardly any arithmetic for 8-bit floats.
        stand_ins = {} if self._stand_ins is None else self._stand_ins
        if buffer.name not in stand_ins:
            dtype = torch.float32 if narrow else tensor.dtype
            copy = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
            stand_ins[buffer.name] = copy.copy_(tensor)
        return tensor_views.real(stand_ins[buffer.name])

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """At its end, what was written to `values` is in the model. Hold the replica's lock."""
        stand_ins = self._stand_ins = {}
        try:
            yield
        finally:
            self._stand_ins = None
            with torch.no_grad():
                for buffer in self._carried if stand_ins else ():
                    if buffer.name in stand_ins:
                        self._write(buffer, stand_ins[buffer.name])

    def _write(self, buffer: _Buffer, values: Tensor) -> None:
        tensor = tensor_views.local(buffer.current())
        if _is_read_only(tensor):
            # An expanded buffer stays one, as long as its values repeat.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            if tensor.is_inference() or not torch.equal(values[once].expand_as(values), values):
                setattr(buffer.owner, buffer.key, values.to(tensor.dtype))
                return
            tensor, values = tensor[once], values[once]
        # Parameters that share its memory have been given newer values than the buffer has.
        shared = [tensor_views.local(p) for p in self._aliases.get(buffer.name, ())]
        newer = [part.to("cpu", copy=True) for part in shared]
        tensor.copy_(values)
        for part, kept in zip(shared, newer, strict=True):
            part.copy_(kept)

    def require_unchanged(self) -> None:
        """Raise ConfigError for a change that peers could not follow. On the trainer's thread."""
        self._tensors()
        for buffer in self._constant:
            self._require_constant(buffer)
        buffers = [*self._carried, *self._constant]
        known = {id(getattr(buffer.owner, buffer.key, None)) for buffer in buffers}
        unknown = {
            name
            for name, tensor in self._model.named_buffers()
            if id(tensor) not in known and name not in self._local_names
        }
        if unknown:
            by_name = {buffer.name: buffer for buffer in buffers}
            for new in _persistent_buffers(self._model):
                if new.name in unknown and new.name not in by_name:
                    raise new.refusal("was added, or untied from another,")
                if new.name in unknown:  # its module was replaced
                    by_name[new.name].owner = new.owner
            self._local_names |= unknown - by_name.keys()

    def _require_constant(self, buffer: _Buffer) -> None:
        buffer.current()
        tensor = getattr(buffer.owner, buffer.key)
        hashed, version = self._hashed[buffer.name]
        if tensor is hashed and _version(tensor) == version:
            return
        if tensor_views.fingerprint([tensor]) != self._hashes[buffer.name]:
            raise ConfigError(
                f"buffer '{printable(buffer.name)}' has changed, but a sparse, quantized or "
                "wrapped tensor cannot be averaged. Make it a dense one, or register it with "
                "persistent=False, so that each peer keeps its own."
            )
        self._hashed[buffer.name] = tensor, _version(tensor)


def _shape(tensor: Tensor) -> torch.Size:
    return torch.Size() if tensor.is_nested else tensor.shape


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_read_only(tensor: Tensor) -> bool:
    return tensor_views.repeats(tensor) or tensor.is_inference()


def _persistent_buffers(model: nn.Module) -> list[_Buffer]:
    state = model.state_dict(keep_vars=True)
    saved = {id(value) for value in state.values()}
    found = []
    for name, tensor in model.named_buffers():
        if id(tensor) not in saved:
            continue
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ConfigError(
                f"buffer '{printable(name)}' has no values yet: "
                "load the weights, or run the lazy module once, before wrapping the optimizer"
            )
        path, _, key = name.rpartition(".")
        owner, opaque = model.get_submodule(path), tensor_views.is_opaque(tensor)
        found.append(_Buffer(name, owner, key, _shape(tensor), tensor.dtype, opaque))
    return found


def _size_observers(model: nn.Module) -> None:
    """Size the per-channel buffers of quantisation-aware training, as its first forward pass would.

    Only the fused observer, which is the default, takes infinite bounds for "nothing seen yet".
    """
    module: Any
    for module in model.modules():
        quantizer = getattr(module, "weight_fake_quant", None)
        if type(quantizer).__name__ != "FusedMovingAvgObsFakeQuantize":
            continue
        assert quantizer is not None
        observer = quantizer.activation_post_process
        if quantizer.is_per_channel and not observer.min_val.numel():
            channels = module.weight.shape[quantizer.ch_axis]
            observer.min_val.resize_(channels).fill_(math.inf)
            observer.max_val.resize_(channels).fill_(-math.inf)
            quantizer.scale.resize_(channels).fill_(1)
            quantizer.zero_point.resize_(channels).zero_()

"""Checks the user's tensors, puts them in order and describes them by a schema."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.tensors.codecs import Codec
from zswarm.tensors.compression import Compression, as_codec
from zswarm.tensors.devices import Streams, single_threaded
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire import schema as bounds
from zswarm.wire.schema import Schema, TensorSpec, bare_name

REDUCTIONS = ("mean", "trimmed_mean", "centered_clip")

_PLACEMENT_GETTERS = (
    Tensor.data_ptr,
    Tensor.is_contiguous,
    attrgetter("shape"),
    attrgetter("dtype"),
)


class TensorSet:
    """The tensors of one averager. The constructor raises `ConfigError` for unusable ones.

    It has no lock of its own: its users hold the averager's `TensorLock`.

    Attributes:
        given: A list or a dict, in the user's order.
        names, tensors: In the schema's order, tied tensors included.
        codecs: The codec objects that the schema names.
        binding: Grows whenever refresh() finds that a tensor's memory has moved.
        devices: Those that hold a tensor, other than the CPU.
        streams: The user's, as of the latest `note_streams`. Snapshots and loads are queued there.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor] | Mapping[str, Tensor],
        compression: Compression = "none",
        reduction: str = "mean",
    ) -> None:
        if not isinstance(reduction, str) or reduction not in REDUCTIONS:
            raise ConfigError(
                f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, "
                f"not {printable(repr(reduction), 80)}"
            )
        self.given = _collect(tensors)
        self.names, self.tensors = _in_order(self.given)
        named = isinstance(self.given, dict)
        plain = _describe(self.names, self.tensors, named)
        self.codecs: dict[str, Codec] = {}
        self.schema = Schema(self._with_codecs(plain, compression), reduction, named=named)
        if self.schema.elements > bounds.MAX_ELEMENTS:
            raise ConfigError(f"tensors has over {bounds.MAX_ELEMENTS} elements: split it")
        if len(self.schema.encode()) > limits.MAX_PAYLOAD_BYTES:
            raise ConfigError("the names of tensors are too long in all: shorten them")
        self.binding = 0
        self._placement = self._place()
        self.devices = _devices(self.tensors)
        self.streams = Streams.current(self.devices)

    @property
    def single_threaded(self) -> bool:
        """Whether other threads may use the tensors only while the user's thread waits for them."""
        return bool(self.devices) and single_threaded(self.devices)

    def note_streams(self) -> None:
        """On the user's thread, when it hands the tensors over."""
        if self.devices:
            self.streams = Streams.current(self.devices)

    def refresh(self, *, quick: bool = False) -> None:
        """Follow tensors whose memory has moved, as by `param.data = ...` or `module.to(...)`.

        Raises ConfigError if they no longer fit the schema. `quick` looks at addresses alone,
        which is enough to avoid stale memory but misses a new view of the same memory.
        """
        try:
            if quick and list(map(Tensor.data_ptr, self._current())) == self._placement[0]:
                return
            if not quick and self._place() == self._placement:
                return
        except (RuntimeError, TypeError):
            pass  # no longer a dense tensor: _describe() says which
        names, tensors = _in_order(_collect(self.given))
        change = _describe(names, tensors, self.schema.named).difference(self.schema, codecs=False)
        if change:
            change = change.replace(" here, ", " now, ").removesuffix(" there")
            raise ConfigError(
                f"tensors changed since the averager was made: {change.removesuffix(' here')} "
                "before. Restore them, or make a new averager."
            )
        self.tensors, self.devices = tensors, _devices(tensors)
        self._placement = self._place()
        self.binding += 1

    def _current(self) -> Iterable[Tensor]:
        return self.given.values() if isinstance(self.given, dict) else self.given

    def _place(self) -> list[list[Any]]:
        """Where and how the tensors lie in memory, for comparing with an earlier result."""
        # No Python loop, and no call that gives up the GIL: models have thousands of tensors.
        tensors = self._current()
        found: list[list[Any]] = [list(map(get, tensors)) for get in _PLACEMENT_GETTERS]
        if not all(found[1]):
            found.append(list(map(Tensor.stride, tensors)))
        return found

    def _with_codecs(self, plain: Schema, compression: Compression) -> list[TensorSpec]:
        choose = None
        if callable(compression) and not isinstance(compression, Codec | type):
            choose = compression
        else:
            codec = as_codec(compression)
        entries: list[TensorSpec] = []
        for entry in plain.entries:
            if entry.tie is not None:
                codec = self.codecs[entries[entry.tie].codec]
            elif choose is not None:
                choice = choose(entry.name, entry.elements)
                codec = as_codec(choice, f"compression for {plain.label(entry)}")
            if type(self.codecs.setdefault(codec.name, codec)) is not type(codec):
                raise ConfigError(f"compression: two different codecs are named '{codec.name}'")
            entries.append(TensorSpec(entry.name, entry.shape, entry.dtype, codec.name, entry.tie))
        return entries


def _devices(tensors: list[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def _collect(tensors: Any) -> list[Tensor] | dict[str, Tensor]:
    if isinstance(tensors, Tensor):
        raise ConfigError("tensors must be a sequence or a mapping of tensors: pass [tensor]")
    if isinstance(tensors, torch.nn.Module) and not isinstance(
        tensors, torch.nn.ParameterList | torch.nn.ParameterDict
    ):
        raise ConfigError("tensors is a module: pass dict(module.named_parameters())")
    if isinstance(tensors, set | frozenset):
        raise ConfigError("tensors is a set, whose order differs between peers: pass a list")
    given: list[Tensor] | dict[str, Tensor]
    if isinstance(tensors, Mapping | torch.nn.ParameterDict):
        given = dict(tensors.items())
        for name in given:
            if not isinstance(name, str) or len(name) > bounds.MAX_TENSOR_NAME or not _utf8(name):
                raise ConfigError(
                    f"the keys of tensors must be text of at most {bounds.MAX_TENSOR_NAME} "
                    f"characters, not {printable(repr(name), 80)}"
                )
    elif isinstance(tensors, Iterable) and not isinstance(tensors, str | bytes):
        given = list(tensors)
    else:
        raise ConfigError(
            f"tensors must be a sequence or a mapping of tensors, not {type(tensors).__name__}"
        )
    if len(given) > bounds.MAX_TENSORS:
        raise ConfigError(f"tensors has {len(given)} entries, over {bounds.MAX_TENSORS}")
    return given


def _utf8(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


def _in_order(given: list[Tensor] | dict[str, Tensor]) -> tuple[list[str], list[Tensor]]:
    if isinstance(given, list):
        return [str(index) for index in range(len(given))], list(given)
    names = sorted(given, key=lambda name: (bare_name(name), name))
    return names, [given[name] for name in names]


def _describe(names: list[str], tensors: list[Tensor], named: bool) -> Schema:
    """The schema of these tensors, without codecs. Tensors that are the same memory are tied."""
    entries = []
    first: dict[object, int] = {}
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        problem = _why_unusable(tensor)
        if problem:
            key = f"'{printable(name, 200)}'" if named else name
            raise ConfigError(f"tensors[{key}] {problem}")
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        place = (tensor.device, tensor.data_ptr(), shape, tensor.stride(), dtype)
        tie = first.setdefault(place, index) if tensor.numel() and tensor.data_ptr() else index
        entries.append(TensorSpec(name, shape, dtype, tie=None if tie == index else tie))
    return Schema(entries, named=named)


def _why_unusable(tensor: object) -> str | None:
    """Why this cannot be averaged in place, if it cannot."""
    if not isinstance(tensor, Tensor):
        pairs = isinstance(tensor, tuple) and len(tensor) == 2 and isinstance(tensor[0], str)
        hint = ": put (name, tensor) pairs in a dict" if pairs else ""
        return f"is a {type(tensor).__name__}, not a torch.Tensor{hint}"
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised: run its lazy module once first"
    if hasattr(tensor, "to_local"):
        return "is a distributed tensor: pass its to_local() shard"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested: pass a dense tensor"
    if tensor.is_meta:
        return "is on the meta device, so it holds no values: load the weights first"
    if tensor.is_complex():
        return "is complex: pass torch.view_as_real() of it"
    if str(tensor.dtype).removeprefix("torch.") not in bounds.ITEM_BYTES:
        return f"has the dtype {tensor.dtype}, which cannot be averaged"
    if tensor.dim() > bounds.MAX_DIMENSIONS:
        return f"has over {bounds.MAX_DIMENSIONS} dimensions"
    if tensor.is_neg() or _overlaps_itself(tensor):
        return "is an expanded, overlapping or negated view that cannot be written: clone() it"
    if tensor.numel() and not tensor.data_ptr() and tensor.device.type in ("cpu", "cuda"):
        return "has no memory of its own: pass the plain tensor that holds its values"
    return None


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride <= reach:
                return True
            reach += stride * (size - 1)
    return False

"""How a state lies in one run of bytes.

    the schema's tensors | the large arrays of the metadata | the outline | the outline's length

Arrays start at multiples of 64 bytes, and tied tensors appear once. The outline is the encoded
metadata with a stub in place of each large array. To tell stubs from the user's tuples, every
tuple in it ends with a tag. A sparse tensor is a tuple of its indices, its values and its shape,
and a tensor that is the very same memory as an earlier one is a tuple of that one's number.
"""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.tensors.memory import is_contiguous_cpu, memory_key
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.schema import MAX_DIMENSIONS, Schema
from zswarm.wire.values import decode_value, encode_value

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Array: TypeAlias = Tensor | np.ndarray[Any, Any]

ALIGNMENT = 64
SLICE_BYTES = 8 * limits.MIB  # the most that is copied off a device, or made contiguous, at once
_LARGE = 4 * limits.KIB  # a smaller array stays in the outline
_LENGTH = struct.Struct("<Q")
_TUPLE, _STUB, _SPARSE, _TIED = 0, 1, 2, 3


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class SnapshotLayout:
    """A state as `Snapshot.fill` will write it. Hold the tensors' lock while using it."""

    def __init__(self, schema: Schema, tensors: Sequence[Tensor], metadata: Any) -> None:
        found = [(tuple(t.shape), str(t.dtype).removeprefix("torch.")) for t in tensors]
        if found != [(entry.shape, entry.dtype) for entry in schema.entries]:
            raise ConfigError("the tensors no longer have the shapes and dtypes that they had")
        self._arrays: list[Array] = [
            tensor for tensor, e in zip(tensors, schema.entries, strict=True) if e.tie is None
        ]
        self._outline = encode_outline(metadata, self._arrays)
        self.size = sum(aligned(a.nbytes) for a in self._arrays) + len(self._outline) + _LENGTH.size

    def pieces(self) -> Iterator[memoryview]:
        """All bytes in order, in pieces of at most SLICE_BYTES."""
        for array in self._arrays:
            yield from _slices(array)
            if padding := -array.nbytes % ALIGNMENT:
                yield memoryview(bytes(padding))
        yield from _cut(memoryview(self._outline))
        yield memoryview(_LENGTH.pack(len(self._outline)))


def encode_outline(metadata: Any, large: list[Array]) -> bytes:
    """Encode the metadata, with stubs for its large arrays, which are appended to `large`.

    Raises `ConfigError` if the metadata cannot be sent.
    """
    try:
        return encode_value(_strip(metadata, large, {}, 0))
    except ConfigError as error:
        raise ConfigError(str(error).replace("send value", "send metadata", 1)) from None


def _strip(
    value: Any, large: list[Array], seen: dict[object, tuple[int, Tensor]], depth: int
) -> Any:
    """`seen` numbers the dense tensors, and holds them so that no address is used twice."""
    if depth > limits.MAX_VALUE_DEPTH:
        raise ConfigError(f"metadata is nested over {limits.MAX_VALUE_DEPTH} deep, or holds itself")
    if isinstance(value, Mapping):
        return {key: _strip(item, large, seen, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_strip(item, large, seen, depth + 1) for item in value]
        return items if isinstance(value, list) else (*items, _TUPLE)
    if isinstance(value, Tensor) and value.layout == torch.sparse_coo:
        entries = value.detach().coalesce()
        parts = _strip([entries.indices(), entries.values()], large, seen, depth + 1)
        return (*parts, list(value.shape), _SPARSE)
    if isinstance(value, Tensor):
        key = memory_key(value) if _is_dense(value) else None
        if key in seen:
            return (seen[key][0], _TIED)
        seen[key or object()] = len(seen), value
    # A stub shows its dtype by an empty array, which the codec of values checks at both ends.
    if isinstance(value, Tensor) and _is_dense(value) and value.nbytes >= _LARGE:
        large.append(value)
        return (torch.empty(0, dtype=value.dtype, device="cpu"), list(value.shape), _STUB)
    if type(value) in (np.ndarray, np.memmap) and value.nbytes >= _LARGE:
        large.append(value)
        return (np.empty(0, value.dtype), list(value.shape), _STUB)
    return value


def _is_dense(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return plain and tensor.dim() <= MAX_DIMENSIONS and not hasattr(tensor, "to_local")


def _cut(view: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(view), SLICE_BYTES):
        yield view[start : start + SLICE_BYTES]


def _slices(array: Array) -> Iterator[memoryview]:
    if not array.nbytes:
        return
    if isinstance(array, np.ndarray):
        yield from _cut(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return
    in_place = is_contiguous_cpu(array) and not (array.is_conj() or array.is_neg())
    if in_place:
        flat = array.detach().as_strided((array.numel(),), (1,))
        yield from _cut(flat.view(torch.uint8).numpy().data)
    elif array.nbytes <= SLICE_BYTES:
        copy = torch.empty(array.shape, dtype=array.dtype, device="cpu")
        yield from _slices(copy.copy_(array.detach()))
    elif len(array) == 1:
        yield from _slices(array.detach()[0])
    else:
        for rows in array.detach().split(max(SLICE_BYTES * len(array) // array.nbytes, 1)):
            yield from _slices(rows)


def unpack(
    schema: Schema, size: int, region: Callable[[int, int], Bytes]
) -> tuple[list[Tensor], Any]:
    """The tensors and the metadata in a donor's bytes, as views of `region(offset, length)`.

    Regions never overlap, and together they cover all bytes. Raises Malformed.
    """
    start = sum(aligned(entry.nbytes) for entry in schema.entries if entry.tie is None)
    if size < start + _LENGTH.size:
        raise Malformed("the state is smaller than its tensors")
    (length,) = _LENGTH.unpack(region(size - _LENGTH.size, _LENGTH.size).tobytes())
    end = size - _LENGTH.size - length
    if end < start:
        raise Malformed("the metadata is larger than the state")
    arrays = _Arrays(region, start, end)
    metadata = arrays.restore(decode_value(region(end, length).data))
    if arrays.position != end:
        raise Malformed("stray bytes in the state")
    return _schema_tensors(schema, region(0, start)), metadata


@dataclass
class _Arrays:
    """Puts the large arrays, in their order, back in place of their stubs."""

    region: Callable[[int, int], Bytes]
    position: int
    end: int
    tensors: list[Tensor] = field(default_factory=list)  # the dense ones so far

    def restore(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.restore(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        if isinstance(value, tuple):
            tag = value[-1] if value and type(value[-1]) is int else None
            if tag == _TUPLE:
                return tuple(self.restore(item) for item in value[:-1])
            if tag == _SPARSE:
                return _sparse([self.restore(item) for item in value[:-1]])
            if tag == _TIED and type(value[0]) is int and 0 <= value[0] < len(self.tensors):
                return self.tensors[value[0]]
            value = self._large(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
        return value

    def _large(self, stub: tuple[Any, ...]) -> Any:
        dtype, shape = _read_stub(stub)
        nbytes = math.prod(shape) * dtype.itemsize
        if self.position + aligned(nbytes) > self.end:
            raise Malformed("an array of the metadata is larger than its data")
        data = self.region(self.position, aligned(nbytes))[:nbytes]
        self.position += aligned(nbytes)
        if isinstance(dtype, torch.dtype):
            return _tensor(data, dtype, shape)
        return data.view(dtype).reshape(shape)


def _sparse(parts: list[Any]) -> Tensor:
    if [type(part) for part in parts] == [Tensor, Tensor, list] and not any(
        part.is_sparse for part in parts[:2]
    ):
        # Unchecked indices would make torch write out of bounds.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            return torch.sparse_coo_tensor(*parts, device="cpu", check_invariants=True)
    raise Malformed("a bad sparse tensor in the metadata")


def _read_stub(stub: tuple[Any, ...]) -> tuple[Any, Sequence[int]]:
    if len(stub) == 3 and isinstance(stub[0], Tensor | np.ndarray) and isinstance(stub[1], list):
        sample, shape, _ = stub
        if len(shape) <= MAX_DIMENSIONS and all(type(n) is int and n > 0 for n in shape):
            return sample.dtype, shape
    raise Malformed("a bad stub in the metadata")


def _schema_tensors(schema: Schema, data: Bytes) -> list[Tensor]:
    tensors: list[Tensor] = []
    position = 0
    for entry in schema.entries:
        if entry.tie is not None:
            tensors.append(tensors[entry.tie])
            continue
        own = data[position : position + entry.nbytes]
        tensors.append(_tensor(own, getattr(torch, entry.dtype), entry.shape))
        position += aligned(entry.nbytes)
    return tensors


def _tensor(data: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if dtype == torch.bool and data.max() > 1:
        raise Malformed("a bool that is neither 0 nor 1")
    return torch.frombuffer(data, dtype=dtype).view(shape).detach()

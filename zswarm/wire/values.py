"""Encodes users' values as bytes: msgpack types, tuples, numpy arrays and torch tensors.

An encoding is the length of a msgpack tree, the tree, and then the raw bytes of its arrays in the
order of their appearance. A tuple, array or tensor, for which msgpack has no type, is a list that
starts with a marker. Nothing is ever pickled.
"""

from __future__ import annotations

import importlib
import math
import struct
import sys
from collections.abc import Mapping
from typing import Any

import msgpack
import msgpack_numpy
import numpy as np

from zswarm.errors import ConfigError
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.schema import ITEM_BYTES, MAX_DIMENSIONS

# One byte on the wire can become an object of some seventy, so bytes alone bound no memory.
MAX_ITEMS = 4 * 1024 * 1024
# Tuples and complex numbers can be chosen to share a hash, which makes a dict quadratic.
MAX_ALIKE_KEYS = 64

_LENGTH = struct.Struct("<I")
_TUPLE, _NUMPY, _TENSOR = (msgpack.ExtType(code, b"") for code in (1, 2, 3))
_LIST_TAGS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_NUMPY_TYPES = frozenset(np.dtype(order + kind).str for order in "<>" for kind in "?bhiqBHIQefdFD")
_TENSOR_ITEM_BYTES = {**ITEM_BYTES, "complex32": 4, "complex64": 8, "complex128": 16}


def encode_value(value: Any) -> bytes:
    """Encode a value, or raise a ConfigError that says which part of it cannot be sent."""
    writer = _Writer()
    try:
        writer.write(value, 0)
    except _Unsendable as error:
        where = "value" + "".join(reversed(error.path))
        raise ConfigError(f"cannot send {printable(where, 200)}: {error}") from None
    tree = writer.packer.bytes()
    size = _LENGTH.size + len(tree) + sum(blob.nbytes for blob in writer.blobs)
    if size > limits.MAX_VALUE_BYTES:
        raise ConfigError(
            f"cannot send a value of {size} bytes: the limit is {limits.MAX_VALUE_BYTES}. Split it."
        )
    return b"".join([_LENGTH.pack(len(tree)), tree, *(blob.data for blob in writer.blobs)])


def decode_value(data: bytes | bytearray | memoryview) -> Any:
    """Decode another peer's bytes, or raise `Malformed`. Arrays and tensors own their memory."""
    view = memoryview(data).cast("B")
    if not _LENGTH.size < len(view) <= limits.MAX_VALUE_BYTES:
        raise Malformed(f"a value of {len(view)} bytes")
    end = _LENGTH.size + _LENGTH.unpack_from(view)[0]
    if not _LENGTH.size < end <= len(view):
        raise Malformed("a value is cut short")
    reader = _Reader(view[_LENGTH.size : end], view[end:])
    try:
        value = reader.read(0)
    except (msgpack.UnpackException, ValueError, TypeError, IndexError, OverflowError) as error:
        raise Malformed(f"an undecodable value: {printable(str(error), 200)}") from None
    if reader.unpacker.tell() != len(reader.tree) or len(reader.blobs):
        raise Malformed("stray bytes after a value")
    return value


class _Unsendable(Exception):
    """A part of a value cannot be encoded. `path` collects where it is, for the error."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[str] = []  # innermost first


class _Writer:
    """Encodes one value: its tree into `packer`, and the bytes of its arrays into `blobs`."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(autoreset=False, buf_size=256)
        self.blobs: list[np.ndarray[Any, Any]] = []
        self.items = 0

    def write(self, value: Any, depth: int) -> None:
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            self._numpy(value)
        elif value is None or isinstance(value, int | float | str | bytes | bytearray):
            self._plain(value)
        elif isinstance(value, memoryview):
            self._plain(value.tobytes())
        elif isinstance(value, list | tuple):
            self._sequence(value, depth + 1)
        elif isinstance(value, Mapping):
            self._mapping(value, depth + 1)
        elif "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            self._tensor(value)
        else:
            raise _Unsendable(
                f"it is a {printable(type(value).__qualname__)}. Use None, numbers, text, bytes, "
                "lists, tuples, dicts, numpy arrays or torch tensors."
            )

    def _plain(self, value: Any) -> None:
        try:
            self.packer.pack(value)
        except OverflowError:
            raise _Unsendable("it is an int that needs more than 64 bits") from None
        except UnicodeError:
            raise _Unsendable("it is a str that is not valid Unicode") from None

    def _enter(self, items: int, depth: int) -> None:
        self.items += items
        if depth > limits.MAX_VALUE_DEPTH:
            raise _Unsendable(f"it is nested over {limits.MAX_VALUE_DEPTH} deep, or holds itself")
        if self.items > MAX_ITEMS:
            raise _Unsendable(f"the value has over {MAX_ITEMS} items. Use an array or a tensor.")

    def _sequence(self, items: list[Any] | tuple[Any, ...], depth: int) -> None:
        self._enter(len(items), depth)
        self.packer.pack_array_header(len(items) + isinstance(items, tuple))
        if isinstance(items, tuple):
            self.packer.pack(_TUPLE)
        for index, item in enumerate(items):
            try:
                self.write(item, depth)
            except _Unsendable as error:
                error.path.append(f"[{index}]")
                raise

    def _mapping(self, items: Mapping[Any, Any], depth: int) -> None:
        self._enter(2 * len(items), depth)
        self.packer.pack_map_header(len(items))
        for key, item in items.items():
            try:
                self.write(key, depth)
                self.write(item, depth)
            except _Unsendable as error:
                error.path.append(f"[{key!r}]")
                raise

    def _numpy(self, value: Any) -> None:
        if value.dtype.str not in _NUMPY_TYPES or hasattr(value, "mask"):
            raise _Unsendable(
                f"it is a numpy {type(value).__name__} of dtype {printable(str(value.dtype))}. "
                "Only plain arrays of numbers or bools can be sent."
            )
        array = np.ascontiguousarray(value).reshape(-1)
        fields = msgpack_numpy.encode(array if isinstance(value, np.ndarray) else value)
        self._array([_NUMPY, fields[b"type"], value.shape, fields[b"nd"]], array)

    def _tensor(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in _TENSOR_ITEM_BYTES:
            raise _Unsendable(f"it is a Tensor of dtype {dtype}")
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise _Unsendable("it is a sparse, nested or meta Tensor. Send a dense one.")
        try:
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach())
            raw = flat.view(torch.uint8).numpy()
        except (RuntimeError, ValueError) as error:
            raise _Unsendable(f"this {type(tensor).__name__} cannot be read: {error}") from None
        self._array([_TENSOR, dtype, tuple(tensor.shape), True], raw)

    def _array(self, header: list[Any], blob: np.ndarray[Any, Any]) -> None:
        if len(header[2]) > MAX_DIMENSIONS:
            raise _Unsendable(f"it has over {MAX_DIMENSIONS} dimensions")
        self._enter(len(header), 0)
        self.packer.pack(header)
        self.blobs.append(blob)


class _Reader:
    """Decodes one value.

    It walks the tree itself, where msgpack would allocate a declared length before we could check
    it.
    """

    def __init__(self, tree: memoryview, blobs: memoryview) -> None:
        self.tree = tree
        self.blobs = blobs
        self.items = 0
        self.unpacker = msgpack.Unpacker(max_buffer_size=len(tree), max_ext_len=1)
        self.unpacker.feed(tree)

    def read(self, depth: int) -> Any:
        tag = self.tree[self.unpacker.tell()]
        if tag in _LIST_TAGS:
            return self._list(self.unpacker.read_array_header(), depth + 1)
        if tag in _MAP_TAGS:
            return self._map(self.unpacker.read_map_header(), depth + 1)
        value = self.unpacker.unpack()
        if isinstance(value, msgpack.ExtType | msgpack.Timestamp):
            raise Malformed("an unknown extension in a value")
        return value

    def _enter(self, items: int, depth: int) -> None:
        self.items += items
        if depth > limits.MAX_VALUE_DEPTH:
            raise Malformed(f"a value nested over {limits.MAX_VALUE_DEPTH} deep")
        if self.items > MAX_ITEMS:
            raise Malformed(f"a value of over {MAX_ITEMS} items")

    def _map(self, size: int, depth: int) -> dict[Any, Any]:
        self._enter(2 * size, depth)
        found: dict[Any, Any] = {}
        hashes: dict[int, int] = {}
        for _ in range(size):
            key = self.read(depth)
            if size > MAX_ALIKE_KEYS and not isinstance(key, str | bytes | int):
                alike = hashes[hash(key)] = hashes.get(hash(key), 0) + 1
                if alike > MAX_ALIKE_KEYS:
                    raise Malformed(f"a dict with over {MAX_ALIKE_KEYS} keys of one hash")
            found[key] = self.read(depth)
        return found

    def _list(self, size: int, depth: int) -> Any:
        marked = size and self.tree[self.unpacker.tell()] == 0xC7
        marker = self.unpacker.unpack() if marked else None
        if marker is None or marker == _TUPLE:
            size -= marker is not None
            self._enter(size, depth)
            items = [self.read(depth) for _ in range(size)]
            return items if marker is None else tuple(items)
        if marker not in (_NUMPY, _TENSOR) or size != 4:
            raise Malformed("an unknown extension in a value")
        self._enter(size, 0)
        dtype, shape, whole = self._scalar(str), self._shape(), self._scalar(bool)
        return self._numpy(dtype, shape, whole) if marker == _NUMPY else self._tensor(dtype, shape)

    def _scalar(self, kind: type) -> Any:
        tag = self.tree[self.unpacker.tell()]
        value = None if tag in _LIST_TAGS or tag in _MAP_TAGS else self.unpacker.unpack()
        if type(value) is not kind:
            raise Malformed("a bad array header")
        return value

    def _shape(self) -> tuple[int, ...]:
        dimensions = self.unpacker.read_array_header()
        if dimensions > MAX_DIMENSIONS:
            raise Malformed(f"an array of {dimensions} dimensions")
        shape = tuple(self._scalar(int) for _ in range(dimensions))
        if any(size < 0 for size in shape) or math.prod(filter(None, shape)) > 2**56:
            raise Malformed("an array of an impossible shape")
        return shape

    def _blob(self, size: int, boolean: bool) -> np.ndarray[Any, Any]:
        if size > len(self.blobs):
            raise Malformed("an array is larger than its data")
        blob, self.blobs = np.frombuffer(self.blobs[:size], np.uint8), self.blobs[size:]
        if boolean and size and blob.max() > 1:
            raise Malformed("a bool that is neither 0 nor 1")
        return blob

    def _numpy(self, dtype: str, shape: tuple[int, ...], whole: bool) -> Any:
        # msgpack-numpy unpickles object arrays, so it sees only fields that we built and checked.
        if dtype not in _NUMPY_TYPES or (shape and not whole):
            raise Malformed(f"a numpy value of dtype '{printable(dtype, 40)}'")
        blob = self._blob(math.prod(shape) * np.dtype(dtype).itemsize, dtype == "|b1")
        fields = {b"nd": whole, b"type": dtype, b"shape": shape, b"data": blob.copy()}
        return msgpack_numpy.decode(fields)

    def _tensor(self, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype not in _TENSOR_ITEM_BYTES:
            raise Malformed(f"a tensor of dtype '{printable(dtype, 40)}'")
        blob = self._blob(math.prod(shape) * _TENSOR_ITEM_BYTES[dtype], dtype == "bool")
        torch = importlib.import_module("torch")
        if not hasattr(torch, dtype):
            raise Malformed(f"a tensor of dtype {dtype}, which this version of torch lacks")
        with torch.inference_mode(False):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            if len(blob):
                tensor.view(-1).view(torch.uint8).numpy()[:] = blob
        return tensor

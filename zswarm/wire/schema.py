"""Describes what a peer averages, without torch: shapes, dtypes, codecs and the reduction."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated

import msgspec
from msgspec import Meta

from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import DECODE_ERRORS, Malformed, Part

MAX_TENSORS = 100_000
MAX_TENSOR_NAME = 1000
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 2**36
LABEL = r"\A[A-Za-z0-9_.:=,()+-]{1,64}\Z"  # the name of a codec or a reduction

ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64"), 8),
}

_Label = Annotated[str, Meta(pattern=LABEL)]
_Size = Annotated[int, Meta(ge=0, le=MAX_ELEMENTS)]
_WRAPPERS = re.compile(r"\A(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def bare_name(name: str) -> str:
    """A tensor's name without what DistributedDataParallel and torch.compile add to it."""
    return _WRAPPERS.sub("", name)


class TensorSpec(Part, frozen=True):
    """One tensor. `tie` is the index of an earlier entry that is the very same memory."""

    name: Annotated[str, Meta(max_length=MAX_TENSOR_NAME)]
    shape: Annotated[tuple[_Size, ...], Meta(max_length=MAX_DIMENSIONS)]
    dtype: _Label
    codec: _Label = "none"
    tie: Annotated[int, Meta(ge=0)] | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


class _Encoded(Part, frozen=True):
    entries: Annotated[tuple[TensorSpec, ...], Meta(max_length=MAX_TENSORS)]
    reduction: _Label
    named: bool


_decoder = msgspec.msgpack.Decoder(_Encoded)


class Schema:
    """The tensors of an averager, in the order in which they travel.

    Tensors of a sequence are matched by position, and their names are their indices. Tensors of
    a mapping (`named`) are matched by name: they are sorted by it, and it counts in the digests.
    """

    def __init__(
        self, entries: Iterable[TensorSpec], reduction: str = "mean", *, named: bool = False
    ) -> None:
        self.entries = tuple(entries)
        self.reduction = reduction
        self.named = named

    @cached_property
    def elements(self) -> int:
        """The number of values, with tied tensors counted once."""
        return sum(entry.elements for entry in self.entries if entry.tie is None)

    @cached_property
    def nbytes(self) -> int:
        """The size in memory, with tied tensors counted once."""
        return sum(entry.nbytes for entry in self.entries if entry.tie is None)

    @cached_property
    def state_digest(self) -> str:
        """Equal for peers that can load each other's state."""
        return _digest([(self._key(e), e.shape, e.dtype, e.tie) for e in self.entries])

    @cached_property
    def digest(self) -> str:
        """Equal for peers that can average together."""
        return _digest([self.state_digest, self.reduction, [e.codec for e in self.entries]])

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(_Encoded(self.entries, self.reduction, self.named))

    @classmethod
    def decode(cls, data: bytes | memoryview) -> Schema:
        """Read another peer's schema. Raises `Malformed`."""
        if len(data) > limits.MAX_PAYLOAD_BYTES:
            raise Malformed(f"a schema of {len(data)} bytes")
        try:
            found = _decoder.decode(data)
        except DECODE_ERRORS as error:
            raise Malformed(f"a bad schema: {printable(str(error))}") from None
        for index, entry in enumerate(found.entries):
            if entry.dtype not in ITEM_BYTES:
                raise Malformed(f"a schema with the unknown dtype {entry.dtype}")
            if entry.tie is not None:
                first = found.entries[min(entry.tie, index)]
                if first.tie is not None or (first.shape, first.dtype) != (
                    entry.shape,
                    entry.dtype,
                ):
                    raise Malformed("a schema with an impossible tie")
        schema = cls(found.entries, found.reduction, named=found.named)
        if schema.elements > MAX_ELEMENTS:
            raise Malformed(f"a schema of over {MAX_ELEMENTS} elements")
        return schema

    def difference(self, other: Schema, *, codecs: bool = True) -> str | None:
        """The first difference in words that are safe to print; None if the digests agree."""
        found = self._name_difference(other) or self._tensor_difference(other)
        if found or not codecs:
            return found
        for ours, theirs in zip(self.entries, other.entries, strict=True):
            if ours.codec != theirs.codec:
                return (
                    f"{self.label(ours)} has compression '{ours.codec}' here, "
                    f"'{theirs.codec}' there"
                )
        if self.reduction != other.reduction:
            return f"the reduction is '{self.reduction}' here, '{other.reduction}' there"
        return None

    def label(self, entry: TensorSpec) -> str:
        """How errors refer to a tensor."""
        name = printable(entry.name, 200)
        return f"tensor '{name}'" if self.named else f"tensor {name}"

    def _key(self, entry: TensorSpec) -> str | None:
        return bare_name(entry.name) if self.named else None

    def _name_difference(self, other: Schema) -> str | None:
        if self.named != other.named and self.entries and other.entries:
            forms = ("a sequence", "a mapping from names")
            return f"the tensors are {forms[self.named]} here, {forms[other.named]} there"
        for one, two, text in (
            (self, other, "here, but not there"),
            (other, self, "there, but not here"),
        ):
            keys = {two._key(entry) for entry in two.entries}
            for entry in one.entries:
                if one.named and one._key(entry) not in keys:
                    return f"{one.label(entry)} exists {text}"
        return None

    def _tensor_difference(self, other: Schema) -> str | None:
        for ours, theirs in zip(self.entries, other.entries, strict=False):
            if self._key(ours) != other._key(theirs):
                return f"{self.label(ours)} here stands where {other.label(theirs)} does there"
            if ours.shape != theirs.shape:
                return f"{self.label(ours)} is {ours.shape} here, {theirs.shape} there"
            if ours.dtype != theirs.dtype:
                return f"{self.label(ours)} is {ours.dtype} here, {theirs.dtype} there"
            if ours.tie != theirs.tie:
                return f"{self.label(ours)} is {self._tie(ours)} here, {other._tie(theirs)} there"
        if len(self.entries) != len(other.entries):
            return f"the number of tensors is {len(self.entries)} here, {len(other.entries)} there"
        return None

    def _tie(self, entry: TensorSpec) -> str:
        return "not tied" if entry.tie is None else f"tied to {self.label(self.entries[entry.tie])}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Schema({len(self.entries)} tensors, {self.nbytes} bytes, {self.digest[:8]})"


def _digest(value: object) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=16).hexdigest()

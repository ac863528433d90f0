"""Where each tensor lies in the chunks of a round. All peers derive the same from the schema.

The tensors of one dtype and codec form a `FlatVector`. `Chunks` cuts each vector into chunks. The
range of its vector that a chunk covers is a `Span`, and it holds one or more `TensorSlice`s.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from zswarm.errors import ConfigError
from zswarm.tensors.codecs import BUILT_IN, Codec
from zswarm.tensors.compression import effective_codec, padded, working_dtype
from zswarm.tensors.top_k import TopK
from zswarm.wire import limits
from zswarm.wire.schema import Schema

MIN_CHUNK_ELEMENTS = 2**14


class TensorSlice(NamedTuple):
    """Elements [start, stop) of tensor number `tensor`, which lie at offset `at` of a span."""

    tensor: int
    start: int
    stop: int
    at: int


class FlatVector:
    """The tensors of one dtype and codec laid end to end, each padded to the codec's block.

    It only maps positions, and holds no values.
    """

    def __init__(self, dtype: torch.dtype, codec: Codec) -> None:
        self.dtype = dtype
        self.codec = codec
        # The mean of sparse chunks is dense, so a reducer sends it in another form.
        self.result_codec = BUILT_IN["int8"] if isinstance(codec, TopK) else codec
        self.working_dtype = working_dtype(dtype) if dtype.is_floating_point else dtype
        self.codec_dtype = dtype if codec.lossless else self.working_dtype  # what the codec sees
        self.length = 0
        self._offsets: list[int] = []
        self._tensors: list[tuple[int, int]] = []

    def append(self, tensor: int, elements: int) -> None:
        self._offsets.append(self.length)
        self._tensors.append((tensor, elements))
        self.length += padded(elements, self.codec)

    def wire_bytes(self, elements: int) -> int:
        return self.codec.wire_bytes(elements, self.codec_dtype)

    def slices(self, start: int, stop: int) -> Iterator[TensorSlice]:
        """What [start, stop) holds, in order. The gaps between the slices are padding."""
        for place in range(bisect_right(self._offsets, start) - 1, len(self._offsets)):
            offset, (tensor, elements) = self._offsets[place], self._tensors[place]
            if offset >= stop:
                return
            first = max(start - offset, 0)
            yield TensorSlice(tensor, first, min(stop - offset, elements), offset + first - start)


class Span(NamedTuple):
    """Elements [start, stop) of a flat vector."""

    vector: FlatVector
    start: int
    stop: int

    @property
    def elements(self) -> int:
        return self.stop - self.start


def plan_vectors(schema: Schema, codecs: Mapping[str, Codec]) -> list[FlatVector]:
    """Sort the schema's tensors into flat vectors. Tied and empty tensors are left out.

    `codecs` has the user's own, by name. Raises `ConfigError` if one is missing.
    """
    vectors: dict[tuple[str, str], FlatVector] = {}
    for index, entry in enumerate(schema.entries):
        elements = entry.elements
        if entry.tie is not None or not elements:
            continue
        chosen = BUILT_IN.get(entry.codec) or codecs.get(entry.codec) or TopK.named(entry.codec)
        if chosen is None:
            raise ConfigError(
                f"{schema.label(entry)} uses the custom codec '{entry.codec}', which this peer "
                "does not have. Give it the same tensors and compression as the others."
            )
        dtype = getattr(torch, entry.dtype, None)
        if dtype is None:
            raise ConfigError(f"{schema.label(entry)} is {entry.dtype}: upgrade torch to use that")
        codec = effective_codec(chosen, dtype, elements)
        if (entry.dtype, codec.name) not in vectors:
            vectors[entry.dtype, codec.name] = FlatVector(dtype, codec)
        vectors[entry.dtype, codec.name].append(index, elements)
    return list(vectors.values())


class Chunks:
    """The flat vectors cut into numbered chunks. `sizes` has each one's estimated wire bytes.

    No chunk spans two vectors. A chunk of 8-byte values has half of `chunk_elements`.
    """

    def __init__(self, vectors: list[FlatVector], chunk_elements: int) -> None:
        low, high = MIN_CHUNK_ELEMENTS, limits.MAX_CHUNK_ELEMENTS
        if not low <= chunk_elements <= high or chunk_elements & (chunk_elements - 1):
            raise ConfigError(
                f"chunk_elements must be a power of two from {low} to {high}, not {chunk_elements}"
            )
        self.sizes: list[int] = []
        self._firsts: list[int] = []
        self._steps: list[tuple[FlatVector, int]] = []
        for vector in vectors:
            step = chunk_elements // 2 if vector.dtype.itemsize == 8 else chunk_elements
            self._firsts.append(len(self.sizes))
            self._steps.append((vector, step))
            whole, rest = divmod(vector.length, step)
            self.sizes += [vector.wire_bytes(step)] * whole
            if rest:
                self.sizes.append(vector.wire_bytes(rest))

    def span(self, chunk: int) -> Span:
        if not 0 <= chunk < len(self.sizes):
            raise IndexError(f"chunk {chunk} of {len(self.sizes)}")
        place = bisect_right(self._firsts, chunk) - 1
        vector, step = self._steps[place]
        start = (chunk - self._firsts[place]) * step
        return Span(vector, start, min(start + step, vector.length))

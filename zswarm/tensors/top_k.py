"""The sparse codec of SparseLoCo: the largest values of each tile, in two bits each.

docs/compression.md states the format. The indices are in Elias-Fano coding, which has a fixed size
and is within a bit of the least that they can take.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zswarm.tensors import two_bit
from zswarm.tensors.codecs import Codec, expect_length

TILE_SIDE = 64
TILE = TILE_SIDE * TILE_SIDE
MOST_KEPT = TILE // 4
_CACHED = 1 << 16  # values that are worked on at a time, to stay in the cache
_NAME = re.compile(rf"top([1-9][0-9]{{0,3}})of{TILE}")
_POSITIONS = np.arange(TILE, dtype=np.uint32)
_SIZE_BITS = np.uint32(0x7FFFFFFF & ~(TILE - 1))  # a float's, without its sign and its last bits
_LARGEST = float(np.finfo(np.float32).max)


class SparseChunk(NamedTuple):
    """A decoded chunk, with a row for each tile. `indices` count from the chunk's start."""

    indices: NDArray[np.int64]
    codes: two_bit.Codes
    levels: two_bit.Floats


class TopK(Codec):
    """Keeps `kept` of every 4,096 values.

    Attributes:
        error_decay: Error feedback keeps this much of what was not sent, from round to round.
    """

    block = TILE

    def __init__(self, kept: int, error_decay: float = 1.0) -> None:
        self.kept, self.error_decay, self.name = kept, error_decay, f"top{kept}of{TILE}"
        self._low_bits = (TILE // kept).bit_length() - 1
        self._field_bits = kept * (self._low_bits + 2)
        self._mark_bits = kept + (TILE >> self._low_bits) - 1
        self._tile_bytes = 4 + -(-(self._field_bits + self._mark_bits) // 8)

    @classmethod
    def named(cls, name: str) -> TopK | None:
        """The codec of that name, for a peer that has only the schema."""
        match = _NAME.fullmatch(name)
        return cls(int(match[1])) if match and int(match[1]) <= MOST_KEPT else None

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        return elements // TILE * self._tile_bytes

    def encode(self, values: Tensor) -> memoryview:
        if values.dtype is not torch.float32:
            values = values.clamp(-_LARGEST, _LARGEST).float()
        tiles, low_bits = values.numpy().reshape(-1, TILE), self._low_bits
        indices, count = self._largest(tiles), len(tiles)
        codes, magnitudes = two_bit.quantize(tiles.take(indices + _row_starts(count, TILE)))

        fields = ((indices & ((1 << low_bits) - 1)) << 2 | codes).astype("<u2")
        bits = np.unpackbits(fields.view(np.uint8), bitorder="little").reshape(count, -1, 16)
        row = np.zeros((count, self._field_bits + self._mark_bits), np.uint8)
        row[:, : self._field_bits] = bits[..., : low_bits + 2].reshape(count, -1)
        marked = (indices >> low_bits) + np.arange(self.kept) + self._field_bits
        row.ravel()[marked + _row_starts(*row.shape)] = 1
        packed = np.packbits(row, axis=1, bitorder="little")
        return np.concatenate([magnitudes.view(np.uint8), packed], axis=1).ravel().data

    def _largest(self, tiles: two_bit.Floats) -> NDArray[np.int64]:
        """The places of each tile's largest values, in order."""
        largest = np.empty((len(tiles), self.kept), np.uint32)
        for start in range(0, len(tiles), step := _CACHED // TILE):
            # With its position in place of its last bits, each size is unique and names its place.
            # Partitioning those integers is several times faster than topk() or argpartition().
            keys = tiles[start : start + step].view(np.uint32) & _SIZE_BITS
            keys |= _POSITIONS
            keys.partition(TILE - self.kept, axis=1)
            largest[start : start + step] = keys[:, -self.kept :]
        return np.sort(largest & np.uint32(TILE - 1), axis=1).astype(np.int64)

    def unpack(self, payload: memoryview, elements: int) -> SparseChunk:
        """Raises `ValueError` unless each tile names `kept` different places within itself."""
        expect_length(payload, self.wire_bytes(elements, torch.float32))
        rows = np.frombuffer(payload, np.uint8).reshape(-1, self._tile_bytes)
        count, kept, width = len(rows), self.kept, self._low_bits + 2
        levels = two_bit.levels(rows[:, :4].copy().view(np.uint16))
        bits = np.unpackbits(rows[:, 4:], axis=1, bitorder="little")
        marks = bits[:, self._field_bits :][:, : self._mark_bits].astype(bool)
        if (np.count_nonzero(marks, axis=1) != kept).any():
            raise ValueError("a tile with the wrong number of indices")
        if width == 8:  # as at the default density
            fields = rows[:, 4 : 4 + kept]
        else:
            places = 1 << np.arange(width, dtype=np.uint16)
            fields = bits[:, : self._field_bits].reshape(count, kept, width) @ places
        high = np.flatnonzero(marks).reshape(count, kept) - _row_starts(*marks.shape)
        high -= np.arange(kept)
        indices = high << self._low_bits | fields >> 2
        if (indices[:, 1:] <= indices[:, :-1]).any():
            raise ValueError("a tile whose indices repeat, or are out of order")
        indices += _row_starts(count, TILE)
        return SparseChunk(indices, (fields & 3).astype(np.uint8), levels)

    def decode(self, payload: memoryview, out: Tensor) -> None:
        chunk = self.unpack(payload, len(out))
        out.zero_().numpy()[chunk.indices] = two_bit.look_up(chunk.levels, chunk.codes)


def _row_starts(rows: int, length: int) -> NDArray[np.int64]:
    """Added to each row's indices, it makes them flat, which numpy follows much faster."""
    return np.arange(0, rows * length, length, dtype=np.int64)[:, None]


def to_tiles(values: Tensor) -> None:
    """Reorder a contiguous tensor's memory in place, so that each 4,096 values are a square tile.

    Its first dimension counts as rows. Rows left over stay as they are, and so does a tensor whose
    rows cannot be cut into tiles.
    """
    if (bands := _bands(values)) is not None:
        for some in bands.split(max(_CACHED // bands.shape[1], 1)):
            tiled = some.view(len(some), TILE_SIDE, -1, TILE_SIDE).transpose(1, 2).contiguous()
            some.copy_(tiled.view_as(some))


def from_tiles(tiled: Tensor) -> Tensor:
    """The inverse of `to_tiles`, as a new tensor."""
    values = tiled.clone()
    if (source := _bands(tiled)) is not None and (target := _bands(values)) is not None:
        squares = source.view(len(source), -1, TILE_SIDE, TILE_SIDE)
        target.view(len(target), TILE_SIDE, -1, TILE_SIDE).copy_(squares.transpose(1, 2))
    return values


def _bands(values: Tensor) -> Tensor | None:
    """A view with one row for each whole band of 64 rows. None if tiling would change nothing."""
    if values.dim() < 2 or len(values) < TILE_SIDE:
        return None
    rows, columns = len(values) - len(values) % TILE_SIDE, values[0].numel()
    if columns <= TILE_SIDE or columns % TILE_SIDE:
        return None
    return values[:rows].view(-1, TILE_SIDE * columns)

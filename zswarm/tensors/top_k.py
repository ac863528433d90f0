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
        # With its position in place of its last bits, each size is unique and names its place.
        # Partitioning those integers is several times faster than topk() or argpartition().
        keys = tiles.view(np.uint32) & _SIZE_BITS
        keys |= _POSITIONS
        keys.partition(TILE - self.kept, axis=1)
        indices = np.sort(keys[:, -self.kept :] & np.uint32(TILE - 1), axis=1).astype(np.int64)
        codes, magnitudes = two_bit.quantize(np.take_along_axis(tiles, indices, axis=1))

        fields = ((indices & ((1 << low_bits) - 1)) << 2 | codes).astype("<u2")
        bits = np.unpackbits(fields[..., None].view(np.uint8), axis=2, bitorder="little")
        marks = np.zeros((len(tiles), self._mark_bits), np.uint8)
        np.put_along_axis(marks, (indices >> low_bits) + np.arange(self.kept), 1, axis=1)
        row = np.concatenate([bits[..., : low_bits + 2].reshape(len(tiles), -1), marks], axis=1)
        packed = np.packbits(row, axis=1, bitorder="little")
        return np.concatenate([magnitudes.view(np.uint8), packed], axis=1).ravel().data

    def unpack(self, payload: memoryview, elements: int) -> SparseChunk:
        """Raises `ValueError` unless each tile names `kept` different places within itself."""
        expect_length(payload, self.wire_bytes(elements, torch.float32))
        rows = np.frombuffer(payload, np.uint8).reshape(-1, self._tile_bytes)
        count, kept, width = len(rows), self.kept, self._low_bits + 2
        levels = two_bit.levels(rows[:, :4].copy().view(np.uint16))
        bits = np.unpackbits(rows[:, 4:], axis=1, bitorder="little")
        marks = bits[:, self._field_bits :][:, : self._mark_bits]
        if (np.count_nonzero(marks, axis=1) != kept).any():
            raise ValueError("a tile with the wrong number of indices")
        fields = bits[:, : self._field_bits].reshape(count, kept, width) @ (
            1 << np.arange(width, dtype=np.uint16)
        )
        high = np.nonzero(marks)[1].reshape(count, kept) - np.arange(kept)
        indices = high << self._low_bits | fields >> 2
        if (indices[:, 1:] <= indices[:, :-1]).any():
            raise ValueError("a tile whose indices repeat, or are out of order")
        indices += np.arange(0, elements, TILE)[:, None]
        return SparseChunk(indices, (fields & 3).astype(np.uint8), levels)

    def decode(self, payload: memoryview, out: Tensor) -> None:
        chunk = self.unpack(payload, len(out))
        out.zero_().numpy()[chunk.indices] = two_bit.look_up(chunk.levels, chunk.codes)


def to_tiles(values: Tensor) -> None:
    """Reorder a contiguous tensor's memory in place, so that each 4,096 values are a square tile.

    Its first dimension counts as rows. Rows left over stay as they are, and so does a tensor whose
    rows cannot be cut into tiles.
    """
    if (bands := _bands(values)) is not None:
        tiled = bands.view(len(bands), TILE_SIDE, -1, TILE_SIDE).transpose(1, 2).contiguous()
        bands.copy_(tiled.view_as(bands))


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

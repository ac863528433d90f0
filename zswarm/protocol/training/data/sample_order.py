"""The order of the samples: for each epoch a permutation that is computed, and never stored.

Checkpoints name samples by position, so a change to this order needs a new checkpoint format.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np

from zswarm.protocol.training.data import ranges
from zswarm.wire.training import DataPlan, Ranges

_BLOCK = 16384  # positions that are computed at once
_ROUNDS = 8
_ODD, _OTHER_ODD, _FOLD = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 29))


def indices(plan: DataPlan, positions: Ranges) -> list[int]:
    """The dataset's index for each of these positions."""
    found: list[int] = []
    for start, stop in ranges.pairs(positions):
        while start < stop:
            epoch, place = divmod(start, plan.length)
            count = min(stop - start, plan.length - place, _BLOCK - place % _BLOCK)
            if plan.shuffle:
                block, offset = divmod(place, _BLOCK)
                found += _shuffled(plan.length, plan.seed, epoch, block)[offset : offset + count]
            else:
                found += range(place, place + count)
            start += count
    return found


@functools.lru_cache(maxsize=4)
def _shuffled(length: int, seed: int, epoch: int, block: int) -> list[int]:
    """A Feistel network permutes a power of four. Values beyond `length` go through it again."""
    digest = hashlib.blake2b(f"{seed} {epoch}".encode(), digest_size=8 * _ROUNDS).digest()
    keys = np.frombuffer(digest, dtype="<u8")
    half_bits = max(2, ((length - 1).bit_length() + 1) // 2)
    values = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, length), dtype=np.uint64)
    beyond = np.arange(len(values))
    while len(beyond):
        values[beyond] = _feistel(values[beyond], keys, half_bits)
        beyond = beyond[values[beyond] >= np.uint64(length)]
    order: list[int] = values.tolist()
    return order


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, top = np.uint64(half_bits), np.uint64(64 - half_bits)
    left, right = values >> shift, values & np.uint64((1 << half_bits) - 1)
    for key in keys:
        mixed = (right + key) * _ODD
        mixed = (mixed ^ (mixed >> _FOLD)) * _OTHER_ODD
        left, right = right, left ^ (mixed >> top)
    permuted: np.ndarray = (left << shift) | right
    return permuted

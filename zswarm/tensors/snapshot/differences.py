"""Lossless differences between the chunks of two snapshots of one state.

A chunk is read as 16-bit words, and padded with zeros to the full chunk size. A difference is

    the length of the mask | the mask, one bit a word, in lz4 | the new value of each marked word

It holds values and no increments, so the union of several masks leads from any older chunk to the
newest. A donor therefore keeps one snapshot and a few masks, however its followers are spread.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import lz4.block
import numpy as np

from zswarm.tensors.snapshot.layout import Bytes

MAX_CHANGES = 64  # remembered for one chunk
_LOG_SHARE = 4  # the masks of a chunk take at most a quarter of its size
# With this share of the words changed, a difference no longer halves a chunk, and costs thrice the
# CPU time of sending it whole. A step of fp32 weights changes at least the lower half of each.
_DENSE = 0.44
_DENSE_ON_A_FAST_LINK = 0.25  # and with this share it takes longer to make than the chunk to send
_LENGTH = struct.Struct("<I")

UNCHANGED = _LENGTH.pack(0)


class Change(NamedTuple):
    """The words of one chunk that differ between a snapshot and the one before it."""

    old_hash: bytes
    mask: bytes


ChangeLog = tuple[Change, ...]  # of one chunk, the latest first


def extend(log: ChangeLog, old_hash: bytes, old: Any, new: Any, chunk_bytes: int) -> ChangeLog:
    """The log of the chunk `new`, given that of the chunk `old`."""
    changed = _words(old, chunk_bytes) != _words(new, chunk_bytes)
    if np.count_nonzero(changed) > _DENSE * len(new) / 2:
        return ()
    kept, room = [], chunk_bytes // _LOG_SHARE
    for change in (Change(old_hash, _compress(np.packbits(changed))), *log)[:MAX_CHANGES]:
        if (room := room - len(change.mask)) < 0:
            break
        kept.append(change)
    return tuple(kept)


def encode(log: ChangeLog, old_hash: bytes, new: Any, chunk_bytes: int, slow: bool) -> bytes | None:
    """The difference from the chunk with that hash. None if it is unknown, or would not pay.

    Args:
        slow: Whether the link is slow enough for a dense difference to pay.
    """
    depth = next((n for n, change in enumerate(log, 1) if change.old_hash == old_hash), 0)
    if not depth:
        return None
    union = np.zeros(chunk_bytes // 16, np.uint8)
    for change in log[:depth]:
        union |= _decompress(change.mask, chunk_bytes)
    changed = np.unpackbits(union).view(bool)
    if np.count_nonzero(changed) > (_DENSE if slow else _DENSE_ON_A_FAST_LINK) * len(new) / 2:
        return None
    mask = _compress(union)
    values = _words(new, chunk_bytes)[np.flatnonzero(changed)]
    difference = b"".join([_LENGTH.pack(len(mask)), mask, values.data])
    return difference if len(difference) < len(new) else None


def apply(difference: Any, old: Bytes, chunk_bytes: int) -> Bytes:
    """The padded chunk that another peer's difference makes of `old`. Check it against its hash.

    Raises:
        ValueError, lz4.block.LZ4BlockError: The difference is malformed.
    """
    data = memoryview(difference).cast("B")
    words = _words(old, chunk_bytes)
    if data == UNCHANGED:
        return words.view(np.uint8)
    if len(data) <= _LENGTH.size:
        raise ValueError("a difference without a mask")
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    changed = np.unpackbits(_decompress(data[_LENGTH.size : end], chunk_bytes)).view(bool)
    places, values = np.flatnonzero(changed), np.frombuffer(data[end:], np.uint16)
    if len(places) != len(values):
        raise ValueError("a difference without one value for each marked word")
    words = words.copy()
    words[places] = values
    return words.view(np.uint8)


def _words(chunk: Any, chunk_bytes: int) -> np.ndarray[Any, np.dtype[np.uint16]]:
    data = np.frombuffer(chunk, np.uint8)
    if len(data) < chunk_bytes:
        data = np.concatenate([data, np.zeros(chunk_bytes - len(data), np.uint8)])
    return data.view(np.uint16)


def _compress(mask: Bytes) -> bytes:
    return bytes(lz4.block.compress(mask, store_size=False))


def _decompress(mask: Any, chunk_bytes: int) -> Bytes:
    bits = lz4.block.decompress(mask, uncompressed_size=chunk_bytes // 16)
    if len(bits) != chunk_bytes // 16:
        raise ValueError("a mask without one bit for each word")
    return np.frombuffer(bits, np.uint8)

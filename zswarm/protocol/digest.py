"""Hashes of sets, by which two peers find out where their member lists or records differ."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

BUCKETS = 64


@functools.lru_cache(maxsize=1 << 15)
def fingerprint(text: str) -> int:
    """A 56-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "big")


def bucket(key: str) -> int:
    return fingerprint(key) % BUCKETS


class Digest:
    """The XOR of the items' hashes, in all and for each bucket, so order does not matter."""

    def __init__(self) -> None:
        self.buckets = [0] * BUCKETS
        self.total = 0

    def toggle(self, key: str, value: int) -> None:
        """Add an item, or remove it again."""
        self.buckets[bucket(key)] ^= value
        self.total ^= value

    def differing(self, theirs: Sequence[int]) -> set[int]:
        """The buckets that differ from another peer's. All of them, if its list is invalid."""
        if len(theirs) != BUCKETS:
            return set(range(BUCKETS))
        return {index for index, value in enumerate(theirs) if value != self.buckets[index]}

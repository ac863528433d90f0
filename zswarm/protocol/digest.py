"""Order-free summaries by which two peers find out where their knowledge differs."""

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
    def __init__(self) -> None:
        self.buckets = [0] * BUCKETS
        self.total = 0

    def toggle(self, key: str, value: int) -> None:
        """Add an item, or remove it again."""
        self.buckets[bucket(key)] ^= value
        self.total ^= value

    def differing(self, theirs: Sequence[int]) -> set[int]:
        if len(theirs) != BUCKETS:
            return set(range(BUCKETS))
        return {index for index, value in enumerate(theirs) if value != self.buckets[index]}

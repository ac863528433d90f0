"""Counts how often a batch has given no finite gradient, and says when to skip it."""

from __future__ import annotations

from zswarm.protocol.training.data import ranges
from zswarm.wire.training import Ranges

TRIES = 3

_WARM_UP = 24  # failures before the first good batch, in which a GradScaler finds its scale
_MAX_PIECES = 16


class Retries:
    """A failed batch is tried again only after a good one, so one overflow never takes all tries.

    Attributes:
        resting: The positions that have failed since the last good batch.
    """

    def __init__(self) -> None:
        self.resting: Ranges = ()
        self._failed: list[Ranges] = [()] * (TRIES - 1)  # at least once, twice, ...
        self._free_tries = _WARM_UP

    def succeeded(self) -> None:
        self.resting, self._free_tries = (), 0

    def failed(self, positions: Ranges) -> Ranges:
        """Returns those of the positions that have used up their tries."""
        self.resting = ranges.union(self.resting, positions)
        if ranges.pieces(self.resting) > _MAX_PIECES:
            self.resting = ()
        if self._free_tries:
            self._free_tries -= 1
            return ()
        for index, before in enumerate(self._failed):
            self._failed[index] = ranges.union(before, positions)
            positions = ranges.common(before, positions)
        return positions

    def forget(self, done: Ranges) -> None:
        if self._failed[0]:
            self._failed = [ranges.minus(each, done) for each in self._failed]

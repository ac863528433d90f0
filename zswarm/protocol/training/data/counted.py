"""The batches that this peer has counted and that are not in the ledger yet.

    counted --(a round takes one fragment of it)--> partial --(rounds have taken all)--> gone
       +--------------------------+--> spoiled --(`DropProgress`)--> gone

A mean cannot give one batch back. So if one of them must not count, all are *spoiled*.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from zswarm.protocol.training.data import ranges
from zswarm.wire.training import Ranges


class _Batch(NamedTuple):
    number: int
    size: int
    positions: Ranges
    step: int  # of the weights that it was computed on


class CountedBatches:
    """Mirrors the round buffer, or the local steps.

    Attributes:
        newest: The number of the latest batch.
        positions: Those of all the batches.
        unsent: For each fragment, the samples that no round has taken, as in `ModelState`.
    """

    def __init__(self, fragments: int) -> None:
        self.newest = 0
        self.positions: Ranges = ()
        self.unsent = (0,) * fragments
        self.spoiled = False
        self._batches: list[_Batch] = []
        self._sent = [0] * fragments  # the newest batch that a round of each fragment has taken

    @property
    def oldest_step(self) -> int | None:
        return self._batches[0].step if self._batches else None

    def add(self, size: int, positions: Ranges, step: int = 0) -> None:
        self.newest += 1
        self._batches.append(_Batch(self.newest, size, positions, step))
        self.positions = ranges.union(self.positions, positions)
        self.unsent = tuple(samples + size for samples in self.unsent)

    def remove(self, numbers: Collection[int]) -> list[Ranges]:
        """Take back batches that have proved not to be finite. Returns their positions."""
        removed = [batch.positions for batch in self._batches if batch.number in numbers]
        self._keep([batch for batch in self._batches if batch.number not in numbers])
        return removed

    def clear(self) -> None:
        self.spoiled = False
        self._keep([])

    def contribution(self, fragment: int) -> tuple[Ranges, Ranges]:
        """The positions that a round of this fragment would complete, and its other ones."""
        others = [sent for index, sent in enumerate(self._sent) if index != fragment]
        complete = min(others, default=self.newest)
        carried = [batch for batch in self._batches if batch.number > self._sent[fragment]]
        return (
            ranges.union_of(batch.positions for batch in carried if batch.number <= complete),
            ranges.union_of(batch.positions for batch in carried if batch.number > complete),
        )

    def mark_sent(self, fragment: int, newest: int) -> None:
        """A committed round has taken this fragment of the batches up to `newest`."""
        self._sent[fragment] = newest
        complete = min(self._sent)
        self._keep([batch for batch in self._batches if batch.number > complete])

    def _keep(self, batches: list[_Batch]) -> None:
        self._batches = batches
        self.positions = ranges.union_of(batch.positions for batch in batches)
        self.unsent = tuple(
            sum(batch.size for batch in batches if batch.number > sent) for sent in self._sent
        )

"""The batch sampler of the torch loader inside `DataLoader`."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator

from zswarm.optim.data.pending import PendingBatches
from zswarm.protocol.training.data import ranges, sample_order
from zswarm.protocol.training.events import DataWanted
from zswarm.wire.training import DataPlan, Ranges

_STEPS_AT_ONCE = 8


class LeasedSampler:
    """Draws the positions of whole steps, and gives this rank's indices for each batch.

    torch asks for batches long before the script does. A wait here would hold back the very batches
    that the run is waiting for, so a pass ends when no whole step is to be had. The loader then
    chooses how the next one begins.

    Args:
        draw: A collective call.
        ahead: The batches that torch's workers load in advance.

    Attributes:
        in_flight: The positions of each batch that torch has asked for and not delivered yet.
    """

    def __init__(
        self,
        plan: DataPlan,
        batch_size: int,
        rank: int,
        ranks: int,
        ahead: int,
        pending: PendingBatches,
        draw: Callable[[DataWanted], Ranges],
    ) -> None:
        self._plan, self._batch_size, self._rank, self._ranks = plan, batch_size, rank, ranks
        self._ahead, self._pending, self._draw = ahead, pending, draw
        self.in_flight: deque[Ranges] = deque()
        self._ready: deque[tuple[Ranges, list[int]]] = deque()
        self._latest: list[int] = []
        self._padding = False

    def wanted(self) -> DataWanted:
        per_step = self._pending.per_step
        batches, ahead = per_step * self._ranks, -(-self._ahead // per_step)
        return DataWanted(self._batch_size, batches, ahead, most_steps=_STEPS_AT_ONCE)

    def begin_with_step(self) -> bool:
        """Begin a pass with a step of any size. False if there are no positions."""
        self._padding = False
        return self._add_step(self.wanted())

    def begin_with_padding(self, count: int) -> None:
        """Make a pass of batches that repeat the latest, and count for nothing."""
        self._padding = True
        self._ready.extend([((), self._latest)] * count)

    def abandon(self) -> Ranges:
        """Forget the batches that the script has not got. Returns their positions."""
        unused = ranges.union(*self.in_flight, *(positions for positions, _ in self._ready))
        self.in_flight.clear()
        self._ready.clear()
        return unused

    def __iter__(self) -> Iterator[list[int]]:
        while self._ready or (
            not self._padding and self._add_step(dataclasses.replace(self.wanted(), short=False))
        ):
            positions, self._latest = self._ready.popleft()
            self.in_flight.append(positions)
            yield self._latest

    def _add_step(self, wanted: DataWanted) -> bool:
        drawn = self._draw(wanted)
        if not drawn:
            return False
        batches = max(ranges.size(drawn) // wanted.size, 1) * wanted.batches
        each = ranges.size(drawn) // batches
        for _ in range(batches // self._ranks):
            whole = own = drawn  # if they are fewer than the batches, each gets all of them
            if each and batches > 1:
                whole = ranges.first(drawn, each * self._ranks)
                own = ranges.first(ranges.after(whole, each * self._rank), each)
                drawn = ranges.minus(drawn, whole)
            self._ready.append((whole, sample_order.indices(self._plan, own)))
        return True

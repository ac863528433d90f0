"""Checks that each sample counts exactly once, from the batches that are really in each mean."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable

from zswarm.protocol.training.data import ranges
from zswarm.protocol.training.data.retries import TRIES
from zswarm.protocol.training.tasks import Update
from zswarm.testing.sim.clock import Violation
from zswarm.wire.training import History, Ranges


def as_bits(positions: Ranges) -> int:
    return sum((1 << stop) - (1 << start) for start, stop in ranges.pairs(positions))


class DataInvariants:
    """Holds sets of positions as the bits of a number, and so shares no code with the ledger."""

    def __init__(self) -> None:
        self._trained: dict[str, dict[int, int]] = {}  # by head: for each fragment, its positions
        self.failures: Counter[int] = Counter()

    def fails(self, positions: Ranges) -> None:
        """A batch has given no finite gradient."""
        for start, stop in ranges.pairs(positions):
            self.failures.update(range(start, stop))

    def inherits(self, before: History, after: History) -> None:
        """The history has changed without a round."""
        if after.ledger is not None:
            self._trained.setdefault(after.head, self._trained.get(before.head, {}))

    def applies(
        self, who: str, update: Update, fragment: int, fragments: int, batches: Iterable[Ranges]
    ) -> None:
        parent, history = update.parent, update.history
        if parent.finished:
            raise Violation(f"{who} applies a round after the end of the run")
        trained = dict(self._trained.get(parent.head, {}))
        before = _done(parent)
        # In fragments, a batch that was lost halfway has counted in part, and may count again.
        spent, taken = before | (trained.get(0, 0) if fragments == 1 else 0), 0
        for bits in map(as_bits, batches):
            if twice := bits & (spent | taken):
                raise Violation(f"{who} counts position {twice.bit_length() - 1} twice")
            taken |= bits
        trained[fragment] = trained.get(fragment, 0) | taken
        self._trained[history.head] = trained
        whole = functools.reduce(operator.and_, (trained.get(f, 0) for f in range(fragments)))
        done = _done(history)
        if before & ~done or (fragments == 1 and whole & ~done):
            raise Violation(f"the ledger of {who} lacks a position that has counted")
        untrained = done & ~before & ~whole
        for position in range(untrained.bit_length()):
            if untrained >> position & 1 and self.failures[position] < TRIES:
                raise Violation(f"the ledger of {who} has position {position}, which never counted")
        ledger = history.ledger
        if ledger is not None and fragments == 1 and ledger.skipped != (done & ~whole).bit_count():
            raise Violation(f"the ledger of {who} reports {ledger.skipped} skipped samples")
        by_steps = 0 < update.metadata.max_steps <= history.step
        by_data = ledger is not None and done.bit_count() == ledger.plan.total
        if history.finished != (by_steps or by_data):
            raise Violation(f"{who} has finished={history.finished} at step {history.step}")


def _done(history: History) -> int:
    return as_bits(history.ledger.done) if history.ledger else 0

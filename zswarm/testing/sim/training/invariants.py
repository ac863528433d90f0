"""Checks the promises of training, each time that a simulated model changes or a call returns."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from zswarm.protocol.training.tasks import Update
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.training.data_invariants import DataInvariants
from zswarm.wire.training import History, Ranges

Weights = tuple[float, ...]  # one number for each shard
OUTSIZED = 1e6  # the gradient of a bad batch. An honest one is below 1.


def credited_name(peer: str) -> str:
    """Some peers share a name, as one member's machines do, or a peer and its restart."""
    return f"member {ord(peer[0]) % 5}"


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Stands for the gradient of one batch. Two batches are never equal."""

    name: str
    peer: str
    size: int
    gradient: float
    computed_on: tuple[float, ...]
    positions: Ranges = ()  # if a loader has drawn it
    proves_bad: bool = False  # it is counted, and later found not to be finite, as on a device

    @property
    def outsized(self) -> bool:
        return self.gradient >= OUTSIZED


@dataclass(frozen=True, slots=True)
class Mean:
    """What one shard's round buffer holds: a number, and the batches that are in it."""

    value: float = math.nan
    batches: tuple[Batch, ...] = ()


class TrainingInvariants:
    """Knows every history of a schedule, including those that were lost."""

    def __init__(self) -> None:
        self.tally: Counter[str] = Counter()
        self.data = DataInvariants()
        self._models: dict[str, Weights] = {}
        self._steps: dict[str, int] = {}
        self._parents: dict[str, str] = {}
        self._counted: dict[str, frozenset[tuple[Batch, int]]] = {}  # with their fragments
        self._credits: dict[str, dict[str, tuple[int, int]]] = {}  # each name's samples and steps
        self.members: dict[str, frozenset[str]] = {}  # of the round that made each head
        self.outsized_from: set[str] = set()  # the peers that have brought outsized batches

    def holds(self, who: str, history: History, weights: Weights) -> None:
        """Equal heads mean equal models."""
        self._steps[history.head] = history.step
        known = self._models.setdefault(history.head, weights)
        if known != weights:
            raise Violation(f"{who} holds {weights} at step {history.step}, and another {known}")
        listed = {entry.name: (entry.samples, entry.steps) for entry in history.contributions}
        if listed != (counted := self._credits.get(history.head, {})) or history.unattributed:
            raise Violation(
                f"{who} lists the contributions {listed} for {history.samples} samples, "
                f"and its batches make {counted}"
            )

    def inherits(self, before: History, after: History) -> None:
        """The history has changed without a round."""
        self.data.inherits(before, after)
        self._credits[after.head] = self._credits.get(before.head, {})

    def credits(self, update: Update, batches: tuple[Batch, ...]) -> None:
        """Count by name the batches that are really in a step."""
        counts, samples = dict(self._credits.get(update.parent.head, {})), Counter[str]()
        for batch in batches if update.history.step > update.parent.step else ():
            samples[credited_name(batch.peer)] += batch.size
        for name, added in samples.items():
            before = counts.get(name, (0, 0))
            counts[name] = before[0] + added, before[1] + 1
        self._credits[update.history.head] = counts

    def applies(
        self,
        who: str,
        update: Update,
        fragment: int,
        result: list[Mean],
        on: Weights | None,
        staleness: int = 0,
    ) -> None:
        """A step is the mean of the batches that it reports, and each of those counts once.

        `on`: the weights that all its batches must have been computed on, if the method says so.
        With `staleness`, the weights of so many earlier steps of this history will do too.
        """
        batches = result[0].batches
        if any(Counter(shard.batches) != Counter(batches) for shard in result[1:]):
            raise Violation(f"the shards of {who} apply different batches")
        samples = sum(batch.size for batch in batches)
        if samples != update.metadata.samples:
            raise Violation(f"{who} applies {samples} samples as {update.metadata.samples}")
        mean = sum(batch.size * batch.gradient for batch in batches) / samples
        if not all(math.isclose(shard.value, mean, abs_tol=1e-9) for shard in result):
            raise Violation(f"{who} applies {result[0].value}, and its batches' mean is {mean}")
        earlier = self._counted.get(update.parent.head, frozenset())
        counted = earlier.union((batch, fragment) for batch in batches)
        if len(counted) != len(earlier) + len(batches):
            raise Violation(f"{who} counts a batch twice in step {update.history.step}")
        self._check_outsized(who, batches, earlier)
        for batch in batches if on is not None else ():
            if batch.computed_on != on and (
                not staleness or batch.computed_on not in self._recent(update.parent, staleness)
            ):
                raise Violation(f"{who} counts {batch.name} for weights that it did not see")
        self._counted[update.history.head] = counted

    def leaves_out(self, who: str, batches: tuple[Batch, ...]) -> None:
        """A round has left out this contribution as too large."""
        self.tally["contributions left out"] += 1
        self.tally["groups left out"] += any(batch.peer != who for batch in batches)
        if not any(batch.outsized for batch in batches):
            raise Violation(f"the honest contribution of {who} is left out")
        for batch in batches:
            self.data.fails(batch.positions)

    def _check_outsized(
        self, who: str, batches: tuple[Batch, ...], earlier: frozenset[tuple[Batch, int]]
    ) -> None:
        """One bad peer gets into no step beside an honest one, unless it once got in alone."""
        if len(self.outsized_from) != 1 or len({batch.peer for batch in batches}) < 2:
            return
        if any(batch.outsized for batch in batches) and not any(b.outsized for b, _ in earlier):
            raise Violation(f"{who} applies an outsized batch beside honest ones")

    def _recent(self, history: History, steps: int) -> list[Weights]:
        """The weights along a history, back to so many global steps before it."""
        head: str | None = history.head
        found = []
        while head is not None and self._steps.get(head, history.step) >= history.step - steps:
            found += [self._models[head]] if head in self._models else []
            head = self._parents.get(head)
        self.tally["stale batches applied"] += 1
        return found

    def extends(self, update: Update) -> None:
        head, parent = update.history.head, update.parent.head
        if head not in self._parents:
            self._parents[head] = parent
            self._counted.setdefault(head, self._counted.get(parent, frozenset()))
            self.members[head] = frozenset(update.metadata.weights)
            self.tally["rounds applied"] += 1

    def amends(self, before: History, after: History) -> None:
        self.inherits(before, after)
        self._parents[after.head], self._steps[after.head] = before.head, after.step
        self._counted[after.head] = self._counted.get(before.head, frozenset())

    def descends(self, head: str | None, ancestor: str) -> bool:
        while head is not None and head != ancestor:
            head = self._parents.get(head)
        return head is not None

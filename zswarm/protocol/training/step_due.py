"""Decides when a global step is due, and what it adds to the history.

Each training method hands the coordinator one of these rules.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from zswarm.protocol.training import history, roster
from zswarm.protocol.training.data import ledger
from zswarm.protocol.training.events import ModelState
from zswarm.protocol.training.patience import grace
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import History, PeerProgress, Phase, RoundMetadata


class StepRule(ABC):
    """Holds only settings. The state that it judges comes as arguments.

    Attributes:
        local_steps: Whether a batch moves the weights at once. If not, it waits in the round
            buffer, and is good only for the weights that it was computed on.
        target: The samples that the swarm gathers for a round; None if peers count steps instead.
        fragments: The model syncs in this many parts, in turn.
        overlap: Above 0 if training goes on while a round is in flight. Under a method that takes
            local steps, how many of those may pass.
        staleness: How many global steps older than the model a batch may be when it is applied.
        drift_tolerance: How far the peers' weights may be apart, relative to their size.
    """

    local_steps: ClassVar[bool]
    target: int | None = None
    fragments = 1
    overlap = 0
    staleness = 0
    drift_tolerance = 1e-4

    def fragment(self, tip: History) -> int:
        """The fragment that the round after `tip` is about."""
        return tip.rounds % self.fragments

    def buffer(self, tip: History) -> int:
        """Which of the method's round buffers the round after `tip` averages."""
        return self.fragment(tip)

    def may_train_on(self, tip: History, steps: int, samples_ahead: int, others: Peers) -> bool:
        """Whether the trainer may leave step() while the round after `tip` is in flight.

        Args:
            steps: How often it has done so already, apart from the call that asked for the round.
            samples_ahead: What it has gathered for the round after this one.
        """
        return steps < self.overlap - 1

    def missing(self, tip: History, model: ModelState, others: Peers) -> int:
        """The samples that the run must still gather before anybody calls a round."""
        return 0

    @abstractmethod
    def batches_left(self, tip: History, model: ModelState) -> int:
        """The batches that this peer would like to finish before it joins a called round."""

    @abstractmethod
    def is_due(
        self, tip: History, model: ModelState, others: Peers, calls: list[PeerProgress], pace: float
    ) -> bool:
        """Whether a trainer that is inside step() takes part in a round now."""

    def extend(self, tip: History, decided: RoundMetadata) -> History:
        """The history after the round that `decided` describes."""
        if decided.samples:
            after = self._count(tip, decided)
        else:  # it only moves the ledger, or the turn of the fragments
            after = history.extended(tip, decided.decision, 0, 0, tip.drifted)
        used = ledger.extended(tip.ledger, decided.data)
        finished = 0 < decided.max_steps <= after.step or ledger.is_complete(used)
        return replace(after, ledger=used, finished=finished)

    @abstractmethod
    def _count(self, tip: History, decided: RoundMetadata) -> History:
        """The history with that round's steps and samples."""


class GlobalBatch(StepRule):
    """A step is due when the peers have gathered `target` samples between them."""

    local_steps = False
    target: int

    def __init__(self, target: int, drift_tolerance: float) -> None:
        self.target = target
        self.drift_tolerance = drift_tolerance

    def missing(self, tip: History, model: ModelState, others: Peers) -> int:
        if tip.drifted:
            return 0
        return self.target - model.samples[0] - roster.gathered(tip, others)

    def batches_left(self, tip: History, model: ModelState) -> int:
        return 1

    def is_due(
        self, tip: History, model: ModelState, others: Peers, calls: list[PeerProgress], pace: float
    ) -> bool:
        return bool(calls) or self.missing(tip, model, others) <= 0

    def _count(self, tip: History, decided: RoundMetadata) -> History:
        if tip.drifted:
            return history.extended(tip, decided.decision, samples=0, steps=0)
        drifted = decided.drift > self.drift_tolerance
        return history.extended(tip, decided.decision, decided.samples, 1, drifted)


class CompressedBatch(GlobalBatch):
    """Its round buffer cannot hold the weights, so a repair of drift averages a second one."""

    def buffer(self, tip: History) -> int:
        return int(tip.drifted)


class OverlappedBatch(GlobalBatch):
    """The next global batch gathers while the round of the last one is in flight."""

    overlap = 1
    staleness = 1

    def may_train_on(self, tip: History, steps: int, samples_ahead: int, others: Peers) -> bool:
        return samples_ahead + roster.gathered_ahead(tip, others) < self.target


class LocalSteps(StepRule):
    """A round is due when the fastest peer has taken its share of `sync_every` local steps."""

    local_steps = True

    def __init__(self, sync_every: int, fragments: int, overlap: int) -> None:
        self.sync_every, self.fragments, self.overlap = sync_every, fragments, overlap

    def interval(self, fragment: int) -> int:
        """The local steps between the previous fragment's round and this one's."""
        each, parts = self.sync_every, self.fragments
        return (fragment + 1) * each // parts - fragment * each // parts

    def batches_left(self, tip: History, model: ModelState) -> int:
        return max(0, self.interval(self.fragment(tip)) - model.local_steps)

    def is_due(
        self, tip: History, model: ModelState, others: Peers, calls: list[PeerProgress], pace: float
    ) -> bool:
        left = self.batches_left(tip, model)
        if left == 0:
            return True
        # A called peer comes early only if the callers would not wait for its remaining steps.
        return bool(calls) and not grace(pace, 0, left, max(call.patience for call in calls))

    def _count(self, tip: History, decided: RoundMetadata) -> History:
        # Each sample moves every fragment, so it counts once, with the last.
        last = self.fragment(tip) == self.fragments - 1
        return history.extended(tip, decided.decision, decided.samples if last else 0, int(last))


def imminent_samples(tip: History, others: Peers, ages: Mapping[str, float], horizon: float) -> int:
    """The samples of others' batches that are due within `horizon`, or overdue by less than that.

    `ages` are the seconds since each peer's record arrived.
    """
    samples = 0
    for name in roster.trainers(others):
        peer = others[name]
        if peer.phase is Phase.TRAINING and peer.tip.head == tip.head:
            remaining = peer.pace - peer.elapsed - ages[name]
        elif peer.tip.rounds == tip.rounds - 1:
            remaining = peer.pace  # it was in our last round, and its record is on the way
        else:
            continue
        samples += peer.batch if abs(remaining) <= horizon else 0
    return samples

"""Measures how long batches take, and says how long peers wait for each other's batches."""

from __future__ import annotations

import math
import statistics
from collections import deque

from zswarm.wire.training import PeerProgress

MIN_PATIENCE = 0.1  # below this, scheduling noise decides who is late
FIRST_BATCH = 1.0  # the time allowed for a batch while its pace is unknown
PATIENCE_SHARE = 0.2  # of the computation since the last round


class BatchTimer:
    """Times this peer's batches: from the end of one step() to the start of the next.

    Attributes:
        pace: The median of the latest batches, so that one evaluation does not count. 0 if unknown.
        size: The samples of the latest batch.
        computed: The time spent on batches since the last round.
        began: When the batch in progress did.
    """

    def __init__(self, size: int, now: float) -> None:
        self.pace = 0.0
        self.size = size
        self.computed = 0.0
        self.began = now
        self._latest: deque[float] = deque(maxlen=5)
        self._measuring = False

    def begin(self, now: float, measure: bool) -> None:
        """Not `measure`: the time until the next step() is the script's set-up."""
        self.began, self._measuring = now, measure

    def end(self, now: float, size: int) -> None:
        self.size = size
        if self._measuring:
            self._latest.append(max(now - self.began, 1e-6))
            self.pace = statistics.median(self._latest)
            self.computed += self.pace

    @property
    def patience(self) -> float:
        """How long this peer waits for another's batch, unless the user has said."""
        return max(MIN_PATIENCE, self.pace, PATIENCE_SHARE * self.computed)

    def horizon(self, missing: int) -> float:
        """How long others' batches may take for it to be better to wait than to compute more."""
        alone = self.pace * math.ceil(missing / max(self.size, 1))
        return max(self.pace, min(MIN_PATIENCE, alone))


def grace(pace: float, elapsed: float, batches: int, patience: float) -> float:
    """How long a called peer lets the group wait for its next `batches` batches."""
    if pace == 0:
        return max(0.0, max(FIRST_BATCH, patience) - elapsed)
    remaining = batches * pace - elapsed
    if remaining > patience:
        return 0.0
    return max(0.0, remaining + max(MIN_PATIENCE, patience / 2))


def longest_grace(pace: float, sharded: bool, patience: float) -> float:
    """The most that a called peer keeps a group waiting. An FSDP job only joins inside step()."""
    usual = FIRST_BATCH + 1.5 * patience
    return usual + 3 * pace + FIRST_BATCH if sharded else usual


def longest_grace_of(peer: PeerProgress, patience: float) -> float:
    return longest_grace(peer.pace, bool(peer.shards), patience)

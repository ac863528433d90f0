"""How long this peer's batches take."""

from __future__ import annotations

import statistics
import time
from collections import deque


class Pace:
    """Attributes:
    seconds: The median of the latest batches, so that one evaluation does not count. 0 if unknown.
    size: The samples of the latest batch.
    computed: The time spent on batches since the last round.
    """

    def __init__(self, size: int) -> None:
        self.seconds = 0.0
        self.size = size
        self.computed = 0.0
        self._latest: deque[float] = deque(maxlen=5)
        self._began = time.monotonic()
        self._measuring = False  # the time before the first step() is the script's set-up

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def batch_began(self, measure: bool = True) -> None:
        self._began, self._measuring = time.monotonic(), measure

    def batch_ended(self, size: int) -> None:
        self.size = size
        if self._measuring:
            self._latest.append(max(self.elapsed, 1e-6))
            self.seconds = statistics.median(self._latest)
            self.computed += self.seconds

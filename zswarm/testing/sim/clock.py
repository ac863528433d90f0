"""The simulator's virtual clock: a queue of timed calls, and a timeline of what happened."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from typing import Any


class Violation(AssertionError):
    """A simulated run broke one of zswarm's promises."""


class Clock:
    """Calls run in order of time, and those of one time in the order in which they were added."""

    def __init__(self) -> None:
        self.now = 0.0
        self.timeline: list[tuple[float, str]] = []
        self.events = 0
        self._queue: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._serial = 0

    def at(self, when: float, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)` at this virtual time."""
        self._serial += 1
        heapq.heappush(self._queue, (when, self._serial, fn, args))

    def after(self, delay: float, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)` in so many virtual seconds."""
        self.at(self.now + delay, fn, *args)

    def note(self, text: str) -> None:
        """Add a line to the timeline."""
        self.timeline.append((self.now, text))

    def run(self, seconds: float, until: Callable[[], object] | None = None) -> bool:
        """Advance by `seconds`, or less if `until` comes true. Returns whether it did."""
        end, queue, instant = self.now + seconds, self._queue, 0
        while queue and queue[0][0] <= end:
            if until is not None and until():
                return True
            when, _, fn, args = heapq.heappop(queue)
            instant = instant + 1 if when <= self.now else 0
            if instant > 1_000_000:
                raise Violation("the machines spin without time passing")
            self.now = max(self.now, when)
            self.events += 1
            fn(*args)
        if until is not None and until():
            return True
        if end < math.inf:
            self.now = end
        return False

"""Measures whether a trainer advances, and how fast, for its record on the dashboard.

Only the trainer can tell how long its batches and pauses usually take. So it publishes the limits
beside the figures, and a reader can judge a run at the first look.
"""

from __future__ import annotations

import statistics
from collections import deque

from zswarm.wire.training import RECENT_BATCHES

STALL_TIMEOUTS = 6  # the least pause that counts as a stall, in units of `peer_timeout`

_MARGIN = 3.0  # over the length of a batch, or of an earlier pause
_EVALUATION_MARGIN = 10.0
_PAUSES = 5
_SPEED_WINDOW = 10
_PACE_WINDOW = 7
_PROGRESS_MARKS = 50


class Activity:
    """Has no clock and no lock. Times are in seconds, on one monotonic clock.

    Attributes:
        batch_at: When the latest step() with a batch ended. None before the first.
        advanced_at: When a batch last counted, or a round moved or committed.
        best_batch_speed: The highest that `batch_speed` has been.
    """

    def __init__(self, peer_timeout: float, now: float) -> None:
        self._peer_timeout, self.began = peer_timeout, now
        self.batch_at: float | None = None
        self.advanced_at: float | None = None
        self.best_batch_speed = 0.0
        self._first_batch = 0.0  # its seconds, which stand in for the pace until that is known
        self._pauses: deque[float] = deque(maxlen=_PAUSES)
        self._skipped: deque[bool] = deque(maxlen=RECENT_BATCHES)
        self._samples = 0
        self._marks = deque([(now, 0)], maxlen=_SPEED_WINDOW)  # time, samples
        self._batch_speeds: deque[float] = deque(maxlen=_PACE_WINDOW)
        self._unsampled = False

    def note_batch(self, size: int, skipped: bool, now: float) -> None:
        """`skipped`: its gradient was not finite."""
        if self.batch_at is None:
            self._first_batch = now - self.began
        self.batch_at, self._unsampled = now, True
        self._samples += size
        self._skipped.append(skipped)

    def note_advance(self, now: float) -> None:
        if self.advanced_at is not None and now - self.advanced_at > self._peer_timeout:
            self._pauses.append(now - self.advanced_at)
        self.advanced_at = now

    def sample_pace(self, size: int, pace: float) -> None:
        """Call it a few times a second, with the size and the usual seconds of a batch."""
        if self._unsampled and size and pace:
            self._unsampled = False
            self._batch_speeds.append(size / pace)
            self.best_batch_speed = max(self.best_batch_speed, self.batch_speed)

    @property
    def batch_speed(self) -> float:
        """Samples a second while it computes, so without waits and pauses. 0 if unknown."""
        speeds = self._batch_speeds
        return statistics.median(speeds) if len(speeds) == _PACE_WINDOW else 0.0

    @property
    def skipped(self) -> int:
        """How many of the last `RECENT_BATCHES` batches were skipped."""
        return sum(self._skipped)

    def idle_after(self, pace: float) -> float:
        """The time without a batch that is no longer just a slow batch."""
        return max(self._peer_timeout, _MARGIN * (pace or self._first_batch))

    def stalled_after(self, pace: float, evaluating: bool) -> float:
        """The time without an advance that no batch and no earlier pause explains."""
        least = STALL_TIMEOUTS * self._peer_timeout * (_EVALUATION_MARGIN if evaluating else 1)
        return max(least, 2 * self.idle_after(pace), _MARGIN * max(self._pauses, default=0.0))

    def speed(self, idle: bool, now: float) -> float:
        """Samples a second, waits included. Call it once for each record."""
        if idle:
            self._marks.clear()  # or the pause would lower the speed after it
        if idle or self._samples != self._marks[-1][1]:  # so that a very long batch still counts
            self._marks.append((now, self._samples))
        then, before = self._marks[0]
        return (self._samples - before) / max(now - then, 1e-3)


class TimeLeft:
    """Estimates when a run ends, from its rate over about the later half of the time observed."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, float]] = deque(maxlen=_PROGRESS_MARKS)  # time, share
        self._began = 0.0
        self._goal: object = None

    def estimate(self, goal: object, done: float, now: float) -> float | None:
        """Seconds, or None while unknown. `done` is the share of `goal`, from 0 to 1."""
        marks = self._marks
        if not marks or goal != self._goal or done < marks[-1][1]:
            marks.clear()
            self._goal, self._began = goal, now
        spacing = (now - self._began) / (1.5 * _PROGRESS_MARKS)
        if not marks or (done > marks[-1][1] and now - marks[-1][0] >= spacing):
            marks.append((now, done))
        (then, before), (latest, reached) = marks[0], marks[-1]
        if reached == before:
            return None
        return min((1 - done) * (latest - then) / (reached - before), 1e9)

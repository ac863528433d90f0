"""Finds out over how many connections a stream should spread its frames. It does no I/O.

Without BBR, TCP takes each lost packet for congestion. One connection then fills only a small part
of a long link that loses packets, and n connections fill n times as much. Where the link itself is
the limit, more connections only crowd out other traffic. So the sender tries, and measures:

    steady   The rate is measured while frames wait. Unless the link is known to be full, or a trial
             has failed lately and the rate has not fallen since -> trial, with four times as many.
    trial    They carry more by a clear margin -> the next trial, up to the limit.
             They do not -> steady, with the earlier count.
"""

from __future__ import annotations

from zswarm.wire import limits

_GROWTH = 4
_GAIN = 1.2  # what a trial must bring
_FALL = 0.6  # a rate this far below the best since a failed trial allows another at once
_PERIOD_ROUND_TRIPS, _SHORTEST_PERIOD = 8, 0.4
_PERIODS_BETWEEN_TRIALS = 100
_PERIODS_TO_CONNECT = 4


class ConnectionCount:
    """One direction of one stream.

    Attributes:
        wanted: The number of connections to send on.
        rate: Bytes a second in the last period, and 0 before the first.
    """

    def __init__(self, round_trip: float) -> None:
        self.wanted = 1
        self.rate = 0.0
        self._period = max(_PERIOD_ROUND_TRIPS * round_trip, _SHORTEST_PERIOD)
        self._busy_since: float | None = None
        self._seconds, self._bytes = 0.0, 0
        self._before_trial: tuple[int, float] | None = None  # the count and its rate
        self._connecting = 0  # periods that are left for the trial's connections to come up
        self._pause, self._best = 0, 0.0

    def on_written(self, count: int, waiting: bool, now: float) -> bool:
        """Count bytes that a socket took. Returns whether it is time to call `end_period`.

        `waiting` says that frames are left. Time in which none are says nothing of the link.
        """
        if self._busy_since is not None:
            self._seconds += now - self._busy_since
            self._bytes += count
        self._busy_since = now if waiting else None
        return self._seconds >= self._period

    def on_connected(self, connections: int) -> None:
        """A trial is measured from the moment at which all its connections are up."""
        if self._connecting and connections >= self.wanted:
            self._connecting, self._seconds, self._bytes = 0, 0.0, 0

    def end_period(self, link_is_full: bool) -> None:
        rate = self.rate = self._bytes / self._seconds
        self._seconds, self._bytes = 0.0, 0
        if self._connecting:
            self._connecting -= 1
            return
        before, self._before_trial = self._before_trial, None
        if before is not None and rate < _GAIN * before[1]:
            self.wanted, self._best = before
            self._pause = _PERIODS_BETWEEN_TRIALS
        elif self._pause and rate >= _FALL * self._best:
            self._pause, self._best = self._pause - 1, max(self._best, rate)
        elif self.wanted < limits.MAX_STREAM_CONNECTIONS and not link_is_full:
            self._before_trial, self._pause = (self.wanted, rate), 0
            self.wanted = min(_GROWTH * self.wanted, limits.MAX_STREAM_CONNECTIONS)
            self._connecting = _PERIODS_TO_CONNECT

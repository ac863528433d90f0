"""Measures this peer's bandwidth from the traffic of its rounds.

Credits pace a round to its slowest link, so a round's average says little about the others. But
every sender opens with a full window at once, and that burst runs at the speed of the links.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

_FEWEST = 3  # chunks that make a sample
_FEWEST_BYTES = 128 * 1024
_UNEVEN = 4  # flows that differ by less may only have been scheduled differently


@dataclass(slots=True)
class _Flow:
    first_at: float
    last_at: float
    chunks: int = 1
    bytes: int = 0  # after the first chunk

    @property
    def rate(self) -> float:
        if self.chunks < _FEWEST or self.bytes < _FEWEST_BYTES:
            return 0.0
        return self.bytes / max(self.last_at - self.first_at, 1e-4)


class BandwidthMeter:
    """One round's measurements."""

    def __init__(self, window: int) -> None:
        self._burst = max(window, _FEWEST)
        self._flows: dict[int, _Flow] = {}
        self.reported: dict[int, float] = {}  # how fast our data reached each reducer

    def arrived(self, rank: int, size: int, now: float) -> None:
        flow = self._flows.get(rank)
        if flow is None:
            self._flows[rank] = _Flow(now, now)
        elif flow.chunks < self._burst:
            flow.chunks += 1
            flow.bytes += size
            flow.last_at = now

    def rate_from(self, rank: int) -> float:
        flow = self._flows.get(rank)
        return flow.rate if flow is not None else 0.0

    def bandwidth(self, average: float) -> float:
        """The slower of the two directions, and 0 if the round was too small to tell."""
        down = sum(flow.rate for flow in self._flows.values())
        up = sum(self.reported.values())
        return max(min(down, up or down), average) if down else 0.0

    def narrowest(self, average: float) -> float:
        """The bandwidth if every path were the slowest one, which a near peer would hide."""
        down = [flow.rate for flow in self._flows.values() if flow.rate]
        up = [rate for rate in self.reported.values() if rate]
        figures = [min(rates) * len(rates) for rates in (down, up) if rates]
        narrow, whole = max(min(figures, default=0.0), average), self.bandwidth(average)
        return narrow if narrow * _UNEVEN < whole else whole


class BandwidthHistory:
    """The best figures of the last few rounds, since interference only ever lowers a sample.

    They are in bytes a second, and 0 until a round was large enough to measure.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=4)  # total, narrowest

    def add(self, meter: BandwidthMeter, average: float) -> None:
        """Record a round, in which data arrived at `average` bytes a second."""
        if total := meter.bandwidth(average):
            self._samples.append((total, meter.narrowest(average)))

    def back_off(self) -> None:
        """After a stall: smaller chunks and longer deadlines, in case the link is only slow."""
        total, narrowest = (max((rate or 4e6) / 8, 2e4) for rate in (self.total, self.narrowest))
        self._samples.clear()
        self._samples.append((total, narrowest))

    @property
    def total(self) -> float:
        """Over all paths together. Shares follow this."""
        return max((total for total, _ in self._samples), default=0.0)

    @property
    def narrowest(self) -> float:
        """As if every path were the slowest one. Chunk sizes and deadlines follow this."""
        return max((narrowest for _, narrowest in self._samples), default=0.0)

"""Joins the short loss histories in the peers' records into one bounded curve for each run."""

from __future__ import annotations

import statistics
import threading
from collections import defaultdict
from collections.abc import Iterable

from zswarm.wire.training import TrainingStatus

MOST_POINTS = 1000
_EXACT_POINTS = 200  # the latest ones, which are never merged
_MOST_RUNS = 64


class _Curve:
    """One run's mean loss by step. Old points are merged to keep it within `MOST_POINTS`."""

    def __init__(self) -> None:
        self.points: dict[int, tuple[float, int]] = {}  # step -> mean, reports behind it
        self._merged_until = -1

    def extend(self, losses: dict[int, list[float]]) -> None:
        """Add the losses that the peers report for each step."""
        # If the run has gone back, as after a restart from a checkpoint, drop the later points.
        top = max(losses)
        if top < max(self.points, default=0):
            self.points = {step: point for step, point in self.points.items() if step < min(losses)}
            self._merged_until = min(self._merged_until, min(losses) - 1)
        for step, values in losses.items():
            # Each peer reports only its latest steps. Keep the mean that most peers were in.
            if step > self._merged_until and len(values) >= self.points.get(step, (0, 0))[1]:
                self.points[step] = statistics.fmean(values), len(values)
        if len(self.points) > MOST_POINTS:
            self._merge()

    def _merge(self) -> None:
        """Replace all but the latest points with means over equal ranges of steps."""
        old = sorted(self.points)[:-_EXACT_POINTS]
        width = (old[-1] - old[0]) // (MOST_POINTS // 2) + 1
        bins: dict[int, list[int]] = defaultdict(list)
        for step in old:
            bins[(step - old[0]) // width].append(step)
        for steps in bins.values():
            means, counts = zip(*(self.points.pop(step) for step in steps), strict=True)
            self.points[steps[len(steps) // 2]] = statistics.fmean(means), sum(counts)
        self._merged_until = old[-1]


class LossCurves:
    """The curves of all runs. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[str, _Curve] = {}  # the least recently heard first

    def extend(self, records: Iterable[TrainingStatus]) -> None:
        runs: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for record in records:
            for step, loss in record.history:
                runs[record.run_id][step].append(loss)
        with self._lock:
            for run_id, losses in runs.items():
                curve = self._runs[run_id] = self._runs.pop(run_id, _Curve())
                curve.extend(losses)
            while len(self._runs) > _MOST_RUNS:
                del self._runs[next(iter(self._runs))]

    def of(self, run_id: str) -> list[tuple[int, float]]:
        """A run's points as (step, mean loss), in order. Empty for an unknown run."""
        with self._lock:
            points = self._runs[run_id].points if run_id in self._runs else {}
            return sorted((step, mean) for step, (mean, _) in points.items())

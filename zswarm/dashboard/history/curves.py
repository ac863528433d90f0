"""Joins the short series in the trainers' records into one bounded curve."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from typing import Annotated

from msgspec import Meta, Struct

from zswarm.dashboard.parse import Whole

LOSS_POINTS = 1000
OTHER_POINTS = 250

Value = Annotated[float, Meta(ge=-1e30, le=1e30)]


class Curve(Struct):
    """The mean of one reported number by global step. Old points are merged to bound it.

    Attributes:
        points: For each step, the mean and the number of peers behind it.
        merged_until: The last step that is no longer exact.
    """

    points: Annotated[dict[Whole, tuple[Value, Whole]], Meta(max_length=LOSS_POINTS)] = {}
    merged_until: int = -1

    def extend(self, reports: dict[int, list[float]], most: int) -> None:
        """Add what the peers report for each step, and keep at most so many points."""
        for step, values in reports.items():
            # Each peer reports only its latest steps. Keep the mean that most peers were in.
            if step > self.merged_until and len(values) >= self.points.get(step, (0, 0))[1]:
                self.points[step] = statistics.fmean(values), len(values)
        if len(self.points) > most:
            self._merge(most)

    def prepend(self, other: Curve) -> None:
        """Take the points that another watcher has from before the first one here."""
        first = min(self.points, default=math.inf)
        self.points |= {step: point for step, point in other.points.items() if step < first}

    def cut(self, step: int) -> None:
        """Drop this step and all later ones, as the run has gone back."""
        self.points = {at: point for at, point in self.points.items() if at < step}
        self.merged_until = min(self.merged_until, step - 1)

    def series(self) -> list[tuple[int, float]]:
        """The points as (step, mean), in order."""
        return sorted((step, mean) for step, (mean, _) in self.points.items())

    def _merge(self, most: int) -> None:
        """Replace all but the latest quarter with means over equal ranges of steps."""
        old = sorted(self.points)[: -most // 4]
        width = (old[-1] - old[0]) // (most // 2) + 1
        bins: dict[int, list[int]] = defaultdict(list)
        for step in old:
            bins[(step - old[0]) // width].append(step)
        for steps in bins.values():
            means, counts = zip(*(self.points.pop(step) for step in steps), strict=True)
            self.points[steps[len(steps) // 2]] = statistics.fmean(means), max(counts)
        self.merged_until = old[-1]

"""What every soak records: faults, broken promises, and the resources of one long-lived peer."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any

Event = dict[str, Any]  # a peer's report: "kind", "peer", "at", and the fields of its kind

# How far the median of the last quarter may lie above that of the second. The first warms up.
_GROWTH = {"memory": 8 * 2**20, "threads": 2, "descriptors": 12}
_FEWEST_SAMPLES = 40


@dataclass
class Fault:
    """Times are on the machine's monotonic clock, which all processes share."""

    kind: str
    peer: str
    at: float
    until: float = math.inf
    other: str | None = None  # the peer at the far end of a cut link


class Checks(ABC):
    def __init__(self) -> None:
        self.violations: list[str] = []
        self.faults: list[Fault] = []
        self.samples: list[dict[str, int]] = []

    @abstractmethod
    def add(self, event: Event) -> None:
        """Take one report, and note any promise that it breaks."""

    def check_for_leaks(self) -> None:
        for name, (before, after) in self._levels().items():
            if after - before > _GROWTH[name]:
                self.violations.append(f"{name} grew from {before} to {after}")

    def _levels(self) -> dict[str, tuple[int, int]]:
        if len(self.samples) < _FEWEST_SAMPLES:
            return {}
        quarter = len(self.samples) // 4
        early, late = self.samples[quarter : 2 * quarter], self.samples[-quarter:]
        return {
            name: (
                statistics.median_low(sample[name] for sample in early),
                statistics.median_low(sample[name] for sample in late),
            )
            for name in _GROWTH
        }

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """This kind of soak's own lines of the summary."""

    def summary(self) -> dict[str, Any]:
        return {
            "faults": len(self.faults),
            "faults by kind": dict(Counter(fault.kind for fault in self.faults)),
            **self.figures(),
            **{f"{name}, second and last quarter": pair for name, pair in self._levels().items()},
            "violations": self.violations,
        }

    def details(self) -> dict[str, Any]:
        return {"samples": self.samples}

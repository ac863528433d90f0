"""What a scenario reports: tables of figures, and the targets that are judged on them."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Figure:
    """One system's measurements of one piece of work. Sizes are bytes, and means over peers."""

    label: str
    samples: list[float] = field(default_factory=list)
    unit: str = "s"
    wire_bytes: float | None = None  # sent in a round, as the kernel counts
    cpu_seconds: float | None = None  # spent in a round
    extra_memory: float | None = None  # the largest of the peers' peaks
    failure: str = ""  # in place of samples: a rival crashed, or gave a wrong result

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def failed(label: str, error: Exception) -> Figure:
    """The line of a rival that raised. A worker's traceback ends with the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = "".join(c if c.isprintable() and c != "|" else " " for c in lines[-1])[:200]
    wrong = "WrongResult" in f"{type(error).__name__} {lines[-1]}"
    return Figure(label, failure=f"{'wrong result' if wrong else 'crashed'}: {cause}")


@dataclass
class Target:
    what: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    unit: str = "×"

    @property
    def met(self) -> bool | None:
        """None for a ratio that is only reported."""
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


@dataclass
class Table:
    title: str
    figures: list[Figure]
    targets: list[Target] = field(default_factory=list)
    note: str = ""
    scenario: str = ""  # set by the harness

    @property
    def measured(self) -> list[Figure]:
        return [figure for figure in self.figures if not figure.failure]

    def find(self, label: str) -> Figure | None:
        return next((figure for figure in self.measured if figure.label == label), None)

    def add(self, label: str, samples: Iterable[float], unit: str) -> None:
        """Add samples to the figure with this label, which is made if it is new."""
        if (figure := self.find(label)) is None:
            self.figures.append(figure := Figure(label, unit=unit))
        figure.samples += samples

    def ratio(self, top: str, bottom: str, **bound: float) -> None:
        """Judge a ratio of medians by `at_most` or `at_least`, if both figures were measured."""
        if (above := self.find(top)) and (below := self.find(bottom)):
            self.targets.append(Target(f"{top} / {bottom}", above.median / below.median, **bound))

    def to_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        for figure, entry in zip(self.figures, record["figures"], strict=True):
            if not figure.failure:
                entry.update(median=figure.median, min=min(figure.samples), max=max(figure.samples))
        for target, entry in zip(self.targets, record["targets"], strict=True):
            entry.update(met=target.met)
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Table:
        def build(kind: type, entry: dict[str, Any]) -> Any:
            return kind(
                **{f.name: entry[f.name] for f in dataclasses.fields(kind) if f.name in entry}
            )

        figures = [build(Figure, entry) for entry in record["figures"]]
        targets = [build(Target, entry) for entry in record["targets"]]
        return build(cls, {**record, "figures": figures, "targets": targets})

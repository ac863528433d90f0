"""Checks and converts what other peers say about themselves.

It is remote input, so it may have any shape or size. What does not fit is dropped.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.training import TrainingStatus

T = TypeVar("T")
Number = Annotated[float, Meta(ge=0, le=1e18)]
Whole = Annotated[int, Meta(ge=0, le=2**62)]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME)]
ByPeer = Annotated[dict[Name, Annotated[float, Meta(ge=0)]], Meta(max_length=limits.MAX_GROUP)]

_KEPT = 32  # of each list in a report, and of the metrics of a run
_Points = Annotated[list[tuple[Whole, float]], Meta(max_length=256)]
_LINES = 30
_COUNTER = re.compile(r"[a-z][a-z_]{0,39}")


class AveragerState(Struct):
    """What one averager of a peer is doing."""

    prefix: Name
    state: Literal["idle", "waiting", "averaging"]
    seconds: Number  # since its step began, or, while idle, since the last one ended
    waiting: str = ""


class Phases(Struct):
    """The seconds that one member spent in each phase of a round."""

    matchmaking: Number = 0.0
    transfer: Number = 0.0
    commit: Number = 0.0


class RoundEntry(Struct):
    """One member's account of a round. Every `age` is in seconds before its report."""

    age: Number
    prefix: Name
    round: Name
    peers: Annotated[list[Name], Meta(max_length=limits.MAX_GROUP)]
    phases: Phases
    attempts: Whole = 1
    slowest: Name | None = None
    outliers: ByPeer = {}  # how many times the median contribution theirs was
    left_out: Annotated[list[Name], Meta(max_length=limits.MAX_GROUP)] = []


class FailureEntry(Struct):
    age: Number
    prefix: Name
    reason: str


class EventEntry(Struct):
    age: Number
    text: str
    about: Name = ""  # the id of the peer that came or went


class PeerReport(Struct):
    """A peer's answer to `zswarm.diagnostics.fetch_report`, checked."""

    version: str
    uptime: float
    peer_timeout: float
    bandwidth: float | None  # Mbit/s
    stats: dict[str, int]
    averagers: list[AveragerState]
    rounds: list[RoundEntry]
    failures: list[FailureEntry]
    events: list[EventEntry]


class TrainerRecord(TrainingStatus):
    """A `TrainingStatus`, checked. `curves` has the loss too."""

    age: float = 0.0

    @property
    def quiet_for(self) -> float:
        """The seconds for which there has been no sign that this trainer advances the run."""
        return self.age + self.since_advance

    @property
    def position(self) -> tuple[int, int, int]:
        """How far its model is, in the order of `History`."""
        return self.total_samples, self.rounds, self.step


def read(value: Any, shape: Any) -> Any:
    """Convert `value` to the type `shape`. Returns None if it does not fit."""
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, TypeError, ValueError, OverflowError, RecursionError):
        return None


def paragraph(text: str) -> str:
    """Make text safe to print and bound its length, but keep its line ends."""
    return "\n".join(printable(line) for line in text[: 2 * limits.MAX_TEXT].split("\n")[:_LINES])


def read_report(value: Any) -> PeerReport | None:
    """Keep what is readable of a report. Returns None if it does not even state a version."""
    if not isinstance(value, dict) or not isinstance(value.get("version"), str):
        return None
    stats = {
        name: count
        for name, count in _items(value.get("stats"), 2 * _KEPT)
        if _COUNTER.fullmatch(name) and read(count, Whole) is not None
    }
    return PeerReport(
        version=printable(value["version"], 40),
        uptime=read(value.get("uptime"), Number) or 0.0,
        peer_timeout=read(value.get("peer_timeout"), Number) or 10.0,
        bandwidth=read(value.get("bandwidth"), Number) or None,
        stats=stats,
        averagers=_shortened(_each(value.get("averagers"), AveragerState, limits.MAX_OFFERS)),
        rounds=_each(value.get("rounds"), RoundEntry),
        failures=[
            FailureEntry(entry.age, entry.prefix, paragraph(entry.reason))
            for entry in _each(value.get("failures"), FailureEntry)
        ],
        events=[
            EventEntry(entry.age, printable(entry.text), entry.about)
            for entry in _each(value.get("events"), EventEntry)
        ],
    )


def read_training(values: Iterable[tuple[Any, float]]) -> list[TrainerRecord]:
    """The readable ones of the trainers' records. Each comes with the seconds until it expires."""
    found = {}
    for value, time_left in itertools.islice(values, limits.MAX_MEMBERS):
        if (record := read(value, TrainerRecord)) is None:
            continue
        record.age = max(record.ttl - time_left, 0.0)
        record.waiting = paragraph(record.waiting)
        record.metrics = _by_name(record.metrics, float)
        record.reported = _by_name(record.reported, Number)
        record.curves = _by_name(record.curves, _Points)
        record.curves["loss"] = read(record.history, _Points) or []
        for name, points in record.curves.items():
            record.curves[name] = [point for point in points if finite(point[1]) is not None]
        found[record.peer, record.run_id] = record
    return list(found.values())


def read_records(records: Any, shape: type[T]) -> list[T]:
    """The readable values of what `swarm.get` returned."""
    values = [value for _, value in _items(records, limits.MAX_MEMBERS)]
    return _each(values, shape, limits.MAX_MEMBERS)


def finite(value: float | None) -> float | None:
    """The value, or None if it is NaN or too large to sum and plot."""
    return value if value is not None and math.isfinite(value) and abs(value) < 1e30 else None


def _each(value: Any, shape: type[T], most: int = _KEPT) -> list[T]:
    items = value[-most:] if isinstance(value, list | tuple) else ()
    return [entry for item in items if (entry := read(item, shape)) is not None]


def _items(value: Any, most: int) -> list[tuple[str, Any]]:
    pairs = itertools.islice(value.items(), most) if isinstance(value, dict) else ()
    return [(key, item) for key, item in pairs if isinstance(key, str)]


def _by_name(value: Any, shape: Any) -> dict[str, Any]:
    """The entries of a dict from the names that report() was given to values of this shape."""
    entries = ((name, read(item, shape)) for name, item in _items(value, _KEPT))
    return {printable(name, 64): item for name, item in entries if item is not None}


def _shortened(averagers: list[AveragerState]) -> list[AveragerState]:
    for averager in averagers:
        averager.waiting = paragraph(averager.waiting)
    return averagers

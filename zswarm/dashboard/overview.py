"""The data that the page and `zswarm status --json` show. Field names are public.

Numbers are finite, times are seconds, and text holds no control character but the line end.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from zswarm.dashboard.history.archive import NotFinite
from zswarm.dashboard.life import Life
from zswarm.dashboard.parse import Phases

Severity = Literal["problem", "warning"]
Health = Literal["well", "quiet", "stale", "warning", "problem"]


class PeerRow(Struct):
    """One live peer. A field is None where the peer has not said."""

    id: str
    name: str
    mode: Literal["node", "client", "aux", "meeting point"]
    address: str | None
    state: str
    answered: bool | None  # None: it has not been asked yet
    slow: bool
    waiting: str
    run: str | None
    step: int | None
    samples_per_second: float | None
    loss: float | None
    bandwidth: float | None  # Mbit/s, as measured in its rounds
    round_trip: float | None  # from the one who looks
    version: str | None
    stats: dict[str, int]
    member: str | None  # in a swarm with an owner
    age: float | None  # of its trainer's record, or else of its report
    not_finite: dict[str, NotFinite]  # by the name that report() was given


class Reading(Struct):
    """One of the numbers that a run's trainers pass to report()."""

    name: str
    value: float | None  # the mean of their latest finite ones
    not_finite: NotFinite | None  # the latest of some trainer
    age: float


class Contributor(Struct):
    name: str
    samples: int
    steps: int


class Contributions(Struct):
    """Who has added to a run's model, up to `step`. The samples add up to `total_samples`."""

    step: int
    total_samples: int
    unattributed: int
    names: list[Contributor]  # the largest first


class Run(Struct):
    """One training run, summed up over its trainers. Once they are gone, its last figures."""

    id: str
    kind: str
    life: Life
    stale: bool  # `life` is the last that was known, and may no longer hold
    summary: str
    age: float  # of its newest record
    since_advance: float | None
    peers: int
    step: int
    samples: float  # toward the next global step
    target: float | None
    total_samples: int
    samples_per_second: float
    done: float | None  # from 0 to 1, where it has an end
    time_left: float | None
    max_steps: int | None
    epoch: float | None  # the passes over the data so far
    epochs: int | None
    metrics: dict[str, float]  # means over the peers
    readings: list[Reading]  # the loss first
    curve: list[tuple[int, float]]  # step, mean loss
    curves: dict[str, list[tuple[int, float]]]  # of the other numbers
    contributions: Contributions | None


class RoundRow(Struct):
    """One committed round, merged from its members' reports."""

    id: str
    prefix: str
    age: float
    members: int
    attempts: int
    phases: Phases  # of the member that waited longest
    run: str | None = None
    slowest: str | None = None  # a peer's id
    slowest_name: str | None = None
    slowest_in: Literal["matchmaking", "transfer"] | None = None


class Finding(Struct):
    """Something that needs attention, with its cause and what to do about it."""

    kind: str
    severity: Severity
    peers: list[str]  # ids
    cause: str
    remedy: str


class Event(Struct):
    """A failure, a peer that came or went, or a turn in a run's life. Each is listed once."""

    age: float
    failure: bool
    text: str
    seen_by: list[str]  # names; for a run's life, that of the peer that looks
    peer: str | None  # the id of the one that came or went


class Overview(Struct):
    """The whole swarm at one moment. `version` and `address` are those of the peer that looks.

    Attributes:
        health: The worst finding's severity. Without one it is "well" on fresh evidence that all
            live runs advance, "stale" while the peer that looks catches up, and else "quiet".
        catching_up: The peer that looks has just started or woken, so peers may be missing.
    """

    version: str
    address: str | None
    health: Health
    catching_up: bool
    peers: list[PeerRow]
    runs: list[Run]  # by their trainers, and then the newest first
    rounds: list[RoundRow]  # the newest first
    findings: list[Finding]  # the worst first
    events: list[Event]  # the newest first

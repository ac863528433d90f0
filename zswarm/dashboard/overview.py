"""The data that the page and `zswarm status --json` show. Field names are public.

Numbers are finite, times are seconds, and text holds no control character but the line end.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from zswarm.dashboard.parse import Phases

Severity = Literal["problem", "warning"]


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


class Run(Struct):
    """One training run, summed up over its peers."""

    id: str
    kind: str
    peers: int
    step: int
    samples: float  # toward the next global step
    target: float | None
    samples_per_second: float
    metrics: dict[str, float]  # means over the peers
    curve: list[tuple[int, float]]  # step, mean loss


class RoundRow(Struct):
    """One committed round, merged from its members' reports."""

    id: str
    prefix: str
    age: float
    members: int
    attempts: int
    phases: Phases  # of the member that waited longest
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
    """A failure, or a peer that came or went. Equal reports of several peers are one event."""

    age: float
    failure: bool
    text: str
    seen_by: list[str]  # names


class Overview(Struct):
    """The whole swarm at one moment. `version` and `address` are those of the peer that looks."""

    version: str
    address: str | None
    peers: list[PeerRow]
    runs: list[Run]
    rounds: list[RoundRow]  # the newest first
    findings: list[Finding]  # the worst first
    events: list[Event]  # the newest first

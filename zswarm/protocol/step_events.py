"""The commands that an averager gives to `Steps`, and the answers that it gets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from zswarm.protocol.matchmaking.explain import Explanation
from zswarm.wire.member import AveragerInfo
from zswarm.wire.rounds import Begin, GroupRequest

MATCHMAKING_SECONDS = 60.0  # for each attempt of a step without a timeout


@dataclass(slots=True)
class OpenAverager:
    """Announce an averager. `AveragerOpened` follows once the peers that may host it know."""

    offer: AveragerInfo


@dataclass(slots=True)
class AveragerOpened:
    prefix: str


@dataclass(slots=True)
class CloseAverager:
    """Withdraw an averager, and cancel its step if it has one."""

    prefix: str


@dataclass(slots=True)
class StartStep:
    """Exactly one `StepDone` or `StepFailed` follows."""

    prefix: str
    request: GroupRequest
    timeout: float | None = None
    lenient: bool = False  # ignore peers with another schema
    matchmaking_timeout: float | None = None  # for each search for a group
    regroup: bool = True  # after a round has failed


@dataclass(slots=True)
class CancelStep:
    """Has no effect once this peer holds the result."""

    prefix: str


@dataclass(slots=True)
class StepDone:
    """The group committed: apply the staged result, if the round moved data."""

    prefix: str
    begin: Begin
    gathers: tuple[bytes, ...]
    attempts: int
    bytes_sent: int
    bytes_received: int
    outliers: dict[str, float]
    phases: dict[str, float]  # seconds of matchmaking, transfer and commit
    slowest: str | None  # the member that the leader waited for last; only the leader knows
    setbacks: list[str]  # why the earlier attempts failed


Failure = Literal["cancelled", "no group", "schema", "timeout", "round", "nonfinite", "unknown"]


@dataclass(slots=True)
class StepFailed:
    """The step is over, and this peer's tensors are untouched."""

    prefix: str
    failure: Failure
    text: str | Explanation
    setbacks: list[str] = field(default_factory=list)
    chunk: int = 0  # where the non-finite values are

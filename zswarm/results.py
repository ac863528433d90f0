"""What goes into a step besides tensors, and what comes out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GroupRules:
    """Narrows down whom one step groups with. Peers with another schema are then ignored.

    Attributes:
        key: Peers group only with those that pass the same key.
        expect: The ids to wait for, in place of every live averager of the prefix.
        min_contributors: The fewest members that are not auxiliary.
        min_size, matchmaking_time: These replace the averager's settings for this step.
        exact: The contributors must be `expect`, no more and no fewer. If one of them is dead or
            fails, the step raises and does not regroup.
    """

    key: str = ""
    expect: Collection[str] | None = None
    min_contributors: int = 0
    min_size: int | None = None
    matchmaking_time: float | None = None
    exact: bool = False


@dataclass(frozen=True)
class RoundResult:
    """A committed round.

    Attributes:
        round_id: The same on all members.
        peers: The ids of all members, auxiliary ones too, in one order on every member.
        gathered, weights: What each member passed. An auxiliary member's weight is 0.
        attempts: 1, plus the number of rounds that failed within this step.
        seconds: From the call of step() until the result was applied.
        bytes_sent, bytes_received: Encoded chunks, over all attempts.
        contributors: The members that are not auxiliary.
        outliers: Contributors whose values were over ten times the median one's, and by how much.
        phases: Seconds of "matchmaking" (failed attempts included), "transfer" and "commit".
        setbacks: Why each failed attempt failed.
    """

    round_id: str
    peers: tuple[str, ...]
    gathered: dict[str, Any]
    weights: dict[str, float]
    attempts: int
    seconds: float
    bytes_sent: int
    bytes_received: int
    contributors: tuple[str, ...] = ()
    outliers: dict[str, float] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    setbacks: tuple[str, ...] = ()

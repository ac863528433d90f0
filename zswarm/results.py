"""The plain values that `Averager.step()` takes and returns, and what an optimizer's step() did."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GroupRules:
    """Narrows down whom one step groups with, for those who build an optimizer of their own.

    With rules, peers that have another model are ignored, and are no reason for an error.

    Attributes:
        key: Peers group only with those that pass the same key.
        expect: The ids to wait for, in place of every live averager of the prefix.
        min_contributors: The fewest members that are not auxiliary.
        min_size: Replaces the averager's `min_group_size` for this step.
        matchmaking_time: Replaces the averager's `matchmaking_time` for this step.
        exact: The contributors must be `expect`, no more and no fewer. If one of them is dead or
            fails, the step raises and does not regroup.
        matchmaking_timeout: Raise `NoGroupError` if no group has formed in this time. Unlike the
            step's `timeout`, it does not limit the round.
        regroup: With False, a round that fails raises `RoundError`, and no other group is sought.
        norm: What the averager's `max_norm_ratio` judges, in place of the norm of all its tensors.
            With 0 this peer is not judged.
        usual_norm, usual_weight: Those of one contribution to an earlier round. With fewer than
            three contributors, `max_norm_ratio` compares with that too.
    """

    key: str = ""
    expect: Collection[str] | None = None
    min_contributors: int = 0
    min_size: int | None = None
    matchmaking_time: float | None = None
    exact: bool = False
    matchmaking_timeout: float | None = None
    regroup: bool = True
    norm: float | None = None
    usual_norm: float = 0.0
    usual_weight: float = 0.0


@dataclass(frozen=True)
class RoundResult:
    """What `Averager.step()` returns: a round whose result this peer has applied.

    Attributes:
        round_id: The same on all members.
        peers: The ids of all members, auxiliary ones too, in one order on every member.
        gathered: Each member's `gather` value, by peer id.
        weights: Each member's `weight`, by peer id. An auxiliary member's is 0.
        attempts: 1, plus the number of rounds that failed within this step.
        seconds: From the call of step() until the result was applied.
        bytes_sent, bytes_received: Tensor data after compression, over all attempts.
        contributors: The members that are not auxiliary.
        outliers: Contributors whose values were over ten times the median one's, and by how much.
        phases: Seconds of "matchmaking" (failed attempts included), "transfer" and "commit".
        setbacks: Why each failed attempt failed.
        left_out: Contributors over `max_norm_ratio`, and their ratios. They are in `outliers` too,
            and their `weights` are 0.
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
    left_out: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """What an optimizer's step() did, as `last_step` gives it.

    Attributes:
        accepted: Whether the batch was taken. It counts once a round has committed it.
        reason: Why not, or None: the run has "finished"; the batch was "empty", "not finite", or
            "stale" since the weights moved while it was computed; it was a loader's "padding", or
            a "duplicate" of another peer's; or step() raised an "error".
        global_steps: By how much `local_epoch` grew.
    """

    accepted: bool
    reason: str | None
    global_steps: int

"""The arithmetic that a round asks its driver for, and the answers. Payloads are opaque here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from zswarm.wire.base import Payload
from zswarm.wire.rounds import Begin


@dataclass(slots=True)
class Prepare:
    """Cut the tensors into chunks for this plan."""

    begin: Begin


@dataclass(slots=True)
class Prepared:
    round: str
    sizes: Sequence[int]  # of each chunk on the wire; the same on all members


@dataclass(slots=True)
class Encode:
    """Turn a chunk of our tensors into a payload for its reducer."""

    round: str
    chunk: int


@dataclass(slots=True)
class Encoded:
    round: str
    chunk: int
    payload: Payload


@dataclass(slots=True)
class Reduce:
    """Average a chunk, and stage the result if this peer contributes."""

    round: str
    chunk: int
    # For each contributor. None for weight 0, and for this peer unless it is an all-gather.
    payloads: list[Payload]
    last: bool = False  # of this reducer's share


@dataclass(slots=True)
class Reduced:
    round: str
    chunk: int
    payload: Payload
    outliers: dict[int, float] | None = None  # by contributor; given with the last chunk


@dataclass(slots=True)
class Stage:
    """Keep a reducer's result aside. It reaches the tensors only if the round commits."""

    round: str
    chunk: int
    payload: Payload


@dataclass(slots=True)
class Staged:
    round: str
    chunk: int


@dataclass(slots=True)
class WorkFailed:
    """Some arithmetic failed. The cause `local` blames this peer.

    The other causes blame `contributor`, or if that is None, the reducer of `chunk`.
    """

    round: str
    cause: Literal["nonfinite", "garbled", "local"]
    reason: str
    chunk: int = 0
    contributor: int | None = None


@dataclass(slots=True)
class Abandon:
    """The round is over without a result here."""

    round: str
    # Others may still commit, with results of ours that the network has yet to read from the
    # staging buffer. That buffer must then never be written again.
    retire_staging: bool

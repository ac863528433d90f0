"""The format of a history: in a node's file, and in its answer to `zswarm status`.

It is JSON. Times are seconds since 1970, by the writer's clock. Every size has a bound.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from zswarm.dashboard.history.curves import Curve, Value
from zswarm.dashboard.life import Life
from zswarm.dashboard.parse import Name, Whole
from zswarm.wire import limits
from zswarm.wire.base import Token
from zswarm.wire.training import Figure, History

FORMAT = 1
MAX_BYTES = 64 * limits.MIB
MAX_RUNS = 64
MAX_NAMES = 32  # of the reported numbers of one run
MAX_EVENTS = 200
MAX_EVENT_TEXT = 2000
MAX_WITNESSES = 8

Time = Annotated[float, Meta(ge=-1e19, le=1e19)]
Label = Annotated[str, Meta(max_length=640)]  # 64 characters, each of which may have been escaped
NotFinite = Literal["nan", "inf", "-inf"]


class NewerFormat(ValueError):
    """The history was written by a later release."""


class Reported(Struct):
    """One of the numbers that a run's trainers pass to report()."""

    value: Value | None = None  # the mean of their latest finite ones
    not_finite: NotFinite | None = None  # the latest of some trainer
    at: Time = 0.0
    curve: Curve = msgspec.field(default_factory=Curve)


class RunEntry(Struct):
    """The last that was known of one run. Two runs with one id differ in `origin`."""

    id: Name
    origin: Token
    life: Life = "waiting"
    seen_at: Time = 0.0  # when its newest record was written
    advanced_at: Time | None = None
    left: bool = False  # that record came from close()
    # From the record of the furthest model, which was written at `stated_at`.
    stated_at: Time = 0.0
    kind: Name = ""
    step: Whole = 0
    rounds: Whole = 0
    total_samples: Whole = 0
    finished: bool = False
    target: Figure | None = None
    done: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_steps: Whole = 0
    epoch: Figure | None = None
    epochs: Whole = 0
    reported: Annotated[dict[Label, Reported], Meta(max_length=MAX_NAMES)] = {}
    went_back: Whole = 0  # how often, as after a restart from a checkpoint
    went_back_to: Whole = 0  # the step from which the curves were last cut
    contributions: History | None = None

    def __post_init__(self) -> None:
        _require_printable(*self.reported)

    @property
    def position(self) -> tuple[int, int, int]:
        """As `TrainerRecord.position`."""
        return self.total_samples, self.rounds, self.step


class PastEvent(Struct):
    """A failure, a peer that came or went, or a turn in a run's life."""

    at: Time
    text: Annotated[str, Meta(max_length=MAX_EVENT_TEXT)]
    failure: bool = False
    seen_by: Annotated[list[Label], Meta(max_length=MAX_WITNESSES)] = []  # none, for a run's life
    about: Name = ""  # the id of the peer that came or went

    def __post_init__(self) -> None:
        _require_printable(self.text.replace("\n", ""), *self.seen_by)


class Archive(Struct):
    """A whole history, as it was at `written_at`."""

    format: int
    written_at: Time
    runs: Annotated[list[RunEntry], Meta(max_length=MAX_RUNS)] = []
    events: Annotated[list[PastEvent], Meta(max_length=MAX_EVENTS)] = []
    stale_for: Annotated[float, Meta(ge=0, le=1e9)] = 0.0  # see `SwarmHistory.is_stale`


class _Header(Struct):
    format: int


def encode(archive: Archive) -> bytes:
    return msgspec.json.encode(archive)


def decode(data: object) -> Archive:
    """Raises `NewerFormat`, or another `ValueError` if `data` is no history."""
    if not isinstance(data, bytes) or len(data) > MAX_BYTES:
        raise ValueError(f"it is not JSON of at most {MAX_BYTES // limits.MIB} MiB")
    try:
        if (version := msgspec.json.decode(data, type=_Header).format) > FORMAT:
            raise NewerFormat(f"it has format {version}, and this release reads format {FORMAT}")
        return msgspec.json.decode(data, type=Archive)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _require_printable(*texts: str) -> None:
    if not all(map(str.isprintable, texts)):
        raise ValueError("a control character")

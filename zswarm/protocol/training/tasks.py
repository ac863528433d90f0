"""The work that the coordinator asks of its driver, one task at a time.

The same objects are the commands that rank 0 of a torch.distributed job sends to its other ranks.
Each is answered by `TaskDone`, with the value that its docstring names, or by `TaskFailed`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, ClassVar

from zswarm.errors import ZswarmError
from zswarm.wire.rounds import DeclaredNorm
from zswarm.wire.training import History, RoundMetadata


class RunsOn(enum.Enum):
    """Which ranks of a torch.distributed job carry a task out."""

    FIRST = enum.auto()
    SHARDS = enum.auto()  # each that has a shard of its own: under DDP only the first
    ALL = enum.auto()


class Task:
    """Its class says where it runs, and whether its time counts against the call's timeout."""

    __slots__ = ()
    waits_for_peers: ClassVar[bool] = False
    runs_on: ClassVar[RunsOn] = RunsOn.SHARDS


@dataclass(frozen=True, slots=True)
class Update:
    """A committed round, on its way into the model.

    Attributes:
        output: What `FinishRound` returned. Only the driver looks into it.
        in_buffer: The result is still in the round buffer, so it has to be applied next.
    """

    parent: History
    history: History
    metadata: RoundMetadata
    output: Any
    in_buffer: bool


# The model


@dataclass(slots=True)
class AccumulateBatch(Task):
    """Add the gradients of the step() in progress to the round buffer.

    Attributes:
        number: What `ModelState.bad_batches` calls this batch.
    """

    size: int
    number: int


@dataclass(slots=True)
class TakeLocalStep(Task):
    """Step the wrapped optimizer with the gradients of the step() in progress."""

    runs_on = RunsOn.ALL
    size: int
    number: int


@dataclass(slots=True)
class DiscardBatches(Task):
    """Forget accumulated gradients, which must not count twice or for other weights."""


@dataclass(slots=True)
class DropProgress(Task):
    """Undo all batches that no round has taken, local steps included."""

    runs_on = RunsOn.ALL


@dataclass(slots=True)
class ApplyUpdate(Task):
    """Take the global step of a committed round."""

    runs_on = RunsOn.ALL
    update: Update


@dataclass(slots=True)
class WatchWeights(Task):
    """Fingerprint the state, so that `VerifyWeights` can tell if the script has replaced it."""

    runs_on = RunsOn.ALL


@dataclass(slots=True)
class VerifyWeights(Task):
    """Give weights that the script has replaced a history of their own, on all ranks alike.

    Value: whether the batch in progress was computed on the weights that the model now has.
    """

    runs_on = RunsOn.ALL
    has_batch: bool


@dataclass(slots=True)
class SetHistory(Task):
    runs_on = RunsOn.ALL
    history: History


@dataclass(slots=True)
class AmendHistory(Task):
    """Move the run's end. The model stays as it is, unless the run ends here."""

    runs_on = RunsOn.ALL
    history: History


@dataclass(slots=True)
class LoadCheckpoint(Task):
    """Load what the script gave to load_state_dict(). That call is not a collective one."""

    runs_on = RunsOn.FIRST
    checkpoint: Any


# Rounds. A task's `buffer` says which of the method's round buffers it is about.


@dataclass(slots=True)
class PrepareRound(Task):
    """Put this peer's contribution to the round after `tip` in the round buffer.

    Value: its `RoundMetadata`.

    Attributes:
        contribute: False if the model lacks an earlier round, so that it has nothing to add.
        training_goes_on: Whether local steps may be taken before the result is applied.
    """

    tip: History
    contribute: bool
    training_goes_on: bool


@dataclass(slots=True)
class BackUpBuffer(Task):
    """Copy the round buffer: a step of several rounds can fail after the first has replaced it."""

    buffer: int


@dataclass(slots=True)
class StartRound(Task):
    """Seek a group under `key`, and average the round buffer with it. One `RoundEnded` follows.

    Under FSDP this round has no tensors. It only settles which jobs take part in `AverageShards`.

    Attributes:
        lossless: Take the plain mean, without the user's codec and reduction.
        regroup: Whether the averager may seek another group if the round fails.
        norm: For `max_norm_ratio`. None without it.
    """

    runs_on = RunsOn.FIRST
    buffer: int
    lossless: bool
    weight: float
    metadata: RoundMetadata
    key: str
    expect: tuple[str, ...]
    min_contributors: int
    matchmaking_time: float
    timeout: float | None
    regroup: bool = True
    norm: DeclaredNorm | None = None


@dataclass(slots=True)
class CancelRound(Task):
    """Has no effect once this peer holds the round's result."""

    runs_on = RunsOn.FIRST


@dataclass(slots=True)
class AverageShards(Task):
    """Average each rank's shard with the same rank of exactly these FSDP jobs.

    Value: what went wrong on any rank of this job, or an empty string.
    """

    waits_for_peers = True
    buffer: int
    lossless: bool
    weight: float
    key: str
    jobs: tuple[tuple[str, ...], ...]
    timeout: float | None


@dataclass(slots=True)
class FinishRound(Task):
    """Hand over the result of a committed step. Value: the `output` of its `Update`.

    Attributes:
        first_round: The `RoundEnded.result` of this peer's first stage.
        copy: Copy the result, since the buffer is needed again before it is applied.
    """

    buffer: int
    decided: RoundMetadata
    first_round: Any
    copy: bool


@dataclass(slots=True)
class RestoreBuffer(Task):
    """Undo the rounds since `BackUpBuffer`."""


# Catching up


@dataclass(slots=True)
class StartDownload(Task):
    """Fetch the state. `DownloadEnded` follows with the same number.

    Attributes:
        donors: For each donor, the peer ids of the ranks that hold its shards.
    """

    number: int
    donors: tuple[tuple[str, ...], ...]
    timeout: float | None


@dataclass(frozen=True, slots=True)
class Download:
    """What a download brought: a state with this history, or an error.

    Attributes:
        unverified: The donors' script has replaced their weights, which no history shows yet.
    """

    history: History | None = None
    donors: tuple[str, ...] = ()
    error: ZswarmError | None = None
    unverified: bool = False


@dataclass(slots=True)
class InspectDownload(Task):
    """Wait for every shard's download, and check it. Value: a `Download`."""

    waits_for_peers = True


@dataclass(slots=True)
class CancelDownload(Task):
    """Stop the download, or drop what it brought."""


@dataclass(slots=True)
class InstallDownload(Task):
    """Replace the model, the optimizer's state and the scheduler with what was downloaded."""

    runs_on = RunsOn.ALL
    history: History

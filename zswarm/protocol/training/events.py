"""What goes into `Coordinator.handle`, and what comes out of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from zswarm.protocol.training.tasks import Task
from zswarm.wire.training import DataPlan, History, PeerProgress, Ranges, RoundMetadata

# Why a step() has not taken its batch. `StepResult` explains each.
Refusal = Literal["finished", "empty", "not finite", "stale", "duplicate", "padding", "error"]


@dataclass(frozen=True, slots=True)
class ModelState:
    """All that the coordinator knows of this peer's model. Every task reports it anew.

    Attributes:
        samples: For each fragment of the model, the samples that no round has taken yet.
        local_steps: Those taken since this peer's last round.
        bad_batches: The numbers of counted batches that have just proved not to be finite.
    """

    history: History
    samples: tuple[int, ...]
    local_steps: int = 0
    bad_batches: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class DataWanted:
    """A loader asks for the positions of one step(). `DataDrawn` answers at once.

    Attributes:
        batches: Those of one step(), on all ranks together.
        ahead: The steps that the loader draws before it needs them.
        short: Whether fewer positions will do, if no more are to be had.
        most_steps: Quick batches may get several steps' positions at once, to ask less often.
    """

    batch_size: int
    batches: int = 1
    ahead: int = 0
    short: bool = True
    most_steps: int = 1

    @property
    def size(self) -> int:
        return self.batch_size * self.batches


# The trainer's calls. Each is answered by one `EndCall`, and only then may the next one come.


@dataclass(slots=True)
class JoinCalled:
    """The optimizer's constructor: adopt the run's state if there is a run, or else begin one."""


@dataclass(slots=True)
class StepCalled:
    """step().

    Attributes:
        size: The samples of the batch, on all ranks together.
        usable: False if there is no batch, or if its gradient is not finite.
        unverified: The script may have replaced the weights since they were fingerprinted.
        positions: Those of the batch, if a loader has drawn it.
    """

    size: int
    usable: bool
    unverified: bool = False
    positions: Ranges = ()


@dataclass(slots=True)
class DataAwaited:
    """A loader's next(), when it has no positions and the script holds none."""

    wanted: DataWanted
    unverified: bool = False


@dataclass(slots=True)
class ReloadCalled:
    """load_state_from_peers()."""

    timeout: float | None


@dataclass(slots=True)
class LoadCalled:
    """load_state_dict(), with a checkpoint that has been checked."""

    checkpoint: Any


# Other events


@dataclass(slots=True)
class Interrupted:
    """End the call in progress with this error, which a signal handler has raised."""

    error: BaseException


@dataclass(slots=True)
class PeersChanged:
    """A record has changed, or a peer has come or gone.

    Attributes:
        progress: Of the other live peers. A record that has not changed is the same object.
        live: All live peers of the swarm, in this run or not.
        unreachable: The live peers that this one has no working link to.
        client: Whether others cannot dial this peer, which may change with its address.
    """

    progress: Mapping[str, PeerProgress]
    live: Collection[str]
    unreachable: Collection[str] = ()
    client: bool = False


@dataclass(slots=True)
class SharingChanged:
    sharing: bool


@dataclass(slots=True)
class MaxStepsChanged:
    max_steps: int


@dataclass(slots=True)
class DataPlanned:
    """The script has made a loader."""

    plan: DataPlan


@dataclass(slots=True)
class DataReturned:
    """No step() will come for these drawn positions. `failed`: their gradient was thrown away."""

    positions: Ranges
    failed: bool = False


@dataclass(slots=True)
class TaskDone:
    model: ModelState
    value: Any = None


@dataclass(slots=True)
class TaskFailed:
    model: ModelState
    error: BaseException


@dataclass(frozen=True, slots=True)
class Group:
    """A committed round.

    Attributes:
        parts, weights: What each contributor sent.
        result: The driver's own record of the round.
    """

    round_id: str
    parts: Mapping[str, RoundMetadata]
    weights: Mapping[str, float]
    result: Any = None


@dataclass(slots=True)
class RoundEnded:
    """With neither a group nor an error, the round was cancelled."""

    group: Group | None = None
    error: BaseException | None = None


@dataclass(slots=True)
class DownloadEnded:
    number: int


@dataclass(slots=True)
class TimePassed:
    """`Coordinator.wake_at` has come."""


@dataclass(slots=True)
class Closed:
    """The optimizer is closing. Its last action tells the others."""


# Actions


@dataclass(slots=True)
class RunTask:
    """`by_trainer`: on the thread that is inside a call, and otherwise in the background."""

    task: Task
    by_trainer: bool


@dataclass(slots=True)
class EndCall:
    """Return to the script, or raise.

    Attributes:
        batch_spent: If step() is called again with the same gradients, they must not count.
        refusal: Why the batch was not taken. None if it was, or if the call is no step().
    """

    error: BaseException | None = None
    batch_spent: bool = False
    refusal: Refusal | None = None


@dataclass(slots=True)
class DataDrawn:
    """`claiming`: more positions are on their way, and it is worth asking again in a moment."""

    positions: Ranges = ()
    claiming: bool = False


@dataclass(slots=True)
class Publish:
    progress: PeerProgress


@dataclass(slots=True)
class PublishContributions:
    """For observers. No training machine reads it."""

    history: History


@dataclass(slots=True)
class Log:
    level: Literal["info", "warning"]
    text: str


@dataclass(slots=True)
class ReportMismatch:
    """Tell the user how this peer's model or settings differ, since the run goes on without it."""

    peer: str


@dataclass(frozen=True, slots=True)
class WaitReason:
    """What `Coordinator.waiting_for` answers. While "averaging", the averager knows more."""

    state: Literal["averaging", "loading", "waiting"]
    text: str
    since: float

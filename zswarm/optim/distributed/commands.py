"""What rank 0 sends to the other ranks of its job, besides the coordinator's tasks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from zswarm import errors
from zswarm.protocol.training.events import Refusal
from zswarm.protocol.training.tasks import RunsOn, Task
from zswarm.wire.training import History, Ranges


@dataclass(slots=True)
class CompareWeights(Task):
    """Value: a `RankState`."""

    runs_on = RunsOn.ALL


@dataclass(frozen=True, slots=True)
class RankState:
    """What one rank holds, for rank 0 to compare.

    Attributes:
        edited: The script has replaced this rank's weights since they were fingerprinted.
        gradient: A sample of the gradient of the step() in progress.
    """

    fingerprint: str
    edited: bool
    head: str
    gradient: list[float]


@dataclass(slots=True)
class AdoptEdit(Task):
    """Take the weights that the script has put in the model as the run's, under this history."""

    runs_on = RunsOn.ALL
    history: History


@dataclass(slots=True)
class CopyState(Task):
    """Under DDP: load rank 0's checkpoint, unless this is rank 0."""

    runs_on = RunsOn.ALL
    checkpoint: dict[str, Any]


@dataclass(slots=True)
class ShareDownload(Task):
    """Under DDP: `InstallDownload`, with the state that only rank 0 has downloaded."""

    runs_on = RunsOn.ALL
    history: History
    loaded: Any  # the `LoadedState`


@dataclass(slots=True)
class SharePositions(Task):
    """Outside any call: what rank 0's loader has drawn for the whole job."""

    positions: Ranges


@dataclass(slots=True)
class KeepAlive(Task):
    """Sent during a wait, so that no collective times out and every rank's signals are handled."""

    runs_on = RunsOn.ALL


@dataclass(frozen=True, slots=True)
class RankError:
    """An exception as it travels between ranks. Only zswarm's own keep their class."""

    rank: int
    kind: str
    text: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> RankError:
        return cls(rank, type(error).__name__, str(error))

    def exception(self) -> errors.ZswarmError:
        kind = getattr(errors, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, errors.ZswarmError):
            return kind(self.text)
        what = f"{self.kind}: {self.text}" if self.text else self.kind
        return errors.RemoteError(f"rank {self.rank} of this job raised {what}")


@dataclass(frozen=True, slots=True)
class CallEnded:
    """The last command of a call: return to the script, or raise."""

    error: RankError | None = None
    batch_spent: bool = False
    refusal: Refusal | None = None

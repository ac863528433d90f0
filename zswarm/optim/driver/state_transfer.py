"""Gives one rank's state to joiners, and downloads a donor's when the coordinator asks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from torch import Tensor

from zswarm.errors import ConfigError, NoDonorError, ZswarmError
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.options import Options
from zswarm.optim.state import checkpoint
from zswarm.optim.state.replica import fingerprint
from zswarm.optim.state.serialization import UnportableState, on_host, tensors_in
from zswarm.optim.state.tensor_views import is_opaque
from zswarm.protocol.training.events import DownloadEnded
from zswarm.protocol.training.tasks import Download, StartDownload
from zswarm.runtime.state_transfer.exchange import LoadedState, Progress, StateExchange
from zswarm.tensors.tensorset import TensorSet

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

_Reading = tuple[tuple[int, ...], Sequence[Tensor], Any]


class _CheckpointSource:
    """All of the state travels as metadata, since `RunConfig` has compared the shapes already."""

    def __init__(self, algorithm: Algorithm, shard: checkpoint.Shard) -> None:
        self._algorithm, self._shard = algorithm, shard
        self.schema = TensorSet([]).schema
        replica = algorithm.replica
        self.nbytes = sum(tensor.nbytes for tensor in (*replica.weights(), *replica.buffers()))

    def version(self) -> tuple[int, ...]:
        replica = self._algorithm.replica
        samples, rounds, head = replica.history.order
        return samples, rounds, int(head[:15], 16), replica.edits

    @contextlib.contextmanager
    def reading(self) -> Iterator[_Reading]:
        if self._algorithm.access.single_threaded:
            yield self._algorithm.access.run(self._host_copy)
        else:
            with self._live_state() as state:
                yield state

    def _host_copy(self) -> _Reading:
        with self._live_state() as (version, tensors, state):
            return version, tensors, on_host(state, copy=True)

    @contextlib.contextmanager
    def _live_state(self) -> Iterator[_Reading]:
        with self._algorithm.replica.lock, self._algorithm.access.streams.entered():
            self._require_own_weights()
            state = checkpoint.save(self._algorithm, self._shard, for_joiner=True)
            _require_sendable(state["state"])
            yield self.version(), [], state
            self._require_own_weights()  # a script that writes in place takes no lock

    def _require_own_weights(self) -> None:
        replica = self._algorithm.replica
        loaded = replica.unverified is not None  # which replaces the buffers too
        if (loaded or self._algorithm.donates_live_weights) and replica.guard.replaced():
            raise NoDonorError(
                "its script has replaced the run's weights since its last step(), as by loading "
                "an older checkpoint. If it only clips them, its next step() settles that"
            )

    def editing(self, timeout: float | None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def apply(self, version: tuple[int, ...], tensors: list[Tensor], metadata: Any) -> None:
        """The thread that trains installs it, when all ranks have theirs."""


def _require_sendable(entries: dict[Any, Any]) -> None:
    """A copy of a packed tensor's values would give the joiner another kind of state."""
    for index, entry in entries.items():
        for key, value in entry.items() if isinstance(entry, dict) else [("", entry)]:
            if any(is_opaque(tensor) and not tensor.is_sparse for tensor in tensors_in(value)):
                raise ConfigError(
                    f"the optimizer's {key!r} of parameter {index} is a quantized or wrapped "
                    "tensor, which cannot be sent. Use an optimizer with plain tensors for state"
                )


class StateTransfer:
    """Holds at most one download: in flight, or done and not yet installed."""

    def __init__(
        self, swarm: Swarm, algorithm: Algorithm, options: Options, shard: checkpoint.Shard
    ) -> None:
        self._algorithm, self._shard = algorithm, shard
        self._download: Future[LoadedState] | None = None
        self.exchange = StateExchange(
            swarm.engine,
            f"{options.run_id}/state.{shard[0]}",
            _CheckpointSource(algorithm, shard),
            sharing=options.allow_state_sharing,
        )

    @property
    def has_download(self) -> bool:
        return self._download is not None

    def start(
        self, task: StartDownload, progress: Progress, ended: Callable[[DownloadEnded], object]
    ) -> None:
        donors = [ranks[self._shard[0]] for ranks in task.donors]
        self._download = self.exchange.load(timeout=task.timeout, progress=progress, donors=donors)
        self._download.add_done_callback(lambda _: ended(DownloadEnded(task.number)))

    def inspect(self) -> Download:
        """Wait for the download, and check it as a checkpoint from a file would be."""
        try:
            loaded = self._result()
            history = checkpoint.check(self._algorithm, self._shard, loaded.metadata)
        except UnportableState as error:
            return Download(error=ConfigError(f"the run's state cannot be loaded here: {error}"))
        except ConfigError as error:
            return Download(error=NoDonorError(f"its state does not fit: {error}"))
        except ZswarmError as error:
            return Download(error=error.with_traceback(None))
        state, ours = loaded.metadata["state"], loaded.metadata["zswarm"]
        if ours["fingerprint"] and (
            ours["fingerprint"] != fingerprint(ours["parameters"].values(), state)
        ):
            replaced = NoDonorError("it has new weights, and has not called step() since")
            return Download(donors=loaded.donors, error=replaced, unverified=True)
        return Download(history, loaded.donors)

    def take(self) -> LoadedState:
        try:
            return self._result()
        finally:
            self._download = None

    def _result(self) -> LoadedState:
        if (download := self._download) is None:
            raise ZswarmError("the optimizer was closed during a download")
        return download.result()

    def cancel(self) -> None:
        download, self._download = self._download, None
        if download is not None and not download.cancel():
            download.exception()  # it is whole, and about to free the prefix for another load

    def close(self) -> None:
        self.exchange.close()
        self._download = None

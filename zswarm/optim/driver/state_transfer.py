"""Gives one rank's state to joiners and its weights to followers, and downloads a donor's state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import msgspec
from torch import Tensor

from zswarm.errors import ConfigError, NoDonorError, ZswarmError
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.driver.progress_tracker import read_progress
from zswarm.optim.options import Options
from zswarm.optim.state import checkpoint, model_layout
from zswarm.optim.state.replica import fingerprint
from zswarm.optim.state.serialization import UnportableState, on_host, tensors_in
from zswarm.optim.state.tensor_views import is_opaque
from zswarm.protocol.training.events import DownloadEnded
from zswarm.protocol.training.tasks import Download, StartDownload
from zswarm.runtime.state_transfer.donor_driver import DonorDriver
from zswarm.runtime.state_transfer.exchange import LoadedState, Progress, StateExchange
from zswarm.tensors.tensorset import TensorSet
from zswarm.wire.training import History, Phase
from zswarm.wire.weights import state_prefix, weights_prefix

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

Reading = tuple[tuple[int, ...], Sequence[Tensor], Any]

_FLOATS = {str(dtype): dtype for dtype in model_layout.PLAIN_FLOATS}


def version_of(history: History, edits: int = 0) -> tuple[int, ...]:
    samples, rounds, head = history.order
    return samples, rounds, int(head[:15], 16), edits


def weights_of(ours: Mapping[str, Any]) -> dict[str, Any]:
    """What followers get of the "zswarm" part of a joiner's state: the model, and nothing else."""
    # DiLoCo keeps the run's weights in fp32, whatever the model's precision.
    parameters = {
        key: values.to(_FLOATS.get(dtype, values.dtype))
        for (key, values), dtype in zip(ours["parameters"].items(), ours["dtypes"], strict=True)
    }
    # What changes its length comes last, or it would shift all the rest and spoil the differences.
    rest = "buffers", "frozen_samples", "changed_frozen", "layout", "extra_entries", "history"
    return {"shard": ours["shard"], "parameters": parameters, **{key: ours[key] for key in rest}}


def is_unverified(state: checkpoint.State) -> bool:
    """Whether the donor's script has replaced the weights, unknown to the state's history."""
    ours = state["zswarm"]
    return bool(ours["fingerprint"]) and (
        ours["fingerprint"] != fingerprint(ours["parameters"].values(), state["state"])
    )


class MetadataSource:
    """A state that travels as metadata alone. By itself it holds none, and only serves to load."""

    schema = TensorSet([]).schema
    nbytes = 0

    def version(self) -> tuple[int, ...]:
        return ()

    def reading(self) -> contextlib.AbstractContextManager[Reading]:
        raise NoDonorError("it holds no state")

    def editing(self, timeout: float | None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def apply(self, version: tuple[int, ...], tensors: list[Tensor], metadata: Any) -> None:
        """Whoever asked for the load installs it, when all shards have arrived."""


class _CheckpointSource(MetadataSource):
    """The whole state. It needs no schema, since `RunConfig` has compared the shapes already."""

    def __init__(self, algorithm: Algorithm, shard: checkpoint.Shard, layout: str) -> None:
        self._algorithm, self._shard, self._layout = algorithm, shard, layout
        replica = algorithm.replica
        self.nbytes = sum(tensor.nbytes for tensor in (*replica.weights(), *replica.buffers()))

    def version(self) -> tuple[int, ...]:
        return version_of(self._algorithm.replica.history, self._algorithm.replica.edits)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reading]:
        if self._algorithm.access.single_threaded:
            yield self._algorithm.access.run(self._host_copy)
        else:
            with self._live_state() as state:
                yield state

    def _host_copy(self) -> Reading:
        with self._live_state() as (version, tensors, state):
            return version, tensors, on_host(state, copy=True)

    @contextlib.contextmanager
    def _live_state(self) -> Iterator[Reading]:
        with self._algorithm.replica.lock, self._algorithm.access.streams.entered():
            self._require_own_weights()
            yield self.version(), [], self._state()
            self._require_own_weights()  # a script that writes in place takes no lock

    def _state(self) -> dict[str, Any]:
        state = checkpoint.save(self._algorithm, self._shard, for_joiner=True)
        _require_sendable(state["state"])
        state["zswarm"].update(self._description())  # so that a keeper can serve followers
        return state

    def _description(self) -> dict[str, Any]:
        replica = self._algorithm.replica
        samples = replica.changed_frozen.samples().items()
        return {
            "layout": self._layout,
            "dtypes": [str(parameter.dtype) for parameter in replica.parameters],
            "frozen_samples": {key: t for key, t in samples if str(t.dtype) in _FLOATS},
        }

    def _require_own_weights(self) -> None:
        replica = self._algorithm.replica
        loaded = replica.unverified is not None  # which replaces the buffers too
        if (loaded or self._algorithm.donates_live_weights) and replica.guard.replaced():
            raise NoDonorError(
                "its script has replaced the run's weights since its last step(), as by loading "
                "an older checkpoint. If it only clips them, its next step() settles that"
            )


class _WeightsSource(_CheckpointSource):
    """The run's model without the optimizer's state, for followers."""

    def version(self) -> tuple[int, ...]:
        return version_of(self._algorithm.replica.history)  # local steps are no part of it

    def pause(self, options: Options) -> float:
        """None for the final weights, nor for shards, whose ranks must all copy the same step."""
        hurried = self._algorithm.replica.history.finished or self._shard[1] > 1
        return 0.0 if hurried else 1 / options.follower_share - 1

    def _state(self) -> dict[str, Any]:
        algorithm, replica = self._algorithm, self._algorithm.replica
        if replica.is_half_updated:
            raise NoDonorError("the last update of its model broke off")
        expected = replica.unverified if algorithm.donates_live_weights else None
        if expected is not None and expected != replica.fingerprint():
            raise NoDonorError("it has new weights, and has not called step() since")
        ours = {
            "shard": list(self._shard),
            "history": msgspec.to_builtins(replica.history),
            "parameters": dict(zip(replica.names, replica.weights(), strict=True)),
            "buffers": dict(zip(replica.buffer_names, replica.buffers(), strict=True)),
            "extra_entries": replica.extra_entries.save(for_joiner=True),
            "changed_frozen": replica.changed_frozen.save(for_joiner=True),
            **algorithm.save(for_joiner=True),
        }
        return weights_of(ours | self._description())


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
        own = read_progress(swarm, options.run_id).get(swarm.peer_id)
        if own is not None and own.phase in (Phase.FOLLOWING, Phase.KEEPING):
            raise ConfigError(
                f"this swarm has an open Follower or Keeper of the run '{options.run_id}'. Call "
                "close() on that, or give the optimizer a Swarm of its own."
            )
        layout = model_layout.describe(algorithm.replica)
        self._donor = swarm.engine.service(DonorDriver)
        self._weights = _WeightsSource(algorithm, shard, layout)
        self._weights_prefix = weights_prefix(options.run_id, shard[0])
        self._pause = functools.partial(self._weights.pause, options)
        self._closed = False
        self.exchange = StateExchange(
            swarm.engine,
            state_prefix(options.run_id, shard[0]),
            _CheckpointSource(algorithm, shard, layout),
            sharing=options.allow_state_sharing,
        )
        self.share(options.allow_state_sharing)

    def share(self, sharing: bool) -> None:
        """Set whether joiners and followers are served. Switching it off ends their downloads."""
        if not self._closed:
            source, prefix = self._weights, self._weights_prefix
            self._donor.share(prefix, source, sharing, differences=True, pause=self._pause)
        self.exchange.sharing = sharing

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
        if is_unverified(loaded.metadata):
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
        self._closed = True
        self._donor.unshare(self._weights_prefix)
        self.exchange.close()
        self._download = None

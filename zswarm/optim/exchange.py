"""One rank's state as a donor gives it and a joiner fetches it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from torch import Tensor

from zswarm.errors import ConfigError, NoDonorError, ZswarmError
from zswarm.optim import checkpoint
from zswarm.optim.history import History
from zswarm.optim.method import Method
from zswarm.optim.options import Options
from zswarm.optim.replica import fingerprint
from zswarm.optim.site import Site
from zswarm.runtime.state_transfer.exchange import LoadedState, Progress, StateExchange
from zswarm.tensors.tensorset import TensorSet

if TYPE_CHECKING:
    from zswarm.swarm import Swarm


class UnsettledDonor(NoDonorError):
    """The donor's script has replaced its weights, and its history does not say so yet."""


class _Source:
    """All of the state travels as metadata: the run's terms have compared the shapes already."""

    def __init__(self, method: Method, site: Site) -> None:
        self._method, self._site = method, site
        self.schema = TensorSet([]).schema
        replica = method.replica
        self.nbytes = sum(tensor.nbytes for tensor in (*replica.weights(), *replica.buffers()))

    def version(self) -> tuple[int, ...]:
        replica = self._method.replica
        return (*replica.history.rank, replica.edits)

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[tuple[int, ...], Sequence[Tensor], Any]]:
        with self._method.replica.lock:
            state = checkpoint.save(self._method, self._site.shard, for_joiner=True)
            yield self.version(), [], state

    def editing(self, timeout: float | None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def apply(self, version: tuple[int, ...], tensors: list[Tensor], metadata: Any) -> None:
        """The thread that trains installs it, when all ranks have theirs."""


class Exchange:
    """Attributes:
    download: In flight, or done and not yet installed.
    """

    def __init__(self, swarm: Swarm, method: Method, options: Options, site: Site) -> None:
        self._method, self._site = method, site
        self.download: Future[LoadedState] | None = None
        self.progress: Progress = None
        self.transfer = StateExchange(
            swarm.engine,
            f"{options.run_id}/state.{site.shard[0]}",
            _Source(method, site),
            sharing=options.allow_state_sharing,
        )
        site.obey(fetch=self._fetch, inspect=self._inspect, abandon=self.abandon)

    def _fetch(self, donors: list[tuple[str, ...]], timeout: float | None) -> None:
        """`donors` names each donor's ranks."""
        ranks = [peers[self._site.shard[0]] for peers in donors]
        progress = self.progress if self._site.rank == 0 else False
        self.download = self.transfer.load(timeout=timeout, progress=progress, donors=ranks)

    def _inspect(self) -> list[History | ZswarmError]:
        """Wait for the download. Returns the history of each shard's, or why it is of no use."""
        assert self.download is not None
        found: History | ZswarmError
        try:
            state = self.download.result().metadata
            found = checkpoint.check(self._method, self._site.shard, state)
            ours = state["zswarm"]
            if ours["fingerprint"] and (
                ours["fingerprint"] != fingerprint(ours["parameters"].values(), state["state"])
            ):
                found = UnsettledDonor("it has new weights, and has not called step() since")
        except ConfigError as error:
            found = NoDonorError(f"its state does not fit: {error}")
        except ZswarmError as error:
            found = error.with_traceback(None)
        return self._site.gather_shards(found)

    def take(self) -> LoadedState:
        download, self.download = self.download, None
        assert download is not None
        return download.result()

    def abandon(self) -> None:
        download, self.download = self.download, None
        if download is not None and not download.cancel():
            download.exception()  # it is whole, and about to free the prefix for another load

    def close(self) -> None:
        self.transfer.close()
        self.download = None

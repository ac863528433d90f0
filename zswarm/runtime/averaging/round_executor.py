"""Encodes, reduces and stages the chunks of one averager's rounds, as the machines ask."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from zswarm.protocol.round.work import (
    Encode,
    Encoded,
    Prepared,
    Reduce,
    Reduced,
    Stage,
    Staged,
    WorkFailed,
)
from zswarm.runtime.engine import Engine
from zswarm.tensors.errors import BadPayload, NonFinite, Superseded
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, Result

if TYPE_CHECKING:
    from zswarm.tensors.workspace import ChunkOps, Workspace
    from zswarm.wire.schema import Schema

logger = logging.getLogger("zswarm")

Work = Encode | Reduce | Stage
_WARM_SECONDS = 60.0  # the network keeps its buffers so long for the next round


class RoundExecutor:
    """Runs the tensor work of a round, and reports each piece back to the machines as an event.

    Each `StepDriver` owns one. `prepare`, `do` and `abandon` are called on the I/O thread.
    Uncompressed arithmetic on CPU tensors is done right there, as a thread switch would cost more.
    Codecs and device copies go to the engine's pool. Work for a round that is over is dropped.
    """

    def __init__(
        self,
        engine: Engine,
        workspace: Workspace | None,
        fetch_schema: Callable[[list[str], str], Schema],
    ) -> None:
        self._engine = engine
        self._fetch_schema = fetch_schema
        self._lock = threading.Lock()  # one round is set up at a time
        self._quick_chunks = 0  # the chunk size for which setting up a round is known to be quick
        self._retire_staging = False
        self._prepared = ""  # the round that `current` is for
        self._readers: list[str] = []  # who gets the results that we reduce
        self.workspace = workspace  # an auxiliary peer without tensors makes one for each schema
        self.round = ""
        self.current: ChunkOps | None = None
        self.error: BaseException | None = None  # our own failure in this round

    def prepare(self, begin: Begin) -> None:
        """Set up the buffers for a round. The machines then get `Prepared` or `WorkFailed`."""
        self.round, self.error = begin.round, None
        self._readers = [member.peer for member in begin.members if member.mode is not Mode.AUX]
        if begin.bulk:
            self._engine.transport.stay_warm(_WARM_SECONDS)
        workspace = self.workspace
        if workspace is None or workspace.schema.digest != begin.schema:
            # An auxiliary peer has to fetch the schema first, which blocks.
            self._engine.spawn(lambda: self._engine.post(self._begin(begin)))
        elif begin.chunk_elements == self._quick_chunks and not self._lock.locked():
            # The last round's buffers fit, so nothing is allocated.
            self._engine.dispatch(self._begin(begin))
        else:
            self._engine.submit(lambda: self._engine.post(self._begin(begin)))

    def abandon(self, retire_staging: bool) -> None:
        """End the round without a result.

        With `retire_staging`, other peers may still be reading the staged result, so the next round
        must use a new buffer.
        """
        self.round = ""
        self._retire_staging |= retire_staging
        self._engine.transport.stay_warm(0)
        if (current := self.current) is not None:
            current.drop_kept_results()

    def do(self, work: Work) -> None:
        current = self.current
        if current is None or work.round != self.round:
            return
        if current.inline:
            self._engine.dispatch(self._do(current, work))
        else:
            self._engine.submit(functools.partial(self._do_in_pool, current, work))

    def lend_slot(self, result: Result, size: int) -> memoryview | None:
        """Where the network may write a result that is arriving. See `ChunkOps.lend_slot`."""
        # `current` is an earlier round's until this one has been prepared.
        if (current := self.current) is None or not result.round == self.round == self._prepared:
            return None
        try:
            return current.lend_slot(result.index, size)
        except Superseded:
            return None

    def release(self) -> None:
        """Free the buffers, between steps or for good. Call off the I/O thread."""
        self._engine.transport.stay_warm(0)
        with self._lock:
            self.round, self.current, self._quick_chunks = "", None, 0
            if self.workspace is not None:
                self.workspace.release()

    def _begin(self, begin: Begin) -> Prepared | WorkFailed:
        contributors = [member for member in begin.members if member.mode is not Mode.AUX]
        peers = [member.peer for member in contributors]
        me = self._engine.peer_id
        try:
            workspace = self.workspace
            if workspace is None or workspace.schema.digest != begin.schema:
                from zswarm.tensors.workspace import Workspace

                workspace = Workspace(self._fetch_schema(peers, begin.schema), None)
            with self._lock:
                if self.round != begin.round:
                    return WorkFailed(begin.round, "local", "the round is over")
                if self._retire_staging:
                    self._retire_staging = False
                    workspace.release()
                self.workspace = workspace
                self.current = current = workspace.begin(
                    begin.chunk_elements,
                    [member.weight for member in contributors],
                    peers.index(me) if me in peers else None,
                    begin.all_gather,
                )
                self._prepared = begin.round
                self._quick_chunks = begin.chunk_elements if current.inline else 0
            return Prepared(begin.round, current.sizes)
        except Exception as error:
            return self._failed(begin.round, error)

    def _do_in_pool(self, current: ChunkOps, work: Work) -> None:
        if work.round == self.round:
            # Handed over, and not shared: this thread may not run again before the round ends,
            # and would keep the payload's buffer from being reused until then.
            events = [self._do(current, work)]
            self._engine.reactor.call(lambda: self._engine.dispatch(events.pop()))

    def _do(self, current: ChunkOps, work: Work) -> Encoded | Reduced | Staged | WorkFailed:
        transport = self._engine.transport
        try:
            if type(work) is Stage:
                current.store(work.chunk, work.payload, keep=transport.may_keep(work.payload))
                return Staged(work.round, work.chunk)
            if type(work) is Reduce:
                room = None
                if current.keeps_results:  # then this is the I/O thread
                    room = transport.reserve_shared(self._readers, current.sizes[work.chunk])
                result = current.reduce(work.chunk, work.payloads, room)
                return Reduced(
                    work.round, work.chunk, result, current.outliers() if work.last else None
                )
            return Encoded(work.round, work.chunk, current.encode(work.chunk))
        except NonFinite as fault:
            return WorkFailed(work.round, "nonfinite", "NaN or infinity", work.chunk, fault.index)
        except BadPayload as fault:
            return WorkFailed(work.round, "garbled", fault.reason, work.chunk, fault.index)
        except Exception as error:
            return self._failed(work.round, error)

    def _failed(self, round_id: str, error: Exception) -> WorkFailed:
        """Report a failure of our own, and keep it as the cause of the step's error."""
        if round_id == self.round and not isinstance(error, Superseded):
            self.error = error
        reason = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
        return WorkFailed(round_id, "local", reason)

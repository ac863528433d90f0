"""Reads the other peers' progress records, and tells the coordinator when they change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zswarm.optim.driver.dispatcher import Dispatcher
from zswarm.protocol.training.events import Closed, PeersChanged
from zswarm.protocol.training.publisher import RECORD_TTL
from zswarm.wire import training
from zswarm.wire.base import Malformed
from zswarm.wire.training import PeerProgress, Phase
from zswarm.wire.values import decode_value

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

_EAGER_UP_TO = 32  # peers. In a larger swarm records change in floods, and are read in batches.
_BATCH_SECONDS = 0.02


class ProgressTracker:
    """Works on the I/O thread. Making one blocks until the coordinator knows the current records.

    Raises:
        ZswarmError: The swarm's records are full.
    """

    def __init__(self, swarm: Swarm, dispatcher: Dispatcher) -> None:
        self._engine, self._dispatcher, self._me = swarm.engine, dispatcher, swarm.peer_id
        run = dispatcher.coordinator.run
        self._key = training.progress_key(run.settings.run_id)
        self._known: dict[str, tuple[int, PeerProgress | None]] = {}  # with each record's version
        self._seen: object = None
        self._scheduled = False
        # Later writes cannot report a refusal, so our place is taken with a record that all ignore.
        placeholder = training.encode(run.progress(Phase.LEFT))
        swarm.store(self._key, placeholder, ttl=RECORD_TTL, subkey=self._me)
        self.close = swarm.watch(self._key, self._on_change)
        self._engine.query(lambda _: self._read())

    def _on_change(self) -> None:
        if not self._engine.running:
            self._dispatcher.handle(Closed())
        elif len(self._engine.peer.view.live) <= _EAGER_UP_TO:
            self._read()
        elif not self._scheduled:
            self._scheduled = True
            self._engine.reactor.call_later(_BATCH_SECONDS, self._read)

    def _read(self) -> None:
        self._scheduled = False
        view, known = self._engine.peer.view, {}
        for record in self._engine.peer.records.read(self._key):
            writer = record.writer
            if record.subkey == writer and writer != self._me and writer in view.live:
                entry = self._known.get(writer)
                if entry is None or entry[0] != record.version:
                    entry = record.version, _decode(record.value)
                known[writer] = entry
        unreachable = frozenset(view.unreachable)
        if known != self._known or (view.version, unreachable) != self._seen:
            self._known, self._seen = known, (view.version, unreachable)
            progress = {name: peer for name, (_, peer) in known.items() if peer is not None}
            live, client = frozenset(view.live), view.me.address is None
            self._dispatcher.handle(PeersChanged(progress, live, unreachable, client))


def read_progress(swarm: Swarm, run_id: str) -> dict[str, PeerProgress]:
    """The records of the run's live peers, for a rank that has no coordinator. Blocks briefly."""
    key = training.progress_key(run_id)
    values = swarm.engine.query(
        lambda peer: {
            record.writer: record.value
            for record in peer.records.read(key)
            if record.subkey == record.writer and record.writer in peer.view.live
        }
    )
    return {name: peer for name, value in values.items() if (peer := _decode(value)) is not None}


def _decode(value: bytes) -> PeerProgress | None:
    try:
        return training.decode_progress(decode_value(value))
    except Malformed:
        return None

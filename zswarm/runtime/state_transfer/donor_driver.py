"""The giving side of state transfer: makes, reads and frees the donor machine's snapshots."""

from __future__ import annotations

import functools
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from zswarm.protocol.transfer.donor import MAX_SNAPSHOTS
from zswarm.protocol.transfer.events import (
    ChunkRead,
    DropSnapshot,
    MakeSnapshot,
    ReadChunks,
    Share,
    SnapshotFailed,
    SnapshotMade,
    Unshare,
)
from zswarm.text import printable
from zswarm.wire.transfer import HASH_BYTES, MAX_PULL_BYTES

if TYPE_CHECKING:
    from zswarm.runtime.engine import Engine
    from zswarm.runtime.state_transfer.source import StateSource
    from zswarm.tensors.snapshot.donor_copy import Snapshot

logger = logging.getLogger("zswarm")

# Chunks wait in the transport until the joiner reads them. One that pulls without reading gets
# no more than this.
MAX_UNSENT_BYTES = 2 * MAX_PULL_BYTES


@dataclass(eq=False)
class _ServedPrefix:
    """A prefix whose state we share. It has a thread only while snapshots wait to be made."""

    prefix: str
    source: StateSource
    room: threading.Semaphore  # a dropped snapshot keeps its place until its memory is really free
    waiting: list[MakeSnapshot] = field(default_factory=list)
    working: bool = False  # whether a thread is making them
    failure: str = ""  # why the latest snapshot could not be made


class DonorDriver:
    """Holds the snapshots that joiners download from.

    There is one for each swarm. `share` and `unshare` run on the caller's thread, and the `_on_...`
    methods on the I/O thread. Making a snapshot waits for the user's tensors, so it has a thread of
    its own. Chunks are read in the engine's pool.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._prefixes: dict[str, _ServedPrefix] = {}
        # By number. The snapshot is None until it is made.
        self._snapshots: dict[int, tuple[_ServedPrefix, Snapshot | None]] = {}
        self._unsent: dict[int, tuple[str, int]] = {}  # joiner and bytes; used without the lock
        self._tokens = itertools.count()
        self._stopped = False
        engine.on(MakeSnapshot, self._on_make)
        engine.on(DropSnapshot, self._on_drop)
        engine.on(ReadChunks, self._on_read)

    def share(
        self,
        prefix: str,
        source: StateSource | None,
        sharing: bool,
        *,
        differences: bool = False,
        pause: Callable[[], float] | None = None,
    ) -> None:
        """Tell the machine of a prefix, and whether joiners may have its state. See `Share`."""
        if source is None:
            self._post(Share(prefix, "", None, sharing=False))
            return
        with self._lock:
            if prefix not in self._prefixes and not self._stopped:
                room = threading.Semaphore(MAX_SNAPSHOTS + differences)  # one kept for followers
                self._prefixes[prefix] = _ServedPrefix(prefix, source, room)
        digest, schema = source.schema.state_digest, source.schema.encode()
        self._post(Share(prefix, digest, source.version, sharing, schema, differences, pause))

    def unshare(self, prefix: str) -> None:
        self._post(Unshare(prefix))
        with self._lock:
            self._prefixes.pop(prefix, None)

    def stop(self, error: BaseException) -> None:
        with self._lock:
            self._stopped = True
            self._prefixes.clear()
            snapshots, self._snapshots = self._snapshots, {}
        for served, snapshot in snapshots.values():
            if snapshot is not None:
                _free(served, snapshot)

    def _post(self, command: object) -> None:
        if not self._stopped:
            self._engine.post(command)

    def _on_make(self, action: MakeSnapshot) -> None:
        with self._lock:
            if (served := self._prefixes.get(action.prefix)) is None:
                return  # Unshare is on its way
            self._snapshots[action.snapshot] = (served, None)
            served.waiting.append(action)
            if served.working:
                return
            served.working = True
        threading.Thread(
            target=self._make_waiting, args=(served,), name="zswarm-snapshot", daemon=True
        ).start()

    def _on_drop(self, action: DropSnapshot) -> None:
        with self._lock:
            if action.snapshot not in self._snapshots:
                return
            served, snapshot = self._snapshots.pop(action.snapshot)
            served.waiting = [make for make in served.waiting if make.snapshot != action.snapshot]
        if snapshot is not None:
            self._engine.submit(functools.partial(_free, served, snapshot))

    def _make_waiting(self, served: _ServedPrefix) -> None:
        while True:
            with self._lock:
                if not served.waiting or self._stopped:
                    served.working = False
                    return
                make = served.waiting.pop(0)
            try:
                self._make(served, make.snapshot, make.previous)
            except Exception as error:
                self._report_failure(make.snapshot, served, error)

    def _make(self, served: _ServedPrefix, number: int, previous: int) -> None:
        """Copy the state into a snapshot. Gives up as soon as the machine has dropped it."""
        from zswarm.tensors.snapshot.donor_copy import Snapshot
        from zswarm.tensors.snapshot.layout import SnapshotLayout

        def wanted() -> bool:
            return number in self._snapshots

        while not served.room.acquire(timeout=0.5):
            if not wanted():
                return
        snapshot, kept = None, False
        try:
            with served.source.reading() as (version, tensors, metadata):
                if not wanted():
                    return
                began = time.monotonic()
                layout = SnapshotLayout(served.source.schema, tensors, metadata)
                snapshot = Snapshot(layout.size)
                hashing = snapshot.fill(layout, wanted)
            seconds = time.monotonic() - began
            # Outside `reading`, so that training goes on while the hashes are finished.
            manifest, served.failure = hashing.result(), ""
            if (earlier := self._snapshots.get(previous, (None, None))[1]) is not None:
                snapshot.note_changes(earlier)
            with self._lock:
                if kept := wanted():
                    self._snapshots[number] = (served, snapshot)
            handle = snapshot.handle if self._engine.shared_memory else ""
            self._post(SnapshotMade(number, tuple(version), manifest, handle, seconds))
        finally:
            if not kept:
                _free(served, snapshot)

    def _report_failure(self, number: int, served: _ServedPrefix, error: Exception) -> None:
        if number in self._snapshots:  # otherwise it failed because it was dropped
            reason = printable(f"{type(error).__name__}: {error}")
            if reason != served.failure:  # joiners ask again and again
                prefix = printable(served.prefix)
                logger.warning("cannot share the state of '%s': %s", prefix, reason)
            served.failure = reason
            self._post(SnapshotFailed(number, reason))

    def _on_read(self, action: ReadChunks) -> None:
        """Read as many of the chunks as fit under `MAX_UNSENT_BYTES`. The joiner asks again."""
        served, snapshot = self._snapshots.get(action.snapshot, (None, None))
        if served is None or snapshot is None:
            return
        unsent = sum(size for peer, size in self._unsent.copy().values() if peer == action.peer)
        room = max(MAX_UNSENT_BYTES - unsent, 0) // snapshot.chunk_bytes
        tokens = {next(self._tokens): index for index in action.indices[:room]}
        self._unsent.update(dict.fromkeys(tokens, (action.peer, snapshot.chunk_bytes)))
        if tokens:
            self._engine.submit(functools.partial(self._read, action, served, snapshot, tokens))

    def _read(
        self, action: ReadChunks, served: _ServedPrefix, snapshot: Snapshot, tokens: dict[int, int]
    ) -> None:
        try:
            for place, (token, index) in enumerate(list(tokens.items())):
                old_hash = action.old_hashes[place * HASH_BYTES : (place + 1) * HASH_BYTES]
                found = snapshot.read_difference(index, old_hash, action.pack) if old_hash else None
                view, packed = (found, False) if found else snapshot.read(index, action.pack)
                # The bytes count as unsent until the transport lets go of them.
                weakref.finalize(view.obj, self._unsent.pop, token).atexit = False
                del tokens[token]
                form = packed, found is not None
                self._post(ChunkRead(action.peer, action.ticket, index, view, len(view), *form))
        except Exception as error:
            self._report_failure(action.snapshot, served, error)
        finally:
            for token in tokens:
                del self._unsent[token]


def _free(served: _ServedPrefix, snapshot: Snapshot | None) -> None:
    try:
        if snapshot is not None:
            snapshot.free()
    finally:
        served.room.release()

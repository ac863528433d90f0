"""Carries out the donor machine's actions: makes, reads and frees snapshots."""

from __future__ import annotations

import functools
import itertools
import logging
import threading
import weakref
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
from zswarm.wire.transfer import MAX_PULL_BYTES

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
    """One prefix. Its thread exists only while snapshots are waiting to be made."""

    prefix: str
    source: StateSource
    waiting: list[int] = field(default_factory=list)
    working: bool = False
    # A dropped snapshot keeps its place until its memory is really free.
    room: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_SNAPSHOTS))


class DonorDriver:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._shelves: dict[str, _ServedPrefix] = {}
        self._snapshots: dict[
            int, tuple[_ServedPrefix, Snapshot | None]
        ] = {}  # None until it is made
        self._unsent: dict[int, tuple[str, int]] = {}  # joiner and bytes; used without the lock
        self._tokens = itertools.count()
        self._stopped = False
        engine.on(MakeSnapshot, self._on_make)
        engine.on(DropSnapshot, self._on_drop)
        engine.on(ReadChunks, self._on_read)

    def share(self, prefix: str, source: StateSource | None, sharing: bool) -> None:
        if source is None:
            self._post(Share(prefix, "", None, sharing=False))
            return
        with self._lock:
            if prefix not in self._shelves and not self._stopped:
                self._shelves[prefix] = _ServedPrefix(prefix, source)
        schema = source.schema
        self._post(Share(prefix, schema.state_digest, source.version, sharing, schema.encode()))

    def unshare(self, prefix: str) -> None:
        self._post(Unshare(prefix))
        with self._lock:
            self._shelves.pop(prefix, None)

    def stop(self, error: BaseException) -> None:
        with self._lock:
            self._stopped = True
            self._shelves.clear()
            snapshots, self._snapshots = self._snapshots, {}
        for shelf, snapshot in snapshots.values():
            if snapshot is not None:
                _free(shelf, snapshot)

    def _post(self, command: object) -> None:
        if not self._stopped:
            self._engine.post(command)

    def _on_make(self, action: MakeSnapshot) -> None:
        with self._lock:
            if (shelf := self._shelves.get(action.prefix)) is None:
                return  # Unshare is on its way
            self._snapshots[action.snapshot] = (shelf, None)
            shelf.waiting.append(action.snapshot)
            if shelf.working:
                return
            shelf.working = True
        threading.Thread(
            target=self._work, args=(shelf,), name="zswarm-snapshot", daemon=True
        ).start()

    def _on_drop(self, action: DropSnapshot) -> None:
        with self._lock:
            if action.snapshot not in self._snapshots:
                return
            shelf, snapshot = self._snapshots.pop(action.snapshot)
            if action.snapshot in shelf.waiting:
                shelf.waiting.remove(action.snapshot)
        if snapshot is not None:
            self._engine.submit(functools.partial(_free, shelf, snapshot))

    def _work(self, shelf: _ServedPrefix) -> None:
        while True:
            with self._lock:
                if not shelf.waiting or self._stopped:
                    shelf.working = False
                    return
                number = shelf.waiting.pop(0)
            try:
                self._make(shelf, number)
            except Exception as error:
                self._report(number, shelf, error)

    def _make(self, shelf: _ServedPrefix, number: int) -> None:
        from zswarm.tensors.snapshot.donor_copy import Snapshot
        from zswarm.tensors.snapshot.layout import SnapshotLayout

        def wanted() -> bool:
            return number in self._snapshots

        while not shelf.room.acquire(timeout=0.5):
            if not wanted():
                return
        snapshot, kept = None, False
        try:
            with shelf.source.reading() as (version, tensors, metadata):
                if not wanted():
                    return
                layout = SnapshotLayout(shelf.source.schema, tensors, metadata)
                snapshot = Snapshot(layout.size)
                hashing = snapshot.fill(layout, wanted)
            manifest = hashing.result()
            with self._lock:
                if kept := wanted():
                    self._snapshots[number] = (shelf, snapshot)
            handle = snapshot.handle if self._engine.shared_memory else ""
            self._post(SnapshotMade(number, tuple(version), manifest, handle))
        finally:
            if not kept:
                _free(shelf, snapshot)

    def _report(self, number: int, shelf: _ServedPrefix, error: Exception) -> None:
        if number in self._snapshots:  # otherwise it failed because it was dropped
            reason = printable(f"{type(error).__name__}: {error}")
            logger.warning("cannot share the state of '%s': %s", printable(shelf.prefix), reason)
            self._post(SnapshotFailed(number, reason))

    def _on_read(self, action: ReadChunks) -> None:
        shelf, snapshot = self._snapshots.get(action.snapshot, (None, None))
        if shelf is None or snapshot is None:
            return
        unsent = sum(size for peer, size in self._unsent.copy().values() if peer == action.peer)
        room = max(MAX_UNSENT_BYTES - unsent, 0) // snapshot.chunk_bytes
        tokens = {next(self._tokens): index for index in action.indices[:room]}
        self._unsent.update(dict.fromkeys(tokens, (action.peer, snapshot.chunk_bytes)))
        if tokens:
            self._engine.submit(functools.partial(self._read, action, shelf, snapshot, tokens))

    def _read(
        self, action: ReadChunks, shelf: _ServedPrefix, snapshot: Snapshot, tokens: dict[int, int]
    ) -> None:
        try:
            for token, index in list(tokens.items()):
                view, packed = snapshot.read(index, action.pack)
                weakref.finalize(view.obj, self._unsent.pop, token).atexit = False
                del tokens[token]
                self._post(ChunkRead(action.peer, action.ticket, index, view, len(view), packed))
        except Exception as error:
            self._report(action.snapshot, shelf, error)
        finally:
            for token in tokens:
                del self._unsent[token]


def _free(shelf: _ServedPrefix, snapshot: Snapshot | None) -> None:
    try:
        if snapshot is not None:
            snapshot.free()
    finally:
        shelf.room.release()

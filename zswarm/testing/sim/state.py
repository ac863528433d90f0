"""Simulated snapshots and downloads, which check what state transfer promises."""

from __future__ import annotations

import math
from dataclasses import dataclass

from zswarm.protocol.digest import fingerprint
from zswarm.protocol.transfer import events
from zswarm.protocol.transfer.donor import MAX_SNAPSHOTS
from zswarm.testing.sim.averager import PREFIX, SCHEMA, SimAverager
from zswarm.testing.sim.clock import Violation
from zswarm.wire.transfer import HASH_BYTES, MIN_CHUNK_BYTES, Manifest

_CHUNKS = 5


@dataclass(frozen=True, slots=True)
class _Piece:
    digest: bytes
    nbytes: int = MIN_CHUNK_BYTES


class SimState:
    def __init__(self, averager: SimAverager) -> None:
        self._averager = averager
        self._process = process = averager.process
        self._loads = 0
        self.snapshots: dict[int, Manifest] = {}
        self.downloads: dict[int, tuple[Manifest, set[int]]] = {}
        self.loading = False
        self.idle_since = -math.inf
        self.loaded = 0
        process.handlers.update(
            {
                events.MakeSnapshot: self._on_make,
                events.DropSnapshot: lambda drop: self.snapshots.pop(drop.snapshot),
                events.ReadChunks: self._on_read,
                events.OpenDownload: self._on_open,
                events.StoreChunk: self._on_store,
                events.DropDownload: lambda drop: self.downloads.pop(drop.download),
                events.VersionChosen: lambda _: None,
                events.LoadProgress: lambda _: None,
                events.Loaded: self._on_loaded,
                events.LoadFailed: lambda failed: self._ended(f"cannot load: {failed.cause}"),
            }
        )

    def share(self, sharing: bool = True) -> None:
        version = None if self._averager.auxiliary else self._version
        self._process.handle(events.Share(PREFIX, SCHEMA, version, sharing))

    def load(self, timeout: float | None) -> None:
        if not self.loading and not self._averager.auxiliary:
            self._loads += 1
            self.loading = True
            self._process.clock.note(f"{self._process.name} asks for the state")
            self._process.handle(events.Load(self._loads, PREFIX, SCHEMA, 1 << 30, timeout))

    def cancel(self) -> None:
        self._process.handle(events.CancelLoad(PREFIX))
        if self.loading:
            self._ended("cancels its download")

    def _version(self) -> tuple[int, ...]:
        return self._averager.rounds, fingerprint(repr(self._averager.values))

    def _on_make(self, make: events.MakeSnapshot) -> None:
        version = self._version()
        hashes = b"".join((version[1] + i).to_bytes(HASH_BYTES, "big") for i in range(_CHUNKS))
        manifest = Manifest(_CHUNKS * MIN_CHUNK_BYTES, MIN_CHUNK_BYTES, hashes)
        self.snapshots[make.snapshot] = manifest
        if len(self.snapshots) > MAX_SNAPSHOTS:
            raise Violation(f"{self._process.name} holds {len(self.snapshots)} snapshots")
        self._process.answer(events.SnapshotMade(make.snapshot, version, manifest))

    def _on_read(self, read: events.ReadChunks) -> None:
        for index in read.indices:
            piece = _Piece(self.snapshots[read.snapshot].hash_of(index))
            self._process.answer(
                events.ChunkRead(read.peer, read.ticket, index, piece, piece.nbytes)
            )

    def _on_open(self, opened: events.OpenDownload) -> None:
        self.downloads[opened.download] = opened.manifest, set()

    def _on_store(self, store: events.StoreChunk) -> None:
        manifest, stored = self.downloads[store.download]
        if store.payload.digest != manifest.hash_of(store.index):
            raise Violation(f"{self._process.name} was sent a chunk of another snapshot")
        stored.add(store.index)
        self._process.answer(events.ChunkStored(store.download, store.index, ok=True))

    def _on_loaded(self, loaded: events.Loaded) -> None:
        if len(self.downloads.pop(loaded.download)[1]) != _CHUNKS:
            raise Violation(f"{self._process.name} loaded a state with chunks missing")
        self.loaded += 1
        self._ended("has loaded the state")

    def _ended(self, how: str) -> None:
        self.loading, self.idle_since = False, self._process.clock.now
        self._process.clock.note(f"{self._process.name} {how}")

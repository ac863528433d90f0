"""A donor's immutable copy of its state, in anonymous shared memory."""

from __future__ import annotations

import contextlib
import io
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import lz4.block
import numpy as np
import torch
import xxhash

from zswarm import system
from zswarm.errors import ConfigError
from zswarm.segments import create_segment
from zswarm.tensors.memory import allocate, bytes_of
from zswarm.tensors.scratch_pool import ScratchPool
from zswarm.tensors.snapshot import differences
from zswarm.tensors.snapshot.layout import SLICE_BYTES, SnapshotLayout
from zswarm.wire.limits import KIB, MIB
from zswarm.wire.transfer import MAX_CHUNK_BYTES, MAX_CHUNKS, MIN_CHUNK_BYTES, Manifest

_BATCH_PIECES = 512  # under every system's limit for one pwritev
_PROBE_BYTES = 4 * KIB


class SnapshotAbandoned(Exception):
    """Nobody wants the snapshot any more."""


def chunk_bytes_for(size: int) -> int:
    """The chunk size for a state. A small one gets small chunks, to be shared among donors too."""
    chunk = max(min(size // 64, MIB), MIN_CHUNK_BYTES, -(-size // MAX_CHUNKS))
    if chunk > MAX_CHUNK_BYTES:
        raise ConfigError(f"a state of {size} bytes is over {MAX_CHUNKS * MAX_CHUNK_BYTES}")
    return 1 << (chunk - 1).bit_length()


class Snapshot:
    """The bytes of one state, which `DonorDriver` fills once and then reads on any thread.

    Joiners on this machine open it by `handle`. Nobody maps it, so it can be truncated under any
    reader: they get short reads, and no SIGBUS. The descriptor closes with the last reference, and
    so never under a thread that uses it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.chunk_bytes = chunk_bytes_for(size)
        descriptor, self.handle = create_segment(size)
        self._file = io.FileIO(descriptor, "r+")
        self._scratch = ScratchPool()
        self._manifest = Manifest(size, self.chunk_bytes, b"")  # whole once it is filled
        self._changes: dict[int, differences.ChangeLog] = {}  # by chunk

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def fill(self, layout: SnapshotLayout, wanted: Callable[[], bool]) -> Future[Manifest]:
        """Copy the state, whose lock the caller holds, and return the future of its manifest.

        Another thread hashes behind the copy, so the lock need not be held for that. Raises
        `SnapshotAbandoned` as soon as `wanted()` is false.
        """
        written: queue.SimpleQueue[int] = queue.SimpleQueue()
        hasher = ThreadPoolExecutor(1, "zswarm-hash")
        manifest = hasher.submit(self._hash, written)
        hasher.shutdown(wait=False)
        position = 0
        try:
            for batch in _batches(layout.pieces()):
                if not wanted():
                    raise SnapshotAbandoned
                position += self._write(batch, position)
                written.put(position)
        finally:
            written.put(-1)
        return manifest

    def read(self, index: int, pack: bool) -> tuple[memoryview, bool]:
        """A chunk, and whether it is compressed. Its memory lives as long as the view's `obj`."""
        start = index * self.chunk_bytes
        view = bytes_of(self._scratch.take(min(self.chunk_bytes, self.size - start), torch.uint8))
        self._read_into(view, start)
        if pack and _may_shrink(view):
            packed = lz4.block.compress(view, store_size=False)
            if len(packed) < 0.9 * len(view):
                return np.frombuffer(packed, np.uint8).data, True
        return view, False

    def note_changes(self, previous: Snapshot) -> None:
        """Compare with an earlier snapshot, and take over its logs. Both have been filled."""
        old, new = previous._manifest, self._manifest
        if old.chunk_bytes != new.chunk_bytes:
            return
        with contextlib.suppress(SnapshotAbandoned):  # its last follower has gone
            for index in range(min(old.chunks, new.chunks)):
                log, old_hash = previous._changes.get(index, ()), old.hash_of(index)
                if old_hash != new.hash_of(index):
                    chunks = previous.read(index, False)[0], self.read(index, False)[0]
                    log = differences.extend(log, old_hash, *chunks, self.chunk_bytes)
                self._changes[index] = log

    def read_difference(self, index: int, old_hash: bytes, pack: bool) -> memoryview | None:
        """How a chunk differs from the one with that hash. None if the chunk must go whole."""
        found: bytes | None = None
        if old_hash == self._manifest.hash_of(index):
            found = differences.UNCHANGED
        elif log := self._changes.get(index):
            chunk = self.read(index, False)[0]
            found = differences.encode(log, old_hash, chunk, self.chunk_bytes, pack)
        return None if found is None else np.frombuffer(found, np.uint8).data

    def free(self) -> None:
        """Give the memory back now, even if a frozen joiner or a forked child has it open."""
        self._file.truncate(0)

    def _hash(self, written: queue.SimpleQueue[int]) -> Manifest:
        buffer = bytes_of(allocate(min(self.chunk_bytes, self.size), torch.uint8))
        hashes, ready = [], 0
        for start in range(0, self.size, self.chunk_bytes):
            view = buffer[: self.size - start]
            while ready < start + len(view):
                if (ready := written.get()) < 0:
                    raise SnapshotAbandoned
            self._read_into(view, start)
            hashes.append(xxhash.xxh3_128_digest(view))
        self._manifest = Manifest(self.size, self.chunk_bytes, b"".join(hashes))
        return self._manifest

    def _read_into(self, view: memoryview, position: int) -> None:
        if system.read_at(self._file.fileno(), view, position) != len(view):
            raise SnapshotAbandoned

    def _write(self, batch: list[memoryview], position: int) -> int:
        count = system.write_at(self._file.fileno(), batch, position)
        if count != sum(map(len, batch)):
            raise OSError("there is no memory left for the snapshot")
        return count


def _batches(pieces: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    batch: list[memoryview] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= SLICE_BYTES or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _may_shrink(chunk: memoryview) -> bool:
    """Dense floats do not compress, and four samples tell so at a hundredth of the cost."""
    starts = range(0, len(chunk), max(len(chunk) // 4, _PROBE_BYTES))
    sample = b"".join(chunk[start : start + _PROBE_BYTES] for start in starts)
    return len(lz4.block.compress(sample, store_size=False)) < 0.9 * len(sample)

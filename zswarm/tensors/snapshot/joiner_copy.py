"""A joiner's copy of a snapshot: filled chunk by chunk, then handed out as tensors."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import lz4.block
import numpy as np
import xxhash
from torch import Tensor

from zswarm.segments import open_segment
from zswarm.system import advise, free_pages, map_anonymous, read_at
from zswarm.tensors.snapshot import differences
from zswarm.tensors.snapshot.layout import Bytes, unpack
from zswarm.wire.schema import Schema
from zswarm.wire.transfer import Manifest


class SnapshotCopy:
    """Where `JoinerDriver` collects a download. Several threads may store chunks at once.

    It reserves address space for the whole snapshot, which costs memory only where a chunk has been
    written.

    Attributes:
        previous: The whole copy that differences refer to. It has the same chunk size.
    """

    def __init__(self, manifest: Manifest, previous: SnapshotCopy | None = None) -> None:
        self.manifest = manifest
        self.previous = previous
        self._memory = map_anonymous(manifest.size)
        # Neighbouring chunks share a huge page, which two threads at once would each clear.
        self._copying = threading.Lock()

    def store(self, index: int, payload: Any, packed: bool, difference: bool = False) -> bool:
        """Keep a chunk that came over the network, if it matches its hash."""
        start, length = self.manifest.span(index)
        try:
            if difference:
                payload = self._from_difference(index, payload)[:length]
            elif packed:
                payload = lz4.block.decompress(payload, uncompressed_size=length)
        except (lz4.block.LZ4BlockError, ValueError):
            return False
        chunk = np.frombuffer(payload, np.uint8)
        if len(chunk) != length or not self._matches(index, chunk):
            return False
        with self._copying:
            np.copyto(self._bytes(start, length), chunk)
        return True

    def copy_from(self, handle: str, indices: Iterable[int]) -> Iterator[bool]:
        """Read chunks from a donor's segment, and tell for each whether that worked."""
        descriptor = open_segment(handle)
        try:
            for index in indices:
                yield descriptor is not None and self._read(descriptor, index)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def unpack(self, schema: Schema, kept: bool = False) -> tuple[list[Tensor], Any]:
        """The tensors and the metadata, without a copy. Raises Malformed. Call it only once.

        If this copy is `kept` for differences, they must not be written to, and it is freed whole.
        """
        return unpack(schema, self.manifest.size, self._bytes if kept else self._region)

    def _from_difference(self, index: int, payload: Any) -> Bytes:
        if (old := self.previous) is None or index >= old.manifest.chunks:
            raise ValueError("a difference from a chunk that this peer lacks")
        chunk = old._bytes(*old.manifest.span(index))
        return differences.apply(payload, chunk, self.manifest.chunk_bytes)

    def _read(self, descriptor: int, index: int) -> bool:
        start, length = self.manifest.span(index)
        chunk = self._bytes(start, length)
        try:
            return read_at(descriptor, chunk.data, start) == length and self._matches(index, chunk)
        except OSError:
            return False

    def _matches(self, index: int, chunk: Bytes) -> bool:
        return xxhash.xxh3_128_digest(chunk.data) == self.manifest.hash_of(index)

    def _bytes(self, start: int, length: int) -> Bytes:
        return np.frombuffer(self._memory, np.uint8, length, start)

    def _region(self, start: int, length: int) -> Bytes:
        """Bytes whose pages are freed with their last view, even while other regions live on."""
        region = self._bytes(start, length)
        if length >= mmap.PAGESIZE:
            freeing = weakref.finalize(region, _free, self._memory, start, start + length)
            freeing.atexit = False  # a checkpoint may still be written then
        return region


def _free(memory: mmap.mmap, start: int, stop: int) -> None:
    # Otherwise the kernel would fill the hole again, to make huge pages around what is left.
    advise(memory, "MADV_NOHUGEPAGE", 0, len(memory))
    free_pages(memory, start, stop)

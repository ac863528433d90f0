"""A segment of shared memory that we write payloads into, and the allocation of its slots.

It has two regions. The first is for *transient* payloads, which readers release as soon as they
have handled them. The second is for *retained* ones, which readers may keep until their round ends.
Being apart, those cannot use up the room that keeps a round moving.
"""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from zswarm import system
from zswarm.segments import create_segment
from zswarm.wire import limits
from zswarm.wire.scattered import Scattered

RETAINED_BYTES = 512 * limits.MIB


@dataclass(slots=True, eq=False)
class Slot:
    """The bytes [start, end) of a segment, which hold one payload."""

    segment: Segment
    start: int
    end: int
    readers: int = 0  # our own reservation counts as one


class RetainedBytes(np.ndarray[Any, np.dtype[np.uint8]]):
    """Marks an array as lying in the retained region of a segment, ours or another peer's."""

    slot: Slot | None = None  # if ours


class Segment:
    """The memory of a `SharedSender`. The constructor raises `OSError` if it cannot be had.

    A page costs memory only once it is written, and slots are taken from the start, so most of a
    segment costs nothing.
    """

    def __init__(self) -> None:
        size = limits.MAX_SEGMENT_BYTES + RETAINED_BYTES
        self._fd, self.handle = create_segment(size)
        try:
            system.seal_size(self._fd)
            self._memory = mmap.mmap(self._fd, size)
        except OSError:
            os.close(self._fd)
            raise
        self.users = 0  # reservations, and open links' unanswered offers and unreleased payloads
        self._transient: list[tuple[int, int]] = []
        self._retained: list[tuple[int, int]] = []

    def store(self, data: memoryview | Scattered) -> Slot | None:
        """Copy `data` into the first gap that is large enough, if there is one."""
        slot = self._take(self._transient, 0, limits.MAX_SEGMENT_BYTES, data.nbytes)
        if slot is not None:
            at = slot.start
            for view in data.views if isinstance(data, Scattered) else [data]:
                self._memory[at : at + view.nbytes] = view
                at += view.nbytes
        return slot

    def reserve_retained(self, size: int) -> RetainedBytes | None:
        """A slot in the retained region, if there is room.

        Retained payloads get at most half of the slots that a reader may hold.
        """
        if len(self._retained) >= limits.MAX_SEGMENT_SLOTS // 2:
            return None
        slot = self._take(self._retained, limits.MAX_SEGMENT_BYTES, len(self._memory), size)
        if slot is None:
            return None
        array = np.frombuffer(self._memory, np.uint8, size, slot.start).view(RetainedBytes)
        array.slot = slot
        return array

    def free(self, slot: Slot) -> None:
        taken = self._retained if is_retained(slot.start) else self._transient
        taken.remove((slot.start, slot.end))

    def trim(self) -> None:
        """Give the pages of all free gaps back, whoever still maps them."""
        start = 0
        for begin, end in [*self._transient, *self._retained, (len(self._memory), 0)]:
            if begin > start:
                system.advise(self._memory, "MADV_REMOVE", start, begin - start)
            start = end

    def close(self) -> None:
        """Slots that were never freed keep their bytes for as long as a reader maps them."""
        self.trim()
        with contextlib.suppress(BufferError):  # then the mapping ends with its last view
            self._memory.close()
        del self._memory
        os.close(self._fd)

    def _take(self, taken: list[tuple[int, int]], start: int, stop: int, size: int) -> Slot | None:
        for begin, end in taken:
            if begin - start >= size:
                break
            start = end
        if start + size > stop:
            return None
        slot = Slot(self, start, start + size + -size % mmap.PAGESIZE)
        bisect.insort(taken, (slot.start, slot.end))
        return slot


def is_retained(offset: int) -> bool:
    return offset >= limits.MAX_SEGMENT_BYTES


def map_sealed(fd: int) -> mmap.mmap | None:
    """Map another peer's segment to read it, unless it could shrink: that would be a SIGBUS."""
    try:
        sealed = not system.may_shrink(fd)
        size = os.fstat(fd).st_size
        if sealed and 0 < size <= limits.MAX_SEGMENT_BYTES + RETAINED_BYTES:
            return mmap.mmap(fd, size, access=mmap.ACCESS_READ)
    except OSError:
        pass
    return None

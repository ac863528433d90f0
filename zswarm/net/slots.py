"""A segment that we write payloads into, and which parts of it are in use."""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import sys
from dataclasses import dataclass

from zswarm.segments import create_segment
from zswarm.wire import limits

if sys.platform == "linux":
    import fcntl


@dataclass(slots=True, eq=False)
class Slot:
    segment: Segment
    start: int
    end: int
    readers: int = 0


class Segment:
    """Pages cost memory only once written. Slots are taken from the start, so few pages are."""

    def __init__(self) -> None:
        size = limits.MAX_SEGMENT_BYTES
        self._fd, self.handle = create_segment(size)
        try:
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, seals)
            self._memory = mmap.mmap(self._fd, size)
        except OSError:
            os.close(self._fd)
            raise
        self.users = 0  # unanswered offers and unreleased payloads, on links that are up
        self._taken: list[tuple[int, int]] = []

    def store(self, data: memoryview) -> Slot | None:
        """Copy `data` into the first gap that is large enough, if there is one."""
        size, start = data.nbytes, 0
        for begin, end in self._taken:
            if begin - start >= size:
                break
            start = end
        if start + size > len(self._memory):
            return None
        self._memory[start : start + size] = data
        slot = Slot(self, start, start + size + -size % mmap.PAGESIZE)
        bisect.insort(self._taken, (slot.start, slot.end))
        return slot

    def free(self, slot: Slot) -> None:
        self._taken.remove((slot.start, slot.end))

    def trim(self) -> None:
        """Give the pages of all free gaps back, whoever still maps them."""
        start = 0
        for begin, end in [*self._taken, (len(self._memory), 0)]:
            if begin > start:
                with contextlib.suppress(OSError):
                    self._memory.madvise(mmap.MADV_REMOVE, start, begin - start)
            start = end

    def close(self) -> None:
        """Slots that were never freed keep their bytes for as long as a reader maps them."""
        self.trim()
        self._memory.close()
        os.close(self._fd)


def map_sealed(fd: int) -> mmap.mmap | None:
    """Map another peer's segment to read it, unless it could shrink: that would be a SIGBUS."""
    try:
        sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        size = os.fstat(fd).st_size
        if sealed and 0 < size <= limits.MAX_SEGMENT_BYTES:
            return mmap.mmap(fd, size, access=mmap.ACCESS_READ)
    except OSError:
        pass
    return None

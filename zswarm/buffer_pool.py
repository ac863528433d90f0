"""Reuses large buffers, so that a round does not fault in fresh pages for each chunk."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zswarm.system import fault_in, map_anonymous

SMALL_BYTES = 64 * 1024  # malloc serves smaller buffers without page faults
_SLACK = 4096  # on top of each power of two, so that a chunk with its tag does not take the next

Bytes = NDArray[np.uint8]


def new_buffer(size: int) -> Bytes:
    memory = map_anonymous(size, huge=False)
    fault_in(memory, 0, size)
    return np.frombuffer(memory, np.uint8)


class BufferPool:
    """Lends buffers to any thread. One is lent again only once nothing refers to it.

    So a payload stays intact for as long as anybody holds it. The pool keeps about `spare_bytes`
    while nobody uses it, and gets more from `new`.
    """

    def __init__(self, spare_bytes: int, new: Callable[[int], Bytes] = new_buffer) -> None:
        self._spare_bytes, self._new = spare_bytes, new
        self._spare: defaultdict[int, list[Bytes]] = defaultdict(list)

    def take(self, nbytes: int) -> Bytes:
        """An array with undefined values. It comes back when it is garbage-collected.

        Wrap it in a memoryview or a tensor before slicing it: numpy's own slices would not keep it.
        """
        size = max(SMALL_BYTES, 1 << max(nbytes - _SLACK - 1, 0).bit_length()) + _SLACK
        try:
            slab = self._spare[size].pop()
        except IndexError:
            slab = self._new(size)
        loan = slab[:nbytes]
        weakref.finalize(loan, _give_back, self._spare, self._spare_bytes, slab).atexit = False
        return loan


def _give_back(spare: defaultdict[int, list[Any]], most: int, slab: Bytes) -> None:
    # This may run inside any allocation on any thread, so it must not take a lock.
    by_size = spare.copy()
    held = sum(size * len(slabs) for size, slabs in by_size.items())
    for size, slabs in by_size.items():  # sizes that earlier rounds used must not fill the room
        with contextlib.suppress(IndexError):
            while held >= most and size != len(slab):
                held -= len(slabs.pop())
    if held < most:
        spare[len(slab)].append(slab)

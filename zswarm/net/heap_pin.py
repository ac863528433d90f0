"""Saves page faults on received chunks, by keeping glibc from shrinking its heap between them.

ZeroMQ allocates each large frame afresh. glibc gives the free top of a heap back at once, so every
page of the next frame faults again. It cannot shrink a heap below a block in use, so while bulk
data flows we hold on to the frame with the highest address. No setting of the allocator changes.
"""

from __future__ import annotations

import ctypes
import mmap

import zmq

from zswarm import system
from zswarm.net.context import TransportContext
from zswarm.net.idle_timer import IdleTimer
from zswarm.wire import limits

PIN_FROM = 64 * limits.KIB
IDLE_SECONDS = 1.0
_HEAP_BITS = 26  # a thread's arena is made of aligned heaps of 64 MiB
_HEAPS = 4
_WARM_BYTES = (_HEAPS << _HEAP_BITS) // 2
_TRIM_FROM_BYTES = 16 * limits.MIB
_OWN_MAPPING = 56  # the page offset of a frame that malloc mapped by itself, outside any heap


class HeapPin:
    """Holds one received frame in each of a few heaps. `Transport` shows it every large frame."""

    def __init__(self, context: TransportContext) -> None:
        self._idle = IdleTimer(context, IDLE_SECONDS, self.release)
        self._highest: dict[int, tuple[int, zmq.Frame]] = {}
        self._needs_trim = False

    def may_keep(self, frame: zmq.Frame, behind: int) -> bool:
        """Whether the pinned heaps have room to hold this frame on top of `behind` other bytes."""
        fits = len(frame) >= PIN_FROM and behind < _WARM_BYTES
        self._needs_trim |= fits and behind >= _TRIM_FROM_BYTES
        return fits

    def pin_if_highest(self, frame: zmq.Frame) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(frame))  # type: ignore[arg-type]
        self._idle.touch()
        if address % mmap.PAGESIZE == _OWN_MAPPING:
            return
        heap = address >> _HEAP_BITS
        held = self._highest.get(heap)
        if len(self._highest) < _HEAPS if held is None else address > held[0]:
            self._highest[heap] = address, frame

    def release(self) -> None:
        self._highest.clear()
        if self._needs_trim:  # any small block above the freed frames would keep them resident
            self._needs_trim = False
            system.trim_heap()

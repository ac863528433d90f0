"""Host memory: large buffers, reused scratch, and tensors over other people's bytes."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

GIL_BYTES = 256 * 1024  # below this, a copy under the GIL is cheaper than giving it up
_HUGE_PAGE = 2 * 1024 * 1024
_SMALL = 64 * 1024  # malloc serves these without page faults
_SPARE_BYTES = 16 * 1024 * 1024


def allocate(elements: int, dtype: torch.dtype) -> Tensor:
    """Zeros that go back to the system with their last reference, on huge pages if possible."""
    nbytes = elements * dtype.itemsize
    # A tensor that is born in the caller's inference mode could not be written by our threads.
    with torch.inference_mode(False):
        if nbytes < _SMALL:
            return torch.zeros(elements, dtype=dtype, device="cpu")
        return torch.frombuffer(_map(nbytes), dtype=dtype, count=elements)


class Pages:
    """Like allocate(), but parts can go back to the system by themselves."""

    def __init__(self, elements: int, dtype: torch.dtype) -> None:
        nbytes = elements * dtype.itemsize
        self._memory = _map(nbytes) if nbytes >= _SMALL else None
        if self._memory is None:
            self.tensor = allocate(elements, dtype)
        else:
            with torch.inference_mode(False):
                self.tensor = torch.frombuffer(self._memory, dtype=dtype, count=elements)

    def discard(self, start: int, stop: int) -> None:
        """Free the whole pages within these elements, whose values are undefined from now on."""
        size = self.tensor.dtype.itemsize
        first = start * size + -(start * size) % mmap.PAGESIZE
        length = stop * size - stop * size % mmap.PAGESIZE - first
        if self._memory is not None and length > 0 and hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # locked memory
                self._memory.madvise(mmap.MADV_DONTNEED, first, length)


def _map(nbytes: int) -> mmap.mmap:
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class ScratchPool:
    """Lends chunk-sized tensors. Memory is lent again only once nothing refers to it.

    So a payload stays intact for as long as the network holds it, and yet a round touches a few
    warm buffers instead of faulting in fresh pages for each chunk.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)

    def take(self, elements: int, dtype: torch.dtype) -> Tensor:
        nbytes = elements * dtype.itemsize
        if nbytes < _SMALL and not self._pinned:
            return torch.empty(elements, dtype=dtype, device="cpu")
        size = max(_SMALL, 1 << (nbytes - 1).bit_length())
        try:
            slab = self._spare[size].pop()
        except IndexError:
            slab = self._new(size)
        loan = slab[:nbytes]
        weakref.finalize(loan, _give_back, self._spare, slab).atexit = False
        return torch.from_numpy(loan).view(dtype)

    def _new(self, size: int) -> Any:
        if self._pinned:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return np.frombuffer(_map(size), np.uint8)


def _give_back(spare: defaultdict[int, list[Any]], slab: Any) -> None:
    # This may run inside any allocation on any thread, so it must not take a lock.
    by_size = spare.copy()
    held = sum(size * len(slabs) for size, slabs in by_size.items())
    for size, slabs in by_size.items():  # sizes that earlier rounds used must not fill the room
        with contextlib.suppress(IndexError):
            while held >= _SPARE_BYTES and size != len(slab):
                held -= len(slabs.pop())
    if held < _SPARE_BYTES:
        spare[len(slab)].append(slab)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous one-dimensional CPU tensor, which the view keeps alive."""
    return tensor.view(torch.uint8).numpy().data


def copy_all(pairs: Iterable[tuple[memoryview, memoryview]]) -> None:
    """Copy (target, source) pairs of bytes whose targets are distinct.

    Neighbours on both sides move in one call: libc writes a block that outgrows the cache past
    the cache, at up to twice the speed.
    """
    runs: list[list[int]] = []  # target address, source address, length
    alive = []
    for target, source in pairs:
        size = len(target)
        if size < GIL_BYTES or size != len(source) or target.readonly:
            target[:] = source  # which refuses a pair that does not fit
            continue
        ends = np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8)
        alive.append(ends)
        to, start = (end.ctypes.data for end in ends)
        if runs and to - runs[-1][0] == start - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += size
        else:
            runs.append([to, start, size])
    for run in runs:
        ctypes.memmove(*run)


class _Unlocked:
    """Shows read-only memory as writable, since torch has no read-only tensors and warns."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.owner = array
        self.__array_interface__ = interface = array.__array_interface__
        interface["data"] = (interface["data"][0], False)


def tensor_over(payload: memoryview, dtype: torch.dtype) -> Tensor:
    """A tensor that must only be read. It shares the payload's memory if that is aligned."""
    if len(payload) < _SMALL:
        return torch.frombuffer(bytearray(payload), dtype=dtype)
    shared: Any = payload
    if payload.readonly:
        shared = np.asarray(_Unlocked(np.frombuffer(payload, np.uint8)))
    tensor = torch.frombuffer(shared, dtype=dtype)
    if tensor.data_ptr() % dtype.itemsize == 0:
        return tensor
    return torch.frombuffer(np.array(payload), dtype=dtype)

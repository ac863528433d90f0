"""Allocates, frees and copies host memory, and views it as bytes or as tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zswarm.buffer_pool import SMALL_BYTES
from zswarm.system import fault_in, free_pages, map_anonymous

GIL_BYTES = 256 * 1024  # below this, a copy under the GIL is cheaper than giving it up


def allocate(elements: int, dtype: torch.dtype) -> Tensor:
    """Zeros that go back to the system with their last reference, on huge pages if possible."""
    nbytes = elements * dtype.itemsize
    # A tensor that is born in the caller's inference mode could not be written by our threads.
    with torch.inference_mode(False):
        if nbytes < SMALL_BYTES:
            return torch.zeros(elements, dtype=dtype, device="cpu")
        return torch.frombuffer(map_anonymous(nbytes), dtype=dtype, count=elements)


class Pages:
    """A tensor of zeros, parts of which can be taken from the system and given back."""

    def __init__(self, elements: int, dtype: torch.dtype) -> None:
        nbytes = elements * dtype.itemsize
        self._memory = map_anonymous(nbytes, huge=False) if nbytes >= SMALL_BYTES else None
        if self._memory is None:
            self.tensor = allocate(elements, dtype)
        else:
            with torch.inference_mode(False):
                self.tensor = torch.frombuffer(self._memory, dtype=dtype, count=elements)

    def fetch(self, start: int, stop: int) -> None:
        """Get the pages of these elements, which are about to be written."""
        size = self.tensor.dtype.itemsize
        if self._memory is not None:
            fault_in(self._memory, start * size, stop * size)

    def discard(self, start: int, stop: int) -> None:
        """Free the whole pages within these elements, whose values are undefined from now on."""
        size = self.tensor.dtype.itemsize
        if self._memory is not None:
            free_pages(self._memory, start * size, stop * size)


def is_contiguous_cpu(tensor: Tensor) -> bool:
    """Whether the tensor's memory can be read and written as one run of bytes, without a copy."""
    return tensor.is_cpu and tensor.is_contiguous()


def memory_key(tensor: Tensor) -> tuple[object, ...] | None:
    """Equal for strided tensors that are the very same memory. None for one without any."""
    if not (address := tensor.data_ptr()) or not tensor.numel():
        return None
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, address, *view


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous one-dimensional CPU tensor, which the view keeps alive."""
    return tensor.view(torch.uint8).numpy().data


def copy_all(pairs: Iterable[tuple[memoryview, memoryview]]) -> None:
    """Copy (target, source) pairs of bytes whose targets are distinct.

    Large pairs are copied without the GIL. Those that are adjacent on both sides are merged into
    one call, because libc copies a block larger than the cache up to twice as fast.
    """
    runs: list[list[int]] = []  # target address, source address, length
    alive = []  # the runs hold only addresses, so this keeps their memory from being freed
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


class _WritableView:
    """Shows read-only memory as writable, since torch has no read-only tensors and warns."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.owner = array
        self.__array_interface__ = interface = array.__array_interface__
        interface["data"] = (interface["data"][0], False)


def tensor_over(payload: memoryview, dtype: torch.dtype) -> Tensor:
    """The payload as a tensor that must only be read. A large, aligned one is not copied."""
    if len(payload) < SMALL_BYTES:
        return torch.frombuffer(bytearray(payload), dtype=dtype)
    shared: Any = payload
    if payload.readonly:
        shared = np.asarray(_WritableView(np.frombuffer(payload, np.uint8)))
    tensor = torch.frombuffer(shared, dtype=dtype)
    if tensor.data_ptr() % dtype.itemsize == 0:
        return tensor
    return torch.frombuffer(np.array(payload), dtype=dtype)

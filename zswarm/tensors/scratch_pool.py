"""Reuses the chunk-sized buffers that encoding, reducing and sending need for a moment."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zswarm.system import map_anonymous
from zswarm.tensors.memory import SMALL_BYTES

_SPARE_BYTES = 16 * 1024 * 1024  # about the most that a pool keeps while nobody uses it


class ScratchPool:
    """Lends tensors to any thread. Memory is lent again only once nothing refers to it.

    So a payload stays intact for as long as the network holds it, and yet a round touches a few
    warm buffers instead of faulting in fresh pages for each chunk. `pinned` is for device copies.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)

    def take(self, elements: int, dtype: torch.dtype) -> Tensor:
        """A flat CPU tensor with undefined values. It comes back when it is garbage-collected."""
        nbytes = elements * dtype.itemsize
        if nbytes < SMALL_BYTES and not self._pinned:
            return torch.empty(elements, dtype=dtype, device="cpu")
        size = max(SMALL_BYTES, 1 << (nbytes - 1).bit_length())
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
        return np.frombuffer(map_anonymous(size), np.uint8)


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

"""Lends the chunk-sized tensors that encoding, reducing and sending need for a moment."""

from __future__ import annotations

import torch
from torch import Tensor

from zswarm.buffer_pool import SMALL_BYTES, BufferPool, Bytes, new_buffer

_SPARE_BYTES = 16 * 1024 * 1024


class ScratchPool:
    """A `BufferPool` of tensors, for any thread. `pinned` is for device copies."""

    def __init__(self, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._buffers = BufferPool(_SPARE_BYTES, _new_pinned if pinned else new_buffer)

    def take(self, elements: int, dtype: torch.dtype) -> Tensor:
        """A flat CPU tensor with undefined values. It comes back when it is garbage-collected."""
        nbytes = elements * dtype.itemsize
        if nbytes < SMALL_BYTES and not self._pinned:
            return torch.empty(elements, dtype=dtype, device="cpu")
        return torch.from_numpy(self._buffers.take(nbytes)).view(dtype)


def _new_pinned(size: int) -> Bytes:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

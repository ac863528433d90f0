"""The memory that payloads are received into. It is reused, as fresh pages are slow to fill."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from zswarm.buffer_pool import SMALL_BYTES, BufferPool, Bytes, new_buffer
from zswarm.wire import limits
from zswarm.wire.base import Payload

_KEPT_BYTES = 128 * limits.MIB  # of a round's results; later ones are copied, and their room reused
_SPARE_BYTES = _KEPT_BYTES + 32 * limits.MIB
_KEEP_FROM = 2 * limits.MIB  # smaller buffers get no huge pages, so a copy costs less than another


def bytes_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


class _Pooled(np.ndarray):  # type: ignore[type-arg]
    """Marks the arrays of a `PayloadBuffers`."""


def _new_pooled(size: int) -> Bytes:
    return new_buffer(size).view(_Pooled)


class PayloadBuffers:
    """One transport's buffers, for the I/O thread. `on_use` is called for each large one."""

    def __init__(self) -> None:
        self.on_use: Callable[[], None] = lambda: None
        self.release()

    def take(self, size: int) -> memoryview:
        """Aligned room with undefined contents, which is reused once its last view is dead."""
        if size < SMALL_BYTES:
            return bytes_buffer(size)
        self.on_use()
        return self._pool.take(size).data

    def release(self) -> None:
        """Give the spare memory back to the system."""
        self._pool = BufferPool(_SPARE_BYTES, _new_pooled)

    @staticmethod
    def may_keep(payload: Payload, behind: int) -> bool:
        """Whether a payload is ours, and is better held than copied on top of `behind` bytes."""
        pooled = isinstance(payload.obj, _Pooled)
        return pooled and len(payload) >= _KEEP_FROM and behind < _KEPT_BYTES

"""The memory that payloads are received into. It is reused, as fresh pages are slow to fill."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from zswarm.buffer_pool import SMALL_BYTES, BufferPool
from zswarm.wire import greeting, limits
from zswarm.wire.base import Malformed, Message
from zswarm.wire.codec import decode

_SPARE_BYTES = 96 * limits.MIB


def bytes_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


class PayloadBuffers:
    """One transport's buffers, for the I/O thread.

    Attributes:
        on_use: Called whenever a large buffer is taken.
        destination: See `Transport.receive_into`.
    """

    def __init__(self) -> None:
        self.on_use: Callable[[], None] = lambda: None
        self.destination: Callable[[Message, int], memoryview | None] = lambda message, size: None
        self.release()

    def take(self, size: int) -> memoryview:
        """Aligned room with undefined contents, which is reused once its last view is dead."""
        if size < SMALL_BYTES:
            return bytes_buffer(size)
        self.on_use()
        return self._pool.take(size).data

    def for_payload(self, size: int, header: bytes | None) -> memoryview:
        """The place where this message's payload is wanted in the end, or else a buffer."""
        if size >= SMALL_BYTES and header is not None and not header.startswith(greeting.MAGIC):
            with contextlib.suppress(Malformed):  # it is counted when the message is delivered
                if (room := self.destination(decode(header), size)) is not None:
                    return room
        return self.take(size)

    def release(self) -> None:
        """Give the spare memory back to the system."""
        self._pool = BufferPool(_SPARE_BYTES)

"""Turns a stream's messages into frames, for whichever connection has room. It does no I/O."""

from __future__ import annotations

from collections import deque

from zswarm.net.payload_buffers import bytes_buffer
from zswarm.net.session import TAG_BYTES, Cipher
from zswarm.wire.frames import HEAD_BYTES, NO_PAYLOAD, Shape
from zswarm.wire.scattered import Scattered

_MOST_FRAMES = 64  # in one batch

Frame = tuple[bytes, list[memoryview], int]  # its head, the parts of its body, and their size


class Outbox:
    """The messages of one stream that no connection has taken whole yet.

    Attributes:
        piece: The size of the frames into which the next message's payload is cut.
    """

    def __init__(self, piece: int) -> None:
        self.piece = piece
        self._queue: deque[tuple[bytes, memoryview | Scattered | None]] = deque()
        self._number = 0
        self._shape: Shape | None = None  # of the first in the queue, once it has been begun
        self._index = 0

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, header: bytes, payload: memoryview | Scattered | None) -> None:
        self._queue.append((header, payload))

    def take(self, nbytes: int) -> list[Frame]:
        """The next frames, until their bodies have `nbytes` together or none is left."""
        frames: list[Frame] = []
        while self._queue and nbytes > 0 and len(frames) < _MOST_FRAMES:
            header, payload = self._queue[0]
            if (shape := self._shape) is None:
                size = NO_PAYLOAD if payload is None else len(payload)
                shape = self._shape = Shape(self._number, len(header), size, self.piece)
            if self._index == 0 or payload is None:
                body, size = [memoryview(header)], len(header)
            else:
                start, stop = shape.bounds(self._index)
                if isinstance(payload, Scattered):
                    body = payload.between(start, stop)
                else:
                    body = [payload[start:stop]]
                size = stop - start
            frames.append((shape.head(self._index), body, size))
            nbytes -= size
            self._index += 1
            if self._index == shape.frames:
                self._queue.popleft()
                self._number, self._shape, self._index = self._number + 1, None, 0
        return frames


class FrameWriter:
    """Lays out frames for one connection. Send `pieces`, then tell `sent` how much went.

    Plain bodies are sent from where they lie. Sealed ones pass through a buffer that stays in the
    cache, so a payload is encrypted only as fast as the connection takes it.
    """

    def __init__(self, cipher: Cipher | None) -> None:
        self._cipher = cipher
        self._buffer = bytes_buffer(0)
        self.pieces: list[memoryview] = []

    def load(self, frames: list[Frame]) -> None:
        """Call it only while there are no `pieces`."""
        if self._cipher is None:
            for head, body, _ in frames:
                self.pieces += memoryview(head), *body
            return
        total = sum(HEAD_BYTES + size + TAG_BYTES for _, _, size in frames)
        if total > len(self._buffer):
            self._buffer = bytes_buffer(total + total // 8)
        at = 0
        for head, body, size in frames:
            start = at + HEAD_BYTES
            self._buffer[at:start] = head
            at = start + size + TAG_BYTES
            plain = body[0] if len(body) == 1 else b"".join(body)
            self._cipher.seal_into(plain, head, self._buffer[start:at])
        self.pieces = [self._buffer[:total]] if total else []

    def sent(self, count: int) -> None:
        whole = 0
        for piece in self.pieces:
            if count < len(piece):
                self.pieces[whole] = piece[count:]
                break
            count, whole = count - len(piece), whole + 1
        del self.pieces[:whole]

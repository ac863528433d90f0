"""Turns the bytes of a stream's connections back into whole messages, in order. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from zswarm.net.payload_buffers import bytes_buffer
from zswarm.net.session import TAG_BYTES, Cipher
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.frames import HEAD_BYTES, Shape, decode_head

_OVERHEAD = 1024  # charged for each waiting message, so that small ones are bounded too
_READ_AHEAD = 1024  # past a frame's end: the next head, and most often a header and another head


# The room for a payload of so many bytes. It is told the message's header, if that has arrived.
Allocator = Callable[[int, bytes | None], memoryview]


@dataclass(slots=True)
class _Incoming:
    shape: Shape
    header: memoryview
    missing: int  # frames
    payload: memoryview | None = None  # from the first frame that carries some of it
    has_header: bool = False
    begun: set[int] = field(default_factory=set)


def _cost(shape: Shape) -> int:
    return _OVERHEAD + shape.header_bytes + shape.payload_bytes


def _fresh(size: int, header: bytes | None) -> memoryview:
    return bytes_buffer(size)


class Reassembler:
    """The messages of one stream that are not yet whole, or that wait for an earlier one.

    A connection carries its frames in order. So the earliest message is never stuck behind a later
    one, and refusing room to later ones only makes the faster connections wait.
    """

    def __init__(self, allocate: Allocator = _fresh) -> None:
        self._allocate = allocate
        self._incoming: dict[int, _Incoming] = {}
        self._next = 0
        self.held = 0  # bytes

    def begin_frame(self, shape: Shape, index: int) -> memoryview | None:
        """Where the frame's body goes, or None if there is no room yet. Raises `Malformed`."""
        message = self._incoming.get(shape.number)
        if message is None:
            if shape.number < self._next:
                raise Malformed("a frame of a message that is over")
            if shape.number > self._next and self.held + _cost(shape) > limits.MAX_REASSEMBLY_BYTES:
                return None
            message = _Incoming(shape, bytes_buffer(shape.header_bytes), shape.frames)
            message.payload = None if shape.payload_bytes else bytes_buffer(0)
            self._incoming[shape.number] = message
            self.held += _cost(shape)
        # Buffers are reused. A message is delivered only if each of its bytes was written.
        if shape != message.shape or index in message.begun:
            raise Malformed("a frame that does not fit its message")
        message.begun.add(index)
        if index == 0:
            return message.header
        if message.payload is None:
            header = bytes(message.header) if message.has_header else None
            message.payload = self._allocate(shape.payload_bytes, header)
        start, stop = shape.bounds(index)
        return message.payload[start:stop]

    def end_frame(self, number: int, index: int) -> None:
        message = self._incoming[number]
        message.missing -= 1
        message.has_header |= index == 0

    def pop(self) -> tuple[bytes, memoryview | None] | None:
        """The next message's header and payload, if it is whole."""
        message = self._incoming.get(self._next)
        if message is None or message.missing:
            return None
        del self._incoming[self._next]
        self._next += 1
        self.held -= _cost(message.shape)
        return bytes(message.header), message.payload


class FrameReader:
    """Parses one connection. Receive into `room()`, then tell `received` how much came.

    A plain body is received straight into its message. A sealed one passes through a buffer that
    stays in the cache, and is decrypted into its message.

    Attributes:
        paused: The `Reassembler` has no room. Call `received(0)` once it has given up a message.
        needed: The bytes that will complete the present head or body.
    """

    def __init__(self, messages: Reassembler, cipher: Cipher | None) -> None:
        self._messages, self._cipher = messages, cipher
        self._tag_bytes = 0 if cipher is None else TAG_BYTES
        self._buffer = bytes_buffer(HEAD_BYTES + _READ_AHEAD)
        self._filled = 0
        self._head, self._frame = b"", (0, 0)  # its message and index
        self._body: memoryview | None = None  # where the present frame's body goes, or its rest
        self.paused = False
        self.needed = HEAD_BYTES

    def room(self) -> memoryview:
        if self._body is not None and self._cipher is None:
            return self._body
        return self._buffer[self._filled : self._filled + self.needed + _READ_AHEAD]

    def received(self, count: int) -> None:
        """Raises `Malformed`, after which nothing more may be read."""
        if self._body is not None and self._cipher is None:
            self._body = self._body[count:]
        else:
            self._filled += count
        at = self._parse()
        rest = self._buffer[at : self._filled]
        self._filled = len(rest)
        wanted = HEAD_BYTES if self._body is None else len(self._body) + self._tag_bytes
        self.needed = max(wanted - self._filled, 0)
        if self._cipher is not None and wanted + _READ_AHEAD > len(self._buffer):
            self._buffer = bytes_buffer(wanted + _READ_AHEAD)
        elif not at:
            return
        self._buffer[: len(rest)] = rest

    def _parse(self) -> int:
        """Take all whole heads and bodies from the buffer, and return the bytes that they held."""
        buffer, filled, at = self._buffer, self._filled, 0
        while True:
            if self._body is None:
                if filled - at < HEAD_BYTES:
                    return at
                self._head = bytes(buffer[at : at + HEAD_BYTES])
                shape, index = decode_head(self._head, sealed=self._cipher is not None)
                self._frame = shape.number, index
                self._body = self._messages.begin_frame(shape, index)
                self.paused = self._body is None
                if self._body is None:
                    return at
                at += HEAD_BYTES
            body = self._body
            end = at + len(body) + self._tag_bytes
            if self._cipher is not None:
                if end > filled:
                    return at
                self._cipher.open_into(buffer[at:end], self._head, body)
            elif end > filled:
                body[: filled - at] = buffer[at:filled]
                self._body = body[filled - at :]
                return filled
            else:
                body[:] = buffer[at:end]
            at, self._body = end, None
            self._messages.end_frame(*self._frame)

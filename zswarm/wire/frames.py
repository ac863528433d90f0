"""The frames of a bulk stream: how a message is cut into them, and what makes one valid.

A frame is a *head* of 24 bytes and a *body*. Frame 0 of a message holds its header. The payload
follows in frames of `piece` bytes, the last of which may be shorter. With a secret each body is
encrypted and followed by a tag, which also covers the head.

All of a head's fields but `index` are the same in every frame of a message. So the frames may
travel over several connections, and whichever comes first says how much room the message needs.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from zswarm.wire import limits
from zswarm.wire.base import Malformed

NO_PAYLOAD = -1  # the payload size of a message that has none
SMALLEST_PIECE = 4 * limits.KIB  # which bounds the number of a message's frames
_HEAD = struct.Struct("<QIiII")
HEAD_BYTES = _HEAD.size


class Shape(NamedTuple):
    """A message, as its frames describe it. `number` counts a stream's messages from 0."""

    number: int
    header_bytes: int
    payload_bytes: int
    piece: int

    @property
    def frames(self) -> int:
        return 1 + -(-max(self.payload_bytes, 0) // self.piece)

    def head(self, index: int) -> bytes:
        return _HEAD.pack(*self, index)

    def bounds(self, index: int) -> tuple[int, int]:
        """Where in the payload the body of a frame after the first lies."""
        return (index - 1) * self.piece, min(index * self.piece, self.payload_bytes)


def decode_head(head: bytes, sealed: bool) -> tuple[Shape, int]:
    """The message's shape and the frame's index. Raises `Malformed` if a bound is broken."""
    number, header_bytes, payload_bytes, piece, index = _HEAD.unpack(head)
    largest_piece = limits.MAX_SEALED_FRAME_BYTES if sealed else limits.MAX_WIRE_PAYLOAD_BYTES
    shape = Shape(number, header_bytes, payload_bytes, piece)
    if not (
        header_bytes <= limits.MAX_STREAM_HEADER_BYTES
        and NO_PAYLOAD <= payload_bytes <= limits.MAX_WIRE_PAYLOAD_BYTES
        and SMALLEST_PIECE <= piece <= largest_piece
        and index < shape.frames
    ):
        raise Malformed("a frame whose sizes are out of bounds")
    return shape, index

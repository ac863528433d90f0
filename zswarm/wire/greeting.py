"""Notes: what the two ends of a connection say to each other, below the protocols.

A note is `MAGIC`, the protocol version as two big-endian bytes, and a msgpack body. Those first
eight bytes stay the same in every version, so that any two peers can name each other's. No
encoded message starts like a note.
"""

from __future__ import annotations

import functools
import operator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from zswarm.wire import limits
from zswarm.wire.base import DECODE_ERRORS, Count, Endpoint, Malformed, PeerId, Text
from zswarm.wire.link import Lane
from zswarm.wire.member import Member

MAGIC = b"zswarm"
PREAMBLE = MAGIC + limits.PROTOCOL_VERSION.to_bytes(2, "big")

Digest = Annotated[bytes, Meta(min_length=16, max_length=32)]
Endpoints = Annotated[tuple[Endpoint, ...], Meta(max_length=limits.MAX_DIAL_ADDRESSES)]


class OtherVersion(Malformed):
    def __init__(self, version: int) -> None:
        super().__init__(
            f"it speaks zswarm protocol version {version}, and this peer version "
            f"{limits.PROTOCOL_VERSION}; install the same zswarm release on both"
        )


class LinkMessage(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """Fields go by position, and trailing ones that we do not know are ignored."""


class Hello(LinkMessage, frozen=True):
    """The dialler's first words."""

    lane: Lane
    card: Member
    expected: PeerId | None  # None: whoever listens there
    dialled: Endpoint
    nonce: Digest


class Welcome(LinkMessage, frozen=True):
    card: Member
    nonce: Digest
    proof: Digest


class Proof(LinkMessage, frozen=True):
    """Ends the greeting. Messages may follow at once."""

    proof: Digest


class Reject(LinkMessage, frozen=True):
    reason: Text
    other_peer: bool = False


class Idle(LinkMessage, frozen=True):
    """The dialler would close. It sends nothing until it has the answer."""

    received: Count  # if the other end has sent more, something is still on its way


class IdleAnswer(LinkMessage, frozen=True):
    agreed: bool


class DialRequest(LinkMessage, frozen=True):
    """I cannot dial you: please dial me on this lane."""

    lane: Lane


class DialBack(LinkMessage, frozen=True):
    """Please try these addresses of mine, and this port on the host that you see me come from."""

    addresses: Endpoints
    port: Annotated[int, Meta(ge=1, le=65535)] | None


class DialledBack(LinkMessage, frozen=True):
    reachable: Endpoints | None  # None: too busy to try
    problem: Text = ""


class Forward(LinkMessage, frozen=True):
    """To a relay: please pass this on, with the payload."""

    target: PeerId
    number: Count
    sealed: bytes


class Forwarded(LinkMessage, frozen=True):
    """From a relay."""

    key: Annotated[bytes, Meta(min_length=64, max_length=64)]  # the sender's, and so its id
    number: Count
    sealed: bytes


class Taken(LinkMessage, frozen=True):
    """To a relay: this many more of the bytes that it forwarded have arrived."""

    size: Count


class Unrelayed(LinkMessage, frozen=True):
    """From a relay: messages to or from this peer may have been lost."""

    peer: PeerId
    reason: Text


class CatchUp(LinkMessage, frozen=True):
    """Tell me once my relayed messages up to this number are in: I would not overtake them."""

    number: Count


class CaughtUp(LinkMessage, frozen=True):
    pass


class SegmentOffer(LinkMessage, frozen=True):
    """If you can open this segment, payloads may travel through it. It replaces any earlier one."""

    handle: Annotated[str, Meta(max_length=64)]
    network: Annotated[str, Meta(max_length=64)]  # the sender's network namespace


class SegmentAnswer(LinkMessage, frozen=True):
    opened: bool


class SegmentGone(LinkMessage, frozen=True):
    """No more payloads will come through the segment offered last."""


class Stored(LinkMessage, frozen=True):
    """A message whose payload lies in the sender's segment."""

    ticket: Count
    offset: Count
    size: Count
    message: bytes


class Released(LinkMessage, frozen=True):
    """These payloads will not be read again."""

    tickets: Annotated[tuple[Count, ...], Meta(max_length=limits.MAX_SEGMENT_SLOTS)]


LINK_MESSAGES = (
    *(Hello, Welcome, Proof, Reject, Idle, IdleAnswer, DialRequest, DialBack, DialledBack),
    *(Forward, Forwarded, Taken, Unrelayed, CatchUp, CaughtUp),
    *(SegmentOffer, SegmentAnswer, SegmentGone, Stored, Released),
)

_ANY_LINK_MESSAGE: Any = functools.reduce(operator.or_, LINK_MESSAGES)
_decoder: msgspec.msgpack.Decoder[LinkMessage] = msgspec.msgpack.Decoder(_ANY_LINK_MESSAGE)


def encode_link_message(message: LinkMessage) -> bytes:
    return PREAMBLE + msgspec.msgpack.encode(message)


def decode_link_message(data: bytes, limit: int = limits.MAX_LINK_MESSAGE_BYTES) -> LinkMessage:
    if not data.startswith(PREAMBLE):
        if data.startswith(MAGIC) and len(data) >= len(PREAMBLE):
            raise OtherVersion(int.from_bytes(data[len(MAGIC) : len(PREAMBLE)], "big"))
        raise Malformed("not a zswarm note")
    if len(data) > limit:
        raise Malformed(f"a note of {len(data)} bytes, over {limit}")
    try:
        return _decoder.decode(data[len(PREAMBLE) :])
    except DECODE_ERRORS as error:
        raise Malformed(str(error)) from None

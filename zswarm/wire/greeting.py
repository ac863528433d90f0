"""Link messages: what the two ends of a connection tell each other, below the state machines.

They cover the greeting, idle connections, dial-backs, relaying, streams and shared memory. The
*dialler* opened the connection, and the *listener* accepted it.

A link message is `MAGIC`, the protocol version as two big-endian bytes, and a msgpack body. Those
first eight bytes stay the same in every version, so that any two peers can name each other's. No
encoded `Message` starts like that.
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
from zswarm.wire.member import Certificate, Member, Revocation

MAGIC = b"zswarm"
PREAMBLE = MAGIC + limits.PROTOCOL_VERSION.to_bytes(2, "big")

Digest = Annotated[bytes, Meta(min_length=16, max_length=32)]
Endpoints = Annotated[tuple[Endpoint, ...], Meta(max_length=limits.MAX_DIAL_ADDRESSES)]


class OtherVersion(Malformed):
    """The other end speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"it speaks zswarm protocol version {version}, and this peer version "
            f"{limits.PROTOCOL_VERSION}; install the same zswarm release on both"
        )


class LinkMessage(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """Handled inside `zswarm.net`. Its fields follow the same rules as those of a `Message`."""


class Hello(LinkMessage, frozen=True):
    """From the dialler, as the first message on a connection."""

    lane: Lane
    card: Member
    expected: PeerId | None  # None: whoever listens there
    dialled: Endpoint  # the address that the dialler used
    nonce: Digest
    joins: Digest | None = None  # the name of a stream, to which this adds a connection


class Welcome(LinkMessage, frozen=True):
    """From the listener, in answer to `Hello`. It proves that the listener owns its card."""

    card: Member
    nonce: Digest
    proof: Digest
    seen: Endpoint | None = None  # where the connection comes from, as the listener sees it


class Proof(LinkMessage, frozen=True):
    """From the dialler, in answer to `Welcome`. It ends the greeting, and messages may follow.

    A bulk connection has none. It leaves ZeroMQ instead, as `net/stream/handover.py` describes.
    """

    proof: Digest


class Reject(LinkMessage, frozen=True):
    """From the listener, in place of `Welcome`."""

    reason: Text
    other_peer: bool = False  # the listener is not the peer that was expected


class Revoked(LinkMessage, frozen=True):
    """To a revoked member's peer, in place of `Welcome` or as the last message on a link."""

    revocation: Revocation


class Idle(LinkMessage, frozen=True):
    """From the dialler, to close an unused connection. It sends no more until it has the answer."""

    received: Count  # if the other end has sent more, something is still on its way


class IdleAnswer(LinkMessage, frozen=True):
    """From the listener. It agrees to close unless something that it sent is still on its way."""

    agreed: bool


class KeepAlive(LinkMessage, frozen=True):
    """On a direct link between clients, every few seconds. It also keeps their NATs' mappings."""

    wants_answer: bool


class DialRequest(LinkMessage, frozen=True):
    """From a peer that cannot dial the receiver, on the other lane: asks to be dialled on this."""

    lane: Lane


class AddConnections(LinkMessage, frozen=True):
    """On a stream, from the end that accepted it: asks the dialler to bring it up to `total`."""

    total: Annotated[int, Meta(ge=1, le=limits.MAX_STREAM_CONNECTIONS)]


class DialBack(LinkMessage, frozen=True):
    """From a peer that joins or has changed its address: asks which of its addresses work.

    The receiver also tries `port` on the IP address that the connection comes from.
    """

    addresses: Endpoints
    port: Annotated[int, Meta(ge=1, le=65535)] | None


class DialledBack(LinkMessage, frozen=True):
    """The answer to `DialBack`: the addresses that worked, best first, or why none did."""

    reachable: Endpoints | None  # None: too busy to try
    problem: Text = ""


class Forward(LinkMessage, frozen=True):
    """From a sender to a relay: a sealed message for `target`, to pass on with the payload."""

    target: PeerId
    number: Count
    sealed: bytes


class Forwarded(LinkMessage, frozen=True):
    """From a relay to the target of a `Forward`."""

    key: Annotated[bytes, Meta(min_length=64, max_length=64)]  # the sender's, and so its id
    number: Count
    sealed: bytes
    certificate: Certificate | None = None  # the sender's, as its card may not have arrived


class Taken(LinkMessage, frozen=True):
    """From the target to its relay, every 64 KiB or more: so many forwarded bytes have arrived."""

    size: Count


class Unrelayed(LinkMessage, frozen=True):
    """From a relay whose path to `peer` broke or is full: messages may have been lost."""

    peer: PeerId
    reason: Text


class CatchUp(LinkMessage, frozen=True):
    """On a new direct link, from a peer that has been sending through a relay.

    It holds back its direct messages, which would overtake those, until it gets `CaughtUp`.
    """

    number: Count


class CaughtUp(LinkMessage, frozen=True):
    """The answer to `CatchUp`, once the relayed message with that number has arrived."""


class SegmentOffer(LinkMessage, frozen=True):
    """On a bulk link: offers the sender's segment of shared memory, in place of any earlier one."""

    handle: Annotated[str, Meta(max_length=64)]
    network: Annotated[str, Meta(max_length=64)]  # the sender's network namespace


class SegmentAnswer(LinkMessage, frozen=True):
    """The answer to `SegmentOffer`. Only a peer on the same machine can open the segment."""

    opened: bool


class SegmentGone(LinkMessage, frozen=True):
    """From a segment's owner, when it retires it: no more payloads will come through it."""


class Stored(LinkMessage, frozen=True):
    """From a segment's owner, in place of a message with a large payload: where that lies."""

    ticket: Count
    offset: Count
    size: Count
    message: bytes


class Released(LinkMessage, frozen=True):
    """From a reader to the segment's owner, once it will not read these payloads again."""

    tickets: Annotated[tuple[Count, ...], Meta(max_length=limits.MAX_SEGMENT_SLOTS)]


LINK_MESSAGES = (
    *(Hello, Welcome, Proof, Reject, Revoked, Idle, IdleAnswer, DialRequest),
    *(DialBack, DialledBack, KeepAlive),
    *(Forward, Forwarded, Taken, Unrelayed, CatchUp, CaughtUp, AddConnections),
    *(SegmentOffer, SegmentAnswer, SegmentGone, Stored, Released),
)

_ANY_LINK_MESSAGE: Any = functools.reduce(operator.or_, LINK_MESSAGES)
_decoder: msgspec.msgpack.Decoder[LinkMessage] = msgspec.msgpack.Decoder(_ANY_LINK_MESSAGE)


def encode_link_message(message: LinkMessage) -> bytes:
    return PREAMBLE + msgspec.msgpack.encode(message)


def decode_link_message(data: bytes, limit: int = limits.MAX_LINK_MESSAGE_BYTES) -> LinkMessage:
    """Raises `OtherVersion` if the version differs, and `Malformed` for any other fault."""
    if not data.startswith(PREAMBLE):
        if data.startswith(MAGIC) and len(data) >= len(PREAMBLE):
            raise OtherVersion(int.from_bytes(data[len(MAGIC) : len(PREAMBLE)], "big"))
        raise Malformed("not a zswarm link message")
    if len(data) > limit:
        raise Malformed(f"a link message of {len(data)} bytes, over {limit}")
    try:
        return _decoder.decode(data[len(PREAMBLE) :])
    except DECODE_ERRORS as error:
        raise Malformed(str(error)) from None

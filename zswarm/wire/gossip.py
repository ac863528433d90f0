"""Messages of membership, failure detection and shared records."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from zswarm.wire import limits
from zswarm.wire.base import Count, Message, Name, Part, PeerId, Seconds, Text
from zswarm.wire.member import Member, Revocation

_Batch = Meta(max_length=limits.MAX_GOSSIP_ITEMS)


class Death(Part, frozen=True):
    """A report that a peer is gone. A card with a higher incarnation refutes it."""

    peer: PeerId
    incarnation: Count
    reason: Text
    left: bool = False  # it said goodbye, and so is never pinged again


class Record(Part, frozen=True):
    """One entry of `Swarm.store()`. The highest (version, writer) wins."""

    key: Name
    subkey: Name | None
    value: Annotated[bytes, Meta(max_length=limits.MAX_RECORD_BYTES)]
    version: Count
    writer: PeerId
    ttl: Annotated[float, Meta(ge=0, le=limits.MAX_RECORD_TTL)]  # seconds left


class Ping(Message, frozen=True):
    """To a peer that is new, quiet or believed dead. It answers with `Pong`."""

    stamp: Seconds | None  # on the sender's clock, and only ever echoed


class Pong(Message, frozen=True):
    """The answer to `Ping`. If its digests differ from the receiver's, that sends a `Sync`."""

    stamp: Seconds | None
    members: Count  # digests of what the sender knows
    records: Count


class IndirectPing(Message, frozen=True):
    """To two other listeners, when `target` leaves our pings unanswered. They ping it for us."""

    target: PeerId


class IndirectPong(Message, frozen=True):
    """To the sender of an `IndirectPing`, once `target` has answered."""

    target: PeerId


class Gossip(Message, frozen=True):
    """Cards, deaths, records and revocations: to neighbours as they occur, or to answer `Sync`."""

    members: Annotated[tuple[Member, ...], _Batch] = ()
    deaths: Annotated[tuple[Death, ...], _Batch] = ()
    records: Annotated[tuple[Record, ...], _Batch] = ()
    repair: bool = False  # an answer to `Sync`: its deaths may be old news
    last: bool = False  # the end of that answer
    revocations: Annotated[tuple[Revocation, ...], _Batch] = ()


class Sync(Message, frozen=True):
    """Asks for all that the receiver knows in the buckets whose digests differ from these.

    Sent on joining, and when a `Pong` shows a difference. The answer is `Gossip`.
    """

    card: Member
    members: Annotated[tuple[Count, ...], Meta(max_length=64)]
    records: Annotated[tuple[Count, ...], Meta(max_length=64)]
    mutual: bool = False  # the receiver should send a `Sync` of its own


class RollCall(Message, frozen=True):
    """Gives our card and asks for the receiver's, before a decision that cannot wait for gossip."""

    call: Count
    card: Member


class RollCallReply(Message, frozen=True):
    """The answer to the `RollCall` with this number."""

    call: Count
    card: Member


MESSAGES = (Ping, Pong, IndirectPing, IndirectPong, Gossip, Sync, RollCall, RollCallReply)

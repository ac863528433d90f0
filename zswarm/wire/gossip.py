"""Messages of membership and records."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from zswarm.wire import limits
from zswarm.wire.base import Count, Message, Name, Part, PeerId, Seconds, Text
from zswarm.wire.member import Member

_Batch = Meta(max_length=limits.MAX_GOSSIP_ITEMS)


class Death(Part, frozen=True):
    peer: PeerId
    incarnation: Count
    reason: Text
    left: bool = False


class Record(Part, frozen=True):
    key: Name
    subkey: Name | None
    value: Annotated[bytes, Meta(max_length=limits.MAX_RECORD_BYTES)]
    version: Count
    writer: PeerId
    ttl: Annotated[float, Meta(ge=0, le=limits.MAX_RECORD_TTL)]  # what is left of it


class Ping(Message, frozen=True):
    stamp: Seconds | None  # on the sender's clock, and only ever echoed


class Pong(Message, frozen=True):
    stamp: Seconds | None
    members: Count  # digests of what the sender knows
    records: Count


class IndirectPing(Message, frozen=True):
    """Please ping `target` for me."""

    target: PeerId


class IndirectPong(Message, frozen=True):
    """`target` answered me."""

    target: PeerId


class Gossip(Message, frozen=True):
    members: Annotated[tuple[Member, ...], _Batch] = ()
    deaths: Annotated[tuple[Death, ...], _Batch] = ()
    records: Annotated[tuple[Record, ...], _Batch] = ()
    repair: bool = False  # an answer to `Sync`: its deaths may be old news
    last: bool = False  # the end of that answer


class Sync(Message, frozen=True):
    """Please send all that you know in the buckets whose digests differ from these."""

    card: Member
    members: Annotated[tuple[Count, ...], Meta(max_length=64)]
    records: Annotated[tuple[Count, ...], Meta(max_length=64)]
    mutual: bool = False  # and ask me the same


class RollCall(Message, frozen=True):
    """Here is my card. Please answer with yours."""

    call: Count
    card: Member


class RollCallReply(Message, frozen=True):
    call: Count
    card: Member


MESSAGES = (Ping, Pong, IndirectPing, IndirectPong, Gossip, Sync, RollCall, RollCallReply)

"""Messages of matchmaking, scatter-reduce, all-gather and commit.

    seeker        Join, Leave     ->  host
                  Waiting, Begin  <-
    contributor   Chunk           ->  reducer
                  Result          <-
    member        Broadcast       <-> member      in place of those two, in an all-gather
                  BroadcastCredit
    member        Status, Ready   <-> leader      or all members, after a failure
                  Abort           ->  all members

A member's *rank* is its index in `Begin.members`.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from zswarm.wire import limits
from zswarm.wire.base import (
    MAX_AMOUNT,
    Amount,
    Count,
    Malformed,
    Message,
    Name,
    Part,
    Payload,
    PeerId,
    Seconds,
    Text,
    Token,
)
from zswarm.wire.member import Mode

_Group = Meta(max_length=limits.MAX_GROUP)
Peers = Annotated[tuple[PeerId, ...], _Group]
Size = Annotated[int, Meta(ge=0, le=limits.MAX_GROUP)]
Rank = Annotated[int, Meta(ge=0, lt=limits.MAX_GROUP)]
Gather = Annotated[bytes, Meta(max_length=limits.MAX_GATHER_BYTES)]
Outliers = Annotated[tuple[tuple[Rank, Amount], ...], _Group]
Table = Annotated[tuple[tuple[Rank, Annotated[tuple[Rank, ...], _Group]], ...], _Group]

# Why a round ended without a result, and what the member that it names did.
Cause = Literal[
    "died",
    "link",  # a connection broke; nobody is to blame yet
    "stalled",  # it is alive, but fell silent or moved no data
    "garbled",  # it sent bytes that cannot be decoded
    "nonfinite",
    "left",  # it cancelled, ran out of time or failed
    "unknown",  # it does not know this round
]


class ClientPaths(Part, frozen=True):
    """How a client that opens direct links reaches the other clients. The rest are relayed."""

    direct: Peers = ()
    punching: Peers = ()  # a direct link is likely in a moment
    unreachable: Peers = ()  # not even a relay gets through


class DeclaredNorm(Part, frozen=True):
    """A member's word on how large its values are. See protocol/round/norm_limit.py."""

    max_ratio: Annotated[float, Meta(gt=1, le=MAX_AMOUNT)]
    value: Amount
    usual: Amount = 0.0  # of one contribution to an earlier round; 0 if unknown
    usual_weight: Amount = 0.0  # of that contribution


class GroupRequest(Part, frozen=True):
    """What one call of step() asks of a group."""

    schema: Token = ""
    key: Name = ""  # only seekers with the same key are grouped
    auxiliary: bool = False
    helper: bool = False
    weight: Amount = 1.0
    gather: Gather = b""
    target: Size = 0  # 0 for no target
    minimum: Size = 2
    min_contributors: Size = 0
    patience: Seconds = 5.0  # what is left of matchmaking_time
    expect: Peers | None = None  # wait for these, and not for every averager
    exact: bool = False  # group with nobody outside `expect`
    elements: Count = 0
    wire_bytes: Count = 0
    in_place: bool = False  # most chunks leave straight from the tensors, without a copy
    bandwidth: Amount = 0.0  # bytes a second; 0 if unknown
    narrowest: Amount = 0.0  # the same, if all its paths were like the slowest
    declared: bool = False  # the user gave `bandwidth`; it was not measured
    round_trip: Seconds = 0.0
    avoid: Peers = ()  # they stalled a round of ours
    excuse: Peers = ()  # they left this step, so need not be waited for
    rounds: Count = 0  # committed so far
    last_round: Token = ""
    cell: Annotated[int, Meta(ge=-1, le=64)] = -1  # the grid's dimension, in a large swarm
    digest: Count = 0  # of the seeker's member list
    dense_bytes: Count = 0  # above 0 if its chunks are sparse: the size of a reduced result
    paths: ClientPaths | None = None  # from a client that is willing to reduce
    norm: DeclaredNorm | None = None
    link_patience: Seconds = 0.0  # how long a group may wait for direct links that are under way


class Join(Message, frozen=True):
    """From a seeker to the host, in `step()`: asks for a group.

    It is repeated until a round begins. `ticket` numbers the seeker's searches, and a higher one
    replaces a lower.
    """

    prefix: Name
    ticket: Count
    request: GroupRequest


class Leave(Message, frozen=True):
    """From a seeker to the host, when it stops waiting or turns to another host."""

    prefix: Name
    ticket: Count


class Waiting(Message, frozen=True):
    """From the host to a seeker, while there is no group: the reason."""

    prefix: Name
    ticket: Count
    reason: Text
    notes: Annotated[tuple[tuple[PeerId, Name], ...], _Group]  # what each peer is doing


class GroupMember(Part, frozen=True):
    """One member of a round. `share` is the fraction of the chunks that it reduces."""

    peer: PeerId
    ticket: Count
    mode: Mode
    weight: Amount
    share: Annotated[float, Meta(ge=0, le=1)]
    norm_ratio: Amount = (
        0.0  # above 0 if its weight is 0 because its values are that much too large
    )


class Begin(Message, frozen=True):
    """From the host to each member of a new group: the plan of the round.

    The first member leads the round. The payload holds the members' gathered values.
    """

    prefix: Name
    round: Token
    members: Annotated[tuple[GroupMember, ...], Meta(min_length=1, max_length=limits.MAX_GROUP)]
    schema: Token
    chunk_elements: Annotated[int, Meta(ge=1 << 14, le=limits.MAX_CHUNK_ELEMENTS)]
    window: Annotated[int, Meta(ge=1, le=4096)]  # chunks of one contributor at one reducer
    chunk_seconds: Annotated[float, Meta(ge=0, le=600)]  # for one on the slowest link
    bulk: bool  # False for a payload so small that it shares the control connection
    rounds: Count  # how many the most advanced member will have committed after this one
    all_gather: bool = False  # every contributor gets all chunks, and reduces them itself


class Chunk(Message, frozen=True):
    """From a contributor to a chunk's reducer. At weight 0 it has no payload, and only asks."""

    round: Token
    index: Count


class Result(Message, frozen=True):
    """From a reducer to each contributor: a reduced chunk, and the credit for one more `Chunk`."""

    round: Token
    index: Count
    rate: Amount = 0.0  # how fast the receiver's own data came in


class Broadcast(Message, frozen=True):
    """In an all-gather: a chunk of the member `origin`, from that member or from a listener."""

    round: Token
    origin: Rank
    index: Count


class BroadcastCredit(Message, frozen=True):
    """To whoever sends us `Broadcast`s: we are done with so many chunks, of every origin."""

    round: Token
    count: Count


class Status(Message, frozen=True):
    """Between each member and the leader until they are ready, as a sign of life and progress."""

    round: Token
    held: bool  # the sender holds the whole result
    outliers: Outliers = ()


class Ready(Message, frozen=True):
    """From a member that knows that everyone holds the result, and so will not abort.

    `table` lists the ranks known to be ready, each with the ranks that it has given up on.
    """

    round: Token
    table: Table
    outliers: Outliers = ()
    final: bool = False  # the sender has ended the round, and wants no answer


class Abort(Message, frozen=True):
    """From a member that is not ready to all others: the round ends without a result.

    `rank` is the member that caused it, if that is known.
    """

    round: Token
    cause: Cause
    rank: Rank | None
    reason: Text
    chunk: Count = 0


MESSAGES = (
    Join,
    Leave,
    Waiting,
    Begin,
    Chunk,
    Result,
    Broadcast,
    BroadcastCredit,
    Status,
    Ready,
    Abort,
)
DataMessage = Chunk | Result | Broadcast | BroadcastCredit

_gathers = msgspec.msgpack.Decoder(Annotated[tuple[Gather, ...], _Group])


def pack_gathers(gathers: list[bytes]) -> bytes | None:
    """The payload of a `Begin`: the members' gathered values, or None if all are empty."""
    return msgspec.msgpack.encode(gathers) if any(gathers) else None


def unpack_gathers(payload: Payload, count: int) -> tuple[bytes, ...]:
    """The `count` values in the payload of a `Begin`. Raises `Malformed`."""
    if payload is None:
        return (b"",) * count
    try:
        gathers: tuple[bytes, ...] = _gathers.decode(payload)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Malformed(str(error)) from None
    if len(gathers) != count:
        raise Malformed("gathered values that do not match the group")
    return gathers

"""The interface between the state machines and the network: actions to it, events from it.

`zswarm.net` implements it on ZeroMQ, and the simulator in memory. Delivery is at most once, and in
order within one connection. Whenever a message may have been lost, `LinkDown` follows.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from zswarm.wire.base import Count, Message, Part, Payload
from zswarm.wire.member import Member, Revocation
from zswarm.wire.punching import PunchPort


class Lane(enum.IntEnum):
    """Two peers have a link for each lane, so that a ping never queues behind a chunk.

    Messages on different lanes may overtake each other.
    """

    CONTROL = 0
    BULK = 1


class TcpReport(Part, frozen=True):
    """How TCP has fared with what one peer sends on its bulk link to another, since that opened."""

    packets: Count
    resent: Count
    queueing: bool  # lately its packets wait in a queue on the way, so the link is full
    bbr: bool
    connections: Count


@dataclass(slots=True)
class Send:
    """Action: send on a connection of either direction; else dial; else use the peer's relays."""

    peer: str
    message: Message
    payload: Payload = None  # not copied: it may be read until the peer has it
    lane: Lane = Lane.CONTROL


@dataclass(slots=True)
class Connect:
    """Action: dial now, unless a connection exists or the peer is a client."""

    peer: str
    lane: Lane


@dataclass(slots=True)
class Disconnect:
    """Action: close the peer's connections and drop what is queued. No `LinkDown` follows."""

    peer: str


@dataclass(slots=True)
class Expel:
    """Action: tell a member's peers that it is revoked, and close every link to them.

    The network also asks the view before it admits a link or a relayed message.
    """

    revocation: Revocation


@dataclass(slots=True)
class Greet:
    """Action: find out who listens at an address. One `Greeted` or `GreetFailed` follows."""

    address: str
    dial_back: bool = False  # also ask it to check our own addresses


@dataclass(slots=True)
class PreparePunch:
    """Action: end any direct link to this client, and find the outer address of a new port.

    `PunchPrepared` or `DirectLinkDown` follows. Each names the attempt.
    """

    peer: str
    attempt: int


@dataclass(slots=True)
class Punch:
    """Action: dial the client's port from ours. `DirectLinkUp` or `DirectLinkDown` follows."""

    peer: str
    port: PunchPort
    offerer: bool  # whether this peer made the offer


@dataclass(slots=True)
class Received:
    """Event: a message has arrived, and is within the bounds of its type."""

    peer: str  # proven by the greeting
    message: Message
    payload: Payload = None


@dataclass(slots=True)
class LinkUp:
    """Event: a connection has been greeted, whichever end dialled it."""

    member: Member
    lane: Lane


@dataclass(slots=True)
class LinkDown:
    """Event: a connection broke or a dial failed. Closing an idle connection is not reported."""

    peer: str
    lane: Lane
    reason: str
    refused: bool = False  # nothing, or another peer, listens where this peer was reached before


@dataclass(slots=True)
class Greeted:
    """Event: `member` listens at the address of a `Greet`. It may be this peer itself."""

    address: str
    member: Member
    # After a dial-back: our addresses that work, best first. Empty if none does.
    reachable: tuple[str, ...] | None = None
    problem: str = ""  # why none does


@dataclass(slots=True)
class GreetFailed:
    """Event: no peer could be greeted at the address of a `Greet`."""

    address: str
    reason: str  # the cause and its remedy
    denied: bool = False  # the secrets differ, or only one side has one


@dataclass(slots=True)
class FirstDialled:
    """Event: another machine has reached us at this address. Once, and never with `announce`."""

    address: str


@dataclass(slots=True)
class AddressesChanged:
    """Event: this machine has gained or lost an IP address, and has at least one."""

    addresses: tuple[str, ...]  # where we now listen, best first; the user's `announce` stays
    moved: bool  # our connections used a lost one, so a `LinkDown` follows for all of them


@dataclass(slots=True)
class RevocationFound:
    """Event: a revocation has come by another way than gossip. Its signature is unchecked."""

    revocation: Revocation


@dataclass(slots=True)
class PunchPrepared:
    """Event: our port for an attempt. Unless a `Punch` comes soon, `DirectLinkDown` follows."""

    peer: str
    attempt: int
    port: PunchPort


@dataclass(slots=True)
class DirectLinkUp:
    """Event: bulk data to this client no longer passes a relay."""

    peer: str
    attempt: int


@dataclass(slots=True)
class DirectLinkDown:
    """Event: an attempt has failed, or its link has ended. It precedes the link's `LinkDown`."""

    peer: str
    attempt: int
    reason: str


NetworkAction = Send | Connect | Disconnect | Expel | Greet | PreparePunch | Punch
NetworkEvent = (
    Received
    | LinkUp
    | LinkDown
    | Greeted
    | GreetFailed
    | FirstDialled
    | AddressesChanged
    | RevocationFound
    | PunchPrepared
    | DirectLinkUp
    | DirectLinkDown
)

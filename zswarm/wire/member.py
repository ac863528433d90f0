"""A peer's card: the signed record of its id, name, addresses and averagers."""

from __future__ import annotations

import enum
from typing import Annotated, Literal

from msgspec import Meta

from zswarm.wire import limits
from zswarm.wire.base import Count, Endpoint, Name, Part, PeerId, Token

MAX_ALTERNATES = 8

# A node is a meeting point that trains nothing. An observer only looks.
Role = Literal["peer", "node", "observer"]

MemberName = Annotated[str, Meta(min_length=1, max_length=limits.MAX_MEMBER_NAME)]
PublicKey = Annotated[bytes, Meta(min_length=32, max_length=32)]
Signature = Annotated[bytes, Meta(min_length=64, max_length=64)]


class Mode(enum.Enum):
    """An averager's part in a round.

    Attributes:
        NODE: Contributes its tensors, and reduces a share of everyone's.
        CLIENT: Contributes. Others cannot dial it, so it reduces only for clients that it has
            opened direct links to, or where no listener can.
        AUX: Reduces, but has nothing to contribute.
    """

    NODE = "node"
    CLIENT = "client"
    AUX = "aux"


class AveragerInfo(Part, frozen=True):
    """One averager of a peer."""

    prefix: Name
    schema: Token  # a digest; empty for an auxiliary peer that takes any model
    auxiliary: bool = False
    helper: bool = False  # an auxiliary peer that only joins groups with a contributor
    slot: Count | None = None  # its place in the grid of a large swarm


class Certificate(Part, frozen=True):
    """In a swarm with an owner: shows which invited member runs a peer."""

    member: MemberName
    key: PublicKey  # the member's
    by_owner: Signature  # of the two fields above
    by_member: Signature  # of the peer's keys


class Revocation(Part, frozen=True):
    """The owner's word that a member is out, for good."""

    member: MemberName
    signature: Signature


class Member(Part, frozen=True):
    """A peer's signed card. Only that peer issues it, each time with a higher incarnation."""

    id: PeerId
    key: Annotated[bytes, Meta(max_length=64)] = b""  # the public keys that `id` is a hash of
    name: Name = ""
    address: Endpoint | None = None  # None for a client
    incarnation: Count = 0
    role: Role = "peer"
    # Further addresses of a listener, and the listeners through which a client is reached.
    alternates: Annotated[tuple[Endpoint, ...], Meta(max_length=MAX_ALTERNATES)] = ()
    relays: Annotated[tuple[PeerId, ...], Meta(max_length=4)] = ()
    offers: Annotated[tuple[AveragerInfo, ...], Meta(max_length=limits.MAX_OFFERS)] = ()
    signature: Annotated[bytes, Meta(max_length=64)] = b""
    # How often its machine has lost an IP address that its connections used. A connection that was
    # greeted with a lower count is dead, though TCP will not say so.
    moves: Count = 0
    certificate: Certificate | None = None
    hole_punching: bool = False  # whenever it is a client, it opens direct links to others

    @property
    def punches(self) -> bool:
        """Whether it is such a client now."""
        return self.hole_punching and self.address is None

    @property
    def member(self) -> str | None:
        """The invited name, in a swarm with an owner."""
        return None if self.certificate is None else self.certificate.member

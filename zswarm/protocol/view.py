"""This peer's list of the swarm's members: who is alive, dead, unreachable or revoked."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from zswarm.protocol.digest import Digest, fingerprint
from zswarm.text import printable
from zswarm.wire.gossip import Death
from zswarm.wire.member import AveragerInfo, Member, Revocation


@dataclass(slots=True)
class DeadPeer:
    """What is remembered of a peer that was declared dead."""

    member: Member
    death: Death
    at: float  # when it was declared dead
    certain: bool  # it said goodbye, or its port is closed; otherwise it only fell silent
    retry_at: float  # when to ping it again


class View:
    """The cards of the live members, this peer's included, indexed for the other machines.

    A card (`Member`) is a peer's signed description of itself. Its `offers` list its averagers.
    """

    def __init__(self, me: Member) -> None:
        self.me = me
        self.live: dict[str, Member] = {}
        # Live peers that answer others but not us. The digest leaves this out: it is local.
        self.unreachable: set[str] = set()
        # Clients to which this one has a direct link, or expects one in a moment. Local too.
        self.direct: set[str] = set()
        self.punching: set[str] = set()
        self.dead: dict[str, DeadPeer] = {}
        self.revoked: dict[str, Revocation] = {}  # by member; it only grows
        self.listeners: list[str] = []  # sorted
        self.clients: dict[str, Member] = {}
        self.offers: dict[str, dict[str, AveragerInfo]] = {}  # prefix -> peer -> offer
        self.digest = Digest()
        self.version = 0  # rises with each change, also of the local sets
        self.heard: dict[str, float] = {}  # when each last gave a sign of life
        self.watched_since: dict[str, float] = {}
        self.round_trip: dict[str, float] = {}  # seconds
        self.put(me)

    def card(self, peer: str) -> Member | None:
        """A peer's latest card, even if it is believed dead."""
        if (member := self.live.get(peer)) is not None:
            return member
        return self.dead[peer].member if peer in self.dead else None

    def label(self, peer: str) -> str:
        """How errors and logs name a peer."""
        member = self.card(peer)
        return printable(member.name, 60) if member is not None and member.name else peer[:8]

    def silent_since(self, peer: str) -> float:
        """When a watched peer was last heard of, or when the watch began if that is later."""
        return max(self.heard.get(peer, 0.0), self.watched_since.get(peer, 0.0))

    def set_reachable(self, peer: str, reachable: bool) -> None:
        if reachable:
            self.unreachable.discard(peer)
        else:
            self.unreachable.add(peer)
        self.version += 1

    def set_path(self, peer: str, *, direct: bool = False, punching: bool = False) -> None:
        """Say how bulk data gets to another client. By default through a relay."""
        for peers, inside in ((self.direct, direct), (self.punching, punching)):
            if (peer in peers) != inside:
                peers ^= {peer}
                self.version += 1

    def revoke(self, revocation: Revocation) -> None:
        """Add a new revocation. It is in the digest, so a peer that lacks it is soon repaired."""
        self.revoked[revocation.member] = revocation
        self.version += 1
        self.digest.toggle(revocation.member, fingerprint(f"{revocation.member}:revoked"))

    def put(self, member: Member) -> None:
        """Add or replace a live member's card."""
        self.remove(member.id)
        self.dead.pop(member.id, None)
        self.live[member.id] = member
        if member.id == self.me.id:
            self.me = member
        if member.address is not None:
            bisect.insort(self.listeners, member.id)
        else:
            self.clients[member.id] = member
        for offer in member.offers:
            self.offers.setdefault(offer.prefix, {})[member.id] = offer
        self._toggle(member)

    def remove(self, peer: str) -> Member | None:
        """Take a peer out of the live members. Returns its card, if it was one."""
        member = self.live.pop(peer, None)
        if member is None:
            return None
        if member.address is not None:
            del self.listeners[bisect.bisect_left(self.listeners, peer)]
        else:
            del self.clients[peer]
        for prefix in {offer.prefix for offer in member.offers}:
            del self.offers[prefix][peer]
            if not self.offers[prefix]:
                del self.offers[prefix]
        self._toggle(member)
        return member

    def _toggle(self, member: Member) -> None:
        self.version += 1
        self.digest.toggle(member.id, fingerprint(f"{member.id}:{member.incarnation}"))

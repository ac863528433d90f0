"""Decides which addresses this peer announces, at the start and when its IP address changes.

    state       the card has                    what moves it
    settled     addresses that work, or none    a change of this machine's addresses -> unchecked
    unchecked   a guess                         the answer to a dial-back -> settled

The guess is announced at once, because it is nearly always right and others try every address on a
card. The dial-back then keeps those that work. If none does, the peer goes on as a client, and it
has its addresses checked again whenever they change.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context
from zswarm.protocol.membership import Membership
from zswarm.wire.link import AddressesChanged, Greet, Greeted
from zswarm.wire.member import MAX_ALTERNATES, Member

_CHECK_PAUSE = 0.5  # after a peer could not be asked for a dial-back


@dataclass(slots=True)
class BecameClient:
    """Action: this listener's machine has moved to where nobody can dial it."""

    reason: str


def on_loopback(member: Member) -> bool:
    return (member.address or "").startswith(("tcp://127.", "tcp://[::1]"))


class OwnAddress:
    """The part of `Bootstrap` that writes addresses on our card. It is as pure as its owner.

    Attributes:
        unreachable: Why this peer, which wanted to listen, joined as a client.
    """

    def __init__(self, ctx: Context, membership: Membership) -> None:
        self._ctx, self._membership = ctx, membership
        self._listening = _addresses(ctx.view.me)  # as the network reported them last
        self._unchecked = False
        self._check_at = math.inf  # infinite while a dial-back is under way
        self._asked: str | None = None  # the address of the peer that makes it
        self.unreachable = ""

    def publish_first_card(self, event: Greeted) -> None:
        """Use the answer of the first initial peer, which may include a dial-back."""
        if event.reachable:
            self._announce(event.reachable)
        elif event.reachable is None and self._ctx.view.me.address is not None:
            self._membership.publish()
        else:
            if event.reachable is not None:
                self.unreachable = _problem(event)
            # Whoever hears of a client must be able to reach it, from its very first card.
            self._membership.publish(address=None, alternates=(), relays=(event.member.id,))

    def prefer(self, address: str) -> None:
        """Put first an address that is known to work."""
        me = self._ctx.view.me
        if me.address is not None and me.address != address:
            self._announce((address, *_addresses(me)))

    def on_addresses_changed(self, event: AddressesChanged) -> None:
        before, self._listening = self._listening, event.addresses
        if not self._membership.published:
            return  # the dial-back of joining is still to come
        me = self._ctx.view.me
        moves = me.moves + event.moved
        old = _addresses(me)
        new = tuple(at for at in old if at in event.addresses or at not in before)
        # An address that the user announces never changes, and so is never put in doubt.
        if event.addresses != before and (event.moved or self._unchecked or me.address not in new):
            if me.address is not None:
                # An earlier guess must not stay ahead of the new default route's address.
                trusted = [at for at in new[:1] if at == me.address and not self._unchecked]
                new = (*trusted, *event.addresses, *new)
            self._unchecked, self._check_at = bool(event.addresses), self._ctx.now
        if old and not new:
            self._become_client("the address that it listens on is gone", moves=moves)
        elif new != old:
            self._announce(new, moves=moves)
        elif event.moved:
            self._membership.publish(moves=moves)
        self.tick()

    def on_greeted(self, event: Greeted) -> None:
        if not self._unchecked or event.reachable is None:
            self.on_no_answer(event.address)
            return
        self._unchecked, self._asked = False, None
        if event.reachable:
            self._announce(event.reachable)
        elif self._ctx.view.me.address is not None:
            self._become_client(_problem(event))

    def on_no_answer(self, address: str) -> None:
        if address == self._asked:
            self._asked, self._check_at = None, self._ctx.now + _CHECK_PAUSE
            self._ctx.wake(self._check_at)

    def tick(self) -> None:
        if not (self._unchecked and self._ctx.due(self._check_at)):
            return
        view = self._ctx.view
        # A peer on this machine could dial any of our addresses, which would prove nothing.
        here = set(map(_host, self._listening))
        cards = (view.live[peer] for peer in view.listeners if peer != view.me.id)
        others = [m.address for m in cards if m.address and not on_loopback(m)]
        if others := [address for address in others if _host(address) not in here]:
            self._asked, self._check_at = self._ctx.rng.choice(others), math.inf
            self._ctx.emit(Greet(self._asked, dial_back=True))

    def view_changed(self) -> None:
        """A relay that has become a client is of no use. `Membership` then chooses another."""
        view = self._ctx.view
        relays = tuple(relay for relay in view.me.relays if relay not in view.clients)
        if relays != view.me.relays:
            self._membership.publish(relays=relays)

    def _announce(self, addresses: tuple[str, ...], **changes: Any) -> None:
        first, *others = dict.fromkeys(addresses)
        alternates = tuple(others[:MAX_ALTERNATES])
        self._membership.publish(address=first, alternates=alternates, relays=(), **changes)

    def _become_client(self, reason: str, **changes: Any) -> None:
        relays = overlay.choose_relays(self._ctx.view)
        self._membership.publish(address=None, alternates=(), relays=relays, **changes)
        self._ctx.emit(BecameClient(reason))


def _addresses(card: Member) -> tuple[str, ...]:
    return () if card.address is None else (card.address, *card.alternates)


def _host(address: str) -> str:
    return address.rpartition(":")[0]


def _problem(event: Greeted) -> str:
    return event.problem or "no peer could dial it"

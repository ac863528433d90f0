"""Messages to a client travel through a listener that it stays connected to.

All three parts are here: sealing and sending, forwarding for others, and opening.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.identity import peer_id_of
from zswarm.net.link import NO_PAYLOAD, Link
from zswarm.net.session import Envelopes
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.codec import decode
from zswarm.wire.greeting import (
    CatchUp,
    CaughtUp,
    Forward,
    Forwarded,
    Taken,
    Unrelayed,
    encode_note,
)
from zswarm.wire.link import Lane, LinkDown, Received

_ACKNOWLEDGE_BYTES = 64 * limits.KIB
_OVERHEAD = 256  # charged for each message, so that small ones are bounded too


@dataclass(slots=True)
class _RelayFlow:
    """What we forward to and from one peer on one lane."""

    held: int = 0  # bytes that it has not acknowledged
    partners: set[str] = field(default_factory=set)


def _cost(sealed: bytes, payload: Payload) -> int:
    return _OVERHEAD + len(sealed) + (0 if payload is None else len(payload))


class Relay:
    def __init__(self, station: TransportContext, routes: ConnectionPool) -> None:
        self._station, self._routes = station, routes
        self._numbers = itertools.count(1)
        self._envelopes: dict[bytes, Envelopes] = {}
        # By lane, then by peer.
        self._through: tuple[dict[str, str], ...] = ({}, {})  # the relay that we send through
        self._heard: tuple[dict[str, tuple[str, bytes]], ...] = ({}, {})  # its relay and key
        self._latest: tuple[dict[str, int], ...] = ({}, {})  # the number that we sent last
        self._expected: dict[tuple[str, Lane], tuple[Link, int]] = {}  # see `CatchUp`
        self._failed: dict[str, str] = {}  # the relay that let us down last
        self._accounts: tuple[dict[str, _RelayFlow], ...] = ({}, {})
        self._held = 0
        self._taken: dict[Link, int] = {}
        routes.overtakes = self._overtakes
        routes.on_lost.append(self._on_lost)
        routes.on_removed.append(self._on_removed)

    def send(self, peer: str, lane: Lane, header: bytes, payload: Payload, size: int) -> None:
        card = self._routes.card(peer)
        heard = self._heard[lane].get(peer) or self._heard[1 - lane].get(peer)
        relays = [*(card.relays if card else ()), *(heard[:1] if heard else ())]
        key = card.key if card else heard[1] if heard else b""
        current, failed = self._through[lane].get(peer), self._failed.get(peer)
        linked = self._routes.chosen[lane]
        relays.sort(key=lambda relay: (relay != current, relay == failed, relay not in linked))
        for relay in relays:
            if relay != peer and self._routes.reach(relay, lane, clients=False):
                break
        else:
            known = card is not None or heard is not None
            reason = "it has no address and no relay" if known else "its address is not known"
            self._station.emit(LinkDown(peer, lane, reason))
            return
        number = next(self._numbers)
        try:
            sealed = self._envelopes_for(key).seal(number, lane, header, payload)
        except Malformed as error:
            self._station.emit(LinkDown(peer, lane, f"its card has {error}"))
            return
        self._through[lane][peer], self._latest[lane][peer] = relay, number
        self._routes.send(relay, lane, encode_note(Forward(peer, number, sealed)), payload, size)

    def forget(self, peer: str) -> None:
        """We have dropped the peer: those who depended on it must hear of that."""
        self._drop_paths(peer)
        for lane in Lane:
            self._on_lost(peer, lane, "it was dropped from the swarm")

    def on_forward(self, link: Link, note: Forward, payload: Payload) -> None:
        routes, lane, target = self._routes, link.lane, note.target
        cost = _cost(note.sealed, payload)
        accounts = self._accounts[lane]
        held = accounts[target].held if target in accounts else 0
        if held + cost > limits.MAX_RELAY_BYTES or self._held + cost > limits.MAX_RELAY_TOTAL_BYTES:
            link.tell(Unrelayed(target, "the relay's queue is full"))
        elif target == self._station.identity.peer_id or not routes.reach(target, lane):
            link.tell(Unrelayed(target, "it is not connected to the relay"))
        else:
            accounts.setdefault(link.peer, _RelayFlow()).partners.add(target)
            account = accounts.setdefault(target, _RelayFlow())
            account.partners.add(link.peer)
            account.held += cost
            self._held += cost
            self._station.counters.relayed_bytes += cost - _OVERHEAD
            header = encode_note(Forwarded(link.member.key, note.number, note.sealed))
            routes.send(
                target, lane, header, payload, NO_PAYLOAD if payload is None else len(payload)
            )

    def on_forwarded(self, link: Link, note: Forwarded, payload: Payload) -> Received:
        taken = self._taken.get(link, 0) + _cost(note.sealed, payload)
        self._taken[link] = taken if taken < _ACKNOWLEDGE_BYTES else 0
        if taken >= _ACKNOWLEDGE_BYTES:
            link.tell(Taken(taken))
        envelopes = self._envelopes.get(note.key) or Envelopes(self._station.identity, note.key)
        message = decode(envelopes.open(note.number, link.lane, note.sealed, payload))
        self._keep(note.key, envelopes)  # only now, so that forgeries push nobody out
        peer = peer_id_of(note.key)
        self._heard[link.lane][peer] = link.peer, note.key
        if self._expected:
            self._confirm(peer, link.lane)
        return Received(peer, message, payload)

    def on_taken(self, link: Link, note: Taken, payload: Payload) -> None:
        if (account := self._accounts[link.lane].get(link.peer)) is not None:
            size = min(note.size, account.held)
            account.held -= size
            self._held -= size

    def on_unrelayed(self, link: Link, note: Unrelayed, payload: Payload) -> None:
        self._cut(note.peer, link.lane, link.peer, note.reason)

    def on_catch_up(self, link: Link, note: CatchUp, payload: Payload) -> None:
        self._expected[link.peer, link.lane] = link, note.number
        self._confirm(link.peer, link.lane)

    def on_caught_up(self, link: Link, note: CaughtUp, payload: Payload) -> None:
        self._routes.resume(link.peer, link.lane)

    def _overtakes(self, link: Link) -> bool:
        number = self._latest[link.lane].pop(link.peer, None)
        if number is not None:
            link.tell(CatchUp(number))
        return number is not None

    def _confirm(self, peer: str, lane: Lane) -> None:
        if (expected := self._expected.get((peer, lane))) is not None:
            link, number = expected
            envelopes = self._envelopes.get(link.member.key)
            if envelopes is not None and envelopes.latest[lane] >= number:
                del self._expected[peer, lane]
                link.tell(CaughtUp())

    def _envelopes_for(self, key: bytes) -> Envelopes:
        envelopes = self._envelopes.get(key) or Envelopes(self._station.identity, key)
        self._keep(key, envelopes)
        return envelopes

    def _keep(self, key: bytes, envelopes: Envelopes) -> None:
        self._envelopes.pop(key, None)
        self._envelopes[key] = envelopes
        if len(self._envelopes) > limits.MAX_MEMBERS:
            oldest = next(iter(self._envelopes))
            del self._envelopes[oldest]
            self._drop_paths(peer_id_of(oldest))

    def _drop_paths(self, peer: str) -> None:
        self._failed.pop(peer, None)
        for lane in Lane:
            self._through[lane].pop(peer, None)
            self._latest[lane].pop(peer, None)
            self._heard[lane].pop(peer, None)

    def _cut(self, peer: str, lane: Lane, relay: str, reason: str) -> None:
        sending = self._through[lane].get(peer) == relay
        hearing = self._heard[lane].get(peer, ("",))[0] == relay
        if sending:
            del self._through[lane][peer]
            self._latest[lane].pop(peer, None)
            self._failed[peer] = relay
        if hearing:
            del self._heard[lane][peer]
        if sending or hearing:
            why = f"through its relay {relay}: {printable(reason)}"
            self._station.emit(LinkDown(peer, lane, why))
        if sending:
            self._routes.resume(peer, lane)

    def _on_lost(self, lost: str, lane: Lane, reason: str) -> None:
        for peer in [*self._through[lane], *self._heard[lane]]:
            self._cut(peer, lane, lost, reason)
        for partner in self._close_account(lost, lane):
            links = (link for link in self._routes.links.get(partner, ()) if link.lane is lane)
            if (link := self._routes.chosen[lane].get(partner) or next(links, None)) is not None:
                link.tell(Unrelayed(lost, reason[: limits.MAX_TEXT]))

    def _on_removed(self, link: Link) -> None:
        self._taken.pop(link, None)
        if self._expected.get((link.peer, link.lane), (None,))[0] is link:
            del self._expected[link.peer, link.lane]
        # Later: if the link broke, `_on_lost` comes first and still needs the account.
        self._station.reactor.call(lambda: self._settle(link.peer, link.lane))

    def _settle(self, peer: str, lane: Lane) -> None:
        if peer not in self._routes.chosen[lane] and peer not in self._routes.waits[lane]:
            self._close_account(peer, lane)

    def _close_account(self, peer: str, lane: Lane) -> set[str]:
        accounts = self._accounts[lane]
        account = accounts.pop(peer, None) or _RelayFlow()
        self._held -= account.held
        for partner in account.partners & accounts.keys():
            accounts[partner].partners.discard(peer)
        return account.partners

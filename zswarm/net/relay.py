"""Carries messages to a client through a listener that the client stays connected to.

    sender                relay                 client
      Forward     ->        Forwarded   ->                 sealed: the relay cannot read it
                                        <-        Taken    frees room in the relay's queue
                  <-        Unrelayed   ->                 if the path has broken

Every peer can play each of the three parts.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.identity import peer_id_of
from zswarm.net.link import Link
from zswarm.net.session import Envelopes
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.codec import decode
from zswarm.wire.frames import NO_PAYLOAD
from zswarm.wire.greeting import (
    CatchUp,
    CaughtUp,
    Forward,
    Forwarded,
    Taken,
    Unrelayed,
    encode_link_message,
)
from zswarm.wire.link import Lane, LinkDown, Received

_ACKNOWLEDGE_BYTES = 64 * limits.KIB
_OVERHEAD = 256  # charged for each message, so that small ones are bounded too


@dataclass(slots=True)
class _RelayFlow:
    """What we, as a relay, forward to and from one peer on one lane."""

    held: int = 0  # bytes that it has not acknowledged
    partners: set[str] = field(default_factory=set)


def _cost(sealed: bytes, payload: Payload) -> int:
    return _OVERHEAD + len(sealed) + (0 if payload is None else len(payload))


def _size(payload: Payload) -> int:
    return NO_PAYLOAD if payload is None else len(payload)


class Relay:
    """Sends, forwards and receives relayed messages. `Transport` uses it if no link can be had."""

    def __init__(self, context: TransportContext, pool: ConnectionPool) -> None:
        self._context, self._pool = context, pool
        self._numbers = itertools.count(1)
        self._envelopes: dict[bytes, Envelopes] = {}
        # By lane, then by peer.
        self._send_via: tuple[dict[str, str], ...] = ({}, {})  # the relay that we send through
        self._received_via: tuple[dict[str, tuple[str, bytes]], ...] = ({}, {})  # its relay and key
        self._last_sent: tuple[dict[str, int], ...] = ({}, {})  # the number that we sent last
        self._catch_ups: dict[tuple[str, Lane], tuple[Link, int]] = {}  # see `CatchUp`
        self._last_failed: dict[str, str] = {}  # the relay that failed last, which is tried last
        self._flows: tuple[dict[str, _RelayFlow], ...] = ({}, {})
        self._held = 0
        self._unacknowledged: dict[Link, int] = {}
        pool.would_overtake = self._would_overtake
        pool.on_lost.append(self._on_lost)
        pool.on_removed.append(self._on_removed)

    def send(self, peer: str, lane: Lane, header: bytes, payload: Payload) -> None:
        """Send through one of the peer's relays, or emit `LinkDown` if none can be reached."""
        card = self._pool.card(peer)
        if card is not None and self._context.revocation_of(card.certificate) is not None:
            self._context.emit(LinkDown(peer, lane, "it is revoked"))
            return
        received_via = self._received_via[lane].get(peer) or self._received_via[1 - lane].get(peer)
        relays = [*(card.relays if card else ()), *(received_via[:1] if received_via else ())]
        key = card.key if card else received_via[1] if received_via else b""
        current, failed = self._send_via[lane].get(peer), self._last_failed.get(peer)
        linked = self._pool.chosen[lane]
        # Staying with one relay keeps the messages in order.
        relays.sort(key=lambda relay: (relay != current, relay == failed, relay not in linked))
        for relay in relays:
            if relay != peer and self._pool.reach(relay, lane, clients=False):
                break
        else:
            known = card is not None or received_via is not None
            reason = "it has no address and no relay" if known else "its address is not known"
            self._context.emit(LinkDown(peer, lane, reason))
            return
        number = next(self._numbers)
        try:
            sealed, payload = self._envelopes_for(key).seal(number, lane, header, payload)
        except Malformed as error:
            self._context.emit(LinkDown(peer, lane, f"its card has {error}"))
            return
        self._send_via[lane][peer], self._last_sent[lane][peer] = relay, number
        header = encode_link_message(Forward(peer, number, sealed))
        self._pool.send(relay, lane, header, payload, _size(payload))

    def forget(self, peer: str) -> None:
        """The peer was dropped from the swarm: tell those for whom we relayed to it."""
        self._drop_paths(peer)
        for lane in Lane:
            self._on_lost(peer, lane, "it was dropped from the swarm")

    def on_forward(self, link: Link, message: Forward, payload: Payload) -> None:
        pool, lane, target = self._pool, link.lane, message.target
        cost = _cost(message.sealed, payload)
        flows = self._flows[lane]
        held = flows[target].held if target in flows else 0
        if held + cost > limits.MAX_RELAY_BYTES or self._held + cost > limits.MAX_RELAY_TOTAL_BYTES:
            link.send_link_message(Unrelayed(target, "the relay's queue is full"))
        elif lane is Lane.BULK and len(message.sealed) > limits.MAX_STREAM_HEADER_BYTES // 2:
            raise Malformed("a header too large to forward")  # it would break the target's stream
        elif target == self._context.identity.peer_id or not pool.reach(target, lane):
            link.send_link_message(Unrelayed(target, "it is not connected to the relay"))
        else:
            flows.setdefault(link.peer, _RelayFlow()).partners.add(target)
            flow = flows.setdefault(target, _RelayFlow())
            flow.partners.add(link.peer)
            flow.held += cost
            self._held += cost
            self._context.counters.relayed_bytes += cost - _OVERHEAD
            sender = link.member
            forwarded = Forwarded(sender.key, message.number, message.sealed, sender.certificate)
            pool.send(target, lane, encode_link_message(forwarded), payload, _size(payload))

    def on_forwarded(self, link: Link, message: Forwarded, payload: Payload) -> Received | None:
        taken = self._unacknowledged.get(link, 0) + _cost(message.sealed, payload)
        self._unacknowledged[link] = taken if taken < _ACKNOWLEDGE_BYTES else 0
        if taken >= _ACKNOWLEDGE_BYTES:
            link.send_link_message(Taken(taken))
        if not self._context.identity.accepts_certificate(message.certificate, message.key):
            raise Malformed("a relayed message from a peer that no invitation backs")
        if self._context.revocation_of(message.certificate) is not None:
            return None  # the relay has yet to hear of that
        envelopes = self._envelopes.get(message.key) or self._new_envelopes(message.key)
        header, payload = envelopes.open(message.number, link.lane, message.sealed, payload)
        inner = decode(header)
        self._cache_envelopes(message.key, envelopes)  # only now, so that forgeries push nobody out
        peer = peer_id_of(message.key)
        self._received_via[link.lane][peer] = link.peer, message.key
        if self._catch_ups:
            self._confirm_catch_up(peer, link.lane)
        return Received(peer, inner, payload)

    def on_taken(self, link: Link, message: Taken, payload: Payload) -> None:
        if (flow := self._flows[link.lane].get(link.peer)) is not None:
            size = min(message.size, flow.held)
            flow.held -= size
            self._held -= size

    def on_unrelayed(self, link: Link, message: Unrelayed, payload: Payload) -> None:
        self._on_path_broken(message.peer, link.lane, link.peer, message.reason)

    def on_catch_up(self, link: Link, message: CatchUp, payload: Payload) -> None:
        self._catch_ups[link.peer, link.lane] = link, message.number
        self._confirm_catch_up(link.peer, link.lane)

    def on_caught_up(self, link: Link, message: CaughtUp, payload: Payload) -> None:
        self._pool.resume(link.peer, link.lane)

    def _would_overtake(self, link: Link) -> bool:
        """Whether our relayed messages may still be on their way. If so, ask with `CatchUp`."""
        number = self._last_sent[link.lane].pop(link.peer, None)
        if number is not None:
            link.send_link_message(CatchUp(number))
        return number is not None

    def _confirm_catch_up(self, peer: str, lane: Lane) -> None:
        """Answer a peer's `CatchUp`, if its last relayed message has arrived by now."""
        if (expected := self._catch_ups.get((peer, lane))) is not None:
            link, number = expected
            envelopes = self._envelopes.get(link.member.key)
            if envelopes is not None and envelopes.latest[lane] >= number:
                del self._catch_ups[peer, lane]
                link.send_link_message(CaughtUp())

    def _new_envelopes(self, key: bytes) -> Envelopes:
        return Envelopes(self._context.identity, key, self._context.buffers.take)

    def _envelopes_for(self, key: bytes) -> Envelopes:
        envelopes = self._envelopes.get(key) or self._new_envelopes(key)
        self._cache_envelopes(key, envelopes)
        return envelopes

    def _cache_envelopes(self, key: bytes, envelopes: Envelopes) -> None:
        self._envelopes.pop(key, None)
        self._envelopes[key] = envelopes
        if len(self._envelopes) > limits.MAX_MEMBERS:
            oldest = next(iter(self._envelopes))
            del self._envelopes[oldest]
            self._drop_paths(peer_id_of(oldest))

    def _drop_paths(self, peer: str) -> None:
        self._last_failed.pop(peer, None)
        for lane in Lane:
            self._send_via[lane].pop(peer, None)
            self._last_sent[lane].pop(peer, None)
            self._received_via[lane].pop(peer, None)

    def _on_path_broken(self, peer: str, lane: Lane, relay: str, reason: str) -> None:
        sending = self._send_via[lane].get(peer) == relay
        hearing = self._received_via[lane].get(peer, ("",))[0] == relay
        if sending:
            del self._send_via[lane][peer]
            self._last_sent[lane].pop(peer, None)
            self._last_failed[peer] = relay
        if hearing:
            del self._received_via[lane][peer]
        if sending or hearing:
            why = f"through its relay {relay}: {printable(reason)}"
            self._context.emit(LinkDown(peer, lane, why))
        if sending:
            self._pool.resume(peer, lane)

    def _on_lost(self, lost: str, lane: Lane, reason: str) -> None:
        """A link broke: end the paths on which `lost` was our relay, or we were its relay."""
        for peer in [*self._send_via[lane], *self._received_via[lane]]:
            self._on_path_broken(peer, lane, lost, reason)
        for partner in self._close_flow(lost, lane):
            links = (link for link in self._pool.links.get(partner, ()) if link.lane is lane)
            if (link := self._pool.chosen[lane].get(partner) or next(links, None)) is not None:
                link.send_link_message(Unrelayed(lost, reason[: limits.MAX_TEXT]))

    def _on_removed(self, link: Link) -> None:
        self._unacknowledged.pop(link, None)
        if self._catch_ups.get((link.peer, link.lane), (None,))[0] is link:
            del self._catch_ups[link.peer, link.lane]
        # Later: if the link broke, `_on_lost` comes first and still needs the account.
        self._context.reactor.call(lambda: self._close_flow_if_unused(link.peer, link.lane))

    def _close_flow_if_unused(self, peer: str, lane: Lane) -> None:
        if peer not in self._pool.chosen[lane] and peer not in self._pool.pending[lane]:
            self._close_flow(peer, lane)

    def _close_flow(self, peer: str, lane: Lane) -> set[str]:
        flows = self._flows[lane]
        flow = flows.pop(peer, None) or _RelayFlow()
        self._held -= flow.held
        for partner in flow.partners & flows.keys():
            flows[partner].partners.discard(peer)
        return flow.partners

"""Opens direct links between clients, as `protocol/direct_links.py` asks, and keeps them alive.

    PreparePunch  ->  an `OuterPort`          ->  PunchPrepared
    Punch         ->  a `SimultaneousOpen`    ->  DirectLinkUp

`DirectLinkDown` follows whenever an attempt fails or its link ends. The link is a `Stream`, so it
carries the bulk lane. Control messages stay with the relay, where no chunk holds up a ping.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass

from zswarm.net import descriptor_budget
from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.dial import dialable
from zswarm.net.link import Link
from zswarm.net.outer_port import OuterPort, links_to_listeners
from zswarm.net.reactor import Timer
from zswarm.net.session import Session
from zswarm.net.simultaneous_open import SimultaneousOpen
from zswarm.net.stream.stream import Stream
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.greeting import KeepAlive
from zswarm.wire.link import DirectLinkDown, DirectLinkUp, PreparePunch, Punch, PunchPrepared
from zswarm.wire.member import Member
from zswarm.wire.punching import PunchPort

# A router that has forgotten a mapping drops its packets and tells nobody. We find that out a
# little before a round would blame the peer for the silence.
_CHECKS_PER_TIMEOUT, _SILENT_CHECKS = 6, 4
_LONGEST_CHECK_INTERVAL = 10.0  # seconds; some routers forget a quiet mapping within half a minute


@dataclass(slots=True, eq=False)
class _Attempt:
    """One attempt, and then its link."""

    peer: str
    number: int
    nonce: bytes
    timer: Timer | None = None  # the deadline of its present step, or the link's next check
    port: OuterPort | None = None
    opening: SimultaneousOpen | None = None
    link: Stream | None = None
    received: int = 0  # the link's bytes at the last check
    silent_checks: int = 0


class HolePuncher:
    def __init__(
        self, context: TransportContext, pool: ConnectionPool, peer_timeout: float
    ) -> None:
        self._context, self._pool = context, pool
        self._check_interval = min(peer_timeout / _CHECKS_PER_TIMEOUT, _LONGEST_CHECK_INTERVAL)
        self._attempts: dict[str, _Attempt] = {}
        pool.on_removed.append(self._on_removed)

    def prepare(self, action: PreparePunch) -> None:
        self.end(action.peer, "the peer has asked for a new link")
        attempt = _Attempt(action.peer, action.attempt, secrets.token_bytes(16))
        self._attempts[action.peer] = attempt
        if shortage := descriptor_budget.shortage(descriptor_budget.TO_PUNCH):
            self.end(action.peer, shortage)
            return
        on_seen = functools.partial(self._on_port_seen, attempt)
        try:
            attempt.port = OuterPort(self._context, links_to_listeners(self._pool)[:1], on_seen)
        except OSError as error:
            self.end(action.peer, str(error))
        else:
            self._set_deadline(attempt, "no listener told this peer its outer address")

    def punch(self, action: Punch) -> None:
        attempt, card = self._attempts.get(action.peer), self._pool.card(action.peer)
        if attempt is None or attempt.port is None or attempt.opening or card is None:
            return  # its `DirectLinkDown` is on the way
        context, port, offerer = self._context, attempt.port, action.offerer
        ours, theirs = attempt.nonce, action.port.nonce
        offered, answered = (ours, theirs) if offerer else (theirs, ours)
        try:
            targets = _targets(port.seen[0], action.port)
            session = Session(
                context.identity, card, b"punch" + offered, answered, dialling=offerer
            )
            on_open = functools.partial(self._on_open, attempt, card, session)
            attempt.opening = SimultaneousOpen(context, port, targets, session, offerer, on_open)
        except (Malformed, OSError) as error:
            self.end(action.peer, str(error))
        else:
            self._set_deadline(attempt, "no packet got through the NATs")

    def end(self, peer: str, reason: str) -> None:
        """End the attempt or the link, if there is one."""
        if (attempt := self._attempts.pop(peer, None)) is not None:
            self._stop_trying(attempt)
            self._context.emit(DirectLinkDown(peer, attempt.number, reason))
            if attempt.link is not None:
                attempt.link.fail(reason)

    def close(self) -> None:
        while self._attempts:
            self._stop_trying(self._attempts.popitem()[1])

    def observe(self, done: Callable[[Address | None, list[Address]], None]) -> None:
        """Call `done` with one local port, and with how up to two listeners see it."""
        port: OuterPort | None = None

        def finish(_: str = "") -> None:
            deadline.cancel()
            if port is not None:
                port.close()
            done(*((None, []) if port is None else (port.inner, port.seen)))

        with contextlib.suppress(OSError):
            port = OuterPort(self._context, links_to_listeners(self._pool)[:2], finish)
        deadline = self._context.reactor.call_later(
            0 if port is None else self._context.dial_timeout, finish
        )

    def on_keep_alive(self, link: Link, message: KeepAlive, payload: Payload) -> None:
        if message.wants_answer:  # the other end may check more often than we do
            link.send_link_message(KeepAlive(wants_answer=False))

    def _on_port_seen(self, attempt: _Attempt, problem: str) -> None:
        if problem:
            self.end(attempt.peer, problem)
            return
        assert attempt.port is not None
        port = PunchPort(str(attempt.port.inner), str(attempt.port.seen[0]), attempt.nonce)
        self._set_deadline(attempt, "the peer did not answer the offer")
        self._context.emit(PunchPrepared(attempt.peer, attempt.number, port))

    def _on_open(
        self, attempt: _Attempt, card: Member, session: Session, sock: socket.socket
    ) -> None:
        self._stop_trying(attempt)
        link = attempt.link = Stream(self._context, sock, card, session, dialled=True, punched=True)
        with contextlib.suppress(OSError):
            link.host = sock.getpeername()[0]
        self._set_timer(attempt, self._check_interval, lambda: self._check(attempt, link))
        self._pool.adopt(link)
        if link.open:
            self._context.emit(DirectLinkUp(attempt.peer, attempt.number))
        else:
            self.end(attempt.peer, "it is revoked")

    def _check(self, attempt: _Attempt, link: Stream) -> None:
        """Checks are counted, not seconds, so that our own stall is not taken for silence."""
        received = link.connections[0].bytes_received
        attempt.silent_checks = attempt.silent_checks + 1 if received == attempt.received else 0
        attempt.received = received
        if attempt.silent_checks >= _SILENT_CHECKS:
            self.end(attempt.peer, "the direct link fell silent; a NAT may have forgotten it")
        else:
            self._set_timer(attempt, self._check_interval, lambda: self._check(attempt, link))
            link.send_link_message(KeepAlive(wants_answer=True))

    def _on_removed(self, link: Link) -> None:
        if (attempt := self._attempts.get(link.peer)) is not None and attempt.link is link:
            self.end(link.peer, "the direct link was closed")

    def _set_deadline(self, attempt: _Attempt, reason: str) -> None:
        self._set_timer(attempt, self._context.dial_timeout, lambda: self.end(attempt.peer, reason))

    def _set_timer(self, attempt: _Attempt, delay: float, fn: Callable[[], None]) -> None:
        if attempt.timer is not None:
            attempt.timer.cancel()
        attempt.timer = self._context.reactor.call_later(delay, fn)

    def _stop_trying(self, attempt: _Attempt) -> None:
        if attempt.timer is not None:
            attempt.timer.cancel()
        for part in (attempt.opening, attempt.port):
            if part is not None:
                part.close()
        attempt.opening = attempt.port = None


def _targets(ours: Address, theirs: PunchPort) -> list[Address]:
    """Where to dial a peer, given our own outer address. Raises `Malformed` if nowhere."""
    addresses = dialable([theirs.outer, theirs.inner])
    # Few routers turn a packet back to their own side. Behind one NAT the inner address works.
    if addresses and addresses[0].host != ours.host:
        del addresses[1:]
    usable = [
        at
        for at in addresses
        if at.ip is not None
        and (":" in at.host) == (":" in ours.host)
        and at.is_loopback == ours.is_loopback
    ]
    if not usable:
        raise Malformed("the peer has no address that this one can dial")
    return usable

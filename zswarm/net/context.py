"""The objects that all parts of one transport share, and its queue of events."""

from __future__ import annotations

import logging
import math
import socket
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from zswarm.net import descriptor_budget
from zswarm.net.identity import Identity
from zswarm.net.payload_buffers import PayloadBuffers
from zswarm.net.reactor import Reactor
from zswarm.net.resolve import Resolver
from zswarm.net.secret import Secret
from zswarm.net.sockets import Context
from zswarm.text import printable
from zswarm.wire.link import NetworkEvent
from zswarm.wire.member import Certificate, Member, Revocation

logger = logging.getLogger("zswarm.net")

_WARN_EVERY_SECONDS = 600.0


@dataclass(slots=True)
class Counters:
    """Totals since the start, which `Swarm.stats()` reports."""

    bytes_sent: int = 0  # headers and payloads, whether by TCP or by shared memory
    bytes_received: int = 0
    messages_sent: int = 0
    messages_received: int = 0
    malformed: int = 0
    denied: int = 0  # connections that failed ZeroMQ's handshake, as a wrong secret does
    throttled: int = 0  # connections, greetings and dial-backs beyond their limits
    dials: int = 0
    relayed_bytes: int = 0  # forwarded for others
    shared_bytes_sent: int = 0
    shared_bytes_received: int = 0


@dataclass(slots=True, eq=False)
class TransportContext:
    """Made by `Transport`, and handed to each of its parts."""

    reactor: Reactor
    zmq_context: Context
    resolver: Resolver
    identity: Identity
    secret: Secret | None
    dial_timeout: float
    card: Callable[[], Member]
    deliver: Callable[[NetworkEvent], None]
    revoked: Callable[[], Mapping[str, Revocation]] = dict  # by member
    counters: Counters = field(default_factory=Counters)
    events: deque[NetworkEvent] = field(default_factory=deque)
    buffers: PayloadBuffers = field(default_factory=PayloadBuffers)
    # The TCP sockets that were taken over from ZeroMQ, to be closed at the end and after a fork.
    own_sockets: set[socket.socket] = field(default_factory=set)
    closing: bool = False
    warm_until: float = 0.0  # idle buffers stay until then, as another round is expected
    _flush_due: bool = False
    _warn_again_at: float = -math.inf

    def emit(self, event: NetworkEvent) -> None:
        """Queue an event for delivery in the reactor's next turn.

        Delivered at once, it would let the state machines call back into a part of the transport
        that is halfway through a change.
        """
        self.events.append(event)
        if not self._flush_due:
            self._flush_due = True
            self.reactor.call(self._flush)

    def flush_events(self) -> None:
        # Not the events that these give rise to: the sockets get their turn in between.
        for _ in range(len(self.events)):
            if self.events and not self.closing:
                self.deliver(self.events.popleft())

    def _flush(self) -> None:
        self._flush_due = False
        self.flush_events()

    def revocation_of(self, certificate: Certificate | None) -> Revocation | None:
        return None if certificate is None else self.revoked().get(certificate.member)

    def close_socket(self, sock: socket.socket) -> None:
        self.own_sockets.discard(sock)
        sock.close()

    def descriptor_shortage(self, needed: int) -> str:
        """Why no link can be added, or an empty string. It is also logged, now and then."""
        shortage = descriptor_budget.shortage(needed)
        if shortage and (now := self.reactor.now()) >= self._warn_again_at:
            self._warn_again_at = now + _WARN_EVERY_SECONDS
            logger.warning("this peer opens no more connections: %s.", shortage)
        return shortage

    def malformed(self, sender: str, problem: object) -> None:
        """Count a message that was dropped as invalid."""
        self.counters.malformed += 1
        count = self.counters.malformed
        if count & (count - 1) == 0:  # ever more rarely, so that a flood fills no log
            logger.debug(
                "dropped bad message %d, from %s: %s", count, sender, printable(str(problem))
            )

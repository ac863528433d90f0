"""The link of the bulk lane: an ordered stream of messages over one TCP connection or several."""

from __future__ import annotations

import socket
import statistics
from collections.abc import Callable

from zswarm import system
from zswarm.net.context import TransportContext
from zswarm.net.descriptors import Descriptor
from zswarm.net.link import NOT_READING, Link
from zswarm.net.reactor import Timer
from zswarm.net.session import Session
from zswarm.net.stream.connection import StreamConnection
from zswarm.net.stream.connection_count import ConnectionCount
from zswarm.net.stream.receiving import Reassembler
from zswarm.net.stream.sending import Outbox
from zswarm.wire import limits
from zswarm.wire.base import Payload
from zswarm.wire.frames import NO_PAYLOAD, SMALLEST_PIECE
from zswarm.wire.link import Lane, TcpReport
from zswarm.wire.member import Member

# Smaller frames cost more calls, and larger ones leave the cache between encrypting and sending.
_SEALED_PIECE = limits.MAX_SEALED_FRAME_BYTES
_LONG_ROUND_TRIP = 0.005  # below it, TCP recovers from a loss too quickly to need help
# With several connections, each takes only so much at a time. Otherwise a slow one would sit on
# frames that the others could have carried long ago.
_SHARE_SECONDS = 0.02
_FIRST_UNSENT = 128 * limits.KIB
_MESSAGE_MISSING = "a message never came, although later ones did"
_QUEUE_FACTOR, _QUEUE_SECONDS = 1.25, 0.005  # a round trip this far above the least shows a queue


class Stream(Link):
    """Made from a greeted connection, by `ConnectAttempt`, `Listener` or `HolePuncher`.

    It breaks as a whole when any of its connections ends, since that one may have held frames.

    Attributes:
        name: The same at both ends. A further connection gives it in its `Hello`.
        punched: It joins two clients. Both count as its dialler, and neither can add connections.
        on_shortage: Called with the number of connections that it wants, when it has fewer.
    """

    def __init__(
        self,
        context: TransportContext,
        sock: socket.socket,
        member: Member,
        session: Session,
        round_trip: float = 0.0,
        *,
        dialled: bool,
        punched: bool = False,
    ) -> None:
        super().__init__(context, dialled=dialled)
        self.greeted(member)
        self.lane, self.name, self.punched = Lane.BULK, session.name, punched
        self.on_shortage: Callable[[Stream, int], None] = lambda stream, total: None
        self._largest_piece = _SEALED_PIECE if context.secret else limits.MAX_PAYLOAD_BYTES
        self.outbox = Outbox(self._largest_piece)
        self.messages = Reassembler(context.buffers.for_payload)
        self.takes_turns = False
        self._lingering: Timer | None = None
        self._stalled: Timer | None = None  # runs while all connections are paused
        self.descriptor = Descriptor.of(sock.fileno())
        self.connections = [StreamConnection(self, sock, session)]
        info = system.tcp_info(sock)
        round_trip = info.least_round_trip if info else round_trip
        self._count: ConnectionCount | None = None
        if round_trip >= _LONG_ROUND_TRIP and not (self.connections[0].has_bbr or punched):
            self._count = ConnectionCount(round_trip)
            self._share_out()

    def add_connection(self, sock: socket.socket, session: Session) -> None:
        self._end_stall()
        self.connections.append(StreamConnection(self, sock, session))
        if self._count is not None:
            self._count.on_connected(len(self.connections))
        self._share_out()

    def send(self, header: bytes, payload: Payload = None, size: int = NO_PAYLOAD) -> None:
        if not self.open:
            return
        if len(self.outbox) >= limits.MAX_UNSENT_MESSAGES:
            self.fail(NOT_READING)
        elif len(header) > limits.MAX_STREAM_HEADER_BYTES:
            self.fail("a message was too large to send")
        else:
            self.outbox.add(header, memoryview(payload) if type(payload) is bytes else payload)
            self.sent += 1
            self.context.counters.messages_sent += 1
            self.context.counters.bytes_sent += len(header) + max(size, 0)
            for connection in self.connections:
                connection.wake()

    def close(self, linger: float = 0.0) -> None:
        if self.open:
            self.open = False
            if linger:  # until the other end hangs up
                self._lingering = self.context.reactor.call_later(linger, self._close_connections)
            else:
                self._close_connections()

    def flush(self) -> None:
        """Write what the sockets take at once, as no turn of the reactor will follow."""
        for connection in self.connections:
            connection.flush()

    def report(self) -> TcpReport | None:
        """How TCP has fared with what this end sends. None on a system that does not say."""
        infos = [info for c in self.connections if (info := system.tcp_info(c.socket))]
        if not infos:
            return None
        sending = [info for c, info in zip(self.connections, infos, strict=False) if c.sends]
        least = min(info.least_round_trip for info in infos)
        latest = statistics.median(info.round_trip for info in sending)
        return TcpReport(
            packets=sum(info.packets_sent for info in infos),
            resent=sum(info.packets_resent for info in infos),
            queueing=latest > _QUEUE_FACTOR * least + _QUEUE_SECONDS,
            bbr=self.connections[0].has_bbr,
            connections=len(sending),
        )

    # For its connections

    def deliver(self) -> None:
        while (message := self.messages.pop()) is not None:
            self._end_stall()
            if self.open:
                self.on_message(self, *message)
            del message  # so that its buffer can take the next
            for connection in self.connections[:]:
                connection.resume()

    def on_paused(self) -> None:
        """If all are paused, only a connection that is still joining can bring the next message."""
        if self._stalled is None and all(connection.paused for connection in self.connections):
            self._stalled = self.context.reactor.call_later(
                limits.MAX_GREETING_SECONDS, lambda: self.on_ended(_MESSAGE_MISSING)
            )

    def on_written(self, count: int) -> None:
        counter = self._count
        if counter and counter.on_written(count, len(self.outbox) > 0, self.context.reactor.now()):
            before, report = counter.wanted, self.report()
            counter.end_period(link_is_full=report is not None and report.queueing)
            counter.on_connected(len(self.connections))
            self._share_out()
            if counter.wanted > max(before, len(self.connections)) and self.open:
                self.on_shortage(self, counter.wanted)

    def on_ended(self, reason: str) -> None:
        if self.open:
            self.fail(reason)
        else:
            self._close_connections()

    def _share_out(self) -> None:
        """Choose the connections that send, and how much each takes at a time."""
        sending = min(self._count.wanted if self._count else 1, len(self.connections))
        self.takes_turns = sending > 1
        for index, connection in enumerate(self.connections):
            connection.sends = index < sending
            connection.wake()
        if self._count is not None:
            # A trial may find a rate several times the last, so the limit leaves room above it.
            share = int(self._count.rate / sending * _SHARE_SECONDS)
            self.outbox.piece = min(max(share, 2 * SMALLEST_PIECE), _SEALED_PIECE)
            for connection in self.connections:
                unsent = max(4 * share, 4 * SMALLEST_PIECE) if share else _FIRST_UNSENT
                system.limit_unsent(connection.socket, unsent)

    def _end_stall(self) -> None:
        if self._stalled is not None:
            self._stalled.cancel()
            self._stalled = None

    def _close_connections(self) -> None:
        self._end_stall()
        if self._lingering is not None:
            self._lingering.cancel()
        while self.connections:
            self.connections.pop().close()
        # Links refer to themselves through their callbacks, so payloads must be let go of here.
        self.outbox, self.messages = Outbox(self._largest_piece), Reassembler()

"""Listens on one ROUTER socket: accepts connections, greets them, and notices when they end.

ZeroMQ names a connection in two ways. Messages carry a routing id, while the monitor reports
accepted and ended connections by file descriptor. The first message, `Hello`, carries both and ties
them together. A bulk connection then leaves ZeroMQ, as `stream/handover.py` describes.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

import zmq

from zswarm.errors import JoinError
from zswarm.net import descriptor_budget, sockets
from zswarm.net.context import TransportContext
from zswarm.net.descriptors import Descriptor
from zswarm.net.link import CLOSED, Link, ignore_break
from zswarm.net.rate_limit import RateLimit
from zswarm.net.reactor import Timer
from zswarm.net.resolve import resolve
from zswarm.net.session import Session
from zswarm.net.sockets import BATCH, EVENTS, LAST, POLLIN, Monitor, option, recv
from zswarm.net.stream.handover import Handover
from zswarm.net.stream.stream import Stream
from zswarm.net.zap import ZapHandler
from zswarm.net.zmq_link import ZmqLink
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed
from zswarm.wire.greeting import (
    Hello,
    OtherVersion,
    Proof,
    Reject,
    Revoked,
    Welcome,
    decode_link_message,
)
from zswarm.wire.link import Lane

_DENIED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_WATCHED = _DENIED | zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
_FINAL_READ_SECONDS = 0.05  # how long an ended connection's messages may wait behind others'
_SIZE_CHECK_SECONDS = 0.02
_HANDSHAKE_BYTES = limits.MAX_GREETING_BYTES + 4096
_SRCFD = int(zmq.SRCFD)


@dataclass(slots=True, eq=False)
class _Connection:
    """An accepted TCP connection, as the monitor reported it."""

    descriptor: Descriptor | None
    # Normally one. For a moment there are two, if the `Hello` of an ended connection is read after
    # its descriptor has gone to this one.
    links: list[AcceptedLink] = field(default_factory=list)
    sent_hello: bool = False
    handover: Handover | None = None  # from a bulk `Hello` to its ticket

    def cancel_handover(self) -> None:
        if self.handover is not None:
            self.handover.cancel()
            self.handover = None

    def shut_down(self) -> None:
        if self.descriptor is not None:
            self.descriptor.shut_down()


class AcceptedLink(ZmqLink):
    """A link that another peer dialled. All of them share the listener's socket."""

    challenge: tuple[Hello, Session] | None = None  # set between our `Welcome` and its `Proof`

    def __init__(self, listener: Listener, routing_id: bytes, connection: _Connection) -> None:
        super().__init__(listener.context, listener.socket, listener.source, routing_id)
        self.listener, self.connection = listener, connection
        self.descriptor = connection.descriptor

    def close(self, linger: float = 0.0) -> None:
        if self.open:
            self.open = False
            self.listener.release(self, linger)

    def unwritable(self, full: bool) -> None:
        if self.challenge is None and not self.peer:
            return  # it was only a `Reject`, which nobody depends on
        if full:
            super().unwritable(full)
        else:
            self.listener.ended([self])


class Listener:
    """The accepting side of greetings. `Transport` makes one, unless the peer is a client.

    Each link whose dialler has proven its id goes to `adopt`, and each further connection of a
    stream to `join`. Until then a connection is bounded in time, size and number, because anybody
    may open one.
    """

    def __init__(
        self,
        context: TransportContext,
        listen: Address,
        adopt: Callable[[Link], None],
        join: Callable[[str, bytes, socket.socket, Session], None],
    ) -> None:
        self.context, self._adopt, self._join = context, adopt, join
        self.listening: Descriptor | None = None
        self.connections: dict[int, _Connection] = {}
        self._ungreeted: dict[_Connection, Timer] = {}
        self._links: dict[bytes, AcceptedLink] = {}
        self._released: dict[bytes, None] = {}  # closed links, whose late messages are ignored
        self._ended: list[AcceptedLink] = []
        self._ended_at = 0.0
        self._size_check_due = False
        self._greetings = RateLimit(limits.MAX_GREETINGS_PER_SECOND, context.reactor.now)
        hosts = resolve(listen.host)
        if not hosts:
            raise JoinError(
                f"cannot listen on {listen}: the name '{listen.host}' was not found. "
                "Use an address of this machine, or 0.0.0.0 for all."
            )
        self.socket = sockets.open_socket(context.zmq_context, zmq.ROUTER, ":" in hosts[0])
        self.socket.set(zmq.ROUTER_MANDATORY, True)
        self.socket.set(zmq.BACKLOG, limits.MAX_UNGREETED)
        self._gate = ZapHandler(context, context.secret, self.socket) if context.secret else None
        self._monitor = Monitor(context.reactor, self.socket, _WATCHED, self._on_event)
        self.source = sockets.watch(context.reactor, self.socket, self._drain, Lane.CONTROL)
        try:
            self.socket.bind(str(Address(hosts[0], listen.port)))
        except zmq.ZMQError as error:
            self.close(0)
            raise JoinError(_cannot_listen(listen, error)) from None
        endpoint = self.socket.get_string(zmq.LAST_ENDPOINT)
        self.bound = Address(hosts[0], int(endpoint.rpartition(":")[2]))
        self._monitor.drain()

    def close(self, linger: float) -> None:
        self._monitor.close()
        self.context.reactor.unwatch(self.source)
        self.socket.close(int(linger * 1000))
        if self._gate is not None:
            self._gate.close()
        for link in self._links.values():
            link.open = False
        for connection in self._ungreeted:
            connection.cancel_handover()

    def release(self, link: AcceptedLink, linger: float) -> None:
        """Forget a link. With `linger`, its dialler gets that long to hang up first."""
        assert link.routing_id is not None
        connection = link.connection
        del self._links[link.routing_id]
        connection.links.remove(link)
        self._released[link.routing_id] = None
        if len(self._released) > limits.MAX_UNGREETED:
            del self._released[next(iter(self._released))]
        if linger:
            self._set_deadline(connection, linger)
        elif link.peer:
            connection.shut_down()

    def ended(self, links: list[AcceptedLink]) -> None:
        """Break these links once their last messages have been read."""
        if not self._ended:
            self._ended_at = self.context.reactor.now()
            self.context.reactor.call(self._fail_ended_links)
        self._ended += links

    def _fail_ended_links(self) -> None:
        # A few large payloads must not use up the time of the small messages behind them.
        if (
            self._drain(math.inf)
            and self.context.reactor.now() < self._ended_at + _FINAL_READ_SECONDS
        ):
            self.context.reactor.call(self._fail_ended_links)
            return
        self.context.reactor.touched.add(self.source)
        ended, self._ended = self._ended, []
        for link in ended:
            link.fail(CLOSED)

    def _drain(self, most_bytes: float = sockets.BATCH_BYTES) -> bool:
        sock, links, counters = self.socket, self._links, self.context.counters
        enough = counters.bytes_received + most_bytes
        for _ in range(BATCH):
            if counters.bytes_received >= enough:
                break
            if not option(sock, EVENTS) & POLLIN:
                return False
            routing_id = recv(sock, LAST)
            link = links.get(routing_id)
            if link is None:
                self._on_unknown_sender(routing_id)
            else:
                link.receive()
        return True

    def _on_event(self, event: int, fd: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._on_accepted(fd)
        elif event == zmq.EVENT_DISCONNECTED:
            if (connection := self.connections.pop(fd, None)) is not None:
                connection.descriptor = None
                if connection.handover is not None and connection in self._ungreeted:
                    self._await_ticket(connection, connection.handover)
                else:
                    self._cancel_deadline(connection)
                    connection.cancel_handover()
                if connection.links:
                    self.ended(connection.links)
        elif event == zmq.EVENT_LISTENING:
            self.listening = Descriptor.of(fd)
        else:
            self.context.counters.denied += 1

    def _on_accepted(self, fd: int) -> None:
        descriptor = Descriptor.of(fd)
        local = None if descriptor is None else descriptor.local_address()
        if local is None or local.port != self.bound.port:
            descriptor = None  # it has ended already, and the number went to another socket
        self.connections[fd] = connection = _Connection(descriptor)
        self._set_deadline(connection, limits.MAX_GREETING_SECONDS)
        self._schedule_size_check()
        if len(self._ungreeted) > limits.MAX_UNGREETED or (
            len(self.connections) + len(self.context.own_sockets) > limits.MAX_CONNECTIONS
        ):
            self.context.counters.throttled += 1
            oldest = next(iter(self._ungreeted))
            self._cancel_deadline(oldest)
            self.context.reactor.call(functools.partial(self._drop, oldest))

    def _schedule_size_check(self) -> None:
        if not self._size_check_due:
            self._size_check_due = True
            # Less often with many, so that a crowd of idle strangers costs little CPU.
            pause = _SIZE_CHECK_SECONDS * (1 + len(self._ungreeted) / 100)
            self.context.reactor.call_later(pause, self._check_handshake_sizes)

    def _check_handshake_sizes(self) -> None:
        """Drop connections that send much before their `Hello`.

        ZeroMQ would buffer a frame of any allowed size, even from someone without the secret.
        """
        self._size_check_due = False
        for connection in [c for c in self._ungreeted if not c.sent_hello]:
            descriptor = connection.descriptor
            if descriptor is not None and descriptor.bytes_received() > _HANDSHAKE_BYTES:
                self.context.malformed("an unknown sender", "an oversized handshake")
                self._drop(connection)
            else:
                self._schedule_size_check()

    def _set_deadline(self, connection: _Connection, seconds: float) -> None:
        """Drop the connection after `seconds`, unless `_cancel_deadline` comes first."""
        self._cancel_deadline(connection)
        timer = self.context.reactor.call_later(seconds, lambda: self._drop(connection))
        self._ungreeted[connection] = timer

    def _cancel_deadline(self, connection: _Connection) -> None:
        if (timer := self._ungreeted.pop(connection, None)) is not None:
            timer.cancel()

    def _drop(self, connection: _Connection) -> None:
        self._cancel_deadline(connection)
        self._monitor.drain()  # the descriptor may be a newer connection's by now
        connection.cancel_handover()
        connection.shut_down()
        for link in list(connection.links):
            link.fail(CLOSED)

    def _on_unknown_sender(self, routing_id: bytes) -> None:
        """Read a message whose routing id belongs to no link. Only a `Hello` is valid."""
        context = self.context
        frame = recv(self.socket, LAST, False)
        if frame.more:
            sockets.read_payload(self.socket)
        if routing_id in self._released:
            return
        try:
            fd, host = frame.get(_SRCFD), frame.get("Peer-Address").removeprefix("::ffff:")
        except zmq.ZMQError:
            context.malformed("an unknown sender", "not ZMTP 3")
            return
        # ZeroMQ reports an end before it reuses the descriptor, so this brings us up to date.
        self._monitor.drain()
        if (connection := self.connections.get(fd)) is None:
            return
        link = AcceptedLink(self, routing_id, connection)
        link.host, link.on_message, link.on_broken = host, self._on_proof, ignore_break
        try:
            if frame.more or len(frame) > limits.MAX_GREETING_BYTES:
                raise Malformed("an oversized greeting")
            hello = decode_link_message(frame.bytes)
            if not isinstance(hello, Hello) or connection not in self._ungreeted:
                raise Malformed("a message before the greeting")
            self._on_hello(link, hello, frame.bytes)
        except OtherVersion:
            link.send_link_message(Reject("another protocol version"))  # its preamble names ours
        except Malformed as error:
            context.malformed(host, error)

    def _on_hello(self, link: AcceptedLink, hello: Hello, raw: bytes) -> None:
        context = self.context
        if hello.expected not in (None, context.identity.peer_id):
            link.send_link_message(Reject("another peer listens there now", other_peer=True))
        elif (revocation := context.revocation_of(hello.card.certificate)) is not None:
            context.counters.denied += 1
            link.send_link_message(Revoked(revocation))
        elif not self._greetings.allows():
            context.counters.throttled += 1
            link.send_link_message(Reject("the peer gets too many greetings; try again shortly"))
        elif context.descriptor_shortage(descriptor_budget.FOR_PROGRAM) or (
            hello.lane is Lane.BULK and not self._begin_handover(link.connection)
        ):
            link.send_link_message(
                Reject("that peer is running out of file descriptors; raise its `ulimit -n`")
            )
        else:
            nonce = secrets.token_bytes(16)
            session = Session(context.identity, hello.card, raw, nonce, dialling=False)
            link.lane, link.address = hello.lane, hello.dialled
            link.challenge, link.redialled = (hello, session), hello.expected is not None
            assert link.routing_id is not None
            self._links[link.routing_id] = link
            link.connection.links.append(link)
            link.connection.sent_hello = True
            remote = None if link.descriptor is None else link.descriptor.remote_address()
            seen = None if remote is None else str(remote)
            link.send_link_message(Welcome(context.card(), nonce, session.proof, seen))

    def _on_proof(self, link: Link, header: bytes, payload: memoryview | None) -> None:
        assert isinstance(link, AcceptedLink) and link.challenge is not None
        hello, session = link.challenge
        try:
            message = decode_link_message(header, limits.MAX_GREETING_BYTES)
            if not isinstance(message, Proof) or hello.lane is Lane.BULK:
                raise Malformed("a message before the end of the greeting")
            session.check(message.proof)
        except Malformed as error:
            self.context.malformed(link.host, error)
            link.close()
            link.connection.shut_down()
            return
        link.challenge = None
        link.establish(hello.card, session)
        self._cancel_deadline(link.connection)
        link.connection.cancel_handover()
        self._adopt(link)

    def _begin_handover(self, connection: _Connection) -> bool:
        """Duplicate the descriptor before our `Welcome`, after which ZeroMQ may close its own."""
        with contextlib.suppress(OSError):
            connection.handover = connection.handover or Handover(
                self.context, connection.descriptor
            )
        return connection.handover is not None

    def _await_ticket(self, connection: _Connection, handover: Handover) -> None:
        """ZeroMQ has dropped a bulk connection. The greeting's deadline runs on."""
        greetings = [(link.host, *link.challenge) for link in connection.links if link.challenge]

        def on_ticket(ticket: bytes | None) -> None:
            self._cancel_deadline(connection)
            for host, hello, session in greetings:
                if ticket is not None and hello.lane is Lane.BULK and session.matches(ticket):
                    self._on_handed_over(handover, host, hello, session)
                    return
            if ticket is not None:
                self.context.malformed("an unknown sender", "a ticket that is not this greeting's")
            connection.cancel_handover()

        handover.on_dropped()
        handover.drop_remote_zeromq()
        handover.read_ticket(on_ticket)

    def _on_handed_over(
        self, handover: Handover, host: str, hello: Hello, session: Session
    ) -> None:
        if hello.joins is not None:
            self._join(hello.card.id, hello.joins, handover.take(), session)
            return
        stream = Stream(
            self.context, handover.take(), hello.card, session, handover.round_trip, dialled=False
        )
        stream.host, stream.address = host, hello.dialled
        stream.redialled = hello.expected is not None
        self._adopt(stream)


def _cannot_listen(listen: Address, error: zmq.ZMQError) -> str:
    # ZeroMQ's numbers for these two are not those of the errno module on every system.
    if error.errno == zmq.EADDRINUSE:
        cause = f"port {listen.port} is in use. Stop what holds it, or choose another (0: any)."
    elif error.errno == errno.EACCES:
        cause = f"port {listen.port} needs privileges. Choose one above 1023."
    elif error.errno in (zmq.EADDRNOTAVAIL, errno.ENODEV):
        cause = (
            f"{listen.host} is not an address of this machine. Listen on 0.0.0.0:{listen.port}, "
            "and give a public address as announce."
        )
    else:
        cause = f"{error.strerror}."
    return f"cannot listen on {listen}: {cause}"

"""A link: one connection to a peer, whichever end dialled it."""

from __future__ import annotations

import abc
from collections.abc import Callable

import zmq

from zswarm.net.context import TransportContext
from zswarm.net.descriptors import Descriptor
from zswarm.net.reactor import Source
from zswarm.net.session import Session, Tagger
from zswarm.net.sockets import LAST, MORE, Socket, send, zero_copy_frame
from zswarm.wire.base import Payload
from zswarm.wire.greeting import LinkMessage, encode_link_message
from zswarm.wire.link import Lane
from zswarm.wire.member import Member

CLOSED = "the connection was closed"
NO_PAYLOAD = -1  # the payload size of a message that has none
_ZERO_COPY_FROM = 65536  # smaller payloads are quicker to copy


class Link(abc.ABC):
    """What `Dealer` and `AcceptedLink` have in common: sending, and reporting a break.

    Its owner sets `on_message` and `on_broken`: `ConnectAttempt` or `Listener` during the greeting,
    and `ConnectionPool` afterwards.
    """

    member: Member  # known once greeted
    on_message: Callable[[Link, bytes, zmq.Frame | None], None]
    on_broken: Callable[[Link, str], None]

    def __init__(
        self, context: TransportContext, sock: Socket, source: Source, routing_id: bytes | None
    ) -> None:
        self.context = context
        self.socket = sock
        self.source = source
        self.routing_id = routing_id  # None if we dialled it
        self.open = True
        self.peer = ""
        self.lane = Lane.CONTROL
        self.address = ""  # the listener's, as the dialler knew it
        self.host = ""  # the IP address of the other end
        self.inspected = False  # `InterfaceWatcher` has read the IP address of our end
        self.descriptor: Descriptor | None = None
        self.since = 0.0  # when the greeting ended
        self.redialled = False  # the dialler had no link to us on this lane
        self.sent = self.received = 0
        self.activity, self.quiet_sweeps = 0, 0  # how `ConnectionPool` tells that it is idle
        self.send_tagger: Tagger | None = None
        self.receive_tagger: Tagger | None = None

    def establish(self, member: Member, session: Session) -> None:
        """End the greeting. With a secret, every header from here on carries a tag."""
        self.member, self.peer = member, member.id
        self.since = self.context.reactor.now()
        self.sent = self.received = 0
        if self.context.secret is not None:
            self.send_tagger, self.receive_tagger = session.sending, session.receiving

    def send(self, header: bytes, payload: Payload = None, size: int = NO_PAYLOAD) -> None:
        """Never blocks. If the message cannot be queued, the link breaks."""
        if not self.open:
            return
        if self.send_tagger is not None:
            header += self.send_tagger.tag(header, size)
        sock, context = self.socket, self.context
        counters = context.counters
        context.reactor.touched.add(self.source)
        try:
            if size >= _ZERO_COPY_FROM:
                # This can fail, so it comes before the first frame: a message is all or nothing.
                payload = zero_copy_frame(payload)
            if self.routing_id is not None:
                send(sock, self.routing_id, MORE)
            if payload is None:
                send(sock, header, LAST)
            else:
                send(sock, header, MORE)
                send(sock, payload, LAST)
                counters.bytes_sent += size
        except zmq.ZMQError as error:
            self.unwritable(full=error.errno == zmq.EAGAIN)
            return
        self.sent += 1
        counters.messages_sent += 1
        counters.bytes_sent += len(header)

    def send_link_message(self, message: LinkMessage) -> None:
        self.send(encode_link_message(message))

    def unwritable(self, full: bool) -> None:
        """ZeroMQ refused a message, because its queue is `full` or the connection is gone."""
        self.fail("the peer has stopped reading its messages" if full else CLOSED)

    def fail(self, reason: str) -> None:
        """Close, and report that to the owner."""
        if self.open:
            self.close()
            self.on_broken(self, reason)

    @abc.abstractmethod
    def close(self, linger: float = 0.0) -> None:
        """Close without a report. What is not out after `linger` seconds is dropped."""


def ignore_break(link: Link, reason: str) -> None:
    """The `on_broken` of a connection that nobody relies on yet."""

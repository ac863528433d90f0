"""A connection that ZeroMQ carries: a control link, or any connection during its greeting."""

from __future__ import annotations

import zmq

from zswarm.net.context import TransportContext
from zswarm.net.link import ALTERED, CLOSED, NOT_READING, Link
from zswarm.net.reactor import Source
from zswarm.net.session import Session
from zswarm.net.sockets import (
    LAST,
    MORE,
    RCVMORE,
    Socket,
    option,
    read_payload,
    recv,
    send,
    zero_copy_frame,
)
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.frames import NO_PAYLOAD
from zswarm.wire.member import Member

_ZERO_COPY_FROM = 65536  # smaller payloads are quicker to copy
# ZeroMQ leaves frames up to this size unaligned, inside a read buffer that they keep alive.
_SMALL_FRAME = 8192


class ZmqLink(Link):
    """What `Dealer` and `AcceptedLink` have in common: sending, receiving and sealing."""

    def __init__(
        self, context: TransportContext, sock: Socket, source: Source, routing_id: bytes | None
    ) -> None:
        super().__init__(context, dialled=routing_id is None)
        self.socket = sock
        self.source = source
        self.routing_id = routing_id
        self._session: Session | None = None  # if messages are sealed

    def establish(self, member: Member, session: Session) -> None:
        """End the greeting. With a secret, every message from here on is sealed."""
        self.greeted(member)
        if self.context.secret is not None:
            self._session = session

    def send(self, header: bytes, payload: Payload = None, size: int = NO_PAYLOAD) -> None:
        if not self.open:
            return
        sock, context, nbytes = self.socket, self.context, len(header) + max(size, 0)
        if self._session is not None:
            header, payload = self._session.sending.seal(header, payload)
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
        except zmq.ZMQError as error:
            self.unwritable(full=error.errno == zmq.EAGAIN)
            return
        self.sent += 1
        context.counters.messages_sent += 1
        context.counters.bytes_sent += nbytes

    def receive(self) -> None:
        """Read the message that is next on the socket, and pass it to `on_message`."""
        header, payload = recv(self.socket, LAST), None
        if option(self.socket, RCVMORE):
            if (frame := read_payload(self.socket)) is None:
                self.context.malformed(self.host, "too many frames")
                return
            payload = memoryview(frame if len(frame) > _SMALL_FRAME else bytearray(frame))  # type: ignore
        if self._session is not None:
            try:
                header, payload = self._session.receiving.open(header, payload)
            except Malformed as error:
                self.context.malformed(self.peer, error)
                self.fail(ALTERED)
                return
        self.on_message(self, header, payload)

    def unwritable(self, full: bool) -> None:
        """ZeroMQ refused a message, because its queue is `full` or the connection is gone."""
        self.fail(NOT_READING if full else CLOSED)

"""Adds connections to the streams that want more. Only the end that dialled a stream can."""

from __future__ import annotations

import socket

from zswarm import system
from zswarm.net import descriptor_budget
from zswarm.net.connect import ConnectAttempt
from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.dial import Dial, Failures, dialable
from zswarm.net.link import Link
from zswarm.net.session import Session
from zswarm.net.stream.stream import Stream
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.greeting import AddConnections
from zswarm.wire.link import Lane

_DESCRIPTORS_A_DIAL = 8
_DESCRIPTORS_LEFT = 4 * descriptor_budget.TO_DIAL  # for links, which matter more than speed


class StreamJoiner:
    """Dials further connections, and puts those that the `Listener` has accepted in their stream.

    A dial that fails before its greeting has ended is not reported: the stream goes on with what
    it has. Later than that it is one of the stream's connections, whose end breaks the stream.
    """

    def __init__(self, context: TransportContext, pool: ConnectionPool) -> None:
        self._context, self._pool = context, pool
        self._dials: dict[Link, set[Dial]] = {}
        pool.on_adopted.append(self._on_adopted)
        pool.on_removed.append(self._on_removed)

    def on_add_connections(self, link: Link, message: AddConnections, payload: Payload) -> None:
        if not (isinstance(link, Stream) and link.dialled) or link.punched:
            raise Malformed("a request for connections to the end that cannot dial them")
        self._grow(link, message.total)

    def on_accepted(self, peer: str, name: bytes, sock: socket.socket, session: Session) -> None:
        for link in self._pool.links.get(peer, ()):
            if (
                isinstance(link, Stream)
                and link.name == name
                and not link.dialled
                and len(link.connections) < limits.MAX_STREAM_CONNECTIONS
            ):
                link.add_connection(sock, session)
                return
        self._context.close_socket(sock)

    def close(self) -> None:
        for link in list(self._dials):
            self._on_removed(link)

    def _on_adopted(self, link: Link) -> None:
        if isinstance(link, Stream):
            link.on_shortage = self._grow

    def _on_removed(self, link: Link) -> None:
        for dial in self._dials.pop(link, ()):
            dial.cancel()

    def _grow(self, stream: Stream, total: int) -> None:
        if not stream.dialled:
            stream.send_link_message(AddConnections(total))
            return
        dials = self._dials.setdefault(stream, set())
        count = total - len(stream.connections) - len(dials)
        # A connection takes one descriptor in the end, but several while it is dialled.
        while count > 0 and not system.has_free_descriptors(
            _DESCRIPTORS_LEFT + count * _DESCRIPTORS_A_DIAL
        ):
            count //= 2
        for _ in range(count):
            self._dial(stream, dials)

    def _dial(self, stream: Stream, dials: set[Dial]) -> None:
        def on_success(attempt: ConnectAttempt) -> None:
            dials.remove(dial)
            stream.add_connection(*attempt.accept_connection())

        def on_failure(failures: Failures) -> None:
            dials.remove(dial)

        [address] = dialable([stream.address])
        dial = Dial(
            self._context,
            [Address(stream.host, address.port)],
            Lane.BULK,
            stream.peer,
            on_success,
            on_failure,
            timeout=self._context.dial_timeout,
            joins=stream.name,
        )
        dials.add(dial)

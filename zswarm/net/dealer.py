"""A connection that this peer dialled: one DEALER socket."""

from __future__ import annotations

import secrets
import socket

import zmq

from zswarm.net import sockets
from zswarm.net.context import TransportContext
from zswarm.net.descriptors import Descriptor
from zswarm.net.link import CLOSED
from zswarm.net.sockets import BATCH, EVENTS, POLLIN, Monitor, option
from zswarm.net.zmq_link import ZmqLink
from zswarm.wire.address import Address
from zswarm.wire.link import Lane

_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_WATCHED = _ENDED | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
# We close the socket long before it reconnects. Turning reconnection off instead would make
# ZeroMQ discard the messages that arrived just before the connection ended.
_NEVER_MS = 10**9


class Dealer(ZmqLink):
    """Made by `ConnectAttempt`. It never reconnects: when its connection ends, it breaks."""

    def __init__(
        self, context: TransportContext, target: Address, lane: Lane, source: Address | None = None
    ) -> None:
        """Start to connect, from `source` if that is given.

        Raises `ZMQError` or `OSError` if file descriptors have run out.
        """
        sock = sockets.open_socket(context.zmq_context, zmq.DEALER, ":" in target.host)
        try:
            self._monitor = Monitor(context.reactor, sock, _WATCHED, self._on_event)
        except zmq.ZMQError:
            sock.close()
            raise
        super().__init__(
            context, sock, sockets.watch(context.reactor, sock, self._drain, lane), None
        )
        self.lane, self.host = lane, target.host
        self.connected = self.speaks_zmtp = False
        sock.set(zmq.RECONNECT_IVL, _NEVER_MS)
        sock.set(zmq.ROUTING_ID, b"z" + secrets.token_bytes(16))  # so nobody can guess and take it
        if (secret := context.secret) is not None:
            sock.set(zmq.CURVE_SERVERKEY, secret.server_public)
            sock.set(zmq.CURVE_PUBLICKEY, secret.client_public)
            sock.set(zmq.CURVE_SECRETKEY, secret.client_private)
        try:
            socket.socket().close()  # ZeroMQ would not say so if it lacked this last descriptor
            remote = str(target).removeprefix("tcp://")
            sock.connect(str(target) if source is None else f"{source};{remote}")
        except (zmq.ZMQError, OSError):
            self.close()
            raise

    def read_events(self) -> None:
        """Bring `descriptor` up to date. The link may turn out to have broken."""
        self._monitor.drain()

    def close(self, linger: float = 0.0) -> None:
        if linger:
            self.read_events()  # there is no point in lingering on a dead connection
        if self.open:
            self.open = False
            self._monitor.close()
            self.context.reactor.unwatch(self.source)
            self.socket.close(int(linger * 1000))

    def _drain(self) -> bool:
        sock, counters = self.socket, self.context.counters
        enough = counters.bytes_received + sockets.BATCH_BYTES
        for _ in range(BATCH):
            if counters.bytes_received >= enough:
                break
            if not (self.open and option(sock, EVENTS) & POLLIN):
                return False
            self.receive()
        return True

    def _on_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_CONNECTED:
            self.connected = True
            self.descriptor = Descriptor.of(value)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.speaks_zmtp = True
        else:
            while self._drain():  # deliver what arrived before reporting the end
                pass
            self.fail(CLOSED)

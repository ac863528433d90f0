"""Takes a greeted TCP connection over from ZeroMQ, so that bulk needs no port of its own.

    dialler                               listener
      Hello           ->
                      <-    Welcome       It has duplicated the connection's descriptor.
      duplicates its own
      `OVERSIZED`     ->                  Its ZeroMQ closes its descriptor; the duplicate stays.
                      <-    `OVERSIZED`   So does the dialler's ZeroMQ, on reading that.
      ticket, frames  ->
                      <-    frames

ZeroMQ has no call to give up one connection, but it drops one that announces a message over its
limit. Each end writes on only once it knows that the other's ZeroMQ has stopped reading, so ZeroMQ
never swallows a byte of the stream.

The ticket is the dialler's proof of this greeting. It fits no other connection, so it works once.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable

from zswarm import system
from zswarm.net.context import TransportContext
from zswarm.net.descriptors import Descriptor
from zswarm.net.reactor import Source

OVERSIZED = b"\x02" + (1 << 40).to_bytes(8, "big")  # in ZMTP, the start of a frame of a terabyte
TICKET_BYTES = 32


class Handover:
    """One end's duplicate of a connection, until `take` passes it on or `cancel` closes it.

    The constructor raises `OSError` if the connection has ended, or if no descriptor is left.
    """

    def __init__(self, context: TransportContext, descriptor: Descriptor | None) -> None:
        if descriptor is None:
            raise ConnectionResetError("the connection has ended")
        self._context = context
        self._socket: socket.socket | None = descriptor.duplicate()
        context.own_sockets.add(self._socket)
        self._source: Source | None = None
        self._ticket = b""
        self._began = context.reactor.now()
        self.round_trip = 0.0

    def drop_remote_zeromq(self) -> None:
        self.write(OVERSIZED)

    def on_dropped(self) -> None:
        """Our own ZeroMQ has let go, one round trip after the duplicate was made."""
        self.round_trip = self._context.reactor.now() - self._began

    def write(self, data: bytes) -> None:
        """A few bytes always fit. If the connection has ended, the next read tells."""
        assert self._socket is not None
        with contextlib.suppress(OSError):
            system.send_pieces(self._socket, [memoryview(data)])

    def read_ticket(self, done: Callable[[bytes | None], None]) -> None:
        """Call `done` with the ticket, or with None if the connection ends first."""
        sock = self._socket
        assert sock is not None

        def read() -> None:
            try:
                data = sock.recv(TICKET_BYTES - len(self._ticket))
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._ticket += data
            if not data or len(self._ticket) == TICKET_BYTES:
                self._stop_reading()
                done(self._ticket if data else None)

        self._source = self._context.reactor.watch(sock.fileno(), read)

    def take(self) -> socket.socket:
        sock, self._socket = self._socket, None
        assert sock is not None
        return sock

    def cancel(self) -> None:
        self._stop_reading()
        if self._socket is not None:
            self._context.close_socket(self.take())

    def _stop_reading(self) -> None:
        if self._source is not None:
            self._context.reactor.unwatch(self._source)
            self._source = None

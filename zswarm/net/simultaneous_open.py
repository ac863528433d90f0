"""Opens one TCP connection between two peers that dial each other at the same time.

A NAT lets in what looks like the answer to a connection that has gone out. So the first SYN is
dropped by the far router, but opens the near one, and the other side's SYN then passes both.

Where no NAT lies between the two, a SYN arrives before its target dials, and would be refused. So
the port also accepts connections for these few seconds, from the other's addresses alone.

Several connections may come about. The answerer sends its proof on each. The offerer takes the
first whose proof is right, and sends its own on that one only.
"""

from __future__ import annotations

import contextlib
import functools
import random
import socket
from collections.abc import Callable

from zswarm.net.context import TransportContext
from zswarm.net.outer_port import OuterPort
from zswarm.net.reactor import Source, Timer
from zswarm.net.session import Session
from zswarm.wire.address import Address

# Some routers answer a SYN with a reset. Then the two SYNs must cross on the way, which takes luck.
_REDIAL_SECONDS = 0.01, 0.05
_MOST_SOCKETS = 8


class SimultaneousOpen:
    """Tries until `close`, or until it calls `done` with a connection whose other end is proven.

    The constructor raises `OSError`.
    """

    def __init__(
        self,
        context: TransportContext,
        port: OuterPort,
        targets: list[Address],
        session: Session,
        offerer: bool,
        done: Callable[[socket.socket], None],
    ) -> None:
        self._context, self._port, self._session = context, port, session
        self._offerer, self._done = offerer, done
        self._hosts = {target.host for target in targets}
        self._sockets: dict[socket.socket, Source] = {}
        port.socket.listen(_MOST_SOCKETS)
        self._listening = context.reactor.watch(port.socket.fileno(), self._accept)
        self._dials: dict[Address, Timer] = {}
        for target in targets:
            self._dial_after(0.0, target)

    def close(self) -> None:
        self._context.reactor.unwatch(self._listening)
        for timer in self._dials.values():
            timer.cancel()
        for sock in list(self._sockets):
            self._drop(sock)

    def _dial_after(self, delay: float, target: Address) -> None:
        self._dials[target] = self._context.reactor.call_later(delay, lambda: self._dial(target))

    def _dial(self, target: Address) -> None:
        sock = None
        try:
            sock = self._port.bind(self._port.inner.port)
            with contextlib.suppress(BlockingIOError):
                sock.connect((target.host, target.port))
        except OSError:
            if sock is not None:
                self._context.close_socket(sock)
            self._dial_after(random.uniform(*_REDIAL_SECONDS), target)
            return
        on_dialled = functools.partial(self._on_dialled, sock, target)
        self._sockets[sock] = self._context.reactor.watch(sock.fileno(), on_dialled, writing=True)

    def _on_dialled(self, sock: socket.socket, target: Address) -> None:
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._drop(sock)
            self._dial_after(random.uniform(*_REDIAL_SECONDS), target)
        else:
            self._context.reactor.unwatch(self._sockets.pop(sock))
            self._on_connected(sock)

    def _accept(self) -> None:
        try:
            sock, (host, *_) = self._port.socket.accept()
        except BlockingIOError:
            return
        except OSError:  # out of descriptors, say: the socket would stay readable for ever
            self._context.reactor.unwatch(self._listening)
            return
        if host not in self._hosts or len(self._sockets) >= _MOST_SOCKETS:
            sock.close()
            return
        self._context.own_sockets.add(sock)
        sock.setblocking(False)
        self._on_connected(sock)

    def _on_connected(self, sock: socket.socket) -> None:
        read = functools.partial(self._read_proof, sock, bytearray())
        self._sockets[sock] = self._context.reactor.watch(sock.fileno(), read)
        with contextlib.suppress(OSError):  # if it has ended, the next read tells
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._offerer:
            self._send_proof(sock)

    def _send_proof(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # a few bytes always fit
            sock.send(self._session.proof)

    def _read_proof(self, sock: socket.socket, proof: bytearray) -> None:
        size = len(self._session.proof)
        try:
            data = sock.recv(size - len(proof))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        proof += data
        if data and len(proof) < size:
            return
        if not self._session.matches(bytes(proof)):
            self._drop(sock)
            return
        if self._offerer:
            self._send_proof(sock)
        self._context.reactor.unwatch(self._sockets.pop(sock))
        self.close()
        self._done(sock)

    def _drop(self, sock: socket.socket) -> None:
        self._context.reactor.unwatch(self._sockets.pop(sock))
        self._context.close_socket(sock)

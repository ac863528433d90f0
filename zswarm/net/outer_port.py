"""Sets a TCP port aside, and asks listeners how it looks from beyond this machine's NAT."""

from __future__ import annotations

import socket
from collections.abc import Callable

from zswarm import system
from zswarm.net.connect import ConnectAttempt, ConnectFailure
from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.dial import dialable
from zswarm.net.link import Link
from zswarm.wire.address import WILDCARD, Address
from zswarm.wire.link import Lane


def links_to_listeners(pool: ConnectionPool) -> list[Link]:
    """The control links that we dialled, those most likely to cross our NAT first."""

    def nearness(link: Link) -> tuple[bool, bool, bool]:
        ip = Address(link.host, 0).ip
        assert ip is not None
        return ip.is_loopback, ip.is_private, ip.version == 6

    dialled = [link for link in pool.chosen[Lane.CONTROL].values() if link.dialled]
    return sorted(dialled, key=nearness)


class OuterPort:
    """One local port, from which each of `links`' listeners is greeted once more.

    A NAT has a mapping for each port, so the address of another connection would tell nothing. The
    greetings are left unfinished and open until `close`, which keeps the mapping alive.

    `done` is called once, never from the constructor: with an empty string when `seen` is whole, or
    else with the reason. There is no deadline. The constructor raises `OSError`.

    Attributes:
        socket: It holds the port, and may be made to listen.
        inner: The port, at the address of this machine that leads to the first listener.
        seen: The address at which each listener sees it.
    """

    def __init__(
        self, context: TransportContext, links: list[Link], done: Callable[[str], None]
    ) -> None:
        descriptor = links[0].descriptor if links else None
        local = None if descriptor is None else descriptor.local_address()
        if local is None:
            raise ConnectionError("this peer has no connection to a listener")
        self._context, self._done = context, done
        self._family = socket.AF_INET6 if ":" in local.host else socket.AF_INET
        self.socket = self.bind(0)
        self.inner = Address(local.host, self.socket.getsockname()[1])
        self.seen: list[Address] = []
        self._attempts = [
            ConnectAttempt(
                context,
                dialable([link.address])[0],
                link.host,
                Lane.CONTROL,
                link.peer,
                None,
                self._on_greeted,
                source=self.inner,
            )
            for link in links
            if (":" in link.host) == (":" in local.host)
        ]

    def bind(self, port: int) -> socket.socket:
        """A non-blocking socket on a port that others may share. Close it through the context."""
        sock = socket.socket(self._family)
        self._context.own_sockets.add(sock)
        try:
            sock.setblocking(False)
            system.bind_shared(sock, "::" if self._family == socket.AF_INET6 else WILDCARD, port)
        except OSError:
            self._context.close_socket(sock)
            raise
        return sock

    def close(self) -> None:
        for attempt in self._attempts:
            attempt.close()
        self._context.close_socket(self.socket)

    def _on_greeted(self, attempt: ConnectAttempt, failure: ConnectFailure | None) -> None:
        seen = [] if failure else [at for at in dialable([attempt.seen]) if at.ip is not None]
        if not seen:
            self.close()
            reason = failure.reason if failure else "it did not say what it sees"
            self._done(f"{attempt.address}: {reason}")
            return
        attempt.leave_open()
        self.seen += seen
        if len(self.seen) == len(self._attempts):
            self._done("")

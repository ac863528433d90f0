"""Reaches the TCP sockets inside ZeroMQ, which has no call to drop one accepted connection.

ZeroMQ may close a descriptor at any moment, and its number may then belong to anything. So we
only ever act on a duplicate, and only after checking that it is the same socket.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zswarm import system
from zswarm.wire.address import Address


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A TCP socket that ZeroMQ owns. `identity` tells it from a later one with its number."""

    number: int
    identity: object

    @classmethod
    def of(cls, number: int) -> Descriptor | None:
        """The socket that has this number now. None if there is none."""
        identity = system.socket_identity(number)
        return None if identity is None else cls(number, identity)

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[socket.socket]:
        with system.duplicate_socket(self.number) as sock:
            if system.socket_identity(sock.fileno()) != self.identity:
                raise OSError("the socket is closed")
            yield sock

    def duplicate(self) -> socket.socket:
        """A non-blocking socket of our own on this connection. Raises `OSError`."""
        with self._borrow() as borrowed:
            sock = socket.socket(fileno=borrowed.detach())
        sock.setblocking(False)
        return sock

    def local_address(self) -> Address | None:
        return self._address(socket.socket.getsockname)

    def remote_address(self) -> Address | None:
        return self._address(socket.socket.getpeername)

    def _address(self, read: Callable[[socket.socket], object]) -> Address | None:
        with contextlib.suppress(OSError), self._borrow() as sock:
            if isinstance(name := read(sock), tuple):
                return Address(name[0].removeprefix("::ffff:"), name[1])
        return None

    def bytes_received(self) -> int:
        """As the kernel counts them; 0 on a system that does not say."""
        with contextlib.suppress(OSError), self._borrow() as sock:
            if (info := system.tcp_info(sock)) is not None:
                return info.bytes_received
        return 0

    def disown(self) -> None:
        """In a forked child: let go of the parent's socket, but keep its number occupied."""
        if Descriptor.of(self.number) == self:
            with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self.number, inheritable=False)

    def shut_down(self) -> None:
        """End the connection. ZeroMQ then frees what it had queued for it."""
        with contextlib.suppress(OSError), self._borrow() as sock:
            sock.shutdown(socket.SHUT_RDWR)

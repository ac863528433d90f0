"""Reaches the TCP sockets inside ZeroMQ, which has no call to drop one accepted connection.

ZeroMQ may close a descriptor at any moment, and its number may then belong to anything. So we
only ever act on a duplicate, and only after checking that it is the same socket.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from zswarm.wire.address import Address

_TCP_INFO = struct.Struct("=128xQ")  # up to tcpi_bytes_received


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A TCP socket that ZeroMQ owns. The inode tells it from a later one with its number."""

    number: int
    inode: int

    @classmethod
    def of(cls, number: int) -> Descriptor | None:
        """The socket that has this number now. None if there is none."""
        try:
            status = os.fstat(number)
        except OSError:
            return None
        return cls(number, status.st_ino) if stat.S_ISSOCK(status.st_mode) else None

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[socket.socket]:
        copy = os.dup(self.number)
        try:
            if os.fstat(copy).st_ino != self.inode:
                raise OSError("the socket is closed")
            # The flag stops Python from changing the blocking mode, which duplicates share.
            kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
            sock = socket.socket(type=kind, proto=0, fileno=copy)
            try:
                yield sock
            finally:
                sock.detach()
        finally:
            os.close(copy)

    def local_address(self) -> Address | None:
        with contextlib.suppress(OSError), self._borrow() as sock:
            if isinstance(name := sock.getsockname(), tuple):
                return Address(name[0].removeprefix("::ffff:"), name[1])
        return None

    def bytes_received(self) -> int:
        """As the kernel counts them; 0 on a system that does not say."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError, struct.error), self._borrow() as sock:
                info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return int(_TCP_INFO.unpack(info)[0])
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

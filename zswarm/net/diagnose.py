"""Finds out why a dial fails, by a plain TCP connection. ZeroMQ does not tell the cause."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable

from zswarm import system
from zswarm.net.reactor import Reactor, Source, Timer
from zswarm.wire.address import Address

# The start of a ZMTP 3 greeting. The line ends in its padding make text servers show themselves.
_OPENING = b"\xff\r\n\r\n\0\0\0\x01\x7f\x03\x01"
_MECHANISM = slice(12, 32)
_IN_PROGRESS = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)

FOREIGN = "foreign"
HUNG_UP = "hung up"


class DialDiagnosis:
    """Connects and reads the start of the other end's ZeroMQ handshake, for `ConnectAttempt`.

    It calls `done` once, never from the constructor: with an `OSError` if it cannot connect,
    `HUNG_UP` if the other end closes, `FOREIGN` if that is no zswarm peer, or else its security
    mechanism, "NULL" or "CURVE".
    """

    def __init__(
        self, reactor: Reactor, target: Address, done: Callable[[OSError | str], None]
    ) -> None:
        self._reactor, self._done = reactor, done
        self._sock: socket.socket | None = None
        self._source: Source | None = None
        self._timer: Timer | None = None
        self._received = b""
        try:
            self._sock = socket.socket(socket.AF_INET6 if ":" in target.host else socket.AF_INET)
            self._sock.setblocking(False)
            code = self._sock.connect_ex((target.host, target.port))
            if code not in _IN_PROGRESS:
                raise OSError(code, errno.errorcode.get(code, ""))
        except OSError as error:
            failure = error
            self._timer = reactor.call_later(0, lambda: self._finish(failure))
        else:
            self._source = reactor.watch(self._sock.fileno(), self._connected, writing=True)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._source is not None:
            self._reactor.unwatch(self._source)
        if self._sock is not None:
            self._sock.close()
        self._source = self._sock = None

    def _connected(self) -> None:
        assert self._sock is not None and self._source is not None
        try:
            system.check_connected(self._sock)
            self._sock.send(_OPENING)
        except (ConnectionResetError, BrokenPipeError):
            self._finish(HUNG_UP)
        except OSError as error:
            self._finish(error)
        else:
            self._reactor.unwatch(self._source)
            self._source = self._reactor.watch(self._sock.fileno(), self._read)

    def _read(self) -> None:
        assert self._sock is not None
        try:
            data = self._sock.recv(64)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._received += data
        if not data:
            self._finish(HUNG_UP)
        elif self._received[0] != 0xFF or self._received[9:10] not in (b"", b"\x7f"):
            self._finish(FOREIGN)
        elif len(self._received) >= _MECHANISM.stop:
            mechanism = self._received[_MECHANISM].rstrip(b"\0")
            self._finish(mechanism.decode() if mechanism in (b"NULL", b"CURVE") else FOREIGN)

    def _finish(self, finding: OSError | str) -> None:
        self.close()
        self._done(finding)

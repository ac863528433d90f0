"""One TCP socket of a stream: moves bytes between it and the stream's frames."""

from __future__ import annotations

import contextlib
import socket
from typing import Protocol

from zswarm import system
from zswarm.net.context import TransportContext
from zswarm.net.link import ALTERED, CLOSED
from zswarm.net.reactor import READ, WRITE
from zswarm.net.session import Session
from zswarm.net.stream.receiving import FrameReader, Reassembler
from zswarm.net.stream.sending import FrameWriter, Outbox
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.link import Lane

_TURN_BYTES = 2 * limits.MIB  # each way, before other sockets get their turn
_WAKE_BYTES = 512 * limits.KIB  # within a longer body, the I/O thread sleeps until so many are here
_WAKE_STEP = 4 * limits.KIB


class Owner(Protocol):
    """What a connection needs of its `Stream`."""

    context: TransportContext
    peer: str
    outbox: Outbox
    messages: Reassembler
    takes_turns: bool  # several connections take frames from `outbox`

    def deliver(self) -> None: ...
    def on_paused(self) -> None: ...
    def on_written(self, count: int) -> None: ...
    def on_ended(self, reason: str) -> None: ...


class StreamConnection:
    """It reads whenever there is input, and writes whenever it `sends` and its socket has room."""

    def __init__(self, owner: Owner, sock: socket.socket, session: Session) -> None:
        sealed = owner.context.secret is not None
        self._owner, self._reactor = owner, owner.context.reactor
        self._reader = FrameReader(owner.messages, session.receiving if sealed else None)
        self._writer = FrameWriter(session.sending if sealed else None)
        self._source = self._reactor.watch(
            sock.fileno(), self._drain, rank=Lane.BULK, pending=self._can_write
        )
        self._open, self._full, self._writable = True, False, True
        self._wakes_from = 1
        self.socket = sock
        self.sends = True
        self.bytes_received = 0
        self.has_bbr = system.use_bbr(sock)

    @property
    def paused(self) -> bool:
        """It reads nothing, not even its own end, until the `Reassembler` has room."""
        return self._reader.paused

    def wake(self) -> None:
        """The outbox has something new. It is written in the reactor's next turn."""
        self._reactor.touched.add(self._source)

    def resume(self) -> None:
        """Read on, if it was waiting for room in the stream's `Reassembler`."""
        if self._open and self._reader.paused and self._parse(0):
            self._update_events()

    def flush(self) -> None:
        """Write what the socket takes at once."""
        self._write()

    def close(self) -> None:
        self._open = False
        self._reactor.unwatch(self._source)
        with contextlib.suppress(OSError):  # a child that a C library forked may hold a copy
            self.socket.shutdown(socket.SHUT_RDWR)
        self._owner.context.close_socket(self.socket)
        self._reader = FrameReader(Reassembler(), None)
        self._writer = FrameWriter(None)

    def _can_write(self) -> bool:
        waiting = bool(self._writer.pieces) or (self.sends and len(self._owner.outbox) > 0)
        return waiting and self._writable and self._open and not self._full

    def _drain(self) -> bool:
        ready, self._source.ready = self._source.ready, 0
        if ready & WRITE:
            self._full = False
        if ready & READ:
            self._read()
        self._write()
        if self._open:
            self._update_events()
        return self._can_write()

    def _update_events(self) -> None:
        reader = self._reader
        self._reactor.wait_for(
            self._source, (0 if reader.paused else READ) | (WRITE if self._full else 0)
        )
        if reader.paused:
            self._owner.on_paused()
        # On a slow link each packet would wake this thread, and take the GIL from the trainer.
        wakes_from = min(reader.needed - reader.needed % _WAKE_STEP, _WAKE_BYTES) or 1
        if wakes_from != self._wakes_from:
            self._wakes_from = wakes_from
            system.wake_from(self.socket, wakes_from)

    def _read(self) -> None:
        left = _TURN_BYTES
        while self._open and left > 0 and not self._reader.paused:
            room = self._reader.room()
            try:
                count = self.socket.recv_into(room)
            except BlockingIOError:
                return
            except OSError:
                count = 0
            if not count:
                self._owner.on_ended(CLOSED)
                return
            self.bytes_received += count
            # Short reads are charged more, so that a flood of tiny messages ends its turn too.
            left = left - max(count, _TURN_BYTES // 32) if count == len(room) else 0
            del room  # it may be part of a payload, whose buffer is reused once nothing holds it
            if self._parse(count):
                self._owner.deliver()

    def _parse(self, count: int) -> bool:
        try:
            self._reader.received(count)
        except Malformed as error:
            self._owner.context.malformed(self._owner.peer, error)
            self._owner.on_ended(ALTERED)
        return self._open

    def _write(self) -> None:
        owner, writer, left = self._owner, self._writer, _TURN_BYTES
        while left > 0 and self._can_write():
            if not writer.pieces:
                writer.load(owner.outbox.take(owner.outbox.piece))
            try:
                count = system.send_pieces(self.socket, writer.pieces)
            except BlockingIOError:
                self._full = True
                return
            except OSError:  # what arrived before is still read, and then the end is reported
                self._writable = False
                with contextlib.suppress(OSError):  # after ENOBUFS, say, it would not end by itself
                    self.socket.shutdown(socket.SHUT_WR)
                return
            writer.sent(count)
            owner.on_written(count)
            left = 0 if owner.takes_turns else left - count

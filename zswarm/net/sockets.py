"""Opens ZeroMQ sockets with zswarm's limits, and connects them to the reactor."""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Callable
from typing import Any

import zmq
import zmq.backend
import zmq.utils.garbage  # now, so that its exit handler runs after those that close our sockets

from zswarm import system
from zswarm.net import descriptor_budget
from zswarm.net.reactor import Reactor, Source
from zswarm.wire import limits
from zswarm.wire.base import Payload

# The hot path calls the backend with plain ints: pyzmq's wrappers and flags cost more than a send.
_backend: Any = zmq.backend.Socket
_frame: Any = zmq.backend.Frame
send, recv, option = _backend.send, _backend.recv, _backend.get
EVENTS, RCVMORE, POLLIN = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN)
LAST, MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

BATCH = 32  # messages from one socket before the others get their turn
BATCH_BYTES = 1024 * 1024  # a batch also ends after so many bytes
MONITOR_RANK = 2  # after both lanes

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

_EVENT = struct.Struct("=HI")
_names = itertools.count()
_zero_copy_lock = threading.Lock()


def open_socket(context: Context, kind: int, ipv6: bool) -> Socket:
    sock = context.socket(kind)
    sock.set(zmq.LINGER, 0)
    sock.set(zmq.IPV6, ipv6)
    sock.set(zmq.SNDHWM, limits.MAX_UNSENT_MESSAGES)
    sock.set(zmq.RCVHWM, limits.MAX_UNREAD_MESSAGES)
    sock.set(zmq.MAXMSGSIZE, limits.MAX_WIRE_PAYLOAD_BYTES + 64)  # our tag and CURVE add 49 bytes
    sock.set(zmq.HANDSHAKE_IVL, int(limits.MAX_GREETING_SECONDS * 1000))
    # Keeps a router's mapping for a quiet link, and ends links to machines that have vanished.
    sock.set(zmq.TCP_KEEPALIVE, 1)
    sock.set(zmq.TCP_KEEPALIVE_IDLE, 25)
    sock.set(zmq.TCP_KEEPALIVE_INTVL, 15)
    return sock


def zero_copy_frame(payload: Payload) -> object:
    """A frame that refers to the payload instead of copying it, or else the payload itself."""
    # pyzmq sets up the return of such frames on first use, and not safely from two threads.
    with _zero_copy_lock:
        # That set-up starts a context, which aborts the process if it finds no descriptors.
        if not zmq.utils.garbage.gc.is_alive() and descriptor_budget.shortage():
            return payload
        return _frame(payload, copy=False)


def _renew_lock() -> None:
    global _zero_copy_lock
    _zero_copy_lock = threading.Lock()


system.after_fork_in_child(_renew_lock)


def watch(reactor: Reactor, sock: Socket, drain: Callable[[], bool | None], rank: int) -> Source:
    """Have the reactor call `drain` when the socket has input. A lower `rank` goes first."""
    fd = option(sock, zmq.FD)
    return reactor.watch(fd, drain, rank=rank, pending=lambda: option(sock, EVENTS) & POLLIN)


def read_payload(sock: Socket) -> zmq.Frame | None:
    """Read the rest of a message whose header had more. None if that is not a single frame."""
    frame: zmq.Frame = recv(sock, LAST, False)
    if not frame.more:
        return frame
    while recv(sock, LAST, False).more:
        pass
    return None


class Monitor:
    """Calls `report(event, descriptor)` as a socket's connections come and go.

    Make it before the socket binds or connects, or the first events are lost.
    """

    def __init__(
        self, reactor: Reactor, sock: Socket, events: int, report: Callable[[int, int], None]
    ) -> None:
        self._reactor, self._watched, self._report = reactor, sock, report
        name = f"inproc://monitor-{next(_names)}"
        self._reader = sock.context.socket(zmq.PAIR)
        try:
            self._reader.set(zmq.RCVHWM, 0)  # a full monitor would block the whole context
            self._reader.connect(name)
            sock.monitor(name, events)
        except zmq.ZMQError:
            self._reader.close(0)
            raise
        self._open = True
        self._source = watch(reactor, self._reader, self.drain, MONITOR_RANK)

    def drain(self) -> None:
        while self._open and option(self._reader, EVENTS) & POLLIN:
            event, value = _EVENT.unpack(recv(self._reader))
            recv(self._reader)
            self._report(event, value)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._watched.monitor(None, 0)  # first: a monitor without a reader blocks too
            self._reactor.unwatch(self._source)
            self._reader.close(0)

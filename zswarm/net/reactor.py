"""The event loop of a swarm's I/O thread: ready sockets, calls from other threads, and timers.

It waits on the sockets' descriptors rather than in `zmq.Poller`, which makes system calls for every
socket on every turn, ready or not. A ZeroMQ descriptor only signals changes, and any operation on
the socket may swallow the signal. So whoever sends on a socket adds its `Source` to `touched`, and
the loop asks those for input before it sleeps.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import operator
import os
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from zswarm import system

logger = logging.getLogger("zswarm.net")

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_RANK = operator.attrgetter("rank")
_LONGEST_SLEEP = 3600.0


class Timer:
    """A scheduled call. `fn` is None once it has run or has been cancelled."""

    __slots__ = ("fn",)

    def __init__(self, fn: Callable[[], object]) -> None:
        self.fn: Callable[[], object] | None = fn

    def cancel(self) -> None:
        self.fn = None


class Source:
    """A watched descriptor. `drain` handles a bounded batch and says whether more is left."""

    __slots__ = ("drain", "events", "fd", "pending", "rank", "ready")

    def __init__(
        self, fd: int, drain: Callable[[], bool | None], rank: int, pending: Callable[[], object]
    ) -> None:
        self.fd = fd
        self.drain = drain
        self.rank = rank  # lower goes first
        self.pending = pending  # whether there is input, asked after `touched`
        self.events = 0  # what it waits for: `READ`, `WRITE`, both or neither
        self.ready = 0  # what has come of that. Only a `drain` that looks at it clears it.


def _nothing() -> None:
    return None


class _Waker:
    """A socket pair by which other threads end the reactor's sleep.

    The sockets close with the last reference to this object. So a thread inside `wake` never
    writes to a descriptor that has been reused, and needs no lock for that. A lock would deadlock
    a signal handler that interrupts `wake` and then waits for the I/O thread.
    """

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        for end in (self.reader, self._writer):
            end.setblocking(False)
            weakref.finalize(self, end.close).atexit = False

    def wake(self) -> None:
        try:
            self._writer.send(b"\0")
        except OSError:  # the buffer is full, so the reactor will wake anyway
            pass

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.reader.recv(4096)


class Reactor:
    """Owns the I/O thread. `Engine` makes one for each swarm.

    `call`, `wait` and `stop` are for any thread. Timers and `watch` are for the I/O thread, or for
    the time before `start`. Each turn runs the queued calls, then the ready sockets, then the due
    timers. An exception in any of them ends the loop, and goes to `on_crash`.
    """

    now = staticmethod(time.monotonic)

    def __init__(self, name: str, on_crash: Callable[[BaseException], None]) -> None:
        self.touched: set[Source] = set()
        self.turn = 0
        self._on_crash = on_crash
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._calls: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._timers_limit = 256
        self._order = itertools.count()
        self._cleanups: list[Callable[[], None]] = []
        self._asleep = False
        self._stopping = False
        self._selector = system.make_selector()
        self._waker: _Waker | None = _Waker()
        self._waker_source = self.watch(self._waker.reader.fileno(), self._waker.drain)

    def start(self) -> None:
        self._thread.start()

    def on_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def forked(self) -> bool:
        """Whether this is a forked child's copy, which has no thread and must touch nothing."""
        return os.getpid() != self._pid

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def call(self, fn: Callable[[], object]) -> None:
        """Run `fn` on the I/O thread, in the order of these calls. Dropped once stopped.

        It takes no lock, so any thread and any signal handler may call it.
        """
        if not self._stopping:
            self._calls.append(fn)
            if self._asleep:
                self._wake()

    def call_at(self, when: float, fn: Callable[[], object]) -> Timer:
        if len(self._timers) > self._timers_limit:
            self._timers[:] = [entry for entry in self._timers if entry[2].fn is not None]
            heapq.heapify(self._timers)
            self._timers_limit = 2 * len(self._timers) + 256
        timer = Timer(fn)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def call_later(self, delay: float, fn: Callable[[], object]) -> Timer:
        return self.call_at(self.now() + delay, fn)

    def watch(
        self,
        fd: int,
        drain: Callable[[], bool | None],
        *,
        rank: int = 0,
        pending: Callable[[], object] = _nothing,
        writing: bool = False,
    ) -> Source:
        """Call `drain` whenever `fd` is readable, or writable with `writing`. See `Source`."""
        source = Source(fd, drain, rank, pending)
        self.wait_for(source, WRITE if writing else READ)
        self.touched.add(source)
        return source

    def wait_for(self, source: Source, events: int) -> None:
        """Change the events that a watched source waits for."""
        if events == source.events:
            return
        if not events:
            self._selector.unregister(source.fd)
        elif source.events:
            self._selector.modify(source.fd, events, source)
        else:
            self._selector.register(source.fd, events, source)
        source.events = events

    def unwatch(self, source: Source) -> None:
        self.wait_for(source, 0)
        source.drain = source.pending = _nothing

    def at_exit(self, cleanup: Callable[[], None]) -> None:
        """Run `cleanup` when the loop ends, for whatever reason."""
        self._cleanups.append(cleanup)

    def wait(self, timeout: float) -> bool:
        """Wait for the thread to end, and say whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def stop(self) -> None:
        """End the loop after the calls made so far, and join it unless called on it."""
        if self.forked:
            return
        first, self._stopping = not self._stopping, True
        if self._thread.ident is None:
            if first:
                self._clean_up()
        elif not self.on_thread():
            self._wake()
            self._thread.join()

    def _wake(self) -> None:
        # Only the loop clears `_asleep`. If a caller did, and was interrupted before it wrote,
        # later callers would not wake the loop either.
        if (waker := self._waker) is not None and not self.forked:
            waker.wake()

    def _run(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            self._stopping = True
            self._clean_up()
            self._on_crash(error)
        else:
            self._clean_up()

    def _loop(self) -> None:
        calls, timers, touched = self._calls, self._timers, self.touched
        select, now = self._selector.select, self.now
        due: list[Source] = []
        while True:
            while touched:
                source = touched.pop()
                if source not in due and source.pending():
                    due.append(source)
            # Set before `calls` is read, so that a caller either is seen here or wakes us.
            self._asleep = True
            if self._stopping and not calls:
                return
            if due or calls:
                self._asleep = False
                timeout = 0.0
            else:
                timeout = min(timers[0][0] - now(), _LONGEST_SLEEP) if timers else _LONGEST_SLEEP
            ready = select(timeout)
            self._asleep = False
            self.turn += 1
            for key, events in ready:
                key.data.ready |= events
                if key.data not in due:
                    due.append(key.data)
            for _ in range(len(calls)):
                calls.popleft()()
            if due:
                due.sort(key=_RANK)
                due = [source for source in due if source.drain()]
            # After the sockets, so that an answer which is already here beats its deadline.
            if timers and timers[0][0] <= now():
                self._fire_timers()

    def _fire_timers(self) -> None:
        now, expired = self.now(), []
        while self._timers and self._timers[0][0] <= now:
            expired.append(heapq.heappop(self._timers)[2])
        for timer in expired:
            fn, timer.fn = timer.fn, None
            if fn is not None:
                fn()

    def _clean_up(self) -> None:
        while self._cleanups:
            try:
                self._cleanups.pop()()
            except Exception:
                logger.exception("could not close the network cleanly")
        self._calls.clear()
        self._timers.clear()
        self.touched.clear()
        self.unwatch(self._waker_source)
        self._selector.close()
        self._waker = None

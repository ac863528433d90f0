"""Runs one peer's state machines on its I/O thread, and hands their actions to whoever acts."""

from __future__ import annotations

import functools
import logging
import math
import os
import queue
import random
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from zswarm.errors import ZswarmError
from zswarm.net.identity import Identity, verify
from zswarm.net.reactor import Reactor, Timer
from zswarm.net.secret import Secret
from zswarm.net.transport import Transport
from zswarm.protocol.bootstrap import AddressLearned
from zswarm.protocol.peer import LeaveSwarm, Peer, Tick
from zswarm.runtime.thread_pool import Task, ThreadPool
from zswarm.wire.address import Address
from zswarm.wire.link import Connect, Disconnect, Greet, Send
from zswarm.wire.member import Member, Role

logger = logging.getLogger("zswarm")

T = TypeVar("T")
S = TypeVar("S", bound="Service")
_FLUSH_SECONDS = 0.5
_BLOCKING_THREADS = 32
_TICK = Tick()


class Service(Protocol):
    def stop(self, error: BaseException) -> None:
        """The swarm closed or crashed: fail all waiting callers, and free everything."""


class Engine:
    def __init__(
        self,
        *,
        name: str,
        role: Role,
        listen: Address | None,
        announce: Address | None,
        secret: Secret | None,
        shared_memory: bool,
        peer_timeout: float,
    ) -> None:
        identity = Identity()
        self.peer_id = identity.peer_id
        self.peer_timeout = peer_timeout
        self.shared_memory = shared_memory
        self._lock = threading.RLock()
        self._error: ZswarmError | None = None
        self._services: dict[type, Any] = {}
        self._queries: set[queue.SimpleQueue[Any]] = set()
        self._events: deque[object] = deque()
        self._busy = False
        self._timer: Timer | None = None
        self._timer_at = math.inf
        self._follow_dials = announce is None
        self._workers = ThreadPool(
            "zswarm-work", min(os.cpu_count() or 1, 4), self._on_worker_error
        )
        self._callers = ThreadPool("zswarm-call", _BLOCKING_THREADS, self._on_worker_error)
        self._servers = ThreadPool("zswarm-handler", _BLOCKING_THREADS, self._on_worker_error)
        self.reactor = Reactor("zswarm-io", self._on_crash)
        self.transport = Transport(
            self.reactor,
            identity=identity,
            listen=listen,
            announce=announce,
            secret=secret,
            shared_memory=shared_memory,
            peer_timeout=peer_timeout,
            card=lambda: self.peer.view.me,
            directory=lambda peer: self.peer.view.card(peer),
            deliver=self.dispatch,
        )
        address, *alternates = self.transport.addresses or (None,)
        card = Member(self.peer_id, identity.key, name, address, 0, role, tuple(alternates[:8]))
        self.peer: Peer = Peer(
            card,
            peer_timeout=peer_timeout,
            rng=random.Random(),
            now=self.reactor.now(),
            sign=identity.sign,
            verify=verify,
        )
        self._handlers: dict[type, Callable[[Any], object]] = dict.fromkeys(
            (Send, Connect, Disconnect, Greet), self.transport.perform
        )

    def on(self, action: type[T], handler: Callable[[T], object]) -> None:
        """The handler runs on the I/O thread and must not block."""
        self._handlers[action] = handler

    def service(self, cls: Callable[[Engine], S]) -> S:
        """This engine's one instance of `cls`."""
        with self._lock:
            self.check()
            assert isinstance(cls, type)
            if cls not in self._services:
                self._services[cls] = cls(self)
            service: S = self._services[cls]
            return service

    def post(self, event: object) -> None:
        """Hand an event to the machines, from any thread."""
        self.reactor.call(functools.partial(self.dispatch, event))

    def submit(self, task: Task) -> None:
        """Run short arithmetic off the I/O thread."""
        self._workers.submit(task)

    def spawn(self, task: Task) -> None:
        """Run something that may block, such as the end of a step."""
        self._callers.submit(task)

    def serve(self, task: Task) -> None:
        """Run a user's handler. However many of those are stuck, steps still end."""
        self._servers.submit(task)

    def query(self, fn: Callable[[Peer], T]) -> T:
        """Run `fn` on the I/O thread, after all that was posted, and return its value."""
        if self.reactor.on_thread():
            return fn(self.peer)
        # Not a Future: Ctrl-C can leave its lock held, and the I/O thread would wait for that.
        answer: queue.SimpleQueue[list[T]] = queue.SimpleQueue()

        def run() -> None:
            self.peer.advance(self.reactor.now())
            answer.put([fn(self.peer)])

        self.check()  # first without the lock, which a forked child may have inherited held
        try:
            with self._lock:
                self.check()
                self._queries.add(answer)
            self.reactor.call(run)
            if not (values := answer.get()):
                self.check()
            return values[0]
        finally:
            with self._lock:
                self._queries.discard(answer)

    @property
    def running(self) -> bool:
        return self._error is None and not self.reactor.forked

    def check(self) -> None:
        if self.reactor.forked:
            raise ZswarmError("a swarm cannot be used in a forked child: make a new Swarm there")
        if self._error is not None:
            raise ZswarmError(*self._error.args) from self._error.__cause__

    def check_may_block(self, call: str) -> None:
        if self.reactor.on_thread():
            raise ZswarmError(f"{call} would block the I/O thread: call it from another")

    @property
    def has_events(self) -> bool:
        """Whether a `dispatch` from within another has yet to take effect."""
        return bool(self._events)

    def dispatch(self, event: object) -> None:
        """`post`, on the I/O thread. Events that an action's handler causes follow that batch."""
        events = self._events
        events.append(event)
        if self._busy:
            return
        self._busy = True
        peer, handlers, now = self.peer, self._handlers, self.reactor.now
        while events:
            for action in peer.handle(events.popleft(), now()):
                handlers[type(action)](action)
        self._busy = False
        if (wake_at := peer.wake_at) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self.reactor.call_at(wake_at, self._tick), wake_at

    def _tick(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.dispatch(_TICK)
        # The first peer on all interfaces only guessed its address. The first caller knows.
        dialled = self.transport.dialled_as
        if dialled is not None and self._follow_dials and self.peer.joining.joined:
            self._follow_dials = False
            if not self.peer.joining.doors:
                self.dispatch(AddressLearned(dialled))

    def close(self) -> None:
        if self.reactor.forked:
            return
        self.post(LeaveSwarm())
        self.transport.close(_FLUSH_SECONDS)
        self._stop(ZswarmError("this swarm is closed"))
        self._workers.close(timeout=10.0)  # a commit in progress must end whole
        self._callers.close(timeout=0.2)
        self._servers.close(timeout=0.2)

    def _on_worker_error(self, error: BaseException) -> None:
        def crash() -> None:
            raise error

        self.reactor.call(crash)

    def _on_crash(self, cause: BaseException) -> None:
        logger.error("the swarm stopped after an internal error", exc_info=cause)
        error = ZswarmError(
            f"this swarm stopped after an internal error: {cause!r}. "
            "Make a new Swarm, and please report this."
        )
        error.__cause__ = cause
        self._stop(error)

    def _stop(self, error: ZswarmError) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._error = error
            queries, self._queries = self._queries, set()
            services = list(self._services.values())
        for answer in queries:
            answer.put([])
        for service in services:
            service.stop(error)

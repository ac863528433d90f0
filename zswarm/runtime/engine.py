"""The engine: runs one peer's state machines on its I/O thread, and routes their actions."""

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

from zswarm.errors import AuthError, ZswarmError, ZswarmTimeout
from zswarm.net.identity import Identity
from zswarm.net.reactor import Reactor, Timer
from zswarm.net.secret import Secret
from zswarm.net.transport import Transport
from zswarm.protocol.own_address import BecameClient
from zswarm.protocol.peer import LeaveSwarm, Peer, Tick
from zswarm.runtime import signal_safety
from zswarm.runtime.thread_pool import Task, ThreadPool
from zswarm.wire.address import Address
from zswarm.wire.link import Connect, Disconnect, Expel, Greet, PreparePunch, Punch, Send
from zswarm.wire.member import Member, Role

logger = logging.getLogger("zswarm")

T = TypeVar("T")
S = TypeVar("S", bound="Service")
_FLUSH_SECONDS = 0.5
_BLOCKING_THREADS = 32
_TICK = Tick()


class Service(Protocol):
    """A part of the runtime of which each swarm has one instance. See `Engine.service`."""

    def stop(self, error: BaseException) -> None:
        """The swarm closed or crashed: fail all waiting callers, and free everything."""


def _warn_of_client_mode(action: BecameClient) -> None:
    logger.warning(
        "this machine's address has changed, and other peers cannot reach this one (%s), "
        "so it goes on as a client.",
        action.reason,
    )


class Engine:
    """Connects one peer's state machines to the network, to timers and to threads.

    Each `Swarm` owns one. Events reach the machines (`Peer`) through `post` from any thread, or
    through `dispatch` on the I/O thread. Each action that the machines return goes to the handler
    registered for its type with `on`. Only the I/O thread touches the machines; other threads read
    them with `query`.

    Work that must not hold up the I/O thread goes to one of three pools: `submit` for arithmetic,
    `spawn` for zswarm's own blocking work, and `serve` for users' handlers. An exception that
    escapes a task or an action's handler is a bug: it stops the swarm, and every waiting caller
    gets it. An `AuthError` does the same, but is how a revoked peer is meant to stop.
    """

    def __init__(
        self,
        *,
        name: str,
        role: Role,
        listen: Address | None,
        announce: Address | None,
        port_mapping: bool,
        hole_punching: bool,
        secret: Secret | None,
        shared_memory: bool,
        peer_timeout: float,
    ) -> None:
        identity = Identity(None if secret is None else secret.invitation)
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
        self._compute_pool = ThreadPool(
            "zswarm-work", min(os.cpu_count() or 1, 4), self._on_worker_error
        )
        self._blocking_pool = ThreadPool("zswarm-call", _BLOCKING_THREADS, self._on_worker_error)
        self._handler_pool = ThreadPool("zswarm-handler", _BLOCKING_THREADS, self._on_worker_error)
        self.reactor = Reactor("zswarm-io", self._on_crash)
        self.transport = Transport(
            self.reactor,
            identity=identity,
            listen=listen,
            announce=announce,
            port_mapping=port_mapping,
            secret=secret,
            shared_memory=shared_memory,
            peer_timeout=peer_timeout,
            card=lambda: self.peer.view.me,
            directory=lambda peer: self.peer.view.card(peer),
            deliver=self.dispatch,
            revoked=lambda: self.peer.view.revoked,
        )
        address, *alternates = self.transport.addresses or (None,)
        card = Member(
            self.peer_id,
            identity.key,
            name,
            address,
            0,
            role,
            tuple(alternates[:8]),
            hole_punching=hole_punching,
        )
        self.peer: Peer = Peer(
            card,
            peer_timeout=peer_timeout,
            rng=random.Random(),
            now=self.reactor.now(),
            sign=identity.sign,
            verify=identity.accepts_card,
            verify_revocation=identity.accepts_revocation,
        )
        self._handlers: dict[type, Callable[[Any], object]] = dict.fromkeys(
            (Send, Connect, Disconnect, Expel, Greet, PreparePunch, Punch), self.transport.perform
        )
        self.on(BecameClient, _warn_of_client_mode)

    def on(self, action: type[T], handler: Callable[[T], object]) -> None:
        """Route actions of this type to `handler`. It runs on the I/O thread and must not block."""
        self._handlers[action] = handler

    def service(self, cls: Callable[[Engine], S]) -> S:
        """Return this engine's one instance of `cls`, and make it on first use."""
        with self._lock:
            self.check()
            assert isinstance(cls, type)
            if cls not in self._services:
                self._services[cls] = cls(self)
            service: S = self._services[cls]
            return service

    def post(self, event: object) -> None:
        """Queue an event for the machines. Safe on any thread and in a signal handler."""
        self.reactor.call(functools.partial(self.dispatch, event))

    def submit(self, task: Task) -> None:
        """Run short arithmetic off the I/O thread."""
        self._compute_pool.submit(task)

    def spawn(self, task: Task) -> None:
        """Run something that may block, such as the end of a step."""
        self._blocking_pool.submit(task)

    def serve(self, task: Task) -> None:
        """Run a user's handler. However many of those are stuck, steps still end."""
        self._handler_pool.submit(task)

    def query(self, fn: Callable[[Peer], T]) -> T:
        """Run `fn` on the I/O thread, after all that was posted before, and return its value.

        `fn` must neither block nor raise. This is safe on any thread and in a signal handler.

        Raises:
            ZswarmError: The swarm has closed or crashed.
            ZswarmTimeout: The caller is a signal handler, and the call that it interrupted holds a
                lock that the I/O thread waits for.
        """
        if self.reactor.on_thread():
            return fn(self.peer)
        # Not a Future: Ctrl-C can leave its lock held, and the I/O thread would wait for that.
        answer: queue.SimpleQueue[list[T]] = queue.SimpleQueue()

        def run() -> None:
            self.peer.advance(self.reactor.now())
            answer.put([fn(self.peer)])

        try:
            # Register before the check: either we see the error, or `_stop` sees us.
            self._queries.add(answer)
            self.check()
            self.reactor.call(run)
            if not (values := _await_answer(answer)):
                self.check()
            return values[0]
        finally:
            self._queries.discard(answer)

    @property
    def running(self) -> bool:
        return self._error is None and not self.reactor.forked

    def check(self) -> None:
        """Raise `ZswarmError` if the swarm has closed or crashed, or if this is a forked child."""
        if self.reactor.forked:
            raise ZswarmError("a swarm cannot be used in a forked child: make a new Swarm there")
        if self._error is not None:
            raise type(self._error)(*self._error.args) from self._error.__cause__

    def check_may_block(self, call: str) -> None:
        """Raise on the I/O thread, where the blocking `call` would wait for itself."""
        if self.reactor.on_thread():
            raise ZswarmError(f"{call} would block the I/O thread: call it from another")

    @property
    def has_events(self) -> bool:
        """Whether events that action handlers have dispatched are still queued."""
        return bool(self._events)

    def dispatch(self, event: object) -> None:
        """Give an event to the machines and carry out their actions. Call on the I/O thread.

        If an action's handler dispatches an event, it is queued until the current actions are done.
        """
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

    def close(self) -> None:
        """Tell the others that we leave, stop the I/O thread, and fail all waiting callers."""
        if self.reactor.forked:
            return
        self.post(LeaveSwarm())
        # The I/O thread ends first, so that no action reaches a service that has stopped.
        self.transport.close(_FLUSH_SECONDS)
        self._stop(ZswarmError("this swarm is closed"))
        self._compute_pool.close(timeout=10.0)  # a commit in progress must end whole
        self._blocking_pool.close(timeout=0.2)
        self._handler_pool.close(timeout=0.2)

    def _on_worker_error(self, error: BaseException) -> None:
        def crash() -> None:
            raise error

        self.reactor.call(crash)

    def _on_crash(self, cause: BaseException) -> None:
        if isinstance(cause, AuthError):
            if self.peer.joining.joined:  # until then the constructor is waiting, and raises it
                logger.error("%s", cause)
            self._stop(cause)
            return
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
            services = list(self._services.values())
        for answer in self._queries.copy():
            answer.put([])  # no value: the caller raises the error
        for service in services:
            service.stop(error)


def _await_answer(answer: queue.SimpleQueue[list[T]]) -> list[T]:
    try:
        return answer.get(timeout=signal_safety.REENTRANT_WAIT_SECONDS)
    except queue.Empty:
        pass
    if signal_safety.is_reentrant_call():
        raise ZswarmTimeout(
            "this call was made from a signal handler, and the zswarm call that the signal "
            "interrupted blocks it. Set a flag in the handler, and make the call from your loop."
        )
    return answer.get()

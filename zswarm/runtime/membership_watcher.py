"""Wakes the threads that wait for the swarm to change: joining, new peers, new records."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from zswarm.errors import AuthError, JoinError
from zswarm.protocol.bootstrap import JoinDenied, Joined, JoinSwarm
from zswarm.protocol.membership import StoreRefused
from zswarm.protocol.peer import ViewChanged
from zswarm.protocol.records import RecordChanged
from zswarm.runtime.engine import Engine
from zswarm.runtime.signal_safety import wait_for
from zswarm.text import printable

logger = logging.getLogger("zswarm")


class MembershipWatcher:
    """Turns the machines' news about members and records into wake-ups and callbacks.

    There is one for each swarm. `Swarm` calls `join`, `wait` and `watch` on the user's threads. The
    action handlers and the callbacks run on the I/O thread.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Taken directly: Ctrl-C can strike inside a Condition's own `with`, and leave it locked.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._joined: Joined | None = None
        self._denied = False
        self._watchers: dict[object, tuple[str, Callable[[], object]]] = {}
        self.refused_stores = 0
        engine.on(Joined, self._on_joined)
        engine.on(JoinDenied, self._on_denied)
        engine.on(ViewChanged, lambda _: self._on_change(None))
        engine.on(RecordChanged, lambda change: self._on_change(change.key))
        engine.on(StoreRefused, self._on_refused)

    @property
    def unreachable(self) -> str:
        """Why this peer, which wanted to listen, goes on as a client."""
        return self._joined.unreachable if self._joined else ""

    def join(self, request: JoinSwarm, timeout: float) -> None:
        """Join and wait for the outcome. Raises `JoinError` with each initial peer's reason."""
        self._engine.post(request)
        limit = timeout if request.addresses else None
        self.wait(lambda: self._joined is not None or self._denied, limit)
        if self._joined is not None:
            if self._joined.unreachable:
                logger.warning(
                    "other peers cannot reach this one (%s), so it goes on as a client. To make "
                    "it a listener, open or forward a port and pass it as listen and announce.",
                    printable(self._joined.unreachable),
                )
            return
        attempts = self._engine.query(
            lambda peer: [
                (at, initial.reason, initial.denied)
                for at, initial in peer.joining.initial_peers.items()
            ]
        )
        reasons = "".join(f"\n  {address}: {printable(why, 600)}" for address, why, _ in attempts)
        if any(denied for _, _, denied in attempts):
            raise AuthError(f"this peer was not admitted:{reasons}")
        raise JoinError(
            f"no initial peer answered within {timeout:g} s:{reasons}\n"
            "Start one of them, or check the addresses with `zswarm doctor --peers ...`."
        )

    def wait(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        """Wait until `condition` holds, testing it whenever the members change.

        Returns False after `timeout` seconds, and raises if the swarm stops.
        """
        with self._lock:
            met = wait_for(self._changed, lambda: condition() or not self._engine.running, timeout)
        self._engine.check()
        return met

    def watch(self, key: str, callback: Callable[[], object]) -> Callable[[], None]:
        token = object()
        self._watchers[token] = key, callback

        def unwatch() -> None:
            self._watchers.pop(token, None)

        return unwatch

    def stop(self, error: BaseException) -> None:
        self._on_change(None)
        self._watchers.clear()

    def _on_joined(self, joined: Joined) -> None:
        self._joined = joined
        self._on_change(None)

    def _on_denied(self, _: JoinDenied) -> None:
        self._denied = True
        self._on_change(None)

    def _on_refused(self, _: StoreRefused) -> None:
        self.refused_stores += 1

    def _on_change(self, key: str | None) -> None:
        """A record of `key` has changed or, with None, the members have."""
        if key is None:
            with self._lock:
                self._changed.notify_all()
        for watched, callback in list(self._watchers.values()):
            if key is None or key == watched:
                try:
                    callback()
                except Exception:
                    logger.exception("a callback of swarm.watch(%r) raised", watched)

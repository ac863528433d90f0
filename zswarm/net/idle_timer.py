"""Decides when buffers that were kept for speed have been idle long enough to be freed."""

from __future__ import annotations

from collections.abc import Callable

from zswarm.net.context import TransportContext
from zswarm.net.reactor import Timer


class IdleTimer:
    """Calls `on_idle` on the I/O thread, `seconds` after the last `touch`.

    The call is put off for as long as another round is expected (`Transport.stay_warm`).
    """

    def __init__(
        self, context: TransportContext, seconds: float, on_idle: Callable[[], None]
    ) -> None:
        self._context, self._seconds, self._on_idle = context, seconds, on_idle
        self._touched_at = 0.0
        self._timer: Timer | None = None

    def touch(self) -> None:
        # This runs for every chunk, so it leaves a running timer alone.
        self._touched_at = self._context.reactor.now()
        if self._timer is None:
            self._timer = self._context.reactor.call_later(self._seconds, self._on_timer)

    def _on_timer(self) -> None:
        reactor, self._timer = self._context.reactor, None
        if reactor.now() < self._touched_at + self._seconds:
            self._timer = reactor.call_at(self._touched_at + self._seconds, self._on_timer)
        elif reactor.now() < self._context.warm_until:
            self._timer = reactor.call_later(self._seconds, self._on_timer)
        else:
            self._on_idle()

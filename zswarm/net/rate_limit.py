"""Bounds how often other peers can make this one do something costly."""

from __future__ import annotations

from collections.abc import Callable


class RateLimit:
    """A token bucket that holds two seconds' worth. `allows` takes a token if there is one."""

    def __init__(self, per_second: float, now: Callable[[], float]) -> None:
        self._rate, self._now = per_second, now
        self._tokens, self._stamp = 2 * per_second, now()

    def allows(self) -> bool:
        now = self._now()
        self._tokens = min(2 * self._rate, self._tokens + (now - self._stamp) * self._rate)
        self._stamp = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

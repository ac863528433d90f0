"""Keeps a peer's recent rounds and failures, for `zswarm status` and the dashboard."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from zswarm.results import RoundResult

logger = logging.getLogger("zswarm")

_ROUNDS = 32
_FAILURES = 16


class RoundLog:
    """A bounded history of all the averagers of one swarm. Any thread may call it."""

    def __init__(self, label: Callable[[str], str]) -> None:
        self._label = label
        self._lock = threading.Lock()
        self._rounds: deque[tuple[float, str, RoundResult, str | None]] = deque(maxlen=_ROUNDS)
        self._failures: deque[tuple[float, str, str]] = deque(maxlen=_FAILURES)
        self.counters: Counter[str] = Counter(rounds=0, steps_failed=0, outliers=0)

    def committed(self, prefix: str, result: RoundResult, slowest: str | None) -> None:
        """Record a round, its failed attempts and its outliers. `slowest` is a peer's id."""
        now = time.monotonic()
        with self._lock:
            self.counters["rounds"] += 1
            # Without the gathered values, which may be large.
            self._rounds.append((now, prefix, replace(result, gathered={}), slowest))
            self._failures.extend((now, prefix, text) for text in result.setbacks)
            for peer, factor in result.outliers.items():
                self.counters["outliers"] += 1
                text = f"the values of {self._label(peer)} were {factor:.3g} times the median"
                text += ", and were left out" if peer in result.left_out else ""
                self._failures.append((now, prefix, text))
                if self.counters["outliers"].bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
                    logger.warning("in a round of %r, %s", prefix, text)
        for text in result.setbacks:
            logger.info("a round of %r was repeated: %s", prefix, text)

    def failed(self, prefix: str, reasons: list[str]) -> None:
        """Record a step that raised."""
        with self._lock:
            self.counters["steps_failed"] += 1
            self._failures.extend((time.monotonic(), prefix, text) for text in reasons)

    def export(self) -> dict[str, Any]:
        """The history as plain values. Times are given as ages, as the reader has another clock."""
        now = time.monotonic()
        with self._lock:
            rounds = [
                {
                    "age": now - at,
                    "prefix": prefix,
                    "round": result.round_id,
                    "peers": list(result.peers),
                    "seconds": result.seconds,
                    "phases": result.phases,
                    "attempts": result.attempts,
                    "bytes_sent": result.bytes_sent,
                    "slowest": slowest,
                    "outliers": result.outliers,
                    "left_out": list(result.left_out),
                }
                for at, prefix, result, slowest in self._rounds
            ]
            failures = [
                {"age": now - at, "prefix": prefix, "reason": text[:4000]}
                for at, prefix, text in self._failures
            ]
        return {"rounds": rounds, "failures": failures}

"""What this peer tells people: its record for the dashboard and for `zswarm status`."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zswarm.errors import ConfigError
from zswarm.text import printable
from zswarm.wire import limits

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

KEY = "zswarm/training"
INTERVAL = 1.0
MAX_METRICS = 32

_TTL = 10.0
_CURVE = 60
_SPEED_WINDOW = 10


def read_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    found = {}
    for name, value in metrics.items():
        try:
            if isinstance(value, str | bytes):
                raise TypeError(name)
            found[name[:64]] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise ConfigError(
                f"report(): {printable(name, 64)} must be one number, not a {type(value).__name__}"
            ) from None
    return found


class Status:
    """Attributes:
    doing: What a wait in progress is for, and its reason.
    """

    def __init__(self, swarm: Swarm, run_id: str, kind: str, target: int | None) -> None:
        self.doing: tuple[str, str] | None = None
        self.seen = 0  # samples since the start
        self._swarm = swarm
        self._subkey = f"{swarm.peer_id}/{run_id}"[: limits.MAX_NAME]
        self._fixed = {"run_id": run_id, "peer": swarm.peer_id, "kind": kind, "target": target}
        self._lock = threading.Lock()
        self._metrics: dict[str, float] = {}
        self._curve: deque[tuple[int, float, int]] = deque(maxlen=_CURVE)  # step, sum, count
        self._marks = deque([(time.monotonic(), 0)], maxlen=_SPEED_WINDOW)
        self._record: dict[str, Any] | None = None

    def report(self, step: int, metrics: dict[str, float]) -> None:
        with self._lock:
            if len(merged := {**self._metrics, **metrics}) > MAX_METRICS:
                raise ConfigError(f"report() takes at most {MAX_METRICS} different names")
            self._metrics = merged
            loss = metrics.get("loss", math.nan)
            if math.isfinite(loss):
                same = self._curve and self._curve[-1][0] == step
                _, total, reports = self._curve.pop() if same else (step, 0.0, 0)
                self._curve.append((step, total + loss, reports + 1))

    def publish(self, step: int, samples: int, idle: bool) -> None:
        now, seen = time.monotonic(), self.seen
        if seen != self._marks[-1][1]:  # so that a batch longer than the window still counts
            self._marks.append((now, seen))
        then, before = self._marks[0]
        state, waiting = self.doing or ("idle" if idle else "training", "")
        with self._lock:
            self._record = {
                **self._fixed,
                "step": step,
                "samples": samples,
                "samples_per_second": 0.0 if idle else (seen - before) / max(now - then, 1e-3),
                "state": state,
                "waiting": waiting[: limits.MAX_TEXT],
                "metrics": dict(self._metrics),
                "history": [[at, total / reports] for at, total, reports in self._curve],
            }
        self._swarm.store(KEY, self._record, ttl=_TTL, subkey=self._subkey)

    def close(self) -> None:
        if self._record is not None:
            last = {**self._record, "state": "idle", "waiting": "", "samples_per_second": 0.0}
            self._swarm.store(KEY, last, ttl=INTERVAL, subkey=self._subkey)

"""Tells people what this peer is doing: warnings about long waits, and the dashboard's record."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from zswarm.errors import ConfigError, ZswarmError
from zswarm.optim.driver.config_exchange import ConfigExchange
from zswarm.optim.driver.dispatcher import Dispatcher
from zswarm.protocol.training.events import WaitReason
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.training import STATUS_KEY, TrainingStatus

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm.optim")

INTERVAL = 1.0  # between two records
WARN_AFTER = 3.0
MAX_METRICS = 32

_TICK = 0.25
_SHOW_WAIT_AFTER = 0.5
_IDLE_AFTER = 10.0
_TTL = 10.0
_CURVE = 60
_SPEED_WINDOW = 10


def read_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The arguments of report() as plain numbers."""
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


class Reporter:
    """Has a thread of its own, so that it goes on however long batches and rounds take.

    Args:
        explain_round: Asks the averager why the round in flight has not ended.

    Attributes:
        seen: The samples since the start.
    """

    def __init__(
        self,
        swarm: Swarm,
        dispatcher: Dispatcher,
        configs: ConfigExchange,
        kind: str,
        explain_round: Callable[[], str],
    ) -> None:
        self._swarm, self._dispatcher, self._configs = swarm, dispatcher, configs
        self._kind, self._explain_round = kind, explain_round
        self._run_id = dispatcher.coordinator.run.settings.run_id
        self._subkey = f"{swarm.peer_id}/{self._run_id}"[: limits.MAX_NAME]
        self.seen = 0
        self._lock = threading.RLock()  # re-entrant, as a signal handler may report too
        self._metrics: dict[str, float] = {}
        self._curve: deque[tuple[int, float, int]] = deque(maxlen=_CURVE)  # step, sum, count
        self._marks = deque([(time.monotonic(), 0)], maxlen=_SPEED_WINDOW)
        self._status: TrainingStatus | None = None
        self._warned = (-math.inf, 0.0)  # the wait's start, and its length at the next warning
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="zswarm-reporter", daemon=True)
        self._thread.start()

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

    def _run(self) -> None:
        publish_at, was_waiting = 0.0, False
        while not self._stop.wait(_TICK if publish_at else 0):
            # Neither full records nor a swarm that has stopped is this thread's to report.
            with contextlib.suppress(ZswarmError):
                self._dispatcher.flush_logs()
                now, wait = time.monotonic(), self._current_wait()
                if wait is not None:
                    self._warn_of(wait, now - wait.since)
                if now >= publish_at or was_waiting != (wait is not None):
                    publish_at, was_waiting = now + INTERVAL - _TICK / 2, wait is not None
                    self._publish(wait, now)
                self._name_a_mismatch()

    def _current_wait(self) -> WaitReason | None:
        with self._dispatcher.lock:
            wait = self._dispatcher.coordinator.waiting_for()
        if wait is None or time.monotonic() - wait.since < _SHOW_WAIT_AFTER:
            return None
        if wait.state == "averaging":
            return WaitReason(wait.state, self._explain_round() or wait.text, wait.since)
        return wait

    def _warn_of(self, wait: WaitReason, seconds: float) -> None:
        """Ever less often, down to once a minute."""
        since, warn_at = self._warned
        if seconds >= (warn_at if since == wait.since else WARN_AFTER):
            self._warned = wait.since, seconds + min(2 * seconds, 60.0)
            logger.warning("'%s' has waited %.0f s: %s", self._run_id, seconds, wait.text)

    def _name_a_mismatch(self) -> None:
        if self._dispatcher.mismatches:
            peer = self._dispatcher.mismatches.popleft()
            logger.warning(
                "'%s' goes on without %s, whose model or settings differ: %s",
                *(self._run_id, self._swarm.label(peer), self._configs.difference(peer)),
            )

    def _publish(self, wait: WaitReason | None, now: float) -> None:
        run = self._dispatcher.coordinator.run
        with self._dispatcher.lock:
            model, timer = run.model, run.timer
            samples = model.samples[run.rule.fragment(run.tip)]
            idle = now - timer.began > max(_IDLE_AFTER, 3 * timer.pace)
        seen = self.seen
        if seen != self._marks[-1][1]:  # so that a batch longer than the window still counts
            self._marks.append((now, seen))
        then, before = self._marks[0]
        with self._lock:
            self._status = TrainingStatus(
                self._run_id,
                self._swarm.peer_id,
                model.history.step,
                self._kind,
                samples,
                run.rule.target,
                samples_per_second=0.0 if idle else (seen - before) / max(now - then, 1e-3),
                state=wait.state if wait else "idle" if idle else "training",
                waiting=wait.text[: limits.MAX_TEXT] if wait else "",
                metrics=dict(self._metrics),
                history=[[at, total / reports] for at, total, reports in self._curve],
            )
        self._store(self._status, _TTL)

    def _store(self, status: TrainingStatus, ttl: float) -> None:
        self._swarm.store(STATUS_KEY, msgspec.to_builtins(status), ttl=ttl, subkey=self._subkey)

    def close(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)
        if self._status is not None:
            idle = replace(self._status, state="idle", waiting="", samples_per_second=0.0)
            self._store(idle, INTERVAL)

"""Tells people what this peer is doing: warnings about long waits, and the dashboard's record."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from zswarm.errors import ConfigError, ZswarmError
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.driver.activity import Activity, TimeLeft
from zswarm.optim.driver.averagers import RunAveragers
from zswarm.optim.driver.config_exchange import ConfigExchange
from zswarm.optim.driver.dispatcher import Dispatcher
from zswarm.protocol.training import ending
from zswarm.protocol.training.data import ranges
from zswarm.protocol.training.events import EndCall, StepCalled, WaitReason
from zswarm.runtime.status_report import StatusReporter
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.training import MAX_SHOWN_RANKS, STATUS_KEY, History, TrainingStatus

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm.optim")

INTERVAL = 1.0  # between two records
WARN_AFTER = 3.0
MAX_METRICS = 32

_TICK = 0.25
_SHOW_WAIT_AFTER = 0.5
_LEAST_TTL = 10.0
_LAST_TTL = 120.0  # of the record that close() leaves
_CURVE = 60  # steps of one name in a record
_OTHER_POINTS = 240  # of all names but the loss, since each record reaches every peer
_SCALER_SKIPS = 16  # in a row, which take a GradScaler from its first scale down to 1
_TRUSTED_ROUNDS = 3  # in a row that fail; a further one in flight is no sign of an advance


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
        ranks: The peer ids of this job's ranks, this one first.
    """

    def __init__(
        self,
        swarm: Swarm,
        dispatcher: Dispatcher,
        configs: ConfigExchange,
        algorithm: Algorithm,
        ranks: tuple[str, ...],
        averagers: RunAveragers,
    ) -> None:
        self._swarm, self._dispatcher, self._configs = swarm, dispatcher, configs
        self._algorithm, self._averagers = algorithm, averagers
        self._ranks = ranks[1 : MAX_SHOWN_RANKS + 1]
        self._run_id = dispatcher.coordinator.run.settings.run_id
        self._subkey = f"{swarm.peer_id}/{self._run_id}"[: limits.MAX_NAME]
        self._lock = threading.RLock()  # re-entrant, as a signal handler may report too
        self._metrics: dict[str, float] = {}
        self._reported_at: dict[str, float] = {}
        self._curves: dict[str, deque[tuple[int, float, int]]] = {}  # step, sum, count
        self._activity = Activity(swarm.peer_timeout, time.monotonic())
        self._time_left = TimeLeft()
        self._history = dispatcher.coordinator.run.model.history  # as last seen
        self._rounds_tried: set[str] = set()  # since that changed
        self._found_bad = self._scaler_checks = 0
        self._steps_in_train_mode = False
        self._warned = (-math.inf, 0.0)  # the wait's start, and its length at the next warning
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="zswarm-reporter", daemon=True)
        self._thread.start()

    def report(self, step: int, metrics: dict[str, float]) -> None:
        with self._lock:
            if len(merged := {**self._metrics, **metrics}) > MAX_METRICS:
                raise ConfigError(f"report() takes at most {MAX_METRICS} different names")
            self._metrics = merged
            for name, value in metrics.items():
                self._reported_at[name] = time.monotonic()
                curve = self._curves.setdefault(name, deque(maxlen=_CURVE))
                if math.isfinite(value):
                    same = curve and curve[-1][0] == step
                    _, total, reports = curve.pop() if same else (step, 0.0, 0)
                    curve.append((step, total + value, reports + 1))

    def note_step(self, called: StepCalled, end: EndCall) -> None:
        """On the trainer's thread, as step() ends."""
        now, found_bad = time.monotonic(), self._algorithm.found_bad
        self._scaler_checks = 0
        if called.size:
            with self._lock:
                # On a device, a batch proves bad only after the call that took it.
                skipped = not called.usable or found_bad > self._found_bad
                self._found_bad, self._steps_in_train_mode = found_bad, self._in_train_mode()
                self._activity.note_batch(called.size, skipped, now)
                if end.refusal is None and end.error is None and not skipped:
                    self._activity.note_advance(now)

    def note_scaler_check(self) -> None:
        """A GradScaler is about to call step(), or to skip it. Its first skips are normal."""
        self._scaler_checks += 1
        if self._scaler_checks > _SCALER_SKIPS:
            with self._lock:
                self._activity.note_batch(0, True, time.monotonic())

    def _in_train_mode(self) -> bool:
        model = self._algorithm.replica.model
        return model is not None and model.training

    def _run(self) -> None:
        publish_at, was_waiting = 0.0, False
        while not self._stop.wait(_TICK if publish_at else 0):
            # Neither full records nor a swarm that has stopped is this thread's to report.
            with contextlib.suppress(ZswarmError):
                self._dispatcher.flush_logs()
                now, wait = time.monotonic(), self._current_wait()
                self._follow_run()
                if wait is not None:
                    self._warn_of(wait, now - wait.since)
                    self._follow_round()
                if now >= publish_at or was_waiting != (wait is not None):
                    publish_at, was_waiting = now + INTERVAL - _TICK / 2, wait is not None
                    self._publish(wait)
                self._name_a_mismatch()

    def _follow_run(self) -> None:
        """Notice rounds, and a model that was loaded in place of the one that the curves are of."""
        run = self._dispatcher.coordinator.run
        with self._dispatcher.lock:
            history, size, pace = run.model.history, run.timer.size, run.timer.pace
            loaded = run.loaded_by_script is not None or run.loaded_at == history.rounds
        with self._lock:
            before, self._history = self._history, history
            self._activity.sample_pace(size, pace)
            if history.step < before.step or before.origin not in ("", history.origin):
                self._curves.clear()
            if history.rounds != before.rounds:
                self._rounds_tried.clear()
                if not loaded:
                    self._activity.note_advance(time.monotonic())

    def _follow_round(self) -> None:
        """A round may take minutes. While it is in flight it moves, since it aborts otherwise."""
        if len(self._rounds_tried) > _TRUSTED_ROUNDS:
            return
        reporter = self._swarm.engine.service(StatusReporter)
        if round_ := reporter.round_in_flight(self._averagers.prefixes):
            self._rounds_tried.add(round_)
            with self._lock:
                self._activity.note_advance(time.monotonic())

    def _current_wait(self) -> WaitReason | None:
        with self._dispatcher.lock:
            wait = self._dispatcher.coordinator.waiting_for()
        if wait is None or time.monotonic() - wait.since < _SHOW_WAIT_AFTER:
            return None
        if wait.state == "averaging":
            return WaitReason(wait.state, self._averagers.waiting_for() or wait.text, wait.since)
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

    def _publish(self, wait: WaitReason | None) -> None:
        status = self._describe(wait)
        # It must outlast a freeze after which this peer still counts as alive.
        status.ttl = max(_LEAST_TTL, 2 * self._swarm.peer_timeout)
        if not self._stop.is_set():  # or it might replace the record of close()
            self._store(status)

    def _describe(self, wait: WaitReason | None) -> TrainingStatus:
        run, activity = self._dispatcher.coordinator.run, self._activity
        with self._dispatcher.lock:
            history, pace, began = run.model.history, run.timer.pace, run.timer.began
            status = TrainingStatus(
                self._run_id,
                self._swarm.peer_id,
                history.step,
                self._algorithm.kind,
                run.model.samples[run.rule.fragment(run.tip)],
                run.rule.target,
                ranks=self._ranks,
                origin=history.origin,
                rounds=history.rounds,
                total_samples=history.samples,
                finished=ending.has_ended(history, run.settings.max_steps, run.data.plan),
                max_steps=run.settings.max_steps,
                has_rounds=run.established,
            )
        with self._lock:
            now = time.monotonic()
            evaluating = self._steps_in_train_mode and not self._in_train_mode()
            status.since_batch = now - (activity.batch_at or activity.began)
            status.since_advance = now - (activity.advanced_at or activity.began)
            status.has_advanced = activity.advanced_at is not None
            status.has_batches, status.skipped = activity.batch_at is not None, activity.skipped
            status.idle_after = activity.idle_after(pace)
            status.stalled_after = activity.stalled_after(pace, evaluating)
            status.batch_speed = activity.batch_speed
            status.best_batch_speed = activity.best_batch_speed
            # A long wait inside step() is no pause of the script.
            idle = min(now - began, status.since_batch) > status.idle_after
            status.samples_per_second = activity.speed(idle or status.finished, now)
            if wait is not None:
                status.state, status.waiting = wait.state, wait.text[: limits.MAX_TEXT]
                status.waited = now - wait.since
            elif status.finished:
                status.state = "finished"
            elif idle:
                status.state = "evaluating" if evaluating else "idle"
            self._add_end(status, history, now)
            self._add_reports(status, now)
        return status

    def _add_end(self, status: TrainingStatus, history: History, now: float) -> None:
        """With both `max_steps` and a number of epochs, the run ends at the nearer."""
        shares = [history.step / status.max_steps] if status.max_steps else []
        if (ledger := history.ledger) is not None:
            used, plan = ranges.size(ledger.done), ledger.plan
            status.epoch, status.epochs = used / plan.length, plan.total // plan.length
            shares += [used / plan.total] if plan.total else []
        if shares:
            status.done = min(max(shares), 1.0)
            if status.has_rounds:  # before that, a download may make the share jump
                goal = status.max_steps, status.epochs
                status.time_left = self._time_left.estimate(goal, status.done, now)

    def _add_reports(self, status: TrainingStatus, now: float) -> None:
        curves = {
            name: [[step, total / reports] for step, total, reports in list(curve)]
            for name, curve in list(self._curves.items())
        }
        status.metrics, status.history = dict(self._metrics), curves.pop("loss", [])
        status.reported = {name: max(now - at, 0.0) for name, at in list(self._reported_at.items())}
        status.curves = {name: c[-(_OTHER_POINTS // len(curves)) :] for name, c in curves.items()}

    def _store(self, status: TrainingStatus) -> None:
        value = msgspec.to_builtins(status)
        self._swarm.store(STATUS_KEY, value, ttl=status.ttl, subkey=self._subkey)

    def close(self) -> None:
        """Leaves the run's last figures, which no reader may have seen yet."""
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)
        self._follow_run()
        status = self._describe(None)
        status.closed, status.ttl, status.samples_per_second = True, _LAST_TTL, 0.0
        self._store(status)

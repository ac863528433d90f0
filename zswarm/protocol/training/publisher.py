"""Decides when this peer's progress goes out, since each record reaches every other peer."""

from __future__ import annotations

import math

from zswarm.protocol.training import roster
from zswarm.protocol.training.events import Publish, PublishContributions
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.tasks import StartRound
from zswarm.wire.training import History, Phase

RECORD_TTL = 300.0

_REFRESH = 60.0
_GAP_PER_PEER = 0.004  # between two reports of mere progress
_MAX_GAP = 1.0
_TASK_HOLD = 0.1  # most tasks end sooner, and then one record tells all that they changed
_CONTRIBUTIONS_GAP = 2.0


class Publisher:
    """A new phase or history goes out at once. The samples of each batch are rate-limited."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._urgent: tuple[object, ...] = ()
        self._minor: tuple[object, ...] = ()
        self._sent_at = -math.inf
        self._held_since: float | None = None

    def update(self, phase: Phase, catching_up: bool) -> None:
        run = self._run
        if run.task is not None and type(run.task) is not StartRound:
            if self._held_since is None:
                self._held_since = run.now
            if not run.due(self._held_since + _TASK_HOLD):
                return
        else:
            self._held_since = None
        urgent_leases, minor_leases = run.data.news()
        urgent = (
            urgent_leases,
            phase,
            run.tip,
            run.model.history.head,
            run.failures,
            run.unreachable,
            run.client,
            run.settings.sharing,
            run.settings.max_steps,
        )
        minor = run.model.samples, run.timer.began, minor_leases
        if urgent == self._urgent:
            gap = min(_MAX_GAP, _GAP_PER_PEER * max(4, len(run.others)))
            if not run.due(self._sent_at + (_REFRESH if minor == self._minor else gap)):
                return
        self._urgent, self._minor, self._sent_at = urgent, minor, run.now
        run.wake(run.now + _REFRESH)
        run.actions.append(Publish(run.progress(phase, catching_up)))


class ContributionsPublisher:
    """Tells observers who has contributed how much, within two seconds of a step.

    The table may be large, so a peer leaves it to any trainer with a lower id whose model is as
    far. It keeps looking, in case that one dies.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._sent = ""  # the head
        self._pending: tuple[History, float] | None = None  # and when it is due

    def update(self) -> None:
        run = self._run
        if self._pending is not None and run.due(self._pending[1]):
            since, self._pending = self._pending[0], None
            self._publish_unless_covered(since)
        if self._pending is None and self._has_news():
            self._pending = run.model.history, run.now + _CONTRIBUTIONS_GAP
            run.wake(self._pending[1])

    def flush(self) -> None:
        """This peer is leaving."""
        self._publish_unless_covered(self._run.model.history)

    def _has_news(self) -> bool:
        history = self._run.model.history
        return self._run.joined and history.samples > 0 and history.head != self._sent

    def _publish_unless_covered(self, since: History) -> None:
        run = self._run
        before_us = (run.others[name] for name in roster.trainers(run.others) if name < run.me)
        covered = any(p.applied == p.tip.head and p.tip.order >= since.order for p in before_us)
        if self._has_news() and not covered:
            self._sent = run.model.history.head
            run.actions.append(PublishContributions(run.model.history))

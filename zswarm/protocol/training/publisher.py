"""Decides when this peer's progress goes out, since each record reaches every other peer."""

from __future__ import annotations

import math

from zswarm.protocol.training.events import Publish
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.tasks import StartRound
from zswarm.wire.training import Phase

RECORD_TTL = 300.0

_REFRESH = 60.0
_GAP_PER_PEER = 0.004  # between two reports of mere progress
_MAX_GAP = 1.0
_TASK_HOLD = 0.1  # most tasks end sooner, and then one record tells all that they changed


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

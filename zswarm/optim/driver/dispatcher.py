"""Feeds events to the coordinator from any thread, and routes its actions to whoever acts."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from zswarm.errors import ZswarmError
from zswarm.net.reactor import Timer
from zswarm.protocol.membership import StoreRecord
from zswarm.protocol.training import events
from zswarm.protocol.training.coordinator import Coordinator
from zswarm.protocol.training.publisher import RECORD_TTL
from zswarm.wire import training
from zswarm.wire.values import encode_value

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm.optim")

_TIME_PASSED = events.TimePassed()


class Dispatcher:
    """The coordinator runs on whichever thread has an event, so no event waits for a hand-over.

    Its timers run on the I/O thread. So it goes on deciding while the trainer hangs.

    Attributes:
        lock: Held while the coordinator runs. Nothing under it may block, or call the user's code.
        for_trainer: The tasks of the call in progress, and its end. None only wakes the trainer.
        for_background: The tasks between calls. None ends the background thread.
        drawn: The answer to the latest `DataWanted`.
        mismatches: The peers whose different settings the reporter has yet to name.
        failure: Set if the coordinator has stopped for another reason than close().
    """

    def __init__(self, swarm: Swarm, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self._engine = swarm.engine
        self._record = training.progress_key(coordinator.run.settings.run_id), swarm.peer_id
        self._contributions = training.contributions_key(coordinator.run.run_id), swarm.peer_id
        self.lock = threading.Lock()
        self.for_trainer: queue.SimpleQueue[events.RunTask | events.EndCall | None]
        self.for_background: queue.SimpleQueue[events.RunTask | None]
        self.for_trainer, self.for_background = queue.SimpleQueue(), queue.SimpleQueue()
        self.drawn = events.DataDrawn()
        self.mismatches: deque[str] = deque(maxlen=64)
        self.failure: ZswarmError | None = None
        self._logs: deque[events.Log] = deque(maxlen=256)
        self._logging = threading.RLock()
        self._timer: Timer | None = None
        self._timer_at = math.inf

    def handle(self, event: object) -> bool:
        """Returns False, and does nothing, once the coordinator is closed."""
        coordinator = self.coordinator
        with self.lock:
            if coordinator.closed:
                return False
            try:
                actions = coordinator.handle(event, time.monotonic())
            except Exception as error:  # leave the run, rather than hang it or corrupt it
                self.failure = ZswarmError(
                    f"the optimizer stopped after an internal error: {error!r}. Save its "
                    "state_dict(), and please report this."
                )
                self.failure.__cause__ = error
                coordinator.run.actions.clear()
                actions = coordinator.handle(events.Closed(), time.monotonic())
            for action in actions:
                self._route(action)
            if coordinator.wake_at < self._timer_at or coordinator.closed:
                self._timer_at = coordinator.wake_at
                self._engine.reactor.call(self._set_timer)
        return True

    def _route(self, action: object) -> None:
        if isinstance(action, events.RunTask):
            (self.for_trainer if action.by_trainer else self.for_background).put(action)
        elif isinstance(action, events.EndCall):
            self.for_trainer.put(action)
        elif isinstance(action, events.Publish):
            value = encode_value(training.encode(action.progress))
            self._engine.post(StoreRecord(*self._record, value, RECORD_TTL))
        elif isinstance(action, events.PublishContributions):
            value = encode_value(training.encode_contributions(action.history))
            self._engine.post(StoreRecord(*self._contributions, value, training.CONTRIBUTIONS_TTL))
        elif isinstance(action, events.DataDrawn):
            self.drawn = action
        elif isinstance(action, events.Log):
            self._logs.append(action)
        elif isinstance(action, events.ReportMismatch):
            self.mismatches.append(action.peer)

    def flush_logs(self) -> None:
        """Log handlers are the user's code, so they run on the trainer's or reporter's thread."""
        with self._logging:
            while self._logs:
                line = self._logs.popleft()
                logger.log(
                    logging.INFO if line.level == "info" else logging.WARNING, "%s", line.text
                )

    # On the I/O thread

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        at = self._timer_at
        self._timer = self._engine.reactor.call_at(at, self._on_timer) if at < math.inf else None

    def _on_timer(self) -> None:
        with self.lock:
            self._timer_at = math.inf
        self.handle(_TIME_PASSED)

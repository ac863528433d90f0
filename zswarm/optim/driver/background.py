"""The thread that runs the coordinator's tasks while the trainer is computing a batch."""

from __future__ import annotations

import threading

from zswarm.optim.driver.dispatcher import Dispatcher
from zswarm.optim.driver.foreground import run_task
from zswarm.optim.driver.ranks import LeadingRank
from zswarm.optim.driver.task_runner import TaskRunner

_JOIN_SECONDS = 1.5


class BackgroundThread:
    """Its tasks only read the model, and concern no other rank."""

    def __init__(self, dispatcher: Dispatcher, leader: LeadingRank, runner: TaskRunner) -> None:
        self._dispatcher, self._leader, self._runner = dispatcher, leader, runner
        self._thread = threading.Thread(target=self._run, name="zswarm-background", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        dispatcher = self._dispatcher
        while (action := dispatcher.for_background.get()) is not None:
            dispatcher.handle(run_task(action.task, self._leader, self._runner))
            del action  # it may hold a round's result

    def close(self) -> None:
        self._dispatcher.for_background.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

"""The trainer's thread inside a call: it runs the coordinator's tasks until the call ends."""

from __future__ import annotations

import dataclasses
import queue
import time

from zswarm.optim.driver.dispatcher import Dispatcher
from zswarm.optim.driver.ranks import LeadingRank
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.driver.task_runner import TaskRunner
from zswarm.protocol.training import events, tasks

_KEEP_ALIVE = 1.0  # far below the timeout of any process group


def run_task(
    task: tasks.Task, leader: LeadingRank, runner: TaskRunner
) -> events.TaskDone | events.TaskFailed:
    try:
        value = leader.run(task)
    except BaseException as error:
        return events.TaskFailed(runner.algorithm.model_state(), error)
    return events.TaskDone(runner.algorithm.model_state(), value)


def run_call(
    called: object,
    dispatcher: Dispatcher,
    leader: LeadingRank,
    runner: TaskRunner,
    signals: DeferredSignals,
    others_wait: bool,
) -> events.EndCall | None:
    """Returns None if the optimizer was closed before the call could begin.

    Args:
        others_wait: The job's other ranks are in this call too, and wait for commands.
    """
    inbox = dispatcher.for_trainer
    signals.wake = lambda: inbox.put(None)
    if not dispatcher.handle(called):
        return None
    interrupt: BaseException | None = None
    keep_alive_at = time.monotonic() + _KEEP_ALIVE
    while True:
        runner.algorithm.access.serve()
        try:
            # Only with nothing to do is the model sure to be whole, so only then do handlers run.
            if inbox.empty():
                signals.deliver()
                if others_wait and time.monotonic() >= keep_alive_at:
                    keep_alive_at = time.monotonic() + _KEEP_ALIVE
                    leader.keep_alive()
            action = inbox.get(timeout=_KEEP_ALIVE)
        except queue.Empty:
            continue
        except BaseException as error:
            # We stay until the call has wound down, or the next one would find it still open.
            interrupt = interrupt or error
            dispatcher.handle(events.Interrupted(error))
            continue
        if isinstance(action, events.EndCall):
            # The call may have ended by itself just as the handler raised.
            return action if interrupt is None else dataclasses.replace(action, error=interrupt)
        if action is not None:
            outcome = run_task(action.task, leader, runner)
            dispatcher.handle(outcome)
            if isinstance(outcome, events.TaskFailed) and not isinstance(outcome.error, Exception):
                interrupt = interrupt or outcome.error

"""Bugs planted in the training machines on purpose, to show that the checks can fail."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from unittest import mock

from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.trainer_calls import Step

Mutation = Callable[[], contextlib.AbstractContextManager[object]]


def _stale_batch() -> contextlib.AbstractContextManager[object]:
    """A batch is accumulated although a global step was applied after it was computed."""
    return mock.patch.object(Step, "_stale", lambda self: False)


def _no_tie_break() -> contextlib.AbstractContextManager[object]:
    """Of two histories with as many samples and rounds, neither yields."""

    def behind(self: RunState) -> bool:
        best = self.best_history()
        return best is not None and best.length > self.tip.length

    return mock.patch.object(RunState, "behind", behind)


def _deadline_restarts() -> contextlib.AbstractContextManager[object]:
    """Each round and each download gives a call its whole timeout again."""

    def data_moved(self: Deadline, now: float) -> None:
        self.at = Deadline(self.timeout, now).at

    return mock.patch.object(Deadline, "data_moved", data_moved)


TRAINING_MUTATIONS: dict[str, Mutation] = {
    "stale-batch": _stale_batch,
    "no-tie-break": _no_tie_break,
    "deadline-restarts": _deadline_restarts,
}

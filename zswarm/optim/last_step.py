"""Remembers what the latest step() did, for `last_step` and `every()`."""

from __future__ import annotations

import logging

from zswarm.results import StepResult

logger = logging.getLogger("zswarm.optim")

_WASTED_TO_WARN = 100  # a correct loop makes a few such calls, and one that spins makes many


class LastStep:
    """`local_epoch` may also move between two calls, while a loader waits. The next reports it."""

    def __init__(self, run_id: str) -> None:
        self.result: StepResult | None = None
        self._run_id = run_id
        self._epochs = (0, 0)  # as the step() before the latest ended, and as the latest did
        self._wasted = 0

    def ended(self, refusal: str | None, before: int, after: int) -> None:
        """`before` and `after` are `local_epoch` on either side of the step()."""
        self.result = StepResult(refusal is None, refusal, max(after - before, 0))
        self._epochs = self._epochs[1], after
        self._wasted += refusal == "finished"
        if refusal == "finished" and self._wasted == _WASTED_TO_WARN:
            logger.warning(
                "'%s' ended at step %d, so step() does nothing. Leave the loop on opt.finished.",
                *(self._run_id, after),
            )

    def skipped_by_scaler(self) -> None:
        self.result = StepResult(False, "not finite", 0)
        self._epochs = self._epochs[1], self._epochs[1]

    def loaded(self, epoch: int) -> None:
        """A state that the script asked for passes no multiple."""
        if epoch != self._epochs[1]:
            self._epochs = epoch, epoch

    def passed_multiple_of(self, n: int) -> bool:
        return self._epochs[1] // n > self._epochs[0] // n

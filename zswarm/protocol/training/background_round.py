"""Takes a peer's place in a round that is called while its trainer is computing a batch.

    (a round is called) --> the trainer's grace --> PREPARING --> AVERAGING --> done

It never touches the model: the result waits in the backlog for the next step(). A peer that cannot
take part says that it is absent, so that no group waits for it.
"""

from __future__ import annotations

import math

from zswarm.errors import NoGroupError
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.patience import grace, longest_grace
from zswarm.protocol.training.round_request import RETRY_AFTER
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.tree_reduce import Role, RoundActivity, TreeReduce, may_retry
from zswarm.wire.training import RoundMetadata


class BackgroundTrigger:
    """Decides, while the trainer is away, when to stop waiting for it and join a round."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._called_at = ("", 0.0)  # the head whose round is called, and since when
        self._retry_at = ("", -math.inf)

    def advance(self) -> None:
        run = self._run
        if run.absent or run.cut_off_from:
            return
        if run.behind():
            self._step_out()
        elif self._must_answer():
            if run.room <= 0:
                self._step_out()
            else:
                self._retry_at = run.tip.head, run.now + RETRY_AFTER
                run.activity = BackgroundRound(run)

    def _step_out(self) -> None:
        """The next step() has to download the state anyway, so the backlog's memory is freed."""
        self._run.rewind()
        self._run.absent = True

    def _must_answer(self) -> bool:
        run, head = self._run, self._run.tip.head
        calls = run.callers()
        if not calls or not run.has_quorum():
            return False
        if self._retry_at[0] == head and not run.due(self._retry_at[1]):
            return False
        if len(run.backlog) > run.rule.staleness:  # the batch in progress can no longer count
            return True
        if self._called_at[0] != head:
            self._called_at = head, run.now
        timer, patience = run.timer, max(call.patience for call in calls)
        answer_at = self._called_at[1] + longest_grace(timer.pace, run.sharded, patience)
        if not run.sharded:
            batches = max(1, run.rule.batches_left(run.tip, run.model))
            left = grace(timer.pace, run.now - timer.began, batches, patience)
            answer_at = min(answer_at, run.now + left)
        return run.due(answer_at)


class BackgroundRound(RoundActivity):
    """One attempt, with whatever this peer has gathered."""

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._deadline = Deadline(run.settings.timeout, run.now)

    def advance(self) -> None:
        run = self.run
        if self.attempt is not None:
            if (attempt := self.ended_attempt()) is not None:
                self._end(attempt.error)
        elif self.aborted:
            self.done = True
        else:
            fragment = run.rule.fragment(run.tip)
            current = all(run.rule.fragment(update.parent) != fragment for update in run.backlog)
            # Stale batches may still count, unless `prepare_round` finds them too old.
            current |= run.rule.staleness > 0 and not run.tip.drifted
            run.prepare_round(current, training_goes_on=True, then=self._on_prepared)

    def _on_prepared(self, own: RoundMetadata) -> None:
        self.attempt = TreeReduce(self.run, own, Role.CALLED, self._deadline)

    def _end(self, error: BaseException | None) -> None:
        run = self.run
        self.done = True
        if isinstance(error, NoGroupError):
            run.absent = True
            run.log("warning", f"'{run.settings.run_id}' missed a round: {error}")
        elif not may_retry(error):
            self.error = error

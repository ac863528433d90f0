"""A peer that finds a step due asks for a round, and persists until there has been one.

    PREPARING --> WAITING <--> PAUSED, for a joiner whose backlog is full
                   |   ^
                   v   | the attempt failed
                 AVERAGING --> done

WAITING lasts while the run has fewer contributors than `min_group_size`. The request also ends,
without a round, when the run has gone on without this peer or the step is no longer due.
"""

from __future__ import annotations

import enum
import math

from zswarm.protocol.training import roster
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.events import WaitReason
from zswarm.protocol.training.explain import explain_quorum, no_group_error
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.tree_reduce import Role, RoundActivity, TreeReduce, may_retry
from zswarm.wire.training import Phase, RoundMetadata

MAX_PAUSE = 120.0  # for a joiner whose backlog is full
RETRY_AFTER = 0.02


class RequestState(enum.Enum):
    PREPARING = enum.auto()
    WAITING = enum.auto()
    PAUSED = enum.auto()
    AVERAGING = enum.auto()


class RoundRequest(RoundActivity):
    """With `overlap` the trainer leaves after PREPARING, and the rest happens in the background."""

    def __init__(self, run: RunState, deadline: Deadline) -> None:
        super().__init__(run)
        self.state = RequestState.PREPARING
        self._deadline = deadline
        self._own = RoundMetadata()
        self._calling = False
        self._joiners: set[str] = set()
        self._pause_ends: float | None = None
        self._retry_at = -math.inf
        self._trouble = ""  # why the last attempt failed

    def phase(self) -> Phase:
        return Phase.CALLING if self._calling else Phase.READY

    def advance(self) -> None:
        run = self.run
        if self.attempt is not None:
            # One call is enough for all, but somebody has to keep it up.
            self._calling = self._calling or not run.callers()
            if (attempt := self.ended_attempt()) is None:
                return
            self._on_attempt_ended(attempt)
        if self.done or self.aborted:
            self.done = True
        elif self.state is RequestState.PREPARING:
            run.prepare_round(True, run.rule.overlap > 0, self._on_prepared)
        else:
            self._decide()

    def _on_prepared(self, own: RoundMetadata) -> None:
        self._own, self.state = own, RequestState.WAITING

    def _decide(self) -> None:
        run = self.run
        called = bool(run.callers())
        spoiled = not run.data.may_send(run.staged)
        if run.behind() or spoiled or not (called or self._still_due()):
            self.done = True
        elif not run.has_quorum():
            self.state, self._calling = RequestState.WAITING, False
            if run.due(self._deadline.at):
                self._fail(explain_quorum(run))
        elif self._pauses(called):
            self.state, self._calling = RequestState.PAUSED, False
        elif run.due(self._deadline.at):
            self._fail(self._trouble or "each attempt was overtaken by events")
        elif run.due(self._retry_at):
            self.state, self._calling = RequestState.AVERAGING, self._calling or not called
            self.attempt = TreeReduce(run, self._own, Role.CALLER, self._deadline)
            self.advance()

    def _still_due(self) -> bool:
        run = self.run
        if (report := run.staged.report) is not None and report.flush and run.data.round_is_due():
            return True
        if run.rule.missing(run.tip, run.model, run.willing_peers()) > 0:
            return False
        # Local steps may all have proved not to be finite, and then there is nothing to sync.
        return self._own.samples > 0 or (bool(run.others) and not run.rule.local_steps)

    def _pauses(self, called: bool) -> bool:
        """The run pauses once for each joiner that cannot hold another result."""
        run = self.run
        full = roster.full_joiners(run.tip, run.others)
        # An FSDP job has no backlog, so it needs a pause for every download.
        served = (self._joiners & run.others.keys()) - full
        run.paused_for |= {name for name in served if not run.others[name].shards}
        self._joiners = full - run.paused_for
        if called or not self._joiners:
            return False
        if self._pause_ends is None:
            # Half of the user's timeout stays for the round itself.
            self._pause_ends = run.now + min(MAX_PAUSE, (self._deadline.at - run.now) / 2)
        if not run.due(self._pause_ends):
            return True
        run.paused_for |= self._joiners
        return False

    def _on_attempt_ended(self, attempt: TreeReduce) -> None:
        run, error = self.run, attempt.error
        self.state, self._retry_at = RequestState.WAITING, run.now + RETRY_AFTER
        if attempt.committed is not None:
            self.succeeded, weights = True, attempt.committed.weights
            run.paused_for = {n for n in run.paused_for if n in run.others and not weights.get(n)}
        if may_retry(error):
            self._trouble = str(error)
        else:
            self.error = error
        self.done = self.succeeded or attempt.discarded or self.error is not None
        if attempt.was_empty:  # another attempt would send the same again
            self.done = True
        elif not self.done and not self._own.samples and not self._still_due():
            self._calling = False  # or two such peers would go on answering each other's call

    def _fail(self, why: str) -> None:
        self.done, self.error = True, no_group_error(self.run, self._deadline, why)

    def waiting_for(self) -> WaitReason:
        run = self.run
        if self.state is RequestState.PAUSED:
            text = f"paused until {run.labels(self._joiners)} has the state"
        elif self.state is not RequestState.WAITING:
            return super().waiting_for()
        elif not run.has_quorum():
            text = explain_quorum(run)
        else:
            text = self._trouble or "the group has changed"
        return WaitReason("waiting", text, self.began)

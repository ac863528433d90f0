"""The call in which a loader waits, because it has no positions to hand out.

It begins as a step() without a batch, so the model is brought up to date. Then it ends once there
are positions, the run has ended, or it has taken part in one round. The loader calls again if need
be, so each round gets a whole timeout.
"""

from __future__ import annotations

import math

from zswarm.protocol.training.events import DataAwaited, StepCalled, WaitReason
from zswarm.protocol.training.round_request import RETRY_AFTER, RoundRequest
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.trainer_calls import Step
from zswarm.wire.training import Phase

_SHARE_OF_TIMEOUT = 0.25  # that may pass in idleness, since a round may follow


class AwaitData(Step):
    def __init__(self, run: RunState, called: DataAwaited) -> None:
        super().__init__(run, StepCalled(0, usable=False, unverified=called.unverified))
        self._wanted = called.wanted
        self._longest_idle = _SHARE_OF_TIMEOUT * (self.deadline.at - run.now)
        self._request: RoundRequest | None = None
        self._again_at = math.inf
        self._idle = False

    def phase(self) -> Phase:
        return Phase.READY if self._idle else Phase.TRAINING

    def _proceed(self) -> None:
        self._idle = False
        super()._proceed()

    def _wait_for_activity(self) -> None:
        run = self.run
        if not run.rule.overlap:
            run.applies_next = True
        elif self.own is None and run.data.can_draw(self._wanted):
            self._end()

    def _sync(self) -> None:
        run = self.run
        if run.finished or run.behind() or run.data.can_draw(self._wanted):
            self._end()
        elif self._request is not None:
            self._again_at = min(self._again_at, run.now + RETRY_AFTER)
            if self._request.succeeded or run.due(self._again_at):
                self._end()
        elif run.callers() or self._is_due():
            self._request, run.applies_next = RoundRequest(run, self.deadline), not run.rule.overlap
            self._begin(self._request)
        else:
            run.data.take_over(self._wanted, min(run.patience, self._longest_idle))
            self._idle = True
            if run.data.reserved or run.due(self.deadline.began + self._longest_idle):
                self._end()

    def waiting_for(self) -> WaitReason | None:
        run = self.run
        if not self._idle:
            return super().waiting_for()
        busy = [name for name, peer in run.others.items() if peer.leases and peer.leases.drawn]
        text = f"the last samples are in the batches of {run.labels(busy) or 'other peers'}"
        return WaitReason("waiting", text, self.deadline.began)

"""The thread that takes a peer's place in rounds while the peer computes."""

from __future__ import annotations

import logging
import threading
import time

import torch

from zswarm.errors import NonFiniteError, ZswarmError
from zswarm.optim import standing
from zswarm.optim.caller import Caller
from zswarm.optim.lanes import Lanes
from zswarm.optim.meeting import Meeting
from zswarm.optim.seat import Seat, Wait
from zswarm.optim.standing import Phase
from zswarm.optim.summary import Summary

logger = logging.getLogger("zswarm.optim")

_RETRY_AFTER = 0.02


class Deputy:
    """It never touches the model: results wait in the backlog for the next step().

    Attributes:
        yielding: The trainer wants the turn, and gets it before another round starts.
        failure: For the trainer to raise.
    """

    def __init__(self, seat: Seat, lanes: Lanes, caller: Caller) -> None:
        self._seat, self._lanes, self._caller = seat, lanes, caller
        self.yielding = False
        self.failure: Exception | None = None
        self._errand: Summary | None = None
        self._called: tuple[str, float] = ("", 0.0)  # at which head, and since when
        self._thread = threading.Thread(target=self._run, name="zswarm-deputy", daemon=True)
        self._thread.start()

    def take_over(self, own: Summary) -> None:
        """Call a round for what the trainer has staged. The turn comes with it."""
        self._errand = own
        self._seat.nudge.set()

    def _run(self) -> None:
        seat = self._seat
        delay: float | None = None
        while not seat.closed:
            seat.nudge.wait(delay)
            seat.nudge.clear()
            try:
                with torch.no_grad():
                    delay = self._serve()
            except Exception as error:
                delay = None
                if not seat.closed:
                    self.failure = error

    def _serve(self) -> float | None:
        """Returns when to look again, if not only at the next news."""
        seat = self._seat
        errand, self._errand = self._errand, None
        if errand is None:
            delay = self._delay()
            if delay != 0:
                return delay
            if self.yielding or not seat.turn.acquire(blocking=False):
                return None
        before = seat.tip
        try:
            with Wait(seat, seat.options.timeout, foreground=False) as wait:
                if errand is not None:
                    self._call(wait, errand)
                elif self._delay() == 0:
                    self._answer(wait)
        except Exception:
            if errand is None and not seat.closed:
                seat.announce(Phase.OUT)  # or the group would wait for us in vain
            raise
        finally:
            seat.turn.release()
        return 0.0 if seat.tip != before else _RETRY_AFTER

    def _delay(self) -> float | None:
        """How long the trainer still has to come by itself. None if nothing is asked of us."""
        seat = self._seat
        if seat.closed or seat.phase is Phase.OUT:
            return None
        tip, others, now = seat.tip, seat.others(), time.monotonic()
        calls = standing.callers(tip, others)
        if standing.behind(tip, others):
            return 0.0
        if not calls or not seat.admitted(others):
            return None
        if seat.backlog:  # the batch in progress is stale, so there is nothing to wait for
            return 0.0
        if self._called[0] != tip.head:
            self._called = tip.head, now
        patience = max(call.patience for call in calls)
        left = self._called[1] + standing.longest_grace(seat.board.own, patience) - now
        if not seat.site.sharded:
            batches = max(1, seat.method.batches_left(tip))
            left = min(
                left, standing.grace(seat.pace.seconds, seat.pace.elapsed, batches, patience)
            )
        return max(0.0, left)

    def _call(self, wait: Wait, own: Summary) -> None:
        seat = self._seat
        try:
            if update := self._caller.call(wait, own, keep=True):
                seat.backlog.append(update)
        finally:
            if not seat.closed:
                seat.announce(Phase.TRAINING)

    def _answer(self, wait: Wait) -> None:
        seat = self._seat
        if seat.room <= 0 or standing.behind(seat.tip, seat.others()):
            seat.rewind()
            seat.announce(Phase.OUT)
            return
        fragment = seat.method.fragment
        current = all(fragment(update.parent) != fragment(seat.tip) for update in seat.backlog)
        own = seat.method.stage(seat.tip, current, lasting=True)
        try:
            update = Meeting(seat, self._lanes, wait, own, calling=False).attend(keep=True)
        except NonFiniteError:
            raise
        except ZswarmError as error:
            seat.require_open()
            logger.warning("'%s' missed a round: %s", seat.options.run_id, error)
            seat.announce(Phase.OUT)
            return
        if update is not None:
            seat.backlog.append(update)
        seat.announce(Phase.TRAINING)

    def close(self) -> None:
        self._seat.nudge.set()
        self._seat.news.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1.5)

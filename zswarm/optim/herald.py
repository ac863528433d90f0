"""The thread that keeps a peer's records fresh, however long its batches and rounds take."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from zswarm.errors import SchemaMismatchError, ZswarmError
from zswarm.optim import standing, status
from zswarm.optim.seat import Seat
from zswarm.optim.standing import Phase
from zswarm.wire import limits

logger = logging.getLogger("zswarm.optim")

_ASK_TIMEOUT = 3.0
_IDLE_AFTER = 10.0


class Herald:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._topic = f"zswarm/terms/{seat.options.run_id}"
        self._named: set[str] = set()
        seat.swarm.on(self._topic, lambda sender, value: seat.terms.describe())
        self._thread = threading.Thread(target=self._run, name="zswarm-herald", daemon=True)
        self._thread.start()

    def require_fitting_terms(self, newcomer: bool = False) -> None:
        """Raise if the run belongs to peers whose terms differ. A newcomer yields to anyone."""
        seat = self._seat
        view = seat.board.view()
        if not view.strangers:
            return
        if newcomer and not view.fellows:
            peer: str | None = min(view.strangers)
        else:
            peer = standing.prevailing_stranger(seat.board.own, view.fellows, view.strangers)
        if peer is not None:
            error = SchemaMismatchError(
                f"this peer does not fit the run '{seat.options.run_id}' as "
                f"{seat.swarm.label(peer)} has it: {self._difference(peer)}.\n"
                "Use the same model and settings on all peers, or another run_id."
            )
            # This peer is about to exit, and `zswarm status` should still be able to say why.
            swarm, reason = seat.swarm, str(error)[: limits.MAX_TEXT]
            note = {"peer": swarm.peer_id, "name": swarm.name, "prefix": seat.options.run_id}
            with contextlib.suppress(ZswarmError):
                swarm.store("zswarm/mismatch", {**note, "reason": reason}, 120.0, swarm.peer_id)
            raise error

    def _difference(self, peer: str) -> str:
        try:
            answer = self._seat.swarm.request(peer, self._topic, None, timeout=_ASK_TIMEOUT)
        except ZswarmError:
            answer = None
        return self._seat.terms.difference(answer)

    def _run(self) -> None:
        seat = self._seat
        publish_at, waiting = 0.0, False
        try:
            while not seat.closed:
                delay = seat.board.flush()
                now = time.monotonic()
                if now >= publish_at or waiting != (seat.status.doing is not None):
                    publish_at, waiting = now + status.INTERVAL, seat.status.doing is not None
                    idle = seat.pace.elapsed > max(_IDLE_AFTER, 3 * seat.pace.seconds)
                    step, samples = seat.replica.history.step, seat.board.own.samples
                    with contextlib.suppress(ZswarmError):  # full records must not end this thread
                        seat.status.publish(step, samples, idle)
                    self._name_a_stranger()
                seat.chores.wait(min(delay, publish_at - now))
                seat.chores.clear()
        except ZswarmError as error:  # the swarm has stopped, as the next step() will say
            logger.debug("'%s' no longer publishes: %s", seat.options.run_id, error)

    def _name_a_stranger(self) -> None:
        seat = self._seat
        strangers = seat.board.view().strangers
        self._named &= strangers.keys()
        if seat.phase is not Phase.OUT and (new := strangers.keys() - self._named):
            self._named.add(peer := min(new))
            logger.warning(
                "'%s' goes on without %s, whose model or settings differ: %s",
                *(seat.options.run_id, seat.swarm.label(peer), self._difference(peer)),
            )

    def close(self) -> None:
        self._seat.chores.set()
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)
        self._seat.swarm.on(self._topic, None)

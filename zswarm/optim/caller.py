"""When a peer asks for a round, and how it persists until there has been one."""

from __future__ import annotations

import time

from zswarm.errors import NoGroupError
from zswarm.optim import standing
from zswarm.optim.lanes import Lanes
from zswarm.optim.meeting import Meeting
from zswarm.optim.method import Update
from zswarm.optim.seat import Seat, Wait
from zswarm.optim.standing import Phase, Standings
from zswarm.optim.summary import Summary

MAX_PAUSE = 120.0  # for a joiner whose backlog is full

_NOISE = 0.02


class Caller:
    def __init__(self, seat: Seat, lanes: Lanes) -> None:
        self._seat, self._lanes = seat, lanes
        self._paused_for: set[str] = set()  # and they have not contributed since

    def due(self, wait: Wait, hopeful: bool) -> bool:
        """Whether the next round is now. If `hopeful`, waits for batches that make it so."""
        seat = self._seat
        method, pace = seat.method, seat.pace
        while True:
            view = seat.board.view()
            if standing.behind(seat.tip, view.fellows):
                return False
            calls = standing.callers(seat.tip, view.fellows)
            if method.target is None:
                left = method.batches_left(seat.tip)
                patience = max((call.patience for call in calls), default=None)
                return left == 0 or (
                    patience is not None and not standing.grace(pace.seconds, 0, left, patience)
                )
            missing = self._missing(view.fellows)
            if calls or missing <= 0:
                return True
            if not hopeful:
                return False
            horizon = seat.options.patience
            if horizon is None:
                horizon = standing.horizon(pace.seconds, pace.size, missing)
            company = seat.company(view.fellows)
            if standing.imminent(seat.tip, company, view.ages(), horizon) < missing:
                return False
            if seat.phase is not Phase.READY:
                seat.announce(Phase.READY)
            wait.pause("waiting", self._explain_batches, max(horizon / 2, _NOISE / 4))

    def _missing(self, others: Standings) -> int:
        seat = self._seat
        if seat.method.target is None or seat.tip.drifted:
            return 0
        own = seat.method.pending(seat.tip)
        return seat.method.target - own - standing.gathered(seat.tip, seat.company(others))

    def call(self, wait: Wait, own: Summary, keep: bool) -> Update | None:
        """Returns None if there is no call for the round any more, or if it went without us."""
        seat = self._seat
        pause_ends: float | None = None
        discards = seat.discards
        while True:
            others = seat.others()
            called = bool(standing.callers(seat.tip, others))
            if standing.behind(seat.tip, others) or seat.discards != discards:
                return None
            if not called and (self._missing(others) > 0 or own.samples + len(others) == 0):
                return None
            if not seat.admitted(others):
                if wait.expired:
                    raise self._no_group(wait, self._explain_company())
                self._stand_ready()
                wait.pause("waiting", self._explain_company)
                continue
            joiners = standing.holders(seat.tip, others) - self._paused_for
            if joiners and not called:
                pause_ends = pause_ends or time.monotonic() + MAX_PAUSE
                if time.monotonic() < pause_ends and not wait.expired:
                    self._pause_for(joiners, wait)
                    continue
                self._paused_for |= joiners
                wait.restart()
            if wait.expired:
                raise self._no_group(wait, wait.trouble or "each attempt was overtaken by events")
            if not called or seat.phase is Phase.OUT:  # one call is enough for all
                seat.announce(Phase.CALLING)
            if update := Meeting(seat, self._lanes, wait, own, calling=True).attend(keep):
                weights = update.result.weights
                self._paused_for = {
                    p for p in self._paused_for & others.keys() if not weights.get(p)
                }
                return update
            wait.pause("waiting", lambda: wait.trouble or "the group has changed", _NOISE)

    @property
    def _least(self) -> int:
        return self._seat.options.min_group_size

    def _stand_ready(self) -> None:
        if self._seat.phase is not Phase.READY:
            self._seat.announce(Phase.READY)

    def _pause_for(self, joiners: set[str], wait: Wait) -> None:
        seat = self._seat
        self._stand_ready()
        wait.pause("waiting", lambda: f"paused until {seat.labels(joiners)} has the state")
        others = seat.others()
        done = (joiners & others.keys()) - standing.holders(seat.tip, others)
        # An FSDP site has no backlog, so it needs a pause for every load.
        self._paused_for |= {peer for peer in done if not others[peer].shards}

    def _explain_batches(self) -> str:
        seat = self._seat
        busy = [name for name, peer in seat.others().items() if peer.phase is Phase.TRAINING]
        return f"the batches of {seat.labels(busy)} are about to complete the global batch"

    def _explain_company(self) -> str:
        seat = self._seat
        view = seat.board.view()
        ready = standing.trainers(seat.tip, view.fellows)
        rows = [(f"{seat.swarm.label(seat.swarm.peer_id)} (this peer)", "ready")]
        for info in seat.swarm.peers():
            peer = info.peer_id
            if peer in view.strangers:
                why = "has another model or other settings"
            elif peer not in view.fellows:
                why = "alive, but not in this run"
            elif peer in ready:
                least = view.fellows[peer].least
                why = (
                    "ready" if least <= self._least else f"ready, but its min_group_size is {least}"
                )
            elif view.fellows[peer].phase is Phase.FOLLOWING:
                why = "is still loading the state"
            else:
                why = "has fallen behind, and has not called step() since"
            rows.append((seat.swarm.label(peer), why))
        width = max(len(label) for label, _ in rows[:20])
        lines = [f"  {label:<{width}}  {why}" for label, why in rows[:20]]
        return "\n".join([f"{self._least} peers needed, {len(ready) + 1} ready.", *lines])

    def _no_group(self, wait: Wait, why: str) -> NoGroupError:
        return NoGroupError(
            f"no group for '{self._seat.options.run_id}' after {wait.seconds:.0f} s: {why}\n"
            "Nothing is lost, and step() may be called again. Start more peers, lower "
            "min_group_size, or raise timeout."
        )

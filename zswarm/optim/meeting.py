"""One attempt at the next link of the chain: a single round, or the rounds of all its stages."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import logging
from collections.abc import Callable

from msgspec.structs import replace

from zswarm.errors import NoGroupError, NonFiniteError, OutcomeUnknownError, RoundError
from zswarm.optim import standing
from zswarm.optim import summary as summaries
from zswarm.optim.history import digest
from zswarm.optim.lanes import Lanes
from zswarm.optim.method import Update
from zswarm.optim.options import DEFAULT_TIMEOUT
from zswarm.optim.seat import Seat, Wait
from zswarm.optim.stages import Plan, delegate
from zswarm.optim.standing import Phase
from zswarm.optim.summary import Summary
from zswarm.results import GroupRules, RoundResult

logger = logging.getLogger("zswarm.optim")

_MATCHMAKING_LIMIT = 50.0  # an averager's step() without a timeout gives up at 60 s


class _Overtaken(Exception):
    """The board has changed, so that the group that we seek will not form."""


@dataclasses.dataclass
class _Outcome:
    result: RoundResult
    parts: dict[str, Summary]  # of the contributors


class Meeting:
    """Args:
    own: What is staged in the scratch.
    calling: Whether this peer wants the round itself, or only answers a call.
    """

    def __init__(self, seat: Seat, lanes: Lanes, wait: Wait, own: Summary, calling: bool) -> None:
        self._seat, self._lanes, self._wait, self._calling = seat, lanes, wait, calling
        self._own = replace(own, shards=seat.shards, following=seat.phase is Phase.FOLLOWING)
        self._me = seat.swarm.peer_id
        self._tip = seat.tip
        self._fragment = seat.method.fragment(seat.tip)
        others = seat.others()
        self._present = standing.expected(seat.tip, others)
        self._followers = {peer for peer in self._present if others[peer].phase is Phase.FOLLOWING}
        patience = max([seat.patience, *(c.patience for c in standing.callers(seat.tip, others))])
        self._matchmaking_time = seat.swarm.peer_timeout + max(
            (standing.longest_grace(others[peer], patience) for peer in self._present), default=0
        )
        # Peers that have just died keep their place, as the others may not have heard yet.
        roster = self._present | seat.last_present | {self._me}
        self._plan = Plan(roster, seat.options.max_group_size)

    def attend(self, keep: bool) -> Update | None:
        """Returns None, with the contribution as it was, if nothing was committed here.

        With `keep`, the update has its own copy of the result.
        """
        seat = self._seat
        several = self._plan.stages > 1 or seat.site.sharded
        if several:
            seat.site.shardwise("back_up", self._fragment)
        decided = None
        try:
            decided = self._climb(0, self._own)
        except _Overtaken:
            pass
        except NonFiniteError:
            raise
        except RoundError as error:
            logger.info("a round of '%s' failed: %s", seat.options.run_id, error)
            self._wait.trouble = str(error)
            if isinstance(error, OutcomeUnknownError):
                seat.site.shardwise("discard")
        finally:
            if several and not seat.closed:
                seat.site.shardwise("conclude", decided is not None and decided[0].samples > 0)
        if decided is None or decided[0].samples == 0:
            return None
        summary, result = decided
        if self._plan.stages > 1:
            result = dataclasses.replace(
                result,
                round_id=summary.decision,
                peers=tuple(sorted(summary.weights)),
                contributors=tuple(sorted(summary.weights)),
                weights=summary.weights,
            )
        history = seat.method.extend(self._tip, summary.decision, summary)
        flats = seat.method.scratches[self._fragment].copy() if keep else None
        seat.tip, seat.established, seat.last_present = history, True, self._present
        seat.pace.computed = 0.0
        return Update(self._tip, history, summary, result, flats, seat.method.receipt())

    def _climb(self, stage: int, own: Summary) -> tuple[Summary, RoundResult]:
        """Reduce from this stage up. The scratch then holds the run's one result."""
        outcome = self._reduce(stage, own)
        merged = summaries.merge(outcome.parts, outcome.result.weights)
        if stage == 0:
            self._seat.look_for_twins(own, outcome.parts)
        if stage == self._plan.stages - 1:
            return replace(merged, decision=outcome.result.round_id), outcome.result
        followers = {peer for peer, part in outcome.parts.items() if part.following}
        decided = Summary()
        if delegate(outcome.parts, followers) == self._me:
            try:
                decided = self._climb(stage + 1, summaries.for_next_stage(merged, own))[0]
            except (_Overtaken, RoundError, NoGroupError):
                self._hand_down(outcome, decided)  # so that the group does not wait in vain
                raise
        return self._hand_down(outcome, decided), outcome.result

    def _reduce(self, stage: int, own: Summary) -> _Outcome:
        seat, plan = self._seat, self._plan
        self._present &= standing.expected(self._tip, seat.others())
        members = plan.members(stage, self._me, self._present, self._followers)
        # With company, a group of one is a failure to meet, and never a step.
        least = min(2, len(members))
        if plan.stages == 1:
            least = max(least, seat.options.min_group_size, 1 if self._calling else 2)

        def overtaken() -> bool:
            others = seat.others()
            if standing.behind(self._tip, others):
                return True
            if stage == 0 and not self._calling and not standing.callers(self._tip, others):
                return True
            gone = members - standing.expected(self._tip, others) - {self._me}
            # The averager stops waiting for the dead by itself, but a delegate has a successor.
            regroup = stage > 0 or len(members) - len(gone) < least
            return bool(gone) and (regroup or any(peer in others for peer in gone))

        cell = plan.cell(stage, self._me)
        while True:
            rules = GroupRules(
                key=digest(seat.terms.digest, self._tip.head, plan.stages - stage, stage, cell),
                expect=sorted(members)[:256],
                min_size=1,
                min_contributors=least,
                matchmaking_time=self._matchmaking_time,
            )
            try:
                return self._round(own, own.samples, stage > 0, rules, overtaken)
            except _Overtaken:
                if stage == 0 or standing.behind(self._tip, seat.others()):
                    raise
            self._present &= standing.expected(self._tip, seat.others())
            members = plan.members(stage, self._me, self._present, self._followers)
            least = min(2, len(members))

    def _hand_down(self, outcome: _Outcome, decided: Summary) -> Summary:
        """The delegate alone has weight, so the lossless mean is its result, bit for bit."""
        rules = GroupRules(
            key=digest("down", outcome.result.round_id),
            expect=sorted(outcome.parts),
            min_size=1,
            matchmaking_time=DEFAULT_TIMEOUT,
        )

        def overtaken() -> bool:
            # The delegate may have been cut off in the commit, and so not know of its task.
            others = self._seat.others()
            chief = delegate(outcome.parts, {p for p, s in outcome.parts.items() if s.following})
            return chief in others and others[chief].phase is Phase.OUT

        own = summaries.for_next_stage(decided, self._own)
        handed = self._round(own, 1 if decided.decision else 0, True, rules, overtaken)
        for peer, part in handed.parts.items():
            if handed.result.weights[peer] > 0 and part.decision:
                return part
        raise RoundError("this group's delegate came back without a result")

    def _round(
        self,
        own: Summary,
        weight: float,
        exact: bool,
        rules: GroupRules,
        overtaken: Callable[[], bool],
    ) -> _Outcome:
        seat, wait = self._seat, self._wait
        exact = exact or self._tip.drifted
        averager = self._lanes.roll_call or self._lanes.lane(self._fragment, exact)
        timeout = wait.left
        if timeout is None and (rules.matchmaking_time or 0) > _MATCHMAKING_LIMIT:
            timeout = (rules.matchmaking_time or 0) + 6 * DEFAULT_TIMEOUT
        future = averager.step(
            weight=weight, gather=own.encode(), timeout=timeout, wait=False, rules=rules
        )
        future.add_done_callback(lambda _: seat.news.set())
        try:
            while not future.done():
                # A cancel fails once we hold the result, so no commit of our own is ever lost.
                if overtaken() and future.cancel():
                    raise _Overtaken
                wait.pause("averaging", averager.waiting_for)
        except BaseException:
            if not future.cancel():  # an interrupt during the commit
                concurrent.futures.wait([future], timeout=1.0)
                seat.method.discard()
            raise
        if future.cancelled():
            seat.require_open()
            raise _Overtaken
        result = future.result()
        parts = {peer: summaries.decode(result.gathered[peer]) for peer in result.contributors}
        if seat.site.sharded:
            sites = {peer: part.shards for peer, part in parts.items()}
            if any(len(ranks) != seat.site.size for ranks in sites.values()):
                raise RoundError("a site did not name all of its ranks")
            arguments = self._fragment, exact, result.round_id, weight, sites
            if trouble := seat.site.shardwise("mirror", *arguments):
                raise RoundError(trouble[0])
        return _Outcome(result, parts)

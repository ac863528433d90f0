"""One attempt at the next link of the chain: a single round, or the rounds of all its stages."""

from __future__ import annotations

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
from zswarm.optim.seat import Seat, Wait
from zswarm.optim.stages import TOP, Plan, Roster, delegate, reluctance
from zswarm.optim.standing import Phase, Standings
from zswarm.optim.summary import Summary
from zswarm.optim.vigil import Overtaken, watch_round
from zswarm.results import GroupRules, RoundResult
from zswarm.wire import limits

logger = logging.getLogger("zswarm.optim")

STAGE_TIME = 3600.0  # how long a stage waits for live groups that are busy with another

_LONGEST_MEETING = 2e6  # above what any patience gives, whatever a member claims


@dataclasses.dataclass
class _Outcome:
    result: RoundResult
    parts: dict[str, Summary]  # of the contributors


class Meeting:
    """The plan follows the board. Whoever finds a finished stage out of date starts over.

    Args:
        own: What is staged in the scratch.
        calling: Whether this peer wants the round itself, or only answers a call.
    """

    def __init__(self, seat: Seat, lanes: Lanes, wait: Wait, own: Summary, calling: bool) -> None:
        self._seat, self._lanes, self._wait, self._calling = seat, lanes, wait, calling
        self._own = replace(
            own,
            shards=seat.shards,
            reluctance=reluctance(seat.swarm.client_mode, seat.phase is Phase.FOLLOWING),
            failures=seat.failures,
        )
        self._wanted = 1 if seat.phase is Phase.FOLLOWING else seat.options.min_group_size
        self._me = seat.swarm.peer_id
        self._tip = seat.tip
        self._fragment = seat.method.fragment(seat.tip)
        self._roster: Roster = {}
        self._planned: list[tuple[str, Roster]] = []
        self._passed: list[str] = []  # the groups that have sent this peer on
        self._staged = self._route(seat.others())[0][0] != TOP

    def attend(self, keep: bool) -> Update | None:
        """Returns None, with the contribution as it was, if nothing was committed here.

        With `keep`, the update has its own copy of the result.
        """
        seat = self._seat
        several = self._staged or seat.site.sharded
        if several:
            seat.site.shardwise("back_up", self._fragment)
        summary = Summary()
        try:
            summary, result = self._climb(self._own)
        except Overtaken:
            pass
        except (RoundError, NoGroupError) as error:
            if isinstance(error, NonFiniteError) or not (several or isinstance(error, RoundError)):
                raise
            logger.info("a round of '%s' failed: %s", seat.options.run_id, error)
            self._wait.trouble = str(error)
            if isinstance(error, OutcomeUnknownError):
                seat.site.shardwise("discard")
        finally:
            if several and not seat.closed:
                seat.site.shardwise("conclude", summary.samples > 0)
            if self._staged and not summary.samples and not seat.closed:
                seat.failures += 1
                seat.board.amend(failures=seat.failures)  # so that no group waits for us in vain
        if not summary.samples:
            return None
        if self._staged:
            peers = tuple(sorted(summary.weights))
            result = dataclasses.replace(
                result,
                round_id=summary.decision,
                peers=peers,
                contributors=peers,
                weights=summary.weights,
            )
        history = seat.method.extend(self._tip, summary.decision, summary)
        flats = seat.method.scratches[self._fragment].copy() if keep else None
        seat.tip, seat.established, seat.pace.computed = history, True, 0.0
        return Update(self._tip, history, summary, result, flats, seat.method.receipt())

    def _route(self, others: Standings) -> list[tuple[str, Roster]]:
        roster = {
            peer: reluctance(others[peer].client, others[peer].phase is Phase.FOLLOWING)
            for peer in standing.expected(self._tip, self._seat.company(others))
        }
        roster[self._me] = self._own.reluctance
        if roster != self._roster:
            self._roster = roster
            self._planned = Plan(roster, self._seat.options.max_group_size).route(self._me)
        return self._planned

    def _next_group(self, others: Standings) -> tuple[str, Roster] | None:
        """None if this attempt has no future."""
        route, stage = self._route(others), len(self._passed)
        if standing.behind(self._tip, others) or self._staged != (route[0][0] != TOP):
            return None
        if not self._seat.admitted(others):
            return None
        on_course = len(route) > stage and [name for name, _ in route[:stage]] == self._passed
        return route[stage] if on_course else None

    def _climb(self, own: Summary) -> tuple[Summary, RoundResult]:
        """Reduce from the next stage up. The scratch then holds the run's one result."""
        name, outcome = self._reduce(own)
        merged = summaries.merge(outcome.parts, outcome.result.weights)
        if not self._passed:
            self._seat.look_for_twins(own, outcome.parts)
        if name == TOP:
            # Lists of contributors are cut at MAX_LISTED on their way up.
            if self._staged and len(merged.weights) < min(self._wanted, summaries.MAX_LISTED):
                raise RoundError(f"{self._wanted} peers needed, {len(merged.weights)} came")
            return replace(merged, decision=outcome.result.round_id), outcome.result
        chief = delegate({peer: part.reluctance for peer, part in outcome.parts.items()})
        decided = Summary()
        if chief == self._me:
            self._passed.append(name)
            decided = self._climb(summaries.for_next_stage(merged, own))[0]
        return self._hand_down(outcome, chief, decided), outcome.result

    def _reduce(self, own: Summary) -> tuple[str, _Outcome]:
        while (group := self._next_group(self._seat.others())) is not None:
            try:
                return group[0], self._meet(own, *group)
            except Overtaken:
                if not self._passed:
                    raise
        raise Overtaken

    def _meet(self, own: Summary, name: str, members: Roster) -> _Outcome:
        seat, stage = self._seat, len(self._passed)
        # With company, a group of one is a failure to meet, and never a step.
        least = min(2, len(members))
        if not self._staged:
            wanted = min(self._wanted, limits.MAX_GROUP)
            least = max(least, wanted, 1 if self._calling else 2)

        def overtaken() -> bool:
            others = seat.others()
            group = self._next_group(others)
            if group is None or group[0] != name:
                return True
            if seat.phase is not Phase.CALLING and not standing.callers(self._tip, others):
                if self._calling:
                    seat.announce(Phase.CALLING)  # the peer that called has gone
                elif stage == 0:
                    return True
            if stage > 0:
                return group[1].keys() != members.keys()
            # The averager stops waiting for the dead by itself.
            gone = members.keys() - group[1].keys()
            return bool(gone) and (len(group[1]) < least or any(peer in others for peer in gone))

        rules = GroupRules(
            key=digest(seat.terms.digest, self._tip.head, stage, name),
            expect=list(members),
            min_size=1,
            min_contributors=least,
            matchmaking_time=STAGE_TIME if stage else self._matchmaking_time(members),
        )
        return self._round(own, own.samples, stage > 0, rules, overtaken)

    def _matchmaking_time(self, members: Roster) -> float:
        """Every member either comes, steps out or dies within this time, unless it is stuck."""
        seat = self._seat
        others = seat.others()
        patience = max([seat.patience, *(c.patience for c in standing.callers(self._tip, others))])
        graces = (standing.longest_grace(others[p], patience) for p in others.keys() & members)
        return min(seat.swarm.peer_timeout + max(graces, default=0), _LONGEST_MEETING)

    def _hand_down(self, outcome: _Outcome, chief: str, decided: Summary) -> Summary:
        """The delegate alone has weight, so the lossless mean is its result, bit for bit."""

        def waiting() -> set[str]:
            others = self._seat.others()
            return {self._me} | {
                peer
                for peer, part in outcome.parts.items()
                if peer in others
                and others[peer].failures <= part.failures
                and others[peer].tip.rank <= self._tip.rank
            }

        own = summaries.for_next_stage(decided, self._own)
        while chief in (members := waiting()):
            rules = GroupRules(
                key=digest("down", outcome.result.round_id),
                expect=members,
                min_size=1,
                matchmaking_time=STAGE_TIME,
            )
            try:
                handed = self._round(
                    own, int(chief == self._me), True, rules, lambda: not members <= waiting()
                )
            except Overtaken:
                continue
            if chief in handed.parts and handed.parts[chief].decision:
                return handed.parts[chief]
            break
        raise Overtaken

    def _round(
        self,
        own: Summary,
        weight: float,
        exact: bool,
        rules: GroupRules,
        overtaken: Callable[[], bool],
    ) -> _Outcome:
        seat = self._seat
        exact = exact or self._tip.drifted
        averager = self._lanes.roll_call or self._lanes.lane(self._fragment, exact)
        gather = own.encode()
        if own.weights and len(gather) > limits.MAX_GATHER_BYTES:
            raise RoundError("a member sent a summary that is too large to pass on")
        result = watch_round(seat, self._wait, averager, weight, gather, rules, overtaken)
        parts = {peer: summaries.decode(result.gathered[peer]) for peer in result.contributors}
        if seat.site.sharded:
            sites = {peer: part.shards for peer, part in parts.items()}
            if any(len(ranks) != seat.site.size for ranks in sites.values()):
                raise RoundError("a site did not name all of its ranks")
            arguments = self._fragment, exact, result.round_id, weight, sites
            if trouble := seat.site.shardwise("mirror", *arguments):
                raise RoundError(trouble[0])
        return _Outcome(result, parts)

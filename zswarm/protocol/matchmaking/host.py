"""The host's side of matchmaking: it gathers seekers and starts their rounds.

A host serves whoever asks, whether or not it has called step() itself. It leads the round of a
group that it is part of.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.matchmaking.grouping import (
    READY,
    GroupDecision,
    WaitingSeeker,
    decide,
    left_out,
)
from zswarm.protocol.matchmaking.plan import plan
from zswarm.protocol.membership import Membership
from zswarm.protocol.rollcall import PendingRollCall, RollCalls
from zswarm.wire import limits
from zswarm.wire.base import Payload
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, Join, Leave, Waiting, pack_gathers

_MIXING_SECONDS = 0.5
_REPORT_SECONDS = 0.05  # most waits end sooner, and need no explanation


@dataclass(slots=True)
class _UsedTicket:
    """A peer's latest ticket that was used up."""

    ticket: int
    at: float
    begin: tuple[Begin, Payload] | None = None  # kept for a while, in case it was lost
    next_rounds: int | None = None


@dataclass(slots=True)
class _PrefixQueue:
    seekers: dict[str, WaitingSeeker] = field(default_factory=dict)
    visits: dict[str, _UsedTicket] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)  # were waited for in vain, and have not come since
    verdicts: dict[str, GroupDecision] = field(default_factory=dict)  # for each seeker
    review_at: float = math.inf
    report_at: float = math.inf
    call: PendingRollCall | None = None
    confirmed: int = -1  # the version of the view that a roll call has confirmed


class Host(StateMachine):
    def __init__(self, ctx: Context, membership: Membership, roll_calls: RollCalls) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._roll_calls = roll_calls
        self._pools: dict[str, _PrefixQueue] = {}
        self._rounds = 0
        self._sweep_at = 0.0
        self.messages = {Join: self._on_join, Leave: self._on_leave}

    def tick(self) -> None:
        ctx = self.ctx
        if self._pools and ctx.now >= self._sweep_at:
            self._sweep_at = ctx.now + ctx.beat
            for prefix, pool in list(self._pools.items()):
                self._sweep(prefix, pool)
        for prefix, pool in self._pools.items():
            if pool.seekers and ctx.due(pool.review_at):
                self._review(prefix, pool)
            if pool.seekers and ctx.due(pool.report_at):
                pool.report_at = math.inf
                for seeker in pool.seekers.values():
                    self._report(prefix, pool, seeker)

    def peer_lost(self, peer: str, reason: str) -> None:
        for pool in self._pools.values():
            pool.seekers.pop(peer, None)
            pool.idle.discard(peer)

    def view_changed(self) -> None:
        for prefix, pool in self._pools.items():
            if pool.seekers and overlay.is_small(self.ctx.view):
                self._review(prefix, pool)
            elif pool.seekers:  # changes come in floods there
                pool.review_at = min(pool.review_at, self.ctx.now + _REPORT_SECONDS)
                self.ctx.wake(pool.review_at)

    def _sweep(self, prefix: str, pool: _PrefixQueue) -> None:
        ctx = self.ctx
        old = ctx.now - ctx.peer_timeout
        if stale := [seeker for seeker in pool.seekers.values() if seeker.refreshed < old]:
            for seeker in stale:
                del pool.seekers[seeker.peer]
            self._review(prefix, pool)
        for peer, visit in list(pool.visits.items()):
            if visit.at < old:
                visit.begin = None
                if peer not in ctx.view.live:
                    del pool.visits[peer]
        if not pool.seekers and prefix not in ctx.view.offers:
            del self._pools[prefix]

    def _on_join(self, sender: str, join: Join, _: Payload) -> None:
        ctx, wish = self.ctx, join.wish
        if sender not in ctx.view.offers.get(join.prefix, ()):
            self._membership.sync(sender)
            if sender not in ctx.view.live or len(self._pools) >= 4 * limits.MAX_OFFERS:
                return
        pool = self._pools.get(join.prefix) or self._pools.setdefault(join.prefix, _PrefixQueue())
        visit = pool.visits.get(sender)
        if visit is not None and join.ticket <= visit.ticket:
            if join.ticket == visit.ticket and visit.begin is not None:
                ctx.send(sender, *visit.begin)
            return
        known = pool.seekers.get(sender)
        if known is not None and join.ticket < known.ticket:
            return
        repeat = known is not None and join.ticket == known.ticket
        if known is not None and repeat:
            known.wish, known.refreshed = wish, ctx.now
        else:
            client = sender in ctx.view.clients
            if client and wish.auxiliary:
                return
            mode = Mode.AUX if wish.auxiliary else Mode.CLIENT if client else Mode.NODE
            pool.seekers.pop(sender, None)
            # Peers of one pace are at most one of their own intervals apart.
            mixing = max(_MIXING_SECONDS, ctx.now - visit.at if visit is not None else 0.0)
            now = ctx.now
            pool.seekers[sender] = WaitingSeeker(
                sender, join.ticket, wish, mode, now, now + wish.patience, now, now + mixing
            )
            pool.idle.discard(sender)
            self._report_soon(pool)
        self._review(join.prefix, pool)
        if repeat and sender in pool.seekers:
            self._report(join.prefix, pool, pool.seekers[sender])

    def _on_leave(self, sender: str, leave: Leave, _: Payload) -> None:
        pool = self._pools.get(leave.prefix)
        seeker = pool.seekers.get(sender) if pool is not None else None
        if pool is not None and seeker is not None and seeker.ticket <= leave.ticket:
            del pool.seekers[sender]
            pool.visits[sender] = _UsedTicket(leave.ticket, self.ctx.now)
            self._report_soon(pool)
            self._review(leave.prefix, pool)

    def _report_soon(self, pool: _PrefixQueue) -> None:
        pool.report_at = min(pool.report_at, self.ctx.now + _REPORT_SECONDS)
        self.ctx.wake(pool.report_at)

    def _review(self, prefix: str, pool: _PrefixQueue) -> None:
        while self._form_one(prefix, pool):
            pass
        self.ctx.wake(pool.review_at)
        if not pool.seekers:
            pool.report_at = math.inf
            if pool.call is not None:
                self._roll_calls.cancel(pool.call)
                pool.call = None

    def _form_one(self, prefix: str, pool: _PrefixQueue) -> bool:
        pool.review_at = math.inf
        pool.verdicts = {}
        for party in _parties(pool):
            missing, missing_helpers = self._missing(prefix, pool, party)
            # Do not wait for a peer that cannot get here, or that would be left out if it did.
            if futile := {*self.ctx.view.unreachable, *left_out(party, missing + missing_helpers)}:
                missing = [peer for peer in missing if peer not in futile]
                missing_helpers = [peer for peer in missing_helpers if peer not in futile]
            rounds = max(seeker.wish.rounds for seeker in party)

            def is_coming(peer: str, rounds: int = rounds) -> bool:
                """Not if it has already had the round that this party is waiting for."""
                visit = pool.visits.get(peer)
                return peer not in pool.idle and (visit is None or visit.next_rounds != rounds + 1)

            verdict = decide(party, missing, missing_helpers, is_coming, self.ctx.now)
            if verdict.early and not self._view_is_complete(prefix, pool, party):
                verdict.group, verdict.reason = [], "checking that no averager is missing"
            if verdict.group:
                if verdict.gave_up:
                    pool.idle.update(missing)
                self._begin(prefix, pool, verdict.group)
                return True
            pool.review_at = min(pool.review_at, verdict.review_at)
            pool.verdicts.update((seeker.peer, verdict) for seeker in party)
        return False

    def _missing(
        self, prefix: str, pool: _PrefixQueue, party: list[WaitingSeeker]
    ) -> tuple[list[str], list[str]]:
        """The live averagers that could join this party and are not seeking: peers, helpers."""
        view = self.ctx.view
        offers = view.offers.get(prefix, {})
        wishes = [seeker.wish for seeker in party]
        excused = {peer for wish in wishes for peer in wish.excuse}
        if lists := [wish.expect for wish in wishes if wish.expect is not None]:
            expected = dict.fromkeys(peer for peers in dict.fromkeys(lists) for peer in peers)
            absent = [p for p in expected if p in view.live and p not in pool.seekers]
            if lists[0] and party[0].wish.cell < 0:
                # Someone who seeks under another key may be about to catch up with ours.
                inside = {seeker.peer for seeker in party}
                absent += [p for p in expected if p in pool.seekers and p not in inside]
            elif party[0].wish.cell >= 0:
                # Where two lines cross at their host, one peer may still wait for the earlier line.
                rounds = max(wish.rounds for wish in wishes)
                seeking = (pool.seekers[p] for p in expected if p in pool.seekers)
                line = party[0].wish.cell
                absent += [
                    s.peer for s in seeking if s.wish.cell != line and s.wish.rounds < rounds
                ]
            return [peer for peer in absent if peer not in excused], []
        schema = max(wish.schema for wish in wishes)
        absent = [
            peer
            for peer, offer in offers.items()
            if peer not in pool.seekers
            and peer not in excused
            and (not schema or offer.schema in ("", schema))
        ]
        helpers = [peer for peer in absent if offers[peer].helper]
        return [peer for peer in absent if not offers[peer].helper], helpers

    def _view_is_complete(
        self, prefix: str, pool: _PrefixQueue, party: list[WaitingSeeker]
    ) -> bool:
        """Whether the seekers know of no other peer, and all others deny having this prefix."""
        ctx, view = self.ctx, self.ctx.view
        if any(seeker.wish.expect is not None for seeker in party):
            return True
        if pool.confirmed != view.version and pool.call is None:
            offers = view.offers.get(prefix, {})
            unsure = [
                peer
                for peer, member in (view.live.items() if overlay.is_small(view) else ())
                if peer not in offers
                and peer != ctx.me
                and member.role != "observer"
                and peer not in view.unreachable
            ]

            def answered() -> None:
                if pool.call is not None and not pool.call.waiting:
                    pool.confirmed = asked_at
                pool.call = None
                self._review(prefix, pool)

            asked_at = view.version
            if unsure:
                pool.call = self._roll_calls.start(unsure, 2 * ctx.peer_timeout, answered)
            else:
                pool.confirmed = view.version
        return pool.confirmed == view.version and all(
            seeker.wish.digest == view.digest.total for seeker in party if seeker.peer != ctx.me
        )

    def _begin(self, prefix: str, pool: _PrefixQueue, group: list[WaitingSeeker]) -> None:
        ctx = self.ctx
        self._rounds += 1
        begin = plan(prefix, f"{ctx.me}.{self._rounds}", group)
        gathers = pack_gathers([seeker.wish.gather for seeker in group])
        for seeker in group:
            del pool.seekers[seeker.peer]
            pool.visits[seeker.peer] = _UsedTicket(
                seeker.ticket, ctx.now, (begin, gathers), begin.rounds
            )
            ctx.send(seeker.peer, begin, gathers)
        if pool.seekers:
            self._report_soon(pool)

    def _report(self, prefix: str, pool: _PrefixQueue, seeker: WaitingSeeker) -> None:
        ctx = self.ctx
        verdict = pool.verdicts.get(seeker.peer) or GroupDecision(reason="no contributor is ready")
        notes: dict[str, str] = {}
        place = seeker.wish.key, seeker.wish.cell
        for peer, other in pool.seekers.items():
            if peer in verdict.shunned:
                notes[peer] = (
                    "ready, but left out because it stalled a round, or a link to it is down"
                )
            elif (
                (other.wish.key, other.wish.cell) != place
                and other.wish.schema
                and seeker.wish.schema
            ):
                notes[peer] = "ready, but for another step"
            else:
                notes[peer] = READY
        for peer, visit in pool.visits.items():
            if peer not in notes and peer in ctx.view.live:
                notes[peer] = f"alive, but has not called step() for {ctx.now - visit.at:.0f} s"
        for peer in pool.call.waiting if pool.call is not None else ():
            notes[peer] = "has not said whether it has this prefix"
        rows = tuple(notes.items())[: limits.MAX_GROUP]
        ctx.send(seeker.peer, Waiting(prefix, seeker.ticket, verdict.reason, rows))
        disputed = seeker.wish.expect is None and seeker.wish.digest != ctx.view.digest.total
        if disputed and seeker.peer != ctx.me:
            self._membership.sync(seeker.peer)


def _parties(pool: _PrefixQueue) -> list[list[WaitingSeeker]]:
    """Seekers that may share a round. Those without a schema of their own fit every party."""
    parties: dict[object, list[WaitingSeeker]] = {}
    anywhere: list[WaitingSeeker] = []
    for seeker in pool.seekers.values():
        wish = seeker.wish
        if wish.helper or not wish.schema:
            anywhere.append(seeker)
        else:
            exactly = frozenset(wish.expect or ()) if wish.exact else None
            parties.setdefault((wish.schema, wish.key, wish.cell, exactly), []).append(seeker)
    if not parties:
        return [anywhere] if any(not seeker.wish.helper for seeker in anywhere) else []
    if not anywhere:
        return list(parties.values())
    return [
        sorted(
            party + [s for s in anywhere if s.wish.schema in ("", party[0].wish.schema)],
            key=lambda s: s.arrived,
        )
        for party in parties.values()
    ]

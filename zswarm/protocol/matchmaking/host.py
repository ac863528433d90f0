"""Runs on the peer that forms groups: gathers the peers that ask for one, and starts their rounds.

A host serves whoever asks, whether or not it has called step() itself. It leads the round of a
group that it is part of. For each prefix, a peer's ticket is in one of these states:

    waiting    Entered on `Join`. Each repeat is answered with `Waiting` and the reason.
               A group forms, or `Leave` arrives -> used.
               The peer dies, or sends no `Join` for `peer_timeout` -> forgotten.
    used       A repeated `Join` gets the same `Begin` again, in case that was lost.
               A `Join` with a higher ticket -> waiting.

Seekers that may share a round, since their schema and key agree, are a *party*. Each party is
reviewed whenever a seeker comes or goes, the view changes, or a deadline passes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.matchmaking.grid import lines_if_full
from zswarm.protocol.matchmaking.grouping import (
    OPENING_LINKS,
    READY,
    GroupDecision,
    WaitingSeeker,
    decide,
    left_out,
    links_awaited_until,
)
from zswarm.protocol.matchmaking.plan import is_bulk, plan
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
    next_rounds: int | None = None  # its count of rounds, once that round commits


@dataclass(slots=True)
class _PrefixQueue:
    """The seekers of one prefix, in order of arrival."""

    seekers: dict[str, WaitingSeeker] = field(default_factory=dict)
    used_tickets: dict[str, _UsedTicket] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)  # were waited for in vain, and have not come since
    # The peers in the order of their first rounds here, and the count of rounds before the first.
    slots: dict[str, None] = field(default_factory=dict)
    first_rounds: int = 0
    decisions: dict[str, GroupDecision] = field(default_factory=dict)  # for each seeker
    review_at: float = math.inf
    report_at: float = math.inf
    call: PendingRollCall | None = None
    confirmed: int = -1  # the version of the view that a roll call has confirmed


class Host(StateMachine):
    def __init__(self, ctx: Context, membership: Membership, roll_calls: RollCalls) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._roll_calls = roll_calls
        self._queues: dict[str, _PrefixQueue] = {}
        self._rounds = 0
        self._sweep_at = 0.0
        self.messages = {Join: self._on_join, Leave: self._on_leave}

    def tick(self) -> None:
        ctx = self.ctx
        if self._queues and ctx.now >= self._sweep_at:
            self._sweep_at = ctx.now + ctx.beat
            for prefix, queue in list(self._queues.items()):
                self._sweep(prefix, queue)
        for prefix, queue in self._queues.items():
            if queue.seekers and ctx.due(queue.review_at):
                self._review(prefix, queue)
            if queue.seekers and ctx.due(queue.report_at):
                queue.report_at = math.inf
                for seeker in queue.seekers.values():
                    self._report(prefix, queue, seeker)

    def peer_lost(self, peer: str, reason: str) -> None:
        for queue in self._queues.values():
            queue.seekers.pop(peer, None)
            queue.idle.discard(peer)
            queue.slots.pop(peer, None)

    def view_changed(self) -> None:
        for prefix, queue in self._queues.items():
            if queue.seekers and overlay.is_small(self.ctx.view):
                self._review(prefix, queue)
            elif queue.seekers:  # a large swarm changes too often to review each time
                queue.review_at = min(queue.review_at, self.ctx.now + _REPORT_SECONDS)
                self.ctx.wake(queue.review_at)

    def _sweep(self, prefix: str, queue: _PrefixQueue) -> None:
        """Forget the seekers that have stopped asking, and the tickets of dead peers."""
        ctx = self.ctx
        old = ctx.now - ctx.peer_timeout
        if stale := [seeker for seeker in queue.seekers.values() if seeker.refreshed < old]:
            for seeker in stale:
                del queue.seekers[seeker.peer]
            self._review(prefix, queue)
        for peer, used in list(queue.used_tickets.items()):
            if used.at < old:
                used.begin = None
                if peer not in ctx.view.live:
                    del queue.used_tickets[peer]
        if not queue.seekers and prefix not in ctx.view.offers:
            del self._queues[prefix]

    def _on_join(self, sender: str, join: Join, _: Payload) -> None:
        ctx, request = self.ctx, join.request
        # Its card has not reached us yet. A `Join` that we drop here is repeated.
        if sender not in ctx.view.offers.get(join.prefix, ()):
            self._membership.sync(sender)
            if sender not in ctx.view.live or len(self._queues) >= 4 * limits.MAX_OFFERS:
                return
        queue = self._queues.get(join.prefix) or self._queues.setdefault(
            join.prefix, _PrefixQueue()
        )
        used = queue.used_tickets.get(sender)
        if used is not None and join.ticket <= used.ticket:
            if join.ticket == used.ticket and used.begin is not None:
                ctx.send(sender, *used.begin)
            return
        known = queue.seekers.get(sender)
        if known is not None and join.ticket < known.ticket:
            return
        repeat = known is not None and join.ticket == known.ticket
        if known is not None and repeat:
            known.request, known.refreshed = request, ctx.now
        else:
            client = sender in ctx.view.clients
            if client and request.auxiliary:
                return
            mode = Mode.AUX if request.auxiliary else Mode.CLIENT if client else Mode.NODE
            queue.seekers.pop(sender, None)
            # Peers that step at one pace are at most one interval between steps apart, so that is
            # how long it is worth waiting for the members of other groups.
            mixing = max(_MIXING_SECONDS, ctx.now - used.at if used is not None else 0.0)
            now = ctx.now
            queue.seekers[sender] = WaitingSeeker(
                sender, join.ticket, request, mode, now, now + request.patience, now, now + mixing
            )
            queue.idle.discard(sender)
            self._report_soon(queue)
        self._review(join.prefix, queue)
        if repeat and sender in queue.seekers:
            self._report(join.prefix, queue, queue.seekers[sender])

    def _on_leave(self, sender: str, leave: Leave, _: Payload) -> None:
        queue = self._queues.get(leave.prefix)
        seeker = queue.seekers.get(sender) if queue is not None else None
        if queue is not None and seeker is not None and seeker.ticket <= leave.ticket:
            del queue.seekers[sender]
            queue.used_tickets[sender] = _UsedTicket(leave.ticket, self.ctx.now)
            self._report_soon(queue)
            self._review(leave.prefix, queue)

    def _report_soon(self, queue: _PrefixQueue) -> None:
        queue.report_at = min(queue.report_at, self.ctx.now + _REPORT_SECONDS)
        self.ctx.wake(queue.report_at)

    def _review(self, prefix: str, queue: _PrefixQueue) -> None:
        """Form every group that can be formed now."""
        while self._form_one_group(prefix, queue):
            pass
        self.ctx.wake(queue.review_at)
        if not queue.seekers:
            queue.report_at = math.inf
            if queue.call is not None:
                self._roll_calls.cancel(queue.call)
                queue.call = None

    def _form_one_group(self, prefix: str, queue: _PrefixQueue) -> bool:
        """Returns whether a group began. If none did, `queue.decisions` has the reasons."""
        queue.review_at = math.inf
        queue.decisions = {}
        for party in _parties(queue):
            missing, missing_helpers = self._missing(prefix, queue, party)
            # Do not wait for a peer that cannot get here, or that would be left out if it did.
            if futile := {*self.ctx.view.unreachable, *left_out(party, missing + missing_helpers)}:
                missing = [peer for peer in missing if peer not in futile]
                missing_helpers = [peer for peer in missing_helpers if peer not in futile]
            rounds = max(seeker.request.rounds for seeker in party)

            def is_coming(peer: str, rounds: int = rounds) -> bool:
                """False if it is idle, or has had the round that this party is waiting for."""
                used = queue.used_tickets.get(peer)
                return peer not in queue.idle and (used is None or used.next_rounds != rounds + 1)

            lines = _lines(queue, party, missing)
            decision = decide(party, missing, missing_helpers, is_coming, self.ctx.now, lines)
            if decision.early and not self._view_is_complete(prefix, queue, party):
                decision.group, decision.reason = [], "checking that no averager is missing"
            links_until = links_awaited_until(decision.group)
            if self.ctx.now < links_until - 1e-6 and is_bulk(decision.group):
                decision = GroupDecision(reason=OPENING_LINKS, review_at=links_until)
            if decision.group:
                if decision.gave_up:
                    queue.idle.update(missing)
                self._begin(prefix, queue, decision.group)
                return True
            queue.review_at = min(queue.review_at, decision.review_at)
            queue.decisions.update((seeker.peer, decision) for seeker in party)
        return False

    def _missing(
        self, prefix: str, queue: _PrefixQueue, party: list[WaitingSeeker]
    ) -> tuple[list[str], list[str]]:
        """The live averagers that could join this party and are not seeking: peers, helpers."""
        view = self.ctx.view
        offers = view.offers.get(prefix, {})
        requests = [seeker.request for seeker in party]
        excused = {peer for request in requests for peer in request.excuse}
        if lists := [request.expect for request in requests if request.expect is not None]:
            expected = dict.fromkeys(peer for peers in dict.fromkeys(lists) for peer in peers)
            absent = [p for p in expected if p in view.live and p not in queue.seekers]
            if lists[0] and party[0].request.cell < 0:
                # Someone who seeks under another key may be about to catch up with ours.
                inside = {seeker.peer for seeker in party}
                absent += [p for p in expected if p in queue.seekers and p not in inside]
            elif party[0].request.cell >= 0:
                # Where two lines cross at their host, one peer may still wait for the earlier line.
                rounds = max(request.rounds for request in requests)
                seeking = (queue.seekers[p] for p in expected if p in queue.seekers)
                line = party[0].request.cell
                absent += [
                    s.peer for s in seeking if s.request.cell != line and s.request.rounds < rounds
                ]
            return [peer for peer in absent if peer not in excused], []
        schema = max(request.schema for request in requests)
        absent = [
            peer
            for peer, offer in offers.items()
            if peer not in queue.seekers
            and peer not in excused
            and (not schema or offer.schema in ("", schema))
        ]
        helpers = [peer for peer in absent if offers[peer].helper]
        return [peer for peer in absent if not offers[peer].helper], helpers

    def _view_is_complete(
        self, prefix: str, queue: _PrefixQueue, party: list[WaitingSeeker]
    ) -> bool:
        """Whether we can be sure that we know every averager with this prefix.

        Gossip may lag. So each seeker's member list must equal ours, and in a small swarm the peers
        without the prefix must confirm that in a roll call, which this starts if need be.
        """
        ctx, view = self.ctx, self.ctx.view
        if any(seeker.request.expect is not None for seeker in party):
            return True
        if queue.confirmed != view.version and queue.call is None:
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
                if queue.call is not None and not queue.call.waiting:
                    queue.confirmed = asked_at
                queue.call = None
                self._review(prefix, queue)

            asked_at = view.version
            if unsure:
                queue.call = self._roll_calls.start(unsure, 2 * ctx.peer_timeout, answered)
            else:
                queue.confirmed = view.version
        return queue.confirmed == view.version and all(
            seeker.request.digest == view.digest.total for seeker in party if seeker.peer != ctx.me
        )

    def _begin(self, prefix: str, queue: _PrefixQueue, group: list[WaitingSeeker]) -> None:
        ctx = self.ctx
        self._rounds += 1
        begin = plan(prefix, f"{ctx.me}.{self._rounds}", group)
        gathers = pack_gathers([seeker.request.gather for seeker in group])
        if not queue.slots:
            queue.first_rounds = begin.rounds - 1
        for seeker in group:
            del queue.seekers[seeker.peer]
            queue.slots[seeker.peer] = None
            queue.used_tickets[seeker.peer] = _UsedTicket(
                seeker.ticket, ctx.now, (begin, gathers), begin.rounds
            )
            ctx.send(seeker.peer, begin, gathers)
        if queue.seekers:
            self._report_soon(queue)

    def _report(self, prefix: str, queue: _PrefixQueue, seeker: WaitingSeeker) -> None:
        """Tell a seeker why it has no group yet, and what each peer is doing."""
        ctx = self.ctx
        decision = queue.decisions.get(seeker.peer) or GroupDecision(
            reason="no contributor is ready"
        )
        notes: dict[str, str] = {}
        place = seeker.request.key, seeker.request.cell
        for peer, other in queue.seekers.items():
            if peer in decision.shunned:
                notes[peer] = (
                    "ready, but left out because it stalled a round, or a link to it is down"
                )
            elif (
                (other.request.key, other.request.cell) != place
                and other.request.schema
                and seeker.request.schema
            ):
                notes[peer] = "ready, but for another step"
            else:
                notes[peer] = READY
        for peer, used in queue.used_tickets.items():
            if peer not in notes and peer in ctx.view.live:
                notes[peer] = f"alive, but has not called step() for {ctx.now - used.at:.0f} s"
        for peer in queue.call.waiting if queue.call is not None else ():
            notes[peer] = "has not said whether it has this prefix"
        rows = tuple(notes.items())[: limits.MAX_GROUP]
        ctx.send(seeker.peer, Waiting(prefix, seeker.ticket, decision.reason, rows))
        disputed = seeker.request.expect is None and seeker.request.digest != ctx.view.digest.total
        if disputed and seeker.peer != ctx.me:
            self._membership.sync(seeker.peer)


def _lines(
    queue: _PrefixQueue, party: list[WaitingSeeker], missing: list[str]
) -> dict[str, list[str]]:
    """Each averager's line, if they fill a grid and none is known to be absent or left out.

    Peers take their slots as they come, so the first round waits for nobody in particular.
    """
    requests = {seeker.peer: seeker.request for seeker in party if not seeker.request.helper}
    sides = {request.target for request in requests.values()}
    if (
        len(sides) != 1
        or any(s.request.expect is not None or s.request.avoid for s in party)
        or not queue.idle.isdisjoint(missing)
    ):
        return {}
    first = queue.first_rounds if queue.slots else min(r.rounds for r in requests.values())
    rounds = {peer: request.rounds for peer, request in requests.items()}
    for peer in missing:
        used = queue.used_tickets.get(peer)
        rounds[peer] = first if used is None or used.next_rounds is None else used.next_rounds
    order = [peer for peer in queue.slots if peer in rounds] + list(rounds)
    return lines_if_full({peer: rounds[peer] - first for peer in order}, sides.pop())


def _parties(queue: _PrefixQueue) -> list[list[WaitingSeeker]]:
    """Seekers that may share a round. Those without a schema of their own fit every party."""
    parties: dict[object, list[WaitingSeeker]] = {}
    anywhere: list[WaitingSeeker] = []
    for seeker in queue.seekers.values():
        request = seeker.request
        if request.helper or not request.schema:
            anywhere.append(seeker)
        else:
            exactly = frozenset(request.expect or ()) if request.exact else None
            parties.setdefault((request.schema, request.key, request.cell, exactly), []).append(
                seeker
            )
    if not parties:
        return [anywhere] if any(not seeker.request.helper for seeker in anywhere) else []
    if not anywhere:
        return list(parties.values())
    return [
        sorted(
            party + [s for s in anywhere if s.request.schema in ("", party[0].request.schema)],
            key=lambda s: s.arrived,
        )
        for party in parties.values()
    ]

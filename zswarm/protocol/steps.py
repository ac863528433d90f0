"""Runs each call of `Averager.step()`: seek a group, take part in its round, regroup on failure.

    seeking     Entered on `StartStep`. A `Seeker` keeps a request at a host.
                The host's `Begin` -> in a round. A cancel, the deadline, or no hope -> failed.
    in a round  A `Round` moves the data and commits -> done.
                It is aborted -> seeking, with what was learned of the members. If the fault was
                ours, it may not regroup, or time or attempts have run out -> failed.
    done        `StepDone` is emitted.
    failed      `StepFailed` is emitted.

A prefix has at most one step at a time.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.matchmaking import host_ranking
from zswarm.protocol.matchmaking.explain import Explanation, explain, lacks_reducer, outvoted
from zswarm.protocol.matchmaking.seeker import Seeker, SeekerHistory
from zswarm.protocol.membership import Membership
from zswarm.protocol.rollcall import RollCalls
from zswarm.protocol.round.bandwidth import BandwidthHistory
from zswarm.protocol.round.member import Round, RoundOutcome, check_plan
from zswarm.protocol.round.router import RoundRouter
from zswarm.protocol.step_events import (
    MATCHMAKING_SECONDS,
    AveragerOpened,
    CancelStep,
    CloseAverager,
    Failure,
    OpenAverager,
    StartStep,
    StepDone,
    StepFailed,
)
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.link import Lane
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Abort, Begin, Cause, Waiting, unpack_gathers

MAX_ATTEMPTS = 32
_ANNOUNCE_SECONDS = 1.0
_BREAKS_TO_SHUN = 3  # one broken connection is nobody's fault


@dataclass(slots=True)
class Step:
    """One call of step(), over all its attempts."""

    call: StartStep
    started: float
    deadline: float
    seeker: Seeker = field(init=False)  # the latest one
    round: Round | None = None
    gathers: tuple[bytes, ...] = ()
    setbacks: list[str] = field(default_factory=list)  # why each earlier attempt failed
    broken_links: Counter[str] = field(default_factory=Counter)  # aborts for each peer's link
    excused: list[str] = field(default_factory=list)  # they left this step: do not wait for them
    bytes_sent: int = 0
    bytes_received: int = 0
    own_failure: tuple[Failure, str] | None = None  # set when this peer ends the round on purpose


class Steps(StateMachine):
    def __init__(
        self, ctx: Context, membership: Membership, roll_calls: RollCalls, rounds: RoundRouter
    ) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._roll_calls = roll_calls
        self._rounds = rounds
        self._tickets = 0
        self._slots_at, self._slots_version = 0.0, -1
        self._histories: defaultdict[str, SeekerHistory] = defaultdict(SeekerHistory)
        self._unreachable: set[str] = set()  # as of the last change of the view
        self.steps: dict[str, Step] = {}
        self.bandwidth = BandwidthHistory()
        rounds.expecting = lambda: any(step.round is None for step in self.steps.values())
        self.messages = {Begin: self._on_begin, Waiting: self._on_waiting}
        self.commands = {
            OpenAverager: self._on_open,
            CloseAverager: self._on_close,
            StartStep: self._on_start,
            CancelStep: self._on_cancel,
        }

    def explain(self, prefix: str) -> Explanation | None:
        """What a pending step is waiting for."""
        ctx, step = self.ctx, self.steps.get(prefix)
        if step is None:
            return None
        if step.round is not None:
            headline = f"a round of {prefix!r} is {self._describe_wait(step.round)}."
            return Explanation(headline, [], "")
        seeker, waited = step.seeker, ctx.real - step.started
        return explain(
            ctx.view, prefix, seeker.request, seeker.host, seeker.waiting, waited, ctx.now
        )

    def _describe_wait(self, round_: Round) -> str:
        if round_.held or round_.exchange is None:
            return "waiting for the others to confirm" if round_.held else "starting"
        waits = round_.exchange.awaited() | round_.exchange.owed()
        names = [
            self.ctx.view.label(round_.peers[rank]) for rank in sorted(waits, key=waits.__getitem__)
        ]
        return f"waiting for data from {', '.join(names[:8])}" if names else "reducing"

    # Commands

    def _on_open(self, command: OpenAverager) -> None:
        ctx, view, prefix = self.ctx, self.ctx.view, command.offer.prefix
        self._membership.publish(offers=(*view.me.offers, command.offer))
        hosts = sorted(set(host_ranking.possible_hosts(view, view.offers[prefix])) - {ctx.me})
        seconds = _ANNOUNCE_SECONDS + 8 * max(view.round_trip.values(), default=0.0)
        self._roll_calls.start(
            hosts if overlay.is_small(view) else hosts[:2],
            min(seconds, ctx.peer_timeout),
            lambda: ctx.emit(AveragerOpened(prefix)),
        )

    def _on_close(self, command: CloseAverager) -> None:
        if (step := self.steps.get(command.prefix)) is not None:
            self._stop(step, "cancelled", "was closed")
        self._histories.pop(command.prefix, None)
        offers = self.ctx.view.me.offers
        self._membership.publish(offers=tuple(o for o in offers if o.prefix != command.prefix))

    def _on_start(self, call: StartStep) -> None:
        deadline = math.inf if call.timeout is None else self.ctx.real + call.timeout
        step = self.steps[call.prefix] = Step(call, self.ctx.real, deadline)
        self._histories[call.prefix].cell = None
        self._claim_slot(call.prefix)
        self._seek_group(step)

    def _claim_slot(self, prefix: str) -> None:
        """Put our place in a large swarm's grid on our card, if it has changed."""
        view = self.ctx.view
        slot = host_ranking.assign_slots(view, prefix).get(view.me.id)
        if slot is not None and slot != view.offers[prefix][view.me.id].slot:
            offers = (replace(o, slot=slot) if o.prefix == prefix else o for o in view.me.offers)
            self._membership.publish(offers=tuple(offers))

    def _on_cancel(self, command: CancelStep) -> None:
        step = self.steps.get(command.prefix)
        if step is not None and not (step.round is not None and step.round.held):
            self._stop(step, "cancelled", "cancelled its step")

    def leave(self) -> None:
        for step in list(self.steps.values()):
            self._stop(step, "cancelled", "left the swarm")

    def _stop(self, step: Step, failure: Failure, reason: str) -> None:
        """End a step on this peer's own account, in the way that its state allows."""
        if step.round is None:
            self._fail(step, failure, f"this peer {reason}")
        elif step.round.commit.ready:
            step.round.give_up()
        else:
            step.own_failure = failure, self._describe_wait(step.round)
            step.round.abort("left", step.round.me, reason)

    def _fail(self, step: Step, failure: Failure, text: str | Explanation, chunk: int = 0) -> None:
        step.seeker.stop()
        del self.steps[step.call.prefix]
        self.ctx.emit(StepFailed(step.call.prefix, failure, text, step.setbacks, chunk))

    # Seeking

    def _next_ticket(self) -> int:
        self._tickets += 1
        return self._tickets

    def _seek_group(self, step: Step) -> None:
        call = step.call
        # Direct links only save time, so waiting for them must leave most of a timeout unspent.
        left = min(step.deadline - self.ctx.real, call.matchmaking_timeout or math.inf)
        link_patience = min(call.request.patience, max(left, 0.0) / 4)
        request = replace(call.request, link_patience=link_patience)
        if step.excused:
            request = replace(request, excuse=tuple(step.excused[-limits.MAX_GROUP :]))
        if not request.declared:
            request = replace(
                request, bandwidth=self.bandwidth.total, narrowest=self.bandwidth.narrowest
            )
        step.round = None
        step.seeker = Seeker(
            self.ctx, call.prefix, request, self._histories[call.prefix], self._next_ticket
        )
        if self._may_keep_seeking(step):
            step.seeker.update()

    def _may_keep_seeking(self, step: Step) -> bool:
        """Fail the step and return False, if its search has no time or no hope left."""
        ctx, view, seeker = self.ctx, self.ctx.view, step.seeker
        prefix, request = step.call.prefix, seeker.request
        patient = not ctx.due(seeker.patient_until)
        longest = step.call.matchmaking_timeout
        if longest is None and step.call.timeout is None and not request.helper:
            longest = max(MATCHMAKING_SECONDS, request.patience + 5)
        failure: Failure
        if not step.call.lenient and outvoted(view, prefix, request, patient):
            failure = "schema"
        elif (
            ctx.overdue(step.deadline)
            or (longest is not None and ctx.due(seeker.started + longest))
            or (request.exact and any(peer in view.dead for peer in request.expect or ()))
            or (not patient and not step.call.lenient and lacks_reducer(view, prefix))
        ):
            failure = "no group"
        else:
            return True
        why = self.explain(prefix)
        assert why is not None
        self._fail(step, failure, why)
        return False

    def tick(self) -> None:
        ctx, view = self.ctx, self.ctx.view
        if len(view.live) > host_ranking.MAX_PER_HOST and ctx.now >= self._slots_at:
            # Peers that took one slot at the same moment sort that out before they next step.
            self._slots_at = ctx.now + ctx.beat
            if self._slots_version != view.version:
                self._slots_version = view.version
                for offer in view.me.offers:
                    if offer.prefix not in self.steps:
                        self._claim_slot(offer.prefix)
        for step in list(self.steps.values()):
            round_ = step.round
            if round_ is None:
                if self._may_keep_seeking(step):
                    step.seeker.tick()
            else:
                # Leaving this late would waste the round, or leave its outcome unknown.
                grace = self.ctx.peer_timeout * (3 if round_.commit.ready else int(round_.held))
                if self.ctx.overdue(step.deadline + grace):
                    self._stop(step, "timeout", "ran out of time")

    def view_changed(self) -> None:
        # First, so that the requests sent below no longer avoid a peer whose link has returned.
        for peer in self._unreachable - self.ctx.view.unreachable:
            self._forget(peer)
        self._unreachable = set(self.ctx.view.unreachable)
        for step in list(self.steps.values()):
            if step.round is not None:
                continue
            if not overlay.is_small(self.ctx.view) and step.seeker.host in self.ctx.view.live:
                step.seeker.repeat_soon()  # a large swarm changes too often to answer each time
            elif self._may_keep_seeking(step):
                step.seeker.update()

    def peer_lost(self, peer: str, reason: str) -> None:
        self._forget(peer)

    def _forget(self, peer: str) -> None:
        for history in self._histories.values():
            history.forget(peer)

    def link_down(self, peer: str, lane: Lane, reason: str) -> None:
        for step in self.steps.values():
            if step.round is None and step.seeker.host == peer:
                step.seeker.repeat_soon()

    def _on_waiting(self, sender: str, waiting: Waiting, _: Payload) -> None:
        step = self.steps.get(waiting.prefix)
        if step is not None and step.round is None and step.seeker.holds(sender, waiting.ticket):
            step.seeker.on_waiting(waiting)

    def _on_begin(self, sender: str, begin: Begin, payload: Payload) -> None:
        ctx = self.ctx
        check_plan(begin)
        gathers = unpack_gathers(payload, len(begin.members))
        index = next((i for i, member in enumerate(begin.members) if member.peer == ctx.me), None)
        if index is None or begin.round.rpartition(".")[0] != sender:
            raise Malformed("a round that is not its sender's to begin, or not ours to join")
        # A host sends `Begin` again when a repeated `Join` has crossed it.
        if begin.round in self._rounds.active or begin.round in self._rounds.outcomes:
            return
        step, member = self.steps.get(begin.prefix), begin.members[index]
        if step is None or step.round is not None or not step.seeker.holds(sender, member.ticket):
            cause: Cause = "left" if step is None else "unknown"
            self._rounds.decline(begin, Abort(begin.round, cause, index, "had stopped waiting"))
            return
        request = step.call.request
        left_out = member.norm_ratio > 0 and request.norm is not None
        if (
            (member.mode is Mode.AUX) != request.auxiliary
            or member.weight != (0 if request.auxiliary or left_out else request.weight)
            or (request.schema and begin.schema != request.schema)
        ):
            raise Malformed("a place in a group that we did not ask for")
        step.seeker.stop(in_group=True)
        step.gathers = gathers
        step.round = self._rounds.create(begin, lambda _, outcome: self._on_ended(step, outcome))
        # Only now that `step.round` is set: a round can end within `start`.
        self._rounds.start(step.round)

    # The end of a round

    def _on_ended(self, step: Step, outcome: RoundOutcome) -> None:
        round_ = step.round
        assert round_ is not None
        if round_.exchange is not None:
            step.bytes_sent += round_.exchange.bytes_sent
            step.bytes_received += round_.exchange.bytes_received
            seconds = (round_.held_at if round_.held else self.ctx.real) - round_.began_at
            average = round_.exchange.bytes_received / max(seconds, 1e-3)
            self.bandwidth.add(round_.exchange.meter, average)
        if outcome.committed:
            self._succeed(step, round_)
        elif outcome.unknown or not isinstance(outcome.answer, Abort):
            text = "this peer was cut off during the commit, so the outcome is unknown"
            self._fail(step, "unknown", text)
        elif step.own_failure is not None:
            self._fail(step, *step.own_failure)
        else:
            self._regroup(step, round_, outcome.answer, outcome.suspects)

    def _succeed(self, step: Step, round_: Round) -> None:
        ctx, begin, prefix = self.ctx, round_.begin, step.call.prefix
        self._histories[prefix].committed(begin)
        del self.steps[prefix]
        ctx.emit(
            StepDone(
                prefix,
                begin,
                step.gathers,
                attempts=len(step.setbacks) + 1,
                bytes_sent=step.bytes_sent,
                bytes_received=step.bytes_received,
                outliers={round_.peers[rank]: factor for rank, factor in round_.outliers},
                phases={
                    "matchmaking": round_.began_at - step.started,
                    "transfer": round_.held_at - round_.began_at,
                    "commit": ctx.real - round_.held_at,
                },
                slowest=None if round_.slowest is None else round_.peers[round_.slowest],
                setbacks=step.setbacks,
            )
        )

    def _regroup(self, step: Step, round_: Round, abort: Abort, suspects: list[str]) -> None:
        """Learn from an aborted round, and seek another group if the step may go on."""
        ctx, prefix = self.ctx, step.call.prefix
        peer = None if abort.rank is None else round_.peers[abort.rank]
        who = "a member" if peer is None else ctx.view.label(peer)
        step.setbacks.append(f"{who} {printable(abort.reason)}")
        ctx.counters["rounds_aborted"] += 1
        ctx.note(f"a round of {prefix!r} failed: {step.setbacks[-1]}")
        if peer == ctx.me and abort.cause == "nonfinite":
            self._fail(step, "nonfinite", step.setbacks.pop(), abort.chunk)
            return
        self._histories[prefix].dead_members += [p for p in round_.peers if p in ctx.view.dead]
        if peer is not None and abort.cause in ("left", "nonfinite"):
            step.excused.append(peer)
        if peer is not None and peer != ctx.me and abort.cause == "link":
            step.broken_links[peer] += 1
            if step.broken_links[peer] >= _BREAKS_TO_SHUN:
                suspects.append(peer)
        if abort.cause == "stalled" and (suspects or peer == ctx.me) and round_.begin.bulk:
            self.bandwidth.back_off()
        for suspect in dict.fromkeys(suspects):
            if suspect in ctx.view.live:
                self._histories[prefix].shun(suspect, ctx.now, ctx.peer_timeout)
        failed_here = peer == ctx.me and abort.cause == "left"
        final = step.call.request.exact or not step.call.regroup
        if failed_here or final or len(step.setbacks) >= MAX_ATTEMPTS:
            self._fail(step, "round", step.setbacks.pop())
        elif ctx.overdue(step.deadline):
            self._fail(step, "timeout", "about to regroup")
        else:
            self._seek_group(step)

"""Checks each simulated step and round against the promises, given the faults injected."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from zswarm.protocol.step_events import StepDone, StepFailed
from zswarm.testing.sim.clock import Clock, Violation
from zswarm.testing.sim.process import Process
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin

_REDIAL_SECONDS = 1.0


@dataclass(slots=True)
class _Round:
    # For each member: whether it committed, when its step began, and when the round ended there.
    ends: dict[Process, tuple[bool, float, float]] = field(default_factory=dict)
    begin: Begin | None = None
    result: list[float] | None = None


@dataclass(slots=True)
class Disturbance:
    """A time in which `peers` could not talk to each other, or a single peer to anyone."""

    peers: frozenset[str]
    start: float
    end: float = math.inf


class InvariantChecker:
    """Sees only what callers see. It raises `Violation` as soon as a promise is broken."""

    def __init__(self, clock: Clock, peer_timeout: float) -> None:
        self._clock = clock
        self._timeout = peer_timeout
        self._rounds: dict[str, _Round] = {}
        self._steps: dict[Process, tuple[float, float | None]] = {}
        self.inputs: dict[bytes, list[float]] = {}  # by the step's gathered value
        self.disturbances: list[Disturbance] = []
        self.resets: list[tuple[set[str], float]] = []
        self.lags: list[tuple[str, float, float]] = []
        self.tally: Counter[str] = Counter()

    def disturb(self, *peers: Process) -> Disturbance:
        """Record a disturbance that begins now. The caller sets its end."""
        self.disturbances.append(Disturbance(frozenset(p.id for p in peers), self._clock.now))
        return self.disturbances[-1]

    def walked_out(self, process: Process) -> None:
        """A peer that closes its averager in a commit need not agree with the others."""
        self.disturb(process).end = self._clock.now

    def step_began(self, process: Process, timeout: float | None) -> None:
        if process in self._steps:
            raise Violation(f"{process.name} began a step within a step")
        self._steps[process] = self._clock.now, timeout

    def step_ended(self, process: Process, outcome: StepDone | StepFailed) -> None:
        if process not in self._steps:
            raise Violation(f"a step of {process.name} ended twice")
        began, timeout = self._steps.pop(process)
        failure = outcome.failure if isinstance(outcome, StepFailed) else None
        self.tally[f"steps {failure or 'done'}"] += 1
        if timeout is not None and not self._disturbed({process.id}, began, self._clock.now):
            grace = 0 if failure == "no group" else 3 * self._timeout
            if (self._clock.now - began) * process.machine.clock_rate > timeout + grace + 1e-3:
                raise Violation(f"a step of {process.name} overran its timeout")

    def committed(self, process: Process, done: StepDone, values: list[float] | None) -> None:
        """Check that a result is the weighted mean of the reported contributors, on all members."""
        begin = done.begin
        self.round_ended(process, begin.round, committed=True)
        self.tally["steps that regrouped"] += done.attempts > 1
        record = self._rounds[begin.round]
        if record.begin not in (None, begin):
            raise Violation(f"members of {begin.round} report different groups")
        record.begin = begin
        if values is None:
            return
        if record.result is None:
            self.tally["all-gathers committed"] += begin.all_gather
            self.tally["rounds that clients reduced"] += any(
                member.share and member.mode is Mode.CLIENT for member in begin.members
            )
            counted = [
                (member.weight, self.inputs[gather])
                for member, gather in zip(begin.members, done.gathers, strict=True)
                if member.mode is not Mode.AUX and member.weight > 0
            ]
            total = sum(weight for weight, _ in counted)
            for chunk, value in enumerate(values):
                mean = sum(weight * inputs[chunk] for weight, inputs in counted) / total
                if not abs(value - mean) < 1e-12:
                    raise Violation(f"{process.name} holds {value} in chunk {chunk}, not {mean}")
            record.result = list(values)
        elif values != record.result:
            raise Violation(f"{process.name} holds other values than its group in {begin.round}")

    def round_ended(self, process: Process, round_id: str, committed: bool) -> None:
        self._clock.note(f"{process.name} {'commits' if committed else 'abandons'} {round_id}")
        ends = self._rounds.setdefault(round_id, _Round()).ends
        if process in ends:
            raise Violation(f"{process.name} ended {round_id} twice")
        ends[process] = committed, self._steps[process][0], self._clock.now

    def check_agreement(self) -> None:
        """Check that members that stayed alive and connected ended each round the same way."""
        # Neither a reset nor a lag disconnects anyone. A reset during a lag does, since the new
        # connection is held back.
        for (pair, at), (peer, start, end) in itertools.product(self.resets, self.lags):
            if peer in pair and start - _REDIAL_SECONDS <= at <= end:
                self.disturbances.append(Disturbance(frozenset(pair), at, end))
        for round_id, record in self._rounds.items():
            outcomes = {committed for committed, _, _ in record.ends.values()}
            self.tally["rounds"] += 1
            if len(outcomes) == 1:
                continue
            self.tally["rounds split by a fault"] += 1
            for (p, (one, p_from, p_to)), (q, (other, q_from, q_to)) in itertools.combinations(
                record.ends.items(), 2
            ):
                # Peers may still act on a cut that has just healed.
                start, end = max(p_from, q_from) - self._timeout / 2, max(p_to, q_to)
                relayed = p.address is None and q.address is None
                if one != other and not self._disturbed(
                    None if relayed else {p.id, q.id}, start, end
                ):
                    raise Violation(f"{p.name} and {q.name} ended {round_id} differently")

    def _disturbed(self, peers: set[str] | None, start: float, end: float) -> bool:
        """Whether a fault came between `peers`. None means any fault: clients depend on relays."""
        return any(
            (peers is None or fault.peers <= peers) and fault.start <= end and fault.end >= start
            for fault in self.disturbances
        )

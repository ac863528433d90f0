"""A model of `Averager.step()`: groups form by key, move data, and commit, abort or stay in doubt.

    seeking --> moving data --> committing --> ended
       ^             |               |
       +-------------+---------------+ an abort: the members regroup

It keeps the averager's promises and no more. Members that stay connected end a round alike. One
that is cut off during the commit may commit, regroup or not know, whatever the others do.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from zswarm.errors import NoGroupError, OutcomeUnknownError, RoundError, RoundTimeout
from zswarm.protocol.round import norm_limit
from zswarm.protocol.training.events import Group, RoundEnded
from zswarm.protocol.training.tasks import StartRound
from zswarm.testing.sim.clock import Clock
from zswarm.testing.sim.training.invariants import Mean
from zswarm.testing.sim.training.network import SimHost, SimMembership

_SEEK_SECONDS = 60.0  # without a timeout


@dataclass(eq=False, slots=True)
class SimStep:
    """One call of step(). It reads and writes `buffer[shard]`, unless it carries no tensors.

    Attributes:
        exact: The group must be `task.expect`, within `matchmaking_time`. It never regroups.
    """

    host: SimHost
    task: StartRound
    on_end: Callable[[RoundEnded], object]
    buffer: Callable[[], list[Mean]] | None = None
    shard: int = 0
    exact: bool = False
    patient_until: float = 0.0
    excused: set[str] = field(default_factory=set)  # they walked out of an earlier attempt
    round: _SimRound | None = None
    ended: bool = False

    @property
    def queue(self) -> tuple[str, int, bool]:
        return self.task.key, self.shard, self.buffer is None


@dataclass(eq=False, slots=True)
class _SimRound:
    id: str
    steps: list[SimStep]
    began: float
    weights: dict[str, float]
    result: Mean | None = None
    stalled: bool = False
    committing: bool = False


class SimRounds:
    """Runs the rounds of all peers.

    Attributes:
        spy: Called with "data" or "commit" and the members, as a round enters that phase.
        data_seconds: The longest that a round's data takes.
    """

    def __init__(self, clock: Clock, rng: random.Random, net: SimMembership) -> None:
        self._clock, self._rng, self._net = clock, rng, net
        self.spy: Callable[[str, list[SimHost]], object] = lambda moment, hosts: None
        self.data_seconds = 0.02
        self._queues: defaultdict[object, list[SimStep]] = defaultdict(list)
        self._moving: list[_SimRound] = []
        self._shunned: dict[frozenset[str], float] = {}  # pairs that stalled a round, until when
        self._ids = itertools.count(1)
        net.on_beat = self._review_all

    def start(self, step: SimStep) -> None:
        timeout = step.task.timeout
        if timeout is None:
            timeout = max(_SEEK_SECONDS, step.task.matchmaking_time + 5)
        self._clock.after(timeout, self._time_out, step)
        self._seek(step)

    def cancel(self, step: SimStep) -> None:
        self._walk_out(step, RoundEnded())

    def reset(self, host: SimHost) -> None:
        """A connection breaks, and is made again at once."""
        for round_ in list(self._moving):
            if any(step.host is host for step in round_.steps):
                self._abort(round_)

    def _time_out(self, step: SimStep) -> None:
        if not step.host.running:
            return
        if step.round is None:
            self._walk_out(step, RoundEnded(error=NoGroupError("no group formed in time")))
        elif step.task.timeout is not None:
            self._walk_out(step, RoundEnded(error=RoundTimeout("the round ran out of time")))
        if not step.ended:  # its round may yet abort
            self._clock.after(0.1, self._time_out, step)

    def _walk_out(self, step: SimStep, ending: RoundEnded) -> None:
        round_ = step.round
        if step.ended or (round_ is not None and round_.committing):
            return
        self._end(step, ending)
        if round_ is None:
            self._queues[step.queue].remove(step)
            return
        for other in round_.steps:
            other.excused.add(step.host.name)
        self._abort(round_)

    def _end(self, step: SimStep, ending: RoundEnded, delay: float = 0.0) -> None:
        step.ended = True
        step.host.later(delay, step.on_end, ending)

    # Matchmaking

    def _seek(self, step: SimStep) -> None:
        step.round, step.patient_until = None, self._clock.now + step.task.matchmaking_time
        self._queues[step.queue].append(step)
        self._clock.after(step.host.latency + step.host.lag, self._review, step.queue)
        self._clock.after(step.task.matchmaking_time, self._review, step.queue)

    def _review_all(self) -> None:
        for round_ in list(self._moving):
            if round_.stalled:
                self._move_data(round_)
        for queue in list(self._queues):
            self._review(queue)

    def _review(self, queue: object) -> None:
        steps = self._queues.get(queue)
        if not steps:
            self._queues.pop(queue, None)
            return
        for host in [step.host for step in steps if step.host.awake]:
            party = [s for s in steps if s.host.name in host.live and s.host.running]
            if any(step.host is host for step in party) and (group := self._group(host, party)):
                self._begin(group)

    def _group(self, host: SimHost, party: list[SimStep]) -> list[SimStep]:
        now, first = self._clock.now, party[0]
        present = {step.host.name for step in party}
        if first.exact:
            if present == set(first.task.expect):
                return party
            for step in party:
                late = now >= step.patient_until - 1e-9
                if late or not step.host.live.issuperset(step.task.expect):
                    self._walk_out(step, RoundEnded(error=NoGroupError("a member is missing")))
            return []
        expired = now >= min(step.patient_until for step in party) - 1e-9
        excused = {name for step in party for name in step.excused}
        expected = {name for step in party for name in step.task.expect}
        if not expired and (expected & host.live) - present - excused:
            return []
        group = list(party)
        while self._shunned and any(quarrels := [self._quarrels(step, group) for step in group]):
            del group[quarrels.index(max(quarrels))]
        return _content(group) or (_content(party) if expired else [])

    def _quarrels(self, step: SimStep, group: list[SimStep]) -> int:
        pairs = (frozenset((step.host.name, other.host.name)) for other in group)
        return sum(self._shunned.get(pair, 0.0) > self._clock.now for pair in pairs)

    # The round

    def _begin(self, group: list[SimStep]) -> None:
        asked = {step.host.name: (step.task.weight, step.task.norm) for step in group}
        ratios = norm_limit.too_large(asked)
        weights = {name: 0 if name in ratios else weight for name, (weight, _) in asked.items()}
        round_ = _SimRound(f"r{next(self._ids)}", group, self._clock.now, weights)
        for step in group:
            self._queues[step.queue].remove(step)
            step.round = round_
        self._moving.append(round_)
        self.spy("data", [step.host for step in group])
        seconds = self._rng.random() * self.data_seconds * (group[0].buffer is not None)
        self._clock.after(0.002 + seconds, self._move_data, round_)

    def _broken_pairs(self, round_: _SimRound) -> list[tuple[SimHost, SimHost]]:
        pairs = itertools.combinations([step.host for step in round_.steps], 2)
        return [(a, b) for a, b in pairs if not self._net.moves_data(a, b)]

    def _move_data(self, round_: _SimRound) -> None:
        if round_ not in self._moving:
            return
        now, timeout = self._clock.now, self._net.peer_timeout
        broken = self._broken_pairs(round_)
        if not broken:
            self._moving.remove(round_)
            round_.committing, round_.result = True, _mean(round_)
            self.spy("commit", [step.host for step in round_.steps])
            self._clock.after(0.004, self._commit, round_)
        elif any(a.name not in b.live or b.name not in a.live for a, b in broken):
            self._abort(round_)
        elif now - round_.began >= timeout:
            for a, b in broken:
                if a.awake and b.awake:
                    self._shunned[frozenset((a.name, b.name))] = now + 2 * timeout
            self._clock.after(2 * timeout + 1e-6, self._review_all)
            self._abort(round_)
        else:
            round_.stalled = True
            self._net.disturbed()

    def _abort(self, round_: _SimRound) -> None:
        self._moving.remove(round_)
        for step in round_.steps:
            self._regroup(step)

    def _regroup(self, step: SimStep) -> None:
        if (step.exact or not step.task.regroup) and not step.ended:
            self._end(step, RoundEnded(error=RoundError("a member failed")))
        elif not step.ended and step.host.running:
            self._seek(step)

    def _commit(self, round_: _SimRound) -> None:
        rng, steps = self._rng, round_.steps
        parts = {step.host.name: step.task.metadata for step in steps}
        group = Group(round_.id, parts, round_.weights)
        hosts = [step.host for step in steps]
        if all(a.awake and self._net.linked(a, b) for a in hosts for b in hosts):
            for step in steps:
                step.ended = True
                step.host.later(step.host.latency, self._deliver, step, round_.result, group)
            return
        reference = rng.choice([host for host in hosts if host.awake] or hosts)
        commits, delay = rng.random() < 0.7, rng.random() * self._net.peer_timeout
        for step in steps:
            connected = step.host.awake and self._net.linked(step.host, reference)
            fate = "same" if connected else rng.choice(("same", "unknown", "unknown", "abort"))
            if fate == "unknown":
                self._end(step, RoundEnded(error=OutcomeUnknownError("cut off")), 2 * delay)
            elif fate == "same" and commits:
                step.ended = True
                step.host.later(delay, self._deliver, step, round_.result, group)
            else:
                step.host.later(delay, self._regroup, step)

    def _deliver(self, step: SimStep, result: Mean | None, group: Group) -> None:
        if step.buffer is not None and result is not None:
            step.buffer()[step.shard] = result
        step.on_end(RoundEnded(group))


def _content(group: list[SimStep]) -> list[SimStep]:
    """Those who accept a group of this size."""
    while len(kept := [s for s in group if s.task.min_contributors <= len(group)]) < len(group):
        group = kept
    return group


def _mean(round_: _SimRound) -> Mean | None:
    """The buffers are read only now, as the real ones are sent without a copy."""
    weighed = ((round_.weights[step.host.name], step) for step in round_.steps)
    held = [(weight, s.buffer()[s.shard]) for weight, s in weighed if s.buffer and weight > 0]
    if len(held) < 2:
        return held[0][1] if held else None
    total = math.fsum(weight * mean.value for weight, mean in held)
    batches = tuple(batch for _, mean in held for batch in mean.batches)
    return Mean(total / sum(weight for weight, _ in held), batches)

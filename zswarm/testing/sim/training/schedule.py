"""One seeded training schedule: a run steps under faults, and must recover once they stop."""

from __future__ import annotations

import random
from collections import Counter

from zswarm.protocol.training.step_due import GlobalBatch, LocalSteps, OverlappedBatch, StepRule
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.training.faults import TrainingFaults
from zswarm.testing.sim.training.model import Checkpoint
from zswarm.testing.sim.training.script import SimScript
from zswarm.testing.sim.training.world import TrainingWorld

# Small runs reach the rare orderings soonest, and cost least.
_SIZES = {2: 40, 3: 40, 4: 12, 5: 5, 6: 1.5, 7: 1, 8: 0.5}
_RECOVERY_TIMEOUTS = 12  # how long recovery may take, in units of peer_timeout


class TrainingSchedule:
    """The seed picks the method, the stages, the shards, each peer's pace and the faults.

    Seeds that end in 4 or 6 set `max_norm_ratio`, and have peers with outsized gradients.
    """

    _script_kind = SimScript

    def __init__(self, seed: int, size: int | None, overlap: bool = False) -> None:
        rng = self._rng = random.Random(seed)
        drawn = rng.choices(list(_SIZES), list(_SIZES.values()))[0]
        self.size = size or drawn
        shards = 1 if overlap else rng.choice((1, 1, 1, 2))
        self.world = world = TrainingWorld(rng, self._rule(shards, overlap), shards=shards)
        world.rounds.data_seconds = rng.choice((0.01, 0.1, 0.6))
        self._max_group_size = rng.choice((2, 3, 32)) if self.size > 2 else rng.choice((2, 32))
        self._min_group_size = rng.choice((1, 1, 1, 2))
        self._patience = rng.choice((None, None, None, 0.0, 1.5))
        self._protects = rng.random() < 0.2
        self._timeout = rng.choice((None, None, 30.0, 3.0, 1.0))
        self._max_norm_ratio = 10.0 if seed % 10 in (4, 6) else None
        self._bad_peers: list[int] = []  # by the order in which they start
        if self._max_norm_ratio is not None:
            self._bad_peers = rng.choices(range(self.size), k=rng.choice((1, 1, 1, 2, 3)))
            self.tally["schedules with a bad contributor"] += 1
        self._faults = TrainingFaults(world, rng.choice((1, 1, 2, 2, 3, 4)), self._spawn)
        self.tally[
            "schedules of DiLoCo" if world.rule.local_steps else "schedules of Optimizer"
        ] += 1
        self.tally["schedules with shards"] += shards > 1
        self.tally["schedules in stages"] += self.size > self._max_group_size

    @property
    def tally(self) -> Counter[str]:
        return self.world.checks.tally

    def timeline(self) -> list[tuple[float, str]]:
        return self.world.clock.timeline

    def _rule(self, shards: int, overlap: bool) -> StepRule:
        rng = self._rng
        if overlap or rng.random() < 0.5:
            kind = OverlappedBatch if overlap else GlobalBatch
            return kind(4 * self.size * rng.choice((1, 1, 2)), drift_tolerance=1e-4)
        fragments, interval = rng.choice((1, 1, 2)), rng.choice((1, 2, 2, 3))
        overlap_steps = 0 if shards > 1 else rng.choice((0, 0, 1, interval))
        return LocalSteps(fragments * interval, fragments, overlap_steps)

    def _spawn(self, resumes: Checkpoint | None = None) -> SimScript:
        rng = self._rng
        script = self.world.spawn(
            rng.choice((0.5, 0.5, 0.7, 1.5)),
            rng.choice((4, 4, 3, 9)),
            self._script_kind,
            resumes,
            backlog_limit=rng.choice((2, 3, 64)),
            timeout=self._timeout,
            patience=self._patience,
            min_group_size=rng.choice((1, self._min_group_size)),
            max_group_size=self._max_group_size,
            allow_foreign_checkpoints=not self._protects or rng.random() < 0.3,
            max_norm_ratio=self._max_norm_ratio,
        )
        if len(self.world.scripts) - 1 in self._bad_peers:
            script.outsized = rng.choice((1.0, 1.0, 0.3))
        script.edits = rng.random() < 0.05
        script.driver.download_seconds = rng.choice((0.05, 0.5, 3.0))
        script.driver.spy = self._faults.spy_on_task
        return script

    def run(self) -> Counter[str]:
        """Returns counts of what happened."""
        world, clock = self.world, self.world.clock
        together = self._rng.random() < 0.2
        for index in range(self.size):
            clock.after(0.0 if together else 0.2 * index, self._spawn)
        while self._faults_go_on():
            clock.run(0.25)
        self._recover()
        self.tally["events"] += clock.events
        self.tally["states loaded"] += sum(s.driver.installs for s in world.scripts.values())
        return self.tally

    def _faults_go_on(self) -> bool:
        world = self.world
        return self._faults.left > 0 or world.clock.now < max(world.faults_end_at, 0.2 * self.size)

    def _recover(self) -> None:
        """Once faults stop, one history remains, and it advances with all that live."""
        world, clock = self.world, self.world.clock
        # No machine is too slow for its run any more: that would be a fault that never ends.
        self._timeout = None
        while len(world.live) < 2:
            self._spawn()
        clock.note("the faults have stopped")
        earlier, end = (
            set(world.checks.members),
            clock.now + _RECOVERY_TIMEOUTS * world.peer_timeout,
        )
        for script in world.live:
            script.driver.coordinator.run.settings.timeout = None
            script.driver.download_seconds = 0.05
        while not self._recovered(earlier):
            if clock.now > end:
                raise Violation("no round of all live peers followed after the faults had stopped")
            if all(script.outsized for script in world.live):
                # With no honest peer left, it is right that no step is taken. So one is mended.
                world.live[0].outsized = 0.0
            clock.run(0.25)
            if len(world.live) < 2:  # a constructor that had a timeout has failed
                self._spawn()
            if any(script.troubled for script in world.live):
                end += 0.25

    def _recovered(self, earlier: set[str]) -> bool:
        checks, live = self.world.checks, self.world.live
        if any(script.troubled for script in live):
            return False
        histories = sorted((script.driver.model.history for script in live), key=lambda h: h.order)
        oldest, newest = histories[0], histories[-1]
        return (
            oldest.head not in earlier
            and checks.members.get(oldest.head, frozenset()) >= {s.driver.name for s in live}
            and all(checks.descends(newest.head, history.head) for history in histories)
        )

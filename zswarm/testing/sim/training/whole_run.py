"""One seeded schedule of a whole run: loaders, faults, perhaps a keeper, and then its end."""

from __future__ import annotations

from collections import Counter

from zswarm.protocol.training.events import TimePassed
from zswarm.protocol.training.step_due import LocalSteps
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.training.keeper import SimKeeper
from zswarm.testing.sim.training.loader_script import LoaderScript
from zswarm.testing.sim.training.model import Checkpoint
from zswarm.testing.sim.training.schedule import TrainingSchedule
from zswarm.testing.sim.training.script import SimScript
from zswarm.wire.training import DataPlan, Ranges

_STALL_TIMEOUTS = 15  # how long the run may make no progress, in units of peer_timeout
_LONGEST = 600.0


class WholeRunSchedule(TrainingSchedule):
    """Beside the faults of its base class, the whole swarm may stop and resume in mid-epoch."""

    _script_kind = LoaderScript

    def __init__(self, seed: int, size: int | None, overlap: bool = False) -> None:
        super().__init__(seed, size, overlap)
        rng, world = self._rng, self.world
        epochs, rule = rng.choice((1, 2, 2)), world.rule
        step = 4 * self.size * rule.sync_every if isinstance(rule, LocalSteps) else rule.target or 0
        length = rng.randint(step, 5 * step) // epochs + 1
        self._plan = DataPlan(length, epochs * length)
        self._max_steps = rng.choice((0, 0, 0, 0, 2, 4))
        bad = rng.randrange(self._plan.total)
        self._poisoned = (bad, bad + 1) if rng.random() < 0.15 else ()
        self._mislabelled: Ranges = ()
        if self._max_norm_ratio is not None and rng.random() < 0.2:
            self._mislabelled = (bad := rng.randrange(self._plan.total), bad + 1)
        self._keeper = None
        if rng.random() < 0.25:
            self._keeper = SimKeeper(world.clock, rng, world.net, "keeper", world.shards)
            self.tally["schedules with a keeper"] += 1
        if rng.random() < 0.25:
            world.faults_end_at = rng.uniform(1.0, 4.0)
            world.clock.after(world.faults_end_at, self._stop_and_resume)

    def _spawn(self, resumes: Checkpoint | None = None) -> SimScript:
        script, rng = super()._spawn(resumes), self._rng
        assert isinstance(script, LoaderScript)
        script.driver.coordinator.run.settings.max_steps = self._max_steps
        script.plan, script.poisoned = self._plan, self._poisoned
        script.mislabelled = self._mislabelled
        script.ahead, script.leaves = rng.choice((0, 0, 2, 4)), rng.random() < 0.5
        script.bad_batch = rng.choice(("step", "scaler", "late"))
        return script

    def _stop_and_resume(self) -> None:
        """The new peers have other batch sizes. Some resume, each from any peer's last state."""
        world, rng = self.world, self._rng
        self.tally["swarms resumed"] += 1
        saved = [s.driver.model.checkpoint(local=True) for s in world.live if s.joined]
        saved = [state for state in saved if not state.unverified]
        for script in world.live:
            world.crash(script)
        for _ in range(self.size):
            resumes = rng.choice(saved) if saved and rng.random() < 0.6 else None
            world.clock.after(0.1 + 0.4 * rng.random(), self._spawn, resumes)
        world.faults_end_at = max(world.faults_end_at, world.clock.now + 0.6)

    def run(self) -> Counter[str]:
        tally = super().run()
        logs = [line for script in self.world.scripts.values() for line in script.driver.logs]
        tally["rounds void for overlap"] += sum("had the same samples" in line for line in logs)
        tally["batches skipped"] += sum("skips a batch" in line for line in logs)
        tally["peers that dropped batches"] += sum("drops its latest" in line for line in logs)
        return tally

    def _faults_go_on(self) -> bool:
        """Faults that strike after the end would mostly miss."""
        if self.world.live and self._all_finished():
            self._faults.left = 0
        return super()._faults_go_on()

    def _recover(self) -> None:
        """Once faults stop, the run gets to its end, and all that live hold one final model."""
        world, clock = self.world, self.world.clock
        clock.note("the faults have stopped")
        self._timeout, self._min_group_size = None, 1
        for script in world.live:
            settings = script.driver.coordinator.run.settings
            settings.timeout, settings.min_group_size = None, 1
            script.driver.download_seconds = 0.05
            script.driver.later(0.0, script.driver.handle, TimePassed())  # so that it notices
        progress, since = None, clock.now
        while not self._has_one_end():
            histories = [script.driver.model.history for script in world.live]
            tries = world.checks.data.failures.total()  # they lead to a skip, so they are progress
            if (now := (tries, [(h.samples, h.ledger, h.finished) for h in histories])) != progress:
                progress, since = now, clock.now
            if clock.now - since > _STALL_TIMEOUTS * world.peer_timeout or clock.now > _LONGEST:
                raise Violation("the run did not get to one end after the faults had stopped")
            clock.run(0.25)
            if not world.live and not self._ended():
                self._spawn()

    def _all_finished(self) -> bool:
        return all(script.driver.model.history.finished for script in self.world.live)

    def _ended(self) -> bool:
        return any(script.driver.model.history.finished for script in self.world.scripts.values())

    def _has_one_end(self) -> bool:
        live = self.world.live
        heads = {script.driver.model.history.head for script in live}
        return self._ended() and self._all_finished() and len(heads) < 2

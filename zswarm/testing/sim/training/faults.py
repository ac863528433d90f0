"""Draws faults for a training schedule, and sets them off at the moments when they hurt."""

from __future__ import annotations

from collections.abc import Callable

from zswarm.protocol.training import events, tasks
from zswarm.testing.sim.training.driver import SimDriver
from zswarm.testing.sim.training.model import Checkpoint
from zswarm.testing.sim.training.network import SimHost
from zswarm.testing.sim.training.script import SimScript
from zswarm.testing.sim.training.world import TrainingWorld

# A commit lasts milliseconds, so faults at random times would nearly all miss it.
_MOMENTS: dict[object, int] = {
    "data": 3,
    "commit": 6,
    tasks.PrepareRound: 2,
    tasks.StartRound: 3,
    tasks.FinishRound: 2,
    tasks.ApplyUpdate: 2,
    tasks.StartDownload: 2,
    tasks.InstallDownload: 1,
}
_GIVE_UP_AFTER = 4.0  # on a moment that does not come, such as a download when nobody is behind


class TrainingFaults:
    """`spawn` starts a new peer, as a restart or a late joiner does."""

    def __init__(self, world: TrainingWorld, count: int, spawn: Callable[[], object]) -> None:
        self._world, self._rng, self._spawn = world, world.rng, spawn
        self.left = count
        self._saved: list[Checkpoint] = []
        self._kinds: dict[Callable[[SimScript], None], int] = {
            self.crash: 5,
            self.close: 1,
            self.join: 3,
            self.freeze: 4,
            self.hang: 4,
            self.pause: 2,
            self.raise_in_step: 3,
            self.interrupt: 4,
            self.lag: 1,
            self.reset: 1,
            self.cut: 4,
            self.cut_bulk: 1,
            self.partition: 4,
            self.load_checkpoint: 1,
            self.reload: 1,
            self.drift: 2,
        }
        self._moment: object = None
        self._skip = 0
        self._arm()
        world.rounds.spy = self._spy

    def spy_on_task(self, driver: SimDriver, task: tasks.Task) -> None:
        if type(task) is tasks.ApplyUpdate and not driver.model.edited:
            self._saved.append(driver.model.checkpoint())
        self._spy(type(task), [driver])

    def _arm(self) -> None:
        self._moment = self._rng.choices(list(_MOMENTS), list(_MOMENTS.values()))[0]
        self._skip = self._rng.randrange(self._rng.choice((1, 3, 8)))
        self._world.clock.after(_GIVE_UP_AFTER, self._strike_anybody, self.left)

    def _spy(self, moment: object, hosts: list[SimHost]) -> None:
        if self.left and moment == self._moment:
            self._skip -= 1
            if self._skip < 0:
                self._strike(self._world.scripts[self._rng.choice(hosts).name])

    def _strike_anybody(self, left: int) -> None:
        if left == self.left:
            self._strike(self._rng.choice(list(self._world.scripts.values())))

    def _strike(self, victim: SimScript) -> None:
        world, rng = self._world, self._rng
        if world.live and rng.random() < 0.2:
            victim = rng.choice(world.live)
        kind = rng.choices(list(self._kinds), list(self._kinds.values()))[0]
        world.checks.tally[f"fault {kind.__name__}"] += 1
        world.clock.after(rng.choice((0.0, 0.0, 0.003, 0.03)), kind, victim)
        world.faults_end_at = max(world.faults_end_at, world.clock.now + 0.05)
        self.left -= 1
        if self.left:
            self._arm()

    def _span(self) -> float:
        """Around `peer_timeout` above all, where some have given up and others have not."""
        low, high = self._rng.choice(((0.01, 0.6), (0.8, 1.3), (0.8, 1.3), (1.3, 2.5)))
        return self._world.peer_timeout * self._rng.uniform(low, high)

    def _others(self, victim: SimScript) -> list[SimScript]:
        return [script for script in self._world.live if script is not victim]

    def crash(self, victim: SimScript) -> None:
        self._world.crash(victim, vanish=self._rng.random() < 0.25)
        if self._rng.random() < 0.4:
            self._spawn()

    def close(self, victim: SimScript) -> None:
        self._world.close(victim)

    def join(self, _: SimScript) -> None:
        self._spawn()

    def freeze(self, victim: SimScript) -> None:
        self._world.freeze(victim, self._span())

    def hang(self, victim: SimScript) -> None:
        victim.driver.any_task = self._rng.random() < 0.4
        self._world.hang(victim, self._span())

    def pause(self, victim: SimScript) -> None:
        self._world.pause(victim, self._span())

    def raise_in_step(self, victim: SimScript) -> None:
        victim.driver.any_task, victim.driver.raises = self._rng.random() < 0.6, True

    def interrupt(self, victim: SimScript) -> None:
        victim.driver.later(0.0, victim.interrupt)

    def lag(self, victim: SimScript) -> None:
        self._world.lag(
            victim, self._rng.uniform(0.05, 0.2) * self._world.peer_timeout, self._span()
        )

    def reset(self, victim: SimScript) -> None:
        self._world.rounds.reset(victim.driver)

    def cut(self, victim: SimScript) -> None:
        if others := self._others(victim):
            both = self._rng.random() < 0.5
            self._world.cut([victim], [self._rng.choice(others)], self._span(), both=both)

    def cut_bulk(self, victim: SimScript) -> None:
        self._world.cut([victim], self._others(victim), self._span(), bulk=True)

    def partition(self, victim: SimScript) -> None:
        others = self._others(victim)
        near = [script for script in others[1:] if self._rng.random() < 0.4]
        far = [script for script in others if script not in near]
        self._world.cut([victim, *near], far, self._span())

    def load_checkpoint(self, victim: SimScript) -> None:
        if self._saved:
            victim.next_call = events.LoadCalled(self._rng.choice(self._saved))

    def reload(self, victim: SimScript) -> None:
        victim.next_call = events.ReloadCalled(self._rng.choice((None, 0.05, 1.0)))

    def drift(self, victim: SimScript) -> None:
        victim.driver.model.drift = self._rng.choice((5e-4, 0.5))  # to be averaged, or replaced

"""A simulated script that takes its batches from a loader, and stops when the run has ended."""

from __future__ import annotations

from collections import deque

from zswarm.protocol.training import events
from zswarm.protocol.training.data import ranges
from zswarm.protocol.training.ending import has_ended
from zswarm.protocol.training.linger import Linger
from zswarm.testing.sim.training.invariants import OUTSIZED, Batch
from zswarm.testing.sim.training.script import SimScript
from zswarm.wire.training import DataPlan, Ranges

_LINGER = 6.0
_POLL = 0.01  # for a claim
_IDLE_STEP = 0.5


class LoaderScript(SimScript):
    """Does what `optim/data/` does for a plain loop. Set its attributes before it starts.

    Attributes:
        ahead: The batches that its loader's workers draw in advance.
        poisoned: The positions whose batch is never finite.
        mislabelled: The positions whose batch is outsized on any peer.
        bad_batch: How a batch that is not finite shows: in "step", at the "scaler", or "late".
        leaves: It closes at the end. Otherwise it stays, and calls step() now and then.
    """

    plan = DataPlan(1)
    ahead = 0
    poisoned: Ranges = ()
    mislabelled: Ranges = ()
    bad_batch = "step"
    leaves = False

    def start(self) -> None:
        self._drawn: deque[Ranges] = deque()
        self._planned = self._outdated = False
        super().start()

    @property
    def finished(self) -> bool:
        settings = self.driver.coordinator.run.settings
        return has_ended(self.driver.model.history, settings.max_steps, self.plan)

    def _next_batch(self) -> None:
        driver = self.driver
        wanted = events.DataWanted(self._size, ahead=self.ahead)
        if driver.coordinator.closed:
            return
        if not self._planned:
            self._planned = True
            driver.handle(events.DataPlanned(self.plan))
            self._make(events.DataAwaited(wanted, self._unverified))
            return
        if self._outdated or (self._drawn and self.finished):
            driver.handle(events.DataReturned(ranges.union(*self._drawn)))
            self._drawn, self._outdated = deque(), False
        if self.finished:
            self._after_the_end()
            return
        while len(self._drawn) <= self.ahead:
            driver.handle(events.DataWanted(self._size, 1, self.ahead, not self._drawn, 8))
            if not (drawn := driver.drawn.positions):
                break
            while drawn:
                self._drawn.append(ranges.first(drawn, self._size))
                drawn = ranges.after(drawn, self._size)
        if self._drawn:
            self._train_on(self._drawn.popleft())
        elif driver.drawn.claiming:
            driver.later(max(_POLL, self._seconds / 10), self._next_batch)
        else:
            self._make(events.DataAwaited(wanted, self._unverified))

    def _train_on(self, positions: Ranges) -> None:
        driver, rng = self.driver, self._rng
        bad = bool(ranges.common(positions, self.poisoned)) or rng.random() < 0.02
        if bad:
            self._checks.data.fails(positions)
        name = f"batch {positions} of {driver.name}"
        size, late = ranges.size(positions), bad and self.bad_batch == "late"
        gradient = OUTSIZED if ranges.common(positions, self.mislabelled) else self._gradient()
        driver.batch = Batch(
            name, driver.name, size, gradient, driver.model.visible(), positions, late
        )
        if bad and self.bad_batch == "scaler":
            driver.later(self._batch_seconds(), self._skip_step, positions)
        else:
            called = events.StepCalled(size, late or not bad, self._unverified, positions)
            driver.later(self._batch_seconds(), self._make, called)

    def _skip_step(self, positions: Ranges) -> None:
        self.driver.handle(events.DataReturned(positions, failed=True))
        self._compute()

    def _on_ended(self, end: events.EndCall) -> None:
        self._outdated |= end.refusal == "duplicate"
        if end.refusal not in (None, "empty"):
            self._checks.tally[f"batches refused as {end.refusal}"] += 1
        super()._on_ended(end)

    def _after_the_end(self) -> None:
        driver = self.driver
        if self.leaves:
            self._linger(Linger(driver.model.history, "c", "", _LINGER, driver.clock.now))
        else:
            driver.later(_IDLE_STEP, self._step, 0)

    def _linger(self, linger: Linger) -> None:
        driver = self.driver
        others = {name: record[1] for name, record in driver.records.items() if name in driver.live}
        if linger.is_over(others, driver.clock.now):
            driver.close()
        else:
            driver.later(_IDLE_STEP / 2, self._linger, linger)

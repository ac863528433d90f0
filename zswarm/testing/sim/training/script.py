"""A simulated training script: it computes batches, steps, and survives the errors."""

from __future__ import annotations

import random

from zswarm.errors import NoDonorError, NoGroupError, ZswarmTimeout
from zswarm.protocol.training import events
from zswarm.protocol.training.trainer_calls import COMMIT_WAIT, DEADLINE_SLACK
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.training.driver import SimDriver
from zswarm.testing.sim.training.invariants import OUTSIZED, Batch, TrainingInvariants

_EXPECTED = (NoGroupError, NoDonorError, ZswarmTimeout, KeyboardInterrupt, ValueError)


class SimScript:
    """Loops until its process ends. Faults reach it through its attributes.

    Attributes:
        pause_for: It spends this long outside the optimizer before its next batch, as an
            evaluation or a hung data loader does.
        next_call: It makes this call in place of its next step().
        edits: It replaces the weights right after the constructor.
        outsized: The share of its batches whose gradient is far too large.
        excused: The process has been frozen during the call in progress, so no deadline holds.
        errors: All that its calls have raised.
    """

    def __init__(
        self,
        driver: SimDriver,
        rng: random.Random,
        checks: TrainingInvariants,
        batch_size: int,
        batch_seconds: float,
    ) -> None:
        self.driver, self._rng, self._checks = driver, rng, checks
        self._size, self._seconds = batch_size, batch_seconds
        self.pause_for = self.outsized = 0.0
        self.next_call: events.LoadCalled | events.ReloadCalled | None = None
        self.edits = self.excused = self.joined = False
        self.errors: list[BaseException] = []
        self._call: object = None
        self._began = (0.0, 0.0)  # the time, and the driver's busy seconds
        self._unverified = False
        self._batches = self._installs = 0
        self._paused_until = 0.0
        driver.on_call_ended = self._on_ended

    @property
    def troubled(self) -> bool:
        """Whether a fault of this trainer has yet to strike, or to end."""
        driver = self.driver
        waiting = driver.hang_for or driver.raises or self.pause_for or self.next_call
        return bool(waiting) or driver.clock.now < max(driver.locked_until, self._paused_until)

    def start(self) -> None:
        self.driver.view_changed()
        self._make(events.JoinCalled())

    def interrupt(self) -> None:
        """Ctrl-C. Like the real driver, this waits while the trainer is busy with a task."""
        run = self.driver.coordinator.run
        if run.task is not None and run.task_by_trainer:
            self.driver.later(0.05, self.interrupt)
        elif run.in_call:
            self.driver.clock.note(f"! {self.driver.name} is interrupted")
            self.driver.handle(events.Interrupted(KeyboardInterrupt()))

    def _make(self, call: object) -> None:
        driver = self.driver
        self._call, self._began = call, (driver.clock.now, driver.busy_seconds)
        self.excused, self._installs = False, driver.installs
        driver.handle(call)

    def _compute(self) -> None:
        call, self.next_call = self.next_call, None
        if call is None:
            self._next_batch()
        else:
            self.driver.clock.note(f"! {self.driver.name}: {type(call).__name__}")
            self._make(call)

    def _next_batch(self) -> None:
        driver = self.driver
        self._batches += 1
        name = f"batch {self._batches} of {driver.name}"
        driver.batch = Batch(
            name, driver.name, self._size, self._gradient(), driver.model.visible()
        )
        driver.later(self._batch_seconds(), self._step, self._size)

    def _gradient(self) -> float:
        gradient = self._rng.random()
        return OUTSIZED + gradient if gradient < self.outsized else gradient

    def _batch_seconds(self) -> float:
        pause, self.pause_for = self.pause_for, 0.0
        self._paused_until = self.driver.clock.now + pause
        return self._seconds * self._rng.uniform(0.9, 1.1) + pause

    def _step(self, size: int) -> None:
        usable = size > 0 and self._rng.random() < 0.98  # or else its gradient has overflowed
        self._make(events.StepCalled(size, usable, self._unverified))

    def _on_ended(self, end: events.EndCall) -> None:
        driver, call, error = self.driver, self._call, end.error
        if driver.coordinator.closed:
            return
        self._check_deadline(call)
        if error is not None:
            if not isinstance(error, _EXPECTED):
                raise Violation(f"{driver.name} got {error!r}")
            if "untouched" in str(error) and driver.installs != self._installs:
                raise Violation(f"{driver.name} has a new state, and is told: {error}")
            self.errors.append(error)
            self._checks.tally[f"calls that raised {type(error).__name__}"] += 1
            driver.clock.note(f"{driver.name} gets {type(error).__name__}: {error}".split("\n")[0])
        if isinstance(call, events.DataAwaited):
            self._unverified = self._unverified and driver.model.edited
        elif isinstance(call, events.StepCalled):
            self._unverified = self._unverified and driver.model.edited
            if error is not None and self._rng.random() < 0.5:  # it calls step() again
                driver.later(0.001, self._step, 0 if end.batch_spent else call.size)
                return
        elif isinstance(call, events.JoinCalled) and error is not None:
            driver.close()
            return
        elif error is None:
            self.joined = self._unverified = True
            if self.edits:
                self.edits = False
                driver.model.edit(self._rng.random())
        self._compute()

    def _check_deadline(self, call: object) -> None:
        """Every call returns by its deadline, but for the tasks that the trainer itself runs."""
        driver = self.driver
        settings = driver.coordinator.run.settings
        timeout = call.timeout if isinstance(call, events.ReloadCalled) else settings.timeout
        if timeout is None or self.excused:
            return
        allowed = timeout + DEADLINE_SLACK + COMMIT_WAIT + driver.busy_seconds - self._began[1]
        if settings.shards:  # it cannot leave a commit to the background
            allowed += 3 * settings.peer_timeout
        if (seconds := driver.clock.now - self._began[0]) > 1.03 * allowed + driver.work_seconds:
            raise Violation(
                f"a call of {driver.name} took {seconds:.3g} s, with timeout={timeout:g}"
            )

"""A simulated training run: its peers, and the faults that can be done to them."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any

from zswarm.protocol.training.run_state import RunSettings
from zswarm.protocol.training.step_due import StepRule
from zswarm.testing.sim.clock import Clock
from zswarm.testing.sim.training.driver import SimDriver
from zswarm.testing.sim.training.invariants import TrainingInvariants
from zswarm.testing.sim.training.model import (
    Checkpoint,
    DiLoCoModel,
    LargeBatchModel,
    OverlappedModel,
)
from zswarm.testing.sim.training.network import SimMembership
from zswarm.testing.sim.training.rounds import SimRounds
from zswarm.testing.sim.training.script import SimScript


class TrainingWorld:
    """Start scripts with `spawn`, act on them, and let `clock.run` pass the time.

    Args:
        shards: With more than one, each peer is an FSDP job of this many ranks.

    Attributes:
        faults_end_at: When the last of the faults so far will have ended.
    """

    def __init__(
        self, rng: random.Random, rule: StepRule, *, shards: int = 1, peer_timeout: float = 2.0
    ) -> None:
        self.rng, self.rule, self.shards, self.peer_timeout = rng, rule, shards, peer_timeout
        self.clock = Clock()
        self.net = SimMembership(self.clock, peer_timeout)
        self.rounds = SimRounds(self.clock, rng, self.net)
        self.checks = TrainingInvariants()
        self.scripts: dict[str, SimScript] = {}
        self.faults_end_at = 0.0

    @property
    def live(self) -> list[SimScript]:
        """The scripts that have not crashed, closed or failed to join."""
        scripts = self.scripts.values()
        return [s for s in scripts if s.driver.running and not s.driver.coordinator.closed]

    def spawn(
        self,
        batch_seconds: float = 0.3,
        batch_size: int = 4,
        script_kind: type[SimScript] = SimScript,
        resumes: Checkpoint | None = None,
        **settings: Any,
    ) -> SimScript:
        """`resumes` is loaded before the constructor. `settings` are those of `RunSettings`."""
        rng = self.rng
        name = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=3)) + str(len(self.scripts))
        ranks = (name, *(f"{name}r{rank}" for rank in range(1, self.shards)))
        run = RunSettings(
            "run",
            name,
            config="c",
            frozen="",
            peer_timeout=self.peer_timeout,
            shards=ranks if self.shards > 1 else (),
            batch_size=batch_size,
            probe_labels=(("the weight",),) * self.rule.fragments,
            **{"backlog_limit": 64, **settings},
        )
        accumulating = OverlappedModel if self.rule.staleness else LargeBatchModel
        kind = DiLoCoModel if self.rule.local_steps else accumulating
        model = kind(name, self.rule, self.shards, rng.random(), self.checks)
        model.measures_norms = run.max_norm_ratio is not None
        if resumes is not None:
            model.load(resumes)
        driver = SimDriver(self.clock, rng, self.net, self.rounds, run, model)
        script = script_kind(driver, rng, self.checks, batch_size, batch_seconds)
        self.scripts[name] = script
        self.net.join(driver)
        driver.later(0.0, script.start)
        return script

    # Faults

    def crash(self, script: SimScript, vanish: bool = False) -> None:
        """`vanish`: as by a power cut, which closes no connection."""
        self.clock.note(f"! {script.driver.name} {'vanishes' if vanish else 'crashes'}")
        self.net.stop(script.driver, noticed=not vanish)

    def close(self, script: SimScript) -> None:
        """The optimizer closes, and its swarm stays."""
        self.clock.note(f"! {script.driver.name} closes")
        script.driver.later(0.0, script.driver.close)

    def freeze(self, script: SimScript, seconds: float) -> None:
        driver = script.driver
        if driver.awake:
            self.clock.note(f"! {driver.name} freezes for {seconds:.3g}")
            driver.frozen = script.excused = True
            self._for(seconds, driver.thaw)

    def hang(self, script: SimScript, seconds: float) -> None:
        """The wrapped optimizer's next step takes this long, while the I/O thread goes on."""
        script.driver.hang_for = seconds

    def pause(self, script: SimScript, seconds: float) -> None:
        """The script spends this long in its own code."""
        self.clock.note(f"! {script.driver.name} will pause for {seconds:.3g}")
        script.pause_for = seconds

    def lag(self, script: SimScript, delay: float, seconds: float) -> None:
        self.clock.note(f"! {script.driver.name} lags by {delay:.3g} for {seconds:.3g}")
        script.driver.lag = delay
        self._for(seconds, lambda: setattr(script.driver, "lag", 0.0))

    def cut(
        self,
        senders: Iterable[SimScript],
        receivers: Iterable[SimScript],
        seconds: float,
        *,
        both: bool = True,
        bulk: bool = False,
    ) -> None:
        """Hold up what the senders send to the receivers. `bulk` spares pings and records."""
        near, far = ([script.driver.name for script in side] for side in (senders, receivers))
        pairs = [*itertools.product(near, far), *itertools.product(far if both else (), near)]
        what = "bulk" if bulk else "link"
        self.clock.note(f"! {what} {near} {'<' * both}-> {far} is cut for {seconds:.3g}")
        net = self.net
        (net.bulk_cuts if bulk else net.cuts).update(pairs)
        self._for(seconds, lambda: (net.bulk_cuts if bulk else net.cuts).subtract(pairs))

    def _for(self, seconds: float, undo: Callable[[], object]) -> None:
        def end() -> None:
            undo()
            self.net.disturbed()

        self.net.disturbed()
        self.faults_end_at = max(self.faults_end_at, self.clock.now + seconds)
        self.clock.after(seconds, end)

"""The soak of averagers: kills and freezes them, mostly in the middle of a round."""

from __future__ import annotations

import contextlib
import time

from bench.soak.averaging_checks import AveragingChecks
from bench.soak.averaging_peer import BEAT, STEP_TIMEOUT, next_beat
from bench.soak.supervisor import Supervisor

_MODES = ("node", "node", "client", "aux", "node", "client")


class AveragingSoak(Supervisor[AveragingChecks]):
    """`gap` is the mean time between faults."""

    actor = "bench.soak.averaging_peer:AveragingPeer"
    survivor = "node-1"

    def __init__(self, seed: int, gap: float = 4.0, peer_timeout: float = 2.0) -> None:
        super().__init__(AveragingChecks(), seed, peer_timeout)
        self._gap = gap

    def _start_peers(self, stack: contextlib.ExitStack) -> None:
        for mode in _MODES:
            self._start(mode)
            self._wait_for_joins()

    def _start(self, mode: str) -> None:
        self._spawn(mode, mode=mode)

    def _plan_fault(self) -> None:
        rng = self._rng
        at = time.monotonic() + rng.uniform(0, 2 * self._gap)
        if rng.random() < 0.85:
            took = [e["ended"] - e["began"] for e in self.checks.commits[-30:]]
            usual = sorted(took)[len(took) // 3] if took else 0.0
            at = next_beat(at) + rng.uniform(0.1, 1.0) * min(usual, BEAT)
        if at < self._calm_from:
            self._agenda.enterabs(at, 0, self._strike)

    def _strike(self) -> None:
        self._hit("node-0" if not self.checks.faults else None)
        if self._rng.random() < 0.15:  # a second failure, while the others recover from the first
            self._agenda.enter(self._rng.uniform(0, 0.01), 0, self._hit)
        self._plan_fault()

    def _hit(self, name: str | None = None) -> None:
        rng, healthy = self._rng, self._healthy()
        if len(healthy) <= 3:
            return
        peer = rng.choice(healthy) if name is None else self._peers[name]
        if name is not None or (peer.name != self.survivor and rng.random() < 0.6):
            self._kill(peer)
            self._agenda.enter(rng.uniform(0, self._gap / 2), 0, self._start, (rng.choice(_MODES),))
        else:
            self._freeze(peer)

    def _finish(self) -> None:
        deadline = time.monotonic() + 3 * STEP_TIMEOUT
        self._run_until(lambda: self._all_met() or time.monotonic() > deadline)
        if self._all_met():
            self.checks.close(until=self.checks.commits[-len(_MODES)]["ended"])
            return
        if self._going:
            self.checks.violations.append("the peers did not meet again after the last fault")
        self.checks.close(until=time.monotonic() - 2 * STEP_TIMEOUT)

    def _all_met(self) -> bool:
        """Whether the latest round has all peers, and began after the faults had stopped."""
        last = self.checks.commits[-len(_MODES) :]
        together = len({event["round"] for event in last}) == 1 and len(last) == len(_MODES)
        return together and last[0]["began"] > self._calm_from

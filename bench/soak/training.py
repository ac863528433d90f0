"""The soak of one training run: kills, freezes, hangs, signals and cut links."""

from __future__ import annotations

import contextlib
import secrets
import select
import shutil
import signal
import time
from collections.abc import Collection

from bench import netlab
from bench.soak.checks import Event
from bench.soak.supervisor import Peer, Supervisor
from bench.soak.training_checks import TrainingChecks
from bench.soak.training_peer import HANG_SIGNALS

PEERS = 4
FAULTS = ("kill", "freeze", *HANG_SIGNALS, "SIGINT", "SIGTERM", "cut")

_FATAL = ("kill", "SIGTERM")
_STEP_SECONDS = 0.01  # about as long as a step() with a round takes
_RECOVERY_SECONDS = 60.0


def can_cut_links() -> bool:
    return netlab.available() and shutil.which("nft") is not None


class TrainingSoak(Supervisor[TrainingChecks]):
    """Faults come in shuffled sets of one of each kind, and strike just after a call of step().

    They last long enough to overlap. But a run may need `peer_timeout` to get over each, so they
    begin at least that far apart, and only while the run moves. `gap` is the mean further wait.
    """

    actor = "bench.soak.training_peer:TrainingPeer"
    imports = ("torch._dynamo",)  # torch imports it for the first optimizer
    survivor = "trainer-1"

    def __init__(
        self,
        method: str,
        seed: int,
        without: Collection[str] = (),
        gap: float = 1.5,
        peer_timeout: float = 3.0,
    ) -> None:
        super().__init__(TrainingChecks(longest_stall=2 * peer_timeout), seed, peer_timeout)
        without = without if can_cut_links() else [*without, "cut"]
        self.kinds = [kind for kind in FAULTS if kind not in without]
        self._method, self._gap = method, gap
        self._secret = secrets.token_hex(32)
        self._lab: netlab.Lab | None = None
        self._upcoming: list[str] = []
        self._target: Peer | None = None  # whose next step() sets off a fault

    def _start_peers(self, stack: contextlib.ExitStack) -> None:
        if "cut" in self.kinds:
            self._lab = stack.enter_context(netlab.Lab())
        for _ in range(PEERS):
            self._start(self._lab and self._lab.host())
            self._wait_for_joins()

    def _start(self, host: netlab.Host | None) -> None:
        options = {"listen": f"{host.address}:0", "secret": self._secret} if host else {}
        self._spawn("trainer", host, method=self._method, **options).worker.begin("train")

    def _restart_later(self, peer: Peer) -> None:
        self._agenda.enter(self._rng.uniform(0, self._gap), 0, self._start, (peer.worker.host,))

    def _hear(self, event: Event) -> None:
        super()._hear(event)
        kind, peer = event["kind"], self._peers.get(event["peer"])
        if peer is None:
            return
        if kind == "stepping" and peer is self._target:
            self._target = None
            self._agenda.enter(self._rng.uniform(0, _STEP_SECONDS), 0, self._strike, (peer,))
        elif kind == "resumed":
            self._end_fault(peer)
        elif kind == "left":
            self._peers.pop(peer.name).worker.kill()
            self._restart_later(peer)

    def _watch(self) -> None:
        super()._watch()
        # A report that waits in the socket may be the step that seems to be missing.
        if not select.select([self._reports], [], [], 0)[0]:
            self.checks.check_progress(time.monotonic())

    def _plan_fault(self) -> None:
        delay = self._peer_timeout + self._rng.uniform(0, 2 * self._gap)
        self._agenda.enter(delay, 0, self._choose_target)

    def _choose_target(self) -> None:
        if time.monotonic() >= self._calm_from:
            return
        self._upcoming = self._upcoming or self._rng.sample(self.kinds, len(self.kinds))
        kind, healthy = self._upcoming[-1], self._healthy()
        moving = time.monotonic() - self.checks.advanced_at < self._peer_timeout / 4
        if len(healthy) < PEERS - 1 or not moving:
            self._agenda.enter(0.1, 0, self._choose_target)
            return
        spared = self.survivor if kind in _FATAL else None
        self._target = self._rng.choice([peer for peer in healthy if peer.name != spared])

    def _strike(self, peer: Peer) -> None:
        kind = self._upcoming.pop()
        if kind == "kill":
            self._kill(peer)
            self._restart_later(peer)
        elif kind == "freeze":
            self._freeze(peer)
        elif kind == "cut":
            self._cut(peer, self._rng.choice([p for p in self._healthy() if p is not peer]))
        else:
            self._begin_fault(kind, peer)
            peer.worker.process.send_signal(HANG_SIGNALS.get(kind) or signal.Signals[kind])
            if kind == "SIGINT":  # the others last until the peer reports "resumed" or "left"
                self._end_fault(peer)
        self._plan_fault()

    def _cut(self, *ends: Peer) -> None:
        """A cut leaves too few healthy peers for another fault to begin, so cuts never overlap."""
        assert self._lab is not None
        self._begin_fault("cut", *ends)
        self._lab.cut(*(peer.worker.host for peer in ends))
        self._agenda.enter(self._rng.uniform(0.5, 4) * self._peer_timeout, 0, self._mend, ends)

    def _mend(self, *ends: Peer) -> None:
        assert self._lab is not None
        self._lab.heal()
        for peer in ends:
            self._end_fault(peer)

    def _finish(self) -> None:
        def recovered() -> bool:
            whole = len(self._healthy()) == PEERS
            return whole and self.checks.all_took_part(list(self._peers), since=self._calm_from)

        self._target = None
        deadline = time.monotonic() + _RECOVERY_SECONDS
        self._run_until(lambda: recovered() or time.monotonic() > deadline)
        if self._going and not recovered():
            self.checks.violations.append("the peers did not share a step after the last fault")
        self.checks.check_for_leaks()

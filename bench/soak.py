"""python -m bench.soak: kill, freeze and restart real peers, and check every round."""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import sched
import select
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import psutil

from bench.processes import Launcher, Worker
from bench.soak_ledger import Fault, Ledger
from bench.soak_peer import BEAT, STEP_TIMEOUT, next_beat

_MODES = ("node", "node", "client", "aux", "node", "client")
_KEEPER = "node-1"  # frozen like the others but never killed, so that its leaks add up


@dataclass
class _Peer:
    name: str
    worker: Worker
    heard: float
    joined: bool = False
    address: str | None = None
    freeze: Fault | None = None


class Soak:
    """`gap` is the mean time between faults. Most are aimed at the moments of a round."""

    def __init__(self, seed: int, gap: float = 4.0, peer_timeout: float = 2.0) -> None:
        self.ledger = Ledger()
        self._rng = random.Random(seed)
        self._gap, self._peer_timeout = gap, peer_timeout
        self._numbers = itertools.count()
        self._peers: dict[str, _Peer] = {}
        self._agenda = sched.scheduler(time.monotonic)
        self._calm_from = 0.0

    def run(self, seconds: float) -> Ledger:
        with contextlib.ExitStack() as stack:
            self._path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/reports"
            self._reports = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            self._reports.bind(self._path)
            self._launcher = Launcher(imports=["bench.soak_peer"])
            stack.callback(self._launcher.close)
            stack.callback(self._kill_all)
            self._watch()
            for mode in _MODES:
                self._start(mode)
                while self._sound and not all(peer.joined for peer in self._peers.values()):
                    self._turn()
            self._calm_from = time.monotonic() + seconds
            self._plan_fault()
            while self._sound and time.monotonic() < self._calm_from:
                self._turn()
            self.ledger.close(self._recover())
        return self.ledger

    def _kill_all(self) -> None:
        for peer in self._peers.values():
            peer.worker.kill()

    @property
    def _sound(self) -> bool:
        return not self.ledger.violations

    def _recover(self) -> float:
        """Once faults stop, all must meet in one round again. Returns when that round ended."""
        commits, deadline = self.ledger.commits, time.monotonic() + 3 * STEP_TIMEOUT
        while self._sound and time.monotonic() < deadline:
            self._turn()
            last = commits[-len(_MODES) :]
            together = len({event["round"] for event in last}) == 1 and len(last) == len(_MODES)
            if together and last[0]["began"] > self._calm_from:
                return float(last[0]["ended"])
        if self._sound:
            self.ledger.violations.append("the peers did not meet again after the last fault")
        return time.monotonic() - 2 * STEP_TIMEOUT

    def _turn(self) -> None:
        if select.select([self._reports], [], [], self._agenda.run(blocking=False))[0]:
            event = json.loads(self._reports.recv(2**16))
            self.ledger.add(event)
            if (peer := self._peers.get(event["peer"])) is not None:
                peer.heard = time.monotonic()
                if event["kind"] == "joined":
                    peer.joined, peer.address = True, event["address"]

    def _start(self, mode: str) -> None:
        name = f"{mode}-{next(self._numbers)}"
        worker = self._launcher.spawn(
            "bench.soak_peer:Stepper",
            reports=self._path,
            name=name,
            mode=mode,
            seed=self._rng.getrandbits(32),
            initial_peers=[peer.address for peer in self._peers.values() if peer.address],
            shared_memory=name == _KEEPER or self._rng.random() < 0.5,
            peer_timeout=self._peer_timeout,
        )
        worker.finish()
        self._peers[name] = _Peer(name, worker, time.monotonic())

    def _plan_fault(self) -> None:
        rng = self._rng
        at = time.monotonic() + rng.uniform(0, 2 * self._gap)
        if rng.random() < 0.85:
            took = [e["ended"] - e["began"] for e in self.ledger.commits[-30:]]
            usual = sorted(took)[len(took) // 3] if took else 0.0
            at = next_beat(at) + rng.uniform(0.1, 1.0) * min(usual, BEAT)
        if at < self._calm_from:
            self._agenda.enterabs(at, 0, self._strike)

    def _strike(self) -> None:
        self._hit("node-0" if not self.ledger.faults else None)
        if self._rng.random() < 0.15:  # a second failure, while the others recover from the first
            self._agenda.enter(self._rng.uniform(0, 0.01), 0, self._hit)
        self._plan_fault()

    def _hit(self, name: str | None = None) -> None:
        rng = self._rng
        awake = [peer for peer in self._peers.values() if peer.joined and peer.freeze is None]
        if len(awake) <= 3:
            return
        peer = rng.choice(awake) if name is None else self._peers[name]
        if name is not None or (peer.name != _KEEPER and rng.random() < 0.6):
            self.ledger.faults.append(Fault("kill", peer.name, time.monotonic()))
            self._peers.pop(peer.name).worker.kill()
            self._agenda.enter(rng.uniform(0, self._gap / 2), 0, self._start, (rng.choice(_MODES),))
        else:
            peer.freeze = Fault("freeze", peer.name, time.monotonic())
            self.ledger.faults.append(peer.freeze)
            peer.worker.process.suspend()
            self._agenda.enter(rng.uniform(0.2, 2.5) * self._peer_timeout, 0, self._thaw, (peer,))

    def _thaw(self, peer: _Peer) -> None:
        assert peer.freeze is not None
        peer.worker.process.resume()
        peer.heard = peer.freeze.until = time.monotonic()
        peer.freeze = None

    def _watch(self) -> None:
        self._agenda.enter(1.0, 0, self._watch)
        patience = STEP_TIMEOUT + 4 * self._peer_timeout + 10
        for peer in self._peers.values():
            if not peer.worker.process.is_running():
                self.ledger.violations.append(f"{peer.name} ended by itself")
            elif peer.freeze is None and time.monotonic() - peer.heard > patience:
                self.ledger.violations.append(f"{peer.name} has hung for {patience:g} s")
        if (keeper := self._peers.get(_KEEPER)) is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = keeper.worker.process
                self.ledger.samples.append(
                    {
                        "memory": process.memory_info().rss,
                        "threads": process.num_threads(),
                        "descriptors": process.num_fds(),
                    }
                )


@click.command()
@click.option("--minutes", type=click.FloatRange(0, 1440, min_open=True), default=20.0)
@click.option(
    "--seed", type=int, help="Fixes the choice of faults, though not the timing of peers."
)
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Write details here.")
def main(minutes: float, seed: int | None, json_file: Path | None) -> None:
    """Kill, freeze and restart real peers at random. Stops at the first broken promise."""
    seed = random.randrange(10**6) if seed is None else seed
    click.echo(f"soaking {len(_MODES)} peers for {minutes:g} minutes, with --seed {seed}")
    started = time.monotonic()
    ledger = Soak(seed).run(60 * minutes)
    summary = {"seed": seed, "seconds": round(time.monotonic() - started), **ledger.summary()}
    for name, value in summary.items():
        click.echo(f"{name}: {value}")
    if json_file is not None:
        json_file.write_text(json.dumps(summary | ledger.details(), indent=1) + "\n")
    sys.exit(1 if ledger.violations else 0)


if __name__ == "__main__":
    main()

"""Runs a soak: starts its peers, hears their reports, and kills and freezes them."""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import sched
import select
import signal
import socket
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import psutil

from bench.netlab import Host
from bench.processes import Launcher, Worker
from bench.soak.checks import Checks, Event, Fault

C = TypeVar("C", bound=Checks)

_LONGEST_SILENCE = 30.0  # and four peer_timeouts


@dataclass(eq=False)
class Peer:
    name: str
    worker: Worker
    heard: float
    joined: bool = False
    address: str | None = None
    fault: Fault | None = None  # the one that it suffers now


class Supervisor(ABC, Generic[C]):
    """One thread does it all. A subclass chooses the peers and the faults.

    Attributes:
        actor: The peers' script, as "module:Class".
        imports: Slow modules, imported once before the peers are forked.
        survivor: The peer that is never killed, so that its leaks add up.
    """

    actor: str
    imports: Sequence[str] = ()
    survivor: str

    def __init__(self, checks: C, seed: int, peer_timeout: float) -> None:
        self.checks = checks
        self._rng = random.Random(seed)
        self._peer_timeout = peer_timeout
        self._numbers = itertools.count()
        self._peers: dict[str, Peer] = {}
        self._agenda = sched.scheduler(time.monotonic)
        self._calm_from = 0.0  # no fault begins after this
        self._stopped = False

    @abstractmethod
    def _start_peers(self, stack: contextlib.ExitStack) -> None:
        """Start the first peers. `stack` is closed when the soak ends."""

    @abstractmethod
    def _plan_fault(self) -> None:
        """Put the next fault on the agenda."""

    @abstractmethod
    def _finish(self) -> None:
        """The faults have stopped: wait until the peers recover, and make the last checks."""

    def run(self, seconds: float) -> C:
        """Make faults for so long, or until a promise is broken."""
        with contextlib.ExitStack() as stack:
            self._path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/reports"
            self._reports = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            self._reports.bind(self._path)
            self._launcher = Launcher(imports=[self.actor.partition(":")[0], *self.imports])
            stack.callback(self._launcher.close)
            stack.callback(self._kill_all)
            self._watch()
            self._start_peers(stack)
            self._calm_from = time.monotonic() + seconds
            self._plan_fault()
            self._run_until(lambda: time.monotonic() >= self._calm_from)
            self._finish()
        return self.checks

    def stop(self) -> None:
        """Make `run` return within a second. Any thread may call this."""
        self._stopped = True

    @property
    def _going(self) -> bool:
        return not (self._stopped or self.checks.violations)

    def _run_until(self, done: Callable[[], object]) -> None:
        while self._going and not done():
            if select.select([self._reports], [], [], self._agenda.run(blocking=False))[0]:
                self._hear(json.loads(self._reports.recv(2**16)))

    def _wait_for_joins(self) -> None:
        self._run_until(lambda: all(peer.joined for peer in self._peers.values()))

    def _hear(self, event: Event) -> None:
        if event["kind"] == "crashed":
            self.checks.violations.append(f"{event['peer']} crashed: {event['error']}")
            return
        self.checks.add(event)
        if (peer := self._peers.get(event["peer"])) is not None:
            peer.heard = time.monotonic()
            if event["kind"] == "joined":
                peer.joined, peer.address = True, event["address"]

    def _spawn(self, label: str, host: Host | None = None, **arguments: Any) -> Peer:
        name = f"{label}-{next(self._numbers)}"
        worker = self._launcher.spawn(
            self.actor,
            host,
            reports=self._path,
            name=name,
            seed=self._rng.getrandbits(32),
            initial_peers=[peer.address for peer in self._peers.values() if peer.address],
            # Shared memory would go around a cut link.
            shared_memory=host is None and (name == self.survivor or self._rng.random() < 0.5),
            peer_timeout=self._peer_timeout,
            **arguments,
        )
        worker.finish()
        self._peers[name] = Peer(name, worker, time.monotonic())
        return self._peers[name]

    def _healthy(self) -> list[Peer]:
        return [peer for peer in self._peers.values() if peer.joined and peer.fault is None]

    def _begin_fault(self, kind: str, peer: Peer, other: Peer | None = None) -> None:
        peer.fault = Fault(kind, peer.name, time.monotonic())
        self.checks.faults.append(peer.fault)
        if other is not None:
            peer.fault.other, other.fault = other.name, peer.fault

    def _end_fault(self, peer: Peer) -> None:
        assert peer.fault is not None
        peer.heard = peer.fault.until = time.monotonic()
        peer.fault = None

    def _kill(self, peer: Peer) -> None:
        self._begin_fault("kill", peer)
        self._peers.pop(peer.name).worker.kill()

    def _kill_all(self) -> None:
        for peer in self._peers.values():
            peer.worker.kill()

    def _freeze(self, peer: Peer) -> None:
        self._begin_fault("freeze", peer)
        peer.worker.process.suspend()
        self._agenda.enter(self._rng.uniform(0.2, 2.5) * self._peer_timeout, 0, self._thaw, (peer,))

    def _thaw(self, peer: Peer) -> None:
        peer.worker.process.resume()
        self._end_fault(peer)

    def _watch(self) -> None:
        """Once a second: look for dead and silent peers, and sample the survivor's resources."""
        self._agenda.enter(1.0, 0, self._watch)
        patience = _LONGEST_SILENCE + 4 * self._peer_timeout
        for peer in self._peers.values():
            if not peer.worker.process.is_running():
                self.checks.violations.append(f"{peer.name} ended by itself")
            elif time.monotonic() - peer.heard > patience:
                faults = [fault.kind for fault in self.checks.faults if fault.peer == peer.name]
                self.checks.violations.append(
                    f"{peer.name} has hung for {patience:g} s; its latest faults: {faults[-3:]}"
                )
                peer.worker.process.send_signal(signal.SIGQUIT)
                time.sleep(0.5)  # it prints its threads' stacks, before it is killed
        if (survivor := self._peers.get(self.survivor)) is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = survivor.worker.process
                self.checks.samples.append(
                    {
                        "memory": process.memory_info().rss,
                        "threads": process.num_threads(),
                        "descriptors": process.num_fds(),
                    }
                )

"""A team is one system's peers. Teams take turns, so that noise falls on all of them alike."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench import mpi
from bench.harness import OURS, Run, Unavailable
from bench.inputs import TOLERANCE, WrongResult
from bench.memory import MemoryMeter
from bench.netlab import Host
from bench.processes import Worker, call_all, close_all, start_time
from bench.results import Figure, failed

ACTORS = {
    "zswarm": "bench.peers:ZswarmPeer",
    "gloo": "bench.peers:GlooPeer",
    "mpi": "bench.peers:MpiPeer",
    "hivemind": "bench.peers:HivemindPeer",
}


@dataclass
class Setup:
    system: str
    peers: int
    floats: int
    label: str = ""
    tensors: int = 1
    rates: Sequence[float | None] = ()  # each peer's link in Mbit/s; without them, loopback
    round_trip: float = 0.0
    loss: float = 0.0  # the share of packets that a link drops on their way to its peer
    allow_bbr: bool = True  # whether a socket may leave the links' congestion control
    shared_memory: bool = False
    secret: bool = False
    swarm: dict[str, Any] = field(default_factory=dict)  # more arguments of Swarm
    averager: dict[str, Any] = field(default_factory=dict)
    action: str = "step"

    @property
    def name(self) -> str:
        return self.label or self.system


class Team:
    actor: str | None = None  # in place of the system's own

    def __init__(self, run: Run, setup: Setup) -> None:
        self.run, self.setup = run, setup
        self.workers: list[Worker] = []
        self.turn = 0
        self.order: list[int] = []  # the ranks as the latest round listed them
        self._meters: list[MemoryMeter] = []
        self._measured: list[tuple[float, float, float]] = []  # seconds, CPU seconds, bytes
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Team:
        setup = self.setup
        with contextlib.ExitStack() as stack:
            self.hosts = self.make_hosts(stack)
            if setup.system == "mpi":
                self.workers.extend(stack.enter_context(self._mpi_job()))
            stack.callback(close_all, self.workers)
            self.workers.extend(self._spawn(rank) for rank in range(len(self.workers), setup.peers))
            self.addresses = self.join_all(**self._swarm_options())
            self._meters = [MemoryMeter(worker.process) for worker in self.workers]
            for rank, worker in enumerate(self.workers):
                worker.begin("start", **self.averager_options(rank))
            for worker, meter in zip(self.workers, self._meters, strict=True):
                worker.finish()
                meter.adopt_children()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def make_hosts(self, stack: contextlib.ExitStack) -> list[Host | None]:
        """A host for each peer. `stack` is closed with the team."""
        setup = self.setup
        if not setup.rates:
            return [stack.enter_context(self.run.loopback())] * setup.peers
        lab, delay = stack.enter_context(self.run.lab(setup.allow_bbr)), setup.round_trip / 4
        return [lab.host(rate=rate, delay=delay, loss=setup.loss) for rate in setup.rates]

    def join_all(self, **options: Any) -> list[Any]:
        """Have the workers find each other, and return their addresses."""
        first = self.workers[0].call("join", address=None, **options)
        return [first, *call_all(self.workers[1:], "join", address=first, **options)]

    def averager_options(self, rank: int) -> dict[str, Any]:
        return self.setup.averager

    def play(self) -> None:
        """One round on fresh inputs. No peer fills or checks while another is being timed."""
        self.fill()
        self.check(self.workers, self.measure(self.workers), range(self.setup.peers))

    def fill(self) -> None:
        self.turn += 1
        call_all(self.workers, "fill", turn=self.turn)

    def measure(self, workers: Sequence[Worker], senders: int | None = None) -> list[Any]:
        """Record the slowest worker's time for the action, and return each one's result."""
        before = self.bytes_sent()
        answers = call_all(workers, "timed", action=self.setup.action, at=start_time())
        sent = (self.bytes_sent() - before) / (senders or len(workers))
        if self.setup.system == "hivemind":
            time.sleep(0.05)  # its DHT is still at work, and would slow the next team's round
        seconds = max(end - start for start, end, _, _ in answers)
        self._measured.append((seconds, statistics.mean(answer[2] for answer in answers), sent))
        return [answer[3] for answer in answers]

    def check(
        self, workers: Sequence[Worker], reports: Sequence[list[int]], expected: Sequence[int]
    ) -> None:
        """Raise unless all report the expected contributors, and hold their mean."""
        if any(report != reports[0] or sorted(report) != list(expected) for report in reports):
            raise WrongResult(f"ranks {list(expected)} should contribute, but peers say {reports}")
        self.order = reports[0]
        tolerance = TOLERANCE[self.setup.averager.get("compression", "none")]
        digests = call_all(workers, "check", turn=self.turn, ranks=expected, tolerance=tolerance)
        if len(set(digests)) != 1:
            raise WrongResult(f"the peers hold different bytes: {digests}")

    def replace(self, rank: int) -> None:
        """Kill a peer, and let a new one take its rank."""
        self.workers[rank].kill()
        worker = self.workers[rank] = self._spawn(rank)
        address = self.addresses[rank - 1]
        self.addresses[rank] = worker.call("join", address=address, **self._swarm_options())
        self._meters[rank] = MemoryMeter(worker.process)
        worker.call("start", **self.averager_options(rank))

    def figure(self, last: int, measured_ranks: slice = slice(None)) -> Figure:
        """The figure for the `last` rounds. Memory covers the earlier ones too."""
        seconds, cpu, sent = zip(*self._measured[-last:], strict=True)
        return Figure(
            self.setup.name,
            list(seconds),
            wire_bytes=statistics.median(sent) if self.hosts[0] else None,
            # hivemind works in child processes, which a worker's CPU clock leaves out.
            cpu_seconds=None if self.setup.system == "hivemind" else statistics.median(cpu),
            extra_memory=max(meter.extra() for meter in self._meters[measured_ranks]),
        )

    def _spawn(self, rank: int) -> Worker:
        setup, host = self.setup, self.hosts[rank]
        return self.run.spawn(
            setup.system,
            self.actor or ACTORS[setup.system],
            host,
            rank=rank,
            size=setup.peers,
            ip=host.address if host else "127.0.0.1",
            floats=setup.floats,
            tensors=setup.tensors,
        )

    def _mpi_job(self) -> contextlib.AbstractContextManager[list[Worker]]:
        setup = self.setup
        sizes = {"floats": setup.floats, "tensors": setup.tensors}
        return mpi.job(
            ACTORS["mpi"], self.hosts[0], setup.peers, setup.shared_memory, ip="127.0.0.1", **sizes
        )

    def _swarm_options(self) -> dict[str, Any]:
        setup = self.setup
        if setup.system != "zswarm":
            return {}
        options = {"shared_memory": setup.shared_memory, **setup.swarm}
        if setup.secret:
            options["secret"] = self.run.secret
        elif setup.rates:
            options["insecure"] = True
        return options

    def bytes_sent(self) -> int:
        device = "eth0" if self.setup.rates else "lo"
        return sum(host.traffic(device).sent for host in set(self.hosts) if host)


def race(
    run: Run,
    setups: Sequence[Setup],
    rounds: int,
    warm_up: int = 1,
    make_team: Callable[[Run, Setup], Team] = Team,
) -> list[Figure]:
    """Start all teams, and let them play their rounds in turn.

    A rival that crashes or gives a wrong result drops out, and its figure says so.
    """
    teams = [make_team(run, setup) for setup in setups]
    figures: dict[Team, Figure] = {}

    def each(action: Callable[[Team], object]) -> None:
        for team in teams:
            try:
                if team not in figures:
                    action(team)
            except Exception as error:
                if team.setup.system in OURS or isinstance(error, Unavailable):
                    raise
                figures[team] = failed(team.setup.name, error)
                team.__exit__()

    with contextlib.ExitStack() as stack:
        each(stack.enter_context)
        for _ in range(warm_up):
            each(lambda team: team.play())
        with contextlib.ExitStack() as profiles:
            for team in teams:
                if team not in figures and (team.setup.system == "zswarm" or len(teams) == 1):
                    profiles.enter_context(run.profiling(team.workers[-1]))
            for _ in range(rounds):
                each(lambda team: team.play())
        each(lambda team: figures.update({team: team.figure(rounds)}))
    return [figures[team] for team in teams]

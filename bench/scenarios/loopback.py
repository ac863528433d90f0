"""Rounds between processes of one machine."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bench.harness import SYSTEMS, Run, Unavailable, scenario
from bench.processes import Worker, call_all
from bench.results import Figure, Table, Target
from bench.scenarios import amount
from bench.team import Setup, Team, race

FLOATS = 25_000_000


@scenario
def tcp(run: Run) -> Iterator[Table]:
    """25M floats over plain TCP, beside gloo, Open MPI and hivemind."""
    floats = run.floats(FLOATS)
    for peers in run.peers(2, 4):
        setups = [Setup(system, peers, floats) for system in run.systems(*SYSTEMS)]
        figures = race(run, setups, run.rounds(11), warm_up=2)
        table = Table(f"{amount(floats)}, {peers} peers, TCP", figures)
        table.ratio("zswarm", "gloo", at_most=1.1 if peers == 2 else 1.15)
        table.ratio("zswarm", "mpi")
        table.ratio("hivemind", "zswarm", at_least=9)
        _judge_memory(table, "zswarm", floats, 1.5)
        yield table


@scenario
def cold(run: Run) -> Iterator[Table]:
    """The first round of new peers, with no connection, buffer or measured bandwidth."""
    floats = run.floats(FLOATS)
    for peers in run.peers(2, 4):
        setups = [Setup(system, peers, floats) for system in run.systems("zswarm", "gloo")]
        starts = [race(run, setups, 1, warm_up=0) for _ in range(run.rounds(5))]
        figures = [
            next((figure for figure in same if figure.failure), None)
            or Figure(same[0].label, [figure.median for figure in same])
            for same in zip(*starts, strict=True)
        ]
        table = Table(f"A first round of {amount(floats)}, {peers} peers, TCP", figures)
        table.ratio("zswarm", "gloo", at_most=1.6)
        yield table


@scenario
def secret(run: Run) -> Iterator[Table]:
    """25M floats over encrypted TCP, beside gloo and Open MPI, which do not encrypt."""
    floats = run.floats(FLOATS)
    for peers in run.peers(2, 4):
        setups = [Setup(s, peers, floats, secret=True) for s in run.systems(*SYSTEMS)]
        title = f"{amount(floats)}, {peers} peers, TCP with a secret"
        table = Table(title, race(run, setups, run.rounds(11), warm_up=2))
        table.note = "gloo and Open MPI do not encrypt. hivemind always does."
        table.ratio("zswarm", "gloo", at_most=1.5 if peers == 2 else 1.7)
        table.ratio("zswarm", "mpi")
        table.ratio("hivemind", "zswarm", at_least=2.5)
        yield table


@scenario
def shared_memory(run: Run) -> Iterator[Table]:
    """25M floats through shared memory, beside gloo and Open MPI."""
    floats = run.floats(FLOATS)
    for peers in run.peers(2, 4):
        setups = [
            Setup(system, peers, floats, shared_memory=True)
            for system in run.systems("zswarm", "gloo", "mpi")
        ]
        title = f"{amount(floats)}, {peers} peers, shared memory"
        table = Table(title, _race_unmixed(run, setups, run.rounds(9)))
        table.note = "gloo has no shared-memory transport, and uses loopback TCP."
        table.ratio("zswarm", "gloo", at_most=1.0)
        table.ratio("zswarm", "mpi")
        _judge_memory(table, "zswarm", floats, 1.5)
        yield table


@scenario
def small(run: Run) -> Iterator[Table]:
    """1k floats over TCP: the fixed cost of a round."""
    floats = run.floats(1000)
    for peers in run.peers(2, 4):
        setups = [Setup(system, peers, floats) for system in run.systems(*SYSTEMS)]
        figures = race(run, setups, run.rounds(25), warm_up=3)
        table = Table(f"{amount(floats)}, {peers} peers, TCP", figures)
        table.ratio("zswarm", "gloo")
        table.ratio("hivemind", "zswarm", at_least=10)
        yield table


@scenario
def many_tensors(run: Run) -> Iterator[Table]:
    """25M floats as 3,000 tensors, beside one tensor."""
    floats = run.floats(FLOATS)
    for peers in run.peers(2, 4):
        setups = [
            Setup("zswarm", peers, floats, "one tensor"),
            Setup("zswarm", peers, floats, "3,000 tensors", tensors=3000),
        ]
        title = f"{amount(floats)} in many tensors, {peers} peers, TCP"
        table = Table(title, race(run, setups, run.rounds(11), warm_up=3))
        table.ratio("3,000 tensors", "one tensor", at_most=1.15)
        yield table


@scenario
def large(run: Run) -> Iterator[Table]:
    """250M floats beside 25M: time and memory. Four peers need about 10 GB."""
    yield from _large(run, shared=False)


@scenario
def large_shared(run: Run) -> Iterator[Table]:
    """The same through shared memory."""
    yield from _large(run, shared=True)


def _large(run: Run, shared: bool) -> Iterator[Table]:
    floats = run.floats(10 * FLOATS)
    whole, tenth = amount(floats), amount(floats // 10)
    for peers in run.peers(2, 4):
        setups = [
            Setup("zswarm", peers, floats // 10, tenth, shared_memory=shared),
            Setup("zswarm", peers, floats, whole, shared_memory=shared),
        ]
        title = f"{whole}, {peers} peers, {'shared memory' if shared else 'TCP'}"
        table = Table(title, _race_unmixed(run, setups, run.rounds(5)))
        table.ratio(whole, tenth, at_most=11)
        _judge_memory(table, whole, floats, 1.25)
        yield table


@scenario
def busy(run: Run) -> Iterator[Table]:
    """A round in the background of a busy Python loop."""
    floats = run.floats(FLOATS)
    inside, outside = "loop in each peer", "loop beside each peer"
    for peers in run.peers(2, 4):
        setups = [
            Setup("zswarm", peers, floats, outside),
            Setup("zswarm", peers, floats, inside, action="step_behind_busy_loop"),
        ]
        figures = race(
            run,
            setups,
            run.rounds(5),
            make_team=lambda run, s: (_BesideBusyLoops if s.label == outside else Team)(run, s),
        )
        table = Table(f"{amount(floats)} and a busy Python loop, {peers} peers, TCP", figures)
        table.note = "A loop beside a peer runs in another process. One in it counts as its CPU."
        table.ratio(inside, outside, at_most=2)
        yield table


def _race_unmixed(run: Run, setups: Sequence[Setup], rounds: int) -> list[Figure]:
    return race(run, setups, rounds, warm_up=_OneTransport.WARM_UP, make_team=_OneTransport)


class _OneTransport(Team):
    """Shared memory falls back to TCP by itself, which would put both into one figure."""

    WARM_UP = 2  # rounds that are neither timed nor checked

    def measure(self, workers: Sequence[Worker], senders: int | None = None) -> list[Any]:
        sharing = self.setup.system == "zswarm" and self.setup.shared_memory
        if not sharing or self.turn <= self.WARM_UP:
            return super().measure(workers, senders)
        before = call_all(workers, "bytes_sent")
        results = super().measure(workers, senders)
        sent, shared = (np.array(call_all(workers, "bytes_sent")) - before).sum(axis=0)
        if shared < 0.99 * sent:
            raise Unavailable(f"{1 - shared / sent:.0%} of a round's bytes went by TCP")
        return results


class _BesideBusyLoops(Team):
    """While a round is timed, one other process for each peer keeps a core busy."""

    def measure(self, workers: Sequence[Worker], senders: int | None = None) -> list[Any]:
        script = "import time\nprint(flush=True)\nend = time.monotonic() + 120\n"
        script += "while time.monotonic() < end: pass"
        loops = [
            subprocess.Popen([sys.executable, "-ISc", script], stdout=subprocess.PIPE)
            for _ in workers
        ]
        try:
            for loop in loops:
                assert loop.stdout is not None
                loop.stdout.readline()
            return super().measure(workers, senders)
        finally:
            for loop in loops:
                loop.kill()
                loop.communicate()


def _judge_memory(table: Table, label: str, floats: int, factor: float) -> None:
    if (figure := table.find(label)) and figure.extra_memory is not None:
        limit = factor * 4 * floats + 64e6
        table.targets.append(Target("extra memory", figure.extra_memory, at_most=limit, unit="B"))

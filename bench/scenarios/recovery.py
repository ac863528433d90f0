"""How soon the survivors hold an agreed result when a peer fails in the middle of a round."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator

from bench.harness import Run, scenario
from bench.processes import start_time
from bench.results import Figure, Table, Target
from bench.scenarios import amount
from bench.team import Setup, Team

PEER_TIMEOUT = 3.0


@scenario
def sigkill(run: Run) -> Iterator[Table]:
    """One of four peers is killed in a round of 100 MB."""
    yield from _recover(run, signal.SIGKILL, allowance=0.0)


@scenario
def sigstop(run: Run) -> Iterator[Table]:
    """One of four peers freezes in a round of 100 MB."""
    yield from _recover(run, signal.SIGSTOP, allowance=PEER_TIMEOUT)


def _recover(run: Run, fault: signal.Signals, allowance: float) -> Iterator[Table]:
    floats = run.floats(25_000_000)
    for peers in run.peers(4):
        setup = Setup("zswarm", peers, floats, swarm={"peer_timeout": PEER_TIMEOUT})
        setup.averager["min_group_size"] = min(2, peers - 1)
        healthy, recovery = Figure("healthy round"), Figure(f"from {fault.name} to the result")
        with Team(run, setup) as team:
            for trial in range(run.rounds(peers)):
                for _ in range(3):  # the first warms up the newest peer
                    team.play()
                healthy.samples += team.figure(2).samples
                victim = team.order[trial % peers]
                recovery.samples.append(_strike(team, victim, fault, min(healthy.samples) / 3))
                team.replace(victim)
        table = Table(f"{fault.name}, {amount(floats)}, {peers} peers, TCP", [healthy, recovery])
        table.note = (
            "The fault comes a third of the way into a round, and hits each place in the group "
            f"in turn. peer_timeout is {PEER_TIMEOUT:g} s."
        )
        limit = allowance + 3 * healthy.median + 0.5
        table.targets.append(Target("slowest recovery", max(recovery.samples), limit, unit="s"))
        yield table


def _strike(team: Team, victim: int, fault: signal.Signals, after: float) -> float:
    """Return the time from the fault until the last survivor's `step()` has returned."""
    team.fill()
    at = start_time()
    for worker in team.workers:
        worker.begin("timed", action="step", at=at)
    time.sleep(max(at + after - time.monotonic(), 0))
    struck = time.monotonic()
    team.workers[victim].process.send_signal(fault)
    ranks = [rank for rank in range(team.setup.peers) if rank != victim]
    survivors = [team.workers[rank] for rank in ranks]
    answers = [worker.finish() for worker in survivors]
    # A result that includes the victim would mean that the fault came too late to be measured.
    team.check(survivors, [answer[3] for answer in answers], ranks)
    return max(answer[1] for answer in answers) - struck

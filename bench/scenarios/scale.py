"""Large swarms, in the simulator. Times are virtual, with a round trip of 50 ms."""

from __future__ import annotations

from collections.abc import Iterator

from bench.harness import Run, scenario
from bench.results import Figure, Table, Target
from zswarm.testing.sim.scale import measure_growth, measure_mixing


@scenario
def growth(run: Run) -> Iterator[Table]:
    """Simulated: join time and control traffic for each peer, from 16 to 4,096 peers."""
    for size in run.peers(16, 64, 256, 1024, 4096):
        found = measure_growth(size)
        figures = [
            Figure("the newcomer has the member list", [found.join_seconds]),
            Figure("everyone knows the newcomer", [found.spread_seconds]),
            Figure("its initial peer sends", [found.list_bytes], "B"),
            Figure("the mean peer sends meanwhile", [found.join_bytes], "B"),
            Figure("an idle peer sends a second", [found.idle_bytes_per_second], "B"),
            Figure("connections of the mean peer", [found.mean_connections], "links"),
            Figure("connections of the busiest peer", [found.most_connections], "links"),
        ]
        yield Table(f"One peer joins a swarm of {size:,}, simulated", figures)


@scenario
def mixing(run: Run) -> Iterator[Table]:
    """Simulated: 1,024 peers in groups of 32 reach the global mean, also under churn."""
    for size in run.peers(1024):
        for waves, churn, bound in ((2, 0.0, 1e-12), (run.rounds(4), 0.1, 1.0)):
            first, *errors = measure_mixing(size, 32, waves, churn).errors
            left = [100 * error / first for error in errors]
            yield Table(
                f"{size:,} peers in groups of 32, {churn:.0%} replaced in each round, simulated",
                [Figure(f"after round {n}", [part], "%") for n, part in enumerate(left, 1)],
                [Target("of the first distance is left", left[-1], at_most=bound, unit="%")],
                "The distance is that of the worst peer from the mean of all that live.",
            )

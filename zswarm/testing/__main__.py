"""`python -m zswarm.testing`: run or replay fault schedules."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter

import click

from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.mutations import MUTATIONS
from zswarm.testing.sim.schedule import format_timeline, simulate
from zswarm.testing.sim.training.mutations import TRAINING_MUTATIONS, WHOLE_RUN_MUTATIONS

_MUTATIONS = {**MUTATIONS, **TRAINING_MUTATIONS, **WHOLE_RUN_MUTATIONS}


@click.command()
@click.option("--seed", default=0, show_default=True, help="The first seed.")
@click.option("--count", default=1, type=click.IntRange(1), help="How many schedules to run.")
@click.option("--peers", type=click.IntRange(2, 64), help="By default the seed picks their number.")
@click.option("--mutation", type=click.Choice(list(_MUTATIONS)), help="Put a known bug back.")
@click.option("--training", is_flag=True, help="Attack the optimizers, and not the Averager.")
@click.option("--whole-run", is_flag=True, help="The optimizers with loaders, up to a run's end.")
@click.option("--overlap", is_flag=True, help="Only Optimizer(overlap=True).")
def main(
    seed: int,
    count: int,
    peers: int | None,
    mutation: str | None,
    training: bool,
    whole_run: bool,
    overlap: bool,
) -> None:
    """Run the real protocols under seeded faults. One schedule prints its timeline."""
    training = training or mutation in TRAINING_MUTATIONS
    whole_run = whole_run or mutation in WHOLE_RUN_MUTATIONS
    tally: Counter[str] = Counter()
    with _MUTATIONS[mutation]() if mutation else contextlib.nullcontext():
        for number in range(seed, seed + count):
            try:
                report = simulate(
                    number, peers=peers, training=training, whole_run=whole_run, overlap=overlap
                )
            except Violation as violation:
                click.echo(f"{violation}{f' --mutation {mutation}' if mutation else ''}")
                sys.exit(1)
            tally.update(report.tally)
            tally[f"schedules with {report.peers:2} peers"] += 1
            if count == 1:
                click.echo(format_timeline(report.timeline))
    for name, value in sorted(tally.items()):
        click.echo(f"{value:12,}  {name}")
    click.echo(f"seeds {seed} to {seed + count - 1}: no violation")


if __name__ == "__main__":
    main()

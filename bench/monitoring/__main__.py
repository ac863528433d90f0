"""python -m bench.monitoring"""

from __future__ import annotations

import contextlib
import sys

import click

from bench.monitoring.healthy_run import watch_healthy_run
from bench.processes import Launcher


@click.command()
@click.option("--minutes", type=click.FloatRange(0, 1440, min_open=True), default=10.0)
def main(minutes: float) -> None:
    """Watch healthy runs with uneven peers, slow batches and pauses. Fails on any problem."""
    with contextlib.closing(Launcher(imports=["torch._dynamo"])) as launcher:
        outcome = watch_healthy_run(launcher, lambda so_far: so_far.seconds >= 60 * minutes)
    click.echo(f"every trainer reached step {outcome.steps}")
    for title in ("lives", "states", "warnings"):
        counts = sorted(getattr(outcome, title).items())
        click.echo(f"looks by {title}: {', '.join(f'{name} {n}' for name, n in counts)}")
    click.echo("\n".join([f"problems: {len(outcome.problems)}", *outcome.problems[:10]]))
    sys.exit(1 if outcome.problems or not outcome.steps else 0)


if __name__ == "__main__":
    main(prog_name="python -m bench.monitoring")

"""python -m bench.soak [--training]"""

from __future__ import annotations

import concurrent.futures
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import click

from bench.soak.averaging import AveragingSoak
from bench.soak.supervisor import Supervisor
from bench.soak.training import FAULTS, TrainingSoak, can_cut_links
from bench.soak.training_peer import METHODS


@click.command()
@click.option("--training", is_flag=True, help="Soak an Optimizer run beside a DiLoCo run.")
@click.option("--minutes", type=click.FloatRange(0, 1440, min_open=True), default=20.0)
@click.option(
    "--seed", type=int, help="Fixes the choice of faults, though not the timing of peers."
)
@click.option(
    "--without",
    type=click.Choice(FAULTS),
    multiple=True,
    help="With --training: leave out this kind of fault. May be repeated.",
)
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Write details here.")
def main(
    training: bool,
    minutes: float,
    seed: int | None,
    without: tuple[str, ...],
    json_file: Path | None,
) -> None:
    """Run real averagers, or optimizers, under random faults. Stops at the first broken promise."""
    if without and (not training or set(FAULTS) - {"cut"} <= set(without)):
        raise click.UsageError("--without needs --training, and must leave a fault besides cuts")
    seed = random.randrange(10**6) if seed is None else seed
    soaks: dict[str, Supervisor[Any]] = {"Averager": AveragingSoak(seed)}
    if training:
        soaks = {name: TrainingSoak(name, seed + i, without) for i, name in enumerate(METHODS)}
        if not can_cut_links():
            click.echo("no links are cut: that needs root, iproute2 and nftables")
    click.echo(f"soaking {' and '.join(soaks)} for {minutes:g} minutes, with --seed {seed}")
    started = time.monotonic()
    _run_side_by_side(list(soaks.values()), 60 * minutes)
    results: dict[str, Any] = {"seed": seed, "seconds": round(time.monotonic() - started)}
    for name, soak in soaks.items():
        click.echo(f"{name}, after {results['seconds']} s")
        for key, value in soak.checks.summary().items():
            click.echo(f"  {key}: {value}")
        results[name] = soak.checks.summary() | soak.checks.details()
    if json_file is not None:
        json_file.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(1 if any(soak.checks.violations for soak in soaks.values()) else 0)


def _run_side_by_side(soaks: list[Supervisor[Any]], seconds: float) -> None:
    """A broken promise in one, an error or Ctrl-C stops them all."""
    with concurrent.futures.ThreadPoolExecutor(len(soaks)) as pool:
        try:
            runs = [pool.submit(soak.run, seconds) for soak in soaks]
            for run in concurrent.futures.as_completed(runs):
                if run.result().violations:
                    break
        finally:
            for soak in soaks:
                soak.stop()
    for run in runs:
        run.result()


if __name__ == "__main__":
    main(prog_name="python -m bench.soak")

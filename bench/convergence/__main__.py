"""python -m bench.convergence"""

from __future__ import annotations

import contextlib
import functools
import statistics
from pathlib import Path

import click

from bench import report
from bench.convergence.methods import METHODS, Options, savings, tune
from bench.convergence.trial import PEERS, Outcome, Size, stored_or_run
from bench.harness import Run, Unavailable
from bench.results import Figure, Table, Target

Results = dict[str, list[Outcome]]  # each method's, by seed

_PATH = click.Path(path_type=Path)


@click.command(context_settings={"show_default": True, "max_content_width": 100})
@click.option("--folder", type=_PATH, default="build/convergence", help="Keeps each finished run.")
@click.option("--seeds", type=click.IntRange(min=1), default=3)
@click.option("--quick", is_flag=True, help="After its first seed, train Optimizer on one peer.")
@click.option("--width", type=click.IntRange(min=4), default=Size.width, help="Of the model.")
@click.option("--layers", type=click.IntRange(min=1), default=Size.layers)
@click.option("--rows", type=click.IntRange(min=1), default=Size.rows, help="In a peer's batch.")
@click.option("--steps", type=click.IntRange(min=1), default=Size.steps, help="A peer's batches.")
def main(folder: Path, seeds: int, quick: bool, **numbers: int) -> None:
    """Tune each method on the first seed, train it on all, and plot loss against bytes.

    It needs root, to count bytes in a network namespace. After an interruption it goes on from the
    runs in the folder, so empty that when the code has changed.
    """
    try:
        size = Size(**numbers)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with contextlib.closing(Run()) as run:
        try:
            results, tuned = _measure(run, folder, size, seeds, quick)
        except Unavailable as reason:
            raise click.ClickException(str(reason)) from None
    table = _table(results, tuned)
    click.echo(report.render(table))
    _plot(results, table.title, folder / "convergence.png")
    click.echo(report.summary([table]))


def _measure(
    run: Run, folder: Path, size: Size, seeds: int, quick: bool
) -> tuple[Results, dict[str, Options]]:
    results: Results = {}
    tuned: dict[str, Options] = {}

    def outcome(name: str, settings: Options, seed: int, cheap: bool) -> Outcome:
        alone = cheap and "sync_every" not in METHODS[name].options
        found = stored_or_run(run, folder, size, METHODS[name].options | settings, seed, alone)
        where = ", one peer" if alone else ""
        click.echo(f"{name}, {settings}, seed {seed}{where}: {found.losses[-1]:.4f}", err=True)
        return found

    def tuning_loss(name: str, settings: Options) -> float:
        return outcome(name, settings, 0, cheap=True).losses[-1]

    for name, method in METHODS.items():
        if method.like is not None:
            tuned[name] = tuned[method.like]
        else:
            tuned[name] = tune(method.start, functools.partial(tuning_loss, name))
        results[name] = [
            outcome(name, tuned[name], seed, quick and seed > 0) for seed in range(seeds)
        ]
    return results, tuned


def _table(results: Results, tuned: dict[str, Options]) -> Table:
    losses = {name: [each.losses[-1] for each in runs] for name, runs in results.items()}
    sent = {name: runs[0].wire_bytes[-1] for name, runs in results.items()}
    sparse = results["SparseLoCo"][0]
    table = Table(
        f"Held-out loss: a transformer of {sparse.weights / 1e6:.2f}M weights, {PEERS} peers",
        [Figure(name, losses[name], "nats", sent[name] / PEERS) for name in results],
        note="\n".join(f"{name}: {settings}" for name, settings in tuned.items()),
        scenario="convergence",
    )
    bits = 8 * sparse.round_bytes / (PEERS - 1) / sparse.weights
    table.targets.append(Target("SparseLoCo's message, a parameter", bits, 0.25, unit="bits"))
    for name, plain, allowed in (
        ("SparseLoCo", "DiLoCo", 2.0),
        ("DiLoCo, int2", "DiLoCo", 3.0),
        ("low_rank=4", "Optimizer", 3.0),
    ):
        above = 100 * (statistics.mean(losses[name]) / statistics.mean(losses[plain]) - 1)
        table.targets.append(Target(f"{name}: mean loss above {plain}", above, allowed, unit="%"))
    table.targets += savings(sent)
    return table


def _plot(results: Results, title: str, path: Path) -> None:
    """A line for each method's first seed, and a dot for the end of each seed."""
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(8, 4.5), layout="constrained")
    axes = picture.subplots()
    for name, runs in results.items():
        megabytes = [sent / PEERS / 1e6 for sent in runs[0].wire_bytes]
        [line] = axes.plot(megabytes, runs[0].losses, label=name)
        for each in runs:
            axes.plot(megabytes[-1], each.losses[-1], "o", ms=4, color=line.get_color())
    axes.set(xscale="log", xlabel="MB sent by a peer so far", ylabel="nats a character")
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    picture.savefig(path, dpi=110)


if __name__ == "__main__":
    main(prog_name="python -m bench.convergence")

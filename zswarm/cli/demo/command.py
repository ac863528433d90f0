"""`zswarm demo`."""

from __future__ import annotations

import contextlib
import time

import click

from zswarm.cli.demo.processes import PeerProcesses
from zswarm.cli.exits import Exit, until_stopped
from zswarm.cli.options import option, seconds
from zswarm.dashboard import serve
from zswarm.errors import ZswarmError
from zswarm.text import printable

NAMES = ("alder", "birch", "cedar", "elm")
NEWCOMER = "fir"


@click.command()
@seconds("--seconds", 40.0, "For how long the peers train.")
@option("--dashboard", default="", metavar="ADDR", help="Where to serve the live page.")
def demo(seconds: float, dashboard: str) -> None:
    """Train a small language model on four processes of this machine.

    The text is the source of Python's standard library, so nothing is downloaded. One peer is
    killed and a new one joins. The exit code is 0 if all then hold the same model.

    \b
    Examples:
      zswarm demo
      zswarm demo --seconds 300 --dashboard 8080
    """
    from zswarm.swarm import Swarm

    code = Exit.INTERRUPTED
    with until_stopped(), contextlib.ExitStack() as stack:
        swarm = stack.enter_context(Swarm(name="demo", role="node"))
        click.echo(f"Dashboard: {stack.enter_context(serve(swarm, dashboard))}")
        click.echo(f"Or run:    zswarm status --watch --peers {swarm.address}\n")
        cast = stack.enter_context(contextlib.closing(PeerProcesses(swarm)))
        _train(cast, seconds)
        _conclude(cast)
        code = Exit.OK
    click.get_current_context().exit(code)


def _train(cast: PeerProcesses, seconds: float) -> None:
    def train_for(share: float) -> None:
        end = time.monotonic() + share * seconds
        cast.watch(lambda: time.monotonic() >= end)

    def round_of(names: set[str]) -> None:
        cast.watch(lambda: cast.contributors == names, f"a step by {', '.join(sorted(names))}")

    _tell(f"Starting {len(NAMES)} peers, each from different random weights.")
    for name in NAMES:
        cast.start(name)
    round_of(set(NAMES))
    train_for(1 / 3)

    victim, *survivors = NAMES
    _tell(f"Killing {victim}, without warning.")
    cast.kill(victim)
    round_of(set(survivors))
    train_for(1 / 6)

    _tell(f"Starting {NEWCOMER}, which has to get the model from the others.")
    cast.start(NEWCOMER)
    round_of({*survivors, NEWCOMER})
    train_for(1 / 2)


def _conclude(cast: PeerProcesses) -> None:
    _tell("Stopping, and comparing the models.")
    endings = cast.finish()
    for name, ending in sorted(endings.items()):
        click.echo(
            f"  {name:<6} step {ending.step}  held-out loss {ending.loss:.3f}  "
            f"SHA-256 of the weights {ending.digest[:16]}"
        )
    if len({(ending.step, ending.digest) for ending in endings.values()}) > 1:
        raise ZswarmError("the peers hold different models. This is a bug in zswarm: report it.")
    ending = endings[NEWCOMER]
    click.echo(f"\nWhat {NEWCOMER}'s model writes:")
    for line in ending.text.split("\n"):
        click.secho(f"  | {printable(line)}", dim=True)
    click.secho(
        f"\nAll {len(endings)} peers hold the same {ending.size:,} weights, bit for bit.",
        fg="green",
        bold=True,
    )


def _tell(text: str) -> None:
    click.secho(text, bold=True)

"""The script of `zswarm demo`: start peers, kill one, add one, and compare their models."""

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
        peers = stack.enter_context(contextlib.closing(PeerProcesses(swarm)))
        _train(peers, seconds)
        _compare_models(peers)
        code = Exit.OK
    click.get_current_context().exit(code)


def _train(peers: PeerProcesses, seconds: float) -> None:
    def train_for(share: float) -> None:
        end = time.monotonic() + share * seconds
        peers.watch(lambda: time.monotonic() >= end)

    def wait_for_step_by(names: set[str]) -> None:
        peers.watch(lambda: peers.contributors == names, f"a step by {', '.join(sorted(names))}")

    _tell(f"Starting {len(NAMES)} peers, each from different random weights.")
    for name in NAMES:
        peers.start(name)
    wait_for_step_by(set(NAMES))
    train_for(1 / 3)

    victim, *survivors = NAMES
    _tell(f"Killing {victim}, without warning.")
    peers.kill(victim)
    wait_for_step_by(set(survivors))
    train_for(1 / 6)

    _tell(f"Starting {NEWCOMER}, which has to get the model from the others.")
    peers.start(NEWCOMER)
    wait_for_step_by({*survivors, NEWCOMER})
    train_for(1 / 2)


def _compare_models(peers: PeerProcesses) -> None:
    _tell("Ending the run, and comparing the models.")
    models = peers.finish()
    for name, model in sorted(models.items()):
        click.echo(
            f"  {name:<6} step {model.step}  held-out loss {model.loss:.3f}  "
            f"SHA-256 of the weights {model.digest[:16]}"
        )
    if len({(model.step, model.digest) for model in models.values()}) > 1:
        raise ZswarmError("the peers hold different models. This is a bug in zswarm: report it.")
    model = models[NEWCOMER]
    click.echo(f"\nWhat {NEWCOMER}'s model writes:")
    for line in model.text.split("\n"):
        click.secho(f"  | {printable(line)}", dim=True)
    click.secho(
        f"\nAll {len(models)} peers hold the same {model.size:,} weights, bit for bit.",
        fg="green",
        bold=True,
    )


def _tell(text: str) -> None:
    click.secho(text, bold=True)

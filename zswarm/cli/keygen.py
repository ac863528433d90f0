"""`zswarm keygen`: makes a swarm's secret."""

from __future__ import annotations

import shlex

import click

from zswarm.cli.options import Argument
from zswarm.text import printable


@click.command()
@click.argument("file", cls=Argument, default="swarm.key", envvar="ZSWARM_SECRET_FILE")
def keygen(file: str) -> None:
    """Make a secret for a new swarm.

    Writes it to FILE (by default ZSWARM_SECRET_FILE, or swarm.key), which only you can read. An
    existing file is never replaced. With - the key goes to standard output.

    \b
    Examples:
      zswarm keygen swarm.key
      export ZSWARM_SECRET="$(zswarm keygen -)"
    """
    from zswarm.keys import generate_key, write_key_file

    if file == "-":
        click.echo(generate_key())
        return
    write_key_file(file)
    shown = printable(file)
    click.echo(
        f"Wrote a new key to {shown}. Copy it to every machine over a private channel, and give it "
        f"as\n  --secret-file {shlex.quote(shown)}\n  zswarm.Swarm(..., secret=Path({shown!r}))"
    )

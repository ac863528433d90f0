"""`zswarm keygen`: makes a swarm's secret."""

from __future__ import annotations

import shlex

import click

from zswarm.cli.options import Argument, option
from zswarm.text import printable


@click.command()
@click.argument("file", cls=Argument, default="swarm.key", envvar="ZSWARM_SECRET_FILE")
@option("--owner", is_flag=True, help="Make an owner's key, which invites and revokes members.")
def keygen(file: str, owner: bool) -> None:
    """Make a secret for a new swarm.

    Writes it to FILE (by default ZSWARM_SECRET_FILE, or swarm.key, or with --owner owner.key),
    which only you can read. An existing file is never replaced. With - the key goes to standard
    output.

    All machines share a plain key. An owner keeps theirs, and gives each member an invitation.

    \b
    Examples:
      zswarm keygen swarm.key
      export ZSWARM_SECRET="$(zswarm keygen -)"
      zswarm keygen --owner owner.key
    """
    from zswarm.keys import generate_key, generate_owner_key, write_key_file

    key = generate_owner_key() if owner else generate_key()
    if file == "-":
        click.echo(key)
        return
    source = click.get_current_context().get_parameter_source("file")
    if owner and source is click.core.ParameterSource.DEFAULT:
        file = "owner.key"  # swarm.key is the file that people copy to every machine
    write_key_file(file, key)
    shown = printable(file)
    if owner:
        click.echo(
            f"Wrote a new owner's key to {shown}. Keep it to yourself, with a backup. For each "
            "member, run\n"
            f"  zswarm invite NAME --secret-file {shlex.quote(shown)} --peers HOST:PORT"
        )
        return
    click.echo(
        f"Wrote a new key to {shown}. Copy it to every machine over a private channel, and give it "
        f"as\n  --secret-file {shlex.quote(shown)}\n  zswarm.Swarm(..., secret=Path({shown!r}))"
    )

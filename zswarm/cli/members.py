"""`zswarm invite`, `revoke` and `members`: who belongs to a swarm that has an owner."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import click

from zswarm.cli import terminal
from zswarm.cli.options import OBSERVER_JOIN_SECONDS, Argument, JoinOptions, join_flags, option
from zswarm.errors import ConfigError, JoinError
from zswarm.text import printable

if TYPE_CHECKING:
    from zswarm.keys import KeyInfo


@dataclass(frozen=True)
class _Row:
    """One line of `zswarm members`, and one object of its --json."""

    member: str
    state: Literal["owner", "invited", "revoked"]
    peers: list[str] | None  # the names of its live peers; None if the swarm was not asked


@click.command()
@click.argument("name", cls=Argument, envvar="ZSWARM_MEMBER")
@join_flags(peers_required=False)
@option("--output", "-o", metavar="FILE", help="Where to write it. By default NAME.key.")
def invite(join_options: JoinOptions, name: str, output: str | None) -> None:
    """Write an invitation: the one file that a new member needs.

    --secret-file is the owner's key. The addresses of --peers go into the invitation, so give them
    as the member's machine can reach them. Nothing is sent, and no peer has to be told. An existing
    file is never replaced. With -o - the invitation goes to standard output.

    \b
    Examples:
      zswarm invite alice --secret-file owner.key --peers lab-a:31337 -o alice.key
    """
    from zswarm import keys

    secret, known = _owned(join_options)
    name = keys.member_name(name)
    path = None if output == "-" else output or f"{name}.key"
    invitation = keys.invite(secret, name, [str(address) for address in join_options.peers], path)
    if name in known.invited:
        click.echo(
            f"warning: '{name}' was invited before. Both files are one member, and are revoked "
            "together. For another person, choose another name.",
            err=True,
        )
    if join_options.peers and all(address.is_loopback for address in join_options.peers):
        click.echo(
            "warning: --peers is on loopback, so the invitation leads to the machine that uses it. "
            "Give an address that the member can reach.",
            err=True,
        )
    if path is None:
        click.echo(invitation)
        return
    shown = printable(path)
    peers = "" if join_options.peers else " --peers HOST:PORT"
    lacking = "" if join_options.peers else " It holds no address, as --peers was not given."
    click.echo(
        f"Wrote the invitation of '{name}' to {shown}.{lacking} Send it over a private channel. "
        f"There, check the way in with\n  zswarm doctor --secret-file {shlex.quote(shown)}{peers}"
    )


@click.command()
@click.argument("name", cls=Argument, envvar="ZSWARM_MEMBER")
@join_flags(peers_required=True)
@option("--force", is_flag=True, help="Revoke a name that was not invited on this machine.")
def revoke(join_options: JoinOptions, name: str, force: bool) -> None:
    """Remove a member from the swarm, for good.

    --secret-file is the owner's key. The member's peers are out within seconds, and the others go
    on. The command ends once a peer of the swarm has the news.

    \b
    Examples:
      zswarm revoke alice --secret-file owner.key --peers lab-a:31337
    """
    from zswarm import keys

    secret, known = _owned(join_options)
    name = keys.member_name(name)
    if known.kind == "owner" and name not in (*known.invited, *known.revoked) and not force:
        raise ConfigError(
            f"'{name}' was not invited on this machine. Check the spelling with `zswarm members`, "
            "or pass --force."
        )
    # First, so that it holds even if the swarm is down, and the member is refused as an initial
    # peer.
    keys.revoke(secret, name)
    try:
        swarm = join_options.observe(join_timeout=OBSERVER_JOIN_SECONDS)
    except JoinError:
        click.echo(
            f"'{name}' is revoked on this machine only. Run this again once a peer answers.",
            err=True,
        )
        raise
    with swarm:
        swarm.revoke(name)
    click.echo(f"Revoked '{name}'.")


@click.command()
@join_flags(peers_required=False)
@option("--json", "as_json", is_flag=True, help="Print the members as one line of JSON.")
def members(join_options: JoinOptions, as_json: bool) -> None:
    """List who is invited and who is revoked.

    It shows the invitations that were made on this machine. With --peers it also asks the swarm,
    and shows each member's live peers.

    \b
    Examples:
      zswarm members --secret-file owner.key
      zswarm members --secret-file owner.key --peers lab-a:31337
    """
    _, known = _owned(join_options)
    revoked, live = set(known.revoked), dict[str, list[str]]()
    if join_options.peers:
        with join_options.observe(join_timeout=OBSERVER_JOIN_SECONDS) as swarm:
            revoked.update(swarm.revoked())
            for peer in swarm.peers():
                live.setdefault(str(peer.member), []).append(peer.name)
    rows = [
        _Row(
            name,
            "revoked" if name in revoked else "owner" if name == "owner" else "invited",
            sorted(live.get(name, ())) if join_options.peers else None,
        )
        for name in sorted({*known.invited, *revoked, *live})
    ]
    if as_json:
        terminal.echo_json(rows)
    elif not rows:
        click.echo("Nobody was invited on this machine. Invite with `zswarm invite NAME`.")
    else:
        width = max(len(row.member) for row in rows)
        for row in rows:
            peers = "" if row.peers is None else ", ".join(row.peers) or "no live peer"
            click.echo(printable(f"{row.member:<{width}}  {row.state:<7}  {peers}".rstrip()))


def _owned(join_options: JoinOptions) -> tuple[str, KeyInfo]:
    """The key, and what is known of its swarm. Raises unless that has an owner."""
    from zswarm.keys import describe_key

    if join_options.secret is None:
        raise ConfigError("no key was given. Pass the owner's as --secret-file.")
    if (known := describe_key(join_options.secret)).kind == "shared":
        raise ConfigError(
            "this key is a shared secret, so its swarm has no named members. Start a swarm with an "
            "owner: `zswarm keygen --owner owner.key`."
        )
    return join_options.secret, known

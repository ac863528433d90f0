"""`zswarm node`: runs a meeting point, which may also reduce, keep runs and serve a dashboard."""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING

import click

from zswarm.cli.exits import until_stopped
from zswarm.cli.options import (
    JoinOptions,
    amount,
    join_flags,
    listen_flags,
    option,
    seconds,
    warn_of_quotes,
)
from zswarm.errors import ConfigError

if TYPE_CHECKING:
    from zswarm import Keeper, Swarm


@click.command()
@join_flags(peers_required=False)
@listen_flags
@option(
    "--aux",
    multiple=True,
    metavar="PREFIX",
    callback=warn_of_quotes,
    help="Also reduce for this prefix or run id, and for all under PREFIX/. May be repeated.",
)
@option(
    "--keep",
    multiple=True,
    metavar="RUN_ID",
    callback=warn_of_quotes,
    help="Keep this run's newest state in --dir, and serve it to other peers. May be repeated.",
)
@option(
    "--dir",
    "directory",
    metavar="DIR",
    callback=warn_of_quotes,
    help="Keep the runs' curves and events here across restarts, and the state of --keep.",
)
@seconds("--keep-every", 60.0, "The least time between two downloads of a kept run.")
@amount(
    "--keep-limit",
    None,
    1e6,
    "GB",
    "The largest state to keep; --dir needs room for three. By default half of the memory.",
)
@option(
    "--dashboard",
    metavar="ADDR",
    help="Serve the live page and /metrics. A port alone is on loopback.",
)
@option(
    "--dashboard-host",
    multiple=True,
    metavar="NAME",
    callback=warn_of_quotes,
    help="A further host name under which the dashboard may be asked for. May be repeated.",
)
@option(
    "--tensorboard",
    metavar="DIR",
    callback=warn_of_quotes,
    help="Write the runs' curves to this folder, for TensorBoard. Needs zswarm[tensorboard].",
)
@option(
    "--name",
    callback=warn_of_quotes,
    help="How others call this node. By default host name and process id.",
)
@seconds("--peer-timeout", 10.0, "The silence after which a peer counts as dead.")
@seconds("--join-timeout", 30.0, "For how long --peers are tried.")
def node(
    join_options: JoinOptions,
    listen: str | None,
    announce: str | None,
    port_mapping: bool,
    aux: tuple[str, ...],
    keep: tuple[str, ...],
    directory: str | None,
    keep_every: float,
    keep_limit: float | None,
    dashboard: str | None,
    dashboard_host: tuple[str, ...],
    tensorboard: str | None,
    name: str | None,
    peer_timeout: float,
    join_timeout: float,
) -> None:
    """Run a meeting point for a swarm.

    The first line of standard output is its address. It runs until Ctrl-C or SIGTERM.

    \b
    Examples:
      zswarm node
      zswarm node --listen :31337 --secret-file swarm.key --dashboard 8080 --dir runs
      zswarm node --listen :31337 --secret-file swarm.key --aux my-run
      zswarm node --listen :31337 --secret-file swarm.key --keep my-run --dir runs
    """
    if keep and not directory:
        raise ConfigError("--keep needs --dir, the folder for the run's state")
    with until_stopped(), contextlib.ExitStack() as stack:
        from zswarm.dashboard.recorder import Recorder

        recorder = Recorder(directory, tensorboard)
        if dashboard:
            from zswarm.dashboard.server import serving
        if aux:  # loading torch takes seconds, in which a member would answer pings late
            from zswarm.cli.auxiliary import assisting
        if keep:
            from zswarm import Keeper
        swarm = stack.enter_context(
            join_options.join(
                role="node",
                listen=listen,
                announce=announce,
                port_mapping=port_mapping,
                name=name,
                peer_timeout=peer_timeout,
                join_timeout=join_timeout,
            )
        )
        collector = stack.enter_context(recorder.watching(swarm))
        if aux:
            stack.enter_context(assisting(swarm, aux))
        lines = _how_to_join(swarm, join_options)
        limit = None if keep_limit is None else math.ceil(keep_limit * 1e9)
        for run_id in dict.fromkeys(keep):
            keeper = Keeper(
                swarm, run_id=run_id, directory=directory or "", every=keep_every, max_bytes=limit
            )
            lines.append(_holding(stack.enter_context(keeper)))
        if dashboard:
            page = serving(swarm, collector, dashboard, dashboard_host, join_options.secret_file)
            lines.append(f"Dashboard: {stack.enter_context(page)}")
        click.echo("\n".join(lines))
        while True:
            time.sleep(1.0)
            swarm.check_running()


def _holding(keeper: Keeper) -> str:
    if not keeper.local_epoch:
        return f"Keeping '{keeper.run_id}', of which there is no state yet."
    end = ", where it has ended" if keeper.finished else ""
    return f"Keeping '{keeper.run_id}' from step {keeper.local_epoch}{end}."


def _how_to_join(swarm: Swarm, join_options: JoinOptions) -> list[str]:
    """The lines that tell a user how to join this node."""
    # A node that nobody can reach goes on as a client, so others must use the way that it came.
    address = swarm.address or str(join_options.peers[0])
    if swarm.member is not None:  # this node's key is not for others, least of all an owner's
        return [
            address,
            f"Invite with: zswarm invite NAME --secret-file OWNER_KEY --peers {address}",
        ]
    admission = ", insecure=True" if join_options.insecure else ""
    if join_options.secret_file:
        admission = f", secret=Path({join_options.secret_file!r})"
    elif join_options.secret:
        admission = ', secret=os.environ["ZSWARM_SECRET"]'
    return [address, f'Join with: swarm = zswarm.Swarm("{address}"{admission})']

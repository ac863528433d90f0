"""Puts the commands together, and turns errors into messages and exit codes."""

from __future__ import annotations

import logging
from typing import Any

import click

from zswarm._version import __version__
from zswarm.cli.bench.command import bench
from zswarm.cli.demo.command import demo
from zswarm.cli.doctor.command import doctor
from zswarm.cli.exits import Exit, exit_code
from zswarm.cli.keygen import keygen
from zswarm.cli.members import invite, members, revoke
from zswarm.cli.node import node
from zswarm.cli.pull import pull
from zswarm.cli.status import status
from zswarm.errors import ZswarmError

logger = logging.getLogger("zswarm")


class _Program(click.Group):
    """The group of commands. Prints a zswarm error as its message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ZswarmError as error:
            logger.debug("the command failed", exc_info=True)
            click.echo(f"{type(error).__name__}: {error}", err=True)
            ctx.exit(exit_code(error))
        except KeyboardInterrupt:
            ctx.exit(Exit.INTERRUPTED)


@click.group(
    "zswarm",
    cls=_Program,
    commands=[bench, demo, doctor, invite, keygen, members, node, pull, revoke, status],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="zswarm %(version)s")
def main() -> None:
    """Train one PyTorch model on machines that are scattered, unequal and unreliable.

    \b
    Examples:
      zswarm demo
      zswarm keygen swarm.key
      zswarm node --listen :31337 --secret-file swarm.key --dashboard 8080
      zswarm doctor --peers lab-a:31337 --secret-file swarm.key
      zswarm status --peers lab-a:31337 --secret-file swarm.key --watch
      zswarm pull my-run -o model.safetensors --peers lab-a:31337 --secret-file swarm.key

    \b
    Exit codes:
      0  done                        3  cannot listen, or no peer answered
      1  failed, or found a problem  4  wrong, revoked or missing secret
      2  bad flag or value           130  interrupted
    """

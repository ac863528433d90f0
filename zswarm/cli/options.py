"""The flags that several commands share. An environment variable can stand in for any flag."""

from __future__ import annotations

import functools
import logging
import math
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import click

from zswarm.errors import ConfigError
from zswarm.text import is_quoted, printable, unquoted

if TYPE_CHECKING:
    from zswarm.swarm import Swarm
    from zswarm.wire.address import Address

F = TypeVar("F", bound=Callable[..., Any])
OBSERVER_JOIN_SECONDS = 5.5  # just over one dial's time, so that its reason is known
LOG_LEVELS = ("debug", "info", "warning", "error")


class FromEnvironment(click.Parameter):
    """Reads its variable as a shell would have set it. One that is then empty counts as unset."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = unquoted(super().resolve_envvar_value(ctx) or "")
        return (" ".join(map(unquoted, value.split())) if self.multiple else value) or None


class _Option(FromEnvironment, click.Option):
    pass


class Argument(FromEnvironment, click.Argument):
    pass


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """A click option that is also read from the environment: --secret-file, ZSWARM_SECRET_FILE."""
    variable = "ZSWARM_" + flag.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", "default" in settings)
    return click.option(flag, *names, cls=_Option, envvar=variable, show_envvar=True, **settings)


def warn_of_quotes(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """The callback of an option that takes any text, so that stray quotes would go unnoticed."""
    for text in value if parameter.multiple else [value or ""]:
        if is_quoted(text):
            click.echo(
                f"warning: the quotes in {parameter.opts[0]} {printable(text)} are taken as part "
                "of the value. Leave them out where no shell removes them.",
                err=True,
            )
    return value


def amount(
    flag: str, default: float | None, most: float, metavar: str, help: str
) -> Callable[[F], F]:
    """An option for a number above zero. click.FloatRange would let NaN through."""

    def check(context: click.Context, parameter: click.Parameter, value: float | None) -> Any:
        if value is not None and (math.isnan(value) or not 0 < value <= most):
            raise click.BadParameter(f"must be above 0 and at most {most:g}, not {value:g}")
        return value

    return option(flag, type=float, default=default, metavar=metavar, callback=check, help=help)


def seconds(flag: str, default: float, help: str) -> Callable[[F], F]:
    return amount(flag, default, 1e6, "SECONDS", help)


def listen_flags(command: F) -> F:
    """Add --listen, --announce and --port-mapping to a command."""
    command = option(
        "--port-mapping", is_flag=True, help="Ask the router to forward a port, over UPnP."
    )(command)
    command = option(
        "--announce", metavar="ADDR", help="The address that others dial, behind a port forward."
    )(command)
    return option(
        "--listen",
        metavar="ADDR",
        help="Where to listen; :PORT is all interfaces. By default a free port, on loopback "
        "unless a peer is on another machine.",
    )(command)


@dataclass(frozen=True)
class JoinOptions:
    """The checked values of --peers, --secret-file and --insecure."""

    peers: tuple[Address, ...]
    secret: str | None = field(repr=False)
    secret_file: str | None
    insecure: bool

    def join(self, **options: Any) -> Swarm:
        """Make a `Swarm` with these and any further arguments."""
        from zswarm.swarm import Swarm

        peers = [str(address) for address in self.peers]
        return Swarm(peers, secret=self.secret, insecure=self.insecure, **options)

    def observe(self, client_mode: bool = True, **options: Any) -> Swarm:
        """Join as a peer that never counts toward a group, over TCP alone."""
        name = f"observer-{socket.gethostname().partition('.')[0][:40]}-{os.getpid()}"
        return self.join(
            role="observer", client_mode=client_mode, name=name, shared_memory=False, **options
        )


def join_flags(*, peers_required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the flags for joining a swarm. The command gets a `JoinOptions` as first argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @option(
            "--peers",
            multiple=True,
            metavar="ADDRS",
            help="Addresses of any peers of the swarm, as host:port with commas between. "
            "By default those in the invitation.",
        )
        @option(
            "--secret-file",
            metavar="FILE",
            help="The swarm's key or passphrase, or an invitation. Without it, ZSWARM_SECRET may "
            "hold the text.",
        )
        @option("--insecure", is_flag=True, help="Go beyond this machine without a secret.")
        @option(
            "--log-level",
            type=click.Choice(LOG_LEVELS, case_sensitive=False),
            default="warning",
            help="How much to log to standard error.",
        )
        @functools.wraps(command)
        def run(
            peers: tuple[str, ...],
            secret_file: str | None,
            insecure: bool,
            log_level: str,
            **rest: Any,
        ) -> None:
            from zswarm.keys import describe_key
            from zswarm.wire.address import parse_addresses

            _start_logging(log_level)
            addresses, secret = parse_addresses(peers, argument="--peers"), _secret(secret_file)
            if secret is not None and not addresses:
                addresses = parse_addresses(describe_key(secret).peers, argument="the invitation")
            if peers_required and not addresses:
                if not peers:
                    raise click.MissingParameter(param_hint="'--peers'", param_type="option")
                raise ConfigError("--peers is empty: give the address of any peer, as host:port")
            command(JoinOptions(addresses, secret, secret_file or None, insecure), **rest)

        return run

    return decorate


def _secret(path: str | None) -> str | None:
    from zswarm.keys import read_key_file

    # Its quotes stay: scripts pass the same variable to `Swarm`, and must derive the same keys.
    return read_key_file(path) if path else os.environ.get("ZSWARM_SECRET", "").strip() or None


def _start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("zswarm").setLevel(level.upper())

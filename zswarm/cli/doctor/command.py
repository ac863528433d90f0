"""The flags and the output of `zswarm doctor`."""

from __future__ import annotations

import logging

import click

from zswarm.cli import terminal
from zswarm.cli.options import JoinOptions, join_flags, listen_flags, option

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@click.command()
@join_flags(peers_required=True)
@listen_flags
@option("--json", "as_json", is_flag=True, help="Print the checks as one line of JSON.")
def doctor(
    join_options: JoinOptions,
    listen: str | None,
    announce: str | None,
    port_mapping: bool,
    as_json: bool,
) -> None:
    """Check the way from this machine into a swarm.

    For each address: the name, the port, the secret, the version, round trip and bandwidth. Then
    whether the swarm can dial this machine back, and whether its peers are well. Give --listen,
    --announce and --port-mapping as your script would. The exit code is 0 if no check fails.

    \b
    Examples:
      zswarm doctor --peers lab-a:31337 --secret-file swarm.key
      zswarm doctor --peers lab-a:31337 --secret-file swarm.key --announce home.example:31337
    """
    from zswarm.cli.doctor.runner import run_checks

    logger = logging.getLogger("zswarm")
    if logger.level == logging.WARNING:  # the checks say the same
        logger.setLevel(logging.ERROR)
    checks = run_checks(join_options, listen, announce, port_mapping)
    if as_json:
        terminal.echo_json(checks)
    else:
        subject = None
        for check in checks:
            if check.subject != subject:
                subject = check.subject
                terminal.echo([click.style(subject, bold=True)])
            label = f"  {check.verdict:<4}  {check.name}"
            colour = _COLOURS.get(check.verdict)
            terminal.echo(terminal.advice(label, colour, check.detail, check.remedy, 21))
    click.get_current_context().exit(max(check.exit_code for check in checks))

"""`zswarm status`: prints the dashboard's overview of a swarm in a terminal."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from zswarm.cli import terminal
from zswarm.cli.exits import until_stopped
from zswarm.cli.options import OBSERVER_JOIN_SECONDS, JoinOptions, join_flags, option, seconds
from zswarm.cli.terminal import NOTHING, duration, number, table

if TYPE_CHECKING:
    from zswarm.dashboard.overview import Overview, PeerRow, Run

_ROUNDS = _FAILURES = 5
_BAR = 20
_COLOURS = {"unreachable": "red", "waiting": "yellow", "training": "green", "averaging": "green"}


@click.command()
@join_flags(peers_required=True)
@option("--watch", is_flag=True, help="Look again and again, until Ctrl-C.")
@seconds("--interval", 2.0, "The pause between looks.")
@option("--json", "as_json", is_flag=True, help="Print one line of JSON for each look.")
@seconds("--join-timeout", OBSERVER_JOIN_SECONDS, "For how long --peers are tried.")
def status(
    join_options: JoinOptions, watch: bool, interval: float, as_json: bool, join_timeout: float
) -> None:
    """Show who is here, who is slow, and why anyone waits.

    It joins as an observer, which never counts toward a group.

    \b
    Examples:
      zswarm status --peers lab-a:31337 --secret-file swarm.key
      zswarm status --peers 127.0.0.1:31337 --watch
      zswarm status --peers 127.0.0.1:31337 --json | jq '.runs[0].step'
    """
    from zswarm.dashboard.collector import OverviewCollector

    with (
        join_options.observe(join_timeout=join_timeout) as swarm,
        OverviewCollector(swarm) as collector,
    ):
        if not watch:
            _show(collector.overview(), as_json, redraw=False)
            return
        with until_stopped():
            while True:
                _show(collector.overview(), as_json, redraw=sys.stdout.isatty())
                time.sleep(interval)


def _show(overview: Overview, as_json: bool, redraw: bool) -> None:
    if as_json:
        terminal.echo_json(overview)
        return
    lines = list(render(overview))
    if redraw:
        room = max(shutil.get_terminal_size().lines - 2, 1)
        if len(lines) > room:
            lines[room:] = [f"and {len(lines) - room} more lines; run without --watch to see all"]
        click.clear()
    terminal.echo(lines)


def render(overview: Overview) -> Iterator[str]:
    """Yield the overview's lines, the most urgent first, as a small terminal shows only the top."""
    if not overview.peers:
        yield "No peer is live."
    for run in overview.runs:
        yield _run_line(run)
    if overview.runs:
        yield ""
    for finding in overview.findings:
        yield from terminal.finding_lines(finding)
    if overview.findings:
        yield ""
    headings = ["PEER", "MODE", "STATE", ">STEP", ">SAMPLES/S", ">LOSS", ">MBIT/S", ">ROUND TRIP"]
    yield from table([*headings, "ADDRESS"], map(_peer_cells, overview.peers))
    if overview.rounds:
        yield ""
        yield from table(
            [">ROUND, AGO", "PREFIX", ">PEERS", ">MATCHMAKING", ">TRANSFER", ">COMMIT", "SLOWEST"],
            (
                [
                    *(duration(r.age), r.prefix, str(r.members)),
                    *map(duration, (r.phases.matchmaking, r.phases.transfer, r.phases.commit)),
                    f"{r.slowest_name} ({r.slowest_in})" if r.slowest else NOTHING,
                ]
                for r in overview.rounds[:_ROUNDS]
            ),
        )
    if failures := [event for event in overview.events if event.failure][:_FAILURES]:
        yield ""
        yield from table(
            [">FAILURE, AGO", "SEEN BY", "REASON"],
            ([duration(e.age), e.seen_by[0], e.text.partition("\n")[0]] for e in failures),
        )


def _run_line(run: Run) -> str:
    parts = [f"step {run.step:,}", f"{run.peers} peer{'s' * (run.peers != 1)}"]
    parts.append(f"{number(run.samples_per_second)} samples/s")
    if run.curve:
        (step, before), (_, now) = run.curve[0], run.curve[-1]
        parts.append(f"loss {now:.4g}" + (f" ({before:.4g} at step {step:,})" * (before != now)))
    if run.target:
        filled = round(_BAR * min(run.samples / run.target, 1))
        parts.append(f"[{'#' * filled:.<{_BAR}}] {run.samples:,.0f}/{run.target:,.0f}")
    return f"{click.style(run.id, bold=True)}: {', '.join(parts)}"


def _peer_cells(peer: PeerRow) -> list[str]:
    state = click.style(peer.state, fg=_COLOURS.get(peer.state))
    return [
        peer.name,
        peer.mode,
        state + (click.style(", slow", fg="yellow") if peer.slow else ""),
        NOTHING if peer.step is None else f"{peer.step:,}",
        *map(number, (peer.samples_per_second, peer.loss, peer.bandwidth)),
        duration(peer.round_trip),
        peer.address or NOTHING,
    ]

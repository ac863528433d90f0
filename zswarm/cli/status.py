"""`zswarm status`: prints the dashboard's overview of a swarm in a terminal."""

from __future__ import annotations

import math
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
_ENDED_RUNS = 3
_CONTRIBUTORS = 10
_BAR = 20
_COLOURS = {
    **dict.fromkeys(("unreachable", "stalled"), "red"),
    **dict.fromkeys(("waiting", "idle", "silent", "abandoned", "stale"), "yellow"),
    **dict.fromkeys(("training", "averaging", "finished"), "green"),
}


@click.command()
@join_flags(peers_required=True)
@option("--watch", is_flag=True, help="Look again and again, until Ctrl-C.")
@seconds("--interval", 2.0, "The pause between looks.")
@option("--json", "as_json", is_flag=True, help="Print one line of JSON for each look.")
@seconds("--join-timeout", OBSERVER_JOIN_SECONDS, "For how long --peers are tried.")
def status(
    join_options: JoinOptions, watch: bool, interval: float, as_json: bool, join_timeout: float
) -> None:
    """Show how each run is doing, who is slow, and why anyone waits.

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
    if overview.catching_up and not overview.runs:
        yield "The node has just started, and may not have heard of all peers yet."
    runs = recent_runs(overview)
    for run in runs:
        yield _run_line(run)
        yield from _life_lines(run)
    if runs:
        yield ""
    for finding in overview.findings:
        yield from terminal.finding_lines(finding)
    if overview.findings:
        yield ""
    headings = ["PEER", "MODE", "STATE", ">STEP", ">SAMPLES/S", ">LOSS", ">MBIT/S", ">ROUND TRIP"]
    headings += ["ADDRESS", "RUN"] if len(runs) > 1 else ["ADDRESS"]
    yield from table(headings, (_peer_cells(peer)[: len(headings)] for peer in overview.peers))
    for run in runs:
        yield from _contribution_lines(run)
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


def recent_runs(overview: Overview) -> list[Run]:
    """The runs that have trainers, and the latest few of the others."""
    live = sum(run.peers > 0 for run in overview.runs)
    return overview.runs[: live + _ENDED_RUNS]


def _run_line(run: Run) -> str:
    parts = [f"step {run.step:,}", f"{run.peers} peer{'s' * (run.peers != 1)}"]
    parts.append(f"{number(run.samples_per_second)} samples/s")
    if bad := next((r.not_finite for r in run.readings if r.name == "loss"), None):
        parts.append(click.style(f"loss {bad}", fg="red"))
    elif run.curve:
        (step, before), (_, now) = run.curve[0], run.curve[-1]
        parts.append(f"loss {now:.4g}" + (f" ({before:.4g} at step {step:,})" * (before != now)))
    if run.target and run.peers and run.life != "finished":
        filled = round(_BAR * min(run.samples / run.target, 1))
        parts.append(f"[{'#' * filled:.<{_BAR}}] {run.samples:,.0f}/{run.target:,.0f}")
    return f"{click.style(run.id, bold=True)}: {', '.join(parts)}"


def _life_lines(run: Run) -> Iterator[str]:
    from zswarm.dashboard.wording import span  # not above, or --help would load the swarm

    life = "stale" if run.stale else run.life
    yield f"  {click.style(life, fg=_COLOURS.get(life))}: {run.summary}"
    parts = [] if run.done is None else [f"{math.floor(100 * run.done)}% done"]
    if run.epoch is not None:
        parts.append(f"{run.epoch:.2f}{f' of {run.epochs}' * bool(run.epochs)} epochs")
    if run.time_left is not None:
        parts.append(f"about {span(run.time_left)} left")
    parts += (
        f"{r.name} {r.not_finite or number(r.value)}" for r in run.readings if r.name != "loss"
    )
    if parts:
        yield f"  {', '.join(parts)}"


def _contribution_lines(run: Run) -> Iterator[str]:
    if (counts := run.contributions) is None or not counts.total_samples:
        return
    rest = counts.names[_CONTRIBUTORS:]
    rows = [
        (entry.name, entry.samples, f"{entry.steps:,}") for entry in counts.names[:_CONTRIBUTORS]
    ]
    rows.append((f"({len(rest)} more)", sum(entry.samples for entry in rest), NOTHING))
    rows.append(("(unattributed)", counts.unattributed, NOTHING))
    yield ""
    yield from table(
        [f"CONTRIBUTED TO {run.id}, UP TO STEP {counts.step:,}", ">SAMPLES", ">SHARE", ">STEPS"],
        (
            [name, f"{samples:,}", f"{samples / counts.total_samples:.1%}", steps]
            for name, samples, steps in rows
            if samples
        ),
    )


def _peer_cells(peer: PeerRow) -> list[str]:
    state = click.style(peer.state, fg=_COLOURS.get(peer.state))
    return [
        peer.name,
        peer.mode,
        state + (click.style(", slow", fg="yellow") if peer.slow else ""),
        NOTHING if peer.step is None else f"{peer.step:,}",
        number(peer.samples_per_second),
        peer.not_finite.get("loss") or number(peer.loss),
        number(peer.bandwidth),
        duration(peer.round_trip),
        peer.address or NOTHING,
        peer.run or NOTHING,
    ]

"""The flags, the link measurements and the output of `zswarm bench`."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from zswarm.cli import terminal
from zswarm.cli.exits import Exit
from zswarm.cli.options import JoinOptions, amount, join_flags, listen_flags, option, seconds
from zswarm.cli.terminal import duration, number, table
from zswarm.errors import ConfigError, ZswarmError
from zswarm.text import printable

if TYPE_CHECKING:
    from zswarm.cli.bench.timed_rounds import TimedRound
    from zswarm.swarm import Swarm

CODECS = ("none", "lz4", "fp16", "bf16", "int8", "int4", "int2")
_PROBE_SECONDS = 5.0


@dataclass(frozen=True)
class LinkResult:
    """The link to one peer, or the `error` that kept it from being measured."""

    peer: str
    name: str
    round_trip: float | None = None
    upload: float | None = None  # Mbit/s
    download: float | None = None
    error: str = ""


@click.command()
@join_flags(peers_required=False)
@listen_flags
@option(
    "--machines",
    type=click.IntRange(1, 256),
    default=1,
    help="How many run this command together. From 2 on, they also time rounds.",
)
@amount("--megabytes", 16.0, 8192, "MB", "The size of the float32 tensor of a round.")
@option("--rounds", type=click.IntRange(1, 1000), default=5, help="Timed rounds, after a warm-up.")
@option("--compression", type=click.Choice(CODECS), default="none", help="The codec of the rounds.")
@option("--links", type=click.IntRange(0), default=16, help="The most peers to measure links to.")
@seconds("--link-seconds", 1.5, "For how long each link is filled, each way.")
@seconds("--timeout", 120.0, "How long to wait for the other machines.")
@option("--json", "as_json", is_flag=True, help="Print the results as one line of JSON.")
def bench(
    join_options: JoinOptions,
    listen: str | None,
    announce: str | None,
    port_mapping: bool,
    machines: int,
    megabytes: float,
    rounds: int,
    compression: str,
    links: int,
    link_seconds: float,
    timeout: float,
    as_json: bool,
) -> None:
    """Measure your own links and rounds.

    Alone, it measures round trip and bandwidth to the peers of a swarm. Run on several machines
    with the same --machines, it also times rounds among them and checks each result. It always
    uses TCP, and fills the links, which slows any training on them.

    \b
    Examples:
      zswarm bench --peers lab-a:31337 --secret-file swarm.key
      zswarm bench --listen :31337 --secret-file swarm.key --machines 2       # on lab-a
      zswarm bench --peers lab-a:31337 --secret-file swarm.key --machines 2   # on lab-b
    """
    timed: list[TimedRound] = []
    with contextlib.ExitStack() as stack:
        if machines == 1:
            if not join_options.peers:
                raise ConfigError("give --peers to measure links, or --machines 2 on two machines")
            swarm = stack.enter_context(join_options.observe())
            measured = _measure_links(swarm, links, link_seconds)
        else:
            from zswarm.cli.bench.timed_rounds import TimedRounds

            swarm = stack.enter_context(
                join_options.join(
                    listen=listen,
                    announce=announce,
                    port_mapping=port_mapping,
                    shared_memory=False,
                    join_timeout=timeout,
                )
            )
            way = f" The others may use --peers {swarm.address}" if swarm.address else ""
            click.echo(f"Waiting until {machines} machines are here.{way}", err=True)
            timed_rounds = TimedRounds(swarm, machines, megabytes, rounds, compression, timeout)
            stack.callback(timed_rounds.close)
            spent = 6 * (link_seconds + _PROBE_SECONDS) * links
            measured = timed_rounds.in_turn(
                lambda: _measure_links(swarm, links, link_seconds, timed_rounds.machines), spent
            )
            timed = timed_rounds.run()
    if as_json:
        plan = {"machines": machines, "megabytes": megabytes, "compression": compression}
        terminal.echo_json({**plan, "links": measured, "rounds": timed})
    else:
        terminal.echo([*_link_lines(measured), *_round_lines(timed, megabytes)])
    if any(link.error for link in measured) or any(round_.problem for round_ in timed):
        click.get_current_context().exit(Exit.FAILED)


def _measure_links(
    swarm: Swarm, most: int, seconds: float, first: Sequence[str] = ()
) -> list[LinkResult]:
    """Measure the links to at most `most` peers in turn, beginning with those in `first`."""
    from zswarm.diagnostics import measure_link

    peers = [peer for peer in swarm.peers() if peer.role != "observer"]
    peers.sort(key=lambda peer: (peer.peer_id not in first, peer.name))
    if len(peers) > most > 0:
        click.echo(f"Measuring {most} of {len(peers)} links; --links raises that.", err=True)
    links = []
    for peer in (info.peer_id for info in peers[:most]):
        try:
            speed = measure_link(swarm, peer, seconds=seconds, timeout=_PROBE_SECONDS)
        except ZswarmError as error:
            links.append(LinkResult(peer, swarm.label(peer), error=printable(str(error))))
        else:
            links.append(
                LinkResult(peer, swarm.label(peer), speed.round_trip, speed.upload, speed.download)
            )
    return links


def _link_lines(links: list[LinkResult]) -> Iterator[str]:
    if links:
        yield from table(
            ["LINK TO", ">ROUND TRIP", ">MBIT/S UP", ">MBIT/S DOWN", ""],
            (
                [x.name, duration(x.round_trip), number(x.upload), number(x.download), x.error]
                for x in links
            ),
        )
        yield ""


def _round_lines(rounds: list[TimedRound], megabytes: float) -> Iterator[str]:
    if not rounds:
        return
    phases = ("matchmaking", "transfer", "commit")
    yield from table(
        [">ROUND", ">TIME", *(f">{phase.upper()}" for phase in phases), ">MB SENT", "RESULT"],
        (
            [
                *(str(index), duration(r.seconds), *(duration(r.phases[p]) for p in phases)),
                number(r.bytes_sent / 1e6),
                r.problem or "correct, and identical on all",
            ]
            for index, r in enumerate(rounds, 1)
        ),
    )
    times = [round_.seconds for round_ in rounds]
    median = statistics.median(times)
    yield ""
    yield (
        f"A round of {megabytes:g} MB takes {duration(median)} (median; from "
        f"{duration(min(times))} to {duration(max(times))}): {number(megabytes / median)} MB/s."
    )

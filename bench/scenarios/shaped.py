"""Rounds between hosts whose links have a limited rate, a delay, or lose packets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from bench.harness import Run, scenario
from bench.results import Figure, Table, Target
from bench.scenarios import amount
from bench.team import Setup, race

RATE = 100


@scenario
def codecs(run: Run) -> Iterator[Table]:
    """fp16, int8 and int4 beside uncompressed, on 100 Mbit/s links."""
    floats = run.floats(25_000_000)
    speedups = {"fp16": 1.9, "int8": 3.6, "int4": 6.5}
    for peers in run.peers(2, 4):
        setups = [
            Setup("zswarm", peers, floats, c, rates=[RATE] * peers, averager={"compression": c})
            for c in ("none", *speedups)
        ]
        title = f"{amount(floats)} by codec, {peers} peers, TCP at {RATE} Mbit/s"
        table = Table(title, race(run, setups, run.rounds(3)))
        for codec, speedup in speedups.items():
            table.ratio("none", codec, at_least=speedup)
        yield table


@scenario
def line_rate(run: Run) -> Iterator[Table]:
    """An encrypted round on 100 Mbit/s links, beside the time that its bytes need."""
    yield from _against_line_rate(run, round_trip=0.0, at_most=1.15)


@scenario
def long_delay(run: Run) -> Iterator[Table]:
    """The same with a round trip of 100 ms."""
    yield from _against_line_rate(run, round_trip=0.1, at_most=1.3)


@scenario
def lossy(run: Run) -> Iterator[Table]:
    """10 MB at 100 Mbit/s and a 50 ms round trip, on links that lose 0.1% and 1% of packets."""
    for loss in (0.001, 0.01):
        yield from _with_loss(run, loss, allow_bbr=True, at_most=1.5)


@scenario
def lossy_no_bbr(run: Run) -> Iterator[Table]:
    """The same, and a link without loss, where no socket may use BBR."""
    for loss, at_most in ((0.0, 1.5), (0.001, 3.0), (0.01, None)):
        yield from _with_loss(run, loss, allow_bbr=False, at_most=at_most)


@scenario
def unequal(run: Run) -> Iterator[Table]:
    """Links of 200, 200, 200 and 20 Mbit/s with nothing declared, beside the best split."""
    floats, rates, rounds = run.floats(2_000_000), [200, 200, 200, 20], max(run.rounds(5), 5)
    [played] = race(run, [Setup("zswarm", len(rates), floats, rates=rates)], rounds, warm_up=0)
    figures = [Figure(f"round {n}", [seconds]) for n, seconds in enumerate(played.samples, 1)]
    title = f"{amount(floats)}, TCP at {', '.join(map(str, rates))} Mbit/s"
    table = Table(title, figures)
    best = best_time(floats, rates)
    table.note = f"The best split needs {best:.2f} s at line rate, packet headers not counted."
    table.targets.append(Target("round 5 / best split", played.samples[4] / best, at_most=1.25))
    yield table


def best_time(floats: int, rates: Sequence[float]) -> float:
    """The least time in which nodes with links of these Mbit/s can average, at line rate.

    Of n nodes, one that reduces the share f moves 1 + (n - 2) f payloads each way.
    """
    megabits, fastest_first = floats * 32 / 1e6, sorted(rates, reverse=True)
    # The k fastest share the reducing so that they end together; the others only contribute.
    reducing = min((k + len(rates) - 2) / sum(fastest_first[:k]) for k in range(1, len(rates) + 1))
    return megabits * max(reducing, 1 / min(rates))


def _with_loss(run: Run, loss: float, allow_bbr: bool, at_most: float | None) -> Iterator[Table]:
    link = {"round_trip": 0.05, "loss": loss, "allow_bbr": allow_bbr}
    for table in _against_line_rate(run, at_most, floats=2_500_000, size=2, rounds=5, **link):
        table.title += f", {loss:.1%} loss" + ("" if allow_bbr else ", BBR not allowed")
        yield table


def _against_line_rate(
    run: Run,
    at_most: float | None,
    floats: int = 8_000_000,
    size: int = 4,
    rounds: int = 3,
    **link: Any,
) -> Iterator[Table]:
    floats, round_trip = run.floats(floats), link["round_trip"]
    for peers in run.peers(size):
        rates = [RATE] * peers
        setups = [
            Setup(system, peers, floats, rates=rates, secret=True, **link)
            for system in run.systems("zswarm", on_request=("gloo", "hivemind"))
        ]
        title = f"{amount(floats)}, {peers} peers, TCP with a secret at {RATE} Mbit/s"
        title += f", {round_trip * 1000:g} ms round trip" if round_trip else ""
        table = Table(title, race(run, setups, run.rounds(rounds)))
        best = best_time(floats, rates)
        table.note = f"The bytes need {best:.2f} s at line rate, packet headers not counted."
        table.note += " gloo does not encrypt." if table.find("gloo") else ""
        for figure in table.measured:
            bound = at_most if figure.label == "zswarm" else None
            table.targets.append(Target(f"{figure.label} / line rate", figure.median / best, bound))
        yield table

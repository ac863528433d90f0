"""How fast a joiner downloads the state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bench.harness import Run, scenario
from bench.processes import call_all
from bench.results import Figure, Table
from bench.scenarios import amount
from bench.team import Setup, Team, race

_NOTE = "Each download includes a new snapshot. CPU and memory are the joiner's."


@scenario
def download(run: Run) -> Iterator[Table]:
    """100 MB of state over loopback TCP, beside hivemind."""
    floats = run.floats(25_000_000)
    setups = [Setup(s, 2, floats, action="download") for s in run.systems("zswarm", "hivemind")]
    figures = race(run, setups, run.rounds(5), make_team=_DonorsAndJoiner)
    table = Table(f"State of {amount(floats)}, TCP", figures, note=_NOTE)
    table.ratio("hivemind", "zswarm", at_least=5)
    yield table


@scenario
def donors(run: Run) -> Iterator[Table]:
    """State from three donors at 100 Mbit/s each, beside one."""
    floats = run.floats(8_000_000)
    setups = [
        Setup("zswarm", count + 1, floats, label, rates=[100] * count + [None], action="download")
        for count, label in ((1, "one donor"), (3, "three donors"))
    ]
    figures = race(run, setups, run.rounds(3), make_team=_DonorsAndJoiner)
    table = Table(f"State of {amount(floats)}, TCP, donors at 100 Mbit/s", figures, note=_NOTE)
    table.ratio("one donor", "three donors", at_least=2.5)
    yield table


class _DonorsAndJoiner(Team):
    """The last peer downloads what the others hold."""

    def averager_options(self, rank: int) -> dict[str, Any]:
        return {"allow_state_sharing": rank < self.setup.peers - 1}

    def play(self) -> None:
        *donors, joiner = self.workers
        self.turn += 1
        call_all(donors, "fill", turn=self.turn, rank=0)
        self.measure([joiner], senders=len(donors))
        joiner.call("check", turn=self.turn, ranks=[0], tolerance=0.0)

    def figure(self, last: int, measured_ranks: slice = slice(-1, None)) -> Figure:
        return super().figure(last, measured_ranks)

"""Rounds among trainers that are each behind a NAT, and meet at a node with a thin link."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bench.harness import Run, scenario
from bench.netlab import Host, NatKind
from bench.processes import call_all
from bench.results import Table, Target
from bench.scenarios import amount
from bench.team import Setup, Team, race

_NODE_RATE, _HOME_RATE = 10, 100
_DIRECT, _ONE_RELAYED, _THROUGH_NODE = "direct", "one random NAT", "through the node"


@dataclass
class NatSetup(Setup):
    nats: tuple[NatKind, ...] = ()


class NatTeam(Team):
    """The node is `zswarm node --aux`. `carried` has its share of each round's bytes."""

    setup: NatSetup

    def make_hosts(self, stack: contextlib.ExitStack) -> list[Host | None]:
        lab, delay = stack.enter_context(self.run.lab()), self.setup.round_trip / 4
        self._node = lab.host(rate=_NODE_RATE, delay=delay)
        self.carried: list[float] = []
        command = [sys.executable, "-m", "zswarm", "node", "--listen", ":7000", "--aux", "bench"]
        environment = {**os.environ, "ZSWARM_SECRET": self.run.secret}
        node = self._node.popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        assert node.stdout is not None
        self._meeting_point = stack.enter_context(node.stdout).readline().strip()
        return [lab.host(lab.nat(kind, rate=_HOME_RATE, delay=delay)) for kind in self.setup.nats]

    def join_all(self, **options: Any) -> list[Any]:
        return call_all(self.workers, "join", address=self._meeting_point, **options)

    def play(self) -> None:
        node, trainers = self._node.traffic().sent, self.bytes_sent()
        super().play()
        node, trainers = self._node.traffic().sent - node, self.bytes_sent() - trainers
        self.carried.append(node / trainers)


@scenario
def nat(run: Run) -> Iterator[Table]:
    """Four trainers behind NATs at 100 Mbit/s, direct and through a node at 10 Mbit/s."""
    floats, rounds = run.floats(2_000_000), run.rounds(2)
    teams: dict[str, NatTeam] = {}

    def setup(label: str, last: NatKind, hole_punching: bool) -> NatSetup:
        return NatSetup(
            *("zswarm", 4, floats, label),
            rates=[_HOME_RATE] * 4,
            round_trip=0.02,
            secret=True,
            swarm={"hole_punching": hole_punching},
            nats=("drop", "drop", "drop", last),
        )

    def make_team(run: Run, setup: Setup) -> Team:
        return teams.setdefault(setup.name, NatTeam(run, setup))

    setups = [
        setup(_DIRECT, "drop", True),
        setup(_ONE_RELAYED, "random", True),
        setup(_THROUGH_NODE, "drop", False),
    ]
    title = f"{amount(floats)}, 4 peers behind NAT, a node at {_NODE_RATE} Mbit/s, encrypted"
    table = Table(title, race(run, setups, rounds, make_team=make_team))
    table.ratio(_THROUGH_NODE, _DIRECT, at_least=5.0)
    table.ratio(_THROUGH_NODE, _ONE_RELAYED)
    for label, team in teams.items():
        share = 100 * max(team.carried[-rounds:])
        most = 1.0 if label == _DIRECT else None
        table.targets.append(Target(f"{label}: the node's bytes", share, at_most=most, unit="%"))
    first = 100 * teams[_DIRECT].carried[0]
    table.note = (
        "The node's bytes are what it sends, as a share of what the trainers send. In the first "
        f"direct round, which measures its link and is not counted above, they were {first:.1f}%."
    )
    yield table

"""Times averaging rounds among the machines of `zswarm bench`, and checks their results."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from zswarm.averager import Averager
from zswarm.errors import ConfigError, RoundError
from zswarm.results import GroupRules, RoundResult
from zswarm.swarm import Swarm
from zswarm.text import printable

T = TypeVar("T")
PREFIX = "zswarm-bench"

# For values up to 1: each is encoded once on its way to the reducer, and the mean once more.
_TOLERANCE = {
    "none": 0,
    "lz4": 0,
    "fp16": 2**-10,
    "bf16": 2**-7,
    "int8": 2 / 253,
    "int4": 2 / 13.9,
    "int2": 1.0,
}
_ROUNDING = 1e-4
_PERIOD = 65521  # a prime, so that a chunk in the wrong place shows


@dataclass(frozen=True)
class TimedRound:
    """One round's figures. `problem` is empty if its result was right."""

    seconds: float
    phases: dict[str, float]
    bytes_sent: int
    error: float  # the largest distance from the true mean
    problem: str


class TimedRounds:
    """This machine's part in the benchmark.

    The constructor returns once all machines have met and have the same flags. A second, tiny
    averager serves as a barrier between the rounds.
    """

    def __init__(
        self,
        swarm: Swarm,
        machines: int,
        megabytes: float,
        rounds: int,
        compression: str,
        timeout: float,
    ) -> None:
        self._swarm, self._rounds, self._timeout = swarm, rounds, timeout
        self._tolerance = _TOLERANCE[compression] + _ROUNDING
        self._values = torch.empty(max(1, round(megabytes * 1e6 / 4)))
        self._barrier = Averager(
            swarm, [torch.zeros(1)], prefix=f"{PREFIX}/gate", target_group_size=machines
        )
        plan = f"--megabytes {megabytes:g} --rounds {rounds} --compression {compression}"
        met = self._barrier.step(
            gather=plan, timeout=timeout, rules=GroupRules(min_contributors=machines)
        )
        self.machines = sorted(met.contributors)
        for peer in self.machines:
            if met.gathered[peer] != plan:
                raise ConfigError(
                    f"{swarm.label(peer)} has {printable(str(met.gathered[peer]), 100)}, and this "
                    f"machine {plan}. Give all the same flags."
                )
        self._rules = GroupRules(key=met.round_id, expect=self.machines, exact=True)
        self._averager = Averager(
            swarm, [self._values], prefix=f"{PREFIX}/data", compression=compression
        )

    def in_turn(self, work: Callable[[], T], seconds: float) -> T:
        """Run `work` on one machine at a time, so that none disturbs another.

        `seconds` is how long one machine's turn may take.
        """
        for peer in self.machines:
            if peer == self._swarm.peer_id:
                result = work()
            self._meet(None, seconds)
        return result

    def run(self) -> list[TimedRound]:
        """Run the rounds. The first is a warm-up, and is not returned."""
        return [self._round(index) for index in range(1 + self._rounds)][1:]

    def close(self) -> None:
        self._averager.close()
        self._barrier.close()

    def _meet(self, value: Any = None, extra: float = 0.0) -> RoundResult:
        """Wait for all machines, and gather a value from each."""
        return self._barrier.step(gather=value, timeout=self._timeout + extra, rules=self._rules)

    def _round(self, index: int) -> TimedRound:
        patterns = [_pattern(rank, index) for rank in range(len(self.machines))]
        own = patterns[self.machines.index(self._swarm.peer_id)]
        for block in self._values.split(_PERIOD):
            block.copy_(own[: len(block)])
        self._meet()
        result = self._averager.step(rules=self._rules)
        if sorted(result.contributors) != self.machines:
            raise RoundError("a round went on without one of the machines")
        mean = torch.stack(patterns).mean(0)
        blocks = self._values.split(_PERIOD)
        error = float(torch.stack([(b - mean[: len(b)]).abs().max() for b in blocks]).max())
        digest = hashlib.sha256(self._values.numpy().data).hexdigest()
        digests = self._meet(digest).gathered
        problem = ""
        if not error <= self._tolerance:
            problem = f"WRONG: off the true mean by {error:.3g}"
        elif others := [self._swarm.label(p) for p in self.machines if digests[p] != digest]:
            problem = f"WRONG: other bytes on {', '.join(others[:8])}"
        error = error if math.isfinite(error) else 1e30
        return TimedRound(result.seconds, result.phases, result.bytes_sent, error, problem)


def _pattern(rank: int, index: int) -> torch.Tensor:
    """Values that every machine can compute for every other."""
    angles = torch.arange(_PERIOD, dtype=torch.float64) * (1 + math.sqrt(2) * rank) + index
    return angles.sin().float()

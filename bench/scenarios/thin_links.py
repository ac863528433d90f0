"""The speed of the methods for thin links. `python -m bench.convergence` measures their loss."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from bench.convergence.methods import METHODS, savings
from bench.convergence.trial import Size, in_lockstep
from bench.harness import Run, Unavailable, scenario
from bench.language_peer import Group
from bench.memory import MemoryMeter
from bench.processes import call_all, close_all
from bench.results import Figure, Table, Target
from bench.scenarios import amount
from bench.sparse_peers import SparseTeam
from bench.team import Setup
from bench.training import Batches, blocked_share, first_at

_PEERS, _RATE, _ROUND_TRIP = 4, 20, 0.1
_LINK = f"{_PEERS} peers, TCP with a secret at {_RATE} Mbit/s, {_ROUND_TRIP * 1e3:g} ms round trip"
_WARM_UP = 2  # global steps
_SMALL = {"width": 128, "layers": 1}
_DEVICE_WAIT = 0.1  # seconds in a batch, for which a trainer with a GPU would leave the CPU idle


def _train(
    run: Run,
    trainer: dict[str, Any],
    options: dict[str, Any],
    steps: int,
    waits: Sequence[float] = (0.0,) * _PEERS,
) -> list[Batches]:
    """On home links. `waits` are the seconds that each peer sleeps in a batch."""
    with run.lab() as lab:
        hosts = [lab.host(rate=_RATE, delay=_ROUND_TRIP / 4) for _ in range(_PEERS)]
        with Group(run, hosts, trainer, options | {"max_steps": steps}) as group:
            for worker, seconds in zip(group.workers, waits, strict=True):
                worker.call("slow_down", seconds=seconds)
            logs = call_all(group.workers, "train", steps=steps)
            group.require_one_model()
    return logs


@scenario
def overlap(run: Run) -> Iterator[Table]:
    """Samples a second with overlap=True, where a round takes as long as a global batch."""
    yield _overlap(run, batch=1, wait=_DEVICE_WAIT, first_target=32)


@scenario
def overlap_cpu(run: Run) -> Iterator[Table]:
    """The same with trainers that never wait for a device, and so fill the cores."""
    yield _overlap(run, batch=8, wait=0.0, first_target=512)


def _overlap(run: Run, batch: int, wait: float, first_target: int) -> Table:
    trainer, waits, steps = _SMALL | {"batch": batch}, [wait] * _PEERS, _WARM_UP + run.rounds(10)
    logs = _train(run, trainer, {"target_batch_size": first_target}, _WARM_UP + 2, waits)
    _, batch_seconds, round_seconds = _pace(logs)
    target = round(first_target * round_seconds / batch_seconds)

    table = Table(f"Global batch {target}, a wait of {wait:g} s in each batch, {_LINK}", [])
    for overlapped in (False, True) if wait else (False, True, True, False):  # CPUs drift
        options = {"target_batch_size": target, "overlap": overlapped}
        logs = _train(run, trainer, options, steps, waits)
        rate, batch_seconds, round_seconds = _pace(logs)
        table.add(label := "overlap" if overlapped else "plain", [rate], "samples/s")
        ends = [first_at(logs[0], step)["end"] for step in range(_WARM_UP, steps + 1)]
        table.add(f"{label}: a global step", [b - a for a, b in itertools.pairwise(ends)], "s")
        if not overlapped:
            table.add("plain: a global batch", [batch_seconds], "s")
            table.add("plain: a round", [round_seconds], "s")
    table.ratio("overlap", "plain", at_least=1.7)
    return table


@scenario
def slow_peer(run: Run) -> Iterator[Table]:
    """The batches that a slow peer keeps, with and without overlap=True."""
    steps, waits = _WARM_UP + run.rounds(12), [*[_DEVICE_WAIT] * (_PEERS - 1), 0.7]
    table = Table(f"One peer's batches take {waits[-1]} s, not {_DEVICE_WAIT} s, {_LINK}", [])
    for label, options in {
        "plain": {},
        "overlap": {"overlap": True},
        "overlap, patience=1": {"overlap": True, "patience": 1.0},
    }.items():
        logs = _train(run, _SMALL | {"batch": 1}, options | {"target_batch_size": 30}, steps, waits)
        batches = [batch for batch in logs[-1] if _WARM_UP <= batch["began_at"] < steps - 2]
        table.add(f"{label}: the group", [_pace(logs)[0]], "samples/s")
        kept = statistics.mean(batch["accepted"] for batch in batches)
        table.add(f"{label}: kept, of {len(batches)}", [100 * kept], "%")
        if options:
            lost = sum(not b["accepted"] and b["step"] - b["began_at"] <= 1 for b in batches)
            table.targets.append(Target(f"{label}: lost at one step old", lost, 0, unit=""))
    yield table


def _pace(logs: list[Batches]) -> tuple[float, float, float]:
    """Samples a second; and without overlap, the seconds of a global batch and of a round.

    A round is the least time that any peer spends in the step() that ends a global step.
    """
    steps = int(logs[0][-1]["step"])
    ends = [[first_at(log, step) for log in logs[:-1]] for step in range(_WARM_UP, steps + 1)]
    seconds = ends[-1][0]["end"] - ends[0][0]["end"]
    in_round = statistics.mean(min(batch["inside"] for batch in end) for end in ends[1:])
    samples = ends[-1][0]["samples"] - ends[0][0]["samples"]
    return samples / seconds, seconds / (steps - _WARM_UP) - in_round, in_round


@scenario
def sparseloco(run: Run) -> Iterator[Table]:
    """How long SparseLoCo blocks its trainer at 20 Mbit/s and a 100 ms round trip."""
    trainer, sync_every = {"width": 256, "layers": 4, "batch": 8}, 30
    for overlap_steps in (5, 0):
        options = {"sync_every": sync_every, "density": 1 / 64, "overlap_steps": overlap_steps}
        logs = _train(run, trainer, options, steps=1 + run.rounds(2))
        shares, seconds = zip(*map(blocked_share, logs), strict=True)
        label = f"overlap_steps={overlap_steps}"
        table = Table(f"Time blocked: 3.2M weights, a sync every {sync_every} steps, {_LINK}", [])
        table.add(label, shares, "%")
        table.add(f"{label}: a global step", [max(seconds) / run.rounds(2)], "s")
        table.targets.append(Target(f"{label}, the most blocked peer", max(shares), 3.0, unit="%"))
        table.note = "Blocked is all time in step() but the wrapped optimizer's own."
        yield table


@scenario
def traffic(run: Run) -> Iterator[Table]:
    """The bytes that a peer sends for one global step of each training method."""
    size, steps = Size(width=256, layers=4, rows=1), run.rounds(2)
    table = Table(f"Sent by a peer in a global step: 3.2M weights, {_PEERS} peers, a secret", [])
    for name, method in METHODS.items():
        with run.lab() as lab, in_lockstep(run, host := lab.island(), size, method.options) as team:
            call_all(team.workers, "train", steps=1)
            before = host.traffic("lo").sent
            call_all(team.workers, "train", steps=1 + steps)
            table.add(name, [(host.traffic("lo").sent - before) / steps / _PEERS], "B")
            team.require_one_model()
    table.targets += savings({figure.label: figure.median for figure in table.figures})
    yield table


@scenario
def top_k(run: Run) -> Iterator[Table]:
    """Time and memory to encode SparseLoCo's message on one core."""
    large = run.floats(100_000_000)
    table = Table("Tiling, error feedback, selection and packing at density 1/64", [])
    for floats in (large // 10, large):
        worker = run.spawn("zswarm", "bench.sparse_peers:Encoder", None, floats=floats)
        try:
            worker.finish()
            meter = MemoryMeter(worker.process)
            worker.call("start")
            _, *timed = [worker.call("encode") for _ in range(1 + run.rounds(5))]
            table.figures.append(Figure(amount(floats), timed, extra_memory=meter.extra()))
        finally:
            close_all([worker])
    small, big = table.figures
    table.targets.append(Target(big.label, big.median, 1.5 * large / 1e8, unit="s"))
    table.ratio(big.label, small.label, at_most=12.0)
    growth = (big.extra_memory or 0) / (small.extra_memory or 1)
    table.targets.append(Target("the same, in extra memory", growth, 12.0))
    yield table


@scenario
def all_gather(run: Run) -> Iterator[Table]:
    """Bytes of a sparse round by group size, on both sides of the switch to scatter-reduce."""
    floats = run.floats(2**21)
    patient = {"peer_timeout": 120.0}  # dozens of peers may share two cores
    for peers in run.peers(4, 16, 52, 53):
        with SparseTeam(run, Setup("zswarm", peers, floats, swarm=patient)) as team:
            for _ in range(1 + run.rounds(1)):
                team.play()
            figure = team.figure(run.rounds(1))
        if figure.wire_bytes is None:
            raise Unavailable("it needs root to count bytes in a network namespace")
        table = Table(f"{amount(floats)} at density 1/64, {peers} peers, TCP", [figure])
        table.targets.append(
            Target("sent, a parameter", 8 * figure.wire_bytes / floats, unit="bits")
        )
        yield table

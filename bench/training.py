"""Whole training loops: zswarm's optimizers beside hivemind's and DDP."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from bench.harness import OURS, Run, Unavailable, scenario
from bench.inputs import WrongResult
from bench.netlab import Host
from bench.processes import WorkerError, call_all, close_all
from bench.results import Table, Target, failed

Batches = list[dict[str, float]]  # one peer's: see Trainer.train

_LABELS = {
    "zswarm": "zswarm",
    "baseline": "baseline",
    "gloo": "DDP on gloo",
    "nccl": "DDP on NCCL",
    "hivemind": "hivemind",
}
_BATCH, _BATCHES_A_STEP, _WINDOWS = 8, 2, 3


@scenario
def training(run: Run) -> Iterator[Table]:
    """Samples a second of zswarm.Optimizer, hivemind's Optimizer and DDP."""
    yield from _samples_a_second(run, _BATCH, _BATCHES_A_STEP, steps=9, secret=False, of_ddp=0.8)


@scenario
def short_steps(run: Run) -> Iterator[Table]:
    """The same with a secret, and a round after every batch of two."""
    yield from _samples_a_second(run, batch=2, batches=1, steps=60, secret=True, of_ddp=0.9)


def _samples_a_second(
    run: Run, batch: int, batches: int, steps: int, secret: bool, of_ddp: float
) -> Iterator[Table]:
    """A global step has so many `batches` of each peer."""
    window = math.ceil(run.rounds(steps) / _WINDOWS)
    edges = [2 + index * window for index in range(_WINDOWS + 1)]  # after two steps of warm-up
    for peers in run.peers(2):
        target = peers * batch * batches
        table, weights, sizes, seconds = Table("", []), 0, {}, {}
        systems = list(itertools.chain(*map(run.turns, _systems(run, peers))))
        # There and back again, so that a drift in the machine's speed hits all alike.
        for system in systems if run.baseline else systems + systems[::-1]:
            label, options = _LABELS[system], {"target_batch_size": target}
            try:
                with run.loopback() as host:
                    hosts = [host] * peers
                    weights, logs = _train(run, system, hosts, batch, edges[-1], options, secret)
            except (WorkerError, WrongResult) as error:
                if system in OURS:
                    raise
                table.figures.append(failed(label, error))
                continue
            counts = [_samples_until(logs, step, batch) for step in edges]
            times = [max(first_at(log, step)["end"] for log in logs) for step in edges]
            rates = [
                (counts[i + 1] - counts[i]) / (times[i + 1] - times[i]) for i in range(_WINDOWS)
            ]
            table.add(label, rates, "samples/s")
            sizes[label] = f"{label} {(counts[-1] - counts[0]) / window / _WINDOWS:.1f}"
            seconds[system] = times[-1] - times[0]
            if system in OURS and (idle := _idle(logs)):
                table.add(f"{label}'s step() that only accumulates", idle, "s")
        table.title = f"{_model(weights)}, global batch {target}, {peers} peers, TCP"
        table.title += " with a secret" if secret else ""
        table.title += "" if run.device == "cpu" else f", on {run.device}"
        table.note = (
            f"Samples that went into a global step, on average: {', '.join(sizes.values())}."
        )
        table.ratio("zswarm", "baseline", at_least=1.0)
        table.ratio("zswarm", "hivemind", at_least=2.0)
        table.ratio("zswarm", "DDP on gloo", at_least=of_ddp)
        table.ratio("zswarm", "DDP on NCCL")
        if {"zswarm", "hivemind"} <= seconds.keys():  # which may overshoot the global batch
            speedup = seconds["hivemind"] / seconds["zswarm"]
            table.targets.append(Target("zswarm / hivemind, in global steps a second", speedup))
        yield table


def _systems(run: Run, peers: int) -> list[str]:
    if run.device == "cpu":
        return run.systems("zswarm", "gloo", "hivemind")
    import torch

    if not (gpus := torch.cuda.device_count()):
        raise Unavailable("it needs a GPU")
    # NCCL refuses two ranks on one GPU.
    return ["nccl" if s == "gloo" and gpus >= peers else s for s in run.systems("zswarm", "gloo")]


@scenario
def diloco(run: Run) -> Iterator[Table]:
    """How long DiLoCo blocks its trainer at 100 Mbit/s and a 100 ms round trip."""
    sync_every, batch, steps = 40, 4, 1 + run.rounds(2)
    methods: dict[str, dict[str, Any]] = {
        "streaming": {"fragments": 4, "overlap_steps": sync_every // 4, "compression": "int4"},
        "plain": {},
    }
    for peers in run.peers(2):
        table, weights, periods = Table("", []), 0, defaultdict(list)
        for (method, options), system in itertools.product(methods.items(), run.turns("zswarm")):
            with run.lab() as lab:
                hosts = [lab.host(rate=100, delay=0.025) for _ in range(peers)]
                options = {"sync_every": sync_every, **options}
                weights, logs = _train(run, system, hosts, batch, steps, options, secret=True)
            shares, seconds = zip(*(blocked_share(log) for log in logs), strict=True)
            label = method if system == "zswarm" else f"{method}, baseline"
            table.add(label, shares, "%")
            periods[label].append(max(seconds) / (steps - 1))
        period = {label: statistics.mean(seconds) for label, seconds in periods.items()}
        took = " and ".join(f"{seconds:.1f} s {label}" for label, seconds in period.items())
        table.title = (
            f"Time blocked: {_model(weights)}, a sync every {sync_every} steps, {peers} peers, "
            "TCP with a secret at 100 Mbit/s, 100 ms round trip"
        )
        table.note = (
            "Blocked is all time in step() but the wrapped optimizer's own. Streaming has 4 "
            f"fragments in int4, each behind {sync_every // 4} local steps; plain has one, "
            f"uncompressed. A global step took {took}."
        )
        worst = max(table.figures[0].samples)
        table.targets.append(Target("streaming, the most blocked peer", worst, 5.0, unit="%"))
        for method in methods if run.baseline else ():
            ratio = period[method] / period[f"{method}, baseline"]
            table.targets.append(Target(f"{method} / baseline, in time a global step", ratio, 1.0))
        yield table


def _train(
    run: Run,
    system: str,
    hosts: Sequence[Host | None],
    batch: int,
    steps: int,
    options: dict[str, Any],
    secret: bool,
) -> tuple[int, list[Batches]]:
    """Returns the number of weights and each peer's batches, if all end with one model."""
    kind = "Zswarm" if system == "baseline" else system.capitalize()
    actor, workers = f"bench.training_peers:{kind}Trainer", []
    try:
        for rank, host in enumerate(hosts):
            ip = host.address if host else "127.0.0.1"
            place = {"rank": rank, "size": len(hosts), "ip": ip, "batch": batch}
            workers.append(run.spawn(system, actor, host, device=run.device, **place))
        admission = {"secret": run.secret} if secret and system in OURS else {}
        address = workers[0].call("join", address=None, **admission)
        call_all(workers[1:], "join", address=address, **admission)
        call_all(workers, "start", **options)
        with run.profiling(workers[0]):
            logs = call_all(workers, "train", steps=steps)
        (weights, moved), *others = call_all(workers, "summary")
    finally:
        close_all(workers)
    distance = math.hypot(*moved)
    if not distance or not all(math.dist(moved, other) <= distance / 1000 for _, other in others):
        raise WrongResult(f"the peers of {system} did not train one model")
    return weights, logs


def _model(weights: int) -> str:
    return f"a transformer of {weights / 1e6:.1f}M weights"


def first_at(log: Batches, step: int) -> dict[str, float]:
    return next(batch for batch in log if batch["step"] >= step)


def _samples_until(logs: list[Batches], step: int, batch: int) -> float:
    """zswarm drops a batch that ended too late, so its own count goes. The others use them all."""
    if "samples" in (last := first_at(logs[0], step)):
        return last["samples"]
    return sum(batch * (log.index(first_at(log, step)) + 1) for log in logs)


def _idle(logs: list[Batches]) -> list[float]:
    pairs = (pair for log in logs for pair in itertools.pairwise(log))
    return [batch["inside"] for before, batch in pairs if 0 < before["step"] == batch["step"]]


def blocked_share(log: Batches) -> tuple[float, float]:
    """The percentage, and the seconds that it is of, after one global step of warm-up."""
    warm = first_at(log, 1)
    seconds = log[-1]["end"] - warm["end"]
    blocked = sum(batch["inside"] - batch["adam"] for batch in log[log.index(warm) + 1 :])
    return 100 * blocked / seconds, seconds

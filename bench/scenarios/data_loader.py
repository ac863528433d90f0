"""What zswarm.DataLoader costs, and how large its ledger gets."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator

from bench.harness import Run, scenario
from bench.processes import Worker, call_all, close_all
from bench.results import Table, Target

OURS, PLAIN = "zswarm.DataLoader", "torch's DataLoader"

_BATCH, _TARGET = 128, 4096
_WINDOW = 2  # global steps


@contextlib.contextmanager
def _trainers(run: Run, count: int) -> Iterator[list[Worker]]:
    with run.loopback() as host:
        ip, workers = host.address if host else "127.0.0.1", []
        try:
            for _ in range(count):
                workers.append(run.spawn("zswarm", "bench.loader_peer:LoadingTrainer", host, ip=ip))
            call_all(workers[1:], "join", address=workers[0].call("join", address=None))
            yield workers
        finally:
            close_all(workers)


@scenario
def data_loader(run: Run) -> Iterator[Table]:
    """Training with zswarm.DataLoader beside torch's, and its ledger on a billion samples."""
    for peers, workers in ((2, 0), (1, 1)):
        yield _speed(run, peers, workers)
    yield _ledger(run)


def _speed(run: Run, peers: int, workers: int) -> Table:
    table = Table(f"{peers} × {workers} loader workers, batches of {_BATCH}", [])
    with _trainers(run, peers) as trainers:
        for name in (OURS, PLAIN):
            options = {"length": 2_000_000, "batch": _BATCH, "target": _TARGET, "workers": workers}
            for trainer in trainers:
                trainer.call("open", name=name, plain=name == PLAIN, **options)
        for turn in range(run.rounds(30) + 1):
            for name in (OURS, PLAIN)[:: 1 if turn % 2 else -1]:
                ends = call_all(trainers, "train", name=name, step=(turn + 1) * _WINDOW)
                if turn:
                    table.add(name, [min(end["rate"] for end in ends)], "samples/s")
    # A machine's speed drifts by more than the difference, so each window goes by its neighbour.
    ours, plain = (figure.samples for figure in map(table.find, (OURS, PLAIN)) if figure)
    ratio = statistics.median(a / b for a, b in zip(ours, plain, strict=True))
    table.targets.append(Target(f"{OURS} / {PLAIN}, turn by turn", ratio, at_least=0.95))
    return table


def _ledger(run: Run) -> Table:
    """Four peers of unequal batches. The ledger's size is read after each global step."""
    table, steps = Table("The ledger of 4 peers on a billion samples", []), 5 * run.rounds(30)
    with _trainers(run, 4) as trainers:
        for trainer, batch in zip(trainers, (32, 64, 128, 256), strict=True):
            options = {"length": 10**9, "batch": batch, "target": 2048, "workers": 0}
            trainer.call("open", name=OURS, plain=False, **options)
        for third, label in enumerate(("first third", "second third", "last third"), 1):
            end = call_all(trainers, "train", name=OURS, step=third * steps // 3)[0]
            table.add(label, end["ledger"], "bytes")
    table.note = f"{steps} global steps, with {end['samples']:,} samples."
    table.ratio("last third", "second third", at_most=1.25)
    return table

"""What checkpoints cost the trainers."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Iterator

from bench.harness import Run, scenario
from bench.processes import call_all, close_all
from bench.results import Table

WINDOW = 4  # global steps
KINDS = ("checkpoint_dir", "no checkpoint", "torch.save in the loop")  # the windows take turns

_PEERS, _BATCH = 2, 8


@scenario
def checkpoints(run: Run) -> Iterator[Table]:
    """Training with background checkpoints, beside none and beside torch.save."""
    cycle, turns = WINDOW * len(KINDS), run.rounds(10)
    with run.loopback() as host, tempfile.TemporaryDirectory() as root:
        actor, workers = "bench.checkpoint_peer:SavingTrainer", []
        try:
            for rank in range(_PEERS):
                ip, folder = host.address if host else "127.0.0.1", os.path.join(root, str(rank))
                place = {"rank": rank, "size": _PEERS, "ip": ip, "batch": _BATCH}
                workers.append(run.spawn("zswarm", actor, host, folder=folder, **place))
            call_all(workers[1:], "join", address=workers[0].call("join", address=None))
            options = {"target_batch_size": 2 * _PEERS * _BATCH, "checkpoint_every": cycle}
            call_all(workers, "start", save_at=2 * WINDOW, **options)
            logs = call_all(workers, "train", steps=cycle * (turns + 1))
            costs = call_all(workers, "costs")
        finally:
            close_all(workers)
    if any(len(cost["writer"]) != turns + 1 for cost in costs):
        raise AssertionError("a checkpoint was skipped")

    def reached(step: int) -> tuple[float, float]:
        firsts = [next(batch for batch in log if batch["step"] >= step) for log in logs]
        return max(batch["end"] for batch in firsts), firsts[0]["samples"]

    table = Table(
        f"{_PEERS} peers, each saving {costs[0]['bytes'] / 1e6:.0f} MB at the start of "
        f"{WINDOW} global steps",
        [],
    )
    for turn in range(turns):
        for index, kind in enumerate(KINDS):
            first = cycle * (turn + 1) + index * WINDOW - 1
            (began, before), (ended, after) = reached(first), reached(first + WINDOW)
            table.add(kind, [(after - before) / (ended - began)], "samples/s")
            if kind == KINDS[0]:
                shared = statistics.mean(cost["writer"][turn] for cost in costs)
                rate = (after - before) / (ended - began - shared)
                table.add("checkpoint_dir, less its writer's CPU time", [rate], "samples/s")
    for cost in costs:
        table.add("the trainer's pause for checkpoint_dir", cost["copy"], "s")
        table.add("the trainer's pause for torch.save", cost["blocking"], "s")
    table.note = "Both kinds end with fsync. The figure without CPU time assumes a core a peer."
    table.ratio(KINDS[0], KINDS[1])
    table.ratio("checkpoint_dir, less its writer's CPU time", KINDS[1], at_least=0.95)
    table.ratio(KINDS[2], KINDS[1])
    yield table

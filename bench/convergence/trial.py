"""One training run of four peers, of which one is killed and later replaced."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from bench.harness import Run
from bench.inputs import WrongResult
from bench.language_model import HEADS
from bench.language_peer import Group
from bench.netlab import Host
from bench.processes import WorkerError, call_all

PEERS, SYNC_EVERY = 4, 8
PARTS = 10  # of a run, after each of which the loss is measured
_KILLED_IN, _REPLACED_IN = 4, 5  # parts, from 0
_VERSION = 1  # of the stored results


@dataclass(frozen=True)
class Size:
    """`steps` are each peer's batches of `rows`."""

    width: int = 128
    layers: int = 1
    rows: int = 4
    steps: int = 800

    def __post_init__(self) -> None:
        if self.steps % (PARTS * SYNC_EVERY) or self.width % HEADS:
            raise ValueError(
                f"steps must be a multiple of {PARTS * SYNC_EVERY}, and width one of {HEADS}"
            )


@dataclass(frozen=True)
class Outcome:
    """Wire bytes are the kernel's count for all peers together, and 0 for a peer that is alone.

    Attributes:
        losses, wire_bytes: After each part. The bytes are a running total, without the download.
        download_bytes: What the joiner's start took.
        round_bytes: The tensor data that one peer sent in the last round.
    """

    losses: list[float]
    wire_bytes: list[int]
    download_bytes: int
    round_bytes: int
    weights: int


def stored_or_run(
    run: Run, folder: Path, size: Size, options: dict[str, Any], seed: int, alone: bool = False
) -> Outcome:
    """Train, unless `folder` has the outcome. `alone`: one peer takes the batches of all."""
    trial = {"version": _VERSION, **dataclasses.asdict(size), **options, "seed": seed}
    trial |= {"alone": True} if alone else {}
    path = folder / f"{xxhash.xxh3_64_hexdigest(json.dumps(trial, sort_keys=True).encode())}.json"
    if not path.exists():
        outcome = dataclasses.asdict((_train_alone if alone else train)(run, size, options, seed))
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps({"trial": trial, "outcome": outcome}))
        path.with_suffix(".part").replace(path)
    return Outcome(**json.loads(path.read_text())["outcome"])


def in_lockstep(run: Run, host: Host, size: Size, options: dict[str, Any], seed: int = 0) -> Group:
    """With so much patience a round waits for each peer's batch, so all methods get the same."""
    options = {**options, "patience": 60.0, "min_group_size": PEERS - 1, "steps": size.steps}
    if "sync_every" not in options:
        options["target_batch_size"] = size.rows  # the first batch to end calls the round
    trainer = {"width": size.width, "layers": size.layers, "batch": size.rows, "seed": seed}
    return Group(run, [host] * PEERS, trainer, options)


def train(run: Run, size: Size, options: dict[str, Any], seed: int) -> Outcome:
    """`options` go to `LanguageTrainer.start`."""
    local_steps = options.get("sync_every", 1)
    epochs = size.steps // PARTS // local_steps
    losses, totals, download, samples = [], [], 0, 0
    with run.lab() as lab, in_lockstep(run, host := lab.island(), size, options, seed) as group:
        workers, start = group.workers, host.traffic("lo").sent
        for part in range(PARTS):
            if part == _KILLED_IN:
                victim = workers.pop()
                victim.call("die_at", epoch=part * epochs, batch=local_steps // 2)
                victim.begin("train", steps=size.steps)
            elif part == _REPLACED_IN:
                with contextlib.suppress(WorkerError):
                    victim.finish()
                victim.kill()
                before = host.traffic("lo").sent
                group.add(PEERS - 1)
                download = host.traffic("lo").sent - before
            last = call_all(workers, "train", steps=(part + 1) * epochs)[0][-1]
            samples += len(workers) * epochs * local_steps * size.rows
            group.require_one_model()
            totals.append(host.traffic("lo").sent - start - download)
            losses.append(workers[0].call("held_out_loss"))
        weights, _ = workers[0].call("summary")
    # A round may begin before all have heard of a peer that has just started.
    if not math.isclose(last["samples"], samples, rel_tol=0.003):
        raise WrongResult(f"the run has {last['samples']} samples, and not {samples}")
    return Outcome(losses, totals, download, int(last["round_bytes"]), weights)


def _train_alone(run: Run, size: Size, options: dict[str, Any], seed: int) -> Outcome:
    """`Optimizer` does the same arithmetic with any number of peers, and this saves the rounds."""
    rows = PEERS * size.rows
    trainer = {"width": size.width, "layers": size.layers, "batch": rows, "seed": seed}
    options = {**options, "steps": size.steps, "target_batch_size": rows}
    with run.lab() as lab, Group(run, [lab.island()], trainer, options) as group:
        [worker] = group.workers
        for part in range(PARTS):
            worker.call("train", steps=(part + 1) * size.steps // PARTS)
        return Outcome([worker.call("held_out_loss")], [0], 0, 0, worker.call("summary")[0])

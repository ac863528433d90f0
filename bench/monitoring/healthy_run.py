"""Runs uneven trainers, and counts what the dashboard says of them."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import zswarm
from bench.monitoring.trainer import BATCH
from bench.processes import Launcher, Worker, call_all, close_all
from zswarm.dashboard.collector import OverviewCollector
from zswarm.dashboard.recorder import Recorder

EVALUATE_EVERY = 25  # global steps

_TARGET = 60 * BATCH


@dataclass
class Outcome:
    """Each counter holds looks. `problems` has the causes."""

    seconds: float = 0.0
    steps: int = 0  # that every trainer has reached
    lives: Counter[str] = field(default_factory=Counter)
    states: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def watch_healthy_run(
    launcher: Launcher, is_enough: Callable[[Outcome], bool], pace: float = 1.0
) -> Outcome:
    """Watch two runs, in which one batch in 30 takes ten times as long as the others.

    The three trainers of the first differ up to 40 times in speed. They stop together to evaluate,
    for longer than a run may otherwise stand still. The two of the second use DiLoCo, and stop to
    save. `pace` scales every time in them, and `peer_timeout` too.
    """
    outcome, timeout = Outcome(), 10.0 * pace
    evaluation = {"pause_every": EVALUATE_EVERY, "pause_seconds": 7 * timeout}
    saving = {"pause_every": 10, "pause_seconds": 2 * timeout, "pauses_in_eval_mode": False}
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(zswarm.Swarm(role="node", peer_timeout=timeout))
        collector = stack.enter_context(Recorder().watching(node))
        workers: list[Worker] = []
        stack.callback(close_all, workers)
        for batch_seconds in 0.05, 0.15, 2.0:
            workers.append(_spawn(launcher, node, f"uneven-{len(workers)}"))
            workers[-1].call("behave", batch_seconds=batch_seconds * pace, **evaluation)
        call_all(workers, "behave", slow_batches=1 / 30)
        call_all(workers, "open", run_id="large-batch", target_batch_size=_TARGET)
        for batch_seconds in 0.1, 0.4:
            workers.append(worker := _spawn(launcher, node, f"local-{len(workers)}"))
            worker.call("behave", batch_seconds=batch_seconds * pace, slow_batches=1 / 30, **saving)
            worker.call("open", method="DiLoCo", run_id="diloco", sync_every=20)
        call_all(workers, "start")
        began = time.monotonic()
        while not is_enough(outcome):
            time.sleep(0.5)
            _look(collector, outcome)
            outcome.steps = min(each["step"] for each in call_all(workers, "progress"))
            outcome.seconds = time.monotonic() - began
    return outcome


def _spawn(launcher: Launcher, node: zswarm.Swarm, name: str) -> Worker:
    swarm = {"initial_peers": node.address, "name": name, "peer_timeout": node.peer_timeout}
    return launcher.spawn("bench.monitoring.trainer:Trainer", **swarm)


def _look(collector: OverviewCollector, outcome: Outcome) -> None:
    overview = collector.overview()
    outcome.lives.update(f"{run.id} {run.life}" for run in overview.runs)
    outcome.states.update({peer.state for peer in overview.peers})
    outcome.warnings.update({f.kind for f in overview.findings if f.severity == "warning"})
    outcome.problems += (f.cause for f in overview.findings if f.severity == "problem")

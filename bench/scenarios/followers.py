"""What followers cost the trainers, and what they download."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

import numpy as np

from bench.harness import Run, scenario
from bench.processes import Worker, call_all, close_all
from bench.results import Table

_TRAINERS, _FOLLOWERS = 2, 8
_PAUSE = 0.5  # between two calls of update()
_WINDOW = 72  # global steps with followers, between two shorter ones without
_ALONE, _FOLLOWED = "no follower", f"{_FOLLOWERS} followers"
_LESS_CPU = f"{_FOLLOWED}, less the CPU time of following"


@scenario
def followers(run: Run) -> Iterator[Table]:
    """Training with eight followers that each ask twice a second, beside none."""
    table = _followed_run(run, batch=1, device_seconds=0.15, niceness=19)
    table.title += ", each batch also waits 150 ms"
    table.note = "The followers yield the CPU to the trainers, as if on other machines."
    table.ratio(_FOLLOWED, _ALONE, at_least=0.95)
    yield table

    table = _followed_run(run, batch=8, device_seconds=0.0, niceness=0)
    table.title += ", trainers that fill a core each"
    table.note = "The CPU time of following is the followers' and the trainers' for serving."
    table.ratio(_FOLLOWED, _ALONE)
    table.ratio(_LESS_CPU, _ALONE, at_least=0.95)
    yield table


def _followed_run(run: Run, batch: int, device_seconds: float, niceness: int) -> Table:
    """In the windows without followers, they are not even in the swarm."""
    table = Table(f"{_TRAINERS} trainers over TCP", [])
    kinds = ["FollowedTrainer"] * _TRAINERS + ["Evaluator"] * _FOLLOWERS
    workers: list[Worker] = []
    with run.loopback() as host:
        place = {"size": _TRAINERS, "ip": host.address if host else "127.0.0.1", "batch": batch}
        try:
            for rank, kind in enumerate(kinds):
                actor = f"bench.follower_peers:{kind}"
                workers.append(run.spawn("zswarm", actor, host, rank=rank, **place))
            trainers, evaluators = workers[:_TRAINERS], workers[_TRAINERS:]
            address = trainers[0].call("join", address=None)
            call_all(trainers[1:], "join", address=address)
            options = {"target_batch_size": _TRAINERS * batch, "patience": 60}
            call_all(trainers, "start", device_seconds=device_seconds, **options)
            step = 0

            def mark(steps: int, watchers: list[Worker]) -> np.ndarray:
                """After more steps: the time, the trainers' background CPU time, and `totals`."""
                nonlocal step
                call_all(trainers, "train", steps=(step := step + steps))
                now, background = time.monotonic(), sum(call_all(trainers, "background_cpu"))
                totals = np.sum([(0, 0), *call_all(watchers, "totals")], axis=0)
                return np.array([now, background, *totals])

            def alone() -> np.ndarray:
                began = mark(2, [])
                return (mark(_WINDOW // 3, []) - began) / (_WINDOW // 3)

            for _ in range(run.rounds(3)):
                before = alone()
                call_all(evaluators, "follow", address=address, pause=_PAUSE, niceness=niceness)
                # The window begins with an update, so it has no fewer than its share of them.
                began = mark(1, evaluators)
                while (latest := mark(1, evaluators))[3] == began[3]:
                    began = latest
                seconds, background, own, updates = (mark(_WINDOW - 1, evaluators) - began).tolist()
                call_all(evaluators, "leave")
                unfollowed, for_rounds, _, _ = ((before + alone()) / 2 * _WINDOW).tolist()
                serving = background - for_rounds
                table.add(_ALONE, [_WINDOW / unfollowed], "steps/s")
                table.add(_FOLLOWED, [_WINDOW / seconds], "steps/s")
                if not device_seconds:
                    shared = (own + serving) / len(os.sched_getaffinity(0))
                    table.add(_LESS_CPU, [_WINDOW / (seconds - shared)], "steps/s")
                table.add(
                    "a follower's new weights come every", [seconds * _FOLLOWERS / updates], "s"
                )
                table.add("the trainers' CPU time for one update", [serving / updates], "s")
        finally:
            close_all(workers)
    return table


@scenario
def differences(run: Run) -> Iterator[Table]:
    """The bytes that a follower of a bf16 model moves, beside the size of its weights."""
    size = run.floats(50_000_000)
    table = Table(f"A follower of {size / 1e6:g}M bf16 weights, TCP", [])
    table.add("the weights", [2 * size / 1e6], "MB")
    with run.loopback() as host:
        place = {"ip": host.address if host else "127.0.0.1", "size": size}
        actor = "bench.follower_peers:SparsePeer"
        workers = trainer, follower = [run.spawn("zswarm", actor, host, **place) for _ in range(2)]
        try:
            follower.call("join", address=trainer.call("join", address=None))
            table.add("first download", [follower.call("update")[0] / 1e6], "MB")
            for share in (0.001, 0.01, 0.1):
                for _ in range(run.rounds(3)):
                    changed, expected = trainer.call("step", share=share)
                    moved, found = follower.call("update")
                    if found != expected or abs(changed / share - 1) > 0.1:
                        raise AssertionError("the follower has other weights, or too few changed")
                    table.add(label := f"{100 * share:g}% changed", [moved / 1e6], "MB")
                table.ratio("the weights", label, **({"at_least": 20} if share == 0.01 else {}))
        finally:
            close_all(workers)
    table.note = "All bytes that the follower received or sent. Each result is checked by its hash."
    yield table

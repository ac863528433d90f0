"""One averager of the soak. It steps on every beat, checks its own tensors, and reports."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from bench.soak.reports import Reporter
from zswarm import Averager, NoGroupError, RoundError, Swarm

BEAT = 0.5  # seconds between rounds, on the machine's monotonic clock
STEP_TIMEOUT = 20.0
_HASTY_SHARE = 0.01  # of steps get a timeout that ends within their round
_SEEDS = 2**18

# Size, dtype, codec, and the largest error of a correct mean of values within ±1.
_TENSORS = {
    "plain": (450_000, torch.float32, "none", 1e-5),
    "half": (50_000, torch.bfloat16, "none", 2**-7),
    "lossy": (100_000, torch.float32, "int8", 2**-6),
}
_NOISE = torch.rand(_SEEDS + 450_000, generator=torch.Generator().manual_seed(0)) * 2 - 1


def inputs(seed: int) -> dict[str, Tensor]:
    """What a peer that gathers `seed` puts into a round. Do not write to these."""
    return {
        name: _NOISE[seed : seed + size].to(dtype) for name, (size, dtype, *_) in _TENSORS.items()
    }


def changed(tensors: Mapping[str, Tensor], seed: int) -> list[str]:
    return [name for name, given in inputs(seed).items() if not torch.equal(given, tensors[name])]


def not_the_mean(tensors: Mapping[str, Tensor], parts: list[tuple[int, float]]) -> list[str]:
    """The tensors that differ anywhere from the weighted mean of these seeds' inputs."""
    total = sum(weight for _, weight in parts)
    errors = {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()}
    for seed, weight in parts:
        for name, given in inputs(seed).items():
            errors[name].sub_(given, alpha=weight / total)
    return [name for name, error in errors.items() if not error.abs_().max() <= _TENSORS[name][3]]


def next_beat(now: float) -> float:
    return (now // BEAT + 1) * BEAT


class AveragingPeer:
    def __init__(self, reports: str, name: str, mode: str, seed: int, **options: Any) -> None:
        self._name, self._mode, self._rng = name, mode, random.Random(seed)
        self._reporter = Reporter(reports, name)
        self._tensors = {name: tensor.clone() for name, tensor in inputs(0).items()}
        self._round_seconds = 0.02
        threading.Thread(target=self._run, args=[options], daemon=True).start()

    def _run(self, options: dict[str, Any]) -> None:
        with self._reporter.reporting_a_crash():
            swarm = Swarm(name=self._name, client_mode=self._mode == "client", **options)
            averager = Averager(
                swarm,
                self._tensors,
                prefix="soak",
                matchmaking_time=2 * BEAT,
                compression=lambda name, size: _TENSORS[name][2],
                auxiliary=self._mode == "aux",
            )
            self._reporter.send("joined", id=swarm.peer_id, address=swarm.address)
            while True:
                self._step(averager)

    def _step(self, averager: Averager) -> None:
        rng = self._rng
        seed, weight = rng.randrange(_SEEDS), rng.choice([0.0, 0.5, 1.0, 1.0, 3.0, 8.0])
        hasty = rng.random() < _HASTY_SHARE
        timeout = rng.uniform(0, self._round_seconds) if hasty else STEP_TIMEOUT
        with averager.get_tensors() as tensors:
            for name, given in inputs(seed).items():
                tensors[name].copy_(given)
        time.sleep(max(0.0, next_beat(time.monotonic()) - time.monotonic()))
        began = time.monotonic()
        try:
            result = averager.step(weight=weight, gather=seed, timeout=timeout)
        except (NoGroupError, RoundError) as error:
            text = f"{type(error).__name__}: {error}"
            wrong = changed(self._tensors, seed)
            self._reporter.send("failed", began=began, error=text, hasty=hasty, wrong=wrong)
            return
        ended = time.monotonic()
        if result.seconds < BEAT / 2:
            self._round_seconds = result.seconds
        time.sleep(BEAT / 10)  # checking now would take the cores from those who still commit
        parts = [(result.gathered[peer], result.weights[peer]) for peer in result.contributors]
        averaged = self._mode != "aux" and any(weight for _, weight in parts)
        digest = xxhash.xxh3_64()
        for tensor in self._tensors.values():
            digest.update(tensor.view(torch.uint8).numpy().data)
        self._reporter.send(
            "committed",
            began=began,
            ended=ended,
            round=result.round_id,
            members=[[p, result.gathered[p], result.weights[p]] for p in result.peers],
            contributors=result.contributors,
            own=[seed, 0.0 if self._mode == "aux" else weight],
            digest=digest.hexdigest() if averaged else None,
            wrong=not_the_mean(self._tensors, parts) if averaged else changed(self._tensors, seed),
            setbacks=result.setbacks,
        )

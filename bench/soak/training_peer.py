"""One trainer of the soak: a script on zswarm's public API that reports each model it holds."""

from __future__ import annotations

import random
import signal
import time
from typing import Any

import torch
import xxhash
from torch import nn

from bench.soak.reports import Reporter
from zswarm import DiLoCo, Optimizer, Swarm

METHODS = ("Optimizer", "DiLoCo")
# These make the trainer hang for a while, when it next comes to that place.
HANG_SIGNALS = {"hang in step": signal.SIGUSR1, "hang in loop": signal.SIGUSR2}

_BATCH = 4
_BATCH_SECONDS = 0.1  # a sleep stands in for a real model's computation


class TrainingPeer:
    """`train` runs on the main thread, which is where Python handles signals."""

    def __init__(self, reports: str, name: str, method: str, seed: int, **options: Any) -> None:
        self._reporter, self._rng = Reporter(reports, name), random.Random(seed)
        self._method, self._swarm_options = method, {"name": name, **options}
        self._hang_at: int | None = None
        self._reported: tuple[str, str] | None = None
        torch.manual_seed(seed)
        self._model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))

    def train(self) -> None:
        with self._reporter.reporting_a_crash():
            self._join()
            while True:
                try:
                    while True:
                        self._step()
                except KeyboardInterrupt:
                    torch.set_grad_enabled(True)  # it may have come as a no_grad() block ended
                    self._report_model()

    def _join(self) -> None:
        self._swarm = swarm = Swarm(**self._swarm_options)
        inner = torch.optim.AdamW(self._model.parameters(), lr=1e-3)
        inner.register_step_pre_hook(lambda *_: self._hang_if_told("hang in step"))
        common = {"run_id": "soak", "batch_size_per_step": _BATCH, "model": self._model}
        if self._method == "Optimizer":
            self._opt: Any = Optimizer(swarm, inner, target_batch_size=8 * _BATCH, **common)
        else:
            overlap = self._rng.choice([0, 1])  # peers may differ in this
            self._opt = DiLoCo(
                swarm, inner, sync_every=4, fragments=2, overlap_steps=overlap, **common
            )
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        signal.signal(signal.SIGTERM, self._leave)
        for number in HANG_SIGNALS.values():
            signal.signal(number, lambda number, _: setattr(self, "_hang_at", number))
        self._reporter.send("joined", address=swarm.address)

    def _step(self) -> None:
        self._hang_if_told("hang in loop")
        x = torch.randn(_BATCH, 16)
        self._opt.zero_grad()
        nn.functional.mse_loss(self._model(x), x[:, :1] * x[:, 1:2]).backward()
        time.sleep(self._rng.uniform(0.8, 1.2) * _BATCH_SECONDS)
        self._reporter.send("stepping")
        self._opt.step()
        self._report_model()

    def _hang_if_told(self, place: str) -> None:
        if self._hang_at == HANG_SIGNALS[place]:
            self._hang_at = None
            time.sleep(self._rng.uniform(0.5, 4) * self._swarm.peer_timeout)
            self._reporter.send("resumed")

    def _leave(self, *_: object) -> None:
        self._opt.close()
        self._report_model()
        self._swarm.close()
        self._reporter.send("left")
        while True:  # until the supervisor, which now expects it, ends this process
            signal.pause()

    def _report_model(self) -> None:
        state, last_round = self._opt.state_dict()["zswarm"], self._opt.last_round
        weights = state["outer"]["anchor"] if self._method == "DiLoCo" else state["parameters"]
        digest = xxhash.xxh3_64(b"".join(w.numpy().tobytes() for w in weights.values())).hexdigest()
        if (model := (state["history"]["head"], digest)) != self._reported:
            self._reporter.send(
                "model",
                head=model[0],
                digest=digest,
                epoch=self._opt.local_epoch,
                samples=self._opt.total_samples,
                contributors=sum(map(bool, last_round.weights.values())) if last_round else 0,
            )
            self._reported = model

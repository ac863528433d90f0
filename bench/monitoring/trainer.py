"""A training script in a process of its own, whose habits can be changed while it runs."""

from __future__ import annotations

import logging
import random
import threading
import time
import traceback
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import zswarm

BATCH = 8


@dataclass(frozen=True)
class Habits:
    """How the script behaves. Sleeping stands in for computation."""

    batch_seconds: float = 0.02
    slow_batches: float = 0.0  # the share of batches that take ten times as long
    pause_every: int = 0  # global steps
    pause_seconds: float = 0.0
    pauses_in_eval_mode: bool = True
    gradient_factor: float = 1.0
    reports: dict[str, float] = field(default_factory=dict)  # beside the loss, or in its place
    blocked: bool = False


class Trainer:
    """Fits a linear model. The loop runs on a thread, so that the process takes orders."""

    def __init__(self, version: str | None = None, **swarm: Any) -> None:
        logging.getLogger("zswarm").setLevel(logging.ERROR)
        if version is not None:
            zswarm.runtime.status_report.__version__ = version
        self._swarm, self._habits = zswarm.Swarm(**swarm), Habits()
        self._stop, self._crash = threading.Event(), None
        self._thread: threading.Thread | None = None

    def open(self, method: str = "Optimizer", width: int = 2, **options: Any) -> None:
        torch.manual_seed(0)
        self._model = torch.nn.Linear(32, width)
        self._truth = torch.randn(32, width)
        torch.manual_seed(self._swarm.seed)
        inner = torch.optim.SGD(self._model.parameters(), lr=0.01)
        self._opt = getattr(zswarm, method)(self._swarm, inner, model=self._model, **options)

    def behave(self, **habits: Any) -> None:
        self._habits = replace(self._habits, **habits)

    def start(self, samples: int = 0, epochs: int | None = None) -> None:
        """Train until the run ends, and then close. With `samples`, on a dataset of so many."""
        self._thread = threading.Thread(target=self._train, args=(samples, epochs), daemon=True)
        self._thread.start()

    def progress(self) -> dict[str, Any]:
        assert self._crash is None, self._crash
        opt = self._opt
        return {"step": opt.local_epoch, "samples": opt.total_samples, "finished": opt.finished}

    def close(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join(30)
        self._swarm.close()

    def _train(self, samples: int, epochs: int | None) -> None:
        opt = self._opt
        batches = iter(lambda: None if opt.finished else range(BATCH), None)
        try:
            if samples:
                batches = zswarm.DataLoader(opt, range(samples), BATCH, epochs=epochs)
            for batch in batches:
                while self._habits.blocked and not self._stop.wait(0.05):
                    pass
                if self._stop.is_set():
                    break
                self._step(len(batch), self._habits)
            self._swarm.close()
        except BaseException:
            self._crash = traceback.format_exc()

    def _step(self, size: int, habits: Habits) -> None:
        x = torch.randn(size, 32)
        y = x @ self._truth + 0.3 * torch.randn(size, self._truth.shape[1])
        loss = torch.nn.functional.mse_loss(self._model(x), y)
        (habits.gradient_factor * loss).backward()
        time.sleep(habits.batch_seconds * (10 if random.random() < habits.slow_batches else 1))
        self._opt.step(batch_size=size)
        self._opt.zero_grad()
        self._opt.report(**{"loss": loss, **habits.reports})
        if habits.pause_every and self._opt.every(habits.pause_every):
            self._model.train(not habits.pauses_in_eval_mode)
            self._stop.wait(habits.pause_seconds)
            self._model.train()

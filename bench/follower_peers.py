"""Followers, and the trainers that they follow. These actors run in worker processes."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import torch

import zswarm
from bench.training_peers import Trainer, ZswarmTrainer
from zswarm.optim.state.tensor_views import fingerprint

_TIMEOUT = 60.0


class FollowedTrainer(ZswarmTrainer):
    def start(self, device_seconds: float, **options: Any) -> None:
        """Each batch also sleeps for `device_seconds`, as if it waited for an accelerator."""
        self._device_seconds = device_seconds
        super().start(model=self.model, **options)

    def loss(self, model: torch.nn.Module) -> torch.Tensor:
        time.sleep(self._device_seconds)
        return super().loss(model)

    def background_cpu(self) -> float:
        """The CPU time of all threads but the one that trains."""
        return time.process_time() - time.thread_time()


class Evaluator(Trainer):
    """Between `follow` and `leave` it is in the swarm, and calls update() at a steady rate."""

    def follow(self, address: str, pause: float, niceness: int) -> None:
        os.setpriority(os.PRIO_PROCESS, 0, niceness)  # which the swarm's threads inherit
        swarm = zswarm.Swarm(address, listen=f"{self.ip}:0", shared_memory=False)
        self.cleanup.enter_context(swarm)
        follower, stop = zswarm.Follower(swarm, self.model, run_id="bench"), threading.Event()
        follower.update(_TIMEOUT)
        self._updates = 0
        self._failure: Exception | None = None

        def evaluate() -> None:
            try:
                while not stop.wait(pause):
                    self._updates += follower.update()
            except Exception as error:
                self._failure = error

        thread = threading.Thread(target=evaluate, daemon=True)
        thread.start()
        self.cleanup.callback(thread.join)
        self.cleanup.callback(stop.set)

    def totals(self) -> tuple[float, int]:
        """The CPU time of this process, and the updates that changed its model."""
        if self._failure is not None:
            raise self._failure
        return time.process_time(), self._updates

    def leave(self) -> None:
        self.cleanup.close()


class SparsePeer:
    """A bf16 model whose trainer changes a random share of the weights in each step."""

    def __init__(self, ip: str, size: int) -> None:
        self._ip = ip
        self.model = torch.nn.ParameterList(torch.randn(size // 20).bfloat16() for _ in range(20))

    def join(self, address: str | None) -> str | None:
        self.swarm = zswarm.Swarm(address or (), listen=f"{self._ip}:0", shared_memory=False)
        if address is None:
            sgd, model = torch.optim.SGD(self.model.parameters(), lr=0.25), self.model
            self.opt = zswarm.Optimizer(
                self.swarm, sgd, model=model, run_id="bench", target_batch_size=1
            )
        else:
            self.follower = zswarm.Follower(self.swarm, self.model, run_id="bench")
        return self.swarm.address

    def step(self, share: float) -> tuple[float, str]:
        """The share of the weights that did change, and their hash."""
        before = [weights.detach().clone() for weights in self.model]
        for weights in self.model:
            weights.grad = (torch.rand(weights.shape) < share).to(weights.dtype)
        self.opt.step(batch_size=1)
        changed = sum(int((old != new).sum()) for old, new in zip(before, self.model, strict=True))
        return changed / sum(map(len, before)), fingerprint(self.model)

    def update(self) -> tuple[int, str]:
        """The bytes that this peer received and sent for the next weights, and their hash."""
        before = self.swarm.stats()
        while not self.follower.update(_TIMEOUT):
            time.sleep(0.01)
        after = self.swarm.stats()
        moved = sum(after[key] - before[key] for key in ("bytes_received", "bytes_sent"))
        return moved, fingerprint(self.model)

    def close(self) -> None:
        self.swarm.close()

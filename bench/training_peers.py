"""One trainer of each system behind the same methods. These actors run in worker processes."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

import torch
from torch import nn

from bench.peers import gloo_rendezvous, start_gloo, start_hivemind_dht

WIDTH, LAYERS, LENGTH, ALPHABET = 256, 4, 64, 256

_TIMEOUT = 60.0


class Trainer:
    """The calls come in this order: join, start, train, summary, close."""

    opt: Any

    def __init__(self, rank: int, size: int, ip: str, batch: int, device: str = "cpu") -> None:
        self.rank, self.size, self.ip, self.batch = rank, size, ip, batch
        self.device = torch.device(device)
        if device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.manual_seed(0)
        self.model = self.make_model().to(self.device)
        self.adam = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.cleanup = contextlib.ExitStack()
        torch.manual_seed(1 + rank)
        self._first = self._weights()

    def make_model(self) -> nn.Module:
        layers = [
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        ]
        return nn.Sequential(nn.Embedding(ALPHABET, WIDTH), *layers, nn.Linear(WIDTH, ALPHABET))

    def loss(self, model: nn.Module) -> torch.Tensor:
        tokens = torch.randint(ALPHABET, (self.batch, LENGTH), device=self.device)
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    def train(self, steps: int) -> list[dict[str, float]]:
        """Train until this global step, and return a record of each batch."""
        records = []
        while self.opt.local_epoch < steps:
            self.opt.zero_grad()
            self.loss(self.model).backward()
            start = time.monotonic()
            self.opt.step()
            end = time.monotonic()
            record = {"step": self.opt.local_epoch, "end": end, "inside": end - start}
            records.append(record | self.extras())
        return records

    def extras(self) -> dict[str, float]:
        return {}

    def summary(self) -> tuple[int, list[float]]:
        """The number of weights, and how far a sample of them has moved."""
        return len(self._first), (self._weights() - self._first)[::997].tolist()

    def _weights(self) -> torch.Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def close(self) -> None:
        self.cleanup.close()


class ZswarmTrainer(Trainer):
    def join(self, address: str | None, **options: Any) -> str | None:
        import zswarm

        swarm = zswarm.Swarm(address or (), listen=f"{self.ip}:0", shared_memory=False, **options)
        self.swarm = self.cleanup.enter_context(swarm)
        return swarm.address

    def start(self, **options: Any) -> None:
        import zswarm

        self.swarm.wait_for_peers(self.size - 1, timeout=_TIMEOUT)
        kind: Any = zswarm.DiLoCo if "sync_every" in options else zswarm.Optimizer
        kind = zswarm.SparseLoCo if "density" in options else kind
        options = {"batch_size_per_step": self.batch, "min_group_size": self.size} | options
        self.opt = kind(self.swarm, self.adam, run_id="bench", timeout=_TIMEOUT, **options)
        self._adam_began = self._adam_seconds = 0.0
        self.adam.register_step_pre_hook(self._before_adam)
        self.adam.register_step_post_hook(self._after_adam)

    def _before_adam(self, *_: object) -> None:
        self._adam_began = time.monotonic()

    def _after_adam(self, *_: object) -> None:
        self._adam_seconds += time.monotonic() - self._adam_began

    def extras(self) -> dict[str, float]:
        seconds, self._adam_seconds = self._adam_seconds, 0.0
        return {"adam": seconds, "samples": self.opt.total_samples}

    def summary(self) -> tuple[int, list[float]]:
        with getattr(self.opt, "global_weights", contextlib.nullcontext)():
            return super().summary()


class HivemindTrainer(Trainer):
    def join(self, address: list[str] | None) -> list[str]:
        self.dht = start_hivemind_dht(address, self.ip)
        self.cleanup.callback(self.dht.shutdown)
        return [str(address) for address in self.dht.get_visible_maddrs()]

    def start(self, target_batch_size: int) -> None:
        import hivemind
        from hivemind.optim.grad_averager import GradientAverager

        # Its defaults suit global steps of a minute. These let a group close once it is full,
        # have the peers hear of each other's progress in time, and spare it a second round a step.
        group = {"target_group_size": self.size}
        refresh = dict.fromkeys(["min_refresh_period", "default_refresh_period"], 0.1)
        self.opt = hivemind.Optimizer(
            dht=self.dht,
            run_id="bench",
            optimizer=self.adam,
            target_batch_size=target_batch_size,
            batch_size_per_step=self.batch,
            matchmaking_time=5.0,
            averaging_timeout=_TIMEOUT,
            average_state_every=10**6,
            grad_averager_factory=functools.partial(GradientAverager, **group),
            averager_opts=group,
            tracker_opts=refresh | {"max_refresh_period": 0.5},
        )
        self.cleanup.callback(self.opt.shutdown)
        # A peer that has not heard of the others would step on its own gradient, and they hear
        # of it only after its first batch.
        self.loss(self.model).backward()
        self.opt.step()
        deadline = time.monotonic() + _TIMEOUT
        while self.opt.tracker.global_progress.num_peers < self.size:
            if time.monotonic() > deadline:
                raise TimeoutError("hivemind's peers did not find each other")
            time.sleep(0.05)
        self.opt.tracker.performance_ema.reset_timer()


class GlooTrainer(Trainer):
    backend = "gloo"

    def join(self, address: str | None) -> str:
        self.address = address or gloo_rendezvous(self.cleanup)
        return self.address

    def start(self, target_batch_size: int) -> None:
        start_gloo(self.address, self.ip, self.rank, self.size, self.backend)
        self.cleanup.callback(torch.distributed.destroy_process_group)
        self.ddp = nn.parallel.DistributedDataParallel(self.model, gradient_as_bucket_view=True)
        self.batches = target_batch_size // (self.batch * self.size)

    def train(self, steps: int) -> list[dict[str, float]]:
        records = []
        for step in range(steps):
            self.adam.zero_grad()
            for _ in range(self.batches - 1):
                with self.ddp.no_sync():
                    (self.loss(self.ddp) / self.batches).backward()
                records.append({"step": step, "end": time.monotonic()})
            (self.loss(self.ddp) / self.batches).backward()
            self.adam.step()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            records.append({"step": step + 1, "end": time.monotonic()})
        return records


class NcclTrainer(GlooTrainer):
    backend = "nccl"

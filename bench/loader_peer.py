"""A trainer that takes its batches from zswarm's loader or from torch's. It runs in a worker."""

from __future__ import annotations

import time
from typing import Any

import msgspec
import psutil
import torch
from torch import nn

import zswarm

FEATURES, CLASSES = 784, 10


class Images(torch.utils.data.Dataset):
    """Any length, from a small store. An item costs an index and a conversion, as MNIST's does."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._pixels = torch.randint(256, (4096, FEATURES), dtype=torch.uint8)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._pixels[index % len(self._pixels)] / 255, index % CLASSES


class LoadingTrainer:
    """It has a run for each loader. The calls come in this order: join, open, train, close."""

    def __init__(self, ip: str) -> None:
        self._ip = ip
        self._runs: dict[str, tuple[nn.Module, zswarm.Optimizer, Any]] = {}

    def join(self, address: str | None) -> str | None:
        self._swarm = zswarm.Swarm(address or (), listen=f"{self._ip}:0", insecure=True)
        return self._swarm.address

    def open(
        self, name: str, plain: bool, length: int, batch: int, target: int, workers: int
    ) -> None:
        model = nn.Sequential(nn.Linear(FEATURES, 512), nn.ReLU(), nn.Linear(512, CLASSES))
        opt = zswarm.Optimizer(
            self._swarm,
            torch.optim.AdamW(model.parameters()),
            run_id=name,
            target_batch_size=target,
            batch_size_per_step=batch,
            model=model,
        )
        data = Images(length)
        if plain:
            loader = torch.utils.data.DataLoader(data, batch, shuffle=True, num_workers=workers)
        else:
            loader = zswarm.DataLoader(opt, data, batch, epochs=2, num_workers=workers)
        self._runs[name] = model, opt, iter(loader)

    def train(self, name: str, step: int) -> dict[str, Any]:
        """Train until this global step. Returns the samples a second, and the ledger's sizes."""
        model, opt, batches = self._runs[name]
        began, before, sizes = time.monotonic(), opt.total_samples, {}
        for x, y in batches if opt.local_epoch < step else ():
            opt.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
            if opt.every(1):
                sizes[opt.local_epoch] = opt.feed.ledger
            if opt.local_epoch >= step:
                break
        return {
            "rate": (opt.total_samples - before) / (time.monotonic() - began),
            "samples": opt.total_samples,
            "ledger": [len(msgspec.msgpack.encode(ledger)) for ledger in sizes.values()],
            "memory": psutil.Process().memory_info().rss,
        }

    def close(self) -> None:
        self._runs.clear()
        self._swarm.close()

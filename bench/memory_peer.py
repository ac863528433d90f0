"""The trainer of the `memory` scenario: many weights and hardly any activations, in a worker."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import xxhash
from torch import nn

import zswarm

_LAYERS = 25
_PATIENCE = 120.0  # so that every step waits for every peer's batch


class MemoryPeer:
    """The calls come in this order: build, then train_alone or wrap and train, then close."""

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()
        torch.optim.AdamW([nn.Parameter(torch.ones(1))]).step()  # its imports are not measured

    def build(self, size: int) -> None:
        self.width = round((size / _LAYERS) ** 0.5)
        layers = [nn.Linear(self.width, self.width, bias=False) for _ in range(_LAYERS)]
        self.model = nn.Sequential(*layers)
        self.opt: Any = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def train_alone(self, steps: int) -> int:
        """Returns the number of parameters."""
        for _ in range(steps):
            self._batch()
        return sum(p.numel() for p in self.model.parameters())

    def wrap(self, address: str | None, shares: bool) -> str | None:
        swarm = zswarm.Swarm(address or (), listen="127.0.0.1:0", shared_memory=False)
        self.cleanup.enter_context(swarm)
        torch.manual_seed(swarm.seed)
        self.opt = zswarm.Optimizer(
            swarm,
            self.opt,
            run_id="bench",
            target_batch_size=2,
            batch_size_per_step=1,
            model=self.model,
            min_group_size=2,
            patience=_PATIENCE,
            allow_state_sharing=shares,
        )
        return swarm.address

    def train(self, contributors: int, steps: int) -> str:
        """Take `steps` global steps with so many contributors. Returns a hash of the weights."""
        while steps:
            before = self.opt.local_epoch
            self._batch()
            if self.opt.local_epoch > before and (result := self.opt.last_round) is not None:
                steps -= sum(weight > 0 for weight in result.weights.values()) == contributors
        weights = (p.detach().numpy().data for p in self.model.parameters())
        return "".join(map(xxhash.xxh3_64_hexdigest, weights))

    def _batch(self) -> None:
        self.opt.zero_grad()
        outputs = [layer(torch.randn(1, self.width)) for layer in self.model]
        torch.cat(outputs).square().mean().backward()
        self.opt.step()

    def close(self) -> None:
        self.cleanup.close()

"""A zswarm peer that trains `LanguageModel`, and a group of them. Peers run in worker processes."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from bench.harness import Run
from bench.inputs import WrongResult
from bench.language_model import LanguageModel, Text
from bench.netlab import Host
from bench.processes import Worker, call_all, close_all
from bench.training_peers import ZswarmTrainer

_SLOW_IMPORTS = ("torch._dynamo", "zswarm.optim.optimizer")


class LanguageTrainer(ZswarmTrainer):
    """Its batches depend only on the seed, its rank and their place in the run."""

    def __init__(self, width: int, layers: int, seed: int = 0, **place: Any) -> None:
        self._shape, self._seed, self._text = (width, layers), seed, Text()
        self._epoch = self._batches = 0  # the batches that it has begun in that global step
        self._pause = 0.0
        self._dies_at: tuple[int, int] | None = None
        super().__init__(**place)

    def make_model(self) -> nn.Module:
        torch.manual_seed(self._seed)
        return LanguageModel(*self._shape)

    def start(self, lr: float = 1e-3, beta1: float = 0.9, steps: int = 0, **options: Any) -> None:
        """With `steps`, the rate rises for a twentieth of them, and then falls to 0."""
        torch.set_flush_denormal(True)
        self.adam = torch.optim.AdamW(
            self.model.parameters(), lr, (beta1, 0.95), weight_decay=0.1, fused=True
        )
        if steps:
            options["scheduler"] = torch.optim.lr_scheduler.LambdaLR(
                self.adam, lambda step: min(20 * (step + 1), (steps - step) / 0.95) / steps
            )
        if "sync_every" in options:
            super().start(model=self.model, **options)
            # After the hook that starts Adam's clock: clipping is the script's work, not a wait.
            self.adam.register_step_pre_hook(self._clip)
        else:
            super().start(model=self.model, max_grad_norm=1.0, **options)

    def _clip(self, *_: object) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def slow_down(self, seconds: float) -> None:
        """Make each batch take that much longer."""
        self._pause = seconds

    def die_at(self, epoch: int, batch: int) -> None:
        self._dies_at = (epoch, batch)

    def loss(self, model: nn.Module) -> Tensor:
        if self._epoch != self.opt.local_epoch:
            self._epoch, self._batches = self.opt.local_epoch, 0
        if self._dies_at == (self._epoch, self._batches):
            os.kill(os.getpid(), signal.SIGKILL)
        rows = self._text.batch(self.batch, self._seed, self.rank, self._epoch, self._batches)
        self._batches += 1
        if self._pause:
            time.sleep(self._pause)
        return model(rows)

    def extras(self) -> dict[str, float]:
        last = self.opt.last_round
        return super().extras() | {
            "began_at": self._epoch,
            "accepted": self.opt.last_step.accepted,
            "round_seconds": last.seconds if last else 0.0,
            "round_bytes": last.bytes_sent if last else 0,
        }

    def held_out_loss(self) -> float:
        with self._agreed_weights(), torch.no_grad():
            losses = [self.model(rows) for rows in self._text.held_out.split(16)]
        return torch.stack(losses).mean().item()

    def digest(self) -> tuple[int, str]:
        with self._agreed_weights():
            return self.opt.local_epoch, xxhash.xxh3_128_hexdigest(self._weights().numpy())

    def _agreed_weights(self) -> contextlib.AbstractContextManager[None]:
        return getattr(self.opt, "global_weights", contextlib.nullcontext)()


class Group(contextlib.AbstractContextManager["Group"]):
    """One `LanguageTrainer` on each host, in a swarm with a secret.

    `trainer` has the arguments of each one's constructor, and `options` those of its `start`.
    """

    def __init__(
        self, run: Run, hosts: Sequence[Host], trainer: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._run, self._hosts, self._trainer, self._options = run, hosts, trainer, options
        self._address: str | None = None
        self.workers: list[Worker] = []

    def __enter__(self) -> Group:
        with contextlib.ExitStack() as stack:
            stack.callback(close_all, self.workers)
            for rank in range(len(self._hosts)):
                self._join(rank)
            self.workers[0].call("start", **self._options)  # so that all download one state
            call_all(self.workers[1:], "start", **self._options)
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        close_all(self.workers)

    def add(self, rank: int) -> None:
        """Start a peer that downloads the run's state."""
        self._join(rank).call("start", **self._options)

    def require_one_model(self) -> None:
        """Raise if two peers at the same step hold different bits."""
        digests = set(call_all(self.workers, "digest"))
        if len(digests) != len(dict(digests)):
            raise WrongResult(f"the peers hold different weights: {digests}")

    def _join(self, rank: int) -> Worker:
        run, host = self._run, self._hosts[rank]
        place = {"rank": rank, "size": len(self._hosts), "ip": host.address}
        actor = "bench.language_peer:LanguageTrainer"
        worker = run.spawn("zswarm", actor, host, _SLOW_IMPORTS, **place, **self._trainer)
        self.workers.append(worker)
        address = worker.call("join", address=self._address, secret=run.secret)
        self._address = self._address or address
        return worker

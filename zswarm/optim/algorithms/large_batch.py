"""Large-batch training: gradients gather until the swarm has a global batch."""

from __future__ import annotations

import logging
import struct
from typing import Any

import torch
import xxhash
from torch import Tensor

from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.state import tensor_views, weight_probe
from zswarm.optim.state.flat_buffer import (
    FlatBuffer,
    buffer_slot,
    parameter_slot,
    read_buffers,
    write_buffers,
)
from zswarm.optim.state.hyperparameters import read_hyper, write_hyper
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training.events import ModelState
from zswarm.protocol.training.step_due import GlobalBatch
from zswarm.protocol.training.tasks import Update
from zswarm.wire.training import History, RoundMetadata

logger = logging.getLogger("zswarm.optim")

DRIFT_TOLERANCE = 1e-4

_SKETCH_SIZE = 256


class LargeBatch(Algorithm):
    """The round buffer holds the running mean, so a round needs no pass to divide or to copy it."""

    kind = "optimizer"
    needs_batch_size = True

    def __init__(
        self, replica: Replica, target: int, max_grad_norm: float | None, device: torch.device
    ) -> None:
        super().__init__(replica)
        self._max_grad_norm = max_grad_norm
        slots = [
            *map(parameter_slot, replica.names, replica.weights()),
            *map(buffer_slot, replica.buffer_names, replica.buffers()),
        ]
        self._buffer = FlatBuffer(slots, device)
        self.buffers = [self._buffer]
        self._count = len(replica.parameters)
        self._samples = 0
        self._used = [False] * self._count  # the other slots hold leftovers, which stand for 0
        coarsest = max(torch.finfo(weights.dtype).eps for weights in replica.weights())
        self.rule = GlobalBatch(target, drift_tolerance=max(DRIFT_TOLERANCE, coarsest / 2))

    def settings(self) -> dict[str, object]:
        return {"target_batch_size": self.rule.target, "max_grad_norm": self._max_grad_norm}

    def model_state(self) -> ModelState:
        return ModelState(self.replica.history, (self._samples,))

    def clipping_advice(self, max_norm: float) -> str:
        return (
            "which would clip each local batch and not the global gradient. Set it to 0, and pass "
            f"max_grad_norm={max_norm:g} to zswarm.Optimizer."
        )

    def take_batch(self, gradients: list[Tensor | None], size: int) -> None:
        share = size / (self._samples + size)
        views, used = self._buffer.views, self._used
        for index, grad in enumerate(gradients):
            mean = views[index]
            if grad is None:
                if used[index]:
                    mean.mul_(1 - share)
            elif used[index]:
                mean.lerp_(grad.to(mean), share)
            else:
                used[index] = True
                mean.copy_(grad)
                if share != 1:
                    mean.mul_(share)
        self._samples += size

    def stage(self, tip: History, contribute: bool, training_goes_on: bool) -> RoundMetadata:
        replica, views = self.replica, self._buffer.views
        means = views[: self._count]
        read_buffers(replica.buffers(), views[self._count :])
        if not contribute:
            return RoundMetadata()
        if tip.drifted:  # this round averages the weights themselves, each peer's alike
            for mean, weights in zip(means, replica.weights(), strict=True):
                mean.copy_(weights)
            return RoundMetadata(samples=1)
        for mean, used in zip(means, self._used, strict=True):
            if not used and self._samples:
                mean.zero_()
        probe = b""
        sketch = 0
        if tip.step % weight_probe.PROBE_EVERY == 0:
            probe = weight_probe.probe(replica.weights())
            values = tensor_views.sample(means, _SKETCH_SIZE) if self._samples else []
            if any(values):
                sketch = xxhash.xxh3_64_intdigest(struct.pack(f"{len(values)}d", *values)) >> 8
        mask = sum(1 << index for index, used in enumerate(self._used) if used)
        return RoundMetadata(
            samples=self._samples,
            used=mask.to_bytes((self._count + 7) // 8, "little"),
            hyper=read_hyper(replica.optimizer.param_groups),
            probe=probe,
            sketch=sketch,
        )

    def commit(self) -> None:
        self.discard()

    def apply(self, update: Update, flats: list[Tensor] | None, receipt: Any) -> None:
        replica = self.replica
        self.discard()
        views = self._buffer.views_of(flats)
        write_buffers(replica.buffers(), views[self._count :])
        if update.parent.drifted:
            logger.info("the peers' weights had drifted apart, and are averaged")
            for weights, mean in zip(replica.weights(), views, strict=False):
                weights.copy_(mean)
            return
        write_hyper(replica.optimizer.param_groups, update.metadata.hyper)
        mask = int.from_bytes(update.metadata.used, "little")
        own = [p.grad for p in replica.listed]
        try:
            given = {
                id(p): _as_gradient(p, views[index])
                for index, p in enumerate(replica.parameters)
                if mask >> index & 1
            }
            for p in replica.listed:
                p.grad = given.get(id(p))
            if self._max_grad_norm is not None and given:
                torch.nn.utils.clip_grad_norm_(replica.parameters, self._max_grad_norm)
            replica.optimizer.step()
        finally:
            for p, grad in zip(replica.listed, own, strict=True):
                p.grad = grad
        replica.schedule.step()

    def discard(self) -> None:
        self._samples = 0
        self._used = [False] * self._count

    def adopt_weights(self) -> None:
        """The model is all the state that there is."""


def _as_gradient(parameter: Tensor, mean: Tensor) -> Tensor:
    """The global gradient in the parameter's dtype, device and layout, uncopied if it has them."""
    if parameter.is_complex():
        mean = torch.view_as_complex(mean)
    part = tensor_views.local(parameter) if tensor_views.is_sharded(parameter) else parameter
    if mean.dtype == part.dtype and mean.device == part.device and part.is_contiguous():
        return tensor_views.shaped_like(parameter, mean)
    # The batch's own gradient is spent, and using its memory spares the device a second set.
    grad = parameter.grad
    if grad is None or grad.is_sparse:
        grad = torch.empty_like(parameter)
    tensor_views.local(grad).copy_(mean)
    return grad

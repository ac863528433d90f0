"""Large-batch training: gradients gather until the swarm has a global batch."""

from __future__ import annotations

import contextlib
import logging
import struct
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.algorithms.device_mean import DeviceMean, Home
from zswarm.optim.algorithms.late_checks import LateChecks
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
    """The round buffer holds the running mean, so a round needs no pass to divide or to copy it.

    For a model on a device, `DeviceMean` does the arithmetic.
    """

    kind = "optimizer"
    needs_batch_size = True

    def __init__(
        self, replica: Replica, target: int, max_grad_norm: float | None, home: Home
    ) -> None:
        super().__init__(replica)
        self._max_grad_norm = max_grad_norm
        slots = [
            *map(parameter_slot, replica.names, replica.weights()),
            *map(buffer_slot, replica.buffer_names, replica.buffers()),
        ]
        self._buffer = FlatBuffer(slots)
        self.buffers = [self._buffer]
        self._count = len(replica.parameters)
        self._samples = 0
        self._used = [False] * self._count  # the other slots hold leftovers, which stand for 0
        self._home = home
        self._device_mean: DeviceMean | None = None
        self._mean_is_for: list[torch.device] = []
        # The size and the number of each batch, and the parameters that it used
        self._unchecked: LateChecks[tuple[int, int, list[bool]]] = LateChecks()
        if (mean := self._mean_on_device()) is not None:
            mean.prepare()
        coarsest = max(torch.finfo(weights.dtype).eps for weights in replica.weights())
        self.rule = GlobalBatch(target, drift_tolerance=max(DRIFT_TOLERANCE, coarsest / 2))

    def settings(self) -> dict[str, object]:
        return {"target_batch_size": self.rule.target, "max_grad_norm": self._max_grad_norm}

    def model_state(self) -> ModelState:
        return ModelState(self.replica.history, (self._samples,), 0, self._report_bad_batches())

    def clipping_advice(self, max_norm: float) -> str:
        return (
            "which would clip each local batch and not the global gradient. Set it to 0, and pass "
            f"max_grad_norm={max_norm:g} to zswarm.Optimizer."
        )

    def take_batch(self, gradients: list[Tensor | None], size: int, number: int) -> None:
        if (on_device := self._mean_on_device()) is None:
            self._add_on_host(gradients, size)
        else:
            given, bad = [grad is not None for grad in gradients], None
            if self._checks_late:
                bad = self._unchecked.start((size, number, given), gradients)
            else:
                self._mark_used(given)
            on_device.add(gradients, size, self._samples, bad)
        self._samples += size

    def _add_on_host(self, gradients: list[Tensor | None], size: int) -> None:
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

    def _mark_used(self, given: list[bool]) -> None:
        self._used = [was or now for was, now in zip(self._used, given, strict=True)]

    def _mean_on_device(self) -> DeviceMean | None:
        """None if the model is on the host. Batches from before it was moved still count."""
        if self._mean_is_for is not self.devices:
            self._settle()
            self._mean_is_for, self._device_mean = self.devices, None
            if self._used_devices:
                self._device_mean = DeviceMean(self._buffer, self.devices, self._home)
        return self._device_mean

    def _settle(self) -> None:
        """Bring the mean, its samples and the mask up to date on the host, with zeros if unused."""
        if self._device_mean is not None:
            self._device_mean.settle()
        for (size, number, given), bad in self._unchecked.finish():
            if bad:
                self._samples -= size
                self._note_bad_batch(number)
            else:
                self._mark_used(given)
        for index, used in enumerate(self._used):
            if not used and self._samples:
                self._buffer.views[index].zero_()

    def prepare_round(
        self, tip: History, contribute: bool, training_goes_on: bool
    ) -> RoundMetadata:
        replica, views = self.replica, self._buffer.views
        means = views[: self._count]
        self._settle()
        read_buffers(self._copier, replica.buffers(), views[self._count :])
        if not contribute:
            return RoundMetadata()
        if tip.drifted:  # this round averages the weights themselves, each peer's alike
            self._copier.download(replica.weights(), means)
            return RoundMetadata(samples=1)
        probe = b""
        sketch = 0
        if tip.step % weight_probe.PROBE_EVERY == 0:
            probe = weight_probe.probe(replica.weights())
            values = tensor_views.sample(means, _SKETCH_SIZE) if self._samples else []
            if any(values):
                sketch = xxhash.xxh3_64_intdigest(struct.pack(f"{len(values)}d", *values)) >> 8
        return RoundMetadata(
            samples=self._samples,
            used=pack_mask(self._used),
            hyper=read_hyper(replica.optimizer.param_groups),
            probe=probe,
            sketch=sketch,
        )

    def commit(self) -> None:
        self.discard()

    def apply(self, update: Update, flats: list[Tensor] | None, receipt: Any) -> None:
        self.discard()
        self._take_step(update, flats)

    def _take_step(self, update: Update, flats: list[Tensor] | None) -> None:
        """`flats` are laid out as the accumulator. None: the result is in that itself."""
        replica, views = self.replica, self._buffer.views_of(flats)
        write_buffers(self._copier, replica.buffers(), views[self._count :])
        if update.parent.drifted:
            logger.info("the peers' weights had drifted apart, and are averaged")
            self._copier.upload(views[: self._count], replica.weights())
            return
        write_hyper(replica.optimizer.param_groups, update.metadata.hyper)
        mask = int.from_bytes(update.metadata.used, "little")
        used = [bool(mask >> index & 1) for index in range(self._count)]
        own = [p.grad for p in replica.listed]
        try:
            with self._gradients(used, flats, views) as gradients:
                given = dict(zip(map(id, replica.parameters), gradients, strict=True))
                for p in replica.listed:
                    p.grad = given.get(id(p))
                if self._max_grad_norm is not None and any(used):
                    torch.nn.utils.clip_grad_norm_(replica.parameters, self._max_grad_norm)
                replica.optimizer.step()
        finally:
            for p, grad in zip(replica.listed, own, strict=True):
                p.grad = grad
        replica.schedule.step()

    @contextlib.contextmanager
    def _gradients(
        self, used: list[bool], flats: list[Tensor] | None, views: list[Tensor]
    ) -> Iterator[list[Tensor | None]]:
        """The global gradient of each parameter. Afterwards the script's own hold what they did."""
        parameters = list(zip(self.replica.parameters, used, views, strict=False))
        if (on_device := self._mean_on_device()) is None:
            yield [_as_gradient(p, mean) if is_used else None for p, is_used, mean in parameters]
            return
        taken: set[int] = set()
        spare = [_spare_gradient(p, taken) if is_used else None for p, is_used, _ in parameters]
        gradients = [
            torch.empty_like(p) if is_used and grad is None else grad
            for (p, is_used, _), grad in zip(parameters, spare, strict=True)
        ]
        with on_device.loaded(flats or self._buffer.flats, _real(gradients), _real(spare)):
            yield gradients

    def discard(self) -> None:
        self._samples = 0
        self._used = [False] * self._count
        self._unchecked.forget()
        if self._device_mean is not None:
            self._device_mean.discard()

    def release(self) -> None:
        self._device_mean = None
        super().release()

    def adopt_weights(self) -> None:
        """The model is all the state that there is."""


def pack_mask(used: list[bool]) -> bytes:
    mask = sum(1 << index for index, is_used in enumerate(used) if is_used)
    return mask.to_bytes((len(used) + 7) // 8, "little")


def _as_gradient(parameter: Tensor, mean: Tensor) -> Tensor:
    """The global gradient in the parameter's dtype, device and layout, uncopied if it has them."""
    if parameter.is_complex():
        mean = torch.view_as_complex(mean)
    part = tensor_views.local(parameter) if tensor_views.is_sharded(parameter) else parameter
    if mean.dtype == part.dtype and mean.device == part.device and part.is_contiguous():
        return tensor_views.shaped_like(parameter, mean)
    grad = torch.empty_like(parameter)
    tensor_views.local(grad).copy_(mean)
    return grad


def _spare_gradient(parameter: Tensor, taken: set[int]) -> Tensor | None:
    """The script's gradient, if it is laid out as the parameter and its memory is its own."""
    grad = parameter.grad
    if grad is None or grad.layout != torch.strided or grad.is_conj() or grad.is_inference():
        return None
    part, like = tensor_views.local(grad), tensor_views.local(parameter)
    layout = (part.dtype, part.device, part.shape, part.stride())
    if layout != (like.dtype, like.device, like.shape, like.stride()) or part.data_ptr() in taken:
        return None
    taken.add(part.data_ptr())
    return grad


def _real(tensors: list[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor_views.real(tensor) for tensor in tensors]

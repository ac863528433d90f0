"""Tells from the norms of a few batches' gradients that the script clips them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.state import tensor_views

WINDOW = 8  # batches. Each window begins 8 times as late as the last one ended, so the cost fades.

_TOLERANCE = 5e-4  # of a norm in fp32, whose sum over a large tensor is that inexact


class ClippingDetector:
    """Clipped gradients differ in their parts, and yet have one norm, which is a round number."""

    def __init__(self, parameters: Sequence[Tensor], group: ReplicaGroup) -> None:
        self._parameters, self._group = parameters, group
        self._batches = self._window_at = 0
        self._filled = 0
        self._norms: dict[torch.device, Tensor] = {}  # by batch and parameter, on their device

    def note(self, gradients: list[Tensor | None]) -> None:
        """For each batch. It never waits for a device."""
        self._batches += 1
        if self._batches <= self._window_at or self._filled == WINDOW:
            return
        for index, grad in enumerate(gradients):
            if grad is not None:
                if grad.device not in self._norms:
                    shape = WINDOW, len(gradients)
                    self._norms[grad.device] = grad.new_zeros(shape, dtype=torch.float32)
                self._norms[grad.device][self._filled, index].copy_(torch.linalg.vector_norm(grad))
        self._filled += 1

    def find_limit(self) -> float | None:
        """The norm that a full window was clipped to. It waits for the device, and FSDP's ranks."""
        if self._filled < WINDOW:
            return None
        self._filled, self._window_at = 0, 8 * self._batches
        squares = torch.zeros(WINDOW, len(self._parameters), dtype=torch.float64, device="cpu")
        for norms in self._norms.values():
            squares += norms.cpu().double().square()
            norms.zero_()
        if self._group.sharded:
            copies = [_copies(p, self._group.size) for p in self._parameters]
            squares = sum(self._group.gather(squares)) / torch.tensor(copies, device="cpu")
        coarsest = max(torch.finfo(p.dtype).eps for p in self._parameters)
        return _limit_of(squares.sqrt().tolist(), max(_TOLERANCE, coarsest))


def _limit_of(batches: list[list[float]], tolerance: float) -> float | None:
    """`batches` hold the norm of each tensor."""
    norms = [(math.hypot(*parts), parts) for parts in batches]
    largest = max((norm for norm, _ in norms if math.isfinite(norm)), default=0.0)
    if largest < 1e-30:
        return None
    half_digit = 10 ** math.floor(math.log10(largest)) / 2
    limit = round(largest / half_digit) * half_digit
    at_limit = [parts for norm, parts in norms if abs(norm - limit) <= tolerance * limit]
    # With 16 bits the tolerance is so wide that chance could put a few batches there.
    needed = WINDOW // 2 if tolerance == _TOLERANCE else WINDOW
    if len(at_limit) < needed or largest > limit * (1 + tolerance):
        return None
    # One batch that is repeated has one norm too.
    differ = any(math.dist(parts, at_limit[0]) > 5 * tolerance * limit for parts in at_limit)
    return limit if differ else None


def _copies(parameter: Tensor, ranks: int) -> int:
    """How many ranks hold each of its values."""
    if not tensor_views.is_sharded(parameter):
        return ranks
    mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
    return math.prod(mesh.size(dim) for dim, each in enumerate(placements) if each.is_replicate())

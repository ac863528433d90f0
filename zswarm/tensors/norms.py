"""The Euclidean norm of many tensors together."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from zswarm.wire.base import MAX_AMOUNT


def total_norm(tensors: Iterable[Tensor]) -> float:
    """Of the floating-point ones. 0 if one holds NaN or infinity, which a round itself reports."""
    floats = [t.detach() for t in tensors if t.is_floating_point() and t.numel()]
    quick = [torch.linalg.vector_norm(values) for values in floats]  # queued before any is read
    norms = [
        norm if math.isfinite(norm) else _without_overflow(values)
        for values, norm in zip(floats, map(float, quick), strict=True)
    ]
    return 0.0 if any(map(math.isnan, norms)) else min(math.hypot(*norms), MAX_AMOUNT)


def _without_overflow(values: Tensor) -> float:
    peak = values.abs().max()
    dtype = torch.promote_types(values.dtype, torch.float32)
    return float(peak) * float(torch.linalg.vector_norm(values / peak, dtype=dtype))

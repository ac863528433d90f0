"""Means that have the same bits on any hardware, for rounds in which every member reduces.

They use only single IEEE operations in a fixed order. torch's own sums and `lerp` may fuse or
reorder them, by the CPU and the number of threads.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from zswarm.tensors import two_bit
from zswarm.tensors.reduction import RADIUS, WEIGHT_CAP
from zswarm.tensors.top_k import SparseChunk


def dense_mean(rows: Iterable[Tensor], weights: Sequence[float], out: Tensor) -> None:
    """The weighted mean of finite rows. Where all rows are equal, it is that value."""
    total, same = math.fsum(weights), np.ones(len(out), bool)
    mean, first = np.zeros(len(out), np.float64), None
    with np.errstate(over="ignore"):
        for row, weight in zip(rows, weights, strict=True):
            values = row.numpy().astype(np.float64)
            first = values if first is None else first
            same &= values == first
            mean += values * (weight / total)
    assert first is not None
    limits = torch.finfo(out.dtype)
    mean = np.clip(np.where(same, first, mean), -limits.max, limits.max)
    mean[np.abs(mean) < max(limits.tiny, 2.0**-900)] = 0  # some machines flush denormals
    out.copy_(torch.from_numpy(mean))


def sparse_mean(
    chunks: Sequence[SparseChunk], weights: Sequence[float], out: Tensor, *, clip: bool
) -> None:
    """The weighted mean of the contributors' sparse chunks, in which a value not sent is 0.

    With `clip`, a chunk is first scaled down to 1.5 times the median norm, and a weight is capped
    at twice the median. The centre of that clipping is 0, which is the median of sparse values.
    """
    factors = [1.0] * len(chunks)
    if clip:
        cap = WEIGHT_CAP * statistics.median_low(weights)
        weights = [min(weight, cap) for weight in weights]
        norms = list(map(_norm, chunks))
        radius = RADIUS * statistics.median_low(norms)
        factors = [radius / norm if norm > radius else 1.0 for norm in norms]
    total, mean = math.fsum(weights), out.zero_().numpy()
    for chunk, weight, factor in zip(chunks, weights, factors, strict=True):
        levels = chunk.levels.astype(np.float64) * (weight / total * factor)
        levels[np.abs(levels) < two_bit.SMALLEST] = 0
        # A chunk names each index once, so this adds every value. Nothing overflows, as the largest
        # bfloat16 is further below the largest float32 than 256 roundings can add.
        mean[chunk.indices] += two_bit.look_up(levels.astype(np.float32), chunk.codes)


def _norm(chunk: SparseChunk) -> float:
    large = np.count_nonzero(chunk.codes & 1, axis=1)
    counts = np.stack([chunk.codes.shape[1] - large, large], axis=1)
    sizes = chunk.levels[:, :2].astype(np.float64)
    return math.sqrt(math.fsum((sizes * sizes * counts).ravel().tolist()))

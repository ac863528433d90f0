"""The mean and the robust reductions, which combine the contributors' values of one chunk.

A *row* is one contributor's values. Rows and `out` are all float32, or all float64.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

_SORT_ELEMENTS = 2**15  # sorted at a time, so that the rows stay in the cache
WEIGHT_CAP = 2.0  # times the median weight
RADIUS = 1.5  # times the median distance from the centre


def all_finite(values: Tensor) -> bool:
    """Check by a sum, which is twenty times as fast as isfinite() unless it overflows."""
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())


def running_mean(rows: Iterable[Tensor], weights: Sequence[float], out: Tensor) -> None:
    """The weighted mean in one pass a row. Equal rows give exactly that row.

    Rows near the dtype's maximum can overflow, so callers check the result.
    """
    mean, total = None, 0.0
    for row, weight in zip(rows, weights, strict=True):
        if mean is None:
            mean = row
        # Starting from the heavier side keeps a small share exact; 1 - share would round.
        elif weight <= total:
            mean = torch.lerp(mean, row, weight / (total + weight) if weight else 0.0, out=out)
        else:
            mean = torch.lerp(row, mean, total / (total + weight), out=out)
        total += weight
    if mean is not None and mean is not out:
        out.copy_(mean)


def safe_mean(rows: Iterable[Tensor], weights: Sequence[float], out: Tensor) -> None:
    """The same for finite rows of any size, at the cost of more passes."""
    running_mean((row * 0.25 for row in rows), weights, out)
    largest = torch.finfo(out.dtype).max
    out.mul_(4).clamp_(-largest, largest)


def _mean(rows: Sequence[Tensor], weights: Sequence[float], out: Tensor) -> None:
    running_mean(rows, weights, out)
    if not all_finite(out):
        safe_mean(rows, weights, out)


def trimmed_mean(rows: Sequence[Tensor], weights: Sequence[float], out: Tensor) -> None:
    """Each element's mean without its lowest and highest quarter. Every row counts the same."""
    _middle(rows, max(1, len(rows) // 4), out)


def centered_clip(rows: Sequence[Tensor], weights: Sequence[float], out: Tensor) -> None:
    """The weighted mean after pulling rows that lie far from the median in to a radius.

    The radius and the cap on weights come from medians, which a minority cannot move far.
    """
    centre = torch.empty_like(out)
    _middle(rows, (len(rows) - 1) // 2, centre)
    distances = [_norm(torch.sub(row, centre, out=out)) for row in rows]
    radius = RADIUS * statistics.median_low(distances)
    cap = WEIGHT_CAP * statistics.median_low(weights)
    capped = [min(weight / cap, 1.0) if cap else 1.0 for weight in weights]
    kept = [
        weight if distance <= radius else weight * radius / distance
        for weight, distance in zip(capped, distances, strict=True)
    ]
    _mean([*rows, centre], [*kept, max(0.0, sum(capped) - sum(kept))], out)


ROBUST: dict[str, Callable[[Sequence[Tensor], Sequence[float], Tensor], None]] = {
    "trimmed_mean": trimmed_mean,
    "centered_clip": centered_clip,
}


def _norm(values: Tensor) -> float:
    """The Euclidean norm of values that may be overwritten, also where squares leave the range."""
    norm = float(torch.linalg.vector_norm(values))
    if 1e-15 < norm < math.inf:
        return norm
    peak = float(values.abs_().max())
    return (
        peak * float(torch.linalg.vector_norm(values.div_(peak))) if 0 < peak < math.inf else peak
    )


def _middle(rows: Sequence[Tensor], trim: int, out: Tensor) -> None:
    """Each element's mean without its `trim` lowest and highest values."""
    count = len(rows)
    space = out.new_empty((count + 1, min(len(out), _SORT_ELEMENTS)))
    for start in range(0, len(out), _SORT_ELEMENTS):
        part = out[start : start + _SORT_ELEMENTS]
        spare, *ranked = space[:, : len(part)]
        for copy, row in zip(ranked, rows, strict=True):
            copy.copy_(row[start : start + len(part)])
        for low, high in _sorting_network(count):
            torch.minimum(ranked[low], ranked[high], out=spare)
            torch.maximum(ranked[low], ranked[high], out=ranked[high])
            ranked[low], spare = spare, ranked[low]
        _mean(ranked[trim : count - trim], [1.0] * (count - 2 * trim), part)


@functools.lru_cache(maxsize=16)
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """Batcher's odd-even merge sort: whole rows at a time, where sort() goes column by column."""

    def merges(run: int) -> Iterator[tuple[int, int]]:
        gap = run
        while gap:
            for block in range(gap % run, count - gap, 2 * gap):
                for low in range(block, min(block + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
            gap //= 2

    return [pair for power in range((count - 1).bit_length()) for pair in merges(2**power)]

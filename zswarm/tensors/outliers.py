"""Notices contributors whose values are far larger than the others', from a sample."""

from __future__ import annotations

import itertools
import statistics
from typing import Any

import numpy as np
from torch import Tensor

_RATIO = 10.0
_SAMPLE = 256  # values from one chunk
_EVERY = 8  # the first so many chunks are sampled, and after them one in so many


class OutlierDetector:
    """Compares contributors by samples of the chunks that one `ChunkOps` reduces.

    Any thread may add samples. They are only compared when `outliers` is called.
    """

    def __init__(self, contributors: int) -> None:
        self._enough = contributors >= 3
        self._seen = itertools.count()
        self._chunks: list[dict[int, np.ndarray[Any, Any]]] = []

    def wants_chunk(self) -> bool:
        """Whether to sample the next chunk. Each call counts as one chunk."""
        seen = next(self._seen)
        return self._enough and (seen < _EVERY or seen % _EVERY == 0)

    @staticmethod
    def sample(values: Tensor) -> np.ndarray[Any, Any]:
        # An odd stride does not keep hitting one column of a matrix.
        sample: np.ndarray[Any, Any] = values.numpy()[:: len(values) // _SAMPLE | 1].copy()
        return sample

    def add(self, samples: dict[int, np.ndarray[Any, Any]]) -> None:
        self._chunks.append(samples)

    def outliers(self) -> dict[int, float]:
        """Contributors over ten times the median magnitude, by index, each with its ratio."""
        chunks = self._chunks.copy()
        if not chunks:
            return {}
        table = np.concatenate([list(samples.values()) for samples in chunks], axis=1)
        totals = np.abs(table, dtype=np.float64).dot(np.full(table.shape[1], 2.0**-32)).tolist()
        median = statistics.median(totals)
        return {
            index: min(total / median, 1e300)
            for index, total in zip(chunks[0], totals, strict=True)
            if median and total > _RATIO * median
        }

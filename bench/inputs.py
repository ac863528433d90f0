"""Fresh values for each peer and round, and the check of a result against their mean."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence

import numpy as np

_PIECE = 1 << 16
_POOL = 1 << 20

# Values lie in [-1, 1]. A lossy codec rounds twice, each time by at most half a step.
TOLERANCE = {
    "none": 1e-6,
    "lz4": 1e-6,
    "fp16": 1.1 * 2**-10,
    "bf16": 1.1 * 2**-7,
    "int8": 1.1 / 127,
    "int4": 1.1 / 7,
}


class WrongResult(AssertionError):
    """A system reported success with a wrong result, so its time means nothing."""


class Inputs:
    """Copies random windows of one pool, which is quick, and lets any peer derive the mean.

    Nothing large is allocated after construction. That would raise the measured peak, and change
    how the allocator serves the system under test.
    """

    def __init__(self) -> None:
        self._pool = np.random.default_rng(0).random(_POOL + _PIECE, dtype=np.float32)
        self._pool *= 2
        self._pool -= 1
        self._scratch = np.ones(_PIECE, dtype=np.float32)

    def fill(self, arrays: Sequence[np.ndarray], turn: int, rank: int) -> None:
        for piece, window in zip(_pieces(arrays), self._windows(turn, rank), strict=False):
            piece[:] = window[: piece.size]

    def check(
        self, arrays: Sequence[np.ndarray], turn: int, ranks: Sequence[int], tolerance: float
    ) -> None:
        """Raise unless every value is the mean of what `ranks` held in this turn."""
        sources = [self._windows(turn, rank) for rank in ranks]
        for index, piece in enumerate(_pieces(arrays)):
            error = np.multiply(piece, len(ranks), out=self._scratch[: piece.size])
            for source in sources:
                error -= next(source)[: piece.size]
            worst = float(np.abs(error, out=error).max()) / len(ranks)
            if not worst <= tolerance:  # true for NaN too
                raise WrongResult(
                    f"piece {index} is off the mean of ranks {list(ranks)} by {worst:.3g}; "
                    f"{tolerance:.3g} is allowed"
                )

    def _windows(self, turn: int, rank: int) -> Iterator[np.ndarray]:
        offsets = random.Random(f"{turn}:{rank}")
        while True:
            yield self._pool[offsets.randrange(_POOL) :]


def _pieces(arrays: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    for array in arrays:
        for start in range(0, array.size, _PIECE):
            yield array[start : start + _PIECE]

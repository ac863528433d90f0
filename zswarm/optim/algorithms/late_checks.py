"""Checks batches for NaN and infinity on their device, and reads the answers only for a round."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

import torch
from torch import Tensor

Note = TypeVar("Note")


class LateChecks(Generic[Note]):
    """Reading an answer waits for the device. Until then a batch counts as good on the host."""

    def __init__(self) -> None:
        self._pending: list[tuple[Note, Tensor | None]] = []

    def start(self, note: Note, gradients: list[Tensor | None]) -> Tensor | None:
        """Returns a flag on the device that says if the batch is bad. None: it has no values."""
        peaks = [
            torch.linalg.vector_norm(grad, math.inf)
            for grad in gradients
            if grad is not None and grad.numel()
        ]
        bad = ~torch.stack(peaks).isfinite().all() if peaks else None
        self._pending.append((note, bad))
        return bad

    def finish(self) -> list[tuple[Note, bool]]:
        """The note of each batch since the last call, and whether it was bad."""
        pending, self._pending = self._pending, []
        flags = [bad for _, bad in pending if bad is not None]
        answers = iter(
            torch.stack([f.to(flags[0].device) for f in flags]).tolist() if flags else ()
        )
        return [(note, bad is not None and next(answers)) for note, bad in pending]

    def forget(self) -> None:
        self._pending = []

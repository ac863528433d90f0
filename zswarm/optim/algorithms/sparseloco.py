"""SparseLoCo: DiLoCo that sends only the largest entries, and has no outer momentum.

The rest of the method is in the round: the codec `TopK` picks the entries, and error feedback keeps
what was not sent. That feedback takes the place of the momentum.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from zswarm.optim.algorithms.diloco import DiLoCoAlgorithm
from zswarm.optim.state import checkpoint, tensor_views
from zswarm.optim.state.replica import Replica
from zswarm.tensors import top_k


class SparseLoCoAlgorithm(DiLoCoAlgorithm):
    """Checkpoints hold the error feedback, in each parameter's own order. Joiners get none."""

    kind = "sparseloco"
    keeps_momentum = False

    def __init__(
        self,
        replica: Replica,
        sync_every: int,
        density: float,
        lr: float,
        fragments: int,
        overlap: int,
    ) -> None:
        super().__init__(replica, sync_every, lr, 0.0, fragments, overlap)
        self._density = density
        self._last_errors: list[Tensor] | None = None

    def settings(self) -> dict[str, object]:
        return {"density": f"1/{1 / self._density:.4g}", **super().settings()}

    def _arrange(self, pseudo_gradient: Tensor) -> None:
        top_k.to_tiles(pseudo_gradient)

    def _outer_direction(self, index: int, mean: Tensor) -> Tensor:
        return top_k.from_tiles(mean)

    def leave_rounds(self) -> None:
        self._last_errors = self._errors()  # for a checkpoint at or after close()
        super().leave_rounds()

    def _errors(self) -> list[Tensor] | None:
        if (feedback := self.feedback) is None:
            return self._last_errors
        errors: list[Tensor] = []
        for fragment, part in enumerate(self._parts):
            errors += map(top_k.from_tiles, feedback.residual(fragment)[: len(part)])
        return [error.view_as(anchor) for error, anchor in zip(errors, self.anchor, strict=True)]

    def save(self, for_joiner: bool) -> dict[str, Any]:
        saved = super().save(for_joiner)
        if not for_joiner and (errors := self._errors()) is not None:
            saved["error_feedback"] = dict(zip(self.replica.names, errors, strict=True))
        return saved

    def check(self, saved: dict[str, Any]) -> None:
        super().check(saved)
        if (errors := saved.get("error_feedback")) is not None:
            checkpoint.check_tensors("error feedback", errors, self.replica.names, self.anchor)
            if not tensor_views.all_finite(list(errors.values())):
                raise ValueError("its error feedback is not finite")

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        if (errors := saved.get("error_feedback")) is None or self.feedback is None:
            return
        tensors = list(errors.values())
        for fragment, part in enumerate(self._parts):
            residual = self.feedback.residual(fragment)
            for own, error in zip(residual, tensors[part.start : part.stop], strict=False):
                top_k.to_tiles(own.copy_(error.view_as(own)))
            self.feedback.set_residual(fragment, residual)

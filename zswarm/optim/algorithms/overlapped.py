"""Large-batch training whose rounds run behind the next batches, one global step stale."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace
from torch import Tensor

from zswarm.optim.algorithms.device_mean import Home
from zswarm.optim.algorithms.large_batch import LargeBatch, pack_mask
from zswarm.optim.state.flat_buffer import FlatBuffer
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training.events import ModelState
from zswarm.protocol.training.step_due import OverlappedBatch
from zswarm.protocol.training.tasks import Update
from zswarm.wire.training import History, RoundMetadata


class Overlapped(LargeBatch):
    """A round gets a buffer of its own, into which `prepare_round` empties the accumulator.

    If that round fails, its batches stay in the round buffer, and the next attempt adds to them.
    """

    def __init__(
        self, replica: Replica, target: int, max_grad_norm: float | None, home: Home
    ) -> None:
        super().__init__(replica, target, max_grad_norm, home)
        self.rule = OverlappedBatch(target, self.rule.drift_tolerance)
        self._round_buffer = FlatBuffer(self._buffer.slots)
        self.buffers = [self._round_buffer]
        self._staged_samples = 0
        self._staged_used = [False] * self._count
        self._contributes = False  # to the round that was prepared last

    def settings(self) -> dict[str, object]:
        return {**super().settings(), "overlap": True}

    def model_state(self) -> ModelState:
        samples = (self._staged_samples + self._samples,)
        return ModelState(self.replica.history, samples, 0, self._report_bad_batches())

    def prepare_round(
        self, tip: History, contribute: bool, training_goes_on: bool
    ) -> RoundMetadata:
        views, count = self._round_buffer.views, self._count
        self._contributes = contribute and not tip.drifted
        own = super().prepare_round(tip, self._contributes, training_goes_on)
        for target, values in zip(views[count:], self._buffer.views[count:], strict=True):
            target.copy_(values)
        if contribute and tip.drifted:
            self._copier.download(self.replica.weights(), views[:count])
            return RoundMetadata(samples=1)
        if not contribute:
            return own
        self._empty_accumulator()
        own = replace(own, samples=self._staged_samples, used=pack_mask(self._staged_used))
        # A model that lacks the latest step has other weights than the callers, and an older rate.
        return own if self.replica.history.head == tip.head else replace(own, hyper={}, probe=b"")

    def _empty_accumulator(self) -> None:
        if self._samples:
            share = self._samples / (self._staged_samples + self._samples)
            means = zip(self._round_buffer.views[: self._count], self._buffer.views, strict=False)
            for staged, mean in means:
                if self._staged_samples:
                    staged.lerp_(mean, share)
                else:
                    staged.copy_(mean)
            self._staged_samples += self._samples
            self._staged_used = [a or b for a, b in zip(self._staged_used, self._used, strict=True)]
        super().discard()

    def commit(self) -> None:
        if self._staged_samples and not self._contributes:
            self.discard()  # the result has replaced batches that were not in it
        self._staged_samples, self._staged_used = 0, [False] * self._count

    def apply(self, update: Update, flats: list[Tensor] | None, receipt: Any) -> None:
        self._settle()  # a device parks the script's gradients where the mean has been
        self._take_step(update, flats or self._round_buffer.flats)

    def discard(self) -> None:
        super().discard()
        self._staged_samples, self._staged_used = 0, [False] * self._count

    def release(self) -> None:
        super().release()
        self._buffer.release()

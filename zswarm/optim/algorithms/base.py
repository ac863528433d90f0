"""The interface of a training method. Nothing outside `algorithms/` knows which one it serves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from zswarm.optim.algorithms.device_access import DeviceAccess
from zswarm.optim.state import tensor_views
from zswarm.optim.state.flat_buffer import FlatBuffer
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training.events import ModelState
from zswarm.protocol.training.step_due import StepRule
from zswarm.protocol.training.tasks import Update
from zswarm.tensors.buckets import BucketCopier
from zswarm.wire.training import History, RoundMetadata


class Feedback(Protocol):
    """What lossy codecs have yet to send, with a tensor for each slot of a fragment's buffer."""

    def residual(self, fragment: int) -> list[Tensor]: ...
    def set_residual(self, fragment: int, residual: list[Tensor]) -> None: ...


class Algorithm(ABC):
    """What one method does with batches and with the results of rounds. It never waits for a peer.

    One global step goes `take_batch`, `prepare_round`, a round on `buffers`, `commit`, `apply`.
    These never run side by side. Two may run on the background thread, while the script computes a
    batch: `prepare_round` through `access`, and `commit` without touching the model.

    Attributes:
        kind: Names the method in checkpoints and on the dashboard.
        needs_batch_size: Whether step() must be told the size of each batch.
        donates_live_weights: Whether joiners get the weights that the script may have replaced.
        rule: Tells the coordinator when a round is due.
        buffers: What rounds average: one for each fragment of the model.
        scheduler_steps: How often the scheduler is stepped in a global step.
        access: The way by which any thread but the trainer's reaches the model.
        devices: Where each trainable parameter was at the start of the latest call.
        feedback: Set by the driver, on the ranks that take part in rounds.
        found_bad: How many batches that had been counted have since proved not to be finite.
    """

    kind: ClassVar[str]
    needs_batch_size: ClassVar[bool] = False
    donates_live_weights: ClassVar[bool] = True
    rule: StepRule
    buffers: list[FlatBuffer]
    scheduler_steps = 1
    feedback: Feedback | None = None

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.access = DeviceAccess()
        self.devices: list[torch.device] = []
        self.found_bad = 0
        self._bad_batches: deque[int] = deque(maxlen=1 << 16)  # only rank 0's are asked for
        self._copier = BucketCopier()
        self._checks_late = False
        self._placed: list[torch.device] = []
        self._used_devices: set[torch.device] = set()
        self.follow_model()

    def follow_model(self) -> None:
        """At the start of each call, as the script may have moved the model or changed streams."""
        replica = self.replica
        if (placed := [p.device for p in replica.parameters]) != self._placed:
            with replica.lock:
                replica.follow_placements()  # any call may replay an update
                self._placed = placed
                self.devices = [tensor_views.local(p).device for p in replica.parameters]
                self._used_devices = {d for d in self.devices if d.type != "cpu"}
                # The ranks of an FSDP job have to agree on the answer before any acts on it.
                alone = len(set(self.devices)) == 1 and not replica.sharded
                self._checks_late = alone and bool(self._used_devices)
        self.access.follow_trainer(self._used_devices)

    def may_take(self, gradients: list[Tensor | None]) -> bool:
        """False if the batch is known not to be finite. `take_batch` checks on a device itself."""
        if self._checks_late and self.replica.unverified is None:
            return True
        return tensor_views.all_finite([grad for grad in gradients if grad is not None])

    def _note_bad_batch(self, number: int) -> None:
        self.found_bad += 1
        self._bad_batches.append(number)

    def _report_bad_batches(self) -> tuple[int, ...]:
        """For `model_state`, which tells of each once."""
        return tuple(self._bad_batches.popleft() for _ in range(len(self._bad_batches)))

    def leave_rounds(self) -> None:
        """The averagers are about to close, and `feedback` with them."""
        self.feedback = None

    def release(self) -> None:
        """Free what only rounds need."""
        self._copier = BucketCopier()
        for buffer in self.buffers:
            buffer.release()

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """The arguments that all peers of a run must share."""

    @abstractmethod
    def model_state(self) -> ModelState:
        """The history, and the work that this peer has done since."""

    @abstractmethod
    def take_batch(self, gradients: list[Tensor | None], size: int, number: int) -> None:
        """Count one batch. `gradients` are those of `replica.parameters`, as real local tensors."""

    @abstractmethod
    def prepare_round(
        self, tip: History, contribute: bool, training_goes_on: bool
    ) -> RoundMetadata:
        """Fill the buffer for the round after `tip`. See `PrepareRound`."""

    def staged_norm(self, tip: History, samples: int) -> float:
        """How large this rank's part of what `prepare_round` has just staged is.

        Among honest peers it must not grow with their samples.
        """
        return self.buffers[self.rule.buffer(tip)].parameter_norm()

    @abstractmethod
    def commit(self) -> Any:
        """What was staged has been counted. Returns a receipt, which `apply` gets back."""

    @abstractmethod
    def apply(self, update: Update, flats: list[Tensor] | None, receipt: Any) -> None:
        """Take the global step. `flats` hold the result. None: it is in this rank's buffer."""

    @abstractmethod
    def discard(self) -> None:
        """Forget what must not be contributed twice, or to another history."""

    def drop_progress(self) -> None:
        """Undo all batches that no round has taken, so that the model holds the run's weights."""
        self.discard()

    @abstractmethod
    def adopt_weights(self) -> None:
        """The script has replaced the model's weights: take them as the run's."""

    def probed_names(self) -> list[list[str]]:
        """For each fragment, the tensors whose probe `prepare_round` puts in the metadata."""
        return [self.replica.names]

    def clipping_advice(self, max_norm: float) -> str | None:
        """Why a framework must not clip each batch, and what to do instead. None if it may."""
        return None

    def save(self, for_joiner: bool) -> dict[str, Any]:
        """This method's own part of a checkpoint."""
        return {}

    def check(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Raise ConfigError if load() could not take this."""

    def load(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Called once the rest of a checkpoint is in place."""

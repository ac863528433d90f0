"""What differs between the ways to train together. The rest of the package is common to them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from zswarm.optim.history import History
from zswarm.optim.replica import Replica
from zswarm.optim.scratch import Scratch
from zswarm.optim.summary import Summary
from zswarm.results import RoundResult


@dataclass
class Update:
    """A committed round, on its way into the model."""

    parent: History
    history: History
    summary: Summary
    result: RoundResult
    flats: list[Tensor] | None  # None while the result is in each rank's own scratch
    receipt: Any  # what Method.receipt() said of this peer's contribution


class Method(ABC):
    """Attributes:
    scratches: One for each fragment of the model.
    target: The samples that the swarm gathers for a round; None if each peer counts steps.
    overlap: The local steps that may pass while a round is in flight.
    """

    kind: ClassVar[str]
    scratches: list[Scratch]
    target: int | None = None
    overlap = 0

    def __init__(self, replica: Replica) -> None:
        self.replica = replica

    def fragment(self, tip: History) -> int:
        """The fragment that the round after `tip` is about."""
        return tip.rounds % len(self.scratches)

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """The arguments that all peers of a run must share."""

    @abstractmethod
    def pending(self, tip: History) -> int:
        """The samples that this peer has for the round after `tip`."""

    @abstractmethod
    def batches_left(self, tip: History) -> int:
        """The batches that a called peer would like to finish first."""

    @abstractmethod
    def take_batch(self, gradients: list[Tensor | None], size: int) -> None: ...

    @abstractmethod
    def stage(self, tip: History, current: bool, lasting: bool) -> Summary:
        """Put this peer's contribution in the scratch.

        Args:
            current: False if the model lacks an earlier round of this fragment, so that this
                peer has nothing to add.
            lasting: Whether training may go on before the result is applied.
        """

    @abstractmethod
    def receipt(self) -> Any:
        """The staged contribution is committed. Return what apply() needs to know of it."""

    @abstractmethod
    def extend(self, tip: History, round_id: str, summary: Summary) -> History: ...

    @abstractmethod
    def apply(self, update: Update) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Forget what must not be contributed twice, or to another chain."""

    @abstractmethod
    def rebase(self) -> None:
        """Take the model's weights as the run's."""

    def save(self, for_joiner: bool) -> dict[str, Any]:
        """This method's own part of a checkpoint."""
        return {}

    def check(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Raise ConfigError if load() could not take this."""

    def load(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Called once the rest of a checkpoint is in place."""

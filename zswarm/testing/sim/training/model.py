"""Stands in for the tensors: one number for each shard, with the real round buffer's hazards."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass

from msgspec.structs import replace

from zswarm.protocol.training import drift
from zswarm.protocol.training.events import ModelState
from zswarm.protocol.training.history import digest, edited, forked
from zswarm.protocol.training.step_due import StepRule
from zswarm.protocol.training.tasks import PrepareRound, Update
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.training.invariants import Batch, Mean, TrainingInvariants, Weights
from zswarm.wire.training import History, RoundMetadata


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Attributes:
    unverified: The script has replaced these weights, and `history` does not say so yet.
    local: For each fragment, the local steps that no round has taken.
    """

    history: History
    weights: Weights
    unverified: bool = False
    local: tuple[tuple[Batch, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class RoundOutput:
    result: list[Mean] | None  # None while it is in the round buffer
    receipt: object


class SimModel(ABC):
    """One peer's model, which checks the invariants whenever it changes.

    Attributes:
        weights: The run's weights at `history`, without this peer's local steps.
        buffers: For each fragment, what each shard's round buffer holds.
    """

    def __init__(
        self, name: str, rule: StepRule, shards: int, start: float, checks: TrainingInvariants
    ) -> None:
        self.name, self.rule, self.shards, self._checks = name, rule, shards, checks
        self.history = History(digest(name, start))
        self.weights: Weights = (start,) * shards
        self.buffers = [[Mean()] * shards for _ in range(rule.fragments)]
        self.edited = self.measures_norms = False
        self._unchecked: dict[int, int] = {}  # the sizes of batches that will prove to be bad
        self._bad: tuple[int, ...] = ()
        self.drift = 0.0  # what its next probe adds to the weights, so that a repair follows
        self.check()

    def check(self) -> None:
        if not self.edited:
            self._checks.holds(self.name, self.history, self.weights)

    def visible(self) -> tuple[float, ...]:
        """The weights that a forward pass sees."""
        return self.weights

    def checkpoint(self, local: bool = False) -> Checkpoint:
        """`local`: as state_dict() has it, and not as a joiner gets it."""
        return Checkpoint(self.history, self.weights, self.edited)

    def load(self, checkpoint: Checkpoint) -> None:
        if checkpoint.history.head != self.history.head:
            self.discard()
        self.history, self.weights, self.edited = checkpoint.history, checkpoint.weights, False
        self.forget_local_steps()
        self.check()

    def edit(self, value: float) -> None:
        """As a script does that loads weights after it has made the optimizer."""
        self.weights, self.edited = (value,) * self.shards, True

    def verify(self) -> None:
        if self.edited:
            history = edited(self.history, digest(self.weights))
            self._checks.inherits(self.history, history)
            self.load(Checkpoint(history, self.weights))

    def amend(self, history: History) -> None:
        self._checks.amends(self.history, history)
        self.history = history
        if history.finished:
            self.drop_progress()

    def drop_progress(self) -> None:
        self.discard()
        self.forget_local_steps()

    def break_off(self, salt: float) -> None:
        """An update has raised when it was half done."""
        self.weights = (salt, *self.weights[1:])
        before, self.history = self.history, forked(self.history, str(salt))
        self._checks.inherits(before, self.history)
        self.discard()
        self.check()

    def apply(self, update: Update) -> None:
        if update.parent.head != self.history.head:
            raise Violation(f"{self.name} applies a round of another history")
        fragment = self.rule.fragment(update.parent)
        result = update.output.result or self.buffers[fragment]
        trained = result[0].batches if update.metadata.samples else ()
        positions = (batch.positions for batch in trained)
        self._checks.data.applies(self.name, update, fragment, self.rule.fragments, positions)
        self._checks.credits(update, trained)
        if not update.metadata.samples:
            pass
        elif update.parent.drifted:
            self.weights = tuple(shard.value for shard in result)
        else:
            on = None if self.rule.local_steps else self.weights
            self._checks.applies(self.name, update, fragment, result, on, self.rule.staleness)
            self.weights = tuple(w - s.value for w, s in zip(self.weights, result, strict=True))
        self.history = update.history
        self._checks.extends(update)
        if update.metadata.samples:
            self.applied(fragment, update.output.receipt)
        if update.history.finished:
            self.drop_progress()
        self.check()

    def _probe(self) -> bytes:
        value, self.drift = self.drift, 0.0
        return drift.pack([(value, 1.0)])

    def state(self) -> ModelState:
        samples, steps = self._progress()
        unchecked, bad, self._bad = sum(self._unchecked.values()), self._bad, ()
        return ModelState(self.history, tuple(n + unchecked for n in samples), steps, bad)

    def take_batch(self, batch: Batch, number: int) -> None:
        if batch.proves_bad:
            self._unchecked[number] = batch.size
        else:
            self._add(batch)

    def stage(self, task: PrepareRound) -> RoundMetadata:
        self._bad, self._unchecked = tuple(self._unchecked), {}
        own = self._stage(task)
        if not (self.measures_norms and own.samples) or task.tip.drifted:
            return own
        staged = self.buffers[self.rule.fragment(task.tip)][0]
        if any(batch.outsized for batch in staged.batches):
            self._checks.outsized_from.add(self.name)
        return replace(own, norm=1 + abs(staged.value))  # honest ones are within a factor of two

    def left_out(self, batches: tuple[Batch, ...]) -> None:
        self._checks.leaves_out(self.name, batches)

    @abstractmethod
    def _progress(self) -> tuple[tuple[int, ...], int]:
        """The samples and the local steps that no round has taken."""

    @abstractmethod
    def _add(self, batch: Batch) -> None: ...

    @abstractmethod
    def _stage(self, task: PrepareRound) -> RoundMetadata: ...

    @abstractmethod
    def commit(self) -> object: ...

    @abstractmethod
    def applied(self, fragment: int, receipt: object) -> None: ...

    def discard(self) -> None:  # noqa: B027
        pass

    def forget_local_steps(self) -> None:  # noqa: B027
        pass


class LargeBatchModel(SimModel):
    """As in the real one, gradients accumulate in the round buffer itself."""

    _samples = 0

    def _progress(self) -> tuple[tuple[int, ...], int]:
        return (self._samples,), 0

    def _add(self, batch: Batch) -> None:
        share = batch.size / (self._samples + batch.size)
        self.buffers[0] = [
            Mean(held.value + (batch.gradient - held.value) * share, (*held.batches, batch))
            if self._samples
            else Mean(batch.gradient, (batch,))
            for held in self.buffers[0]
        ]
        self._samples += batch.size

    def _stage(self, task: PrepareRound) -> RoundMetadata:
        if not task.contribute:
            return RoundMetadata()
        if task.tip.drifted:
            self.buffers[0] = [Mean(weight) for weight in self.weights]
            return RoundMetadata(samples=1)
        return RoundMetadata(self._samples, probe=self._probe())

    def commit(self) -> None:
        self.discard()

    def applied(self, fragment: int, receipt: object) -> None:
        self.discard()

    def discard(self) -> None:
        self._samples, self._unchecked = 0, {}


class OverlappedModel(SimModel):
    """Batches wait beside the round buffer, and move into it when a round is prepared."""

    _waiting: tuple[Batch, ...] = ()
    _staged: tuple[Batch, ...] = ()
    _contributes = False

    def _progress(self) -> tuple[tuple[int, ...], int]:
        return (sum(batch.size for batch in self._staged + self._waiting),), 0

    def _add(self, batch: Batch) -> None:
        self._waiting += (batch,)

    def _stage(self, task: PrepareRound) -> RoundMetadata:
        self._contributes = task.contribute and not task.tip.drifted
        if not task.contribute:
            return RoundMetadata()
        if task.tip.drifted:
            self.buffers[0] = [Mean(weight) for weight in self.weights]
            return RoundMetadata(samples=1)
        samples = sum(batch.size for batch in self._staged)
        for batch in self._waiting:  # on top of the buffer, which a round may have spoiled
            held, samples = self.buffers[0][0], samples + batch.size
            value = held.value + (batch.gradient - held.value) * batch.size / samples
            first = samples == batch.size
            mean = Mean(batch.gradient, (batch,)) if first else Mean(value, (*held.batches, batch))
            self.buffers[0] = [mean]
        self._staged, self._waiting = self._staged + self._waiting, ()
        level = self.history.head == task.tip.head
        return RoundMetadata(samples, probe=self._probe() if level else b"")

    def commit(self) -> None:
        if self._staged and not self._contributes:
            self.discard()
        self._staged = ()

    def applied(self, fragment: int, receipt: object) -> None:
        pass

    def discard(self) -> None:
        self._staged, self._waiting, self._unchecked = (), (), {}


@dataclass(frozen=True, slots=True)
class _Receipt:
    steps: int
    sent: int = 0  # batches
    copied: bool = False  # the weights, so that later local steps can be told from those sent


class DiLoCoModel(SimModel):
    """Each fragment lists the local steps that its weights hold and no round has taken."""

    def __init__(
        self, name: str, rule: StepRule, shards: int, start: float, checks: TrainingInvariants
    ) -> None:
        super().__init__(name, rule, shards, start, checks)
        self._local: list[list[Batch]] = [[] for _ in range(rule.fragments)]
        self._steps = self._steps_synced = 0
        self._staged: _Receipt | None = None

    def visible(self) -> tuple[float, ...]:
        return (*self.weights, self._steps)

    def checkpoint(self, local: bool = False) -> Checkpoint:
        steps = tuple(map(tuple, self._local)) if local else ()
        return Checkpoint(self.history, self.weights, self.edited, steps)

    def load(self, checkpoint: Checkpoint) -> None:
        super().load(checkpoint)
        # The local steps of a checkpoint count for the peer that sends them.
        own = [
            [dataclasses.replace(b, peer=self.name) for b in local] for local in checkpoint.local
        ]
        self._local = own or self._local

    def _progress(self) -> tuple[tuple[int, ...], int]:
        samples = tuple(sum(batch.size for batch in local) for local in self._local)
        return samples, self._steps - self._steps_synced

    def _add(self, batch: Batch) -> None:
        if batch.computed_on != self.visible():
            raise Violation(f"{self.name} steps with {batch.name} on weights that it did not see")
        self._steps += 1
        for local in self._local:
            local.append(batch)

    def _stage(self, task: PrepareRound) -> RoundMetadata:
        fragment = self.rule.fragment(task.tip)
        batches = tuple(self._local[fragment]) if task.contribute else ()
        self._staged = _Receipt(self._steps, len(batches), task.training_goes_on)
        samples = sum(batch.size for batch in batches)
        if samples:
            mean = sum(batch.size * batch.gradient for batch in batches) / samples
            self.buffers[fragment] = [Mean(mean, batches)] * self.shards
        return RoundMetadata(samples, probe=self._probe() if task.contribute else b"")

    def commit(self) -> object:
        staged, self._staged = self._staged, None
        return staged

    def applied(self, fragment: int, receipt: object) -> None:
        assert isinstance(receipt, _Receipt)
        self._steps_synced = max(self._steps_synced, receipt.steps)
        local = self._local[fragment]
        # Without the copy, the real weights would keep what was sent, and send it again.
        if receipt.copied or len(local) == receipt.sent:
            del local[: receipt.sent]

    def forget_local_steps(self) -> None:
        self._local = [[] for _ in self._local]
        self._steps_synced, self._unchecked = self._steps, {}

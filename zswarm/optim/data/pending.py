"""Works out which of a loader's batches each step() is for.

They are those that were yielded since the last step(), but for two kinds:

| kind | how it shows |
|---|---|
| fetched ahead by a framework | the first step() follows fewer backward passes than batches |
| thrown away | a `GradScaler` skips step(), or zero_grad() wipes the batch's gradient |
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from zswarm.optim.data.gradient_watch import GradientWatch
from zswarm.protocol.training.data import ranges
from zswarm.protocol.training.events import DataReturned
from zswarm.wire.training import Ranges

logger = logging.getLogger("zswarm.optim")


class StepBatches(NamedTuple):
    """What one step() has from the loader. With batches and no positions, it is only padding."""

    batches: int = 0
    positions: Ranges = ()


class PendingBatches:
    """The optimizer has one, and its loader fills it. Every rank's holds the whole job's positions.

    Args:
        tell: Hands an event to the coordinator.

    Attributes:
        batches: The positions of each, oldest first. Padding has none.
        lookahead: How many of the newest are not for the next step(). None until it is known.
        per_step: How many the last step() had.
        outdated: A step() has found that the run no longer wants what the loader has drawn.
    """

    def __init__(self, parameters: Sequence[Tensor], tell: Callable[[object], None]) -> None:
        self._watch, self._tell = GradientWatch(parameters), tell
        self.batches: list[Ranges] = []
        self.lookahead: int | None = None
        self.per_step = 1
        self.outdated = False
        self.scaler_decides = False  # it has looked at the optimizer, and step() has not followed
        self._computed = 0  # of the oldest batches, those whose gradients are in `.grad`
        self._wiped = False  # zero_grad() has followed a backward pass since the last batch
        self._refused_uneven = False

    # The loader's side

    def before_batch(self) -> None:
        """The script asks for another batch."""
        backward = self._watch.changed()
        if self.batches:
            if self.scaler_decides:
                self._find_lookahead()
                self.per_step = self._due() or self.per_step
                self._throw_away(self._due())
            elif self._wiped and not backward:
                self._throw_away(self._due())
            elif backward:
                self._computed = self._due()
            elif self.lookahead is None and not self._computed:
                self._watch.count_passes()
        self.scaler_decides = self._wiped = False

    def restart(self) -> None:
        """A new `for` begins, so a batch that has not been computed never will be."""
        self.before_batch()
        self._watch.stop_counting()
        unused, self.batches = self.batches[self._computed :], self.batches[: self._computed]
        self._tell(DataReturned(ranges.union_of(unused)))

    def clear(self) -> None:
        self._watch.stop_counting()
        self._pop(len(self.batches))
        self.lookahead, self.per_step, self.outdated = None, 1, False

    # The optimizer's side

    def zero_grad(self, clear: Callable[[], object]) -> None:
        """The batch in progress may get another backward pass, as under SAM, so it stays."""
        if not self.batches:
            clear()
            return
        self._wiped |= self._watch.changed()
        clear()
        self._watch.changed()
        if self._computed:
            self._throw_away(self._computed)

    def peek(self) -> StepBatches:
        """What step() would take now."""
        if not self.batches:
            return StepBatches()
        self._find_lookahead()
        own = self.batches[: self._due()]
        # The script weighs its batches alike. So a step that came out uneven, before the loader
        # knew how many batches it has, is drawn again. A script whose steps vary goes on.
        if not _is_even(own) and not self._refused_uneven:
            return StepBatches(len(own))
        return StepBatches(len(own), ranges.union_of(own))

    def take(self, step: StepBatches) -> None:
        """step() has begun with what `peek` gave."""
        if not step.batches:
            return
        self._watch.watch_few()
        self.per_step, drawn = step.batches, self._pop(step.batches)
        if drawn:
            self._refused_uneven = not step.positions
        if drawn and not step.positions:
            self._tell(DataReturned(drawn))
        if self.batches:
            self._watch.changed()

    def _due(self) -> int:
        return max(len(self.batches) - (self.lookahead or 0), 0)

    def _find_lookahead(self) -> None:
        passes = self._watch.stop_counting()
        if self.lookahead is None:
            self.lookahead = max(len(self.batches) - passes, 0) if passes else 0
            if self.lookahead:  # a loop that has passed over a batch looks just the same
                logger.warning(
                    "the first step() came after %d batches and %d backward passes, so the loader "
                    "takes it that the script fetches %d ahead. If the script has passed over a "
                    "batch instead, the wrong samples will count. Set loader.lookahead to be sure.",
                    len(self.batches),
                    passes,
                    self.lookahead,
                )

    def _throw_away(self, count: int) -> None:
        self._tell(DataReturned(self._pop(count), failed=True))

    def _pop(self, count: int) -> Ranges:
        popped, self.batches = self.batches[:count], self.batches[count:]
        self._computed, self.scaler_decides, self._wiped = 0, False, False
        return ranges.union_of(popped)


def _is_even(batches: list[Ranges]) -> bool:
    """Whether the mean of these batches' means gives each sample the same weight."""
    if len(set(batches)) < 2:
        return True
    sizes = set(map(ranges.size, batches))
    return len(sizes) == 1 and ranges.size(ranges.union_of(batches)) == len(batches) * sizes.pop()

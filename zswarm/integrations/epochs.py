"""Puts a `zswarm.DataLoader` in the place of a framework's own, and cuts it into epochs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from zswarm.errors import ConfigError
from zswarm.optim import DataLoader
from zswarm.optim.base import SwarmOptimizer

_TORCH_OPTIONS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def shared_loader(
    optimizer: SwarmOptimizer,
    loader: Any,
    epochs: float | None,
    seed: int,
    batches_per_step: int,
) -> DataLoader:
    """A loader like the torch one given, whose samples count once an epoch in the whole run.

    A `zswarm.DataLoader` is returned as it is.

    Raises:
        ConfigError: That loader draws its samples in a way that no ledger can follow.
    """
    if isinstance(loader, DataLoader):
        return loader
    if not isinstance(loader, data.DataLoader):
        raise _refusal(f"the training data is a {type(loader).__name__}, not one torch DataLoader")
    if isinstance(loader.dataset, data.IterableDataset):
        raise _refusal("the training dataset is a stream")
    batches: Any = loader.batch_sampler
    while hasattr(batches, "batch_sampler"):  # accelerate's share of one rank
        batches = batches.batch_sampler
    if type(batches) is not data.BatchSampler:
        raise _refusal("the loader makes its batches in a way of its own")
    if batches.drop_last:
        raise _refusal("drop_last leaves samples out", "Switch it off")
    size = batches.batch_size * batches_per_step
    if optimizer.batch_size_per_step not in (None, size):
        raise _refusal(
            f"batch_size_per_step is {optimizer.batch_size_per_step}, not the loader's {size}",
            "Leave it out, and give target_batch_size in samples",
        )
    shuffle = _shuffles(batches.sampler, len(loader.dataset))  # type: ignore[arg-type]
    options = {name: getattr(loader, name) for name in _TORCH_OPTIONS}
    return DataLoader(
        optimizer,
        loader.dataset,
        batches.batch_size,
        epochs=epochs,
        shuffle=shuffle,
        seed=seed,
        **options,
    )


def _shuffles(sampler: Any, length: int) -> bool:
    draws = getattr(type(sampler), "__iter__", None)  # a subclass may weigh or group
    if draws is data.DistributedSampler.__iter__ and len(sampler.dataset) == length:
        return bool(sampler.shuffle)
    if draws is data.SequentialSampler.__iter__ and len(sampler) == length:
        return False
    if (
        isinstance(sampler, data.RandomSampler)
        and not sampler.replacement
        and len(sampler) == length
    ):
        return True
    raise _refusal(f"the loader's {type(sampler).__name__} chooses the samples", "Use shuffle")


def _refusal(why: str, remedy: str = "Use a map-style dataset and a batch size") -> ConfigError:
    return ConfigError(
        f"the peers cannot share exact epochs, as {why}. {remedy}; or end the run by max_steps, "
        "with exact_epochs=False, and each peer keeps its own loader."
    )


class EpochPasses:
    """A `zswarm.DataLoader` as frameworks expect one: each pass over it is one epoch.

    A pass ends at the first step() after the run has entered a later epoch. The framework must call
    `begin_batch` for each batch, since it may draw ahead, and may drop what it has drawn.

    Args:
        on_end: Called as a pass ends.
    """

    def __init__(self, loader: DataLoader, on_end: Callable[[], object] = lambda: None) -> None:
        self.loader, self.dataset, self._on_end = loader, loader.dataset, on_end
        self._batches: Iterator[Any] | None = None
        self._not_begun: deque[Any] = deque()

    @property
    def epoch(self) -> int:
        """The run's, from 0. Only its end ends the last one."""
        epoch, epochs = int(self.loader.epoch), self.loader.epochs
        return epoch - 1 if epochs is not None and epoch >= epochs else epoch

    def __iter__(self) -> Iterator[Any]:
        if self._batches is None:
            self._batches = iter(self.loader)
        epoch, count = self.epoch, len(self._not_begun)
        yield from list(self._not_begun)
        while not count or count % (self.loader.batches_per_step or 1) or self.epoch <= epoch:
            try:
                self._not_begun.append(next(self._batches))
            except StopIteration:
                break
            count += 1
            self.loader.lookahead = len(self._not_begun)
            yield self._not_begun[-1]
        self._on_end()

    def begin_batch(self) -> None:
        """The oldest batch that was drawn is about to be computed, and so belongs to this step."""
        self._not_begun.popleft()
        self.loader.lookahead = len(self._not_begun)

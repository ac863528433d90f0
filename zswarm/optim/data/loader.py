"""zswarm.DataLoader: a run's batches, so that each sample counts once an epoch on all its peers."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data
from tqdm.auto import tqdm

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.optim.base import SwarmOptimizer
from zswarm.optim.data.sampler import LeasedSampler
from zswarm.optim.options import batch_size as check_batch_size
from zswarm.protocol.training.data import ledger, ranges
from zswarm.text import printable
from zswarm.wire.training import MAX_TALLY, DataPlan, Ledger

logger = logging.getLogger("zswarm.optim")

_MAX_PADDING = 1024  # batches beyond a whole step, before a script is taken never to step
_END = object()
_REFUSED_OPTIONS = {
    "sampler": "the run decides the order. To weigh samples, repeat them in the dataset",
    "batch_sampler": "the run decides the batches",
    "drop_last": "every sample counts, so the last batches may be short",
}


class DataLoader:
    """Yields batches until the run ends. In the run's history each sample counts once an epoch.

    Every peer passes the whole dataset. One pass over the loader covers all epochs, and the batches
    since the last step() belong to it, which gets their size from here. It has no length, as a
    peer's share depends on the others. Under torch.distributed it gives each rank its own samples,
    and making it and each next() are collective calls. See docs/data.md.

    Args:
        opt: The run's `Optimizer`, `DiLoCo` or `SparseLoCo`.
        dataset: A map-style dataset: it has a length, and takes indices.
        batch_size: Of this rank. Peers may differ in it, and so may a resumed run.
        epochs: The run ends after so many, or a fraction such as 1.5. None: the data never ends.
        shuffle, seed: The order, which is another in each epoch. All peers must agree.
        progress: Show a bar for the whole run.
        torch_options: For `torch.utils.data.DataLoader`, such as `num_workers`, `collate_fn` and
            `pin_memory`. Workers are persistent unless told otherwise.

    Raises:
        ConfigError: An argument is wrong, or the dataset is iterable-style or empty.
        SchemaMismatchError: From next(): the run has another dataset length, order or epochs.
            next() may also raise what step() does, since it takes part in rounds while it waits.
    """

    def __init__(
        self,
        opt: SwarmOptimizer,
        dataset: Any,
        batch_size: int,
        *,
        epochs: float | None = 1,
        shuffle: bool = True,
        seed: int = 0,
        progress: bool = False,
        **torch_options: Any,
    ) -> None:
        self.optimizer = _unwrapped(opt)
        self.dataset, self.epochs = dataset, epochs
        self.batch_size = check_batch_size("batch_size", batch_size)
        self._plan = _make_plan(_length_of(dataset), epochs, shuffle, seed)
        self._feed = feed = self.optimizer.feed
        self._shows_bar = arguments.flag("progress", progress) and feed.rank == 0
        options = _checked_options(torch_options)
        ahead = options.get("num_workers", 0) * (options.get("prefetch_factor") or 2)
        self._sampler = LeasedSampler(
            self._plan, self.batch_size, feed.rank, feed.ranks, ahead, feed.pending, feed.draw
        )
        self._make_torch_loader = functools.partial(
            torch.utils.data.DataLoader, dataset, batch_sampler=self._sampler, **options
        )
        try:
            self._torch = self._make_torch_loader()
        except (TypeError, ValueError) as error:
            raise ConfigError(f"torch's DataLoader refuses these options: {error}") from None
        self._pass: Iterator[Any] | None = None
        self._bar: Any = None
        self._began = self._ended = False
        self._token = feed.attach(self._plan, (self.batch_size, ahead))

    @property
    def epoch(self) -> float:
        """How many epochs of the run this peer's model has been trained on, with the fraction."""
        return ranges.size(self._ledger().done) / self._plan.length

    @property
    def skipped(self) -> int:
        """The samples that the run has given up, since their batch had no finite gradient."""
        return self._ledger().skipped

    @property
    def lookahead(self) -> int | None:
        """The batches that a framework has fetched beyond those of the step() in progress.

        Settable. None until the first step(), which finds it by counting backward passes.
        """
        return self._feed.pending.lookahead

    @lookahead.setter
    def lookahead(self, count: int) -> None:
        self._feed.pending.lookahead = arguments.whole("lookahead", count, 0, _MAX_PADDING)

    @property
    def batches_per_step(self) -> int:
        """The batches of the last step(). Set it to tell the loader before the first."""
        return self._feed.pending.per_step

    @batches_per_step.setter
    def batches_per_step(self, count: int) -> None:
        self._feed.pending.per_step = arguments.whole("batches_per_step", count, 1, 1 << 20)

    def __iter__(self) -> Iterator[Any]:
        """After a `break` or an error, another `for` goes on where the run stands."""
        self._require_newest()
        if self._ended or (not self._began and self.optimizer.finished):
            logger.warning(
                "'%s' has ended already, so its loader yields nothing. One pass covers all epochs: "
                "to train on, raise epochs or max_steps.",
                self.optimizer.run_id,
            )
        self._feed.pending.restart()
        self._began = False
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        while (batch := self._next()) is not _END:
            yield batch
        self._ended = True
        self._abandon_pass()
        self._feed.pending.restart()
        self._torch = self._make_torch_loader()  # so that the old one's workers exit
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _next(self) -> Any:
        self._require_newest()
        pending = self._feed.pending
        pending.before_batch()
        if not self._began:  # catch up first, and find out whether the run has this data
            self._feed.wait(self._sampler.wanted())
            self._began = True
        if pending.outdated:
            self._abandon_pass()
        while True:
            if self._shows_bar:
                self._update_bar()
            if self.optimizer.finished:
                return _END
            if self._pass is None:
                self._begin_pass()
                continue
            try:
                batch = next(self._pass)
            except StopIteration:
                self._pass = None
            except BaseException:
                self._abandon_pass()
                raise
            else:
                pending.batches.append(self._sampler.in_flight.popleft())
                return batch

    def _begin_pass(self) -> None:
        """A script that holds batches steps only once it gets more, so it must never wait."""
        sampler, pending = self._sampler, self._feed.pending
        held, per_step = pending.batches, pending.per_step
        if held.count(()) > _MAX_PADDING + per_step:
            raise ConfigError(
                f"the loader of '{self.optimizer.run_id}' has no samples left, and step() has not "
                "been called for those that it gave. It is only for training: to evaluate or "
                "inspect a dataset, use torch's DataLoader."
            )
        if len(held) % per_step:
            sampler.begin_with_padding(-len(held) % per_step)
        elif not sampler.begin_with_step():
            if not any(held):
                self._feed.wait(sampler.wanted())
                return
            sampler.begin_with_padding(1)
        self._pass = iter(self._torch)

    def _abandon_pass(self) -> None:
        self._pass, self._feed.pending.outdated = None, False
        self._feed.give_back(self._sampler.abandon())

    def _require_newest(self) -> None:
        if self._feed.token is not self._token:
            raise ConfigError(
                f"a newer zswarm.DataLoader feeds '{self.optimizer.run_id}', and a run has only "
                "one. For validation data, use torch's DataLoader."
            )

    def _ledger(self) -> Ledger:
        return ledger.replanned(self._feed.ledger or Ledger(self._plan), self._plan)

    def _update_bar(self) -> None:
        done = ranges.size(self._ledger().done)
        if self._bar is None:
            name, total = self.optimizer.run_id, self._plan.total or None
            self._bar = tqdm(desc=name, total=total, initial=done, unit=" samples")
        if done != self._bar.n:
            epoch, step = f"{self.epoch:.2f}", self.optimizer.local_epoch
            self._bar.set_postfix(epoch=epoch, step=step, refresh=False)
            self._bar.update(done - self._bar.n)


def _unwrapped(opt: Any) -> SwarmOptimizer:
    """accelerate's and Lightning's wrappers hold the optimizer as `optimizer`."""
    found = opt
    while (inner := getattr(found, "optimizer", None)) is not None:
        found = inner
    if not isinstance(found, SwarmOptimizer):
        raise ConfigError(
            "the first argument must be a zswarm.Optimizer, DiLoCo or SparseLoCo, "
            f"not a {type(opt).__name__}: "
            "call zswarm.DataLoader(opt, dataset, batch_size)"
        )
    return found


def _length_of(dataset: Any) -> int:
    kind = type(dataset).__name__
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise ConfigError("dataset is a torch DataLoader: pass its .dataset, and its options")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        names = printable(", ".join(map(str, list(dataset)[:5])), 100)
        raise ConfigError(f"dataset is a {kind} with the keys {names}: pass one of its splits")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, torch.utils.data.IterableDataset):
        raise ConfigError(
            f"dataset is a {kind}, which is iterable-style, but peers can only share out samples "
            "that have indices. Give it __len__ and __getitem__, or load it without "
            "streaming=True. To train on a stream, use torch's DataLoader, shuffle it with "
            "swarm.seed, and end the run with max_steps."
        )
    if not (length := len(dataset)):
        raise ConfigError("dataset is empty")
    return length


def _make_plan(length: int, epochs: Any, shuffle: Any, seed: Any) -> DataPlan:
    length, total = arguments.whole("the dataset's length", length, 1, MAX_TALLY), 0
    if epochs is not None:
        amount = arguments.amount("epochs", epochs, zero=False, highest=MAX_TALLY // length)
        total = max(int(amount) * length + round(amount % 1 * length), 1)
    seed = arguments.whole("seed", seed, 0, 2**63 - 1)
    return DataPlan(length, total, arguments.flag("shuffle", shuffle), seed if shuffle else 0)


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, why in _REFUSED_OPTIONS.items():
        if options.pop(name, None) not in (None, False):
            raise ConfigError(f"zswarm.DataLoader takes no {name}: {why}")
    if not options.get("in_order", True):
        raise ConfigError("zswarm.DataLoader needs in_order=True, to know each batch's samples")
    workers = arguments.whole("num_workers", options.get("num_workers", 0), 0, 1 << 16)
    # torch's pass is begun again whenever the run has had no samples to give for a moment.
    return {"persistent_workers": workers > 0, **options}

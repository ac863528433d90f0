"""What Optimizer and DiLoCo have in common: being a torch optimizer, and a peer of a run."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from zswarm import arguments
from zswarm.errors import ConfigError, NoGroupError, ZswarmError
from zswarm.optim import checkpoint, shards
from zswarm.optim import options as checks
from zswarm.optim.method import Method
from zswarm.optim.options import Options
from zswarm.optim.rank import Rank
from zswarm.optim.site import Site
from zswarm.optim.status import read_metrics
from zswarm.swarm import Swarm

if TYPE_CHECKING:
    from zswarm.results import RoundResult
    from zswarm.runtime.state_transfer.exchange import LoadedState, Progress

logger = logging.getLogger("zswarm.optim")

Self = TypeVar("Self", bound="SwarmOptimizer")


class SwarmOptimizer(torch.optim.Optimizer):
    # Nothing is forwarded by __getattr__: a fused optimizer's _step_supports_amp_scaling would
    # make GradScaler hand us gradients that are still scaled.

    def __init__(
        self,
        swarm: Swarm,
        method: Method,
        options: Options,
        site: Site,
        scheduler: Any,
        batch_size_per_step: int | None,
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise ConfigError(f"swarm must be a zswarm.Swarm, not a {type(swarm).__name__}")
        self.swarm = swarm
        self.batch_size_per_step = batch_size_per_step
        self._method, self._options, self._site = method, options, site
        self._replica = method.replica
        self._calls = threading.RLock()
        self._pid = os.getpid()
        self._skipped = 0
        # The gradients that a failed step() has counted, and their versions.
        self._counted: list[tuple[weakref.ref[torch.Tensor], int]] = []
        # Sets up torch's hooks, as its __init__ would, without making parameter groups.
        super().__setstate__({})
        self._replica.schedule.attach(scheduler)
        try:
            with torch.no_grad():
                self._rank = Rank(swarm, method, options, site, self.batch_size_per_step or 0)
        except BaseException:
            self._replica.schedule.release()
            raise

    @property
    def wrapped(self) -> torch.optim.Optimizer:
        """The optimizer that takes the steps."""
        return self._replica.optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.wrapped.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.wrapped.param_groups = groups

    @property
    def state(self) -> Any:
        return self.wrapped.state

    @state.setter
    def state(self, state: Any) -> None:
        self.wrapped.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.wrapped.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.wrapped.defaults = defaults

    @property
    def run_id(self) -> str:
        return self._options.run_id

    @property
    def local_epoch(self) -> int:
        """The global steps that this peer's model has taken. It may jump after catching up."""
        return self._replica.history.step

    @property
    def total_samples(self) -> int:
        """The samples of all peers that this peer's model has been trained on."""
        return self._replica.history.samples

    @property
    def last_round(self) -> RoundResult | None:
        """The round of the latest global step. Its weights are the contributors' samples."""
        return self._rank.last_round

    @property
    def batch_size_per_step(self) -> int | None:
        return self._batch_size

    @batch_size_per_step.setter
    def batch_size_per_step(self, size: int | None) -> None:
        self._batch_size = None if size is None else checks.batch_size("batch_size_per_step", size)

    @property
    def scheduler(self) -> Any:
        """Settable, for a scheduler that is made after the optimizer."""
        return self._replica.schedule.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        with self._calls, self._replica.lock:
            self._replica.schedule.attach(scheduler)
            self._replica.edits += 1

    @property
    def allow_state_sharing(self) -> bool:
        return self._options.allow_state_sharing

    @allow_state_sharing.setter
    def allow_state_sharing(self, sharing: bool) -> None:
        self._options.allow_state_sharing = arguments.flag("allow_state_sharing", sharing)
        if self._rank.exchange is not None:
            self._rank.exchange.transfer.sharing = sharing
        if self._rank.conductor is not None and not self._rank.closed:
            self._rank.conductor.seat.board.amend(sharing=sharing)

    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None
    ) -> Any:
        """Count the gradients of one batch, and take part in a global step if one is due.

        Args:
            closure: Computes the loss and its gradients. Its value is returned.
            batch_size: This rank's samples or tokens since the last step().
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        size = self._size_of(batch_size)
        rank, replica = self._rank, self._replica
        with self._calls, torch.no_grad():
            self._require_open()
            if replica.set_aside is not None:
                raise ConfigError("step() cannot be called inside global_weights()")
            replica.require_same_parameters()
            if self._is_retry():
                size = 0
            rank.gradients = replica.gradients()
            try:
                finite = shards.all_finite([grad for grad in rank.gradients if grad is not None])
                size, flawed, unverified = self._site.total(
                    size, not finite, replica.unverified is not None
                )
                if flawed:
                    self._note_skipped()
                usable = size > 0 and not flawed
                self._site.conduct(lambda: rank.conducting.step(size, usable, bool(unverified)))
            except NoGroupError:
                self._counted = [(weakref.ref(grad), grad._version) for grad in self._grads()]
                raise
            else:
                self._counted = []
            finally:
                rank.gradients = []
        return loss

    def _grads(self) -> list[torch.Tensor]:
        return [p.grad for p in self._replica.parameters if p.grad is not None]

    def _is_retry(self) -> bool:
        """Whether step() is called again for a batch that it has counted before it failed."""
        if not self._counted or len(grads := self._grads()) != len(self._counted):
            return False
        return all(
            known() is grad and version == grad._version
            for (known, version), grad in zip(self._counted, grads, strict=True)
        )

    def _size_of(self, batch_size: int | None) -> int:
        if batch_size is not None:
            return checks.batch_size("batch_size", batch_size, lowest=0)
        if self.batch_size_per_step is None and self._method.target is not None:
            raise ConfigError(
                "the size of this batch is unknown: pass batch_size to step(), "
                "or batch_size_per_step to the optimizer"
            )
        return self.batch_size_per_step or 1

    def _note_skipped(self) -> None:
        self._skipped += 1
        if self._skipped.bit_count() == 1:
            logger.warning(
                "'%s' skipped a batch whose gradient holds NaN or infinity (%d so far)",
                *(self.run_id, self._skipped),
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.wrapped.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError("a run's parameters are fixed: add the group before wrapping")

    def report(self, **metrics: Any) -> None:
        """Give numbers to the dashboard. `loss` also makes its curve."""
        numbers = read_metrics(metrics)
        if self._rank.conductor is not None:
            self._rank.conductor.seat.status.report(self.local_epoch, numbers)

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs. Under FSDP it holds this rank's shard."""
        with self._calls, self._replica.lock:
            return checkpoint.save(self._method, self._site.shard)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint, weights included. If the run is ahead, the next step() catches up.

        A plain torch optimizer's state is loaded into the wrapped one.
        """
        rank, replica = self._rank, self._replica
        conductor = None if rank.closed else rank.conductor
        checkpoint.check_inner(replica, state_dict)
        if "zswarm" not in state_dict:
            with self._calls, replica.lock:
                rank.watch_weights(replica.unverified)  # so that the next step() sees an edit
                checkpoint.load_inner(replica, state_dict, copy=True)
            return
        history = checkpoint.check(self._method, self._site.shard, state_dict)
        turn = conductor.turn(collective=False) if conductor else contextlib.nullcontext()
        with self._calls, turn, replica.lock:
            other_chain = history.head != replica.history.head
            rank.load(state_dict, history, copy=True)
            rank.watch_weights(state_dict["zswarm"]["fingerprint"])
            if conductor and other_chain:
                conductor.seat.rewind()

    def load_state_from_peers(
        self, timeout: float | None = None, progress: Progress = None
    ) -> LoadedState:
        """Replace this peer's state with the run's. step() does so by itself when it is behind."""
        timeout = checks.timeout(timeout)
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise ConfigError("progress must be None, True, False or a function of (done, total)")
        rank = self._rank
        with self._calls, torch.no_grad():
            self._require_open()
            self._site.conduct(lambda: rank.conducting.reload(timeout, progress))
        assert rank.last_load is not None
        return rank.last_load

    def _require_open(self) -> None:
        if self._rank.closed:
            raise ZswarmError(f"the optimizer of '{self.run_id}' is closed, or its swarm is")

    def close(self) -> None:
        """Leave the run at once. The swarm stays open, and state_dict() still works."""
        if os.getpid() == self._pid:
            self._rank.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a zswarm optimizer is a live peer: save or copy its state_dict()")

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self.run_id}', step {self.local_epoch}, {self.wrapped!r})"

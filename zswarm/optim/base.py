"""What Optimizer and DiLoCo have in common: being a torch optimizer, and a peer of a run."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from zswarm import arguments
from zswarm.errors import ConfigError, RemoteError, ZswarmError
from zswarm.optim import accelerate_wrapper, open_runs
from zswarm.optim import options as checks
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.data.feed import DataFeed
from zswarm.optim.data.pending import StepBatches
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.reporter import read_metrics
from zswarm.optim.driver.run_driver import RunDriver
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.last_step import LastStep
from zswarm.optim.options import Options
from zswarm.optim.state import checkpoint, distributed_checkpoint
from zswarm.optim.state.replica import UNFREEZING
from zswarm.optim.state.serialization import on_host
from zswarm.protocol.training.data import ranges
from zswarm.protocol.training.ending import has_ended
from zswarm.protocol.training.events import (
    DataAwaited,
    DataWanted,
    JoinCalled,
    MaxStepsChanged,
    ReloadCalled,
    StepCalled,
)
from zswarm.swarm import Swarm
from zswarm.wire.training import MAX_TALLY, Contribution

if TYPE_CHECKING:
    from zswarm.results import RoundResult, StepResult
    from zswarm.runtime.state_transfer.exchange import LoadedState, Progress

logger = logging.getLogger("zswarm.optim")

Self = TypeVar("Self", bound="SwarmOptimizer")

# GradScaler talks to a fused optimizer through the first two.
# Frameworks follow `optimizer` to the innermost optimizer, and would step that one.
_NOT_FORWARDED = ("grad_scale", "found_inf", "optimizer")


class SwarmOptimizer(torch.optim.Optimizer):
    """The script's side of a run: it checks each call, and hands it to the `RunDriver`.

    Under torch.distributed the constructor, step() and load_state_from_peers() are collective
    calls. Signal handlers, Ctrl-C included, run only while a call waits or after it, so they always
    find the weights and `local_epoch` in agreement.

    The wrapped optimizer's own public methods and attributes are forwarded.

    Attributes:
        algorithm: The training method. Framework integrations ask it what they need to know.
        feed: What a `DataLoader` uses of the run.
    """

    def __init__(
        self,
        swarm: Swarm,
        algorithm: Algorithm,
        options: Options,
        group: ReplicaGroup,
        scheduler: Any,
        batch_size_per_step: int | None,
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise ConfigError(f"swarm must be a zswarm.Swarm, not a {type(swarm).__name__}")
        self.swarm = swarm
        self.algorithm, self._options, self._group = algorithm, options, group
        self.batch_size_per_step = batch_size_per_step
        accelerate_wrapper.forward_settings(SwarmOptimizer)
        self._replica = algorithm.replica
        self._calls = threading.RLock()
        self._in_call = False
        self._pid = os.getpid()
        self._skipped = self._found_bad = 0
        self._last_step = LastStep(options.run_id)
        # The gradients that a failed step() has used up, and their versions.
        self._spent: list[tuple[weakref.ref[torch.Tensor], int]] = []
        # Sets up torch's hooks, as its __init__ would, without making parameter groups.
        super().__setstate__({})
        self._driver = RunDriver(swarm, algorithm, options, group)
        self.feed = DataFeed(self._driver, group, self._replica, self._await_data)
        try:
            open_runs.register(self._driver, swarm, options, self._replica)
            self._replica.schedule.attach(scheduler)
            with torch.no_grad():
                if self._replica.mode.take_over():
                    algorithm.adopt_weights()
                self._driver.open(self.batch_size_per_step or 0)
            with self._call() as signals:
                self._driver.call(JoinCalled(), signals)
            self._replica.guard.watch_loads()
            self._last_step.loaded(self.local_epoch)
        except BaseException:
            self._driver.close(linger=0)
            raise

    def __getattr__(self, name: str) -> Any:
        if self._forwards(name) and hasattr(self.wrapped, name):
            value = getattr(self.wrapped, name)
            if callable(value) and "step" in name.split("_"):  # such as SAM's second_step()
                raise AttributeError(
                    f"{name}() would step on this peer's own gradient, outside the run. Only "
                    "step() takes part in one."
                )
            return value
        return super().__getattribute__(name)  # raises what an ordinary class would

    def __setattr__(self, name: str, value: Any) -> None:
        wrapped = vars(self.wrapped) if self._forwards(name) else {}
        if name in wrapped and not callable(wrapped[name]):  # frameworks patch methods of ours
            setattr(self.wrapped, name, value)
        else:
            super().__setattr__(name, value)

    def _forwards(self, name: str) -> bool:
        hidden = name.startswith("_") or name in _NOT_FORWARDED
        ours = hasattr(type(self), name) or name in vars(self)
        return not (hidden or ours) and "_replica" in vars(self)

    @property
    def wrapped(self) -> torch.optim.Optimizer:
        """The optimizer that takes the steps. For a list it stands for all, and `[i]` gives one."""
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
    def contributions(self) -> dict[str, Contribution]:
        """The `samples` and `steps` that each member, or else each peer's name, has in this model.

        They add up to `total_samples`, but for those of names beyond the first 512, and those of a
        checkpoint that has no such counts.
        """
        return {entry.name: entry for entry in self._replica.history.contributions}

    @property
    def last_round(self) -> RoundResult | None:
        """The round of the latest global step. Its weights are the contributors' samples."""
        return self._driver.runner.last_round

    @property
    def finished(self) -> bool:
        """Whether the run has ended. The model then holds its final weights."""
        return has_ended(self._replica.history, self.max_steps or 0, self.feed.plan)

    @property
    def last_step(self) -> StepResult | None:
        """What the latest step() did. None before the first."""
        return self._last_step.result

    def every(self, n: int) -> bool:
        """Whether `local_epoch` reached or passed a multiple of `n` with the latest step().

        Raises:
            ConfigError: `n` is not a whole number above 0.
        """
        return self._last_step.passed_multiple_of(arguments.whole("n", n, 1, MAX_TALLY))

    @property
    def max_steps(self) -> int | None:
        """The global step with which the run ends. Settable."""
        return self._options.max_steps

    @max_steps.setter
    def max_steps(self, steps: int | None) -> None:
        self._options.max_steps = checks.max_steps(steps)
        self._driver.tell(MaxStepsChanged(self._options.max_steps or 0))

    @property
    def batch_size_per_step(self) -> int | None:
        return self._options.batch_size_per_step

    @batch_size_per_step.setter
    def batch_size_per_step(self, size: int | None) -> None:
        # Not kept on `self`, which may be Lightning's wrapper: that is a subclass of this class.
        size = None if size is None else checks.batch_size("batch_size_per_step", size)
        self._options.batch_size_per_step = size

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
        self._driver.set_sharing(sharing)

    @property
    def follower_share(self) -> float:
        """The most of this peer's time that followers may take. With 1 they never have to wait."""
        return self._options.follower_share

    @follower_share.setter
    def follower_share(self, share: float) -> None:
        share = arguments.amount("follower_share", share, zero=False, highest=1)
        self._options.follower_share = share

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """True would get us gradients that are still scaled, whatever the wrapped optimizer says.

        A GradScaler asks just before it calls or skips step(), and gives no other sign of a skip.
        """
        if self.feed.pending.batches:
            self.feed.pending.scaler_decides = True
            self._last_step.skipped_by_scaler()  # unless step() follows
        self._driver.note_scaler_check()
        return False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None
    ) -> Any:
        """Count the gradients of one batch, and take part in a global step if one is due.

        Args:
            closure: Computes the loss and its gradients. Its value is returned.
            batch_size: This rank's samples or tokens since the last step(). With 0 nothing is
                counted, and the model is only brought up to date. By default the size that the
                run's `DataLoader` gives, or else `batch_size_per_step`.

        Raises:
            NoGroupError: A step was due, but no group formed in time. Go on with the next batch,
                or call step() again: unchanged gradients are not counted twice.
            NoDonorError, ZswarmTimeout: The run is ahead, and its state could not be had.
            NonFiniteError: This peer's contribution holds NaN or infinity.
            SchemaMismatchError: The run belongs to peers with another model or other settings.
            RemoteError: Another rank of this torch.distributed job has raised.
            ZswarmError: The optimizer is closed.
        """
        if not self.state and distributed_checkpoint.is_calling():
            return None  # it steps an optimizer without state on zero gradients, to make some
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        driver, before = self._driver, self.local_epoch
        driver.batch_spent, driver.refusal = False, "error"
        drawn = self.feed.pending.peek()
        try:
            self._take_part(lambda: self._read_batch(batch_size, drawn))
        except BaseException:
            if driver.batch_spent:
                self._spent = [(weakref.ref(grad), grad._version) for grad in self._grads()]
            raise
        finally:
            self._note_outcome(drawn, before)
        self._spent = []
        return loss

    def _note_outcome(self, drawn: StepBatches, epoch_before: int) -> None:
        refusal = self._driver.refusal
        if refusal == "empty" and drawn.batches and not drawn.positions:
            refusal = "padding"
        self.feed.pending.outdated |= refusal == "duplicate"
        self._last_step.ended(refusal, epoch_before, self.local_epoch)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _await_data(self, wanted: DataWanted) -> None:
        def describe() -> DataAwaited:
            error = None
            try:
                self._require_own_weights("a DataLoader cannot wait for the run")
            except Exception as raised:
                error = raised
            return DataAwaited(
                wanted, any(self._agree(error, self._replica.unverified is not None))
            )

        self._take_part(describe)

    def _require_own_weights(self, otherwise: str) -> None:
        self._driver.require_open()
        if self._replica.set_aside is not None:
            raise ConfigError(f"{otherwise} inside global_weights()")

    def _take_part(self, describe: Callable[[], object]) -> None:
        """Make a call in which the run may take global steps. `describe` gives its event."""
        with self._call() as signals, self._replica.guard.stepping():
            try:
                self._driver.call(describe(), signals)
            finally:
                self._driver.runner.gradients = []
        while self._found_bad < self.algorithm.found_bad:
            self._found_bad += 1
            self._note_skipped()

    @contextlib.contextmanager
    def _call(self, pause: bool = True) -> Iterator[DeferredSignals]:
        """One call that may change the model. Other threads wait for it, and signals are held.

        With `pause`, an optimizer's own eval() is undone for the time of the call.
        """
        with self._calls, DeferredSignals() as signals, torch.no_grad():
            if self._in_call:
                raise ZswarmError(
                    "a signal handler or a hook cannot step or load an optimizer that is inside "
                    "step(): set a flag there, and act on it in the training loop"
                )
            self._in_call = True
            try:
                self.algorithm.follow_model()
                with self._replica.mode.in_training() if pause else contextlib.nullcontext():
                    yield signals
            finally:
                self._in_call = False

    def _read_batch(self, batch_size: int | None, drawn: StepBatches) -> StepCalled:
        """Check the batch, and add up the ranks'. If one rank raises, so do the others."""
        replica, error, size, finite = self._replica, None, 0, True
        try:
            self._require_own_weights("step() cannot be called")
            size = self._size_of(batch_size, drawn)
            if replica.mode.evaluating and size:
                raise ConfigError("step() cannot count a batch after eval(): call train() first")
            replica.follow_changes()
            gradients = self._driver.runner.gradients = replica.gradients()
            finite = self.algorithm.may_take(gradients)
        except Exception as raised:
            error = raised
        size, flawed, unverified = self._agree(
            error, size, not finite, replica.unverified is not None
        )
        if flawed:
            self._note_skipped()
        if drawn.positions and not size:
            drawn = StepBatches()  # batch_size=0 on all ranks: they wait for the next step()
        self.feed.pending.take(drawn)
        if size and not drawn.batches and not self.finished:
            self.feed.note_other_data(self.run_id)
        return StepCalled(size, size > 0 and not flawed, bool(unverified), drawn.positions)

    def _agree(self, error: Exception | None, *counts: int) -> list[int]:
        """Add up the ranks' counts. If any rank has an error, all raise before the call begins."""
        try:
            failed, *totals = self._group.total(error is not None, *counts)
        except Exception as broken:  # such as a process group that was destroyed after close()
            raise error or broken from None
        if failed:
            raise error or RemoteError("another rank of this job has refused the call")
        return totals

    def _grads(self) -> list[torch.Tensor]:
        return [p.grad for p in self._replica.parameters if p.grad is not None]

    def _is_retry(self) -> bool:
        """Whether step() is called again for a batch that it used up before it failed."""
        if not self._spent or len(grads := self._grads()) != len(self._spent):
            return False
        return all(
            known() is grad and version == grad._version
            for (known, version), grad in zip(self._spent, grads, strict=True)
        )

    def _size_of(self, batch_size: int | None, drawn: StepBatches) -> int:
        if batch_size is not None:
            batch_size = checks.batch_size("batch_size", batch_size, lowest=0)
        if (drawn.batches and not drawn.positions) or (not drawn.batches and self._is_retry()):
            return 0
        if batch_size is not None:
            return batch_size
        if drawn.batches or self.finished:  # the ranks' sizes are added up
            return ranges.size(drawn.positions) if self._group.rank == 0 else 0
        if self.batch_size_per_step is None and self.algorithm.needs_batch_size:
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
        """Reset `.grad`. The batches that step() has counted are not affected."""
        self.feed.pending.zero_grad(lambda: self.wrapped.zero_grad(set_to_none))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError(f"a run's parameter groups are fixed. {UNFREEZING}.")

    def report(self, **metrics: Any) -> None:
        """Give up to 32 numbers to the dashboard. Each gets a curve by global step.

        Raises:
            ConfigError: A value is not one number, or there are too many names.
        """
        self._driver.report(read_metrics(metrics))

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, weights included. Under FSDP it holds this rank's shard.

        As in torch, its tensors are the live ones: save or copy it before the next step().

        Raises:
            ConfigError: The state holds something that cannot be saved, which it names.
        """
        accelerate_wrapper.forward_settings(SwarmOptimizer)  # its prepare() calls this method
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state = self._checkpoint()
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        if distributed_checkpoint.is_calling():
            return distributed_checkpoint.pack(state, self._replica, self._group.shard)
        return state

    def _checkpoint(self) -> checkpoint.State:
        with self._calls, self._replica.lock:
            if DeferredSignals.forcing and self._driver.runner.changes_model:
                raise ZswarmError(
                    "a global step is half applied, so there is no whole state to save. Keep the "
                    "previous checkpoint."
                )
            if self._replica.is_half_updated:
                logger.warning(
                    "'%s': the last update of the model broke off, so this state may be half "
                    "stepped. Keep the previous checkpoint too.",
                    self.run_id,
                )
            state = checkpoint.save(self.algorithm, self._group.shard)
        state["zswarm"]["run_id"] = self.run_id
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint, weights included. If the run is ahead, the next step() catches up.

        A plain torch optimizer's state is loaded into the wrapped one.

        Raises:
            ConfigError: It is damaged, or does not fit this model or optimizer, or a hook or the
                scheduler has raised. Nothing has changed.
        """
        state = distributed_checkpoint.unpack(state_dict, self._group.shard)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = hook(self, dict(state)) or state
        with self._calls:
            # These hooks must see the loaded weights, so only a copy can undo the load for them.
            hooks = list(self._optimizer_load_state_dict_post_hooks.values())
            before = on_host(self._checkpoint(), copy=True) if hooks else None
            self._load(state)
            try:
                for post_hook in hooks:
                    post_hook(self)
            except Exception as error:
                self._load(before)
                raise checkpoint.load_refused(error) from error

    def _load(self, state: Any) -> None:
        ours = isinstance(state, Mapping) and "zswarm" in state
        with self._call(pause=ours) as signals:
            if not ours:
                checkpoint.load_plain(self._replica, state)
                return
            checkpoint.check(self.algorithm, self._group.shard, state)
            self._driver.load(state, signals)
            self._last_step.loaded(self.local_epoch)
            self._replica.mode.evaluating = state["zswarm"].get("evaluating", False)

    def load_state_from_peers(
        self, timeout: float | None = None, progress: Progress = None
    ) -> LoadedState:
        """Replace this peer's state with the run's. step() does so by itself when it is behind.

        Args:
            timeout: Bounds the call. None goes on while bytes arrive.
            progress: A function of (done, total) in bytes, True for a bar, or False for none.
                None shows a bar on a terminal.

        Returns:
            The donors, the bytes and the time. Its `metadata` holds the loaded `local_epoch`.

        Raises:
            NoDonorError: No other peer could give the state. The model is untouched.
            ZswarmTimeout: The download outlasted `timeout`. The model is untouched.
        """
        timeout = checks.timeout(timeout)
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise ConfigError("progress must be None, True, False or a function of (done, total)")
        runner = self._driver.runner
        with self._call() as signals:
            error = None
            try:
                self._driver.require_open()
            except ZswarmError as closed:
                error = closed
            self._agree(error)
            runner.progress = progress
            try:
                self._driver.call(ReloadCalled(timeout), signals)
            finally:
                runner.progress = None
        self._last_step.loaded(self.local_epoch)
        assert runner.last_load is not None
        return runner.last_load

    def close(self, linger: float | None = None) -> None:
        """Leave the run. The swarm stays open, and state_dict() still works.

        Another thread or a signal handler may call it, but no callback of `Swarm.watch`. A step()
        that is waiting then raises.

        Args:
            linger: If the run has finished, how many seconds to stay while another peer lacks the
                final model. None: `timeout`, or else 60 s, and 10 minutes during a download.
        """
        if linger is not None:
            linger = arguments.seconds("linger", linger)
        if os.getpid() == self._pid:
            self._driver.close(linger)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a zswarm optimizer is a live peer: save or copy its state_dict()")

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self.run_id}', step {self.local_epoch}, {self.wrapped!r})"

"""Drives one averager's steps, from the call of step() to its future's outcome."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zswarm.errors import ZswarmError
from zswarm.net.reactor import Timer
from zswarm.protocol.peer import Peer
from zswarm.protocol.round.member import moves_data
from zswarm.protocol.round.norm_limit import MAJORITY
from zswarm.protocol.step_events import CancelStep, StartStep, StepDone, StepFailed
from zswarm.results import RoundResult
from zswarm.runtime import gil
from zswarm.runtime.averaging.round_executor import RoundExecutor
from zswarm.runtime.averaging.schema_exchange import SchemaExchange
from zswarm.runtime.averaging.step_errors import step_error
from zswarm.runtime.averaging.tensor_lock import TensorLock
from zswarm.runtime.engine import Engine
from zswarm.runtime.futures import Cancellable
from zswarm.runtime.round_log import RoundLog
from zswarm.runtime.rpc import RpcService
from zswarm.runtime.signal_safety import Latch
from zswarm.wire.base import Malformed
from zswarm.wire.member import AveragerInfo, Mode
from zswarm.wire.rounds import Begin
from zswarm.wire.values import decode_value

if TYPE_CHECKING:
    from zswarm.tensors.workspace import Workspace

logger = logging.getLogger("zswarm")

_WARN_AFTER = 5.0  # seconds beyond matchmaking_time
_COMMIT_SECONDS = 1.0  # how long close() waits for a commit that has begun
_QUICK_COMMIT_BYTES = 256 * 1024


@dataclass(slots=True)
class StepCall:
    """One call of step()."""

    started: float  # by time.monotonic()
    background: bool  # wait=False
    measured_norm: bool = False  # for max_norm_ratio; a caller that gives its own warns by itself
    begun: bool = False  # the machines have heard of it
    shortened_switch_interval: bool = False
    cancelling: bool = False  # its caller has asked, so "cancelled" is not an error
    cancelled: bool = False
    warning: Timer | None = None  # logs why a long wait goes on


class StepDriver:
    """Starts, cancels and settles the steps of one `Averager`, one at a time.

    A step passes through three threads:

    1. The caller's: `start` queues the step for the state machines, and returns a future.
    2. The I/O thread: `AveragerRegistry` calls `on_prepare` for each round that the step tries, and
    then either `on_done` or `on_failed`.
    3. A pool thread: copies the result into the tensors, or builds the error, and settles the
    future. A small blocking step does this on the I/O thread, which saves a thread switch.
    """

    def __init__(
        self,
        engine: Engine,
        round_log: RoundLog,
        info: AveragerInfo,
        tensor_lock: TensorLock,
        workspace: Workspace | None,
    ) -> None:
        self._engine = engine
        self._round_log = round_log
        self._rpc = engine.service(RpcService)
        self._tensor_lock = tensor_lock
        self._lock = threading.RLock()
        self._pending: StepCall | None = None  # whoever takes it out must settle it
        self._future: Cancellable[RoundResult] | None = None  # until that has happened
        self._closed = False
        self._times_too_few = 0
        self.info = info
        self.schema = None if workspace is None else workspace.schema
        self.executor = RoundExecutor(engine, workspace, engine.service(SchemaExchange).fetch)
        self.opened = Latch()
        self.last_step: float | None = None  # when a step last began or ended

    @property
    def rounds(self) -> int:
        return self._tensor_lock.version()[0]

    def start(self, call: StartStep, pending: StepCall) -> Cancellable[RoundResult]:
        """Start a step. The caller has called `TensorLock.begin_round`; settling undoes that."""
        future: Cancellable[RoundResult] = Cancellable(lambda: self._try_cancel(pending))
        with self._lock:
            self._engine.check()
            if self._closed:
                raise ZswarmError(f"the averager of {self.info.prefix!r} is closed")
            self._future, self._pending, self.last_step = future, pending, pending.started
            # Under the lock, so that the start reaches the machines before any close.
            self._engine.reactor.call(lambda: self._on_start(call, pending))
        return future

    def abandon(self, pending: StepCall) -> None:
        """Clean up after a step() that raised at any point: cancel it, or free the tensors."""
        if self._pending is pending:
            self._try_cancel(pending)
        elif not pending.begun:
            # This step never reached the machines, so nothing else will free the tensors.
            self._tensor_lock.end_round(pending)

    def free_buffers(self) -> None:
        with self._lock:  # so that no step starts meanwhile
            if self._future is None:
                self.executor.release()

    def close(self, withdraw: Callable[[], None]) -> None:
        """End any step, and free the buffers. `withdraw` takes the averager out of the swarm."""
        with self._lock:
            self._closed = True
            future = self._future
        # Leaving in the midst of a commit would make the others take us for failed.
        if future is not None and self._committing():
            future.settled.wait(_COMMIT_SECONDS)
        withdraw()
        if future is not None:
            future.settled.wait()  # by now at most the copy into the tensors is left
        self.executor.release()

    def stop(self, error: BaseException) -> None:
        """Fail the pending step, as the swarm has closed or crashed."""
        self.opened.set()
        if (pending := self._take_pending()) is not None:
            self._settle(pending, error)

    def _committing(self) -> bool:
        """Whether this peer has reported that it holds the result, so that others rely on it."""

        def holds(peer: Peer) -> bool:
            step = peer.steps.steps.get(self.info.prefix)
            return step is not None and step.round is not None and step.round.held

        try:
            return self._pending is not None and self._engine.query(holds)
        except ZswarmError:
            return False

    # On the I/O thread

    def _on_start(self, call: StartStep, pending: StepCall) -> None:
        if self._pending is not pending:
            return
        pending.begun = True
        if not call.lenient:
            delay = call.request.patience + _WARN_AFTER
            pending.warning = self._engine.reactor.call_later(delay, self._warn)
        self._engine.dispatch(call)

    def _warn(self) -> None:
        steps, prefix = self._engine.peer.steps, self.info.prefix
        if prefix in steps.steps and steps.steps[prefix].round is None:
            logger.warning("still waiting: %s", steps.explain(prefix))

    def _try_cancel(self, pending: StepCall) -> bool:
        """Ask the machines to cancel the step, and return whether they did. From any thread."""

        def cancel(_: Peer) -> None:
            if self._pending is pending:
                pending.cancelling = True
                if pending.begun:
                    self._engine.dispatch(CancelStep(self.info.prefix))
                else:
                    self.on_failed(StepFailed(self.info.prefix, "cancelled", ""))
                # Unless the event is still queued, a step that is left has refused.
                pending.cancelling = self._engine.has_events

        try:
            self._engine.query(cancel)
        except ZswarmError:
            return False
        return pending.cancelled

    def on_prepare(self, begin: Begin) -> None:
        with self._lock:
            pending = self._pending
            if pending is not None and pending.background and not pending.shortened_switch_interval:
                pending.shortened_switch_interval = True
                gil.shorten_switch_interval()
        self.executor.prepare(begin)

    def on_done(self, done: StepDone) -> None:
        if (pending := self._take_pending()) is None:
            return
        current = self.executor.current if moves_data(done.begin) else None
        quick = current is None or (current.inline and sum(current.sizes) <= _QUICK_COMMIT_BYTES)
        # Done-callbacks are the user's code, so a background step never ends on the I/O thread.
        plain = not pending.background and sum(map(len, done.gathers)) <= 4096
        if quick and plain and self._tensor_lock.writing.acquire(blocking=False):
            try:
                self._commit(pending, done)
            finally:
                self._tensor_lock.writing.release()
        else:
            self._engine.spawn(lambda: self._commit(pending, done))

    def on_failed(self, failed: StepFailed) -> None:
        if (pending := self._take_pending()) is None:
            return
        if failed.failure == "cancelled" and pending.cancelling:
            pending.cancelled = True
            self._engine.spawn(self._finish(pending).mark_cancelled)
        else:
            self._engine.spawn(lambda: self._fail(pending, failed))

    # On any thread

    def _take_pending(self) -> StepCall | None:
        """Claim the pending step. Only one caller gets it, and that one must settle it."""
        with self._lock:
            pending, self._pending = self._pending, None
        if pending is not None and pending.warning is not None:
            pending.warning.cancel()
        return pending

    def _finish(self, pending: StepCall) -> Cancellable[RoundResult]:
        """Free the tensors for the next call, and return the future to settle."""
        if pending.shortened_switch_interval:
            gil.restore_switch_interval()
        # An error's traceback holds the caller's frames, so no settled future is kept.
        future, self._future = self._future, None
        assert future is not None
        self.last_step = time.monotonic()
        self._tensor_lock.end_round(pending)
        return future

    def _settle(self, pending: StepCall, outcome: RoundResult | BaseException) -> None:
        future = self._finish(pending)
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    def _commit(self, pending: StepCall, done: StepDone) -> None:
        members = done.begin.members
        try:
            gathered = {
                s.peer: self._decode_gather(g) for s, g in zip(members, done.gathers, strict=True)
            }
            with self._tensor_lock.overwriting(done.begin.rounds):
                if moves_data(done.begin):
                    assert self.executor.current is not None
                    self.executor.current.commit()
        except Exception as error:
            self._settle(pending, error)
            return
        left_out = {member.peer: member.norm_ratio for member in members if member.norm_ratio}
        result = RoundResult(
            round_id=done.begin.round,
            peers=tuple(gathered),
            gathered=gathered,
            weights={member.peer: member.weight for member in members},
            attempts=done.attempts,
            seconds=time.monotonic() - pending.started,
            bytes_sent=done.bytes_sent,
            bytes_received=done.bytes_received,
            contributors=tuple(member.peer for member in members if member.mode is not Mode.AUX),
            outliers=done.outliers | left_out,
            phases=done.phases,
            setbacks=tuple(done.setbacks),
            left_out=left_out,
        )
        self._round_log.committed(done.prefix, result, done.slowest)
        self._warn_if_too_few(pending, result)
        self._settle(pending, result)

    def _warn_if_too_few(self, pending: StepCall, result: RoundResult) -> None:
        counted = sum(weight > 0 for weight in result.weights.values())
        if self.schema is None or len(result.contributors) < 2 or not 0 < counted < MAJORITY:
            return
        if self.schema.reduction != "mean":
            effect = (
                f"reduction={self.schema.reduction!r} took the plain mean, and protected nobody"
            )
        elif pending.measured_norm and counted + len(result.left_out) < MAJORITY:
            effect = "max_norm_ratio could not tell for sure which is wrong"
        else:
            return
        self._times_too_few += 1
        if self._times_too_few.bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
            logger.warning(
                "only %d of the peers contributed to a round of %r, so %s. It needs %d.",
                *(counted, self.info.prefix, effect, MAJORITY),
            )

    def _decode_gather(self, gather: bytes) -> Any:
        """One member's bad value reads as None on all, and does not cost them the round."""
        try:
            return decode_value(gather) if gather else None
        except Malformed:
            self._rpc.malformed += 1
            return None

    def _fail(self, pending: StepCall, failed: StepFailed) -> None:
        try:
            error: BaseException = step_error(failed, self.schema, self.executor, self._engine)
        except Exception as unexpected:
            error = unexpected
        if failed.failure != "cancelled":
            self._round_log.failed(failed.prefix, [*failed.setbacks, str(error)])
        self._settle(pending, error)

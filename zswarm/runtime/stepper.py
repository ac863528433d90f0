"""One averager's steps, from the call to its future's outcome."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zswarm.errors import (
    NoGroupError,
    NonFiniteError,
    OutcomeUnknownError,
    RoundError,
    RoundTimeout,
    SchemaMismatchError,
    ZswarmError,
)
from zswarm.net.reactor import Timer
from zswarm.protocol.calls import CancelStep, StartStep, StepDone, StepFailed
from zswarm.protocol.matchmaking.explain import OTHER_MODEL, Explanation
from zswarm.protocol.peer import Peer
from zswarm.protocol.round.member import moves_data
from zswarm.results import RoundResult
from zswarm.runtime import interpreter
from zswarm.runtime.arithmetic import Arithmetic
from zswarm.runtime.custody import Custody
from zswarm.runtime.futures import Cancellable
from zswarm.wire.base import Malformed
from zswarm.wire.member import Mode, Offer
from zswarm.wire.rounds import Begin
from zswarm.wire.values import decode_value

if TYPE_CHECKING:
    from zswarm.runtime.switchboard import Switchboard
    from zswarm.tensors.workspace import Workspace

logger = logging.getLogger("zswarm")

_WARN_AFTER = 5.0  # seconds beyond matchmaking_time
_SCHEMA_SECONDS = 1.0
_QUICK_COMMIT_BYTES = 256 * 1024


@dataclass(slots=True)
class _Pending:
    future: Cancellable[RoundResult]
    started: float
    background: bool
    hurried: bool = False
    cancelling: bool = False
    cancelled: bool = False
    warning: Timer | None = None


class Stepper:
    def __init__(
        self, board: Switchboard, offer: Offer, custody: Custody, workspace: Workspace | None
    ) -> None:
        self._board = board
        self._engine = board.engine
        self._custody = custody
        self._lock = threading.RLock()
        self._pending: _Pending | None = None  # whoever takes it out must settle it
        self.offer = offer
        self.schema = None if workspace is None else workspace.schema
        self.arithmetic = Arithmetic(board.engine, workspace, board.fetch_schema)
        self.opened = threading.Event()
        self.closed = False
        self.last_step: float | None = None

    @property
    def rounds(self) -> int:
        return self._custody.version()[0]

    def start(self, call: StartStep, started: float, background: bool) -> Cancellable[RoundResult]:
        """The caller has begun a round with the custody. Settling the future ends it."""
        future: Cancellable[RoundResult] = Cancellable(lambda: self._try_cancel(pending))
        pending = _Pending(future, started, background)
        with self._lock:
            self._engine.check()
            if self.closed:
                raise ZswarmError(f"the averager of {self.offer.prefix!r} is closed")
            self._pending, self.last_step = pending, started
            self._engine.reactor.call(lambda: self._on_start(call, pending))
        return future

    def stop(self, error: BaseException) -> None:
        self.closed = True
        self.opened.set()
        if (pending := self._take()) is not None:
            self._settle(pending, error)

    def committing(self) -> bool:
        """Whether the pending step is past cancelling."""

        def holds(peer: Peer) -> bool:
            step = peer.steps.steps.get(self.offer.prefix)
            return step is not None and step.round is not None and step.round.held

        try:
            return self._pending is not None and self._engine.query(holds)
        except ZswarmError:
            return False

    def abandon_call(self) -> None:
        """The caller was interrupted before it had the future."""
        if (pending := self._pending) is not None:
            pending.future.cancel()
        else:
            self._custody.end_round()

    # On the I/O thread

    def _on_start(self, call: StartStep, pending: _Pending) -> None:
        if not call.lenient:
            delay = call.wish.patience + _WARN_AFTER
            pending.warning = self._engine.reactor.call_later(delay, self._warn)
        self._engine.dispatch(call)

    def _warn(self) -> None:
        steps, prefix = self._engine.peer.steps, self.offer.prefix
        if prefix in steps.steps and steps.steps[prefix].round is None:
            logger.warning("still waiting: %s", steps.explain(prefix))

    def _try_cancel(self, pending: _Pending) -> bool:
        def cancel(_: Peer) -> None:
            if self._pending is pending:
                pending.cancelling = True
                self._engine.dispatch(CancelStep(self.offer.prefix))
                pending.cancelling = pending.cancelling and self._pending is pending

        try:
            self._engine.query(cancel)
        except ZswarmError:
            return False
        return pending.cancelled

    def on_prepare(self, begin: Begin) -> None:
        with self._lock:
            pending = self._pending
            if pending is not None and pending.background and not pending.hurried:
                pending.hurried = True
                interpreter.hurry()
        self.arithmetic.prepare(begin)

    def on_done(self, done: StepDone) -> None:
        if (pending := self._take()) is None:
            return
        current = self.arithmetic.current if moves_data(done.begin) else None
        quick = current is None or (current.inline and sum(current.sizes) <= _QUICK_COMMIT_BYTES)
        # Done-callbacks are the user's code, so a background step never ends on the I/O thread.
        plain = not pending.background and sum(map(len, done.gathers)) <= 4096
        if quick and plain and self._custody.writing.acquire(blocking=False):
            try:
                self._commit(pending, done)
            finally:
                self._custody.writing.release()
        else:
            self._engine.spawn(lambda: self._commit(pending, done))

    def on_failed(self, failed: StepFailed) -> None:
        if (pending := self._take()) is None:
            return
        if failed.failure == "cancelled" and pending.cancelling:
            pending.cancelled = True
            self._finish(pending)
            self._engine.spawn(pending.future.mark_cancelled)
        else:
            self._engine.spawn(lambda: self._fail(pending, failed))

    # On any thread

    def _take(self) -> _Pending | None:
        with self._lock:
            pending, self._pending = self._pending, None
        if pending is not None and pending.warning is not None:
            pending.warning.cancel()
        return pending

    def _finish(self, pending: _Pending) -> None:
        if pending.hurried:
            interpreter.relax()
        self.last_step = time.monotonic()
        self._custody.end_round()

    def _settle(self, pending: _Pending, outcome: RoundResult | BaseException) -> None:
        self._finish(pending)
        if isinstance(outcome, BaseException):
            pending.future.set_exception(outcome)
        else:
            pending.future.set_result(outcome)

    def _commit(self, pending: _Pending, done: StepDone) -> None:
        seats = done.begin.seats
        try:
            gathered = {s.peer: self._read(g) for s, g in zip(seats, done.gathers, strict=True)}
            with self._custody.writing:
                if moves_data(done.begin):
                    assert self.arithmetic.current is not None
                    self.arithmetic.current.commit()
                self._custody.committed(done.begin.rounds)
        except Exception as error:
            self._settle(pending, error)
            return
        result = RoundResult(
            round_id=done.begin.round,
            peers=tuple(gathered),
            gathered=gathered,
            weights={seat.peer: seat.weight for seat in seats},
            attempts=done.attempts,
            seconds=time.monotonic() - pending.started,
            bytes_sent=done.bytes_sent,
            bytes_received=done.bytes_received,
            contributors=tuple(seat.peer for seat in seats if seat.mode is not Mode.AUX),
            outliers=done.outliers,
            phases=done.phases,
            setbacks=tuple(done.setbacks),
        )
        self._board.journal.committed(done.prefix, result, done.slowest)
        self._settle(pending, result)

    def _read(self, gather: bytes) -> Any:
        """One member's bad value reads as None on all, and does not cost them the round."""
        try:
            return decode_value(gather) if gather else None
        except Malformed:
            self._board.mailroom.malformed += 1
            return None

    def _fail(self, pending: _Pending, failed: StepFailed) -> None:
        try:
            error: BaseException = self._error(failed)
        except Exception as unexpected:
            error = unexpected
        if failed.failure != "cancelled":
            self._board.journal.failed(failed.prefix, [*failed.setbacks, str(error)])
        self._settle(pending, error)

    def _error(self, failed: StepFailed) -> ZswarmError:
        prefix, text = self.offer.prefix, failed.text
        earlier = "".join(f"\nAn earlier attempt failed: {why}." for why in failed.setbacks[-3:])
        if isinstance(text, Explanation):
            difference = self._name_differences(text)
            if failed.failure == "schema":
                text.headline = f"the model of {prefix!r} differs from the others'{difference}."
            kind = SchemaMismatchError if failed.failure == "schema" else NoGroupError
            return kind(f"{text}{earlier}")
        if failed.failure == "cancelled":
            return ZswarmError(f"the step of {prefix!r} has ended: {text}")
        if failed.failure == "unknown":
            return OutcomeUnknownError(
                f"a round of {prefix!r} failed: {text}. The tensors are untouched, but the others "
                "may have averaged them in. Call load_state_from_peers() to catch up."
            )
        if failed.failure == "timeout":
            return RoundTimeout(
                f"the step of {prefix!r} ran out of time while its round was {text}. The tensors "
                f"are untouched. Raise timeout, or pass None to go on while data moves.{earlier}"
            )
        if failed.failure == "nonfinite":
            current = self.arithmetic.current
            known = current is not None and failed.chunk < len(current.sizes)
            name = current.nonfinite_name(failed.chunk) if current and known else None
            if name is not None and self.schema is not None:
                entry = next(entry for entry in self.schema.entries if entry.name == name)
                return NonFiniteError(
                    f"{self.schema.label(entry)} holds NaN or infinity, so the group of {prefix!r} "
                    "went on without this peer. Repair it, or call load_state_from_peers()."
                )
        error = RoundError(
            f"a round of {prefix!r} failed: {text}. The tensors are untouched.{earlier}"
        )
        error.__cause__, self.arithmetic.error = self.arithmetic.error, None
        return error

    def _name_differences(self, why: Explanation) -> str:
        """Fill in how the other models differ, and return the commonest difference."""
        offers = self._engine.query(lambda p: dict(p.view.offers.get(self.offer.prefix, {})))
        parties: dict[str, list[str]] = {}
        for peer, _, text in why.rows:
            if text == OTHER_MODEL and peer in offers:
                parties.setdefault(offers[peer].schema, []).append(peer)
        found: dict[str, str] = {}
        for digest, peers in sorted(parties.items(), key=lambda party: -len(party[1]))[:3]:
            try:
                theirs = self._board.fetch_schema(peers[:3], digest, _SCHEMA_SECONDS)
            except ZswarmError:
                continue
            if self.schema is not None and (difference := self.schema.difference(theirs)):
                found.update(dict.fromkeys(peers, f": {difference}"))
        why.rows = [(peer, label, text + found.get(peer, "")) for peer, label, text in why.rows]
        return next(iter(found.values()), "")

"""Runs one call of `load_state_from_peers`, from its start until its future is settled."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from zswarm.errors import NoDonorError, SchemaMismatchError, ZswarmError, ZswarmTimeout
from zswarm.net import descriptor_budget
from zswarm.protocol.transfer.events import Load, Loaded, LoadFailed
from zswarm.protocol.transfer.joiner import PARTIAL_TTL
from zswarm.runtime.futures import Cancellable
from zswarm.runtime.state_transfer.progress import Progress, reporter
from zswarm.runtime.state_transfer.source import LoadedState, StateSource
from zswarm.text import printable
from zswarm.wire.base import Malformed
from zswarm.wire.schema import Schema

if TYPE_CHECKING:
    from zswarm.tensors.snapshot.joiner_copy import SnapshotCopy

logger = logging.getLogger("zswarm")

_REPORT_EVERY = 0.05
_MAX_ROWS = 20


class _Cancelled(Exception):
    """Ends the load's thread after its future was cancelled."""


class LoadCall:
    """Waits for one download on a thread of its own, and then applies it.

    All of the user's code runs on that thread: the progress function, `apply` and the future's
    callbacks. `JoinerDriver` sets `progress` and calls `end`, mostly from the I/O thread.
    """

    def __init__(
        self,
        load: Load,
        source: StateSource,
        withdraw: Callable[[LoadCall, bool], None],
    ) -> None:
        self.load = load
        self.progress = (0, 0)  # done and total
        self.on_version: Callable[[tuple[int, ...]], object] | None = None
        self._source = source
        self._withdraw = withdraw  # frees the prefix; with True, also cancels the machine's load
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._outcome: tuple[Loaded, SnapshotCopy] | LoadFailed | BaseException | None = None
        self._cancellable = True
        self._cancelled = False

    def start(self, progress: Progress) -> Cancellable[LoadedState]:
        # The future is not kept here: in a cycle, its metadata would wait for the collector.
        future: Cancellable[LoadedState] = Cancellable(self._try_cancel)
        try:
            threading.Thread(
                target=self._run, args=(future, progress), name="zswarm-load", daemon=True
            ).start()
        except BaseException:
            future.cancel()
            raise
        return future

    def end(self, outcome: tuple[Loaded, SnapshotCopy] | LoadFailed | BaseException) -> None:
        """Hand over the download or the failure. An error overrides a download not yet applied."""
        with self._lock:
            if self._cancellable and (self._outcome is None or isinstance(outcome, BaseException)):
                self._outcome = outcome
        self._ended.set()

    def _try_cancel(self) -> bool:
        with self._lock:
            if not self._cancellable:
                return self._cancelled
            self._cancellable, self._cancelled, self._outcome = False, True, None
        self._withdraw(self, True)
        self._ended.set()
        return True

    def _run(self, future: Cancellable[LoadedState], progress: Progress) -> None:
        try:
            with reporter(progress, self.load.prefix) as report:
                self._report_until_ended(report)
            with contextlib.ExitStack() as stack:
                # A step or get_tensors() may have the tensors for long. A cancel works until we
                # get them, as only `_apply_or_raise` makes the load final.
                if isinstance(self._outcome, tuple):
                    self._lock_tensors(stack)
                state = self._apply_or_raise()
        except BaseException as error:
            with self._lock:
                interrupted, self._cancellable, self._outcome = self._cancellable, False, None
            traceback.clear_frames(error.__traceback__)  # or the future would pin the download
            if not self._cancelled:
                self._withdraw(self, interrupted)
                future.set_exception(error)
        else:
            # Free the prefix first: whoever the future wakes may start the next load at once.
            self._withdraw(self, False)
            future.set_result(state)

    def _report_until_ended(self, report: Callable[[int, int], object]) -> None:
        shown, ended = (0, 0), False
        while not ended:
            ended = self._ended.wait(_REPORT_EVERY)
            if (latest := self.progress) != shown and not self._cancelled:
                shown = latest
                report(*shown)

    def _lock_tensors(self, stack: contextlib.ExitStack) -> None:
        """Wait for the tensors, for as long as is left of the load's timeout."""
        timeout = self.load.timeout
        left = None if timeout is None else max(0.0, self._started + timeout - time.monotonic())
        left = left and min(left, threading.TIMEOUT_MAX / 2)
        try:
            stack.enter_context(self._source.editing(left))
        except ZswarmTimeout as error:
            raise ZswarmTimeout(
                f"loading the state of '{printable(self.load.prefix)}' timed out after "
                f"{timeout:g} s: all of it had arrived, but {error}. The tensors are untouched. "
                "Load again once they are free, or raise timeout."
            ) from None

    def _apply_or_raise(self) -> LoadedState:
        """Make the load final, so that it can no longer be cancelled, and act on its outcome."""
        with self._lock:
            self._cancellable = False
            outcome, self._outcome = self._outcome, None
        if outcome is None:
            raise _Cancelled
        if isinstance(outcome, BaseException):
            raise outcome
        if isinstance(outcome, LoadFailed):
            raise _load_error(outcome, self.load, self._source.schema)
        loaded, copy = outcome
        donors = tuple(sorted(loaded.given, key=lambda peer: (-loaded.given[peer], peer)))
        prefix = printable(self.load.prefix)
        try:
            tensors, metadata = copy.unpack(self._source.schema, loaded.kept)
        except Malformed as error:
            raise NoDonorError(
                f"the state of '{prefix}' from {', '.join(peer[:8] for peer in donors)} is "
                f"malformed: {error}. Check that all peers run one version of zswarm."
            ) from None
        self._source.apply(loaded.version, tensors, metadata)
        seconds = time.monotonic() - self._started
        logger.log(
            logging.DEBUG if loaded.kept else logging.INFO,
            "loaded the state of '%s': %s from %d donors in %.1f s",
            *(prefix, _size(copy.manifest.size), len(donors), seconds),
        )
        return LoadedState(
            metadata, donors, loaded.version, loaded.wire_bytes, seconds, loaded.given
        )


def _load_error(failed: LoadFailed, load: Load, schema: Schema) -> ZswarmError:
    """Turn the machine's account of a failed load into the exception for the caller."""
    prefix = printable(load.prefix)
    width = max((len(label) for label, _ in failed.peers), default=0)
    rows = [f"  {label:<{width}}  {text}" for label, text in failed.peers[:_MAX_ROWS]]
    if len(failed.peers) > _MAX_ROWS:
        rows.append(f"  and {len(failed.peers) - _MAX_ROWS} more")
    arrived = f"{_size(failed.done)} of {_size(failed.total)} had arrived"
    resume = f"A retry within {PARTIAL_TTL:g} s resumes, if the donors' state is the same."
    error: type[ZswarmError] = NoDonorError
    if failed.cause == "timeout":
        error = ZswarmTimeout
        arrived = arrived if failed.total else "no donor had begun to send"
        head = f"loading the state of '{prefix}' timed out after {load.timeout:g} s: {arrived}."
        advice = f"{resume} With timeout=None a load goes on while bytes arrive."
    elif failed.other_schema is not None:
        error = SchemaMismatchError
        label, encoded = failed.other_schema
        difference = _difference(schema, encoded)
        head = f"cannot load the state of '{prefix}': {label} has another model: {difference}."
        advice = "Build the same model on all peers, or use another prefix."
    elif failed.total:
        head = f"no donor is left for the state of '{prefix}': {arrived}."
        advice = resume
    elif rows:
        head = f"no donor for the state of '{prefix}'."
        advice = "A donor needs the same prefix and model, and allow_state_sharing=True."
    else:
        head = f"no donor for the state of '{prefix}': this peer knows of no other that has it."
        advice = "Check initial_peers, or wait with swarm.wait_for_peers()."
    advice += descriptor_budget.shortage_note()
    return error("\n".join([head, *rows, f"The tensors are untouched. {advice}"]))


def _difference(schema: Schema, encoded: bytes) -> str:
    try:
        return schema.difference(Schema.decode(encoded), codecs=False) or "it did not say how"
    except Malformed as error:
        return str(error)


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count} bytes"

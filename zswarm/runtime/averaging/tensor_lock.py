"""The lock on an averager's tensors, shared by the user, the rounds and state transfer."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from zswarm.errors import ZswarmError, ZswarmTimeout
from zswarm.runtime.signal_safety import wait_for

if TYPE_CHECKING:
    from torch import Tensor

    from zswarm.tensors.tensorset import TensorSet
    from zswarm.wire.schema import Schema


class TensorLock:
    """Decides who may touch one averager's tensors, and counts their versions.

    The tensors belong either to one step (`begin_round` to `end_round`, which may be on different
    threads) or to one editor (`editing`: a `get_tensors()` block or a state load). A step only
    reads them until it commits, so a snapshot may be taken beside it. `writing` keeps snapshots and
    writers apart.

    This is also the averager's `StateSource`.
    """

    def __init__(self, prefix: str, tensors: TensorSet | None) -> None:
        self._prefix = prefix
        self._tensors = tensors
        # Taken directly: Ctrl-C can strike inside a Condition's own `with`, and leave it locked.
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._round: object = None  # the step that has the tensors
        self._editor: int | None = None  # the thread inside `editing`
        self._queued: set[int] = set()  # editors go first, or a loop of steps would starve them
        self._metadata: Any = None
        self._version = (0, 0)  # rounds behind this state, and changes of any kind
        self.writing = threading.RLock()  # held by whoever writes or takes a snapshot
        self._copying = threading.RLock()  # held only while zswarm itself writes the tensors
        self._sealed = False
        self._host_copies: list[Tensor] | None = None
        self._copy_for_snapshots()

    def _copy_for_snapshots(self) -> None:
        """A snapshot's thread must keep off a device that allows one thread. Hold `writing`."""
        self._host_copies = None
        if self._tensors is not None and self._tensors.single_threaded:
            self._host_copies = [t.detach().to("cpu", copy=True) for t in self._tensors.tensors]

    @property
    def editing_here(self) -> bool:
        return self._editor == threading.get_ident()

    def begin_round(self, step: object, timeout: float | None) -> None:
        """Give the tensors to `step`. Waits for editors, but raises if another step has them."""
        with self._lock:
            if self.editing_here:
                raise ZswarmError("step() was called inside get_tensors(): leave that block first")
            if (self._editor is not None or self._queued) and not wait_for(
                self._turn,
                lambda: self._round is not None or (self._editor is None and not self._queued),
                timeout,
            ):
                raise ZswarmTimeout(f"another thread has held get_tensors() for {timeout:g} s")
            if self._round is not None:
                raise ZswarmError(
                    f"a step of {self._prefix!r} is still under way: wait for it or cancel it"
                )
            self._round = step

    @contextlib.contextmanager
    def overwriting(self, rounds: int) -> Iterator[None]:
        """Hold this to copy a round's result or a loaded state, of so many rounds, into place."""
        with self.writing, self._copying:
            if self._sealed:
                raise ZswarmError(f"the averager of {self._prefix!r} is closed")
            yield
            self._copy_for_snapshots()
            self._version = (rounds, self._version[1] + 1)

    def seal(self) -> None:
        """Wait for a copy that is under way, and refuse all later ones.

        A copy needs no lock that the user's thread may hold, so a signal handler can wait here.
        """
        with self._copying:
            self._sealed = True

    def end_round(self, step: object) -> None:
        """Take the tensors back from `step`. Has no effect unless that step has them."""
        with self._lock:
            if self._round is step:
                self._round = None
                self._turn.notify_all()

    @contextlib.contextmanager
    def editing(self, timeout: float | None = None) -> Iterator[None]:
        """Have the tensors alone, once any step, other editor and snapshot is done with them.

        Raises `ZswarmTimeout` if that takes more than `timeout` seconds. Blocks may be nested.
        """
        if self.editing_here:
            yield
            return
        me = threading.get_ident()
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            with self._lock:
                self._queued.add(me)
                if not wait_for(
                    self._turn, lambda: self._round is None and self._editor is None, timeout
                ):
                    user = "a step" if self._editor is None else "a get_tensors() block"
                    raise ZswarmTimeout(f"{user} still has the tensors")
                self._editor = me
            with self.writing if deadline is None else self._writing_by(deadline):
                try:
                    yield
                finally:
                    self._edited()
                    self._copy_for_snapshots()
        finally:
            with self._lock:
                self._queued.discard(me)
                if self._editor == me:
                    self._editor = None
                self._turn.notify_all()

    @contextlib.contextmanager
    def _writing_by(self, deadline: float) -> Iterator[None]:
        if not self.writing.acquire(timeout=max(0.0, deadline - time.monotonic())):
            raise ZswarmTimeout("a snapshot for another peer still has the tensors")
        try:
            yield
        finally:
            self.writing.release()

    # The rest is the `StateSource` of the averager.

    @property
    def metadata(self) -> Any:
        return self._metadata

    @metadata.setter
    def metadata(self, value: Any) -> None:
        with self.writing:
            self._metadata = value
            self._edited()

    def _edited(self) -> None:
        self._version = (self._version[0], self._version[1] + 1)

    @property
    def schema(self) -> Schema:
        assert self._tensors is not None
        return self._tensors.schema

    @property
    def nbytes(self) -> int:
        return self.schema.nbytes

    def version(self) -> tuple[int, ...]:
        return self._version

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[tuple[int, ...], Sequence[Tensor], Any]]:
        assert self._tensors is not None
        with self.writing:
            self._tensors.refresh()
            with self._tensors.streams.entered():
                yield self._version, self._host_copies or self._tensors.tensors, self._metadata

    def apply(self, version: tuple[int, ...], tensors: list[Tensor], metadata: Any) -> None:
        import torch

        assert self._tensors is not None
        with self.editing(), self.overwriting(version[0] if version else 0):
            self._tensors.refresh()
            with torch.inference_mode(), self._tensors.streams.entered():
                for ours, theirs in zip(self._tensors.tensors, tensors, strict=True):
                    ours.copy_(theirs)
            self._metadata = metadata

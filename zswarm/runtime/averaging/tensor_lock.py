"""Who may touch an averager's tensors right now: the user, a round, or state transfer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from zswarm.errors import ZswarmError, ZswarmTimeout

if TYPE_CHECKING:
    from torch import Tensor

    from zswarm.tensors.tensorset import TensorSet
    from zswarm.wire.schema import Schema


class TensorLock:
    """Also the averager's `StateSource`.

    A round only reads the tensors until it commits, so snapshots go on beside it.
    """

    def __init__(self, prefix: str, tensors: TensorSet | None) -> None:
        self._prefix = prefix
        self._tensors = tensors
        # Taken directly: Ctrl-C can strike inside a Condition's own `with`, and leave it locked.
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._round: object = None  # the step that has the tensors
        self._editor: int | None = None
        self._queued: set[int] = set()  # editors go first, or a loop of steps would starve them
        self._metadata: Any = None
        self._version = (0, 0)
        self.writing = threading.RLock()  # held by whoever writes or takes a snapshot

    @property
    def editing_here(self) -> bool:
        return self._editor == threading.get_ident()

    def begin_round(self, step: object, timeout: float | None) -> None:
        with self._lock:
            if self.editing_here:
                raise ZswarmError("step() was called inside get_tensors(): leave that block first")
            if (self._editor is not None or self._queued) and not self._turn.wait_for(
                lambda: self._round is not None or (self._editor is None and not self._queued),
                timeout,
            ):
                raise ZswarmTimeout(f"another thread has held get_tensors() for {timeout:g} s")
            if self._round is not None:
                raise ZswarmError(
                    f"a step of {self._prefix!r} is still under way: wait for it or cancel it"
                )
            self._round = step

    def committed(self, rounds: int) -> None:
        """Call while `writing`."""
        self._version = (rounds, self._version[1] + 1)

    def end_round(self, step: object) -> None:
        """Has no effect unless that step has the tensors."""
        with self._lock:
            if self._round is step:
                self._round = None
                self._turn.notify_all()

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        if self.editing_here:
            yield
            return
        me = threading.get_ident()
        try:
            with self._lock:
                self._queued.add(me)
                self._turn.wait_for(lambda: self._round is None and self._editor is None)
                self._editor = me
            with self.writing:
                try:
                    yield
                finally:
                    self._edited()
        finally:
            with self._lock:
                self._queued.discard(me)
                if self._editor == me:
                    self._editor = None
                self._turn.notify_all()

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
            yield self._version, self._tensors.tensors, self._metadata

    def apply(self, version: tuple[int, ...], tensors: list[Tensor], metadata: Any) -> None:
        import torch

        assert self._tensors is not None
        with self.editing():
            self._tensors.refresh()
            with torch.inference_mode():
                for ours, theirs in zip(self._tensors.tensors, tensors, strict=True):
                    ours.copy_(theirs)
            self._metadata = metadata
            self.committed(version[0] if version else 0)

"""Futures whose cancel() stops work that has already begun."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from zswarm.runtime.signal_safety import Latch

T = TypeVar("T")
_SETTLE_SECONDS = 1.0


class Cancellable(concurrent.futures.Future[T]):
    """A future whose `cancel()` asks the running work to stop.

    `try_cancel` must return True only if the work has stopped and will set no outcome.
    """

    def __init__(self, try_cancel: Callable[[], bool]) -> None:
        super().__init__()
        self._try_cancel = try_cancel
        self._announce = threading.Lock()
        # Ctrl-C inside result() can leave the future's lock held, and then nobody could settle it.
        # So all blocking calls wait on this latch, and read the result afterwards.
        self.settled = settled = Latch()
        self.add_done_callback(lambda _: settled.set())

    def result(self, timeout: float | None = None) -> T:
        self.settled.wait(timeout)
        try:
            return super().result(0)
        finally:
            del self  # as in the base class: the error's traceback must not hold its own future

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.settled.wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        if not self.done() and self._try_cancel():
            self.mark_cancelled()
        return self.cancelled()

    def mark_cancelled(self) -> None:
        """Settle the future as cancelled. The work has stopped already."""
        if super().cancel() and self._announce.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # wakes concurrent.futures.wait()


def result_of(future: concurrent.futures.Future[T], timeout: float | None = None) -> T:
    """`future.result()` for the user's thread, which Ctrl-C must interrupt on every system."""
    settled = Latch()
    future.add_done_callback(lambda _: settled.set())
    settled.wait(timeout)
    return future.result(0)


def wait_interruptibly(future: Cancellable[T]) -> T:
    """Wait for the result. Ctrl-C cancels the work or, if it is too late, briefly lets it end."""
    try:
        return future.result()
    except (KeyboardInterrupt, SystemExit):
        if not future.cancel():
            future.settled.wait(_SETTLE_SECONDS)
        raise
    finally:
        del future  # an error's traceback would otherwise keep itself alive through this frame

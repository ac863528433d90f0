"""Waiting and closing in ways that survive Ctrl-C and signal handlers.

Python runs a signal handler on the main thread, between any two calls of the code that it
interrupts. That has two consequences for zswarm:

- The handler may raise, as Ctrl-C does. An operation of several steps is then left half done, and
  a `threading.Event`, `Condition` or `Future` can be left with its inner lock held.
- The handler may call zswarm, usually `close()`, while the interrupted call holds a lock. That call
  cannot go on until the handler returns, so nothing in the handler may wait for it without a limit.
"""

from __future__ import annotations

import inspect
import queue
import threading
import traceback
from collections.abc import Callable

from zswarm import system

# How long a call from a signal handler waits for threads that the interrupted call may block.
REENTRANT_WAIT_SECONDS = 2.0

# Modules whose frames may hold a lock that zswarm's own threads need.
_LOCKING_MODULES = (
    "zswarm.runtime.",
    "zswarm.net.",
    "zswarm.tensors.",
    "concurrent.futures.",
    "logging",
)


def is_reentrant_call() -> bool:
    """Whether user code, such as a signal handler, called us on top of an unfinished call."""
    if threading.current_thread() is not threading.main_thread():
        return False
    passed_user_code = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):  # the innermost frame first
        module = str(frame.f_globals.get("__name__"))
        if passed_user_code and module.startswith(_LOCKING_MODULES):
            return True
        passed_user_code |= not module.startswith(("zswarm.", "contextlib"))
    return False


class Latch:
    """A `threading.Event` that is set once and has no lock, so an interrupt cannot jam it."""

    __slots__ = ("_waiters", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set, for at most `timeout` seconds. Returns whether it is set."""
        return system.wait_in_slices(self._wait, timeout)

    def _wait(self, timeout: float | None) -> bool:
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            # Register before reading the flag: either we see it, or set() sees us.
            self._waiters.add(waiter)
            if not self.is_set:
                waiter.get(timeout=timeout)
        except queue.Empty:
            pass
        finally:
            self._waiters.discard(waiter)
        return self.is_set


def wait_for(
    changed: threading.Condition, predicate: Callable[[], bool], timeout: float | None
) -> bool:
    """`changed.wait_for()` for the user's thread, which Ctrl-C must interrupt on every system."""
    return system.wait_in_slices(lambda seconds: changed.wait_for(predicate, seconds), timeout)


class Closer:
    """Runs an object's shutdown exactly once, on a thread that no signal can interrupt.

    Every call of the object's `close()` calls `run`, from any thread. Ctrl-C then ends only the
    wait, and never the shutdown.
    """

    def __init__(self) -> None:
        self._claimed = threading.Lock()  # taken for good by the thread that shuts down
        self._thread: threading.Thread | None = None
        self._done = Latch()
        self._error: BaseException | None = None

    def run(self, shut_down: Callable[[], None]) -> None:
        """Start `shut_down` unless it has started, wait for it, and raise its error once.

        In a signal handler that interrupted zswarm, the wait is bounded. If it runs out, the
        shutdown ends by itself after the handler has returned.
        """
        if self._done.is_set or threading.current_thread() is self._thread:
            return  # the latter is a callback that the shutdown itself has set off
        # The new thread makes the claim, so a call that is interrupted here claims nothing.
        thread = threading.Thread(
            target=self._run_once, args=(shut_down,), name="zswarm-close", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # some Python releases start no thread from an atexit hook
            self._run_once(shut_down)
        if is_reentrant_call():
            self._done.wait(REENTRANT_WAIT_SECONDS)
        else:
            self._done.wait()
            if thread.is_alive():
                thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run_once(self, shut_down: Callable[[], None]) -> None:
        if not self._claimed.acquire(blocking=False):
            return
        self._thread = threading.current_thread()
        try:
            shut_down()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

"""Holds signal handlers back while the model changes, so that none sees half a step.

Python runs a handler between any two bytecodes of the main thread. One that saves a checkpoint,
closes the optimizer or raises KeyboardInterrupt must not do so in the middle of an update. Blocking
the signal would not help: the system would give it to another thread, and Python would still run
the handler on the main one. So the handlers are replaced for the length of a call.
"""

from __future__ import annotations

import _thread
import inspect
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from zswarm import system

# All of them, since any handler may raise: torch's does when a DataLoader's worker dies.
# Only a profiler's is left alone, as its samples would all fall at the end of the call.
_SIGNALS = system.signals_except("SIGPROF")

# Code that hangs must stay interruptible. torchrun repeats a terminal's Ctrl-C at once, so only a
# later repetition is a person insisting.
INSIST_AFTER = 1.0
FORCE_AFTER = 30.0


class DeferredSignals:
    """A `with` block whose signals are handled at `deliver()`, or else when it ends.

    On any thread but the main one it does nothing.

    Attributes:
        wake: Called by the stand-in handler, so that a thread that waits can call `deliver()`.
        in_user_code: The threads that are inside a task. There, and only there, a second Ctrl-C or
            a long overdue signal gets through.
        forcing: Whether such a signal's handler is running.
    """

    in_user_code: ClassVar[set[int]] = set()
    forcing: ClassVar[bool] = False

    def __init__(self) -> None:
        self.wake: Callable[[], object] | None = None
        self._holding = False
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, float] = {}  # when each first came

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            self._stand_in()
            # Until here, and again after __exit__, the stand-in passes signals on. So it does no
            # harm if an interrupt leaves it installed.
            self._holding = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._holding = False
        try:
            for number, handler in self._handlers.items():
                if (
                    system.get_signal_handler(number) == self._on_signal
                ):  # a handler may have set another
                    system.swap_signal_handler(number, handler)
        finally:
            self.deliver()

    def deliver(self) -> None:
        """Run the handlers of the signals that have come. Raises what they raise."""
        if self._pending:
            number = next(iter(self._pending))
            del self._pending[number]
            try:
                self._handlers[number](number, inspect.currentframe())
            finally:
                if self._holding:
                    self._stand_in()  # for any handler that this one has installed
                self.deliver()

    def _stand_in(self) -> None:
        for number in _SIGNALS:
            handler = system.get_signal_handler(number)
            if callable(handler) and handler != self._on_signal:
                self._handlers[number] = handler
                system.swap_signal_handler(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if not self._holding:
            self._handlers[number](number, frame)
        elif number not in self._pending:
            self._pending[number] = now
            # Not a threading.Timer, whose start takes locks that the interrupted code may hold.
            _thread.start_new_thread(self._repeat_if_overdue, (number, now))
            if self.wake is not None:
                self.wake()
        elif threading.get_ident() in self.in_user_code and now - self._pending[number] >= (
            INSIST_AFTER if number == signal.SIGINT else FORCE_AFTER
        ):
            del self._pending[number]
            DeferredSignals.forcing = True
            try:
                self._handlers[number](number, frame)
            finally:
                DeferredSignals.forcing = False

    def _repeat_if_overdue(self, number: int, since: float) -> None:
        while self._pending.get(number) == since:
            if time.monotonic() - since >= FORCE_AFTER:
                system.interrupt_main_thread(number)
            time.sleep(0.1)

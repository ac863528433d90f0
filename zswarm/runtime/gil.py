"""Keeps a background round moving beside a busy Python thread.

Each time that our threads want the GIL back they wait one switch interval, 5 ms by default, and a
round needs it thousands of times. So the interval is shortened while a background round moves data,
and restored afterwards. ZSWARM_KEEP_SWITCH_INTERVAL=1 leaves it alone.
"""

from __future__ import annotations

import os
import sys
import threading

_SHORT = 2e-5

_lock = threading.Lock()
_rounds = 0
_usual = _ours = 0.0


def hurry() -> None:
    global _rounds, _usual, _ours
    with _lock:
        _rounds += 1
        if _rounds == 1:
            _usual = sys.getswitchinterval()
            if os.environ.get("ZSWARM_KEEP_SWITCH_INTERVAL", "0") in ("", "0"):
                sys.setswitchinterval(min(_usual, _SHORT))
            _ours = sys.getswitchinterval()


def relax() -> None:
    global _rounds
    with _lock:
        _rounds -= 1
        # The interpreter truncates to microseconds, so a bare restore could creep downward.
        if _rounds == 0 and _ours != _usual and sys.getswitchinterval() == _ours:
            sys.setswitchinterval(_usual + 1e-7)


def _after_fork() -> None:
    """A forked child, such as a data loader's worker, has no round that would ever relax it."""
    global _lock, _rounds
    _lock = threading.Lock()
    if _rounds:
        _rounds = 1
        relax()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

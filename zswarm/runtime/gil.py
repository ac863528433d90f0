"""Keeps a background round moving beside a busy Python thread.

Each time that our threads want the GIL back they wait one switch interval, 5 ms by default, and a
round needs it thousands of times. So the interval is shortened while a background round moves data,
and restored afterwards. ZSWARM_KEEP_SWITCH_INTERVAL=1 leaves it alone.
"""

from __future__ import annotations

import os
import sys
import threading

from zswarm import system
from zswarm.text import unquoted

_SHORT = 2e-5

_lock = threading.Lock()
_rounds = 0  # background rounds of this process that are moving data
_usual = _ours = 0.0  # the interval before the first of them, and the one that we set


def shorten_switch_interval() -> None:
    """Call when a background round begins. Pair each call with `restore_switch_interval`."""
    global _rounds, _usual, _ours
    with _lock:
        _rounds += 1
        if _rounds == 1:
            _usual = sys.getswitchinterval()
            if unquoted(os.environ.get("ZSWARM_KEEP_SWITCH_INTERVAL", "0")) in ("", "0"):
                sys.setswitchinterval(min(_usual, _SHORT))
            _ours = sys.getswitchinterval()


def restore_switch_interval() -> None:
    """Put the interval back after the last round, unless the user has changed it meanwhile."""
    global _rounds
    with _lock:
        _rounds -= 1
        # The interpreter truncates to microseconds, so a bare restore could creep downward.
        if _rounds == 0 and _ours != _usual and sys.getswitchinterval() == _ours:
            sys.setswitchinterval(_usual + 1e-7)


def _after_fork() -> None:
    """A forked child, such as a data loader's worker, has no round whose end would restore it."""
    global _lock, _rounds
    _lock = threading.Lock()
    if _rounds:
        _rounds = 1
        restore_switch_interval()


system.after_fork_in_child(_after_fork)

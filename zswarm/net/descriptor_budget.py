"""Stops opening connections while a few file descriptors are still left.

With none left, ZeroMQ aborts the process when it starts a context and spins when it cannot accept,
and the user's program cannot even save a checkpoint. The figures are those of macOS, where each
ZeroMQ socket takes two descriptors, and a dialled link seven.
"""

from __future__ import annotations

from zswarm import system

FOR_PROGRAM = 16  # what no link may take
TO_DIAL = FOR_PROGRAM + 8
TO_PUNCH = TO_DIAL + 72  # attempts at direct links come many at once, and take more as they go on
TO_START = TO_DIAL + 24  # the reactor, ZeroMQ's threads and the listener


def shortage(needed: int = TO_DIAL) -> str:
    """What to tell the user if fewer than `needed` descriptors are free, or an empty string."""
    if system.has_free_descriptors(needed):
        return ""
    limit = system.descriptor_limit() or 0
    return (
        f"this process is running out of file descriptors (its limit is {limit}); "
        f"run `ulimit -n {max(4 * limit, 4096)}` before starting it"
    )


def shortage_note() -> str:
    """A last line for the error of any call that a lack of connections may have caused."""
    return f"\nA likely cause: {cause}." if (cause := shortage()) else ""

"""Creates and opens segments of anonymous shared memory.

A segment has no name in any file system, so a killed process cannot leak it: it is freed with its
last descriptor. The network and the snapshots both use this.
"""

from __future__ import annotations

import os
import re
import secrets
import tempfile

from zswarm import system

_HANDLE = re.compile(r"([0-9]{1,10}):([0-9]{1,10}):([0-9a-f]{32})")


def shareable() -> bool:
    """Whether other processes of this machine can open our segments."""
    return system.has_memfd()


def create_segment(size: int) -> tuple[int, str]:
    """Return a new segment's descriptor and the handle by which a local peer opens it.

    Without memfd the segment is an unlinked temporary file, and the handle is empty.
    """
    token = secrets.token_hex(16)
    if (fd := system.create_memfd(f"zswarm-{token}")) is not None:
        handle = f"{os.getpid()}:{fd}:{token}"
    else:
        with tempfile.TemporaryFile() as file:
            fd, handle = os.dup(file.fileno()), ""
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd, handle


def open_segment(handle: str, *, writable: bool = False) -> int | None:
    """Open another process's segment, or return None if it is not within reach.

    The handle is remote input. It can only ever open a zswarm segment whose random token it
    states, so success also proves that both processes share a machine and a user.
    """
    match = _HANDLE.fullmatch(handle)
    if match is None:
        return None
    pid, number, token = match.groups()
    return system.open_memfd(pid, number, f"zswarm-{token}", writable)

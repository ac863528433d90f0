"""Creates and opens segments of anonymous shared memory.

A segment has no name in any file system, so a killed process cannot leak it: it is freed with its
last descriptor. The network and the snapshots both use this.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import stat
import sys
import tempfile

_HANDLE = re.compile(r"([0-9]{1,10}):([0-9]{1,10}):([0-9a-f]{32})")


def shareable() -> bool:
    """Whether other processes of this machine can open our segments."""
    return sys.platform == "linux" and hasattr(os, "memfd_create")


def create_segment(size: int) -> tuple[int, str]:
    """Return a new segment's descriptor and the handle by which a local peer opens it.

    Without memfd the segment is an unlinked temporary file, and the handle is empty.
    """
    token = secrets.token_hex(16)
    if (fd := _create_memfd(f"zswarm-{token}")) is not None:
        handle = f"{os.getpid()}:{fd}:{token}"
    else:
        with tempfile.TemporaryFile() as file:
            fd, handle = os.dup(file.fileno()), ""
    try:
        if handle:
            os.fchmod(fd, 0o600)
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd, handle


def _create_memfd(name: str) -> int | None:
    if not shareable():
        return None
    try:
        return os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES):  # a sandbox forbids the call
            return None
        raise


def open_segment(handle: str, *, writable: bool = False) -> int | None:
    """Open another process's segment, or return None if it is not within reach.

    The handle is remote input. It can only ever open a zswarm segment whose random token it
    states, so success also proves that both processes share a machine and a user.
    """
    match = _HANDLE.fullmatch(handle)
    if match is None or not shareable():
        return None
    pid, number, token = match.groups()
    try:
        # O_PATH pins the file without opening it, so a device or a pipe is never touched.
        pinned = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return None
    try:
        path = f"/proc/self/fd/{pinned}"
        if os.readlink(path) != f"/memfd:zswarm-{token} (deleted)":
            return None
        if not stat.S_ISREG(os.fstat(pinned).st_mode):
            return None
        return os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_CLOEXEC)
    except OSError:
        return None
    finally:
        os.close(pinned)

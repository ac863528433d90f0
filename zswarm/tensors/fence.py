"""Keeps late calls of an abandoned attempt away from the buffers that the next one reuses."""

from __future__ import annotations

import threading

from zswarm.tensors import openmp
from zswarm.tensors.errors import Superseded


class Fence:
    """Every call of one `ChunkOps` runs inside `with fence:`, on any number of threads at once.

    `Workspace` closes the fence before it hands the buffers to another attempt. Entering then
    raises `Superseded`. Inside, torch uses only the calling thread: see `openmp.py`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_counts: dict[int, int] = {}  # torch's, of each thread that is inside
        self._emptied: threading.Event | None = None  # made only if close() has to wait
        self._closed = False

    def __enter__(self) -> None:
        with self._lock:
            if self._closed:
                raise Superseded("this attempt has ended, and another may be using its buffers")
            self._thread_counts[threading.get_ident()] = openmp.make_serial()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            openmp.restore(self._thread_counts.pop(threading.get_ident()))
            if self._emptied is not None and not self._thread_counts:
                self._emptied.set()

    def close(self) -> None:
        """Refuse new calls, and wait for those that are running."""
        with self._lock:
            self._closed = True
            # Ctrl-C in the midst of `__enter__` can leave this very thread's entry behind.
            self._thread_counts.pop(threading.get_ident(), None)
            if not self._thread_counts:
                return
            emptied = self._emptied = self._emptied or threading.Event()
        emptied.wait()

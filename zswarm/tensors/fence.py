"""Fences the calls of an abandoned pass off from the buffers that the next one reuses."""

from __future__ import annotations

import threading

from zswarm.tensors import openmp
from zswarm.tensors.errors import Superseded


class Fence:
    """A context manager that any number of threads may be in. Torch is serial inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_counts: dict[int, int] = {}  # by the threads that are inside
        self._emptied: threading.Event | None = None  # set up when the gate shuts on somebody
        self._closed = False

    def __enter__(self) -> None:
        with self._lock:
            if self._closed:
                raise Superseded("this pass has ended, and another may be using its buffers")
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
            self._thread_counts.pop(
                threading.get_ident(), None
            )  # left by Ctrl-C in the midst of entering
            if not self._thread_counts:
                return
            emptied = self._emptied = self._emptied or threading.Event()
        emptied.wait()

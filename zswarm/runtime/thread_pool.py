"""Worker threads that start on demand, end when idle, and never hold up the interpreter's exit."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

Task = Callable[[], object]
_IDLE_SECONDS = 30.0


class ThreadPool:
    """Runs tasks on up to `size` daemon threads, and passes their exceptions to `on_error`.

    Python joins the threads of a `ThreadPoolExecutor` at exit, so with that class one stuck handler
    would hang the process.
    """

    def __init__(self, name: str, size: int, on_error: Callable[[BaseException], None]) -> None:
        self._name = name
        self._size = size
        self._on_error = on_error
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0
        self._closed = False

    def submit(self, task: Task) -> None:
        """Queue a task, from any thread. After `close`, it runs at once on the caller's thread."""
        with self._lock:
            if not self._closed:
                self._unfinished += 1
                self._tasks.put(task)
                if len(self._threads) < min(self._unfinished, self._size):
                    thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                    thread.start()
                    self._threads.add(thread)  # only now: close() cannot join an unstarted one
                return
        task()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` for the tasks that were submitted."""
        with self._lock:
            self._closed = True
            threads = list(self._threads)
            for _ in threads:
                self._tasks.put(None)
        deadline = time.monotonic() + timeout
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._unfinished < len(self._threads):
                        self._threads.discard(threading.current_thread())
                        return
                continue
            if task is None:
                return
            try:
                task()
            except BaseException as error:
                self._on_error(error)
            del task  # it may hold a chunk
            with self._lock:
                self._unfinished -= 1

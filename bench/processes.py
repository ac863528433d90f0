"""Worker processes, each of which holds one actor whose methods the benchmark calls."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from bench.netlab import Host

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
_CALL_TIMEOUT = 300.0
_START_DELAY = 0.004  # long enough for every worker to read its order and go back to sleep


class WorkerError(RuntimeError):
    """A worker raised, died or did not answer."""


class Worker:
    def __init__(self, pipe: Connection, actor: str, host: Host | None) -> None:
        self.actor = actor
        self.host = host
        self._pipe = pipe
        self._unanswered = 0
        self.process = psutil.Process(self._receive(_CALL_TIMEOUT))

    def begin(self, method: str, /, **arguments: Any) -> None:
        """Start a call. `finish` returns its result."""
        self._pipe.send((method, arguments))
        self._unanswered += 1

    def finish(self, timeout: float = _CALL_TIMEOUT) -> Any:
        """The result of the latest call. A failure of any call still unanswered raises."""
        while True:
            succeeded, result = self._receive(timeout)
            self._unanswered -= 1
            if not succeeded:
                raise WorkerError(f"{self.actor} failed:\n{result}")
            if not self._unanswered:
                return result

    def call(self, method: str, /, **arguments: Any) -> Any:
        self.begin(method, **arguments)
        return self.finish()

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self._pipe.close()

    def _receive(self, timeout: float) -> Any:
        try:
            if self._pipe.poll(timeout):
                return self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerError(f"{self.actor} died") from None
        raise WorkerError(f"{self.actor} did not answer in {timeout:g} s")


class Launcher:
    """Forks workers from a process that has done the slow imports.

    With `checkout`, the workers take zswarm from that folder. All else still comes from this one.
    """

    def __init__(
        self,
        python: str = sys.executable,
        imports: Sequence[str] = ("torch",),
        checkout: Path | None = None,
    ) -> None:
        arguments = [str(checkout.resolve()) if checkout else "", *imports]
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-m", "bench.worker", str(theirs.fileno()), *arguments],
                cwd=Path(__file__).parent.parent,
                env={"HIVEMIND_LOGLEVEL": "ERROR", **os.environ, **ONE_THREAD},
                stdout=2,  # standard output is for the tables
                pass_fds=[theirs.fileno()],
            )

    def spawn(self, actor: str, host: Host | None = None, /, **arguments: Any) -> Worker:
        """Start building `actor`, a "module:Class" with a `close` method, in a new process."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"w"], [theirs.fileno()])
        worker = Worker(Connection(ours.detach()), actor, host)
        worker.begin(actor, namespace=host and host.path, **arguments)
        return worker

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


def call_all(workers: Sequence[Worker], method: str, /, **arguments: Any) -> list[Any]:
    for worker in workers:
        worker.begin(method, **arguments)
    return [worker.finish() for worker in workers]


def close_all(workers: Sequence[Worker]) -> None:
    """Close the actors, and kill the workers that take too long about it.

    hivemind would leave sockets in /tmp, and whole tensors in /dev/shm, so those go too.
    """
    family: list[psutil.Process] = []
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += [worker.process, *worker.process.children(recursive=True)]
    sockets = [path for process in family for path in _hivemind_sockets(process)]
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.begin("close")
    deadline = time.monotonic() + 10
    for worker in workers:
        with contextlib.suppress(WorkerError):
            worker.finish(max(deadline - time.monotonic(), 0))
        worker.kill()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    segments = [path for p in family for path in Path("/dev/shm").glob(f"torch_{p.pid}_*")]
    for path in sockets + segments:
        path.unlink(missing_ok=True)


def _hivemind_sockets(process: psutil.Process) -> list[Path]:
    """The files of the process's own sockets, as its network namespace lists them."""
    with contextlib.suppress(OSError):
        proc = Path(f"/proc/{process.pid}")
        held = {os.path.realpath(link).rpartition("/")[2] for link in (proc / "fd").iterdir()}
        listed = re.findall(r"(\d+) (/\S*/hivemind-\S+)", (proc / "net/unix").read_text())
        return [Path(path) for inode, path in listed if f"socket:[{inode}]" in held]
    return []


def start_time() -> float:
    """The barrier: a moment on the machine's monotonic clock at which all workers begin."""
    return time.monotonic() + _START_DELAY

"""Workers under Open MPI. mpirun has to start them, so they dial the benchmark's socket."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.netlab import Host
from bench.processes import ONE_THREAD, Worker, WorkerError
from bench.worker import serve

_START_SECONDS = 90.0


def available() -> bool:
    return bool(shutil.which("mpirun") and importlib.util.find_spec("mpi4py"))


@contextlib.contextmanager
def job(
    actor: str, host: Host | None, size: int, shared_memory: bool, **arguments: Any
) -> Iterator[list[Worker]]:
    """The workers in rank order, each building `actor`. They talk by loopback or shared memory."""
    settings = {
        "pml": "ob1",
        "btl": "self,vader" if shared_memory else "self,tcp",
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
    }
    # It polls for messages, and gives up its core meanwhile only if it knows that cores are short.
    settings["mpi_yield_when_idle"] = str(int(size > len(os.sched_getaffinity(0))))
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["--quiet"]
    command += [word for setting in settings.items() for word in ("--mca", *setting)]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{folder}/workers")
        server.listen(size)
        server.settimeout(_START_SECONDS)
        command += ["-n", str(size), sys.executable, "-m", __name__, path]
        with subprocess.Popen(
            host.command(command) if host else command,
            cwd=Path(__file__).parent.parent,
            env={**os.environ, **ONE_THREAD},
            stdin=subprocess.DEVNULL,
            stdout=2,
        ) as mpirun:
            try:
                pipes = dict(_accept(server) for _ in range(size))
                workers = [Worker(pipes[rank], actor, host) for rank in range(size)]
                for rank, worker in enumerate(workers):
                    worker.begin(actor, namespace=None, rank=rank, size=size, **arguments)
                yield workers
            finally:
                mpirun.terminate()


def _accept(server: socket.socket) -> tuple[int, Connection]:
    try:
        sock, _ = server.accept()
    except TimeoutError:
        raise WorkerError("mpirun started no worker") from None
    pipe = Connection(sock.detach())
    return pipe.recv(), pipe


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(sys.argv[1])
        to_benchmark = Connection(line.detach())
    to_benchmark.send(int(os.environ["OMPI_COMM_WORLD_RANK"]))
    serve(to_benchmark)

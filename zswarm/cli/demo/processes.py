"""Starts and ends the demo's peer processes, and prints what they report."""

from __future__ import annotations

import math
import os
import queue
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from zswarm.errors import ZswarmError, ZswarmTimeout

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

PROGRESS, FINAL_MODEL, LAST_STEP = "demo/progress", "demo/final-model", "demo/last-step"

# A peer ends when its standard input does: even if this process is killed, and while torch loads.
_PEER = """
import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
from zswarm.cli.demo.peer import run
run(*sys.argv[1:])
"""
_LINE_SECONDS = 2.0
_PATIENCE = 120.0
_NOTICE = 20  # global steps, in which all peers hear of the end
_BAR, _FULL_BAR_LOSS = 24, 5.0


class FinalModel(NamedTuple):
    """A peer's model once the run has ended."""

    step: int
    digest: str
    size: int
    loss: float
    text: str


class PeerProcesses:
    """The child processes of the demo, by name. They report through `swarm`.

    Attributes:
        contributors: The names of those whose samples were in the latest global step.
    """

    def __init__(self, swarm: Swarm) -> None:
        self.contributors: set[str] = set()
        self._swarm = swarm
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._models: dict[str, FinalModel] = {}
        self._step = 0
        self._losses: list[float] = []  # since the last line
        self._shown_at = -math.inf
        self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        swarm.on(PROGRESS, lambda _, value: self._inbox.put((PROGRESS, value)))
        swarm.on(FINAL_MODEL, lambda _, value: self._inbox.put((FINAL_MODEL, value)))

    def start(self, name: str) -> None:
        arguments = [name, str(self._swarm.address), self._swarm.peer_id]
        self._processes[name] = subprocess.Popen(
            [sys.executable, "-c", _PEER, *arguments],
            stdin=subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # so that Ctrl-C reaches only this process
        )

    def kill(self, name: str) -> None:
        with self._processes.pop(name) as process:
            process.kill()

    def watch(self, done: Callable[[], bool], awaited: str | None = None) -> None:
        """Print the peers' progress until `done()`.

        With `awaited`, which describes `done` for the error, the wait has a deadline.
        """
        deadline = time.monotonic() + _PATIENCE
        while not done():
            if awaited and time.monotonic() > deadline:
                raise ZswarmTimeout(f"the demo waited {_PATIENCE:g} s for {awaited}")
            for name, process in self._processes.items():
                if (code := process.poll()) is not None:
                    raise ZswarmError(f"the peer {name} ended by itself, with exit code {code}")
            try:
                topic, value = self._inbox.get(timeout=0.1)
            except queue.Empty:
                continue
            if topic == PROGRESS:
                self._on_progress(*value)
            else:
                self._models[value[0]] = FinalModel(*value[1:])
        if awaited:
            self._show()

    def finish(self) -> dict[str, FinalModel]:
        """Give the run an end, and return each peer's model once it is there."""
        self._shown_at = math.inf
        self._swarm.store(LAST_STEP, self._step + _NOTICE, ttl=2 * _PATIENCE)
        self.watch(lambda: self._models.keys() == self._processes.keys(), "the run to end")
        return self._models

    def close(self) -> None:
        for name in list(self._processes):
            self.kill(name)

    def _on_progress(self, step: int, loss: float, contributors: list[str]) -> None:
        self._losses.append(loss)
        if step > self._step:
            self._step, self.contributors = step, set(contributors)
            if time.monotonic() - self._shown_at >= _LINE_SECONDS:
                self._show()

    def _show(self) -> None:
        if not self._losses or self._shown_at == math.inf:
            return
        loss = statistics.fmean(self._losses)
        bar = "#" * round(_BAR * min(loss / _FULL_BAR_LOSS, 1))
        names = " ".join(sorted(self.contributors))
        click.echo(f"  step {self._step:>4}  loss {loss:.3f}  {bar:<{_BAR}}  {names}")
        self._losses.clear()
        self._shown_at = time.monotonic()

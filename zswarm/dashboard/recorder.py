"""Watches a swarm from background threads, so that its history is whole while nobody looks."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from zswarm.dashboard.collector import HISTORY_TOPIC, OverviewCollector
from zswarm.dashboard.history import archive
from zswarm.dashboard.history.file import HistoryFile
from zswarm.dashboard.history.swarm_history import SwarmHistory
from zswarm.dashboard.history.tensorboard import TensorBoardWriter
from zswarm.errors import ZswarmError
from zswarm.swarm import Swarm
from zswarm.text import printable

logger = logging.getLogger("zswarm")

_FOLLOW_SECONDS = 1.0
_LATE_SECONDS = 3.0  # a look that is later than this means that the process was frozen
_SAVE_SECONDS = 2.0
_ASK_SECONDS = 30.0
_MOST_BUSY = 0.05  # the share of its time that one thread may work, in a large swarm


class Recorder:
    """Keeps a history while `watching`, and gives it to `zswarm status` and `zswarm doctor`.

    Args:
        directory: Where to keep the history across restarts.
        tensorboard: Where to write the curves for TensorBoard.

    Raises:
        ConfigError: One of the folders cannot be used.
    """

    def __init__(self, directory: str | None = None, tensorboard: str | None = None) -> None:
        self._history = SwarmHistory()
        self._file = HistoryFile(directory) if directory else None
        stored = self._file.load() if self._file else None
        earlier = stored.runs if stored else []
        self._tensorboard = TensorBoardWriter(tensorboard, earlier) if tensorboard else None
        if stored is not None:
            self._history.adopt(stored)
        self._saved: object = None  # the runs and events in the file
        self._failing: set[str] = set()

    @contextlib.contextmanager
    def watching(self, swarm: Swarm) -> Iterator[OverviewCollector]:
        """Yields a collector that draws on this history."""
        # Peers dial an initial peer that they have lost at least once in a `peer_timeout`.
        catch_up = 1.5 * swarm.peer_timeout

        def plan_look(pause: float) -> None:
            now = time.time()
            self._history.plan_look(now, now + pause + _LATE_SECONDS, catch_up)

        with contextlib.ExitStack() as stack:
            collector = stack.enter_context(OverviewCollector(swarm, history=self._history))
            plan_look(_FOLLOW_SECONDS)
            swarm.on(HISTORY_TOPIC, lambda sender, value: self._answer())
            stack.callback(swarm.on, HISTORY_TOPIC, None)
            stack.callback(self._finish, collector)
            stack.enter_context(_every(_FOLLOW_SECONDS, collector.follow, plan_look))
            if self._tensorboard is not None:
                stack.enter_context(_every(_FOLLOW_SECONDS, self._write_curves))
            if self._file is not None:
                stack.enter_context(_every(_SAVE_SECONDS, self._save))
                stack.enter_context(_every(_ASK_SECONDS, collector.overview))  # for their failures
            yield collector

    def _answer(self) -> bytes:
        """With no curve but the loss, which keeps it small."""
        history = self._history.export(time.time())
        for run in history.runs:
            for name in run.reported.keys() - {"loss"}:
                run.reported[name].curve.cut(0)
        return archive.encode(history)

    def _finish(self, collector: OverviewCollector) -> None:
        with contextlib.suppress(ZswarmError):  # the swarm may have stopped
            collector.follow()
        self._write_curves(everything=True)
        self._save()

    def _save(self) -> None:
        history = self._history.export(time.time())
        if self._file is not None and self._saved != (history.runs, history.events):
            with self._warning_of("the history"):
                self._file.save(history)
                self._saved = history.runs, history.events

    def _write_curves(self, everything: bool = False) -> None:
        if self._tensorboard is not None:
            with self._warning_of("TensorBoard's files"):
                self._tensorboard.write(self._history.export(time.time()).runs, everything)

    @contextlib.contextmanager
    def _warning_of(self, what: str) -> Iterator[None]:
        """A full disk must not end a node. It is reported once, until a write succeeds."""
        try:
            yield
            self._failing.discard(what)
        except OSError as error:
            if what not in self._failing:
                logger.warning("cannot write %s, and keeps trying: %s", what, printable(str(error)))
            self._failing.add(what)


@contextlib.contextmanager
def _every(
    seconds: float, work: Callable[[], object], on_pause: Callable[[float], None] | None = None
) -> Iterator[None]:
    """Repeat `work` on a thread. `on_pause` is told the length of each pause before it begins."""
    stopped = threading.Event()

    def run() -> None:
        pause = seconds
        with contextlib.suppress(ZswarmError):  # the swarm has stopped
            while not stopped.wait(pause):
                began = time.thread_time()
                work()
                pause = max(seconds, (time.thread_time() - began) / _MOST_BUSY)
                if on_pause is not None:
                    on_pause(pause)

    thread = threading.Thread(target=run, name="zswarm-recorder", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()

"""Writes the runs' curves as TensorBoard's event files."""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zswarm.dashboard.history.archive import RunEntry
from zswarm.dashboard.life import ENDED
from zswarm.errors import ConfigError
from zswarm.text import printable

_SETTLE_CALLS = 3  # in which the other trainers' reports of a step arrive


class _RunFolder:
    """What has been written of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: Any = None  # it has a thread, so it is open only while the run goes on
        self.written: dict[str, int] = {}  # the last step of each name
        self.went_back = 0  # as in its entry
        self.steps: deque[int] = deque(maxlen=_SETTLE_CALLS)  # the run's, at the latest calls

    def close(self) -> None:
        writer, self.writer = self.writer, None
        if writer is not None:
            writer.close()


class TensorBoardWriter:
    """Gives each run a folder under `directory`. One thread at a time may use it.

    Args:
        directory: It is made if it is missing.
        earlier: Runs from before a restart. Where they have a folder, their points are in it.

    Raises:
        ConfigError: The package tensorboard is missing, or the folder cannot be used.
    """

    def __init__(self, directory: str | os.PathLike[str], earlier: Sequence[RunEntry]) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise ConfigError(
                "writing for TensorBoard needs its package: pip install 'zswarm[tensorboard]'"
            ) from None
        self._open, self._root = Writer, Path(directory).expanduser().absolute()
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            if not os.access(self._root, os.W_OK):
                raise PermissionError("it is read-only, or belongs to another user")
        except OSError as error:
            raise ConfigError(
                f"TensorBoard's files cannot be kept in {printable(str(self._root))}: "
                f"{printable(str(error))}. Choose a folder that this process may write to."
            ) from None
        self._folders: dict[Path, _RunFolder] = {}
        for run in earlier:
            if (folder := self._folder(run)).path.exists():
                folder.went_back = run.went_back
                folder.written = {
                    name: max(number.curve.points, default=-1)
                    for name, number in run.reported.items()
                }

    def write(self, runs: Sequence[RunEntry], everything: bool = False) -> None:
        """Call it about once a second. Raises OSError, as when the disk is full.

        A point cannot be changed once it is written. So those of the latest steps are held back,
        unless the run has ended or `everything` is wanted.
        """
        folders = [(self._folder(run), run) for run in runs if run.origin]
        for path in self._folders.keys() - {folder.path for folder, _ in folders}:
            self._folders.pop(path).close()
        for folder, run in folders:
            if run.went_back != folder.went_back:
                # TensorBoard drops a curve's later points when an earlier step follows them.
                folder.went_back, last = run.went_back, run.went_back_to - 1
                folder.written = {name: min(step, last) for name, step in folder.written.items()}
                folder.steps.clear()
            folder.steps.append(run.step)
            ended = everything or run.life in ENDED
            settled = folder.steps[0] if len(folder.steps) == _SETTLE_CALLS else 0
            try:
                self._write_points(folder, run, run.step + 1 if ended else settled)
            except OSError:
                with contextlib.suppress(OSError):
                    folder.close()
                raise
            if ended:
                folder.close()

    def _folder(self, run: RunEntry) -> _RunFolder:
        # The origin keeps apart runs that share an id, and ids that a file name cannot tell apart.
        readable = re.sub(r"[^A-Za-z0-9_-]", "_", run.id)[:40].lstrip("-")
        path = self._root / f"{readable}-{run.origin[:8]}"
        return self._folders.setdefault(path, _RunFolder(path))

    def _write_points(self, folder: _RunFolder, run: RunEntry, before: int) -> None:
        for name, number in run.reported.items():
            last = folder.written.get(name, -1)
            for step, value in number.curve.series():
                if last < step < before:
                    folder.writer = folder.writer or self._open(str(folder.path))
                    folder.writer.add_scalar(name, value, step)
                    folder.written[name] = step
        if folder.writer is not None:
            folder.writer.flush()

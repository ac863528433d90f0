"""Keeps a node's history in a file of its folder."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from zswarm.dashboard.history import archive
from zswarm.errors import ConfigError
from zswarm.text import printable

logger = logging.getLogger("zswarm")

NAME = "history.json"


class HistoryFile:
    """The file is replaced whole or not at all. One thread at a time may use it.

    Args:
        directory: It is made if it is missing.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._path = Path(directory).expanduser().absolute() / NAME
        self._shown = printable(str(self._path))

    def load(self) -> archive.Archive | None:
        """None if there is no file. A damaged one is reported, and set aside.

        Raises:
            ConfigError: The folder cannot be used, or the file is of a later release.
        """
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(self._path.parent, os.W_OK):
                raise PermissionError("the folder is read-only, or belongs to another user")
            return self._read() if self._path.exists() else None
        except archive.NewerFormat as error:
            raise ConfigError(
                f"{self._shown} is of a later zswarm: {error}. Upgrade, or choose another folder."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"the history cannot be kept in {self._shown}: {printable(str(error))}. Choose a "
                "folder that this process may write to."
            ) from None

    def save(self, history: archive.Archive) -> None:
        """Raises OSError, as when the disk is full. The earlier file is then untouched."""
        partial = self._path.with_name(f"{NAME}.partial")
        try:
            with open(partial, "wb") as file:
                file.write(archive.encode(history))
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self._path)
        finally:
            partial.unlink(missing_ok=True)

    def _read(self) -> archive.Archive | None:
        with open(self._path, "rb") as file:
            data = file.read(archive.MAX_BYTES + 1)
        try:
            return archive.decode(data)
        except archive.NewerFormat:
            raise
        except ValueError as error:
            os.replace(self._path, f"{self._path}.damaged")
            logger.warning(
                "%s is damaged: %s. It is renamed to end in .damaged, and a new history begins.",
                *(self._shown, printable(str(error))),
            )
            return None

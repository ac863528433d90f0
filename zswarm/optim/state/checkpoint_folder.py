"""A folder of a run's checkpoints: atomic writes, the newest whole file, and pruning.

It knows nothing of what the files hold, and needs no model. Processes share a folder without locks,
since a file gets its name only when it is whole, and never changes afterwards:

    gpt-5f1c09aa.step-100.51200-401-9b2e77d0c1a4.shard-0-of-1.3c0f5d21e87ab649.pt
    the run      step     `History.order`        which part   checksum of the bytes

While it is written it ends in `.partial`. One that fails its checksum gets `.damaged` appended.
Files with any other name are never touched.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil
import xxhash

from zswarm.errors import ConfigError
from zswarm.text import printable
from zswarm.wire.training import History

logger = logging.getLogger("zswarm.optim")

KEEP = 3
ABANDONED_AFTER = 1800.0  # seconds in which another machine has not added to its partial file

_READ_SIZE = 8 << 20
_WHOLE = (
    r"\.step-([0-9]+)\.([0-9]+)-([0-9]+)-([0-9a-f]{12})"
    r"\.shard-([0-9]+)-of-([0-9]+)\.([0-9a-f]{16})"
)
_PARTIAL = r"\.([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}\.partial"  # the machine, and the process


class Version(NamedTuple):
    """Which state of the run a file holds. Versions compare as their histories do."""

    samples: int
    rank: int  # among histories with as many samples
    head: str
    step: int

    @classmethod
    def of(cls, history: History) -> Version:
        samples, rank, head = history.order
        return cls(samples, rank, head[:12], history.step)


@dataclass(frozen=True, order=True)
class StoredFile:
    """What a file's name says. `shard` is which part of the state it holds, and of how many."""

    version: Version
    shard: tuple[int, int]
    checksum: str
    path: Path


class CheckpointFolder:
    """The files of one run in a folder, which may hold other runs too. Any thread may use it.

    Args:
        path: The folder. It is made if it is missing.
        run_id: Names the files.
        suffix: Ends their names. Files with another suffix are left alone.

    Raises:
        ConfigError: The folder cannot be made, or this process may not write there.
    """

    def __init__(self, path: str | os.PathLike[str], run_id: str, suffix: str = ".pt") -> None:
        self.path = Path(path).expanduser().absolute()  # the script may change its directory
        # The hash keeps apart ids that differ only in case, or in what a file name cannot hold.
        readable = re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:40].lstrip("-")
        self._stem, self._suffix = f"{readable}-{_short_hash(run_id)}", suffix
        self._whole = re.compile(re.escape(self._stem) + _WHOLE + re.escape(suffix))
        self._partial = re.compile(re.escape(self._stem) + _PARTIAL)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError("it is read-only, or belongs to another user")
            self._remove_partial_files(now=None)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"checkpoints cannot be kept in {self}: {printable(str(error))}. Choose a folder "
                "that this process may write to."
            ) from None

    def __str__(self) -> str:
        return printable(str(self.path))

    def files(self) -> list[StoredFile]:
        """This run's files by their names alone, the newest first. Raises OSError."""
        found = []
        for name in os.listdir(self.path):
            if match := self._whole.fullmatch(name):
                step, samples, rank, head, index, count, checksum = match.groups()
                version = Version(int(samples), int(rank), head, int(step))
                shard = int(index), int(count)
                found.append(StoredFile(version, shard, checksum, self.path / name))
        return sorted(found, reverse=True)

    def complete_versions(self) -> list[Version]:
        """The versions of which every shard is here, the newest first. Raises OSError."""
        return _complete(self.files())

    def write(
        self, history: History, save: Callable[[BinaryIO], object], shard: tuple[int, int] = (0, 1)
    ) -> StoredFile:
        """Add a file, whole or not at all. It is on the disk when this returns.

        Args:
            history: Of the state that `save` writes.
            save: Writes the bytes to the file that it is given.
            shard: Which part of the state that is, and of how many.

        Raises:
            OSError: As when the disk is full. Nothing is left behind, and no other file is lost.
        """
        version = Version.of(history)
        writer = f"{_short_hash(socket.gethostname())}-{os.getpid()}-{secrets.token_hex(4)}"
        partial = self.path / f"{self._stem}.{writer}.partial"
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "x+b") as file:
                self._remove_partial_files(now=os.fstat(file.fileno()).st_mtime)
                save(file)
                file.flush()
                os.fsync(file.fileno())
                checksum = _checksum(file)
            path = self.path / (
                f"{self._stem}.step-{version.step}.{version.samples}-{version.rank}-{version.head}"
                f".shard-{shard[0]}-of-{shard[1]}.{checksum}{self._suffix}"
            )
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        self._sync_names()
        return StoredFile(version, shard, checksum, path)

    @contextlib.contextmanager
    def open(self, version: Version, shard: tuple[int, int] = (0, 1)) -> Iterator[BinaryIO | None]:
        """Open a whole file of this version for reading, or give None if there is none.

        A damaged one is reported, and renamed so that it never takes the place of a whole one.

        Raises:
            OSError: A file cannot be read, which says nothing of whether it is whole.
        """
        for stored in self.files():
            if (stored.version, stored.shard) != (version, shard):
                continue
            try:
                file = open(stored.path, "rb")  # noqa: SIM115
            except FileNotFoundError:  # another process has pruned it
                continue
            with file:
                if _checksum(file) == stored.checksum:
                    yield file
                    return
            logger.warning(
                "the checkpoint %s is damaged: its bytes are not those that were written. It is "
                "skipped, and renamed to end in .damaged.",
                printable(str(stored.path)),
            )
            with contextlib.suppress(FileNotFoundError):
                os.replace(stored.path, f"{stored.path}.damaged")
        yield None

    def prune(self, keep: int = KEEP, spare: Collection[Version] = ()) -> None:
        """Delete all but the newest `keep` versions, and second copies of those. Raises OSError.

        Args:
            keep: Counts versions that lack a shard apart from complete ones, so that a rank which
                fails to write does not cost the others their last complete set.
            spare: Versions to leave in any case.
        """
        files = self.files()
        complete = _complete(files)
        newest = sorted({stored.version for stored in files}, reverse=True)
        wanted = {*complete[:keep], *newest[:keep], *spare}
        # All processes choose the same copy, so together they never delete both.
        kept = {(stored.version, stored.shard): stored for stored in files}
        for stored in files:
            if stored.version not in wanted or kept[stored.version, stored.shard] is not stored:
                stored.path.unlink(missing_ok=True)

    def _remove_partial_files(self, now: float | None) -> None:
        """Those whose writer has died. `now` is by the file system's clock, as their times are."""
        machine = _short_hash(socket.gethostname())
        for name in os.listdir(self.path):
            if match := self._partial.fullmatch(name):
                path = self.path / name
                died = match[1] == machine and not psutil.pid_exists(int(match[2]))
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if died or (now is not None and now - path.stat().st_mtime > ABANDONED_AFTER):
                        path.unlink()
                        logger.warning(
                            "a process ended while it wrote a checkpoint to %s. Its partial file "
                            "is removed, and the earlier checkpoints are not affected.",
                            self,
                        )

    def _sync_names(self) -> None:
        """Or a power cut could undo the rename, and keep the pruning that follows it."""
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot
            folder = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def _complete(files: list[StoredFile]) -> list[Version]:
    present: dict[tuple[Version, int], set[int]] = {}
    for stored in files:
        present.setdefault((stored.version, stored.shard[1]), set()).add(stored.shard[0])
    whole = {version for (version, count), shards in present.items() if len(shards) == count}
    return sorted(whole, reverse=True)


def _short_hash(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode(errors="backslashreplace"))


def _checksum(file: BinaryIO) -> str:
    """Leaves the file at its start."""
    file.seek(0)
    digest = xxhash.xxh3_64()
    while block := file.read(_READ_SIZE):
        digest.update(block)
    file.seek(0)
    return digest.hexdigest()

"""A keeper's files: for each shard a checkpoint, with what the keeper must say of the run.

A file is `torch.save()` of the state that a joiner would download. Under `["zswarm"]["keeper"]` it
also has the fields of `RunFacts`.
"""

from __future__ import annotations

import functools
import logging
import os
import pickle
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec
import torch

from zswarm.errors import ConfigError
from zswarm.export.run_weights import history_of
from zswarm.optim.state.checkpoint_folder import CheckpointFolder, Version
from zswarm.text import printable
from zswarm.wire.base import Malformed, Token
from zswarm.wire.training import ConfigSections, History

logger = logging.getLogger("zswarm")

FORMAT = 1
SUFFIX = ".kept.pt"  # so that trainers can share the folder, and each prunes only its own
VERSIONS = 2  # that stay on the disk

_UNREADABLE = (pickle.PickleError, RuntimeError, LookupError, TypeError, ValueError, Malformed)


class RunFacts(msgspec.Struct, frozen=True):
    """What trainers need to hear from a peer of their run. See `PeerProgress` and `RunConfig`."""

    config: Token
    frozen: Token
    protects: bool
    sections: ConfigSections
    format: int = FORMAT


@dataclass(frozen=True)
class KeptState:
    history: History
    facts: RunFacts
    shards: list[dict[str, Any]]


class KeptFiles:
    """Raises ConfigError if the folder cannot be made or written to."""

    def __init__(self, path: str | os.PathLike[str], run_id: str) -> None:
        self.folder, self._run_id = CheckpointFolder(path, run_id, SUFFIX), run_id
        self._held: Version | None = None  # the latest that was read or written

    def newest(self) -> KeptState | None:
        """The newest state whose files are all whole.

        Raises:
            ConfigError: A newer release wrote it, or the folder cannot be read.
        """
        try:
            states = map(self._read, self.folder.complete_versions())
            return next(filter(None, states), None)
        except OSError as error:
            raise ConfigError(
                f"the kept states in {self.folder} cannot be read: {printable(str(error))}"
            ) from None

    def write(self, state: KeptState) -> KeptState:
        """Store a state, and delete the oldest. Returns it backed by its files, not by memory.

        Raises:
            OSError: As when the disk is full. The earlier states are then still there.
        """
        version, count = Version.of(state.history), len(state.shards)
        own = {"run_id": self._run_id, "keeper": msgspec.to_builtins(state.facts)}
        before, written = self._held or version, []
        try:
            for index, shard in enumerate(state.shards):
                save = functools.partial(_save, {**shard, "zswarm": {**shard["zswarm"], **own}})
                written.append(self.folder.write(state.history, save, (index, count)))
            if (stored := self._read(version)) is None:
                raise OSError("what was written cannot be read back")
        except BaseException:
            for file in written:
                file.path.unlink(missing_ok=True)
            raise
        # Going back means that the run has refused our history, so a restart must not revive it.
        # A still greater one may be the run's best: another keeper's, or one we could not read.
        for file in self.folder.files():
            if version < file.version <= before:
                file.path.unlink(missing_ok=True)
        self.folder.prune(VERSIONS, spare=[version])
        return stored

    def _read(self, version: Version) -> KeptState | None:
        count = max(file.shard[1] for file in self.folder.files() if file.version == version)
        shards = []
        try:
            for index in range(count):
                with self.folder.open(version, (index, count)) as file:
                    if file is None:
                        return None
                    shards.append(torch.load(file.name, "cpu", weights_only=True, mmap=True))
            facts = [shard["zswarm"].pop("keeper") for shard in shards][-1]
            if facts["format"] != FORMAT:
                raise ConfigError(
                    f"the state of step {version.step} in {self.folder} has format "
                    f"{printable(repr(facts['format']), 20)}, and this release of zswarm reads "
                    f"format {FORMAT}: upgrade zswarm"
                )
            history = history_of([shard["zswarm"] for shard in shards])
            state = KeptState(history, msgspec.convert(facts, RunFacts), shards)
        except ConfigError:
            raise
        except _UNREADABLE as error:
            logger.warning(
                "the state of step %d in %s cannot be read, and is skipped: %s",
                *(version.step, self.folder, printable(repr(error), 200)),
            )
            return None
        self._held = version
        return state


def _save(state: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # which is what torch makes of a full disk
        raise OSError(str(error.__context__ or error)) from None

"""`checkpoint_dir`: resumes from a folder, and saves to it while training goes on."""

from __future__ import annotations

import logging
import random
import threading
import time
from typing import BinaryIO

import torch

from zswarm.errors import ConfigError, ZswarmError
from zswarm.optim.distributed import commands
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.driver.task_runner import TaskRunner
from zswarm.optim.options import Options
from zswarm.optim.state import checkpoint
from zswarm.optim.state.checkpoint_folder import CheckpointFolder, Version
from zswarm.optim.state.serialization import on_host
from zswarm.text import printable
from zswarm.wire.training import History

logger = logging.getLogger("zswarm.optim")

INTERVAL = 300.0  # seconds between checkpoints, at most, without `checkpoint_every`
_COPIES_PER_INTERVAL = 50  # so that even a huge state takes no more than 2% of the trainer's time
_LOCK_SECONDS = 10.0  # for which close() waits for an update on another thread


class Checkpointer:
    """The trainer only copies the state to the host. A thread writes that copy, one at a time.

    Under DDP rank 0 has the folder. Under FSDP each rank has one, which may be the same, and all
    save the same steps. A checkpoint that fails is logged, and never stops the training.
    """

    def __init__(self, runner: TaskRunner, group: ReplicaGroup, options: Options) -> None:
        self._runner, self._group, self._options = runner, group, options
        self._algorithm, self._replica = runner.algorithm, runner.algorithm.replica
        self._folder: CheckpointFolder | None = None
        self._seen = self._replica.history  # as of the latest call
        self._saved_step = 0
        self._due_at = 0.0
        self._writer: threading.Thread | None = None
        self._attempted: Version | None = None
        self._failed = False  # whether that attempt has
        self._on_all_ranks: Version | None = None  # the newest that every rank is known to have
        self._known: set[Version] = set()  # those in the folder after the latest attempt

    # Resuming

    def resume(self) -> None:
        """Load the newest whole checkpoint, if there is one. A collective call.

        Raises:
            ConfigError: The folder cannot be used, or that checkpoint does not fit this script.
        """
        group, path = self._group, self._options.checkpoint_dir
        given = group.gather(path is not None)
        if group.sharded and len(set(given)) > 1:
            raise ConfigError("under FSDP each rank saves its shard: give all a checkpoint_dir")
        if not given[0]:
            return
        with group.raising_together():
            if path is not None and self._runner.communicates:
                self._folder = CheckpointFolder(path, self._options.run_id)
                self._known = self._own_versions(self._folder)
        found = group.gather(self._known)[: group.shard[1]]
        for version in sorted(set.intersection(*found), reverse=True):
            if self._load(version):
                self._on_all_ranks, self._saved_step = version, version.step
                logger.info("'%s' resumes from step %d", self._options.run_id, version.step)
                break
        else:
            if any(found) and group.rank == 0:
                logger.warning(
                    "'%s' has no whole checkpoint in %s. It takes the state of another peer, or "
                    "else starts at step 0.",
                    *(self._options.run_id, self._folder),
                )
        self._seen = self._replica.history
        self._restart_timer(0.0)

    def _own_versions(self, folder: CheckpointFolder) -> set[Version]:
        files, shard = folder.files(), self._group.shard
        if files and all(stored.shard[1] != shard[1] for stored in files):
            raise ConfigError(
                f"the checkpoints in {folder} have {files[0].shard[1]} shards, and this peer has "
                f"{shard[1]}: resume with as many FSDP ranks as saved them, or choose another "
                "checkpoint_dir"
            )
        return {stored.version for stored in files if stored.shard == shard}

    def _load(self, version: Version) -> bool:
        """Returns False, and changes nothing, if any rank lacks a whole file."""
        group, state = self._group, None
        with group.raising_together():
            if self._folder is not None:
                state = self._read(self._folder, version)
        if group.total(self._folder is not None and state is None)[0]:
            return False
        with group.raising_together():
            if state is not None:
                self._runner.load_checkpoint(state)
        if group.size > 1 and not group.sharded:
            if state is not None:
                group.send(commands.CopyState(state))
            with group.raising_together():
                if state is None:
                    self._runner.run(group.receive())  # type: ignore[arg-type]
        return True

    def _read(self, folder: CheckpointFolder, version: Version) -> checkpoint.State | None:
        try:
            with folder.open(version, self._group.shard) as file:
                if file is None:
                    return None
                state: checkpoint.State = torch.load(file, map_location="cpu", weights_only=True)
            checkpoint.check(self._algorithm, self._group.shard, state)
        except Exception as error:
            # The file is not known to be damaged, so an older one would lose steps in silence.
            raise ConfigError(
                f"cannot resume from step {version.step} in {folder}: "
                f"{printable(str(error), 600).rstrip('.')}. To start anew, choose another "
                "checkpoint_dir or run_id."
            ) from error
        return state

    # Saving

    def after_call(self) -> None:
        """Start a checkpoint if one is due. Under FSDP a collective call."""
        history = self._replica.history
        if self._folder is None or history == self._seen or history.rounds == 0:
            return
        if history.samples < self._seen.samples:
            self._note_going_back(history)
        self._seen, last = history, history.finished
        if last:
            self._wait_for_writer()
        busy = self._writer is not None and self._writer.is_alive()
        counts = [self._group.rank == 0 and (last or self._is_due(history)), busy, self._failed]
        due, writing, failed = self._group.total(*counts) if self._group.sharded else counts
        if writing:
            return  # it stays due, so a slow disk costs checkpoints and no training
        if not failed:
            self._on_all_ranks = self._attempted or self._on_all_ranks
        if not due:
            return
        began, self._saved_step = time.monotonic(), history.step
        by_time = not (last or self._options.checkpoint_every or self._group.sharded)
        if (copy := self._copy()) is not None:
            self._writer = threading.Thread(
                target=self._write, args=(*copy, by_time), name="zswarm-checkpoint", daemon=True
            )
            self._writer.start()
        self._restart_timer(time.monotonic() - began)

    def close(self) -> None:
        """Save the present state, unless the folder has it. Returns once it is on the disk."""
        if self._folder is None:
            return
        DeferredSignals.in_user_code.add(threading.get_ident())  # a disk may hang
        try:
            self._wait_for_writer()
            history = self._replica.history
            if history.rounds and not self._has(history) and (copy := self._copy()) is not None:
                self._write(*copy, by_time=False)
        finally:
            DeferredSignals.in_user_code.discard(threading.get_ident())

    def _note_going_back(self, history: History) -> None:
        """As after the script has loaded an older checkpoint."""
        self._saved_step = min(self._saved_step, history.step - 1)
        newest = max(filter(None, (self._attempted, *self._known)), default=None)
        if newest is not None and newest > Version.of(history) and self._group.rank == 0:
            logger.warning(
                "'%s' has gone back from step %d to step %d. Until it passes the later checkpoints "
                "in %s, a restart resumes from those: move them away if they are unwanted.",
                *(self._options.run_id, self._seen.step, history.step, self._folder),
            )

    def _is_due(self, history: History) -> bool:
        if every := self._options.checkpoint_every:
            return history.step // every > self._saved_step // every
        return time.monotonic() >= self._due_at

    def _restart_timer(self, copy_seconds: float) -> None:
        # Peers that share a folder then come at different times, and only the first one writes.
        interval = INTERVAL * random.SystemRandom().uniform(0.7, 1.0)
        self._due_at = time.monotonic() + max(interval, _COPIES_PER_INTERVAL * copy_seconds)

    def _wait_for_writer(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def _has(self, history: History) -> bool:
        assert self._folder is not None
        try:
            stored = {(each.version, each.shard) for each in self._folder.files()}
        except OSError:  # the write reports it
            return False
        return (Version.of(history), self._group.shard) in stored

    def _copy(self) -> tuple[History, checkpoint.State] | None:
        """None, after a warning, if the model does not hold a state of the run."""
        self._attempted, self._failed = Version.of(self._replica.history), False
        try:
            return self._algorithm.access.run(self._copy_under_lock)
        except Exception as error:
            self._report(self._replica.history, error)
            return None

    def _copy_under_lock(self) -> tuple[History, checkpoint.State]:
        replica = self._replica
        half_applied = DeferredSignals.forcing and self._runner.changes_model
        if half_applied or not replica.lock.acquire(timeout=_LOCK_SECONDS):
            raise ZswarmError("a global step is half applied")
        try:
            if replica.is_half_updated:
                raise ZswarmError("the last update of the model broke off")
            live = self._algorithm.donates_live_weights
            expected = replica.guard.fingerprint() if live else replica.unverified
            if expected is not None and expected != replica.fingerprint():
                raise ZswarmError("the script has put other weights than the run's in the model")
            state = checkpoint.save(self._algorithm, self._group.shard)
            # As a joiner would get it. Every peer that resumes from this file would otherwise
            # contribute this peer's local progress as its own.
            state["zswarm"].update(self._algorithm.save(for_joiner=True))
            state["zswarm"].update(run_id=self._options.run_id, evaluating=False, fingerprint=None)
            return replica.history, on_host(state, copy=True)
        finally:
            replica.lock.release()

    def _write(self, history: History, state: checkpoint.State, by_time: bool) -> None:
        folder = self._folder
        assert folder is not None
        try:
            saved_by_others = by_time and not self._known.issuperset(folder.complete_versions())
            if not (saved_by_others or self._has(history)):
                folder.write(history, lambda file: _save(state, file), self._group.shard)
                logger.info("'%s' saved step %d in %s", self._options.run_id, history.step, folder)
                # Shards on the disks of several machines look incomplete in each folder.
                common = self._on_all_ranks if self._group.sharded else None
                folder.prune(spare=[Version.of(history), *filter(None, [common])])
            self._known = set(folder.complete_versions())
        except Exception as error:
            self._report(history, error)

    def _report(self, history: History, error: Exception) -> None:
        self._failed = True
        logger.warning(
            "'%s' could not save step %d in %s: %s. The earlier checkpoints are not affected.",
            *(self._options.run_id, history.step, self._folder),
            printable(str(error) or repr(error)).rstrip("."),
        )


def _save(state: checkpoint.State, file: BinaryIO) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # torch hides a full disk behind its failure to end the archive
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None

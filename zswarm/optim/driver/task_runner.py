"""Carries out one task on this rank's tensors, averagers and downloads."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from zswarm.errors import ConfigError, ZswarmError
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.distributed import commands
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.averagers import RunAveragers
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.driver.state_transfer import StateTransfer
from zswarm.optim.state import checkpoint, tensor_views
from zswarm.protocol.training import tasks
from zswarm.protocol.training.history import imported
from zswarm.results import RoundResult
from zswarm.runtime.state_transfer.exchange import LoadedState, Progress
from zswarm.wire.training import History, RoundMetadata


@dataclasses.dataclass(frozen=True)
class RoundOutput:
    """The driver's part of an `Update`.

    Attributes:
        flats: The result. None under FSDP, where each rank has its own in its round buffer.
        receipt: What `Algorithm.commit` returned.
    """

    result: RoundResult
    flats: list[Tensor] | None
    receipt: Any


class TaskRunner:
    """Makes no collective call, so that a task which raises leaves no other rank waiting.

    Attributes:
        averagers, transfer: Set by the driver. Under DDP only rank 0 has them.
        on_event: Takes the events that follow a task: `RoundEnded` and `DownloadEnded`.
        measures_norms: Whether each contribution says how large it is, for `max_norm_ratio`.
        gradients, progress: Those of the call in progress.
    """

    averagers: RunAveragers
    transfer: StateTransfer

    def __init__(self, algorithm: Algorithm, group: ReplicaGroup, run_id: str) -> None:
        self.algorithm, self._group, self._run_id = algorithm, group, run_id
        self._replica = algorithm.replica
        self.communicates = group.sharded or group.rank == 0
        self.on_event: Callable[[object], object] = lambda event: None
        self.measures_norms = False
        self.gradients: list[Tensor | None] = []
        self.progress: Progress = None
        self.last_round: RoundResult | None = None
        self.last_load: LoadedState | None = None
        self.changes_model = False  # whether the task that is running may
        self._running = threading.Lock()
        self._closed = False
        self._handlers: dict[type, Callable[[Any], Any]] = {
            tasks.AccumulateBatch: self._take_batch,
            tasks.TakeLocalStep: self._take_batch,
            tasks.DropProgress: self._drop_progress,
            tasks.DiscardBatches: lambda _: algorithm.discard(),
            tasks.ApplyUpdate: self._apply,
            tasks.WatchWeights: lambda _: self._replica.watch_weights(),
            tasks.SetHistory: self._set_history,
            tasks.AmendHistory: self._amend_history,
            tasks.LoadCheckpoint: lambda task: self.load_checkpoint(task.checkpoint),
            tasks.PrepareRound: self._prepare_round,
            tasks.BackUpBuffer: lambda task: self.averagers.back_up(task.buffer),
            tasks.StartRound: lambda task: self.averagers.start(task, self.on_event),
            tasks.CancelRound: lambda _: self.averagers.cancel(),
            tasks.AverageShards: lambda task: self.averagers.average_shard(task),
            tasks.FinishRound: self._finish_round,
            tasks.RestoreBuffer: lambda _: self.averagers.restore(),
            tasks.StartDownload: self._start_download,
            tasks.InspectDownload: lambda _: self.transfer.inspect(),
            tasks.CancelDownload: lambda _: self.transfer.cancel(),
            tasks.InstallDownload: lambda task: self._install(task.history, self.transfer.take()),
            commands.ShareDownload: lambda task: self._install(task.history, task.loaded),
            commands.CompareWeights: self._compare_weights,
            commands.AdoptEdit: self._adopt_edit,
            commands.CopyState: self._copy_state,
        }
        self._capture_extra_entries()

    def run(self, task: tasks.Task) -> Any:
        """Returns this rank's value. A failure, except a refused load, drops the batches so far."""
        try:
            with self._running, torch.no_grad():
                if self._closed:
                    raise ZswarmError(f"the optimizer of '{self._run_id}' is closed")
                try:
                    self.changes_model = not task.waits_for_peers
                    DeferredSignals.in_user_code.add(threading.get_ident())
                    return self._handlers[type(task)](task)
                except BaseException as error:
                    if not (
                        isinstance(task, tasks.LoadCheckpoint) and isinstance(error, ConfigError)
                    ):
                        self.algorithm.discard()  # the round buffer may be half written
                    raise
                finally:
                    DeferredSignals.in_user_code.discard(threading.get_ident())
                    self.changes_model = False
        finally:
            if self._closed:
                self.close()

    def close(self) -> None:
        """Free the round buffers. A task that is running needs them, and frees them as it ends."""
        self._closed = True
        if self._running.acquire(blocking=False):
            try:
                self._replica.schedule.release()
                self._replica.guard.remove_hooks()
                self.algorithm.release()
            finally:
                self._running.release()

    def _take_batch(self, task: tasks.AccumulateBatch | tasks.TakeLocalStep) -> None:
        self.algorithm.take_batch(self.gradients, task.size, task.number)

    def _drop_progress(self, _: tasks.DropProgress) -> None:
        with self._replica.changing(self._replica.history):
            self.algorithm.drop_progress()

    # Rounds

    def _prepare_round(self, task: tasks.PrepareRound) -> RoundMetadata:
        def prepare() -> RoundMetadata:
            with self._replica.lock:  # so that no load begins meanwhile
                contribute = task.contribute and not self._replica.guard.in_doubt()
                return self.algorithm.prepare_round(task.tip, contribute, task.training_goes_on)

        own = self.algorithm.access.run(prepare)
        if self.measures_norms and own.samples and not task.tip.drifted:
            own = replace(own, norm=self.algorithm.staged_norm(task.tip, own.samples))
        return own

    def _finish_round(self, task: tasks.FinishRound) -> RoundOutput | None:
        receipt = self.algorithm.commit()
        self.averagers.drop_backup()
        if self._group.rank > 0:
            return None
        result, decided = task.first_round, task.decided
        if decided.decision != result.round_id:  # several stages are reported as one round
            peers = tuple(sorted(decided.weights))
            result = dataclasses.replace(
                result,
                round_id=decided.decision,
                peers=peers,
                contributors=peers,
                weights=decided.weights,
            )
        if task.copy and self.transfer.has_download:
            # A joiner's memory peaks here, so the copy takes the place of the round's staging.
            self.averagers.free_buffers()
        buffer = self.algorithm.buffers[task.buffer]
        flats = None if self._group.sharded else buffer.copy() if task.copy else buffer.flats
        return RoundOutput(result, flats, receipt)

    def _apply(self, task: tasks.ApplyUpdate) -> None:
        update, output = task.update, task.update.output
        with self._replica.changing(update.history):
            if update.metadata.samples:
                self.algorithm.apply(update, output.flats, output.receipt)
            if update.history.finished:
                self.algorithm.drop_progress()
            self._capture_extra_entries()
        if update.history.step != update.parent.step:
            self.last_round = output.result

    def _amend_history(self, task: tasks.AmendHistory) -> None:
        with self._replica.changing(task.history):
            if task.history.finished:
                self.algorithm.drop_progress()

    def _capture_extra_entries(self) -> None:
        if self._group.sharded:
            self._replica.extra_entries.capture()

    # Loading

    def _start_download(self, task: tasks.StartDownload) -> None:
        self.transfer.start(task, self.progress if self._group.rank == 0 else False, self.on_event)

    def _install(self, history: History, loaded: LoadedState) -> None:
        with self._replica.lock:
            self._load(loaded.metadata, history, copy=False)
            self._replica.unverified = None
        self.last_load = dataclasses.replace(loaded, metadata={"local_epoch": history.step})

    def load_checkpoint(self, state: checkpoint.State) -> None:
        """From the script, which may go on to replace the weights."""
        history = checkpoint.check(self.algorithm, self._group.shard, state)
        history = imported(history, state["zswarm"].get("run_id", self._run_id), self._run_id)
        with self._replica.lock:
            self._load(state, history, copy=True)
            self._replica.watch_weights(state["zswarm"]["fingerprint"])

    def _copy_state(self, task: commands.CopyState) -> None:
        if self._group.rank > 0:
            history = checkpoint.check(self.algorithm, self._group.shard, task.checkpoint)
            self._load(task.checkpoint, history, copy=False)

    def _load(self, state: checkpoint.State, history: History, copy: bool) -> None:
        other_history = history.head != self._replica.history.head
        with self._replica.lock:
            finish = checkpoint.begin_load(self.algorithm, state, copy)
            if other_history and self.communicates:
                self.averagers.forget_residuals()  # first, as the state may bring its own
            with self._replica.changing(history):
                finish()
                self._capture_extra_entries()
        if other_history:
            self.algorithm.discard()
            self.last_round = None

    # Weights that the script has replaced

    def _compare_weights(self, _: commands.CompareWeights) -> commands.RankState:
        replica = self._replica
        now = replica.fingerprint()
        gradient = tensor_views.sample([grad for grad in self.gradients if grad is not None], 256)
        edited = replica.unverified not in (None, now)
        return commands.RankState(now, edited, replica.history.head, gradient)

    def _adopt_edit(self, task: commands.AdoptEdit) -> None:
        with self._replica.lock:
            self.algorithm.discard()
            self.algorithm.adopt_weights()
            self._set_history(task)

    def _set_history(self, task: tasks.SetHistory | commands.AdoptEdit) -> None:
        replica = self._replica
        with replica.lock:
            replica.history, replica.unverified = task.history, None
            replica.edits += 1

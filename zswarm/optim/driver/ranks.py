"""Runs each task on the torch.distributed ranks it concerns; keeps them alike if one raises."""

from __future__ import annotations

import contextlib
import math
import secrets
from typing import Any

from msgspec.structs import replace

from zswarm.errors import ConfigError, NoDonorError
from zswarm.optim.distributed import commands
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.driver.task_runner import TaskRunner
from zswarm.optim.state import checkpoint
from zswarm.protocol.training import drift, history, tasks
from zswarm.protocol.training.events import EndCall
from zswarm.wire.base import MAX_AMOUNT
from zswarm.wire.training import RoundMetadata

_CHANGE_THE_MODEL = (tasks.TakeLocalStep, tasks.ApplyUpdate, tasks.InstallDownload)


class LeadingRank:
    """Rank 0, which is the only rank outside torch.distributed."""

    def __init__(self, group: ReplicaGroup, runner: TaskRunner) -> None:
        self._group, self._runner = group, runner
        self._replica = runner.algorithm.replica

    def run(self, task: tasks.Task) -> Any:
        """Returns the value that the coordinator expects of the whole job."""
        try:
            if isinstance(task, tasks.VerifyWeights):
                return self._verify_weights(task.has_batch)
            values = self._run_everywhere(self._as_command(task))
        except BaseException:
            if self._group.involves_others(task):
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self._resynchronize(task)
            raise
        if isinstance(task, tasks.AverageShards):
            return next(filter(None, values), "")
        if isinstance(task, tasks.InspectDownload):
            return _whole_download(values)
        if isinstance(task, tasks.PrepareRound) and len(values) > 1:
            return _whole_contribution(values)
        return values[0]

    def keep_alive(self) -> None:
        """Raises what a signal handler has raised on another rank."""
        self._group.send(commands.KeepAlive())
        if (error := self._group.exchange_outcomes(None, None)[1]) is not None:
            raise error.exception()

    def end_call(self, end: EndCall) -> None:
        if self._group.size > 1:
            told = None if end.error is None else commands.RankError.of(0, end.error)
            self._group.send(commands.CallEnded(told, end.batch_spent or told is None, end.refusal))

    def _as_command(self, task: tasks.Task) -> tasks.Task:
        if isinstance(task, tasks.InstallDownload) and not self._group.sharded:
            return commands.ShareDownload(task.history, self._runner.transfer.take())
        return task

    def _run_everywhere(self, task: tasks.Task) -> list[Any]:
        """Returns each rank's value. Raises this rank's error, or else the first other's."""
        if not self._group.involves_others(task):
            return [self._runner.run(task)]
        self._group.send(task)
        try:
            value = self._runner.run(task)
        except BaseException as error:
            self._group.exchange_outcomes(None, error)
            raise
        values, elsewhere = self._group.exchange_outcomes(_shared(task, value), None)
        if elsewhere is not None:
            raise elsewhere.exception()
        return [value, *values[1:]]

    def _resynchronize(self, failed: tasks.Task) -> None:
        """Some ranks have carried the task out, and others have not."""
        # The rank that raised has lost its batches, and all shards must hold the same ones.
        self._run_everywhere(tasks.DiscardBatches())
        if not isinstance(failed, _CHANGE_THE_MODEL):
            return
        if not self._group.sharded:
            self._copy_state()
        elif not isinstance(failed, tasks.TakeLocalStep):
            # No rank has the others' shards. The mixture gets a history that yields to the run's.
            mixed = history.forked(self._replica.history, secrets.token_hex(16))
            self._run_everywhere(tasks.SetHistory(mixed))

    def _copy_state(self) -> None:
        state = checkpoint.save(self._runner.algorithm, self._group.shard)
        self._run_everywhere(commands.CopyState(state))

    def _verify_weights(self, has_batch: bool) -> bool:
        """See `VerifyWeights`. Under DDP, rank 0's weights are the job's."""
        sharded = self._group.sharded
        ranks: list[commands.RankState] = self._run_everywhere(commands.CompareWeights())
        first = ranks[0]
        if has_batch and not sharded and not all(_alike(first, rank) for rank in ranks[1:]):
            raise ConfigError(
                "the ranks of process_group act as one peer, but their gradients differ. Wrap the "
                "model in DistributedDataParallel, and do not call step() under no_sync(); or give "
                "each rank a process group that holds only itself."
            )
        if sharded and any(rank.head != first.head for rank in ranks):
            raise ConfigError("the ranks have loaded different checkpoints: load one on all ranks")
        shards, current = ranks if sharded else [first], self._replica.history
        if any(shard.edited for shard in shards):
            fingerprint = history.digest(*(shard.fingerprint for shard in shards))
            self._run_everywhere(commands.AdoptEdit(history.edited(current, fingerprint)))
        else:
            self._run_everywhere(tasks.SetHistory(current))
        if sharded or len({(rank.fingerprint, rank.head) for rank in ranks}) == 1:
            return True
        self._copy_state()
        return False


def follow_rank_0(group: ReplicaGroup, runner: TaskRunner, signals: DeferredSignals) -> EndCall:
    """One call on any other rank."""
    own_error: BaseException | None = None
    while not isinstance(command := group.receive(), commands.CallEnded):
        value = error = None
        try:
            if isinstance(command, commands.KeepAlive):
                signals.deliver()
            else:
                value = runner.run(command)
        except BaseException as raised:
            error, own_error = raised, own_error or raised
        group.exchange_outcomes(_shared(command, value), error)
    if own_error is None and command.error is not None:
        own_error = command.error.exception()
    return EndCall(own_error, command.batch_spent, command.refusal)


def _shared(task: tasks.Task, value: Any) -> Any:
    """The values that rank 0 needs from every rank. Gathering the rest would only cost time."""
    if isinstance(task, tasks.PrepareRound):
        needed = value is not None and (value.probe or value.norm)
        return RoundMetadata(probe=value.probe, norm=value.norm) if needed else None
    needed = isinstance(task, tasks.AverageShards | tasks.InspectDownload | commands.CompareWeights)
    return value if needed else None


def _whole_contribution(shards: list[Any]) -> RoundMetadata:
    own: RoundMetadata = shards[0]
    probe = own.probe and drift.combine_shards([shard.probe for shard in shards])
    norm = math.hypot(*(shard.norm for shard in shards if shard is not None))
    return replace(own, probe=probe, norm=min(norm, MAX_AMOUNT))


def _whole_download(shards: list[tasks.Download]) -> tasks.Download:
    failed = next((shard for shard in shards if shard.history is None), None)
    if failed is None and any(shard.history != shards[0].history for shard in shards):
        return tasks.Download(error=NoDonorError("its shards were of different steps"))
    return failed or shards[0]


def _alike(one: commands.RankState, other: commands.RankState) -> bool:
    ours, theirs = one.gradient, other.gradient
    return len(ours) == len(theirs) and math.dist(ours, theirs) <= 0.01 * math.hypot(*ours)

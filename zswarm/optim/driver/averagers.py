"""The averagers of one rank, and the rounds that the coordinator starts on them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from zswarm.averager import Averager
from zswarm.errors import NoGroupError, ZswarmError
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.options import Options
from zswarm.optim.state.flat_buffer import FlatBuffer
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training import tasks
from zswarm.protocol.training.events import Group, RoundEnded
from zswarm.results import GroupRules, RoundResult
from zswarm.tensors.codecs import Codec
from zswarm.tensors.compression import Compression, as_codec
from zswarm.wire import training

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

_LOSSLESS = ("none", "lz4")  # with one of these for all, a flat tensor can stand for its slots


def choose_codecs(replica: Replica, compression: Compression) -> dict[str, Codec]:
    """The codec of each parameter."""
    if callable(compression) and not isinstance(compression, Codec | type):
        return {
            name: as_codec(compression(name, p.numel()), f"compression for '{name}'")
            for name, p in zip(replica.names, replica.parameters, strict=True)
        }
    return dict.fromkeys(replica.names, as_codec(compression))


class RunAveragers:
    """Each round buffer has two averagers: one with the user's codecs and reduction, and one that
    takes the plain, lossless mean, for what must not be rounded twice. They are one if the user
    asks for nothing else. Rank 0 of an FSDP job also has one without tensors, to find other jobs.
    """

    def __init__(
        self,
        swarm: Swarm,
        buffers: list[FlatBuffer],
        options: Options,
        group: ReplicaGroup,
        codecs: dict[str, Codec],
    ) -> None:
        self._swarm, self._buffers, self._options, self._rank = swarm, buffers, options, group.rank
        self._all: list[Averager] = []
        self._pairs: list[tuple[Averager, Averager]] = []
        self._backup: tuple[int, list[Tensor], list[Tensor] | None] | None = None
        self._lossy = not all(codec.lossless for codec in codecs.values())
        self._in_flight: tuple[Averager, Future[RoundResult]] | None = None
        try:
            self._jobs = self._open("jobs", []) if group.sharded and group.rank == 0 else None
            for fragment, buffer in enumerate(buffers):
                self._pairs.append(self._open_pair(f"{fragment}.{group.shard[0]}", buffer, codecs))
        except BaseException:
            self.close()
            raise

    def _open_pair(
        self, name: str, buffer: FlatBuffer, codecs: dict[str, Codec]
    ) -> tuple[Averager, Averager]:
        reduction = self._options.reduction
        names = {codec.name for codec in codecs.values()}
        if len(names) == 1 and (only := names.pop()) in _LOSSLESS:
            first = self._open(name, buffer.flats, only, reduction)
            if reduction == "mean":
                return first, first
        else:

            def choose(index: str, size: int) -> str | Codec:
                slot = buffer.slots[int(index)]
                return "none" if slot.buffer else codecs[slot.name]

            first = self._open(name, buffer.views, choose, reduction, self._lossy)
        return first, self._open(f"{name}/exact", buffer.flats)

    def _open(
        self,
        name: str,
        tensors: list[Tensor],
        compression: str | Callable[[str, int], str | Codec] = "none",
        reduction: str = "mean",
        error_feedback: bool = False,
    ) -> Averager:
        self._all.append(
            Averager(
                self._swarm,
                tensors,
                prefix=f"{self._options.run_id}/{name}",
                min_group_size=1,
                compression=compression,
                reduction=reduction,
                error_feedback=error_feedback,
                allow_state_sharing=False,
                max_norm_ratio=self._options.max_norm_ratio,
            )
        )
        self._all[-1].free_buffers()  # a joiner needs the room, and a stage may never be used
        return self._all[-1]

    def averager(self, fragment: int, lossless: bool) -> Averager:
        try:
            return self._pairs[fragment][lossless]
        except IndexError:
            raise ZswarmError(f"the optimizer of '{self._options.run_id}' is closed") from None

    def start(self, task: tasks.StartRound, ended: Callable[[RoundEnded], object]) -> None:
        """`ended` is called once, on any thread."""
        averager = self._jobs or self.averager(task.buffer, task.lossless)
        rules = GroupRules(
            key=task.key,
            expect=task.expect,
            min_contributors=task.min_contributors,
            min_size=1,
            matchmaking_time=task.matchmaking_time,
            regroup=task.regroup,
        )
        if (norm := task.norm) is not None:
            rules = replace(
                rules, norm=norm.value, usual_norm=norm.usual, usual_weight=norm.usual_weight
            )
        gather = training.encode(task.metadata)
        future = averager.step(
            weight=task.weight, gather=gather, timeout=task.timeout, wait=False, rules=rules
        )
        self._in_flight = averager, future

        def on_done(done: Future[RoundResult]) -> None:
            self._in_flight = None
            ended(self._ending(averager, done))

        future.add_done_callback(on_done)

    def _ending(self, averager: Averager, done: Future[RoundResult]) -> RoundEnded:
        if done.cancelled():
            return RoundEnded()
        if isinstance(error := done.exception(), NoGroupError):
            error = type(error)(self._in_run_terms(averager, str(error)))
        if error is not None:
            return RoundEnded(error=error)
        result = done.result()
        parts = {n: training.decode_metadata(result.gathered[n]) for n in result.contributors}
        return RoundEnded(Group(result.round_id, parts, result.weights, result))

    def cancel(self) -> None:
        if (in_flight := self._in_flight) is not None:
            in_flight[1].cancel()

    def waiting_for(self) -> str:
        """Why the round in flight has not ended. Empty if there is none. Blocks briefly."""
        if (in_flight := self._in_flight) is None:
            return ""
        return self._in_run_terms(in_flight[0], in_flight[0].waiting_for())

    @property
    def prefixes(self) -> list[str]:
        return [averager.prefix for averager in self._all]

    def _in_run_terms(self, averager: Averager, text: str) -> str:
        """Users know their `run_id`, and not the prefixes that we derive from it."""
        return text.replace(averager.prefix, self._options.run_id)

    def average_shard(self, task: tasks.AverageShards) -> str | None:
        """Blocks. Returns what went wrong."""
        rules = GroupRules(
            key=task.key,
            expect=[ranks[self._rank] for ranks in task.jobs],
            min_size=1,
            exact=True,
            norm=0.0,  # the round of the jobs has judged their whole contributions
            # All ranks start at once, so a job that is not here by then has given up.
            matchmaking_timeout=self._swarm.peer_timeout,
        )
        averager = self.averager(task.buffer, task.lossless)
        try:
            averager.step(weight=task.weight, timeout=task.timeout, rules=rules)
        except ZswarmError as error:
            return f"rank {self._rank}: {self._in_run_terms(averager, str(error))}"
        return None

    def back_up(self, fragment: int) -> None:
        """Error feedback changes with each round, so its residual is saved with the buffer."""
        residual = self.averager(fragment, False).residual
        self._backup = fragment, self._buffers[fragment].copy(), residual

    def free_buffers(self) -> None:
        for averager in self._all:
            averager.free_buffers()

    def drop_backup(self) -> None:
        self._backup = None

    def restore(self) -> None:
        backup, self._backup = self._backup, None
        if backup is not None:
            fragment, flats, residual = backup
            for flat, saved in zip(self._buffers[fragment].flats, flats, strict=True):
                flat.copy_(saved)
            if self._lossy:
                self.averager(fragment, False).residual = residual

    def residual(self, fragment: int) -> list[Tensor]:
        return self.averager(fragment, False).residual or []

    def set_residual(self, fragment: int, residual: list[Tensor]) -> None:
        self.averager(fragment, False).residual = residual

    def forget_residuals(self) -> None:
        """What error feedback owes to one history means nothing to another."""
        for first, _ in self._pairs if self._lossy else ():
            first.residual = None

    def close(self) -> None:
        while self._all:
            self._all.pop().close()
        self._pairs.clear()
        self._backup = None

"""One simulated peer's driver: it runs a real `Coordinator`, and carries its tasks out."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

from zswarm.errors import NoDonorError, ZswarmTimeout
from zswarm.protocol.training import events, tasks
from zswarm.protocol.training.coordinator import Coordinator
from zswarm.protocol.training.run_state import RunSettings
from zswarm.testing.sim.clock import Clock, Violation
from zswarm.testing.sim.training.invariants import Batch, Mean, credited_name
from zswarm.testing.sim.training.model import Checkpoint, RoundOutput, SimModel
from zswarm.testing.sim.training.network import SimHost, SimMembership
from zswarm.testing.sim.training.rounds import SimRounds, SimStep
from zswarm.wire.training import History, RoundMetadata

_TIME_PASSED = events.TimePassed()
_STEP_THE_OPTIMIZER = (tasks.ApplyUpdate, tasks.TakeLocalStep)
_NEED_THE_TRAINER = (
    *_STEP_THE_OPTIMIZER,
    tasks.AccumulateBatch,
    tasks.InstallDownload,
    tasks.DropProgress,
    tasks.AmendHistory,
)
_MAY_RAISE = (
    *_NEED_THE_TRAINER,
    tasks.PrepareRound,
    tasks.BackUpBuffer,
    tasks.StartRound,
    tasks.AverageShards,
    tasks.FinishRound,
    tasks.StartDownload,
)
_LATER = object()  # the task ends by a later event


class SimDonor(SimHost):
    """A host that gives its state to others, except until `locked_until`."""

    locked_until = -math.inf

    def donation(self) -> Checkpoint | None:
        raise NotImplementedError


class SimDriver(SimDonor):
    """Does what `optim/driver/` does, on virtual time.

    Attributes:
        hang_for: The wrapped optimizer's next step takes this long.
        raises: Its next step raises, when it is half done.
        any_task: Those two faults strike whichever task is next, and not only the optimizer's step.
        locked_until: A donor's snapshot and a background round wait for a step that hangs.
        spy: Called with each task as it starts.
        announced: The history whose contributions it has last told observers.
    """

    def __init__(
        self,
        clock: Clock,
        rng: random.Random,
        net: SimMembership,
        rounds: SimRounds,
        settings: RunSettings,
        model: SimModel,
    ) -> None:
        super().__init__(clock, settings.peer_id, rng.choice((0.0002, 0.002, 0.02)))
        self._rng, self._net, self._rounds, self.model = rng, net, rounds, model
        self._offset, self._rate = rng.uniform(0, 1e5), rng.uniform(0.98, 1.02)
        self.coordinator = Coordinator(
            settings,
            model.rule,
            model.state(),
            label=str,
            name_of=self._name_on_card,
            rng=rng,
            now=self._now(),
        )
        self.work_seconds = rng.choice((0.0, 0.0, 0.02, 0.15))  # the longest that a task takes
        self.download_seconds = 0.1
        self.on_call_ended: Callable[[events.EndCall], object] = lambda end: None
        self.spy: Callable[[SimDriver, tasks.Task], object] = lambda driver, task: None
        self.batch: Batch | None = None
        self.drawn = events.DataDrawn()
        self.hang_for, self.raises = 0.0, False
        self.any_task = False
        self.busy_seconds = 0.0  # spent in tasks, which no deadline can cut short
        self.logs: list[str] = []
        self.installs = 0
        self.announced: History | None = None
        self._tick_at = math.inf
        self._step: SimStep | None = None
        self._backup: tuple[int, list[Mean]] | None = None
        self._download = 0
        self._downloaded: tuple[Checkpoint, str] | tasks.Download | None = None
        self._handlers: dict[type, Callable[[Any], object]] = {
            tasks.AccumulateBatch: self._take_batch,
            tasks.TakeLocalStep: self._take_batch,
            tasks.DiscardBatches: lambda _: model.discard(),
            tasks.DropProgress: lambda _: model.drop_progress(),
            tasks.ApplyUpdate: lambda task: model.apply(task.update),
            tasks.WatchWeights: lambda _: None,
            tasks.VerifyWeights: self._verify,
            tasks.SetHistory: lambda task: setattr(model, "history", task.history),
            tasks.AmendHistory: lambda task: model.amend(task.history),
            tasks.LoadCheckpoint: lambda task: model.load(task.checkpoint),
            tasks.PrepareRound: model.stage,
            tasks.BackUpBuffer: self._back_up,
            tasks.StartRound: self._start_round,
            tasks.CancelRound: self._cancel_round,
            tasks.AverageShards: self._average_shards,
            tasks.FinishRound: self._finish_round,
            tasks.RestoreBuffer: self._restore,
            tasks.StartDownload: self._start_download,
            tasks.InspectDownload: self._inspect,
            tasks.CancelDownload: self._drop_download,
            tasks.InstallDownload: self._install,
        }

    def _now(self) -> float:
        return self._offset + self._rate * self.clock.now

    def _name_on_card(self, peer: str) -> str:
        return credited_name(peer) if peer == self.name or peer in self.live else ""

    def view_changed(self) -> None:
        live = self.live
        progress = {name: record[1] for name, record in self.records.items() if name in live}
        self.handle(events.PeersChanged(progress, frozenset(live), frozenset(self.unreachable)))

    def handle(self, event: object) -> None:
        for action in self.coordinator.handle(event, self._now()):
            if type(action) is events.RunTask:
                self._begin_task(action)
            elif type(action) is events.Publish:
                self._publish(action)
            elif type(action) is events.PublishContributions:
                self.announced = action.history
            elif type(action) is events.EndCall:
                self.later(0.0, self.on_call_ended, action)
            elif type(action) is events.DataDrawn:
                self.drawn = action
            elif type(action) is events.Log:
                self.logs.append(action.text)
                self.clock.note(f"{self.name}: {action.text}")
        wake_at = (self.coordinator.wake_at - self._offset) / self._rate
        if wake_at < self._tick_at:
            self._tick_at = wake_at
            self.later(wake_at - self.clock.now, self._tick, wake_at)

    def donation(self) -> Checkpoint | None:
        return None if self.coordinator.closed else self.model.checkpoint()

    def close(self) -> None:
        self.handle(events.Closed())
        self._cancel_round(None)

    def _tick(self, booked: float) -> None:
        if booked == self._tick_at:
            self._tick_at = math.inf
            self.handle(_TIME_PASSED)

    def _publish(self, publish: events.Publish) -> None:
        now, before = publish.progress, self.published and self.published[1]
        if not before or before.phase is not now.phase or before.tip is not now.tip:
            self.clock.note(
                f"{self.name} is {now.phase.value} at {now.tip.rounds}:{now.tip.head:.4}"
            )
        if now.tip.contributions:
            raise Violation(f"{self.name} sends its contributions with its progress")
        self._net.publish(self, now)

    # Tasks

    def _begin_task(self, run: events.RunTask) -> None:
        task, sharded = run.task, self.model.shards > 1
        if not run.by_trainer and (sharded or isinstance(task, _NEED_THE_TRAINER)):
            raise Violation(f"{self.name} runs {type(task).__name__} behind its trainer's back")
        self.spy(self, task)
        seconds = self.work_seconds and self.work_seconds * self._rng.random()
        if self.hang_for and (self.any_task or isinstance(task, _STEP_THE_OPTIMIZER)):
            seconds, self.hang_for = self.hang_for, 0.0
            self.locked_until = self.clock.now + seconds
            self.clock.note(f"! {self.name} hangs for {seconds:.3g}")
        self.busy_seconds += seconds
        self.later(seconds, self._run_task, task)

    def _run_task(self, task: tasks.Task) -> None:
        model = self.model
        if self.coordinator.closed:
            return
        if self.raises and isinstance(task, _MAY_RAISE if self.any_task else _STEP_THE_OPTIMIZER):
            self.raises = False
            self.clock.note(f"! {self.name} raises")
            if isinstance(task, tasks.ApplyUpdate) and self._rng.random() < 0.7:
                model.break_off(self._rng.random())
            elif isinstance(task, tasks.TakeLocalStep):
                self._take_batch(task)
            model.discard()
            self.handle(events.TaskFailed(model.state(), ValueError("the optimizer raised")))
        elif (value := self._handlers[type(task)](task)) is not _LATER:
            self.handle(events.TaskDone(model.state(), value))

    def _take_batch(self, task: tasks.AccumulateBatch | tasks.TakeLocalStep) -> None:
        assert self.batch is not None
        self.model.take_batch(self.batch, task.number)

    def _verify(self, _: object) -> bool:
        self.model.verify()
        return True

    # Rounds

    def _back_up(self, task: tasks.BackUpBuffer) -> None:
        self._backup = task.buffer, list(self.model.buffers[task.buffer])

    def _restore(self, _: object) -> None:
        if self._backup is not None:
            self.model.buffers[self._backup[0]] = self._backup[1]
        self._backup = None

    def _start_round(self, task: tasks.StartRound) -> None:
        if self._step is not None:
            raise Violation(f"{self.name} starts a round within a round")

        buffers = self.model.buffers
        brought = buffers[task.buffer][0].batches

        def ended(ending: events.RoundEnded) -> None:
            self._step = None
            if task.weight and ending.group is not None and not ending.group.weights[self.name]:
                self.model.left_out(brought)
            self.handle(ending)

        buffer = None if self.model.shards > 1 else lambda: buffers[task.buffer]
        self._step = SimStep(self, task, ended, buffer)
        self._rounds.start(self._step)

    def _cancel_round(self, _: object) -> None:
        if self._step is not None:
            self._rounds.cancel(self._step)

    def _average_shards(self, task: tasks.AverageShards) -> object:
        """Each shard has a round of its own, so some may commit while others fail."""
        endings: list[events.RoundEnded] = []

        def ended(ending: events.RoundEnded) -> None:
            endings.append(ending)
            if len(endings) == self.model.shards:
                trouble = next((str(each.error) for each in endings if each.error), "")
                self.handle(events.TaskDone(self.model.state(), trouble))

        jobs, buffers = tuple(ranks[0] for ranks in task.jobs), self.model.buffers
        patience = self._net.peer_timeout
        start = tasks.StartRound(
            task.buffer,
            True,
            task.weight,
            RoundMetadata(),
            task.key,
            jobs,
            0,
            patience,
            task.timeout,
        )
        for shard in range(self.model.shards):
            step = SimStep(self, start, ended, lambda: buffers[task.buffer], shard, exact=True)
            self._rounds.start(step)
        return _LATER

    def _finish_round(self, task: tasks.FinishRound) -> RoundOutput:
        self._backup = None
        result = list(self.model.buffers[task.buffer]) if task.copy else None
        return RoundOutput(result, self.model.commit())

    # Downloads

    def _start_download(self, task: tasks.StartDownload) -> None:
        if self._download:
            raise Violation(f"{self.name} starts a download within a download")
        self._download = task.number
        self.later(0.02, self._take_snapshot, task)
        if task.timeout is not None:
            late = tasks.Download(error=ZswarmTimeout("the download timed out"))
            self.later(task.timeout, self._end_download, task.number, late)

    def _take_snapshot(self, task: tasks.StartDownload) -> None:
        if task.number != self._download or self._downloaded is not None:
            return
        hosts = (self._net.hosts[ranks[0]] for ranks in task.donors if ranks[0] in self.live)
        donors = [
            (state, host)
            for host in hosts
            if isinstance(host, SimDonor) and (state := host.donation()) is not None
        ]
        if not donors:
            self._end_download(task.number, tasks.Download(error=NoDonorError("no donor is left")))
            return
        state, donor = max(donors, key=lambda offer: offer[0].history.order)
        if self.clock.now < donor.locked_until or not self._net.moves_data(self, donor):
            self.later(0.2, self._take_snapshot, task)
        else:
            seconds = self._rng.random() * self.download_seconds
            self.later(seconds, self._end_download, task.number, (state, donor.name))

    def _end_download(self, number: int, outcome: tuple[Checkpoint, str] | tasks.Download) -> None:
        if number == self._download and self._downloaded is None:
            self._downloaded = outcome
            self.handle(events.DownloadEnded(number))

    def _inspect(self, _: object) -> tasks.Download:
        assert self._downloaded is not None
        if isinstance(self._downloaded, tasks.Download):
            return self._downloaded
        checkpoint, donor = self._downloaded
        if checkpoint.unverified:
            return tasks.Download(None, (donor,), NoDonorError("new weights"), unverified=True)
        return tasks.Download(checkpoint.history, (donor,))

    def _drop_download(self, _: object) -> None:
        self._download, self._downloaded = 0, None

    def _install(self, task: tasks.InstallDownload) -> None:
        assert isinstance(self._downloaded, tuple)
        self.model.load(self._downloaded[0])
        self.installs += 1
        self._drop_download(task)

"""All the training machines of one peer, behind one `handle(event, now) -> actions`.

At any moment a peer has at most one of each of these:

| | what it is | where |
|---|---|---|
| a call | the script is inside step(), the constructor, a load, | `trainer_calls.py`, |
| | or a loader that waits | `data/await_data.py` |
| an activity | something that needs the round buffer | `round_request.py`, `catch_up.py`, |
| | | `background_round.py` |
| a task | work on tensors that the driver is carrying out | `tasks.py` |

An event only records what has happened. Then, whenever no task is running, the activity and the
call each look at the state and start their next task. So no event can come at a wrong moment.

The phase that the others see is not stored. `phase()` derives it from the three.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

from zswarm.errors import ZswarmError
from zswarm.protocol.training import events, trainer_calls
from zswarm.protocol.training.background_round import BackgroundTrigger
from zswarm.protocol.training.broken_links import yields_to
from zswarm.protocol.training.catch_up import CatchUp
from zswarm.protocol.training.data.await_data import AwaitData
from zswarm.protocol.training.data.plans import difference
from zswarm.protocol.training.explain import explain_cut_off, explain_left_out
from zswarm.protocol.training.publisher import ContributionsPublisher, Publisher
from zswarm.protocol.training.replacements import explain_takeover
from zswarm.protocol.training.run_state import RunSettings, RunState
from zswarm.protocol.training.step_due import StepRule
from zswarm.protocol.training.stuck_detector import StuckDetector
from zswarm.protocol.training.tasks import (
    ApplyUpdate,
    DropProgress,
    InstallDownload,
    LoadCheckpoint,
    TakeLocalStep,
)
from zswarm.protocol.training.tree_reduce import RoundActivity, TreeReduce
from zswarm.wire.training import DataPlan, Phase

_REPLACE_THE_BATCHES = (DropProgress, InstallDownload, LoadCheckpoint)


class Coordinator:
    """Has no thread, clock, socket or tensor. Its driver must not call it from two threads at once.

    Args:
        label: Gives a peer's name, safe to print.
        name_of: Gives the name that a peer is credited under, by its card. Empty without the card.
        rng: Chooses among donors.
    """

    def __init__(
        self,
        settings: RunSettings,
        rule: StepRule,
        model: events.ModelState,
        *,
        label: Callable[[str], str],
        name_of: Callable[[str], str],
        rng: random.Random,
        now: float,
    ) -> None:
        self.run = run = RunState(settings, rule, model, label, name_of, rng, now)
        self.call: trainer_calls.TrainerCall | None = None
        self.closed = False
        self._background = BackgroundTrigger(run)
        self._stuck_detector = StuckDetector(run)
        self._publisher = Publisher(run)
        self._contributions = ContributionsPublisher(run)
        self._links_broken = False
        self._announced = ""  # the head of a loaded checkpoint that is known to replace the run's
        self._named: set[str] = set()  # the peers that the user knows the run goes on without
        self._other_data: set[str] = set()  # and those whose loaders the user knows to differ
        self._handlers: dict[type, Callable[[Any], object]] = {
            events.JoinCalled: lambda _: self._begin(trainer_calls.Join(run)),
            events.StepCalled: lambda step: self._begin(trainer_calls.Step(run, step)),
            events.ReloadCalled: lambda load: self._begin(trainer_calls.Reload(run, load.timeout)),
            events.LoadCalled: lambda load: self._begin(trainer_calls.Load(run, load.checkpoint)),
            events.DataAwaited: lambda awaited: self._begin(AwaitData(run, awaited)),
            events.DataPlanned: lambda planned: run.data.set_plan(planned.plan),
            events.DataWanted: self._on_data_wanted,
            events.DataReturned: self._on_data_returned,
            events.Interrupted: self._on_interrupted,
            events.PeersChanged: self._on_peers_changed,
            events.SharingChanged: self._on_sharing_changed,
            events.MaxStepsChanged: self._on_max_steps_changed,
            events.TaskDone: self._on_task_done,
            events.TaskFailed: self._on_task_failed,
            events.RoundEnded: self._on_round_ended,
            events.DownloadEnded: self._on_download_ended,
            events.TimePassed: lambda _: None,
            events.Closed: self._on_closed,
        }

    @property
    def wake_at(self) -> float:
        """When to hand in `TimePassed`, if no other event comes first."""
        return self.run.wake_at

    def handle(self, event: object, now: float) -> list[object]:
        """Once closed, it ignores every event."""
        run = self.run
        run.now, run.wake_at = now, math.inf
        if not self.closed:
            self._handlers[type(event)](event)
        if not self.closed:
            self._advance()
            self._publish()
        actions, run.actions = run.actions, []
        return actions

    def phase(self) -> Phase:
        run = self.run
        if self._stuck_detector.stuck:
            return Phase.STUCK
        if run.cut_off_from:
            return Phase.CUT_OFF
        # During an attempt, those who seem ahead may have committed the very same step.
        if self._attempt is None and not self._catching_up and run.behind():
            return Phase.ABSENT
        if run.activity is not None:
            return run.activity.phase()
        if run.absent:
            return Phase.ABSENT
        return Phase.TRAINING if self.call is None else self.call.phase()

    def waiting_for(self) -> events.WaitReason | None:
        """What this peer is waiting for, if anything."""
        if self.run.activity is not None:
            return self.run.activity.waiting_for()
        return None if self.call is None else self.call.waiting_for()

    @property
    def _attempt(self) -> TreeReduce | None:
        activity = self.run.activity
        return activity.attempt if isinstance(activity, RoundActivity) else None

    @property
    def _catching_up(self) -> bool:
        return isinstance(self.run.activity, CatchUp) and self.run.activity.following

    # Events

    def _begin(self, call: trainer_calls.TrainerCall) -> None:
        assert self.call is None
        self.call, self.run.in_call = call, True

    def _on_interrupted(self, interrupted: events.Interrupted) -> None:
        if self.call is not None:
            self.call.fail(interrupted.error)

    def _on_sharing_changed(self, changed: events.SharingChanged) -> None:
        self.run.settings.sharing = changed.sharing

    def _on_max_steps_changed(self, changed: events.MaxStepsChanged) -> None:
        self.run.settings.max_steps = changed.max_steps

    def _on_data_wanted(self, wanted: events.DataWanted) -> None:
        data = self.run.data
        self.run.actions.append(events.DataDrawn(data.draw(wanted), bool(data.claimed)))

    def _on_data_returned(self, returned: events.DataReturned) -> None:
        data = self.run.data
        (data.not_finite if returned.failed else data.release)(returned.positions)

    def _on_peers_changed(self, news: events.PeersChanged) -> None:
        run = self.run
        run.learn(news)
        if run.data.plan is not None:
            self._on_leases_changed(run.data.plan)
        self._links_broken = bool(run.unreachable) or any(
            peer.unreachable for peer in run.others.values()
        )

    def _on_leases_changed(self, plan: DataPlan) -> None:
        run = self.run
        for name, peer in run.others.items():
            if peer.leases is None:
                continue
            if peer.leases.takes_over:
                run.data.review()  # it may want our reserve, and waits only a moment
            if peer.leases.plan != plan and name not in self._other_data and run.data.has_begun:
                self._other_data.add(name)
                why = difference(plan, peer.leases.plan)
                run.log("warning", f"'{run.run_id}': {run.label(name)} has other data: {why}")

    def _on_round_ended(self, ending: events.RoundEnded) -> None:
        if (attempt := self._attempt) is not None:
            attempt.round_ended(ending)

    def _on_download_ended(self, ended: events.DownloadEnded) -> None:
        if isinstance(self.run.activity, CatchUp):
            self.run.activity.download_ended(ended.number)

    def _on_task_done(self, done: events.TaskDone) -> None:
        then = self.run.after_task
        if isinstance(self.run.task, _REPLACE_THE_BATCHES):
            self.run.data.counted.clear()
        if isinstance(self.run.task, InstallDownload | LoadCheckpoint):
            self.run.norm_limit.forget()
        self._end_task(done.model)
        if then is not None:
            then(done.value)
        self._follow_the_model()

    def _on_task_failed(self, failed: events.TaskFailed) -> None:
        run = self.run
        # A round in flight has its own copy of the weights, so a failed local step leaves it alone.
        if run.activity is not None and not isinstance(run.task, TakeLocalStep):
            run.activity.aborted = True
            if (attempt := self._attempt) is not None:
                attempt.task_failed()
        if isinstance(run.task, ApplyUpdate):
            run.drop_backlog()  # even if it changed nothing, or it would be tried for ever
        if isinstance(run.task, TakeLocalStep) and failed.model.samples != run.model.samples:
            run.data.step_failed()
        self._end_task(failed.model)
        self._report(failed.error)
        self._follow_the_model()

    def _end_task(self, model: events.ModelState) -> None:
        run = self.run
        assert run.task is not None
        self._stuck_detector.task_ended()
        if self.call is not None and run.task_by_trainer and not run.task.waits_for_peers:
            self.call.deadline.worked(run.now - run.task_began)
        run.task, run.after_task, run.model = None, None, model
        run.data.follow(model)

    def _follow_the_model(self) -> None:
        """Drop a backlog that no longer fits, as after a load or an update that broke off."""
        run = self.run
        if not any(run.model.samples):
            run.data.counted.clear()
        if self._catching_up:
            return
        if not run.backlog or run.backlog[0].parent.head != run.model.history.head:
            run.rewind()

    def _report(self, error: BaseException) -> None:
        """Fail the call in progress, or else the next one."""
        if self.call is not None:
            self.call.fail(error)
        else:
            self.run.background_error, self.run.absent = error, True

    def _on_closed(self, _: events.Closed) -> None:
        run = self.run
        self.closed = True
        self._contributions.flush()
        run.actions.append(events.Publish(run.progress(Phase.LEFT, self._catching_up)))
        if self.call is not None:
            error = ZswarmError(f"the optimizer of '{run.settings.run_id}' is closed")
            run.actions.append(events.EndCall(error, refusal="error"))
        run.backlog.clear()
        self.call = run.activity = None

    # What follows from them

    def _advance(self) -> None:
        run = self.run
        if self._links_broken or run.cut_off_from:
            self._check_links()
        run.data.advance()
        while True:
            if self.call is not None:
                self.call.check_time()
                self._reap_call()
            if run.task is not None:
                self._check_stuck()
                return
            call, activity = self.call, run.activity
            if activity is not None:
                self._advance_activity()
            if run.task is None and self.call is not None:
                failed = self.call.error is not None
                self.call.advance()
                self._reap_call()
                if self.call is not None and (self.call.error is not None) != failed:
                    continue
            if run.task is None and self.call is None and run.activity is None:
                self._background.advance()
            if run.task is None and self.call is call and run.activity is activity:
                return

    def _advance_activity(self) -> None:
        run, activity = self.run, self.run.activity
        assert activity is not None
        if not activity.done:
            activity.advance()
        if not activity.done:
            return
        run.activity = None
        if (error := activity.error) is None:
            return
        if self.call is not None and self.call.own is activity:
            self.call.fail(error)
        else:
            run.background_error, run.absent = error, True

    def _reap_call(self) -> None:
        if not self.run.in_call:
            self.call = None

    def _check_stuck(self) -> None:
        run, attempt = self.run, self._attempt
        partners = None if attempt is None else attempt.shard_partners
        if self._stuck_detector.check(self._catching_up, partners):
            if attempt is not None:
                attempt.abort()
            run.log(
                "warning",
                f"'{run.settings.run_id}': this peer has been busy with its model for "
                f"{run.now - run.task_began:.0f} s, so the others go on without it",
            )

    def _check_links(self) -> None:
        run = self.run
        was_cut_off = bool(run.cut_off_from)
        in_rounds = not (was_cut_off or run.absent or isinstance(run.activity, CatchUp))
        everybody = {**run.others, **run.unavailable}
        run.cut_off_from = yields_to(run.me, in_rounds, run.unreachable, everybody)
        if not run.cut_off_from:
            if was_cut_off:
                run.missed_rounds = run.back_offs = 0  # their cause is gone
            return
        if not was_cut_off:
            run.log("warning", f"'{run.settings.run_id}': {explain_cut_off(run)}")
        if (attempt := self._attempt) is not None:
            attempt.abort()
        if run.activity is not None and not isinstance(run.activity, CatchUp):
            run.activity.aborted = True

    def _publish(self) -> None:
        run, phase = self.run, self.phase()
        # Until it knows the run, a newcomer keeps its random weights from being taken for the best.
        if run.joined or phase is not Phase.ABSENT or (self.call and run.task is None):
            self._publisher.update(phase, self._catching_up)
        self._contributions.update()
        if run.joined and (run.mismatched or run.unavailable or self._named or self._links_broken):
            self._name_those_left_out()
        if run.loaded_by_script == "checkpoint" and self._announced != run.tip.head:
            self._announce_takeover()

    def _announce_takeover(self) -> None:
        run, tip = self.run, self.run.tip
        replaced = [
            name
            for name, peer in run.others.items()
            if peer.established and peer.tip.origin != tip.origin and peer.tip.order < tip.order
        ]
        if replaced and not self._catching_up and not run.behind():
            self._announced = tip.head
            run.log("warning", f"'{run.settings.run_id}': {explain_takeover(run, replaced)}")

    def _name_those_left_out(self) -> None:
        """Once for each peer, and again only after it has been back."""
        run = self.run
        left_out = {
            name: peer
            for name, peer in (*run.others.items(), *run.unavailable.items())
            if peer.phase in (Phase.STUCK, Phase.CUT_OFF)
        }
        self._named &= left_out.keys() | run.mismatched.keys()
        if run.absent:
            return
        for name in sorted((left_out.keys() | run.mismatched.keys()) - self._named):
            self._named.add(name)
            if name in run.mismatched:
                run.actions.append(events.ReportMismatch(name))
            else:
                why = explain_left_out(run, left_out[name])
                run.log(
                    "warning", f"'{run.settings.run_id}' goes on without {run.label(name)}: {why}"
                )

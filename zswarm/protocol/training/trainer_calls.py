"""What happens inside each call that the training script makes, from its start to `EndCall`.

The model changes only here, so only while the script is waiting for us. A step() goes through:

    VERIFYING   after a start or a load: find out if the script has replaced the weights
    LOCAL_STEP  under a method that takes local steps: step the wrapped optimizer;
                under one that allows stale batches: accumulate the batch, unless it is too old
    SETTLING    wait for a round in flight, replay the backlog, catch up if the run is ahead;
                then accumulate the batch, unless the weights have moved since it was computed
    SYNCING     ask for a round if one is due, and settle again

Once the run has ended, a step() takes no batch and asks for no round.

A call that fails first winds down whatever it has begun, so that the next one finds a clean state.
"""

from __future__ import annotations

import dataclasses
import enum
import math

from msgspec.structs import replace

from zswarm.errors import NoDonorError, NonFiniteError, SchemaMismatchError, ZswarmTimeout
from zswarm.protocol.training import contributions, ending, history, roster, tasks
from zswarm.protocol.training.catch_up import CatchUp
from zswarm.protocol.training.config_mismatch import ConfigMismatch, prevailing_peer
from zswarm.protocol.training.data import ledger
from zswarm.protocol.training.data.plans import explain_rival
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.events import EndCall, Refusal, StepCalled, WaitReason
from zswarm.protocol.training.explain import explain_cut_off, no_group_error
from zswarm.protocol.training.round_request import RequestState, RoundRequest
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.step_due import imminent_samples
from zswarm.protocol.training.tree_reduce import RoundActivity
from zswarm.wire.training import YIELDS, Phase

# Rounds and downloads get the same deadline, and explain themselves better than we could.
DEADLINE_SLACK = 0.5
COMMIT_WAIT = 1.0  # how long a failed call waits for a commit that it could not cancel

_DROPS_TO_WARN = 3


class TrainerCall:
    """The coordinator calls `check_time` after every event, and `advance` when no task is running.

    Attributes:
        own: The activity that this call began, and has to wind down if it fails.
    """

    def __init__(self, run: RunState, timeout: float | None) -> None:
        self.run = run
        self.deadline = Deadline(timeout, run.now)
        self.own: RoundActivity | None = None
        self.error: BaseException | None = None
        self.batch_spent = False
        self.refusal: Refusal | None = None
        self._timed_out = False
        self._leave_at = math.inf

    def fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error, self._leave_at = error, self.run.now + COMMIT_WAIT
            if self.own is not None:
                self.own.aborted = True

    def check_time(self) -> None:
        run = self.run
        if run.task is not None and run.task_by_trainer:
            return  # the trainer is busy, so there is nobody to return to the script
        if self.error is None and self.deadline.timeout is not None:
            waits = run.task is not None or (run.activity is not None and not run.activity.done)
            if waits and run.due(self.deadline.at + DEADLINE_SLACK):
                self._timed_out = True
                self.fail(self._timeout_error())
        if self.error is not None and run.task is not None:
            self._end()  # a background task, which may be blocked for any time

    def advance(self) -> None:
        run = self.run
        if self._timed_out and self.own is not None and self.own.succeeded:
            self.error, self.own, self._timed_out = None, None, False  # it committed after all
        if run.backlog and run.backlog[0].in_buffer:
            self._replay()
        elif self.error is None:
            self._proceed()
        elif self.own is None or self.own.done:
            self._end()
        # An FSDP job's tasks need all its ranks, so none can be left to the background.
        elif not run.sharded and run.due(self._leave_at):
            if self.own.attempt is not None:
                self.own.attempt.abort_and_ignore_result()
            self._end()

    def phase(self) -> Phase:
        return Phase.TRAINING

    def waiting_for(self) -> WaitReason | None:
        return None

    def _proceed(self) -> None:
        raise NotImplementedError

    def _timeout_error(self) -> BaseException:
        run = self.run
        if isinstance(run.activity, CatchUp):
            return run.activity.timeout_error()
        why = run.activity.waiting_for().text if run.activity else "the model is locked"
        return no_group_error(run, self.deadline, why)

    def _begin(self, activity: RoundActivity) -> None:
        self.run.activity = self.own = activity

    def _replay(self) -> None:
        run = self.run
        after = contributions.credited(run.model.history, run.backlog[0])
        update = dataclasses.replace(run.backlog[0], history=after)
        run.start(tasks.ApplyUpdate(update), lambda _: run.backlog.popleft())

    def _end(self) -> None:
        run = self.run
        # After these errors the script is about to exit, or has to repair its model first.
        run.absent = isinstance(self.error, NonFiniteError | SchemaMismatchError | NoDonorError)
        run.in_call = run.applies_next = False
        run.actions.append(EndCall(self.error, self.batch_spent, self.refusal))


def _max_steps_error(run: RunState) -> SchemaMismatchError | None:
    if not run.settings.max_steps:
        return None
    if (peer := ending.other_max_steps(run.settings.max_steps, run.others)) is None:
        return None
    return SchemaMismatchError(
        f"this peer does not fit the run '{run.settings.run_id}' as {run.label(peer)} has it: "
        f"max_steps is {run.settings.max_steps} here, {run.others[peer].max_steps} there.\n"
        "To change it, stop all peers and resume from a checkpoint."
    )


class StepState(enum.Enum):
    VERIFYING = enum.auto()
    LOCAL_STEP = enum.auto()
    SETTLING = enum.auto()
    SYNCING = enum.auto()


class Step(TrainerCall):
    """optimizer.step(): count one batch, and take part in a global step if one is due."""

    def __init__(self, run: RunState, called: StepCalled) -> None:
        super().__init__(run, run.settings.timeout)
        self._size, self._usable = called.size, called.usable
        self._state = StepState.VERIFYING if called.unverified else StepState.LOCAL_STEP
        self._batch_head = run.model.history.head  # the weights that the batch was computed on
        self._catch_up: CatchUp | None = None
        self._asked_after = ""  # the head after which this call has asked for a round
        self._batch_wait_ends: float | None = None
        self._waits_for_batches = False
        self._positions = called.positions
        # A loader's batch that is not taken is handed out again, so no retry may count it.
        self.batch_spent = not called.usable or bool(called.positions)
        self.refusal = "error" if called.usable else "not finite" if called.size else "empty"
        if called.size:
            run.timer.end(run.now, called.size)
        if not called.usable:
            run.data.not_finite(called.positions)

    def phase(self) -> Phase:
        return Phase.READY if self._waits_for_batches else Phase.TRAINING

    def _proceed(self) -> None:
        run = self.run
        self._waits_for_batches = False
        if self._state is StepState.VERIFYING:
            if run.activity is None:
                run.start(tasks.VerifyWeights(self._usable), self._on_verified)
        elif self._state is StepState.LOCAL_STEP:
            self._state = StepState.SETTLING
            # A local step is kept whatever a round has done meanwhile, so it waits for none.
            if self._usable and run.rule.local_steps and not run.finished and self._admitted():
                self.batch_spent = True
                run.start(
                    tasks.TakeLocalStep(self._size, run.data.counted.newest + 1), self._on_taken
                )
            elif not (run.rule.staleness and self._accumulates(run.batch_is_fresh())):
                self._proceed()
        elif run.activity is not None:
            self._wait_for_activity()
        elif not self._settled():
            return
        elif self._state is StepState.SETTLING:
            self._accumulate()
        else:
            self._sync()

    def _on_verified(self, batch_holds: bool) -> None:
        run = self.run
        if self._stale() and run.loaded_by_script is None:
            run.loaded_by_script = "weights"
        self._state, self._batch_head = StepState.LOCAL_STEP, run.model.history.head
        if not batch_holds:
            self._usable, self.batch_spent, self.refusal = False, True, "stale"

    def _admitted(self) -> bool:
        if not (admitted := self.run.data.admits(self._positions)):
            self.refusal = "duplicate"
        return admitted

    def _on_taken(self, _: None) -> None:
        self.refusal = None
        self.run.data.add(self._size, self._positions)

    def _on_progress_dropped(self, _: None) -> None:
        self.refusal = self.refusal or "duplicate"

    def _wait_for_activity(self) -> None:
        run = self.run
        if isinstance(self.own, RoundRequest):
            if run.rule.overlap and self.own.state is not RequestState.PREPARING:
                self._end()
        elif self.own is None and self._may_train_on():
            run.overlapped_steps += 1
            self._end()
        else:
            run.applies_next = True

    def _may_train_on(self) -> bool:
        run = self.run
        if run.rule.staleness and run.backlog:
            return False  # the next batch would be too old
        others = run.willing_peers()
        return run.rule.may_train_on(run.tip, run.overlapped_steps, run.samples_ahead, others)

    def _settled(self) -> bool:
        """Bring the model to the run's latest state. False while that is under way."""
        run = self.run
        run.overlapped_steps, run.absent = 0, False
        error, run.background_error = run.background_error, None
        if error is None and run.mismatched and not run.established:
            peer = prevailing_peer(run.progress(Phase.TRAINING), run.others, run.mismatched)
            error = None if peer is None else ConfigMismatch(peer)
        if error is not None:
            self.fail(error)
            self._end()
        elif run.backlog:  # before any download, so that no progress is lost if that fails
            self._replay()
        elif run.finished and not self._has_a_better_end():
            return not self._moves_the_end()
        elif run.must_drop_batches() and not run.behind():
            run.log("info", f"'{run.run_id}' drops its latest batches, which may not count")
            run.start(tasks.DropProgress(), self._on_progress_dropped)
        elif run.cut_off_from:
            if run.due(self.deadline.at):
                self.fail(no_group_error(run, self.deadline, explain_cut_off(run) + "."))
                self._end()
        elif run.behind() and self._catch_up is None:
            run.log("info", f"'{run.settings.run_id}' is behind at step {run.tip.step}")
            self._catch_up = CatchUp(run, self.deadline)
            self._begin(self._catch_up)
        else:
            return not self._moves_the_end()
        return False

    def _has_a_better_end(self) -> bool:
        """Both sides of a partition may finish. Nothing else replaces a finished model."""
        best = self.run.best_history()
        return best is not None and best.finished and self.run.behind()

    def _moves_the_end(self) -> bool:
        """Amend the history if it does not end where this peer's settings say, or else fail."""
        run, tip, plan = self.run, self.run.tip, self.run.data.plan
        finished, used = run.finished, tip.ledger
        if finished and tip.finished:
            return False
        if plan is not None and (rival := run.data.rival()) is not None and not run.behind():
            why = explain_rival(run.run_id, run.me, plan, rival, run.label)
            self.fail(SchemaMismatchError(why))
            self._end()
            return True
        if plan is not None and used is not None and used.plan != plan:
            used = ledger.replanned(used, plan)
        if (finished, used) == (tip.finished, tip.ledger) or run.behind():
            return False
        later = any(peer.max_steps > tip.step for peer in run.others.values())
        if finished and later and not ledger.is_complete(used):
            return False  # they would only carry it on again
        if tip.finished:
            run.log("warning", f"'{run.settings.run_id}' had ended at step {tip.step}, and goes on")
        if used is not None and tip.ledger is not None and used.done != tip.ledger.done:
            run.log("warning", f"'{run.run_id}' has other data than its checkpoint, and begins it")
        amended = history.amended(tip, run.rule.fragments, finished=finished, ledger=used)
        if self._batch_head == tip.head:  # the weights stay, so the batch is as good as before
            self._batch_head = amended.head
        run.start(tasks.AmendHistory(amended))
        return True

    def _accumulate(self) -> None:
        run = self.run
        self._state = StepState.SYNCING
        fresh = not (self._stale() or run.tip.drifted)
        if self._takes_early() or not self._accumulates(fresh):
            run.data.release(self._positions)
            self._sync()

    def _accumulates(self, fresh: bool) -> bool:
        """Start to add the batch to the mean, and say whether that has happened."""
        run = self.run
        if not self._usable or run.finished:
            return False
        self.batch_spent = True
        if not fresh:
            self.refusal = "stale"
            self._count_dropped_batch()
        elif self._admitted():
            run.dropped_batches = 0
            number = run.data.counted.newest + 1
            run.start(tasks.AccumulateBatch(self._size, number), self._on_taken)
        return run.task is not None

    def _takes_early(self) -> bool:
        """Whether the method takes a batch before the model has been brought up to date."""
        return self.run.rule.local_steps or self.run.rule.staleness > 0

    def _stale(self) -> bool:
        """Whether the weights have moved since the batch was computed."""
        return self.run.model.history.head != self._batch_head

    def _count_dropped_batch(self) -> None:
        run = self.run
        run.dropped_batches += 1
        if run.dropped_batches == _DROPS_TO_WARN:
            run.log(
                "warning",
                f"'{run.settings.run_id}': the run took a global step during each of this peer's "
                f"last {_DROPS_TO_WARN} batches, so none of them counted. Use smaller batches "
                "here, or a larger target_batch_size.",
            )

    def _sync(self) -> None:
        run, tip = self.run, self.run.tip
        if tip.drifted:  # the repair follows at once, in the same call
            may_ask = self._asked_after != tip.head
        else:
            may_ask = not self._asked_after and (self._takes_early() or not self._stale())
        if not may_ask or run.behind() or run.finished:
            self._end()
        elif self._is_due():
            self._asked_after, run.applies_next = tip.head, not run.rule.overlap
            self._begin(RoundRequest(run, self.deadline))
        elif self._usable and self._batches_are_imminent():
            self._waits_for_batches = True
        else:
            self._end()

    def _is_due(self) -> bool:
        run = self.run
        others, calls = run.willing_peers(), run.callers()
        due = run.rule.is_due(run.tip, run.model, others, calls, run.timer.pace)
        return due or run.data.round_is_due()

    def _batches_are_imminent(self) -> bool:
        """Whether others' batches will complete the global batch sooner than our next one would."""
        run = self.run
        others = run.willing_peers()
        missing = run.rule.missing(run.tip, run.model, others)
        if missing <= 0 or not others:
            return False
        horizon = run.settings.patience
        if horizon is None:
            horizon = run.timer.horizon(missing)
        if self._batch_wait_ends is None:
            self._batch_wait_ends = min(run.now + 2 * horizon, self.deadline.at)
        ages = {name: run.now - at for name, at in run.heard.items()}
        if imminent_samples(run.tip, others, ages, horizon) < missing:
            return False
        run.wake(run.now + max(horizon / 2, 0.005))  # by then a batch may be too long overdue
        return not run.due(self._batch_wait_ends)

    def waiting_for(self) -> WaitReason | None:
        run = self.run
        if run.cut_off_from:
            return WaitReason("waiting", explain_cut_off(run), self.deadline.began)
        if not self._waits_for_batches:
            return None
        busy = [n for n in roster.trainers(run.others) if run.others[n].phase is not Phase.READY]
        text = f"the batches of {run.labels(busy)} are about to complete the global batch"
        return WaitReason("waiting", text, self.deadline.began)

    def _end(self) -> None:
        run = self.run
        self.batch_spent = self.batch_spent or self._stale()
        run.data.release(self._positions)
        if self.refusal is not None and run.finished:
            self.refusal = "finished"
        elif self.refusal == "error" and self.error is None:
            self.refusal = "stale"  # the run was carried on only during this call
        elif self.refusal is None and self._catch_up is not None and self._catch_up.succeeded:
            self.refusal = "stale" if self._takes_early() else None
        run.timer.begin(run.now, measure=True)
        super()._end()


class Reload(TrainerCall):
    """load_state_from_peers(): replace this peer's state with the run's, even if it is level."""

    _starting = False

    def __init__(self, run: RunState, timeout: float | None) -> None:
        super().__init__(run, timeout)
        self._catch_up: CatchUp | None = None
        self._watching = False

    def _proceed(self) -> None:
        run = self.run
        run.background_error = None  # it was about the state that is being replaced
        if run.activity is not None:
            return
        if run.backlog:  # first ours, in case the download fails; then those that it lacks
            self._replay()
        elif self._catch_up is None:
            forced = not (self._starting and run.model.history.rounds)  # resumed from a checkpoint
            self._catch_up = CatchUp(run, self.deadline, forced, starting=self._starting)
            self._begin(self._catch_up)
        elif self._watching:
            run.timer.begin(run.now, measure=False)
            self._end()
        elif self._catch_up.succeeded:
            self._finish()
        else:
            self._on_no_donor()

    def _finish(self) -> None:
        self._watching = True
        self.run.start(tasks.WatchWeights())

    def _on_no_donor(self) -> None:
        self.fail(
            NoDonorError(
                f"no other peer is in the run '{self.run.settings.run_id}' with this model and "
                "these settings. The first peer of a run has nothing to load, and no peer needs "
                "this call to join: the constructor and step() load the state by themselves. If "
                "there should be other peers, check initial_peers and run_id."
            )
        )
        self._end()


class Join(Reload):
    """The constructor: adopt the run's state if there is a run, and otherwise begin one.

    A peer that has resumed from a checkpoint keeps that state, unless the run is ahead of it.
    """

    _starting = True

    def __init__(self, run: RunState) -> None:
        super().__init__(run, run.settings.timeout)
        # A newcomer that has no state, or will give none, must not take the run over.
        self._must_yield = run.model.history.rounds == 0 and (
            run.best_history() is not None or not run.settings.sharing
        )
        if run.mismatched:
            peer: str | None = min(run.mismatched)
            if run.others:
                peer = prevailing_peer(run.progress(Phase.ABSENT), run.others, run.mismatched)
            if peer is not None:
                self.fail(ConfigMismatch(peer))
        if (error := _max_steps_error(run)) is not None:
            self.fail(error)

    def phase(self) -> Phase:
        return Phase.ABSENT

    def _end(self) -> None:
        super()._end()
        self.run.joined = self.error is None
        self.run.absent = not self.run.joined

    def _on_no_donor(self) -> None:
        run = self.run
        if self._must_yield:
            self._must_yield = False
            run.start(tasks.SetHistory(replace(run.model.history, merit=YIELDS)))
        else:
            self._finish()


class Load(TrainerCall):
    """load_state_dict(): stop any background round, and then let the checkpoint in."""

    def __init__(self, run: RunState, checkpoint: object) -> None:
        super().__init__(run, run.settings.timeout)
        self._task: tasks.Task | None = tasks.LoadCheckpoint(checkpoint)
        self._head = run.model.history.head
        if run.activity is not None:
            run.activity.aborted = True

    def _proceed(self) -> None:
        run = self.run
        if run.activity is not None:
            return
        run.background_error = None  # it was about the state that is being replaced
        task, self._task = self._task, None
        if task is not None:
            run.start(task)
            return
        if run.model.history.head != self._head:  # frameworks also load the state that they got
            run.loaded_by_script = "checkpoint"
        self._end()

    def _timeout_error(self) -> BaseException:
        run = self.run
        return ZswarmTimeout(
            f"a round of '{run.settings.run_id}' did not end in {self.deadline.timeout:g} s, so "
            "nothing was loaded. Try again, or raise timeout."
        )

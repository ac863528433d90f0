"""One attempt at the next global step: a single round, or the rounds of all its stages.

    BACKING_UP --> GOING_UP --(the last stage commits, or another member is the delegate)--+
                    ^    |                                                                  |
                    +----+ this peer is its group's delegate                                v
    ENDED <-- FINISHING <--(no group is left below)-------------------------------------- GOING_DOWN
      ^
      +-- RESTORING <-- any failure before this peer holds the decision

The round of the last stage is the *decision*: it gives the step its one id and its one set of
contributors. On the way down each delegate hands that result to its group. A run that fits in one
group has only the last stage, and so skips BACKING_UP and GOING_DOWN.

Each stage's group follows from the others' latest progress. Whoever finds that a stage which it
has finished no longer fits the plan gives up, and says so by raising its count of `failures`.
"""

from __future__ import annotations

import enum
import math

from msgspec.structs import replace

from zswarm.errors import NoGroupError, NonFiniteError, OutcomeUnknownError, RoundError
from zswarm.protocol.training import contributions, drift, norm_limit, roster, round_metadata, tasks
from zswarm.protocol.training.data import ledger
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.events import Group, RoundEnded
from zswarm.protocol.training.explain import explain_divergence
from zswarm.protocol.training.history import digest
from zswarm.protocol.training.patience import longest_grace_of
from zswarm.protocol.training.run_state import Activity, RunState
from zswarm.protocol.training.tree_plan import TOP, Members, TreePlan, delegate, reluctance
from zswarm.wire import limits, training
from zswarm.wire.training import MAX_LISTED, Phase, RoundMetadata

STAGE_TIME = 3600.0  # how long a stage waits for live groups that are busy with another

_LONGEST_MATCHMAKING = 2e6  # above what any patience gives, whatever a member claims
_CANCEL_AGAIN = 0.1  # a cancel is refused during the commit, which may yet fail and regroup


class Role(enum.Enum):
    CALLER = enum.auto()  # wants the round itself
    CALLED = enum.auto()  # only answers another peer's call
    JOINER = enum.auto()  # only collects the result, while it catches up


class AttemptState(enum.Enum):
    BACKING_UP = enum.auto()
    GOING_UP = enum.auto()
    GOING_DOWN = enum.auto()
    FINISHING = enum.auto()
    RESTORING = enum.auto()
    ENDED = enum.auto()


class TreeReduce:
    """Its owner calls `advance` until `ended`. On success the update is in the run's backlog.

    Otherwise the round buffer holds this peer's contribution again, unless `discarded` is set.

    Attributes:
        committed: The metadata of the step, once it is in the backlog.
        was_empty: The last stage had nothing to apply, as when its one contributor is left out.
        error: Why a round failed, if one did.
    """

    def __init__(self, run: RunState, own: RoundMetadata, role: Role, deadline: Deadline) -> None:
        self._run, self._role, self._deadline = run, role, deadline
        settings = run.settings
        self._own = self._carried = replace(
            own,
            shards=settings.shards,
            reluctance=reluctance(run.client, role is Role.JOINER),
            failures=run.failures,
            probe_of=run.me if own.probe else "",
            loaded_at=run.loaded_at,
            max_steps=settings.max_steps,
            data=run.staged.report,
            name=run.name_of(run.me),
        )
        self._staged = run.staged
        self._tip = run.tip
        self._buffer = run.rule.buffer(run.tip)
        self._wanted = 1 if role is Role.JOINER else settings.min_group_size
        self._planned_for: Members = {}
        self._planned: list[tuple[str, Members]] = []
        self._in_stages = self._route()[0][0] != TOP
        self._several_rounds = self._in_stages or run.sharded

        self._passed: list[str] = []  # the groups that have sent this peer on as their delegate
        self._below: list[Group] = []  # the groups that the decision has to go down to
        self._first_round: object = None
        self._decided: RoundMetadata | None = None
        self._brought = 0  # the contributors of the first stage, with those who were left out
        self._left_out_at = -1  # the highest stage known to have left out what this peer's is in
        self._must_discard = False  # its batches, which that has struck

        # The round in flight
        self._round: tasks.StartRound | None = None
        self._round_began = run.now
        self._group_name = TOP
        self._ending: RoundEnded | None = None
        self._cancel_at = -math.inf
        self.shard_partners: Group | None = None  # set while the ranks average their shards

        self._aborted = self._ignores_result = False
        self.state = AttemptState.BACKING_UP if self._several_rounds else AttemptState.GOING_UP
        self.committed: RoundMetadata | None = None
        self.discarded = self.was_empty = False
        self.error: BaseException | None = None

    @property
    def ended(self) -> bool:
        return self.state is AttemptState.ENDED

    def abort(self) -> None:
        """Give up, unless the round in flight commits after all."""
        self._aborted = True

    def abort_and_ignore_result(self) -> None:
        """Give up whatever the round in flight does, since the weights may move before it ends."""
        self._aborted = self._ignores_result = True

    def round_ended(self, ending: RoundEnded) -> None:
        self._ending = ending

    def task_failed(self) -> None:
        """The driver discards this peer's batches when a task fails, so none may be restored."""
        self.discarded = True
        self.abort_and_ignore_result()
        if isinstance(self._run.task, tasks.StartRound):
            self._round = None
        self.shard_partners = None

    def advance(self) -> None:
        run = self._run
        while run.task is None and not self.ended:
            if self._round is not None:
                if self._ending is None:
                    self._watch_round(self._round)
                    return
                started, ending, self._round, self._ending = self._round, self._ending, None, None
                self._on_round_ended(started, ending)
            elif self.state is AttemptState.RESTORING:
                self._end_without_result()
            elif self._ignores_result or (self._aborted and self._decided is None):
                self._give_up()
            elif self.state is AttemptState.BACKING_UP:
                self.state = AttemptState.GOING_UP
                run.start(tasks.BackUpBuffer(self._buffer))
            elif self.state is AttemptState.GOING_UP:
                self._go_up()
            elif self.state is AttemptState.GOING_DOWN:
                self._go_down()
            else:
                self._finish()

    # The plan

    def _route(self) -> list[tuple[str, Members]]:
        """The groups that this peer is in, from the first stage up, by the latest progress."""
        run = self._run
        others = run.willing_peers(self._role is Role.JOINER)
        members = {
            name: reluctance(others[name].client, others[name].phase is Phase.CATCHING_UP)
            for name in roster.expected(self._tip, others)
        }
        members[run.me] = self._own.reluctance
        if len(members) <= run.settings.max_group_size:
            return [(TOP, members)]
        if members != self._planned_for:
            self._planned_for = members
            self._planned = TreePlan(members, run.settings.max_group_size).route(run.me)
        return self._planned

    def _next_group(self) -> tuple[str, Members] | None:
        """None if this attempt has no future."""
        run = self._run
        if run.behind() or not (self._role is Role.JOINER or run.has_quorum()):
            return None
        route, stage = self._route(), len(self._passed)
        if self._in_stages != (route[0][0] != TOP) or len(route) <= stage:
            return None
        return route[stage] if [name for name, _ in route[:stage]] == self._passed else None

    def _still_waiting(self, group: Group) -> set[str]:
        """The members of a finished stage that have neither given up nor got the decision."""
        run, waiting = self._run, {self._run.me}
        for name, part in group.parts.items():
            peer = run.others.get(name)
            if peer and peer.failures <= part.failures and peer.tip.order <= self._tip.order:
                waiting.add(name)
        return waiting

    # Starting rounds

    def _go_up(self) -> None:
        group = self._next_group()
        if group is None:
            self._give_up()
            return
        run, stage = self._run, len(self._passed)
        self._group_name, members = group
        # With company, a group of one is a failure to meet, and never a step.
        least = min(2, len(members))
        if not self._in_stages:
            alone = self._role is Role.CALLER
            least = max(least, min(self._wanted, limits.MAX_GROUP), 1 if alone else 2)
        self._start_round(
            self._carried,
            weight=self._carried.samples,
            lossless=stage > 0,
            key=digest(run.settings.config, self._tip.head, stage, self._group_name),
            expect=tuple(members),
            min_contributors=least,
            matchmaking_time=STAGE_TIME if stage else self._matchmaking_time(members),
        )

    def _matchmaking_time(self, members: Members) -> float:
        """Within this time every member comes, says that it will not, or is found dead."""
        run = self._run
        patience = max([run.patience, *(call.patience for call in run.callers())])
        graces = (longest_grace_of(run.others[n], patience) for n in members if n != run.me)
        return min(run.settings.peer_timeout + max(graces, default=0), _LONGEST_MATCHMAKING)

    def _go_down(self) -> None:
        """The delegate alone has weight, so the lossless mean is its result, bit for bit."""
        if not self._below or (self._aborted and self._decided is not None):
            self.state = AttemptState.FINISHING
            return
        group = self._below[-1]
        members = self._still_waiting(group)
        if _delegate_of(group) not in members:
            self._give_up()
            return
        decided = round_metadata.for_next_stage(self._decided or RoundMetadata(), self._own)
        self._start_round(
            replace(decided, left_out=len(self._below) <= self._left_out_at),
            weight=int(self._decided is not None and self._decided.samples > 0),
            lossless=True,
            key=digest("down", group.round_id),
            expect=tuple(sorted(members)),
            min_contributors=0,
            matchmaking_time=STAGE_TIME,
        )

    def _start_round(
        self,
        metadata: RoundMetadata,
        weight: float,
        lossless: bool,
        key: str,
        expect: tuple[str, ...],
        min_contributors: int,
        matchmaking_time: float,
    ) -> None:
        run = self._run
        if metadata.weights and len(training.encode(metadata)) > limits.MAX_GATHER_BYTES:
            self._round_failed(RoundError("a member sent metadata that is too large to pass on"))
            return
        going_up = self.state is AttemptState.GOING_UP
        self._round = tasks.StartRound(
            self._buffer,
            lossless or self._tip.drifted,
            weight,
            metadata,
            key,
            expect,
            min_contributors,
            matchmaking_time,
            self._deadline.left(run.now),
            # A stage may fail here and commit elsewhere. If we quietly sought its group again,
            # those members would wait for us in the next stage, and we for them in this one.
            regroup=not self._in_stages or not going_up,
            norm=run.norm_limit.declare(metadata.norm * going_up, run.rule.fragment(self._tip)),
        )
        self._round_began, self._cancel_at = run.now, -math.inf
        run.start(self._round)

    # A round in flight

    def _watch_round(self, started: tasks.StartRound) -> None:
        """Cancel the round if its group can no longer form."""
        run = self._run
        # A cancel is refused once we hold the result, so no commit of our own is ever lost.
        if (self._aborted or self._outdated(started)) and run.due(self._cancel_at):
            self._cancel_at = run.now + _CANCEL_AGAIN
            run.start(tasks.CancelRound())

    def _outdated(self, started: tasks.StartRound) -> bool:
        run = self._run
        if self.state is AttemptState.GOING_DOWN:
            return not self._still_waiting(self._below[-1]).issuperset(started.expect)
        group = self._next_group()
        if group is None or group[0] != self._group_name:
            return True
        members = group[1]
        if self._passed:
            return members.keys() != set(started.expect)
        if self._role is not Role.CALLER and not run.callers():
            return True
        if not run.data.may_send(self._staged):
            return True
        # The averager stops waiting for the dead by itself, but not for those who stepped out.
        gone = [name for name in started.expect if name not in members]
        return bool(gone) and (
            len(members) < started.min_contributors or any(name in run.live for name in gone)
        )

    def _on_round_ended(self, started: tasks.StartRound, ending: RoundEnded) -> None:
        run, group = self._run, ending.group
        if ending.error is not None:
            self._round_failed(ending.error)
        elif group is None:
            # Later stages seek again with the new members. The first leaves that to the owner.
            if self.state is AttemptState.GOING_UP and not self._passed:
                self._give_up()
        elif not run.sharded:
            self._round_committed(group)
        elif any(len(part.shards) != len(run.settings.shards) for part in group.parts.values()):
            self._round_failed(RoundError("an FSDP job did not name all of its ranks"))
        else:
            # Even after an abort: the other jobs' ranks are waiting for ours.
            self.shard_partners = group
            jobs = tuple(part.shards for part in group.parts.values())
            weight, timeout = group.weights[run.me], self._deadline.left(run.now)
            run.start(
                tasks.AverageShards(
                    self._buffer, started.lossless, weight, group.round_id, jobs, timeout
                ),
                self._on_shards_averaged,
            )

    def _on_shards_averaged(self, trouble: str) -> None:
        group, self.shard_partners = self.shard_partners, None
        assert group is not None
        if trouble:
            self._round_failed(RoundError(trouble))
        else:
            self._round_committed(group)

    def _round_failed(self, error: BaseException) -> None:
        if self._decided is not None:
            # We keep the decision. The group below sees that we have moved on, and catches up.
            self._below.pop()
            return
        self.error = error
        if may_retry(error):
            self._run.log("info", f"a round of '{self._run.settings.run_id}' failed: {error}")
        # The others may have counted our samples, which therefore must not be offered again.
        self.discarded |= isinstance(error, OutcomeUnknownError)
        self._give_up()

    def _round_committed(self, group: Group) -> None:
        run = self._run
        self._deadline.data_moved(run.now)
        if len(group.parts) > 1:
            run.data.note_round(run.now - self._round_began)
        if self._ignores_result:
            self.discarded = True  # the buffer now holds the result, and not our batches
        elif self.state is AttemptState.GOING_DOWN:
            self._handed_down(group)
        else:
            if norm_limit.is_left_out(group, run.me):
                self._left_out(len(self._passed))
            self._check(norm_limit.without_left_out(group))

    def _left_out(self, stage: int) -> None:
        """This peer's contribution, or a group's that has it, is far too large for the step."""
        first, self._left_out_at = self._left_out_at < 0, stage
        if first and self._own.samples:
            self._must_discard = True
            self._staged = self._run.data.left_out(self._staged)
            self._run.norm_limit.note_left_out()

    def _check(self, group: Group) -> None:
        if round_metadata.counts_twice(group.parts):
            self._round_failed(RoundError("two groups carried the samples of one peer"))
        elif why := ledger.clash(self._tip.ledger, round_metadata.data_reports(group.parts)):
            self.discarded |= not self._several_rounds  # the mean has replaced our batches
            self._round_failed(RoundError(why))
        else:
            self._reduced(group)

    def _reduced(self, group: Group) -> None:
        merged = round_metadata.merge(group.parts, group.weights)
        merged = drift.compare(merged, group.parts, self._run.rule.drift_tolerance)
        if self._passed:
            credits = contributions.of_delegates(group.parts, group.weights)
        else:
            credits = contributions.of_members(group.parts, group.weights, self._run.name_of)
            self._first_round = group.result
            self._brought = sum(part.samples > 0 for part in group.parts.values())
            self._warn_of_same_data(group)
        merged = replace(merged, credits=credits)
        if self._group_name != TOP:
            self._below.append(group)
            if _delegate_of(group) == self._run.me:
                self._passed.append(self._group_name)
                self._carried = round_metadata.for_next_stage(merged, self._own)
            else:
                self.state = AttemptState.GOING_DOWN
        # Lists of contributors are cut at MAX_LISTED on their way up.
        elif self._in_stages and len(merged.weights) < min(self._wanted, MAX_LISTED):
            came = len(merged.weights)
            self._round_failed(RoundError(f"{self._wanted} peers needed, {came} came"))
        elif round_metadata.is_empty(merged):
            self.was_empty = True
            self._give_up()  # a round without weight leaves the buffers as they were
        else:
            self._decided = replace(merged, decision=group.round_id)
            self.state = AttemptState.GOING_DOWN

    def _handed_down(self, group: Group) -> None:
        sender = group.parts.get(_delegate_of(self._below.pop()))
        if self._decided is not None:
            return
        if sender is not None and sender.decision and not round_metadata.is_empty(sender):
            self._decided = replace(sender, left_out=False)
            if sender.left_out:
                self._left_out(len(self._below) + 1)
        else:
            self._give_up()

    def _warn_of_same_data(self, group: Group) -> None:
        run, sketch = self._run, self._own.sketch
        if not sketch or run.warned_of_same_data:
            return
        if alike := [n for n, part in group.parts.items() if part.sketch == sketch and n != run.me]:
            run.warned_of_same_data = True
            run.log(
                "warning",
                f"'{run.settings.run_id}': this peer's gradient is identical to that of "
                f"{run.labels(alike)}, so they train on the same samples. Seed or shard the data "
                "differently, as with swarm.seed.",
            )

    def _has_diverged(self, decided: RoundMetadata) -> bool:
        """Whether this peer's weights are far from the majority's. Names those whose are."""
        run = self._run
        if not decided.probe:
            return False
        diverged = {name: tensor for name, tensor in decided.diverged.items() if name != run.me}
        own = drift.distance(self._own.probe or decided.probe, decided.probe)
        if own.relative > drift.FAR * run.rule.drift_tolerance:
            diverged = {run.me: own.tensor}
        if diverged:
            run.log("warning", explain_divergence(run, self._tip, diverged, decided.probe_of))
        return run.me in diverged

    # The end

    def _finish(self) -> None:
        run, decided = self._run, self._decided
        assert decided is not None
        if self._must_discard:  # or the commit would keep them as an error that is yet to be sent
            self._must_discard = False
            run.start(tasks.DiscardBatches())
            return
        if self._has_diverged(decided):
            self._give_up()  # which leaves this peer behind, so that it takes the others' state
            return
        # An FSDP job's trainer is always at hand, and its ranks keep no copies.
        in_buffer = run.sharded or (
            run.applies_next and not run.backlog and self._role is not Role.JOINER
        )

        def enter(output: object) -> None:
            self.state = AttemptState.ENDED
            if self._ignores_result:
                self.discarded = True
                return
            run.tip = run.rule.extend(self._tip, decided)
            run.backlog.append(tasks.Update(self._tip, run.tip, decided, output, in_buffer))
            run.took_part()
            run.data.committed(self._staged, decided.data)
            run.norm_limit.note_step(decided, run.rule.fragment(self._tip), self._brought)
            self.committed = decided

        run.start(tasks.FinishRound(self._buffer, decided, self._first_round, not in_buffer), enter)

    def _give_up(self) -> None:
        run = self._run
        backed_up = self._several_rounds and self.state is not AttemptState.BACKING_UP
        # Without a backup, a decision that we do not adopt has overwritten our batches.
        self.discarded |= self._decided is not None or self._must_discard
        self.state = AttemptState.RESTORING
        if self._several_rounds:
            run.failures += 1  # so that no group waits for us in vain
        if backed_up:
            run.start(tasks.RestoreBuffer())

    def _end_without_result(self) -> None:
        run = self._run
        self.state = AttemptState.ENDED
        if run.behind() and not self._aborted:
            run.missed_rounds += 1
        if self.discarded:
            run.start(tasks.DiscardBatches())


def may_retry(error: BaseException | None) -> bool:
    """Whether a round failed for a reason that another attempt may not meet."""
    return isinstance(error, RoundError | NoGroupError) and not isinstance(error, NonFiniteError)


def _delegate_of(group: Group) -> str:
    """By those who came, which need not be those whom the plan named."""
    return delegate({name: part.reluctance for name, part in group.parts.items()})


class RoundActivity(Activity):
    """An activity that makes attempts at a step, one at a time."""

    attempt: TreeReduce | None = None

    def ended_attempt(self) -> TreeReduce | None:
        """Advance the attempt. Once it has ended and its last task has run, hand it over."""
        attempt = self.attempt
        assert attempt is not None
        if self.aborted:
            attempt.abort()
        attempt.advance()
        if not attempt.ended or self.run.task is not None:
            return None
        self.attempt = None
        return attempt

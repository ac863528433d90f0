"""What the training machines of one peer share: its place in the run, and its view of the rest."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from zswarm.protocol.training import ending, roster
from zswarm.protocol.training.config_mismatch import matches
from zswarm.protocol.training.data.leases import DataLeases, Staged
from zswarm.protocol.training.events import Log, ModelState, PeersChanged, RunTask, WaitReason
from zswarm.protocol.training.norm_limit import NormLimit
from zswarm.protocol.training.patience import BatchTimer
from zswarm.protocol.training.roster import Peers
from zswarm.protocol.training.step_due import StepRule
from zswarm.protocol.training.tasks import PrepareRound, Task, Update
from zswarm.wire.training import MAX_UNREACHABLE, History, PeerProgress, Phase, RoundMetadata


@dataclass(slots=True)
class RunSettings:
    """What the optimizer's arguments and its swarm fix for the whole run.

    Attributes:
        config, frozen: The digests that `PeerProgress` carries.
        backlog_limit: How many results this peer can hold before it applies them.
        shards: The peer ids of all ranks if this is an FSDP job, and otherwise empty.
        probe_labels: For each fragment, the name of each tensor in its probe.
        max_steps: The global step with which the run ends; 0 if this peer has none.
    """

    run_id: str
    peer_id: str
    config: str
    frozen: str
    peer_timeout: float
    backlog_limit: int
    timeout: float | None = None
    patience: float | None = None
    min_group_size: int = 1
    max_group_size: int = 32
    shards: tuple[str, ...] = ()
    sharing: bool = True
    batch_size: int = 0
    allow_foreign_checkpoints: bool = True
    probe_labels: tuple[tuple[str, ...], ...] = ((),)
    max_steps: int = 0
    max_norm_ratio: float | None = None


class Activity:
    """Something that needs the round buffer for a while. A peer has at most one at a time.

    The coordinator calls `advance` whenever no task is running, until `done` is set.

    Attributes:
        error: Why it ended without doing its job, if the trainer has to know.
        succeeded: It has committed its round, or installed its download.
        aborted: It has been told to end as soon as it can do so cleanly.
    """

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.began = run.now
        self.done = False
        self.succeeded = False
        self.aborted = False
        self.error: BaseException | None = None

    def advance(self) -> None:
        raise NotImplementedError

    def phase(self) -> Phase:
        """What the others are told meanwhile."""
        return Phase.TRAINING

    def waiting_for(self) -> WaitReason:
        return WaitReason("averaging", "a round is being committed", self.began)


class RunState:
    """The state that the calls and the activities read and change.

    Attributes:
        tip: The model's history, extended by `backlog`. While catching up, it is the run's.
        backlog: The committed rounds that the trainer has yet to apply, oldest first.
        data: This peer's share of the run's samples.
        staged: The samples in the round that was prepared last.
        others: The peers with our settings that rounds and downloads can use.
        unavailable: Those with our settings that are stuck, or that we cannot reach.
        mismatched: Those with other settings.
        established: This peer has been in a round of the run.
        absent: This peer joins no round before its trainer calls again.
        cut_off_from: The peers that stay in rounds although this one cannot reach them.
        missed_rounds: How many times in a row the run went on while this peer was seeking a group.
            back_offs: How often it has therefore paused, since it was last in a round.
        loaded_at: The rounds in the state that this peer last downloaded.
        loaded_by_script: What the script has put in the model since this peer's last round.
        paused_for: The joiners that the run has paused for, and that have not contributed since.
    """

    def __init__(
        self,
        settings: RunSettings,
        rule: StepRule,
        model: ModelState,
        label: Callable[[str], str],
        name_of: Callable[[str], str],
        rng: random.Random,
        now: float,
    ) -> None:
        self.settings, self.rule, self.label, self.rng = settings, rule, label, rng
        self.name_of = name_of
        self.me, self.run_id = settings.peer_id, settings.run_id
        self.sharded = bool(settings.shards)
        self.now = now
        self.wake_at = math.inf
        self.actions: list[object] = []

        self.model = model
        self.tip = model.history
        self.backlog: deque[Update] = deque()
        self.timer = BatchTimer(settings.batch_size, now)
        self.data = DataLeases(self, rule.fragments)
        self.staged = Staged(0, None, (), None)
        self.norm_limit = NormLimit(self.run_id, settings.max_norm_ratio, self.log)

        self.others: dict[str, PeerProgress] = {}
        self.unavailable: dict[str, PeerProgress] = {}
        self.mismatched: dict[str, PeerProgress] = {}
        self.heard: dict[str, float] = {}  # when each of `others` last changed its record
        self.live: Collection[str] = ()
        self.client = False
        self.unreachable: tuple[str, ...] = ()
        self._protected: set[str] = set()  # origins that other peers protect
        self._best: History | None = None
        self._best_unavailable: History | None = None

        self.in_call = False
        self.applies_next = False  # the trainer is at hand to apply a result from the buffer
        self.activity: Activity | None = None
        self.task: Task | None = None
        self.task_by_trainer = False
        self.task_began = now
        self.after_task: Callable[[Any], object] | None = None

        self.joined = False
        self.absent = True
        self.established = False
        self.cut_off_from: list[str] = []
        self.loaded_at = 0
        self.loaded_by_script: Literal["checkpoint", "weights"] | None = None
        self._own_origin = ""  # of the history on which this peer last took part in the run
        self.failures = 0
        self.missed_rounds = self.back_offs = 0
        self.paused_for: set[str] = set()
        self.background_error: BaseException | None = None
        self.downloads = 0
        self.overlapped_steps = 0
        self._prepared_by: tuple[Activity | None, int] = None, 0  # and the samples that it staged
        self.dropped_batches = 0  # in a row
        self.warned_of_same_data = False

    # Time and actions

    def due(self, at: float) -> bool:
        """Whether `at` has come. If not, the coordinator asks to be woken then."""
        if self.now >= at - 1e-6:
            return True
        self.wake(at)
        return False

    def wake(self, at: float) -> None:
        """Ask to be woken. Each event clears this, and whoever still waits asks again."""
        if at < self.wake_at:
            self.wake_at = at

    def start(self, task: Task, then: Callable[[Any], object] | None = None) -> None:
        """Have the driver run a task. `then` gets its value, unless it fails."""
        assert self.task is None
        self.task, self.after_task = task, then
        self.task_by_trainer, self.task_began = self.in_call, self.now
        self.actions.append(RunTask(task, self.in_call))

    def prepare_round(
        self, contribute: bool, training_goes_on: bool, then: Callable[[RoundMetadata], object]
    ) -> None:
        """Start `PrepareRound`, and note which samples it has put in the buffer."""

        def prepared(own: RoundMetadata) -> None:
            # A repair of drift averages the weights, and leaves the batches where they are.
            samples = 0 if self.tip.drifted else own.samples
            self.staged = self.data.stage(self.rule.fragment(self.tip), samples > 0)
            self._prepared_by = self.activity, samples
            then(own)

        contribute = contribute and not self.must_drop_batches()
        self.start(PrepareRound(self.tip, contribute, training_goes_on), prepared)

    def log(self, level: Literal["info", "warning"], text: str) -> None:
        self.actions.append(Log(level, text))

    def labels(self, peers: Iterable[str]) -> str:
        names = sorted(map(self.label, peers))
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    # This peer

    @property
    def room(self) -> int:
        """How many more results the backlog can take. FSDP ranks only work inside step()."""
        return 0 if self.sharded else self.settings.backlog_limit - len(self.backlog)

    @property
    def patience(self) -> float:
        return self.timer.patience if self.settings.patience is None else self.settings.patience

    @property
    def finished(self) -> bool:
        """Whether the run has ended with `tip`, as far as this peer's settings go."""
        return ending.has_ended(self.tip, self.settings.max_steps, self.data.plan)

    def must_drop_batches(self) -> bool:
        """Whether this peer has counted samples that are too old, or that another has counted."""
        oldest = self.data.counted.oldest_step
        if self.rule.staleness and oldest is not None and not self._is_fresh(oldest, self.tip.step):
            return True
        return self.data.must_drop(level=self.tip.head == self.model.history.head)

    def batch_is_fresh(self) -> bool:
        """Whether a batch of the present weights is good for the first round that it can join."""
        in_flight = self.activity is not None and not self.tip.drifted
        return self._is_fresh(self.model.history.step, self.tip.step + in_flight)

    def _is_fresh(self, computed_at: int, applied_at: int) -> bool:
        return applied_at - computed_at <= self.rule.staleness

    @property
    def samples_ahead(self) -> int:
        """What this peer has gathered since it staged the round in flight, if training overlaps."""
        activity, staged = self._prepared_by
        if not self.rule.staleness or activity is None or activity is not self.activity:
            return 0
        return max(0, self.model.samples[0] - staged)

    def took_part(self) -> None:
        """This peer has been in the round that made `tip`."""
        self.established, self.timer.computed = True, 0.0
        self.missed_rounds = self.back_offs = 0
        self.adopted()

    def adopted(self) -> None:
        """`tip` is the run's, by a round or by a download."""
        self.loaded_by_script, self._own_origin = None, self.tip.origin

    def _protects(self, tip: History) -> bool:
        allowed = self.settings.allow_foreign_checkpoints
        return not allowed and tip.origin != "" and tip.origin == self._own_origin

    def drop_backlog(self) -> None:
        """Forget the rounds that the model has not applied, and the usual norm that they gave."""
        if self.backlog:
            self.norm_limit.forget()
        self.backlog.clear()

    def rewind(self) -> None:
        """Go back to the history that the model holds."""
        self.drop_backlog()
        self.tip = self.model.history

    def progress(self, phase: Phase, catching_up: bool = False) -> PeerProgress:
        """This peer's record. `catching_up`: `tip` is the run's, whatever the phase says."""
        settings, timer, applied = self.settings, self.timer, self.model.history
        # Others must never take us for the owner of a state that we are only downloading.
        tip = applied if catching_up and phase is not Phase.CATCHING_UP else self.tip
        current = not catching_up and (
            tip.head == applied.head or 0 < len(self.backlog) <= self.rule.staleness
        )
        # A trainer that is inside a call applies the backlog before it begins its next batch.
        stale = catching_up or (len(self.backlog) > self.rule.staleness and not self.in_call)
        return PeerProgress(
            settings.config,
            settings.frozen,
            phase,
            tip.for_progress(),
            applied.head,
            sharing=settings.sharing,
            established=self.established,
            samples=self.model.samples[self.rule.fragment(tip)] if current else 0,
            batch=0 if stale else timer.size,
            pace=timer.pace,
            elapsed=0.0 if self.in_call else min(self.now - timer.began, 1e9),
            patience=self.patience,
            holds_until=tip.rounds + self.room,
            shards=settings.shards,
            client=self.client,
            failures=self.failures,
            min_group_size=settings.min_group_size,
            unreachable=self.unreachable,
            protects=self._protects(tip),
            max_steps=settings.max_steps,
            leases=self.data.record(),
            samples_ahead=self.samples_ahead,
        )

    # The others

    def learn(self, news: PeersChanged) -> None:
        """Sort the others' records into `others`, `unavailable` and `mismatched`."""
        before, heard = self.others, self.heard
        self.others, self.unavailable, self.mismatched, self.heard = {}, {}, {}, {}
        config, frozen = self.settings.config, self.settings.frozen
        unreachable: list[str] = []
        for name, peer in news.progress.items():
            if peer.phase in (Phase.LEFT, Phase.FOLLOWING):
                continue
            # Two clients need no link to each other: a round then has others reduce.
            if name in news.unreachable and not (peer.client and news.client):
                unreachable.append(name)
            if not matches(config, frozen, peer):
                self.mismatched[name] = peer
            elif peer.phase is Phase.STUCK or name in unreachable:
                self.unavailable[name] = peer
            else:
                self.others[name] = peer
                self.heard[name] = heard[name] if before.get(name) is peer else self.now
        self.live, self.client = news.live, news.client
        everybody = (*self.others.values(), *self.unavailable.values())
        self._protected = {peer.tip.origin for peer in everybody if peer.protects}
        self._best, self._best_unavailable = (
            roster.best_history(peer for peer in peers.values() if not self.is_refused(peer.tip))
            for peers in (self.others, self.unavailable)
        )
        self.unreachable = tuple(sorted(self.unavailable.keys() & unreachable)[:MAX_UNREACHABLE])

    def best_history(self) -> History | None:
        """The history that this peer should be on, if it is better than its own.

        A peer that has trained goes on without an owner that cannot give its state, as it would
        in a partition. A newcomer waits for that owner, rather than begin the run anew.
        """
        best, other = self._best, self._best_unavailable
        if other is None or self.established:
            return best
        return other if best is None or other.order > best.order else best

    def behind(self) -> bool:
        best = self.best_history()
        if best is None or best.head == self.tip.head:
            return False
        return best.order > self.tip.order or (bool(self._protected) and self.is_refused(self.tip))

    def is_refused(self, history: History) -> bool:
        """Whether this history began elsewhere, and the run protects itself against those."""
        protected = self._protected
        if self._protects(self.tip):
            protected = protected | {self.tip.origin}
        return bool(protected) and history.rounds > 0 and history.origin not in protected

    def callers(self) -> list[PeerProgress]:
        return roster.callers(self.tip, self.others)

    def has_quorum(self) -> bool:
        """Whether the next round has as many contributors as this peer's min_group_size."""
        least = self.settings.min_group_size
        return least == 1 or least <= self._quorum([least])

    def willing_peers(self, catching_up: bool = False) -> Peers:
        """Those who would come to our round: one that asks for more peers must not hold it up."""
        others = self.others
        if all(peer.min_group_size <= 1 for peer in others.values()):
            return others
        if not catching_up and not self.has_quorum():
            return others
        quorum = self._quorum([] if catching_up else [self.settings.min_group_size])
        return {
            name: peer
            for name, peer in others.items()
            if peer.min_group_size <= quorum or peer.phase is Phase.CATCHING_UP
        }

    def _quorum(self, own: list[int]) -> int:
        others = self.others
        return roster.quorum(own + [others[n].min_group_size for n in roster.trainers(others)])

"""How a joiner, or a peer that fell behind, catches up with the run.

It takes the best history's head first, and joins that history's rounds with weight 0 while it
downloads a state. The results that the state lacks are then replayed from the backlog. So the run
need not stop, and donors keep nothing for a joiner.

    DISCARDING --> CHOOSING --> FOLLOWING --(the download ends)--> INSTALLING --> done
                    |   ^           |                                  |
                    |   +-----------+-- a round was missed, or the download is of no use
                    +--> done, without a state: nobody is ahead any more, or time has run out
"""

from __future__ import annotations

import enum
import math

from zswarm.errors import (
    ConfigError,
    NoDonorError,
    NoGroupError,
    ZswarmError,
    ZswarmTimeout,
)
from zswarm.protocol.training import roster, tasks
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.events import WaitReason
from zswarm.protocol.training.explain import explain_cut_off
from zswarm.protocol.training.replacements import explain_replacement
from zswarm.protocol.training.round_request import RETRY_AFTER
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.tree_reduce import Role, RoundActivity, TreeReduce, may_retry
from zswarm.wire.training import History, Phase, RoundMetadata

_DOWNLOAD_AGAIN_AFTER = 0.5
_MAX_DONORS = 4  # each stops training to copy its state
_TRIES_IN_A_ROW = 3


class CatchUpState(enum.Enum):
    DISCARDING = enum.auto()
    CHOOSING = enum.auto()
    FOLLOWING = enum.auto()
    INSTALLING = enum.auto()


class CatchUp(RoundActivity):
    """Begins inside a call of the trainer, and ends with the rounds to replay in the backlog.

    Args:
        forced: Load even if this peer's own history is the best.
        starting: Give up on donors that have yet to call step(), rather than wait for them.
    """

    def __init__(
        self, run: RunState, deadline: Deadline, forced: bool = False, starting: bool = False
    ) -> None:
        super().__init__(run)
        self._deadline, self._forced, self._starting = deadline, forced, starting
        self.state = CatchUpState.DISCARDING
        self._start = run.tip  # the history that we began to follow
        self._heads: set[str] = set()  # its head, and those of the rounds collected since
        self._download = 0  # the number of the one in progress
        self._download_ended = False
        self._asked: dict[str, str] = {}  # the donors, and the heads that they offered
        self._unverified: dict[str, str] = {}  # the donors whose state at this head was no use
        self._trouble = ""
        self._download_at = self._attend_at = -math.inf
        self._follow_at = self._back_off()

    @property
    def following(self) -> bool:
        """Whether the run's `tip` is a history whose state this peer does not have."""
        return self.state in (CatchUpState.FOLLOWING, CatchUpState.INSTALLING) and not self.done

    def phase(self) -> Phase:
        return Phase.CATCHING_UP if self.following else Phase.ABSENT

    def download_ended(self, number: int) -> None:
        self._download_ended |= number == self._download

    def advance(self) -> None:
        run = self.run
        if self.attempt is not None:
            if (attempt := self.ended_attempt()) is None:
                return
            self._on_attempt_ended(attempt)
        if self.following and (self.aborted or self.error or run.cut_off_from):
            self._stop_following()
        elif self.following:
            self._follow()
        if run.task is not None or self.following:
            return
        if self.aborted or self.error:
            self.done = True
        elif self.state is CatchUpState.DISCARDING:
            self.state = CatchUpState.CHOOSING
            run.data.give_up()
            run.start(tasks.DiscardBatches())
        else:
            self._choose()

    def _back_off(self) -> float:
        """A peer that rounds keep leaving out would otherwise download the state in a loop."""
        run = self.run
        # A first try may begin in the middle of a step, so a few follow each other without a pause.
        if run.missed_rounds < _TRIES_IN_A_ROW:
            return -math.inf
        run.missed_rounds, run.back_offs = 0, run.back_offs + 1
        return run.now + run.settings.peer_timeout / (1 << max(3 - run.back_offs, 0))

    def _choose(self) -> None:
        run, best = self.run, self.run.best_history()
        if (
            best is None
            or not (self._forced or run.behind())
            or (self._starting and self._unverified and not self._donors({best.head}))
        ):
            self.done = True
        elif run.due(self._deadline.at):
            self.done, self.error = True, self.timeout_error()
        elif not run.cut_off_from and run.due(self._follow_at):
            self.state = CatchUpState.FOLLOWING
            run.tip = self._start = best
            self._heads = {best.head}
            if run.back_offs and run.room > 0:  # first see whether rounds take us in again
                self._download_at = run.now + run.settings.peer_timeout
            self.advance()

    def _stop_following(self) -> None:
        run = self.run
        self.state, self._follow_at = CatchUpState.CHOOSING, self._back_off()
        run.rewind()
        if self._download:
            self._cancel_download()

    def _cancel_download(self) -> None:
        self._download, self._download_ended = 0, False
        self.run.start(tasks.CancelDownload())

    def _follow(self) -> None:
        run, best = self.run, self.run.best_history()
        # If a round is under way and our backlog is full, the download is about to be out of date.
        # Installing it would end our phase as a joiner, and the run pauses only for joiners.
        if self._download_ended and (run.room > 0 or not run.callers()):
            run.start(tasks.InspectDownload(), self._on_inspected)
        elif best is None or run.behind() or best.length < self._start.length:
            self._stop_following()
        elif (
            not self._download_ended
            and self._download
            and any(name in run.unavailable for name in self._asked)
        ):
            self._cancel_download()  # a stuck donor would never finish its snapshot
        elif not self._download:
            self._seek_donors()
        if run.task is not None or not self.following:
            return
        if run.room > 0 and run.callers() and run.due(self._attend_at):
            run.prepare_round(False, training_goes_on=True, then=self._on_prepared)

    # The rounds

    def _on_prepared(self, own: RoundMetadata) -> None:
        self.attempt = TreeReduce(self.run, own, Role.JOINER, self._deadline)

    def _on_attempt_ended(self, attempt: TreeReduce) -> None:
        run, error = self.run, attempt.error
        if attempt.committed is not None:
            self._heads.add(run.tip.head)
            self._download_at = min(self._download_at, run.now + _DOWNLOAD_AGAIN_AFTER)
            return
        self._attend_at = run.now + RETRY_AFTER
        if isinstance(error, NoGroupError):
            self._trouble = str(error)
        elif not may_retry(error):
            self.error = error

    # The download

    def _donors(self, heads: set[str]) -> list[str]:
        others, shards = self.run.others, len(self.run.settings.shards)
        return [
            name
            for name in roster.donors(heads, others)
            if self._unverified.get(name) != others[name].applied
            and len(others[name].shards) == shards
        ]

    def _seek_donors(self) -> None:
        run = self.run
        self.error = self._nobody_shares()
        if self.error is None and run.due(self._deadline.at):
            self.error = self.timeout_error()
        if self.error is not None or not self._has_an_owner():
            self._stop_following()
        elif run.due(self._download_at) and (donors := sorted(self._donors(self._heads))):
            donors = run.rng.sample(donors, min(len(donors), _MAX_DONORS))
            self._asked = {name: run.others[name].applied for name in donors}
            self._download = run.downloads = run.downloads + 1
            ranks = tuple(run.others[name].shards or (name,) for name in donors)
            run.start(tasks.StartDownload(self._download, ranks, self._deadline.left(run.now)))

    def _has_an_owner(self) -> bool:
        """Whether some peer still has a state on the history that we follow, or will have."""
        run = self.run
        return any(
            peer.phase is not Phase.CATCHING_UP and peer.tip.head in self._heads
            for peer in (*run.others.values(), *run.unavailable.values())
        )

    def _on_inspected(self, download: tasks.Download) -> None:
        run, history = self.run, download.history
        best = run.best_history()
        if history is None:
            self._on_download_failed(download)
        elif run.behind() and best is not None and best.order > history.order:
            # The run has taken a step without us, so this state is already old. If we start over
            # at once, the others still count us as a joiner and wait for us in their next step.
            self._stop_following()
        elif history.head in self._heads:
            while run.backlog and run.backlog[0].parent.head != history.head:
                run.backlog.popleft()
            self._install(history, download.donors)
        elif history.order > run.tip.order:
            run.backlog.clear()
            self._install(history, download.donors)
        else:
            self._on_download_failed(tasks.Download(error=NoDonorError("it gave another history")))

    def _on_download_failed(self, download: tasks.Download) -> None:
        run = self.run
        if isinstance(download.error, ZswarmTimeout | ConfigError):  # trying again cannot help
            self.error = download.error
        self._trouble = str(download.error)
        self._download_at = run.now + _DOWNLOAD_AGAIN_AFTER
        if download.unverified:
            given = self._asked.keys() & download.donors
            self._unverified.update({name: self._asked[name] for name in given})
            self._download_at = run.now
        self._stop_following()

    def _install(self, history: History, donors: tuple[str, ...]) -> None:
        run, own = self.run, self.run.model.history

        def installed(_: None) -> None:
            self.done = self.succeeded = True
            # The constructor and load_state_from_peers() are asked to replace the state.
            latest = run.backlog[-1].history if run.backlog else history
            if not (self._forced or self._starting) and (
                why := explain_replacement(run, own, latest, run.labels(donors))
            ):
                run.log("warning", f"'{run.settings.run_id}': {why}")
            run.tip, run.loaded_at = latest, history.rounds
            run.adopted()
            self._deadline.data_moved(run.now)
            run.log(
                "info",
                f"'{run.settings.run_id}' loaded step {history.step} from {run.labels(donors)}, "
                f"and replays {len(run.backlog)} rounds",
            )

        self.state = CatchUpState.INSTALLING
        run.start(tasks.InstallDownload(history), installed)

    # Explanations

    def _nobody_shares(self) -> NoDonorError | None:
        """Peers that share, but are on a lesser history, cannot get onto this one either."""
        run, tip = self.run, self.run.tip
        peers = {**run.others, **run.unavailable}
        owners = {
            name: peer
            for name, peer in peers.items()
            if peer.phase is not Phase.CATCHING_UP and peer.tip.length >= tip.length
        }
        lagging = any(  # it was in the last round, and its record is on the way
            peer.sharing
            and peer.tip.rounds == tip.rounds - 1
            and peer.phase not in (Phase.ABSENT, Phase.KEEPING)
            for peer in peers.values()
        )
        if not owners or lagging or any(peer.sharing for peer in owners.values()):
            return None
        return NoDonorError(
            f"the run '{run.settings.run_id}' is at step {tip.step} on {run.labels(owners)}, "
            "with allow_state_sharing off. Switch it on for one of them, or use another run_id."
        )

    def waiting_for(self) -> WaitReason:
        run = self.run
        if run.cut_off_from:
            return WaitReason("waiting", explain_cut_off(run), self.began)
        if not self.following and run.now < self._follow_at:
            text = "the last rounds went on without this peer, so it pauses before it tries again"
        elif not self.following:
            text = "the run is ahead of this peer"
        elif self._download:
            text = f"downloading step {run.tip.step} from {run.labels(self._asked)}"
        else:
            ahead = [name for name, peer in run.others.items() if peer.tip.head == run.tip.head]
            why = self._trouble or "it applies the latest rounds at its next step()"
            if not ahead and run.unavailable:
                ahead, why = list(run.unavailable), "it is stuck, or this peer cannot reach it"
            text = f"{run.labels(ahead) or 'a peer'} cannot give step {run.tip.step} yet: {why}"
        return WaitReason("loading", text, self.began)

    def timeout_error(self) -> ZswarmError:
        run = self.run
        why = self.waiting_for().text
        if not self._download and not run.cut_off_from:
            if self._trouble and not self.following:
                why = self._trouble
            elif self._asked and not self._trouble:
                why = f"the run moved on before a download from {run.labels(self._asked)} ended"
        kind = ZswarmTimeout if self._download else NoDonorError
        return kind(
            f"could not catch up with the run '{run.settings.run_id}' in "
            f"{run.now - self._deadline.began:.0f} s: {why}.\n"
            "The model is untouched. Try again, or raise timeout."
        )

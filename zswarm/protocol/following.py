"""When a peer that does not train downloads a run's state, and from whom.

Followers, keepers and `zswarm pull` read the trainers' progress records, and take part in nothing.
One update goes through these states:

    SEEKING    No peer has the run. One appears -> CHOOSING. Time runs out -> `GiveUp`.
    CHOOSING   The run's best history is the one at hand -> `UpToDate`.
               Some peer has applied it, or after a short wait any that is newer than ours ->
               `Fetch`, and FETCHING. Nobody could for a while -> `GiveUp`.
    FETCHING   The download is of a history that we want -> the update is done.
               It fails, or is of no use -> CHOOSING, for a while without those donors.

The donor of the last update comes first, and is waited for a little, since only it can send
differences.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

from zswarm.protocol.training import roster
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import History, PeerProgress, Phase

MAX_DONORS = 4  # each holds up its training to copy its state
KEEPER_REST = 4  # a keeper rests for this many times as long as its last download took

_RETRY_AFTER = 0.25  # doubles with each failure of a donor in one update
_LONGEST_RETRY = 60.0  # of a keeper, unless its routine is slower


@dataclass(frozen=True)
class Fetch:
    """Download from these peers. A sharded state comes from one job, and so there is only one."""

    donors: dict[str, PeerProgress]


@dataclass(frozen=True)
class Wait:
    """Decide again at this time, or when a record changes."""

    until: float


@dataclass(frozen=True)
class UpToDate:
    pass


@dataclass(frozen=True)
class GiveUp:
    """`reasons` says for each peer of the run why it gave nothing. Empty: nobody has the run."""

    reasons: dict[str, str]


def following_progress(held: History | None) -> PeerProgress:
    """The record of a peer with no state to give. Trainers that have finished wait for it."""
    tip = held.for_progress() if held else History("0" * 32)
    return PeerProgress("", "", Phase.FOLLOWING, tip, tip.head, sharing=False)


def keeping_progress(
    me: str, held: History, shards: int, config: str, frozen: str, protects: bool
) -> PeerProgress:
    """The record of a keeper, which stands in for every rank of a sharded job."""
    return PeerProgress(
        config,
        frozen,
        Phase.KEEPING,
        held.for_progress(),
        held.head,
        established=True,
        shards=(me,) * shards if shards > 1 else (),
        protects=protects,
    )


class Following:
    """Has no thread, clock or socket.

    Args:
        keeps: This peer is a keeper. Trainers adopt what it holds, so like them it never goes back
            to a lesser history. It has no use for the first, untrained weights.
        label: Gives a peer's name, safe to print.

    Attributes:
        held: The history of the state at hand.
    """

    def __init__(
        self, peer_timeout: float, rng: random.Random, label: Callable[[str], str], keeps: bool
    ) -> None:
        self._peer_timeout, self._rng, self._label, self._keeps = peer_timeout, rng, label, keeps
        self.held: History | None = None
        self._protects = False
        self._peers: dict[str, PeerProgress] = {}
        self._unreachable: Collection[str] = ()
        self._protected: set[str] = set()
        self._last_donor = ""
        self._useless: dict[str, str] = {}  # the donors whose state at this head was no use
        self.begin(0.0, None)

    def learn(self, peers: Peers, unreachable: Collection[str]) -> None:
        """The records of the other live peers have changed."""
        stateless = Phase.LEFT, Phase.FOLLOWING
        self._peers = {name: peer for name, peer in peers.items() if peer.phase not in stateless}
        self._unreachable = unreachable
        self._useless = {name: at for name, at in self._useless.items() if name in self._peers}
        self._protected = {peer.tip.origin for peer in self._peers.values() if peer.protects}
        if self._protects and self.held is not None:
            self._protected.add(self.held.origin)

    def wanted(self) -> History | None:
        """The run's best history, if this peer should have that in place of its own."""
        best = self._best()
        return best if best is not None and self._wants(best) else None

    def begin(self, now: float, timeout: float | None) -> None:
        """An update starts. `timeout` bounds all of it."""
        self.deadline = math.inf if timeout is None else now + timeout
        grace = self._peer_timeout / 5  # in which a record that is on its way arrives
        self._grace_ends = now + min(grace, (self.deadline - now) / 4)
        self._seek_until = now + grace if timeout is None else self.deadline
        self._give_up_at = None if timeout is None else self.deadline
        self._target: History | None = None
        self._asked_at = now
        self._failures: dict[str, tuple[int, float, str]] = {}  # how often, until when, and why

    def decide(self, now: float) -> Fetch | Wait | UpToDate | GiveUp:
        if (best := self._best()) is None:
            if self.held is not None and self.held.finished:
                return UpToDate()
            return Wait(self._seek_until) if now < self._seek_until else GiveUp(self._reasons())
        if not self._wants(best):
            return UpToDate()
        # The target does not rise during an update, or a quick run would never be caught.
        if self._target is None or best.order < self._target.order:
            self._target = best
        if now < self.deadline and (choice := self._choose(now, self._target)):
            self._asked_at = now
            return choice
        # The newer rounds may all wait in backlogs, for trainers that are between two steps.
        if self.held is not None and not self._failures and self._nobody_has_more():
            return UpToDate()
        if self._give_up_at is None:
            self._give_up_at = now + self._peer_timeout
        if now >= self._give_up_at:
            return GiveUp(self._reasons())
        retries = (at for _, at, _ in self._failures.values() if at > now)
        return Wait(min(self._give_up_at, min(retries, default=math.inf)))

    def is_hopeless(self, fetch: Fetch) -> bool:
        """Whether to cancel a download. A donor that is stuck would never finish its snapshot."""
        return all(
            name in self._unreachable
            or (name in self._peers and self._peers[name].phase is Phase.STUCK)
            for name in fetch.donors
        )

    def failed(self, fetch: Fetch, why: str, now: float) -> None:
        """Each try may cost a donor a snapshot, so it is left alone for at least as long again."""
        again = fetch.donors.keys() <= self._failures.keys()
        for name in fetch.donors:
            count = self._failures.get(name, (0,))[0]
            pause = max(_RETRY_AFTER * 2 ** min(count, 4), now - self._asked_at)
            self._failures[name] = count + 1, now + pause, why
        if self._give_up_at is None:
            self._give_up_at = now + self._peer_timeout
        elif again and now >= self._give_up_at:
            self.deadline = now

    def accepts(self, fetch: Fetch, history: History) -> bool:
        """Whether a download is of any use. A record may have been older or newer than it."""
        if self._wants(history) and not self._is_refused(history):
            return True
        self._useless.update({name: peer.applied for name, peer in fetch.donors.items()})
        return False

    def adopted(self, history: History, donor: str = "", protects: bool = False) -> None:
        """This peer now holds that history. With `protects`, it refuses any of another origin."""
        self.held, self._last_donor, self._protects = history, donor, protects

    def is_protected(self, history: History) -> bool:
        """Whether the run has allow_foreign_checkpoints=False, and this history is its own."""
        return history.origin in self._protected

    def _best(self) -> History | None:
        return roster.best_history(p for p in self._peers.values() if not self._is_refused(p.tip))

    def _is_refused(self, history: History) -> bool:
        protected = self._protected
        return bool(protected) and history.rounds > 0 and history.origin not in protected

    def _wants(self, history: History) -> bool:
        if (held := self.held) is None:
            return history.samples > 0 or not self._keeps
        if history.head == held.head:
            return False
        if history.order > held.order:
            return True
        # A lesser history of our origin is usually a record that lags, or a run that has resumed
        # from an earlier step and will pass ours.
        replaced = history.origin != held.origin or history.finished
        return history.samples > 0 and (self._is_refused(held) or (replaced and not self._keeps))

    def _choose(self, now: float, target: History) -> Fetch | Wait | None:
        usable = {name: peer for name, peer in self._peers.items() if self._may_ask(name, now)}
        level = {
            name: peer
            for name, peer in usable.items()
            if peer.applied == peer.tip.head and peer.tip.order >= target.order
        }
        if self._last_donor in level:
            return Fetch({self._last_donor: level[self._last_donor]})
        if now < self._grace_ends and (not level or self._last_donor_follows()):
            return Wait(self._grace_ends)
        if not (choices := level or usable):
            return None
        newest = max(choices.values(), key=lambda peer: peer.tip.order)
        names = sorted(
            name
            for name, peer in choices.items()
            if peer.tip.head == newest.tip.head and len(peer.shards) == len(newest.shards)
        )
        if self._last_donor in names:
            names = [self._last_donor]
        # Later updates ask one donor: a small difference, or a keeper's routine, is worth no more.
        count = MAX_DONORS if self.held is None and not newest.shards else 1
        chosen = self._rng.sample(names, min(count, len(names)))
        return Fetch({name: choices[name] for name in chosen})

    def _can_give(self, name: str) -> bool:
        peer = self._peers[name]
        busy = peer.phase in (Phase.CATCHING_UP, Phase.STUCK)
        return peer.sharing and not busy and name not in self._unreachable

    def _has_nothing_new(self, name: str) -> bool:
        applied = self._peers[name].applied
        return applied in (self._useless.get(name), self.held.head if self.held else None)

    def _may_ask(self, name: str, now: float) -> bool:
        tip = self._peers[name].tip
        resting = name in self._failures and now < self._failures[name][1]
        useful = self._wants(tip) and not self._is_refused(tip) and not self._has_nothing_new(name)
        return self._can_give(name) and useful and not resting

    def _last_donor_follows(self) -> bool:
        """Whether it takes part in the rounds, and so is about to have what the others have."""
        name = self._last_donor
        if name not in self._peers or name in self._failures:
            return False
        return self._can_give(name) and self._peers[name].phase not in roster.NOT_COMING

    def _nobody_has_more(self) -> bool:
        ahead = [n for n, p in self._peers.items() if self._can_give(n) and self._wants(p.tip)]
        return bool(ahead) and all(map(self._has_nothing_new, ahead))

    def _reasons(self) -> dict[str, str]:
        return {self._label(name): self._reason(name) for name in sorted(self._peers)}

    def _reason(self, name: str) -> str:
        peer = self._peers[name]
        if name in self._failures:
            return self._failures[name][2]
        if name in self._unreachable:
            return "cannot be reached from here"
        if not peer.sharing:
            return "has allow_state_sharing off"
        if not self._can_give(name):
            return f"is {peer.phase.value}"
        return f"is at step {peer.tip.step}, and has given nothing new"


class KeeperSchedule:
    """Bounds a keeper's traffic: when its next download may begin.

    Args:
        every: The least time between the starts of two downloads.
    """

    def __init__(self, every: float, peer_timeout: float) -> None:
        self._every, self._peer_timeout = every, peer_timeout
        self._routine_at = self._final_at = -math.inf
        self._retry_after = 0.0

    def due_at(self, wanted: History | None) -> float:
        """The final state is fetched at once, since its trainers are waiting to leave."""
        if wanted is None:
            return math.inf
        return self._final_at if wanted.finished else self._routine_at

    def ended(self, began: float, now: float, kept: bool) -> None:
        if kept:
            rested = now + KEEPER_REST * (now - began)
            self._routine_at, self._final_at = max(rested, began + self._every), now
            self._retry_after = 0.0
        else:  # soon, as the run may have no other copy, and then ever more rarely
            pause = max(2 * self._retry_after, self._peer_timeout / 5)
            self._retry_after = min(pause, max(self._every, _LONGEST_RETRY))
            self._routine_at = self._final_at = now + self._retry_after

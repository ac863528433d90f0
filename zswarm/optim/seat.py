"""This peer's place in a run: where it stands on the chain, and how it waits."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from zswarm.errors import ZswarmError
from zswarm.optim import standing
from zswarm.optim.board import Board, View
from zswarm.optim.method import Method, Update
from zswarm.optim.options import DEFAULT_TIMEOUT, Options
from zswarm.optim.pace import Pace
from zswarm.optim.site import Site
from zswarm.optim.standing import Phase, Standing, Standings
from zswarm.optim.status import Status
from zswarm.optim.summary import Summary
from zswarm.optim.terms import Terms

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm.optim")

BACKLOG_ROUNDS = 64
BACKLOG_BYTES = 1 << 30
WARN_AFTER = 3.0

_TICK = 0.25


class Seat:
    """Only the holder of `turn` may use the scratch, or change `tip`, `backlog` or `phase`.

    Attributes:
        tip: The replica's history, extended by `backlog`. A follower's starts elsewhere.
        news: Wakes the holder of the turn. `nudge` wakes the deputy, and `chores` the herald.
    """

    def __init__(
        self,
        swarm: Swarm,
        method: Method,
        options: Options,
        site: Site,
        terms: Terms,
        shards: tuple[str, ...],
        batch_size: int,
    ) -> None:
        self.swarm, self.method, self.options = swarm, method, options
        self.site, self.terms, self.shards = site, terms, shards
        self.replica = method.replica
        self.tip = self.replica.history
        self.backlog: deque[Update] = deque()
        self.phase = Phase.OUT
        self.established = False
        self.closed = False
        self.discards = 0  # how often the pending contribution was dropped
        self.failures = 0
        self._warned_of_twins = False
        self.turn = threading.Lock()
        self.news, self.nudge, self.chores = (threading.Event() for _ in range(3))
        self.pace = Pace(batch_size)
        self.status = Status(swarm, options.run_id, method.kind, method.target)
        self.board = Board(swarm, options.run_id, self._standing(), self._on_news, self.chores.set)

    def _on_news(self, view: View | None) -> None:
        self.news.set()
        # Whoever holds the turn looks at the board on leaving.
        if not self.turn.locked() and (view is None or self.summoned(view.fellows)):
            self.nudge.set()

    def summoned(self, others: Standings) -> bool:
        """Whether the deputy has a round to join, or has to step out."""
        return self.phase is not Phase.OUT and bool(
            standing.callers(self.tip, others) or standing.behind(self.tip, others)
        )

    def others(self) -> Standings:
        return self.board.view().fellows

    def admitted(self, others: Standings) -> bool:
        """Whether the next round has the contributors that this peer asks for."""
        least = self.options.min_group_size
        return least == 1 or self.phase is Phase.FOLLOWING or least <= self._quorum(others)

    def company(self, others: Standings) -> Standings:
        """Those who would come to our round: one that asks for more peers must not hold it up."""
        if all(peer.least <= 1 for peer in others.values()) or not self.admitted(others):
            return others
        quorum = self._quorum(others)
        return {n: p for n, p in others.items() if p.least <= quorum or p.phase is Phase.FOLLOWING}

    def _quorum(self, others: Standings) -> int:
        own = [] if self.phase is Phase.FOLLOWING else [self.options.min_group_size]
        return standing.quorum(own + [others[n].least for n in standing.trainers(self.tip, others)])

    @property
    def room(self) -> int:
        """How many more results the backlog can take. FSDP ranks only work inside step()."""
        if self.site.sharded:
            return 0
        largest = max(1, *(scratch.nbytes for scratch in self.method.scratches))
        return min(BACKLOG_ROUNDS, max(2, BACKLOG_BYTES // largest)) - len(self.backlog)

    @property
    def patience(self) -> float:
        if self.options.patience is not None:
            return self.options.patience
        return standing.patience(self.pace.seconds, self.pace.computed)

    def announce(self, phase: Phase) -> None:
        self.phase = phase
        self.board.post(self._standing())

    def _standing(self) -> Standing:
        counts = self.phase is not Phase.FOLLOWING and not self.backlog
        return Standing(
            self.terms.digest,
            self.terms.frozen,
            self.phase,
            self.tip,
            self.replica.history.head,
            sharing=self.options.allow_state_sharing,
            established=self.established,
            samples=self.method.pending(self.tip) if counts else 0,
            batch=self.pace.size if counts else 0,
            pace=self.pace.seconds,
            elapsed=self.pace.elapsed,
            patience=self.patience,
            room=self.tip.rounds + self.room,
            shards=self.shards,
            client=self.swarm.client_mode,
            failures=self.failures,
            least=self.options.min_group_size,
        )

    def rewind(self) -> None:
        """Forget the rounds that the replica has not applied."""
        self.backlog.clear()
        self.tip = self.replica.history

    def look_for_twins(self, own: Summary, parts: Mapping[str, Summary]) -> None:
        if own.sketch and not self._warned_of_twins:
            twins = {peer for peer, part in parts.items() if part.sketch == own.sketch}
            if twins := twins - {self.swarm.peer_id}:
                self._warned_of_twins = True
                logger.warning(
                    "'%s': this peer's gradient is identical to that of %s, so they train on the "
                    "same samples. Seed or shard the data differently, as with swarm.seed.",
                    *(self.options.run_id, self.labels(twins)),
                )

    def labels(self, peers: Iterable[str]) -> str:
        names = sorted(map(self.swarm.label, peers))
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    def require_open(self) -> None:
        if self.closed:
            raise ZswarmError(f"the optimizer of '{self.options.run_id}' is closed")


class Wait:
    """One stretch of waiting by the holder of the turn. It says why, ever less often."""

    def __init__(self, seat: Seat, timeout: float | None, foreground: bool) -> None:
        self._seat = seat
        self._timeout = timeout
        self._foreground = foreground
        self.trouble = ""  # why the last attempt failed
        self.restart()

    def restart(self) -> None:
        self._began = time.monotonic()
        self._explain_at, self._warn_at = 2 * _TICK, WARN_AFTER

    def __enter__(self) -> Wait:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._seat.status.doing is not None:
            self._seat.status.doing = None
            self._seat.chores.set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def expired(self) -> bool:
        return self.seconds >= (self._timeout or DEFAULT_TIMEOUT)

    @property
    def left(self) -> float | None:
        """The timeout for a transfer, which without the user's own goes on while data moves."""
        return None if self._timeout is None else max(0.01, self._timeout - self.seconds)

    def pause(self, state: str, explain: Callable[[], str], at_most: float = math.inf) -> None:
        """Sleep until there is news. Look again afterwards: it may be about something else."""
        seat = self._seat
        seat.news.wait(min(at_most, _TICK))
        seat.news.clear()
        seat.require_open()
        if self._foreground:
            seat.site.pulse()
        if (seconds := self.seconds) < self._explain_at:
            return
        self._explain_at = seconds + _TICK
        reason = explain()
        first, seat.status.doing = seat.status.doing is None, (state, reason)
        if first:
            seat.chores.set()
        if seconds >= self._warn_at:
            self._warn_at = seconds + min(2 * seconds, 60.0)
            logger.warning("'%s' has waited %.0f s: %s", seat.options.run_id, seconds, reason)

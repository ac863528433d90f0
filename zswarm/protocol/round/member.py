"""One member's part in a round, from `Begin` to its commit or abort.

    transferring   Chunks go out to their reducers and results come back, or all are gathered.
                   We have the whole result -> held, and we send the leader `Status(held)`.
    held           The leader has heard that from all, or any member sends `Ready` -> ready.
    ready          The rule in `commit.py` is met -> committed.
                   A member dies or falls silent -> we drop it, and from then on exchange `Ready`
                   with all members and not only with the leader.
                   A member that we have not dropped sends `Abort` -> aborted.
                   We are cut off from all, or the caller can wait no longer -> unknown.

Before ready, any trouble leads to aborted, and we tell the others: a death, a broken link, a stall,
bad data, a cancel. `Status` or `Ready` is repeated every beat, as a sign of life and against loss.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from zswarm.protocol.machine import Context
from zswarm.protocol.round.all_gather import AllGather
from zswarm.protocol.round.commit import Commit
from zswarm.protocol.round.exchange import Exchange
from zswarm.protocol.round.scatter_reduce import ScatterReduce
from zswarm.protocol.round.work import (
    Abandon,
    Encoded,
    Prepare,
    Prepared,
    Reduced,
    Staged,
    WorkFailed,
)
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Message, Payload
from zswarm.wire.link import Connect, Lane
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Abort, Begin, Cause, DataMessage, Outliers, Ready, Status


@dataclass(slots=True)
class RoundOutcome:
    """How a round ended on this member."""

    answer: Ready | Abort  # what we tell anyone who asks later
    committed: bool = False
    unknown: bool = False  # cut off: others may have committed
    suspects: list[str] = field(default_factory=list)  # peers that we saw stall it


def moves_data(begin: Begin) -> bool:
    """False for a group of one, or one whose weights are all zero."""
    return len(begin.members) > 1 and any(member.weight > 0 for member in begin.members)


def check_plan(begin: Begin) -> None:
    """Raise `Malformed` if no honest host could have made this plan."""
    members = begin.members
    if len({member.peer for member in members}) != len(members):
        raise Malformed("a group with a peer in it twice")
    if any(member.mode is Mode.AUX and member.weight for member in members):
        raise Malformed("an auxiliary member with a weight")
    if any(member.norm_ratio and member.weight for member in members):
        raise Malformed("a member that is left out, and has a weight")
    if moves_data(begin) and not 0.99 < sum(member.share for member in members) < 1.01:
        raise Malformed("shares that do not add up to one")
    if begin.chunk_elements & (begin.chunk_elements - 1):
        raise Malformed("a chunk size that is no power of two")
    if begin.window > 3 and begin.window * begin.chunk_elements > limits.MAX_WINDOW_BYTES:
        raise Malformed("a window over the limit")


class Round:
    def __init__(
        self, ctx: Context, begin: Begin, on_ended: Callable[[Round, RoundOutcome], None]
    ) -> None:
        self._ctx = ctx
        self._on_ended = on_ended
        self.begin = begin
        self.id = begin.round
        self.peers = [member.peer for member in begin.members]
        self.rank_of = {peer: rank for rank, peer in enumerate(self.peers)}
        self.me = self.rank_of[ctx.me]
        self._others = [rank for rank in range(len(self.peers)) if rank != self.me]
        self.exchange: Exchange | None = None
        self.commit = Commit(len(self.peers), self.me)
        self.held = False
        self.over = False
        self.began_at = self.held_at = ctx.real
        self.outliers: Outliers = ()
        self.slowest: int | None = None  # the last to hold the result, as the leader saw it
        self._holders: set[int] = set()
        self._recovering = False
        self._started = ctx.now
        self._heard = [ctx.now] * len(self.peers)
        self._next_beat = ctx.now + ctx.beat
        self._backlog: list[tuple[int, Message, Payload]] = []  # data that came before `Prepared`

    def start(self) -> None:
        ctx = self._ctx
        ctx.watch(self, self.peers)
        ctx.wake(self._next_beat)
        for rank in self._others:
            if (dead := ctx.view.dead.get(self.peers[rank])) is not None:
                dead.retry_at = min(dead.retry_at, ctx.now)  # the host has just heard from it
                self.on_peer_lost(rank, dead.death.reason)
                return
        if moves_data(self.begin):
            ctx.emit(Prepare(self.begin))
        else:
            self._hold()

    # Messages and finished work

    def on_message(self, rank: int, message: Message, payload: Payload) -> None:
        self._heard[rank] = self._ctx.now
        if isinstance(message, DataMessage):
            self._on_data(rank, message, payload)
        elif isinstance(message, Status):
            if message.held and self.me == 0:
                self._on_holder(rank, message.outliers)
        elif isinstance(message, Ready):
            self._on_ready(rank, message)
        elif isinstance(message, Abort):
            self._on_abort(rank, message)

    def _on_data(self, rank: int, message: DataMessage, payload: Payload) -> None:
        if self.exchange is None:
            if len(self._backlog) >= self.begin.window * len(self.peers):
                raise Malformed("more chunks than the sender's credit")
            self._backlog.append((rank, message, payload))
        else:
            self.exchange.on_data(rank, message, payload)
            self._hold_if_done()

    def on_work(self, event: Prepared | Encoded | Reduced | Staged | WorkFailed) -> None:
        exchange = self.exchange
        if isinstance(event, WorkFailed):
            self._on_work_failed(event)
            return
        if isinstance(event, Prepared):
            exchange = self._on_prepared(event)
        elif exchange is None:
            return
        elif isinstance(event, Encoded):
            exchange.on_encoded(event)
        elif isinstance(event, Reduced):
            exchange.on_reduced(event)
        else:
            exchange.on_staged()
        self._hold_if_done()

    def _hold_if_done(self) -> None:
        if self.exchange is not None and self.exchange.done and not self.held and not self.over:
            self._hold()

    def _on_prepared(self, event: Prepared) -> Exchange:
        kind = AllGather if self.begin.all_gather else ScatterReduce
        exchange = self.exchange = kind(self._ctx, self.begin, self.me, event.sizes)
        if self.begin.bulk and self._ctx.view.me.address is None:
            for rank in exchange.partners:
                self._ctx.emit(Connect(self.peers[rank], Lane.BULK))
        exchange.start()
        backlog, self._backlog = self._backlog, []
        for rank, message, payload in backlog:
            try:
                self.on_message(rank, message, payload)
            except Malformed:
                self._ctx.counters["malformed"] += 1
        return exchange

    def _on_work_failed(self, event: WorkFailed) -> None:
        if event.cause == "local" or self.exchange is None:
            self.abort("left", self.me, f"failed: {event.reason}")
        elif event.contributor is None:
            self.abort("garbled", self.exchange.owner(event.chunk), f"sent {event.reason}")
        else:
            rank = self.exchange.contributors[event.contributor]
            self.abort(event.cause, rank, f"sent {event.reason}", event.chunk)

    # The commit

    def _hold(self) -> None:
        self.held, self.held_at = True, self._ctx.real
        if self.me == 0:
            self._on_holder(0, self._own_outliers())
        else:
            self._send([0], self._report())

    def _own_outliers(self) -> Outliers:
        return tuple(self.exchange.outliers.items()) if self.exchange is not None else ()

    def _on_holder(self, rank: int, outliers: Outliers) -> None:
        """On the leader: a member holds the result. Once all do, the leader is ready."""
        if rank in self._holders:
            return
        self._holders.add(rank)
        if outliers:
            worst = sorted((*self.outliers, *outliers))
            self.outliers = tuple({s: factor for s, factor in worst if s < len(self.peers)}.items())
        if self.everyone_holds():
            self.slowest = rank
            self.commit.become_ready()
            self._send(self._others, self._report())
            self._try_commit()

    def everyone_holds(self) -> bool:
        return len(self._holders) == len(self.peers)

    def _on_ready(self, rank: int, message: Ready) -> None:
        if not self.held:
            raise Malformed("a call to commit a result that we never reported")
        commit = self.commit
        commit.merge(message.table)
        if not commit.ready:
            commit.become_ready()
            self.outliers = tuple(pair for pair in message.outliers if pair[0] < len(self.peers))
            self._send([0], self._report())
        if commit.troubled or (rank != 0 and self.me != 0):
            self._recover()
        self._try_commit()

    def _recover(self) -> None:
        """Stop relying on the leader: talk to every member, and expect to hear from each."""
        if not self._recovering:
            self._recovering = True
            for rank in self._others:
                if rank != 0 and self.me != 0:
                    self._heard[rank] = self._ctx.now
            self._send(self._others, self._report())

    def _try_commit(self) -> None:
        commit = self.commit
        if self.over or not commit.decided():
            return
        lost = (self._ctx.view.dead.get(self.peers[rank]) for rank in self._others)
        # If we dropped everyone only for silence, we may be the one cut off, and they may have
        # aborted. So we commit alone only if they have certainly died.
        if commit.alone and not commit.unanimous and not all(d and d.certain for d in lost):
            self.give_up()
            return
        answer = Ready(self.id, commit.table(), self.outliers, final=True)
        # Of two members, the follower has already decided: it saw both of them ready.
        if self._recovering or (self.me == 0 and len(self.peers) > 2):
            self._send(self._others, answer)
        self._end(RoundOutcome(answer, committed=True))

    def _report(self) -> Message:
        """Our present state, as the message that tells it."""
        if self.commit.ready:
            return Ready(self.id, self.commit.table(), self.outliers)
        return Status(self.id, self.held, self._own_outliers() if self.held else ())

    # Failures

    def abort(self, cause: Cause, rank: int | None, reason: str, chunk: int = 0) -> None:
        """End the round for everyone. Only a member that is not ready may do so."""
        assert not self.commit.ready
        answer = Abort(self.id, cause, rank, reason[: limits.MAX_TEXT], chunk)
        self._send(self._others, answer)
        outcome = RoundOutcome(answer, unknown=self.held and cause != "left" and self._cut_off())
        if cause == "stalled":
            outcome.suspects = self._suspects()
        if cause in ("stalled", "garbled") and rank is not None and rank != self.me:
            outcome.suspects.append(self.peers[rank])
        self._end(outcome)

    def give_up(self) -> None:
        """Leave with an unknown outcome. We are ready, so the others may still commit."""
        # Drop everyone first, or the others would wait for ever for a member that we had kept.
        for rank in self._others:
            self.commit.drop(rank)
        answer = Ready(self.id, self.commit.table(), self.outliers, final=True)
        self._send(self._others, answer)
        self._end(RoundOutcome(answer, unknown=True))

    def _on_abort(self, rank: int, message: Abort) -> None:
        if message.rank is not None and message.rank >= len(self.peers):
            raise Malformed("an abort that names no member")
        # The sender does not know this round. If we are ready, it once held the result, so it has
        # forgotten the outcome and has not aborted.
        if message.cause == "unknown" and message.rank is None:
            if self.commit.ready:
                self._drop(rank)
                return
            message = replace(message, rank=rank)  # when we pass it on, it is a real abort
        if self.commit.heeds_abort(rank):
            if self.commit.ready or (self.me == 0 and rank != message.rank):
                self._send([other for other in self._others if other != rank], message)
            suspects = self._suspects() if message.cause == "stalled" else []
            self._end(RoundOutcome(message, suspects=suspects))

    def on_peer_lost(self, rank: int, reason: str) -> None:
        if self.commit.ready:
            self._drop(rank)
        else:
            self.abort("died", rank, f"is gone: {reason}")

    def on_link_down(self, rank: int, lane: Lane, reason: str) -> None:
        if not self.held and (lane is Lane.BULK) == self.begin.bulk and moves_data(self.begin):
            self.abort("link", rank, f"lost its connection: {reason}")
        elif lane is Lane.CONTROL:  # say it again soon, but not in a loop with a failing dial
            self._next_beat = min(self._next_beat, self._ctx.now + self._ctx.beat / 20)
            self._ctx.wake(self._next_beat)

    def _drop(self, rank: int) -> None:
        if self.commit.listens_to(rank):
            self.commit.drop(rank)
            if self._recovering:
                self._send(self._others, self._report())
            self._recover()
            self._try_commit()

    def tick(self) -> None:
        ctx = self._ctx
        talking_to = self._others if self.me == 0 or self._recovering else [0]
        for rank in talking_to:
            if self.commit.listens_to(rank) and ctx.due(self._heard[rank] + ctx.peer_timeout):
                if self.commit.ready:
                    self._drop(rank)
                else:
                    self.abort("stalled", rank, f"was silent for {ctx.peer_timeout:g} s")
                if self.over:
                    return
        if ctx.due(self._next_beat):
            self._next_beat = ctx.now + ctx.beat
            ctx.wake(self._next_beat)
            self._send(talking_to, self._report())
        if self.held:
            return
        if (partner := self._unreachable_partner(talking_to)) is not None:
            self.abort("link", partner, f"cannot be reached from {ctx.view.label(ctx.me)}")
        else:
            self._check_progress()

    def _unreachable_partner(self, talking_to: list[int]) -> int | None:
        """A member that we are waiting for, over a link that is known to be down."""
        ctx, exchange = self._ctx, self.exchange
        if not ctx.view.unreachable:
            return None
        for rank in [*talking_to, *(exchange.owed() | exchange.awaited() if exchange else ())]:
            # Data that still arrives outranks a late `Pong`. The beat also paces the attempts
            # of a group that cannot do without this link.
            if self.peers[rank] in ctx.view.unreachable and ctx.due(self._heard[rank] + ctx.beat):
                return rank
        return None

    @property
    def _allowance(self) -> float:
        """Seconds that a member may take for one chunk before it counts as stalled."""
        return self._ctx.peer_timeout + 4 * self.begin.chunk_seconds

    def _check_progress(self) -> None:
        """Abort if data has stopped, and name the member most likely to be the cause.

        A contributor depends on nobody, so it is blamed first. A reducer may be waiting for a
        contributor, so it gets twice the time. This peer blames itself last.
        """
        ctx, exchange, allowance = self._ctx, self.exchange, self._allowance
        if exchange is not None:
            for patience, waits in ((1, exchange.owed()), (2, exchange.awaited())):
                for rank, since in waits.items():
                    if ctx.due(since + patience * allowance):
                        reason = f"moved no data for {patience * allowance:.3g} s"
                        self.abort("stalled", rank, reason)
                        return
        if ctx.due((exchange.progress_at if exchange else self._started) + 3 * allowance):
            self.abort("stalled", self.me, f"made no progress for {3 * allowance:.3g} s")

    def _suspects(self) -> list[str]:
        """The members that have kept us waiting too. The host leaves out the most suspected."""
        if self.exchange is None or self.held:
            return []
        now, allowance = self._ctx.now, self._allowance
        late = [s for s, since in self.exchange.owed().items() if now - since > allowance / 2]
        late += [s for s, since in self.exchange.awaited().items() if now - since > 1.5 * allowance]
        return [self.peers[rank] for rank in late]

    def _cut_off(self) -> bool:
        """Whether all other members went silent on us, so that they may be going on without us."""
        ctx, view = self._ctx, self._ctx.view
        for rank in self._others:
            dead = view.dead.get(self.peers[rank])
            if dead is None:
                if ctx.now - view.silent_since(self.peers[rank]) < ctx.peer_timeout / 2:
                    return False
            elif dead.certain:
                return False
        return True

    def _send(self, ranks: list[int], message: Message) -> None:
        for rank in ranks:
            if self.peers[rank] not in self._ctx.view.dead:
                self._ctx.send(self.peers[rank], message)

    def _end(self, outcome: RoundOutcome) -> None:
        self.over = True
        self._ctx.watch(self, ())
        if not outcome.committed:
            self._ctx.emit(Abandon(self.id, retire_staging=self.held))
        self._on_ended(self, outcome)

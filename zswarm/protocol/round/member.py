"""One member's course through a round: moving data, holding the result, ready, ended."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from zswarm.protocol.machine import Context
from zswarm.protocol.round.commit import Commit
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
from zswarm.wire.rounds import Abort, Begin, Cause, Chunk, Outliers, Ready, Result, Status


@dataclass(slots=True)
class RoundOutcome:
    answer: Ready | Abort  # what we tell anyone who asks later
    committed: bool = False
    unknown: bool = False  # cut off: others may have committed
    suspects: list[str] = field(default_factory=list)  # by our own evidence


def moves_data(begin: Begin) -> bool:
    return len(begin.seats) > 1 and any(seat.weight > 0 for seat in begin.seats)


def check_plan(begin: Begin) -> None:
    seats = begin.seats
    if len({seat.peer for seat in seats}) != len(seats):
        raise Malformed("a group with a peer in it twice")
    if any((s.mode is Mode.AUX and s.weight) or (s.mode is Mode.CLIENT and s.share) for s in seats):
        raise Malformed("a seat that does not fit its mode")
    if moves_data(begin) and not 0.99 < sum(seat.share for seat in seats) < 1.01:
        raise Malformed("shares that do not add up to one")
    if begin.chunk_elements & (begin.chunk_elements - 1):
        raise Malformed("a chunk size that is no power of two")
    if begin.window > 3 and begin.window * begin.chunk_elements > limits.MAX_WINDOW_BYTES:
        raise Malformed("a window over the limit")


class Round:
    def __init__(
        self, ctx: Context, begin: Begin, ended: Callable[[Round, RoundOutcome], None]
    ) -> None:
        self._ctx = ctx
        self._ended = ended
        self.begin = begin
        self.id = begin.round
        self.peers = [seat.peer for seat in begin.seats]
        self.seat_of = {peer: seat for seat, peer in enumerate(self.peers)}
        self.me = self.seat_of[ctx.me]
        self._others = [seat for seat in range(len(self.peers)) if seat != self.me]
        self.scatter: ScatterReduce | None = None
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
        for seat in self._others:
            if (grave := ctx.view.dead.get(self.peers[seat])) is not None:
                grave.retry_at = min(grave.retry_at, ctx.now)  # the host has just heard from it
                self.on_peer_lost(seat, grave.death.reason)
                return
        if moves_data(self.begin):
            ctx.emit(Prepare(self.begin))
        else:
            self._hold()

    # Messages and finished work

    def on_message(self, seat: int, message: Message, payload: Payload) -> None:
        self._heard[seat] = self._ctx.now
        if isinstance(message, Chunk | Result):
            self._on_data(seat, message, payload)
        elif isinstance(message, Status):
            if message.held and self.me == 0:
                self._on_holder(seat, message.outliers)
        elif isinstance(message, Ready):
            self._on_ready(seat, message)
        elif isinstance(message, Abort):
            self._on_abort(seat, message)

    def _on_data(self, seat: int, message: Chunk | Result, payload: Payload) -> None:
        if self.scatter is None:
            if len(self._backlog) >= self.begin.window * len(self.peers):
                raise Malformed("more chunks than the sender's credit")
            self._backlog.append((seat, message, payload))
        elif isinstance(message, Chunk):
            self.scatter.on_chunk(seat, message, payload)
        else:
            self.scatter.on_result(seat, message, payload)

    def on_work(self, event: Prepared | Encoded | Reduced | Staged | WorkFailed) -> None:
        scatter = self.scatter
        if isinstance(event, WorkFailed):
            self._on_work_failed(event)
            return
        if isinstance(event, Prepared):
            scatter = self._on_prepared(event)
        elif scatter is None:
            return
        elif isinstance(event, Encoded):
            scatter.on_encoded(event)
        elif isinstance(event, Reduced):
            scatter.on_reduced(event)
        else:
            scatter.on_staged()
        if scatter.done and not self.held:
            self._hold()

    def _on_prepared(self, event: Prepared) -> ScatterReduce:
        scatter = self.scatter = ScatterReduce(self._ctx, self.begin, self.me, event.sizes)
        if self.begin.bulk and self._ctx.view.me.address is None:
            for seat in scatter.partners:
                self._ctx.emit(Connect(self.peers[seat], Lane.BULK))
        scatter.start()
        backlog, self._backlog = self._backlog, []
        for seat, message, payload in backlog:
            try:
                self.on_message(seat, message, payload)
            except Malformed:
                self._ctx.counters["malformed"] += 1
        return scatter

    def _on_work_failed(self, event: WorkFailed) -> None:
        if event.cause == "local" or self.scatter is None:
            self.abort("left", self.me, f"failed: {event.reason}")
        elif event.contributor is None:
            self.abort("garbled", self.scatter.owner(event.chunk), f"sent {event.reason}")
        else:
            seat = self.scatter.contributors[event.contributor]
            self.abort(event.cause, seat, f"sent {event.reason}", event.chunk)

    # The commit

    def _hold(self) -> None:
        self.held, self.held_at = True, self._ctx.real
        if self.me == 0:
            self._on_holder(0, self._own_outliers())
        else:
            self._send([0], self._report())

    def _own_outliers(self) -> Outliers:
        return tuple(self.scatter.outliers.items()) if self.scatter is not None else ()

    def _on_holder(self, seat: int, outliers: Outliers) -> None:
        if seat in self._holders:
            return
        self._holders.add(seat)
        if outliers:
            worst = sorted((*self.outliers, *outliers))
            self.outliers = tuple({s: factor for s, factor in worst if s < len(self.peers)}.items())
        if self.everyone_holds():
            self.slowest = seat
            self.commit.become_ready()
            self._send(self._others, self._report())
            self._try_commit()

    def everyone_holds(self) -> bool:
        return len(self._holders) == len(self.peers)

    def _on_ready(self, seat: int, message: Ready) -> None:
        if not self.held:
            raise Malformed("a call to commit a result that we never reported")
        commit = self.commit
        commit.merge(message.table)
        if not commit.ready:
            commit.become_ready()
            self.outliers = tuple(pair for pair in message.outliers if pair[0] < len(self.peers))
            self._send([0], self._report())
        if commit.troubled or (seat != 0 and self.me != 0):
            self._recover()
        self._try_commit()

    def _recover(self) -> None:
        """From now on we talk to everyone, and expect to hear from everyone."""
        if not self._recovering:
            self._recovering = True
            for seat in self._others:
                if seat != 0 and self.me != 0:
                    self._heard[seat] = self._ctx.now
            self._send(self._others, self._report())

    def _try_commit(self) -> None:
        commit = self.commit
        if self.over or not commit.decided():
            return
        dead = self._ctx.view.dead
        lost = (dead.get(self.peers[seat]) for seat in self._others)
        if commit.alone and not commit.unanimous and not all(g and g.certain for g in lost):
            self.give_up()
            return
        answer = Ready(self.id, commit.table(), self.outliers, final=True)
        if self._recovering or (self.me == 0 and len(self.peers) > 2):
            self._send(self._others, answer)
        self._end(RoundOutcome(answer, committed=True))

    def _report(self) -> Message:
        if self.commit.ready:
            return Ready(self.id, self.commit.table(), self.outliers)
        return Status(self.id, self.held, self._own_outliers() if self.held else ())

    # Failures

    def abort(self, cause: Cause, seat: int | None, reason: str, chunk: int = 0) -> None:
        """End the round for everyone. Only a member that is not ready may do so."""
        assert not self.commit.ready
        answer = Abort(self.id, cause, seat, reason[: limits.MAX_TEXT], chunk)
        self._send(self._others, answer)
        ending = RoundOutcome(answer, unknown=self.held and cause != "left" and self._cut_off())
        if cause == "stalled":
            ending.suspects = self._suspects()
        if cause in ("stalled", "garbled") and seat is not None and seat != self.me:
            ending.suspects.append(self.peers[seat])
        self._end(ending)

    def give_up(self) -> None:
        """Stop waiting, though we are ready and so cannot stop the others from committing."""
        for seat in self._others:  # or they would wait for ever for whoever we had not dropped
            self.commit.drop(seat)
        answer = Ready(self.id, self.commit.table(), self.outliers, final=True)
        self._send(self._others, answer)
        self._end(RoundOutcome(answer, unknown=True))

    def _on_abort(self, seat: int, message: Abort) -> None:
        if message.seat is not None and message.seat >= len(self.peers):
            raise Malformed("an abort that names no member")
        if message.cause == "unknown" and message.seat is None:
            if self.commit.ready:
                self._drop(seat)  # it held the result, so it has forgotten an outcome, not aborted
                return
            message = replace(message, seat=seat)  # when we pass it on, it is a real abort
        if self.commit.heeds_abort(seat):
            if self.commit.ready or (self.me == 0 and seat != message.seat):
                self._send([other for other in self._others if other != seat], message)
            suspects = self._suspects() if message.cause == "stalled" else []
            self._end(RoundOutcome(message, suspects=suspects))

    def on_peer_lost(self, seat: int, reason: str) -> None:
        if self.commit.ready:
            self._drop(seat)
        else:
            self.abort("died", seat, f"is gone: {reason}")

    def on_link_down(self, seat: int, lane: Lane, reason: str) -> None:
        if not self.held and (lane is Lane.BULK) == self.begin.bulk and moves_data(self.begin):
            self.abort("link", seat, f"lost its connection: {reason}")
        elif lane is Lane.CONTROL:  # say it again soon, but not in a loop with a failing dial
            self._next_beat = min(self._next_beat, self._ctx.now + self._ctx.beat / 20)
            self._ctx.wake(self._next_beat)

    def _drop(self, seat: int) -> None:
        if self.commit.listens_to(seat):
            self.commit.drop(seat)
            if self._recovering:
                self._send(self._others, self._report())
            self._recover()
            self._try_commit()

    def tick(self) -> None:
        ctx = self._ctx
        talking_to = self._others if self.me == 0 or self._recovering else [0]
        for seat in talking_to:
            if self.commit.listens_to(seat) and ctx.due(self._heard[seat] + ctx.peer_timeout):
                if self.commit.ready:
                    self._drop(seat)
                else:
                    self.abort("stalled", seat, f"was silent for {ctx.peer_timeout:g} s")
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
        ctx, scatter = self._ctx, self.scatter
        if not ctx.view.unreachable:
            return None
        for seat in [*talking_to, *(scatter.owed() | scatter.awaited() if scatter else ())]:
            # Data that still arrives outranks a late `Pong`. The beat also paces the attempts
            # of a group that cannot do without this link.
            if self.peers[seat] in ctx.view.unreachable and ctx.due(self._heard[seat] + ctx.beat):
                return seat
        return None

    @property
    def _allowance(self) -> float:
        return self._ctx.peer_timeout + 4 * self.begin.chunk_seconds

    def _check_progress(self) -> None:
        """Blame goes first to who depends on nobody, so that it lands on the cause."""
        ctx, scatter, allowance = self._ctx, self.scatter, self._allowance
        if scatter is not None:
            for patience, waits in ((1, scatter.owed()), (2, scatter.awaited())):
                for seat, since in waits.items():
                    if ctx.due(since + patience * allowance):
                        reason = f"moved no data for {patience * allowance:.3g} s"
                        self.abort("stalled", seat, reason)
                        return
        if ctx.due((scatter.progress_at if scatter else self._started) + 3 * allowance):
            self.abort("stalled", self.me, f"made no progress for {3 * allowance:.3g} s")

    def _suspects(self) -> list[str]:
        """Whoever had kept us waiting too. The next group leaves out the one that most suspect."""
        if self.scatter is None or self.held:
            return []
        now, allowance = self._ctx.now, self._allowance
        late = [s for s, since in self.scatter.owed().items() if now - since > allowance / 2]
        late += [s for s, since in self.scatter.awaited().items() if now - since > 1.5 * allowance]
        return [self.peers[seat] for seat in late]

    def _cut_off(self) -> bool:
        ctx, view = self._ctx, self._ctx.view
        for seat in self._others:
            grave = view.dead.get(self.peers[seat])
            if grave is None:
                if ctx.now - view.silent_since(self.peers[seat]) < ctx.peer_timeout / 2:
                    return False
            elif grave.certain:
                return False
        return True

    def _send(self, seats: list[int], message: Message) -> None:
        for seat in seats:
            if self.peers[seat] not in self._ctx.view.dead:
                self._ctx.send(self.peers[seat], message)

    def _end(self, ending: RoundOutcome) -> None:
        self.over = True
        self._ctx.watch(self, ())
        if not ending.committed:
            self._ctx.emit(Abandon(self.id, retire_staging=self.held))
        self._ended(self, ending)

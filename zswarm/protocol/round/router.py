"""Hands each message of a round to that round, also before it begins here and after it ends.

not begun   Other members may get `Begin` before we do. While a step of ours is seeking, their
            messages are kept for up to `peer_timeout`. Otherwise we answer `Abort("unknown")`.
active      Messages and finished work go to the `Round`.
ended       A member that still asks is told the outcome. The last 1,024 are kept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_args

from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.round.member import Round, RoundOutcome
from zswarm.protocol.round.work import Encoded, Prepared, Reduced, Staged, WorkFailed
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.link import Lane
from zswarm.wire.rounds import Abort, Begin, DataMessage, Ready, Status

_OUTCOMES = 1024
_EARLY_MESSAGES = 8192

RoundMessage = DataMessage | Status | Ready | Abort


class RoundRouter(StateMachine):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.active: dict[str, Round] = {}
        self.outcomes: dict[str, Ready | Abort] = {}
        self.expecting: Callable[[], bool] = lambda: False  # whether a `Begin` may be on its way
        # For rounds not begun here: when it came, sender, message, payload, bytes.
        self._early: list[tuple[float, str, RoundMessage, Payload, int]] = []
        self._early_bytes = 0
        self.messages = dict.fromkeys(get_args(RoundMessage), self._on_message)
        self.commands = dict.fromkeys(
            (Prepared, Encoded, Reduced, Staged, WorkFailed), self._on_work
        )

    def create(self, begin: Begin, on_ended: Callable[[Round, RoundOutcome], None]) -> Round:
        """Make a round. Nothing happens in it until `start`."""

        def record(round_: Round, outcome: RoundOutcome) -> None:
            # Before `on_ended`, which may begin the step's next round.
            del self.active[round_.id]
            self._keep(outcome.answer)
            on_ended(round_, outcome)

        round_ = self.active[begin.round] = Round(self.ctx, begin, record)
        return round_

    def start(self, round_: Round) -> None:
        """Start a round, and hand it the messages that came early."""
        round_.start()
        if self._early:
            ours = [entry for entry in self._early if entry[2].round == round_.id]
            self._keep_early([entry for entry in self._early if entry[2].round != round_.id])
            for _, sender, message, payload, _ in ours:
                try:
                    self._on_message(sender, message, payload)
                except Malformed:
                    self.ctx.counters["malformed"] += 1

    def decline(self, begin: Begin, abort: Abort) -> None:
        """Abort a round that began after we had stopped waiting, so that its members regroup."""
        self._keep(abort)
        for member in begin.members:
            if member.peer != self.ctx.me and member.peer in self.ctx.view.live:
                self.ctx.send(member.peer, abort)

    def tick(self) -> None:
        for round_ in list(self.active.values()):
            if not round_.over:
                round_.tick()
        if self._early:
            old = self.ctx.now - self.ctx.peer_timeout
            self._keep_early([e for e in self._early if e[0] > old and self.expecting()])

    def peer_lost(self, peer: str, reason: str) -> None:
        for round_ in list(self.active.values()):
            if peer in round_.rank_of and not round_.over:
                round_.on_peer_lost(round_.rank_of[peer], reason)

    def view_changed(self) -> None:
        if self.active and self.ctx.view.unreachable:
            self.ctx.wake(self.ctx.now)  # a round may be waiting for one of them

    def link_down(self, peer: str, lane: Lane, reason: str) -> None:
        for round_ in list(self.active.values()):
            if peer in round_.rank_of and not round_.over:
                round_.on_link_down(round_.rank_of[peer], lane, reason)

    def _on_work(self, event: Any) -> None:
        if (round_ := self.active.get(event.round)) is not None:
            round_.on_work(event)

    def _on_message(self, sender: str, message: RoundMessage, payload: Payload) -> None:
        round_ = self.active.get(message.round)
        if round_ is not None:
            rank = round_.rank_of.get(sender)
            if rank is None:
                raise Malformed("a message for a round that its sender is not in")
            round_.on_message(rank, message, payload)
            return
        outcome = self.outcomes.get(message.round)
        asks = isinstance(message, Status) or (isinstance(message, Ready) and not message.final)
        if outcome is not None:
            if asks and not (isinstance(message, Ready) and _settles(message, outcome)):
                self.ctx.send(sender, outcome)
        elif self.expecting() and not isinstance(message, Ready) and self._is_new(sender, message):
            size = 0 if payload is None else getattr(payload, "nbytes", None) or len(payload)
            room = limits.MAX_WINDOW_BYTES - self._early_bytes
            if size <= room and len(self._early) < _EARLY_MESSAGES:
                self._early.append((self.ctx.now, sender, message, payload, size))
                self._early_bytes += size
        elif asks:
            self.ctx.send(sender, Abort(message.round, "unknown", None, "missed its start"))

    def _is_new(self, sender: str, message: RoundMessage) -> bool:
        """False for a repeated `Status`: a beat has passed, so our `Begin` is not coming."""
        return not isinstance(message, Status) or all(
            entry[1:3] != (sender, message) for entry in self._early
        )

    def _keep_early(self, entries: list[tuple[float, str, RoundMessage, Payload, int]]) -> None:
        self._early = entries
        self._early_bytes = sum(entry[4] for entry in entries)

    def _keep(self, answer: Ready | Abort) -> None:
        self.outcomes[answer.round] = answer
        if len(self.outcomes) > _OUTCOMES:
            del self.outcomes[next(iter(self.outcomes))]


def _settles(message: Ready, outcome: Ready | Abort) -> bool:
    """Whether the sender already knows all that our answer would tell it."""
    return isinstance(outcome, Ready) and set(message.table) >= set(outcome.table)

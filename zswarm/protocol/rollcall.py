"""Exchanges current cards with chosen peers, for decisions that cannot wait for gossip.

A roll call is pending until every peer has replied or died, or its deadline has passed. Until then
`RollCall` is repeated every beat to those that have not replied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.membership import Membership
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.gossip import RollCall, RollCallReply


@dataclass(slots=True)
class PendingRollCall:
    number: int
    waiting: dict[str, None]  # an ordered set, so that one seed gives one history
    deadline: float
    repeat_at: float
    done: Callable[[], None]


class RollCalls(StateMachine):
    def __init__(self, ctx: Context, membership: Membership) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._calls: dict[int, PendingRollCall] = {}
        self._serial = 0
        self.messages = {RollCall: self._on_call, RollCallReply: self._on_reply}

    def start(
        self, peers: Iterable[str], seconds: float, done: Callable[[], None]
    ) -> PendingRollCall:
        """Call `done` once these peers have answered or died, or `seconds` have passed."""
        ctx = self.ctx
        self._serial += 1
        call = PendingRollCall(self._serial, dict.fromkeys(peers), ctx.now + seconds, ctx.now, done)
        self._calls[call.number] = call
        ctx.watch((self, call.number), call.waiting)
        self._advance(call)
        return call

    def cancel(self, call: PendingRollCall) -> None:
        self._calls.pop(call.number, None)
        self.ctx.watch((self, call.number), ())

    def tick(self) -> None:
        for call in list(self._calls.values()):
            self._advance(call)

    def peer_lost(self, peer: str, reason: str) -> None:
        for call in list(self._calls.values()):
            call.waiting.pop(peer, None)
            self._advance(call)

    def _advance(self, call: PendingRollCall) -> None:
        ctx = self.ctx
        if call.number not in self._calls:
            return
        if not call.waiting or ctx.due(call.deadline):
            self.cancel(call)
            call.done()
        elif ctx.due(call.repeat_at):
            call.repeat_at = ctx.now + ctx.beat
            for peer in call.waiting:
                ctx.send(peer, RollCall(call.number, ctx.view.me))

    def _learn_card(self, sender: str, message: RollCall | RollCallReply) -> None:
        if message.card.id != sender:
            raise Malformed("a roll call with another peer's card")
        self._membership.learn(message.card)

    def _on_call(self, sender: str, message: RollCall, _: Payload) -> None:
        self._learn_card(sender, message)
        self.ctx.send(sender, RollCallReply(message.call, self.ctx.view.me))

    def _on_reply(self, sender: str, message: RollCallReply, _: Payload) -> None:
        self._learn_card(sender, message)
        if (call := self._calls.get(message.call)) is not None:
            call.waiting.pop(sender, None)
            self._advance(call)

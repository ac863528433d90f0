"""All the state machines of one peer, behind one `handle(event, now) -> actions`.

An event is a message or other news from the network, a command from a caller, the answer to some
arithmetic, or a `Tick`. Each goes to the one machine that registered its type. Deaths and changes
of the view then go to all machines.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zswarm.protocol.bootstrap import Bootstrap
from zswarm.protocol.direct_links import DirectLinks
from zswarm.protocol.failure_detector import FailureDetector
from zswarm.protocol.machine import CommandHandler, Context, MessageHandler, StateMachine
from zswarm.protocol.matchmaking.host import Host
from zswarm.protocol.membership import Membership
from zswarm.protocol.records import Records
from zswarm.protocol.rollcall import RollCalls
from zswarm.protocol.round.router import RoundRouter
from zswarm.protocol.rpc import Rpc
from zswarm.protocol.steps import Steps
from zswarm.protocol.transfer import Donor, Joiner
from zswarm.protocol.view import View
from zswarm.wire.base import Malformed, Message, Payload
from zswarm.wire.link import Lane, LinkDown, LinkUp, Received
from zswarm.wire.member import Member, Revocation


@dataclass(slots=True)
class Tick:
    """`wake_at` has come."""


@dataclass(slots=True)
class LeaveSwarm:
    """This peer is closing. Its last actions say so to the others."""


@dataclass(slots=True)
class ViewChanged:
    """A peer came or went, changed its card, or entered or left `view.unreachable`."""


class Peer:
    """One peer's protocols. Not thread-safe: the I/O thread or the simulator drives it.

    `card` describes this peer. `sign` and `verify` apply to cards. They and `verify_revocation` by
    default do nothing.
    """

    def __init__(
        self,
        card: Member,
        *,
        peer_timeout: float,
        rng: random.Random,
        now: float,
        sign: Callable[[Member], Member] = lambda card: card,
        verify: Callable[[Member], bool] = lambda card: True,
        verify_revocation: Callable[[Revocation], bool] = lambda revocation: True,
    ) -> None:
        self.view = View(sign(card))
        ctx = self.ctx = Context(self.view, peer_timeout, rng)
        # Protocol time starts late enough that "never heard" reads as "long ago".
        self._offset = now - 100 * peer_timeout
        ctx.real, ctx.now = now, now - self._offset
        ctx.wake_at = ctx.now
        self.records = Records(ctx)
        self.membership = Membership(ctx, self.records, sign, verify, verify_revocation)
        self.detector = FailureDetector(ctx, self.membership, self.records, self._on_disconnect)
        self.joining = Bootstrap(ctx, self.membership)
        self.direct_links = DirectLinks(ctx, self.membership)
        roll_calls = RollCalls(ctx, self.membership)
        self.rounds = RoundRouter(ctx)
        self.steps = Steps(ctx, self.membership, roll_calls, self.rounds)
        self.donor, self.joiner = Donor(ctx), Joiner(ctx)
        self._machines: list[StateMachine] = [
            self.records,
            self.membership,
            self.detector,
            self.joining,
            self.direct_links,  # before `Steps`, whose requests name the links under way
            roll_calls,
            self.rounds,
            self.steps,
            Host(ctx, self.membership, roll_calls),
            Rpc(ctx),
            self.donor,
            self.joiner,
        ]
        self._messages: dict[type, MessageHandler] = {}
        self._events: dict[type, CommandHandler] = {
            Received: self._on_received,
            LinkUp: self._on_link_up,
            LinkDown: self._on_link_down,
            Tick: self._on_tick,
            LeaveSwarm: self._on_leave,
        }
        for machine in self._machines:
            self._messages.update(machine.messages)
            self._events.update(machine.commands)
        self._seen_version = self.view.version
        self._left = False

    @property
    def wake_at(self) -> float:
        """When to hand in a `Tick`, on the caller's clock."""
        return self.ctx.wake_at + self._offset

    def advance(self, now: float) -> None:
        """Move both clocks to `now`, which is in seconds on the caller's clock."""
        ctx = self.ctx
        late = now - self._offset - max(ctx.wake_at, ctx.now)
        if late > ctx.beat / 4:  # we were stalled, and that time counts against nobody
            self._offset += late
            ctx.counters["stalls"] += 1
        ctx.real, ctx.now = now, now - self._offset

    def handle(self, event: object, now: float) -> list[Any]:
        """Process one event. The caller carries out the actions in order, and reads `wake_at`."""
        ctx = self.ctx
        self.advance(now)
        try:
            self._events[type(event)](event)
        except Malformed:
            ctx.counters["malformed"] += 1
        if ctx.to_self or self.view.version != self._seen_version:
            self._notify_machines()
        actions, ctx.actions = ctx.actions, []
        return actions

    def _notify_machines(self) -> None:
        """Tell the machines of deaths, then of the new view, then of messages to this peer itself.

        In this order no machine forms a group, or handles a message, with a dead peer in its state.
        """
        ctx, lost = self.ctx, self.membership.lost
        while not self._left:
            if lost:
                peer, reason = lost.pop(0)
                for machine in self._machines:
                    machine.peer_lost(peer, reason)
            elif self.view.version != self._seen_version:
                self._seen_version = self.view.version
                for machine in self._machines:
                    machine.view_changed()
                ctx.emit(ViewChanged())
            elif ctx.to_self:
                self._dispatch(ctx.me, *ctx.to_self.popleft())
            else:
                return

    def _dispatch(self, sender: str, message: Message, payload: Payload) -> None:
        try:
            self._messages[type(message)](sender, message, payload)
        except Malformed as error:
            self.ctx.counters["malformed"] += 1
            if self.ctx.counters["malformed"].bit_count() == 1:  # ever more rarely
                self.ctx.note(f"dropped a message from {self.view.label(sender)}: {error}")

    def _on_received(self, event: Received) -> None:
        view, sender = self.view, event.peer
        if sender == self.ctx.me:
            raise Malformed("a message in our own name")
        # Before the message is handled, so that its handler sees a live sender.
        if sender in view.dead:
            if view.dead[sender].member.member in view.revoked:
                return
            self.membership.revive(sender)
        view.heard[sender] = self.ctx.now
        self._dispatch(sender, event.message, event.payload)

    def _on_link_up(self, event: LinkUp) -> None:
        self.membership.learn(event.member)
        self.detector.link_made(event.member.id)

    def _on_link_down(self, event: LinkDown) -> None:
        # The detector goes first: if this proves a death, the others hear of that instead.
        self.detector.link_failed(event)
        if event.peer not in self.view.dead:
            for machine in self._machines:
                machine.link_down(event.peer, event.lane, event.reason)

    def _on_disconnect(self, peer: str) -> None:
        """The network reports no `LinkDown` for a `Disconnect`, but queued messages are lost."""
        for lane in Lane:
            for machine in self._machines:
                machine.link_down(peer, lane, "it cannot be reached from this peer")

    def _on_tick(self, _: Tick) -> None:
        self.ctx.wake_at = math.inf
        for machine in self._machines:
            machine.tick()

    def _on_leave(self, _: LeaveSwarm) -> None:
        self._left = True
        # In reverse, so that rounds and leases end before `Membership` says goodbye.
        for machine in reversed(self._machines):
            machine.leave()

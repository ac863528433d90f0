"""Decides when two clients try to open a direct link through their NATs.

Clients that have an averager's prefix in common want one. The lower id offers it. Towards each
other client, a peer is in one of these states:

    idle        A link is wanted and its pause is over, or an offer comes -> preparing.
    preparing   The network finds the outer address of a new port.
                We offer -> offered. We were made an offer -> we answer it, and are dialling.
    offered     `PunchOffer` is repeated. `PunchAnswer` -> dialling.
    dialling    Both dial at once. One connection comes about -> up.
    up          The peer is in `view.direct`, and bulk data takes the link.

The network has the deadlines. Its `DirectLinkDown` leads from any state to idle, where the pause
doubles with each failure. A new offer leads from any state to preparing, as its sender has lost
whatever there was. Meanwhile the relay carries everything.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.membership import Membership
from zswarm.wire import limits
from zswarm.wire.base import Payload
from zswarm.wire.link import DirectLinkDown, DirectLinkUp, PreparePunch, Punch, PunchPrepared
from zswarm.wire.punching import PunchAnswer, PunchOffer, PunchPort

_AWAITED_SECONDS = 1.5  # for which a group waits for a promising attempt, plus round trips
_ROUND_TRIPS = 12  # that an attempt takes: two greetings, the offer, the dial and the proofs
_LONGEST_PAUSE = 600.0
_STABLE_TIMEOUTS = 6  # a link that holds for so many `peer_timeout`s has its failures forgiven


class State(enum.Enum):
    IDLE = enum.auto()
    PREPARING = enum.auto()
    OFFERED = enum.auto()
    DIALLING = enum.auto()
    UP = enum.auto()


@dataclass(slots=True)
class TryDirectLink:
    """Event: offer this client a link once, although we share no prefix with it."""

    peer: str


@dataclass(slots=True)
class Pair:
    """This peer's dealings with one other client."""

    state: State = State.IDLE
    attempt: int = 0
    our_port: PunchPort | None = None
    their_offer: PunchPort | None = None  # None if it is we who offer
    due: float = 0.0  # idle: the end of the pause. Offered: the next repeat.
    awaited_until: float = 0.0  # the peer is in `view.punching` until then
    up_since: float = math.inf
    failures: int = 0
    promising: bool = True  # the last attempt, if there was one, gave a link
    problem: str = ""  # why the last attempt or link ended


class DirectLinks(StateMachine):
    def __init__(self, ctx: Context, membership: Membership) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._attempts = 0
        self._wanted: list[str] = []  # the clients to which it is for us to offer a link
        self.pairs: dict[str, Pair] = {}
        self.messages = {PunchOffer: self._on_offer, PunchAnswer: self._on_answer}
        self.commands = {
            TryDirectLink: self._on_try,
            PunchPrepared: self._on_prepared,
            DirectLinkUp: self._on_up,
            DirectLinkDown: self._on_down,
        }

    def view_changed(self) -> None:
        view = self.ctx.view
        if not view.me.punches:
            self._wanted = []
            return
        wanted: dict[str, None] = {}
        for offer in view.me.offers:
            clients = [peer for peer in view.offers[offer.prefix] if view.live[peer].punches]
            # Beyond that, groups change from round to round, and most links would lie unused.
            if len(clients) <= limits.MAX_PUNCHING_CLIENTS:
                wanted.update(dict.fromkeys(peer for peer in clients if peer > view.me.id))
        self._wanted = [peer for peer in wanted if peer not in view.unreachable]
        self._offer_where_due()

    def tick(self) -> None:
        ctx = self.ctx
        self._offer_where_due()
        for peer, pair in self.pairs.items():
            if pair.state is State.OFFERED and ctx.due(pair.due):
                self._send_offer(peer, pair)
            if peer in ctx.view.punching and ctx.due(pair.awaited_until):
                ctx.view.set_path(peer)

    def peer_lost(self, peer: str, reason: str) -> None:
        if self.pairs.pop(peer, None) is not None:
            self.ctx.view.set_path(peer)

    def _pair(self, peer: str) -> Pair | None:
        """None if we cannot have a link to this peer, or have too many."""
        view = self.ctx.view
        if peer not in view.live or not (view.me.punches and view.live[peer].punches):
            return None
        if peer not in self.pairs and len(self.pairs) < limits.MAX_DIRECT_LINKS:
            self.pairs[peer] = Pair()
        return self.pairs.get(peer)

    def _offer_where_due(self) -> None:
        for peer in self._wanted:
            pair = self._pair(peer)
            if pair is not None and pair.state is State.IDLE and self.ctx.due(pair.due):
                self._prepare(peer, pair, None)

    def _on_try(self, command: TryDirectLink) -> None:
        if (pair := self._pair(command.peer)) is not None and pair.state is State.IDLE:
            self._prepare(command.peer, pair, None)

    def _prepare(self, peer: str, pair: Pair, offer: PunchPort | None) -> None:
        ctx = self.ctx
        self._attempts += 1
        pair.state, pair.attempt, pair.up_since = State.PREPARING, self._attempts, math.inf
        pair.our_port, pair.their_offer = None, offer
        round_trip = max(ctx.view.round_trip.values(), default=0.0)
        pair.awaited_until = ctx.now + _AWAITED_SECONDS + _ROUND_TRIPS * round_trip
        ctx.wake(pair.awaited_until)
        ctx.view.set_path(peer, punching=pair.promising)
        ctx.emit(PreparePunch(peer, pair.attempt))

    def _on_prepared(self, event: PunchPrepared) -> None:
        if (pair := self._current(event.peer, event.attempt)) is None:
            return
        pair.our_port = event.port
        if pair.their_offer is None:
            pair.state = State.OFFERED
            self._send_offer(event.peer, pair)
        else:
            pair.state = State.DIALLING
            self.ctx.send(event.peer, PunchAnswer(pair.their_offer.nonce, pair.our_port))
            self.ctx.emit(Punch(event.peer, pair.their_offer, offerer=False))

    def _send_offer(self, peer: str, pair: Pair) -> None:
        assert pair.our_port is not None
        self.ctx.send(peer, PunchOffer(pair.our_port))
        pair.due = self.ctx.now + min(self.ctx.beat, _AWAITED_SECONDS) / 4
        self.ctx.wake(pair.due)

    def _on_offer(self, sender: str, offer: PunchOffer, _: Payload) -> None:
        if sender not in self.ctx.view.live:
            self._membership.sync(sender)  # its card has not come yet, and it will ask again
        if (pair := self._pair(sender)) is None:
            return
        if offer.port == pair.their_offer:
            if pair.state is State.DIALLING:
                assert pair.our_port is not None
                self.ctx.send(sender, PunchAnswer(offer.port.nonce, pair.our_port))
            return
        offering = pair.their_offer is None and pair.state in (State.PREPARING, State.OFFERED)
        if not (offering and self.ctx.me < sender):  # of two offers that cross, the lower id's wins
            self._prepare(sender, pair, offer.port)

    def _on_answer(self, sender: str, answer: PunchAnswer, _: Payload) -> None:
        pair = self.pairs.get(sender)
        if pair is None or pair.our_port is None:
            return
        if pair.state is State.OFFERED and pair.our_port.nonce == answer.offer:
            pair.state = State.DIALLING
            self.ctx.emit(Punch(sender, answer.port, offerer=True))

    def _on_up(self, event: DirectLinkUp) -> None:
        ctx = self.ctx
        if (pair := self._current(event.peer, event.attempt)) is not None:
            pair.state, pair.up_since, pair.promising, pair.problem = State.UP, ctx.now, True, ""
            ctx.view.set_path(event.peer, direct=True)
            ctx.note(f"there is a direct link to {ctx.view.label(event.peer)}")

    def _on_down(self, event: DirectLinkDown) -> None:
        ctx = self.ctx
        if (pair := self._current(event.peer, event.attempt)) is None:
            return
        if pair.promising:
            ctx.note(f"no direct link to {ctx.view.label(event.peer)}: {event.reason}")
        if ctx.now - pair.up_since >= _STABLE_TIMEOUTS * ctx.peer_timeout:
            pair.failures = 0
        # A link that breaks soon counts as a failure too, since each break may cost a round.
        pause = min(ctx.beat * (2 ** min(pair.failures, 20) - 1), _LONGEST_PAUSE)
        pair.state, pair.promising, pair.problem = State.IDLE, pair.state is State.UP, event.reason
        pair.failures, pair.due = pair.failures + 1, ctx.now + pause
        ctx.view.set_path(event.peer)
        self._offer_where_due()

    def _current(self, peer: str, attempt: int) -> Pair | None:
        """The pair, unless this attempt is over or has been replaced."""
        pair = self.pairs.get(peer)
        return pair if pair and pair.attempt == attempt and pair.state is not State.IDLE else None

"""Joins the swarm through the initial peers, and finds them again after they restart.

    state        what moves it
    greeting     The first initial peer answers: we publish our card, and ask for its member list.
                 With no initial peer but ourselves, we found a swarm and are joined at once.
    syncing      The member list has arrived -> joined, which emits `Joined`.
    joined       Final. An initial peer that is not in the view is greeted for ever, which heals
                 partitions and finds a restarted peer under its new id.

Which addresses our card announces is decided in `own_address.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.membership import Membership
from zswarm.protocol.own_address import OwnAddress, on_loopback
from zswarm.wire.link import (
    AddressesChanged,
    Connect,
    FirstDialled,
    Greet,
    Greeted,
    GreetFailed,
    Lane,
)

# The pause between two greetings of one address doubles, up to `peer_timeout` once joined.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE_WHILE_JOINING = 0.5


@dataclass(slots=True)
class JoinSwarm:
    """Event: join through these addresses. With none, found a swarm."""

    addresses: tuple[str, ...]
    dial_back: bool = False  # announce only those own addresses that the swarm can reach


@dataclass(slots=True)
class Joined:
    """Action: this peer is in the swarm, and has a member list. Emitted once."""

    unreachable: str = ""  # why this listener goes on as a client


@dataclass(slots=True)
class JoinDenied:
    """Action: every initial peer has turned down our secret, or our lack of one."""


@dataclass(slots=True)
class InitialPeer:
    """How the greetings of one initial address have gone."""

    reason: str = "no answer yet"  # for the error, should joining time out
    denied: bool = False
    peer: str | None = None  # who answered there last
    retry_at: float = math.inf  # infinite while a greeting is under way
    pause: float = _FIRST_PAUSE


class Bootstrap(StateMachine):
    """The machine that gets a peer into its swarm. `Peer` hands it its events."""

    def __init__(self, ctx: Context, membership: Membership) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._own_address = OwnAddress(ctx, membership)
        self._dial_back = False
        self.initial_peers: dict[str, InitialPeer] = {}  # by address
        self.joined = False
        membership.repaired = self._on_member_list
        self.commands = {
            JoinSwarm: self._on_join,
            Greeted: self._on_greeted,
            GreetFailed: self._on_greet_failed,
            FirstDialled: self._on_first_dialled,
            AddressesChanged: self._on_addresses_changed,
        }

    def tick(self) -> None:
        for address, initial in self.initial_peers.items():
            if initial.peer == self.ctx.me or (self.joined and initial.peer in self.ctx.view.live):
                continue
            if self.ctx.due(initial.retry_at):
                self._greet(address, initial)
        self._own_address.tick()

    def view_changed(self) -> None:
        ctx, view = self.ctx, self.ctx.view
        self._own_address.view_changed()
        # Other machines cannot dial a peer on loopback, so it holds a link to each of them.
        if on_loopback(view.me) and overlay.is_small(view):
            remote = [peer for peer in view.listeners if not on_loopback(view.live[peer])]
            ctx.watch(self, remote)
            for peer in remote:
                ctx.emit(Connect(peer, Lane.CONTROL))

    def _on_join(self, join: JoinSwarm) -> None:
        self._dial_back = join.dial_back
        for address in join.addresses:
            if address not in self.initial_peers:
                self._greet(address, self.initial_peers.setdefault(address, InitialPeer()))
        if not self.initial_peers:
            self._found_swarm()

    def _on_first_dialled(self, event: FirstDialled) -> None:
        """A founder had nobody to dial it back, so it only guessed. Its first caller knows."""
        if self.joined and not self.initial_peers:
            self._own_address.prefer(event.address)

    def _on_addresses_changed(self, event: AddressesChanged) -> None:
        self._own_address.on_addresses_changed(event)
        # Those who fell silent may have done so only because we were offline. After a long outage
        # the next ping would be far off, so it is brought forward.
        for dead in self.ctx.view.dead.values():
            if not dead.certain:
                dead.retry_at = min(dead.retry_at, self.ctx.now)
                self.ctx.wake(self.ctx.now)

    def _greet(self, address: str, initial: InitialPeer) -> None:
        initial.retry_at = math.inf
        self.ctx.emit(Greet(address, self._dial_back and not self._membership.published))

    def _on_greeted(self, event: Greeted) -> None:
        self._own_address.on_greeted(event)
        if (initial := self.initial_peers.get(event.address)) is None:
            return
        initial.peer, initial.denied = event.member.id, False
        if initial.peer == self.ctx.me:
            initial.reason = "that is this peer itself"
            if all(other.peer == self.ctx.me for other in self.initial_peers.values()):
                self._found_swarm()
            return
        initial.reason = "it answered, but has not sent its member list"
        initial.pause = _FIRST_PAUSE
        initial.retry_at = self.ctx.now + self.ctx.beat
        self.ctx.wake(initial.retry_at)
        # In this order: our card goes to the peers in the view, and a `Sync` carries our card.
        self._membership.learn(event.member)
        if not self._membership.published:
            self._own_address.publish_first_card(event)
        self._membership.sync(initial.peer, force=True)

    def _on_greet_failed(self, event: GreetFailed) -> None:
        self._own_address.on_no_answer(event.address)
        if (initial := self.initial_peers.get(event.address)) is None:
            return
        initial.reason, initial.denied = event.reason, event.denied
        initial.retry_at = self.ctx.now + initial.pause
        self.ctx.wake(initial.retry_at)
        longest = self.ctx.peer_timeout if self.joined else _LONGEST_PAUSE_WHILE_JOINING
        initial.pause = min(initial.pause * 2, longest)
        others = [other for other in self.initial_peers.values() if other.peer != self.ctx.me]
        if not self.joined and all(other.denied for other in others):
            self.ctx.emit(JoinDenied())

    def _found_swarm(self) -> None:
        if not self._membership.published:
            self._membership.publish()
        self._on_member_list(self.ctx.me)

    def _on_member_list(self, peer: str) -> None:
        if not self.joined and self._membership.published:
            self.joined = True
            self.ctx.emit(Joined(self._own_address.unreachable))

"""Gets into the swarm through its initial peers, and finds them again after they restart."""

from __future__ import annotations

import math
from dataclasses import dataclass

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.membership import Membership
from zswarm.wire.link import Connect, Greet, Greeted, GreetFailed, Lane
from zswarm.wire.member import Member

_FIRST_PAUSE = 0.05
_JOINING_PAUSE = 0.5


@dataclass(slots=True)
class JoinSwarm:
    """Join through these addresses. With none, found a swarm."""

    addresses: tuple[str, ...]
    dial_back: bool = False  # announce only those own addresses that the swarm can reach


@dataclass(slots=True)
class AddressLearned:
    """Others reach us at an address that we did not know."""

    address: str


@dataclass(slots=True)
class Joined:
    unreachable: str = ""  # why this listener goes on as a client


@dataclass(slots=True)
class JoinDenied:
    """Every initial peer has turned down our secret, or our lack of one."""


@dataclass(slots=True)
class InitialPeer:
    """One initial address."""

    reason: str = "no answer yet"
    denied: bool = False
    peer: str | None = None
    retry_at: float = math.inf  # infinite while a greeting is under way
    pause: float = _FIRST_PAUSE


def _on_loopback(member: Member) -> bool:
    return (member.address or "").startswith(("tcp://127.", "tcp://[::1]"))


class Bootstrap(StateMachine):
    def __init__(self, ctx: Context, membership: Membership) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._dial_back = False
        self._unreachable = ""
        self.doors: dict[str, InitialPeer] = {}
        self.joined = False
        membership.repaired = self._on_repaired
        self.commands = {
            JoinSwarm: self._on_enter,
            AddressLearned: self._on_readdress,
            Greeted: self._on_greeted,
            GreetFailed: self._on_failed,
        }

    def tick(self) -> None:
        for address, door in self.doors.items():
            if door.peer == self.ctx.me or (self.joined and door.peer in self.ctx.view.live):
                continue
            if self.ctx.due(door.retry_at):
                self._greet(address, door)

    def view_changed(self) -> None:
        """Other machines cannot dial a peer on loopback, so it holds a link to each of them."""
        ctx, view = self.ctx, self.ctx.view
        if _on_loopback(view.me) and overlay.is_small(view):
            far = [peer for peer in view.listeners if not _on_loopback(view.live[peer])]
            ctx.watch(self, far)
            for peer in far:
                ctx.emit(Connect(peer, Lane.CONTROL))

    def _on_enter(self, enter: JoinSwarm) -> None:
        self._dial_back = enter.dial_back
        for address in enter.addresses:
            if address not in self.doors:
                self._greet(address, self.doors.setdefault(address, InitialPeer()))
        if not self.doors:
            self._found_swarm()

    def _on_readdress(self, command: AddressLearned) -> None:
        me = self.ctx.view.me
        if me.address is not None and me.address != command.address:
            others = [a for a in (me.address, *me.alternates) if a != command.address]
            self._membership.publish(address=command.address, alternates=tuple(others[:8]))

    def _greet(self, address: str, door: InitialPeer) -> None:
        door.retry_at = math.inf
        self.ctx.emit(Greet(address, self._dial_back and not self._membership.published))

    def _on_greeted(self, event: Greeted) -> None:
        door = self.doors[event.address]
        door.peer, door.denied = event.member.id, False
        if door.peer == self.ctx.me:
            door.reason = "that is this peer itself"
            if all(other.peer == self.ctx.me for other in self.doors.values()):
                self._found_swarm()
            return
        door.reason = "it answered, but has not sent its member list"
        door.pause = _FIRST_PAUSE
        door.retry_at = self.ctx.now + self.ctx.beat
        self.ctx.wake(door.retry_at)
        self._membership.learn(event.member)
        if not self._membership.published:
            self._publish(event)
        self._membership.sync(door.peer, force=True)

    def _publish(self, event: Greeted) -> None:
        if event.reachable:
            self._membership.publish(address=event.reachable[0], alternates=event.reachable[1:9])
        elif event.reachable is None and self.ctx.view.me.address is not None:
            self._membership.publish()
        else:
            if event.reachable is not None:
                self._unreachable = event.problem or "no peer could dial it"
            # Whoever hears of a client must be able to reach it, from its very first card.
            self._membership.publish(address=None, alternates=(), relays=(event.member.id,))

    def _on_failed(self, event: GreetFailed) -> None:
        door = self.doors[event.address]
        door.reason, door.denied = event.reason, event.denied
        door.retry_at = self.ctx.now + door.pause
        self.ctx.wake(door.retry_at)
        longest = self.ctx.peer_timeout if self.joined else _JOINING_PAUSE
        door.pause = min(door.pause * 2, longest)
        others = [other for other in self.doors.values() if other.peer != self.ctx.me]
        if not self.joined and all(other.denied for other in others):
            self.ctx.emit(JoinDenied())

    def _found_swarm(self) -> None:
        if not self._membership.published:
            self._membership.publish()
        self._on_repaired(self.ctx.me)

    def _on_repaired(self, peer: str) -> None:
        if not self.joined and self._membership.published:
            self.joined = True
            self.ctx.emit(Joined(self._unreachable))

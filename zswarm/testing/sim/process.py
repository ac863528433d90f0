"""One simulated process: a real `Peer`, with a clock of its own, that can freeze and crash."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zswarm.protocol.bootstrap import JoinDenied, Joined
from zswarm.protocol.membership import MemberRevoked
from zswarm.protocol.peer import LeaveSwarm, Peer, Tick, ViewChanged
from zswarm.protocol.records import RecordChanged
from zswarm.testing.sim.clock import Clock
from zswarm.testing.sim.network import Nat, Network
from zswarm.wire.link import Connect, Disconnect, Expel, Greet, Send
from zswarm.wire.member import Certificate, Member, Mode

_TICK = Tick()


@dataclass(frozen=True)
class Machine:
    """The computer that a simulated peer runs on. A restart keeps it.

    Attributes:
        name: Also its host name.
        mode: Whether its peer is a node, a client or an auxiliary peer.
        latency: Seconds from it to the middle of the network.
        bandwidth: Bytes a second, each way.
        clock_offset: Seconds by which its clock is ahead at the start.
        clock_rate: How fast its clock runs; 1 is exact.
        work_seconds: The longest that one piece of arithmetic takes.
        nat: Makes a client open direct links, which works unless either end's is "random".
    """

    name: str
    mode: Mode = Mode.NODE
    latency: float = 0.001
    bandwidth: float = 12.5e6
    clock_offset: float = 0.0
    clock_rate: float = 1.0
    work_seconds: float = 0.0
    nat: Nat | None = None

    @property
    def address(self) -> str | None:
        return None if self.mode is Mode.CLIENT else f"tcp://{self.name}:1"


def _ignore(_: object) -> None:
    pass


class Process:
    """Drives a `Peer` as the I/O thread does. `handlers` carry out its actions, by type.

    With `invited` it is a member of its own, named by its id. It takes no notice of being revoked.
    """

    def __init__(
        self,
        clock: Clock,
        network: Network,
        rng: random.Random,
        machine: Machine,
        timeout: float,
        invited: bool = False,
    ) -> None:
        self.clock = clock
        self.rng = rng
        self.machine = machine
        self._network = network
        self.id = "".join(rng.choices("234567abcdefghijklmnopqrstuvwxyz", k=8))
        self.name = f"{machine.name}/{self.id[:3]}"
        self.address, self.nat = machine.address, machine.nat
        self.latency, self.bandwidth = machine.latency, machine.bandwidth
        self.running = True
        self.frozen = self.vanished = False
        self.joined_at: float | None = None
        self._inbox: list[Callable[[], object]] = []
        self._tick_at = math.inf
        self._rate, self._offset = machine.clock_rate, machine.clock_offset
        certificate = Certificate(self.id, bytes(32), bytes(64), bytes(64)) if invited else None
        card = Member(
            self.id,
            name=self.name,
            address=self.address,
            certificate=certificate,
            hole_punching=self.nat is not None,
        )
        now = self._offset + self._rate * clock.now
        self.peer = Peer(card, peer_timeout=timeout, rng=rng, now=now)
        self.card, self.revoked = self.peer.view.card, self.peer.view.revoked
        self.handlers: dict[type, Callable[[Any], object]] = {
            Connect: self._perform,
            Disconnect: self._perform,
            Expel: lambda expel: self._perform(Disconnect(expel.revocation.member)),
            Greet: self._perform,
            MemberRevoked: _ignore,
            Joined: self._on_joined,
            JoinDenied: _ignore,
            ViewChanged: _ignore,
            RecordChanged: _ignore,
        }
        network.attach(self)

    def handle(self, event: object) -> None:
        """Give the peer an event, and carry out its actions. While frozen, the event waits."""
        if not self.running:
            return
        if self.frozen:
            self._inbox.append(lambda: self.handle(event))
            return
        clock, peer = self.clock, self.peer
        for action in peer.handle(event, self._offset + self._rate * clock.now):
            if type(action) is Send:
                self._network.send(self, action)
            else:
                self.handlers[type(action)](action)
        wake_at = (peer.wake_at - self._offset) / self._rate
        if wake_at < self._tick_at:
            self._tick_at = wake_at
            clock.at(wake_at, self._tick, wake_at)

    def later(self, delay: float, fn: Callable[..., object], *args: Any) -> None:
        """Run something inside this process, which waits while it is frozen."""
        self.clock.after(delay, self._run, fn, args)

    def answer(self, event: object) -> None:
        """Hand in the outcome of some work, after the time that it takes."""
        self.clock.after(self.machine.work_seconds * self.rng.random(), self.handle, event)

    def crash(self, vanish: bool = False) -> None:
        if self.running:
            self.running, self.vanished = False, vanish
            self._network.stop(self, flush=False)

    def leave(self) -> None:
        if self.running and not self.frozen:
            self.handle(LeaveSwarm())
            self.running = False
            self._network.stop(self, flush=True)

    def thaw(self) -> None:
        self.frozen = False
        inbox, self._inbox = self._inbox, []
        for call in inbox:
            call()

    def _run(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self.frozen:
            self._inbox.append(lambda: self._run(fn, args))
        elif self.running:
            fn(*args)

    def _tick(self, booked: float) -> None:
        if booked == self._tick_at:
            self._tick_at = math.inf
            self.handle(_TICK)

    def _perform(self, action: Connect | Disconnect | Greet) -> None:
        self._network.perform(self, action)

    def _on_joined(self, _: Joined) -> None:
        self.joined_at = self.clock.now

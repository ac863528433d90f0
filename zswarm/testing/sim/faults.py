"""Injects random faults, each set off by a chosen message so that it lands in a round or load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from zswarm.testing.sim.network import SimEndpoint
from zswarm.testing.sim.world import SimPeer, World
from zswarm.wire.link import Lane, Send
from zswarm.wire.rounds import Abort, Begin, Broadcast, Chunk, Join, Ready, Result, Status
from zswarm.wire.transfer import Grant, Pull, StateChunk

T = TypeVar("T")

# The commit lasts a few milliseconds, so faults at random times would nearly all miss it.
# The numbers are relative odds.
_TRIGGERS = {Join: 1, Begin: 2, Chunk: 2, Result: 2, Status: 5, Ready: 6, Abort: 1}
_GATHER_TRIGGERS = {Broadcast: 4, Chunk: 0, Result: 0}
_LOAD_TRIGGERS = {Grant: 2, Pull: 2, StateChunk: 2}


@dataclass(slots=True)
class _Trigger:
    """The next fault follows a message of this type, once so many of them have passed."""

    message_type: type
    skip: int


class Faults:
    """Inflicts `count` faults on a world. Each public method below is one kind of fault.

    `loads`: state transfer sets off faults too. `restart` brings a crashed peer back.
    """

    def __init__(
        self,
        world: World,
        count: int,
        loads: bool,
        restart: Callable[[SimPeer], None],
        *,
        sparse: bool = False,
    ) -> None:
        self._world = world
        self._rng = world.rng
        self._restart = restart
        self._left = count
        self._triggers = _TRIGGERS | _LOAD_TRIGGERS if loads else _TRIGGERS
        if sparse:
            self._triggers = self._triggers | _GATHER_TRIGGERS
        self._kinds: dict[Callable[[SimPeer, SimPeer], None], int] = {
            self.crash: 5,
            self.leave: 1,
            self.freeze: 4,
            self.hang: 1,
            self.lag: 1,
            self.reset: 3,
            self.cut: 3,
            self.cut_bulk: 1,
            self.firewall: 1,
            self.partition: 3,
            self.fray: 6,
            self.cancel: 3,
            self.reopen: 2,
        }
        if world.has_owner:
            self._kinds[self.revoke] = 8
        if any(peer.process.nat for peer in world.peers):
            self._kinds[self.expire] = 8
        self._heal_at_commit = self._coin(0.7)
        self._trigger: _Trigger | None = None
        self._arm(self._draw(self._triggers))
        world.network.spy = self._spy

    def stop(self) -> None:
        self._left, self._trigger, self._world.network.spy = 0, None, None

    def _draw(self, weights: dict[T, int]) -> T:
        return self._rng.choices(list(weights), list(weights.values()))[0]

    def _arm(self, message_type: type) -> None:
        skip = self._rng.randrange(len(self._world.peers) * self._rng.choice((1, 1, 3)))
        self._trigger = _Trigger(message_type, skip) if self._left else None

    def _spy(self, source: SimEndpoint, send: Send) -> None:
        message = send.message
        if self._heal_at_commit and type(message) is Ready and message.final:
            self._on_commit(self._world.by_id[source.id], message)
        trigger = self._trigger
        if trigger is None or type(send.message) is not trigger.message_type:
            return
        trigger.skip -= 1
        if trigger.skip >= 0:
            return
        world, rng = self._world, self._rng
        self._left -= 1
        # Half the time the next fault strikes the recovery from this one.
        in_commit = trigger.message_type in (Status, Ready)
        self._arm(Ready if in_commit and rng.random() < 0.5 else self._draw(self._triggers))
        pair = [world.by_id[source.id], world.by_id[send.peer]]
        rng.shuffle(pair)
        if rng.random() < 0.2:
            pair[0] = rng.choice([peer for peer in world.peers if peer is not pair[1]])
        flight = source.latency + world.by_id[send.peer].process.latency
        kind = self._draw(self._kinds)
        if in_commit and self._coin(0.25):  # a member misses the call to commit
            kind, flight = self.fray, 0.0
            pair = [world.by_id[send.peer], world.by_id[source.id]]
        world.ledger.tally[f"fault {kind.__name__}"] += 1
        world.faults_in_force += 1
        world.clock.after(flight * rng.choice((0.0, 0.7, 1.6, 2.5)), self._inflict, kind, *pair)

    def _on_commit(self, member: SimPeer, ready: Ready) -> None:
        """Heal all faults as a member commits without others: the worst time to hear from them."""
        if any(dropped for _, dropped in ready.table):
            self._heal_at_commit = False
            self._world.clock.note("! everything heals")
            self._world.clock.after(0.0, self._world.heal)
            self._world.clock.after(0.0, self.lag, member, member)

    def _inflict(self, kind: Callable[[SimPeer, SimPeer], None], *pair: SimPeer) -> None:
        self._world.faults_in_force -= 1
        kind(*pair)

    def _duration(self) -> float:
        """A fault's duration: mostly near `peer_timeout`, when only some peers have given up."""
        low, high = self._rng.choice(((0.01, 0.6), (0.8, 1.3), (0.8, 1.3), (1.3, 2.5)))
        return self._world.peer_timeout * self._rng.uniform(low, high)

    def _others(self, victim: SimPeer) -> list[SimPeer]:
        return [peer for peer in self._world.live if peer is not victim]

    def crash(self, victim: SimPeer, _: SimPeer) -> None:
        if victim.process.running:
            self._world.crash(victim, vanish=self._rng.random() < 0.25)
            if self._rng.random() < 0.4:
                self._restart(victim)

    def leave(self, victim: SimPeer, _: SimPeer) -> None:
        self._world.leave(victim)

    def revoke(self, victim: SimPeer, other: SimPeer) -> None:
        self._world.revoke(victim, other, self._duration())

    def expire(self, victim: SimPeer, _: SimPeer) -> None:
        self._world.expire_mappings(victim)

    def freeze(self, victim: SimPeer, _: SimPeer) -> None:
        self._world.freeze(victim, self._duration())

    def hang(self, victim: SimPeer, _: SimPeer) -> None:
        self._world.hang(victim, self._duration())

    def lag(self, victim: SimPeer, _: SimPeer) -> None:
        self._world.lag(victim, self._world.peer_timeout * self._rng.uniform(0.05, 0.2))

    def reset(self, victim: SimPeer, other: SimPeer) -> None:
        for lane in self._rng.choice(([Lane.CONTROL], [Lane.BULK], list(Lane))):
            self._world.reset(victim, other, lane)

    def cut(self, victim: SimPeer, other: SimPeer) -> None:
        self._world.cut(victim, other, self._duration(), both=self._rng.random() < 0.4)

    def cut_bulk(self, victim: SimPeer, _: SimPeer) -> None:
        seconds = self._duration()
        for other in self._others(victim):
            self._world.cut(victim, other, seconds, bulk=True)

    def firewall(self, victim: SimPeer, other: SimPeer) -> None:
        self._world.block_dials(victim, other, self._duration())

    def partition(self, victim: SimPeer, other: SimPeer) -> None:
        side = [victim, *(p for p in self._others(victim) if p is not other and self._coin(0.4))]
        seconds = self._duration()
        for far in self._world.live:
            if far not in side:
                for near in side:
                    self._world.cut(near, far, seconds)

    def fray(self, victim: SimPeer, other: SimPeer) -> None:
        """Cut a peer's links one by one, so that the others disagree on whether it is alive."""
        world = self._world
        world.cut(victim, other, self._duration() + world.peer_timeout * self._coin(0.5))
        for peer in self._others(victim):
            if peer is not other:
                delay = 0.0 if self._coin(0.2) else self._rng.uniform(0, 0.99) * world.peer_timeout
                world.faults_in_force += 1
                world.clock.after(delay, self._inflict, self._cut_both, victim, peer)

    def _cut_both(self, victim: SimPeer, other: SimPeer) -> None:
        self._world.cut(
            victim, other, self._duration() + self._world.peer_timeout * self._coin(0.5)
        )

    def cancel(self, victim: SimPeer, _: SimPeer) -> None:
        self._world.clock.note(f"! {victim.process.name} cancels")
        victim.process.later(
            0.0, victim.state.cancel if victim.state.loading else victim.averager.cancel
        )

    def reopen(self, victim: SimPeer, _: SimPeer) -> None:
        victim.process.later(0.0, victim.averager.reopen)

    def _coin(self, chance: float) -> bool:
        return self._rng.random() < chance

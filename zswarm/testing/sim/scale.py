"""Measures large simulated swarms: what joining and idling cost a peer, and how fast groups mix."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from zswarm.protocol.step_events import StepDone
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.process import Machine
from zswarm.testing.sim.world import SimPeer, World
from zswarm.wire.rounds import GroupRequest

_LATENCY = 0.0125  # a round trip of 50 ms


@dataclass(frozen=True)
class Growth:
    peers: int
    join_seconds: float  # until the newcomer has the member list
    spread_seconds: float  # until everyone knows the newcomer
    list_bytes: int  # what its initial peer sent meanwhile
    join_bytes: float  # what the mean peer sent while the news spread
    idle_bytes_per_second: float  # of the mean peer
    mean_connections: float
    most_connections: int


@dataclass(frozen=True)
class Mixing:
    errors: list[float]  # before and after each wave of rounds: the worst distance from the mean
    drift: float  # of the survivors' mean from the mean at the start
    largest_group: int
    most_connections: int


def _machines(count: int, first: int = 0) -> list[Machine]:
    return [Machine(f"p{first + index}", latency=_LATENCY) for index in range(count)]


def measure_growth(size: int, seed: int = 0) -> Growth:
    """Let a swarm idle, then let one peer join it."""
    world = World(seed)
    clock, network = world.clock, world.network
    peers = world.found(_machines(size - 1), GroupRequest(), offers=False)
    beat = peers[0].process.peer.ctx.beat
    clock.run(1.5 * beat)
    network.encode = True
    clock.run(2 * beat)
    idle = sum(network.bytes_sent.values()) / len(peers) / (2 * beat)

    network.bytes_sent.clear()
    began, newcomer = clock.now, world.spawn(_machines(1, size)[0], GroupRequest())
    world.join(newcomer, [str(peers[0].process.address)])
    unaware = [peer.process.peer.view.live for peer in peers]

    def known_to_all() -> bool:
        while unaware and newcomer.process.id in unaware[-1]:
            unaware.pop()
        return not unaware and newcomer.process.joined_at is not None

    if not clock.run(60, known_to_all):
        raise Violation(f"the news of a join did not reach all {size} peers")
    spread = clock.now - began
    clock.run(0.5)  # the last to hear still pass it on
    assert newcomer.process.joined_at is not None
    connections = [network.connections(peer.process) for peer in peers]
    return Growth(
        size,
        newcomer.process.joined_at - began,
        spread,
        network.bytes_sent[peers[0].process.id],
        statistics.fmean(network.bytes_sent[peer.process.id] for peer in peers[1:]),
        idle,
        statistics.fmean(connections),
        max(connections),
    )


def measure_mixing(size: int, group: int, waves: int, churn: float = 0.0, seed: int = 0) -> Mixing:
    """Let every peer step once a wave. With `churn`, that share is killed in each, and replaced.

    A newcomer starts from the values of the peer that it joins through, as after a state transfer.
    """
    world = World(seed, chunks=1)
    peers = world.found(_machines(size), GroupRequest(target=group))
    mean = statistics.fmean(peer.averager.values[0] for peer in peers)
    errors, largest = [_error(peers)], 0
    for wave in range(waves):
        live = world.live
        for peer in live:
            peer.process.later(world.rng.uniform(0, 0.5), peer.averager.step, 1.0, 30.0)
        for victim in world.rng.sample(live, round(churn * len(live))):
            world.clock.after(world.rng.uniform(0, 0.8), world.crash, victim)
        world.clock.run(1.0)
        while any(peer.averager.stepping for peer in world.live):
            world.clock.run(0.5)
        errors.append(_error(world.live))
        ends = [peer.averager.last for peer in world.live]
        largest = max([largest, *(len(e.begin.members) for e in ends if isinstance(e, StepDone))])
        if wave < waves - 1:
            _replace_the_dead(world, size)
    world.ledger.check_agreement()
    drift = abs(statistics.fmean(peer.averager.values[0] for peer in world.live) - mean)
    most = max(world.network.connections(peer.process) for peer in world.live)
    return Mixing(errors, drift, largest, most)


def _replace_the_dead(world: World, size: int) -> None:
    donors = world.rng.sample(world.live, size - len(world.live))
    newcomers = []
    for machine, donor in zip(_machines(len(donors), len(world.peers)), donors, strict=True):
        newcomers.append(world.spawn(machine, donor.averager.wish))
        newcomers[-1].averager.values[:] = donor.averager.values
        newcomers[-1].averager.rounds = donor.averager.rounds
        world.join(newcomers[-1], [str(donor.process.address)])
    if newcomers:
        world.clock.run(0.5)
        for newcomer in newcomers:
            newcomer.averager.open()
        world.clock.run(6.0)


def _error(peers: list[SimPeer]) -> float:
    values = [peer.averager.values[0] for peer in peers]
    mean = statistics.fmean(values)
    return max(abs(value - mean) for value in values)

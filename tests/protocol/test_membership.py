import pytest

from tests.protocol.kit import TIMEOUT, ids, swarm
from zswarm.protocol.membership import StoreRecord
from zswarm.testing import Machine, World
from zswarm.wire.gossip import Death, Gossip
from zswarm.wire.link import Received
from zswarm.wire.member import Mode
from zswarm.wire.rounds import GroupRequest

SIZES = pytest.mark.parametrize("size", [5, 70], ids=["direct", "gossiped"])


def one_swarm(world):
    return all(set(peer.process.peer.view.live) == ids(world.live) for peer in world.live)


def read(peer, key):
    return [record.value for record in peer.process.peer.records.read(key)]


def modes(size):
    return [Mode.CLIENT if index % 4 == 3 else Mode.NODE for index in range(size)]


@pytest.mark.parametrize("size", [8, 48])
def test_peers_that_start_at_one_instant_make_one_swarm(size):
    world = World(size)
    peers = [
        world.spawn(Machine(f"p{i}", mode), GroupRequest()) for i, mode in enumerate(modes(size))
    ]
    for peer in peers:
        world.join(peer, [peers[0].process.address])
    world.clock.run(0.1 if size == 8 else TIMEOUT)
    assert one_swarm(world)


def test_a_restarted_meeting_point_is_found_again():
    world = World(0)
    point, peer = (world.spawn(Machine(name), GroupRequest()) for name in ("point", "peer"))
    world.join(point, [])
    world.join(peer, [point.process.address])
    world.clock.run(1)
    world.crash(point)
    world.clock.run(10 * TIMEOUT)
    world.join(world.spawn(Machine("point"), GroupRequest()), [])
    world.clock.run(1.5 * TIMEOUT)
    assert one_swarm(world)


@SIZES
@pytest.mark.parametrize("victim", [0, -1], ids=["listener", "client"])
@pytest.mark.parametrize(("vanish", "seconds"), [(False, 2.0), (True, TIMEOUT + 2)])
def test_a_death_reaches_everyone(size, victim, vanish, seconds):
    world, peers = swarm(modes(size))
    world.clock.run(TIMEOUT)
    world.crash(peers[victim], vanish)
    world.clock.run(seconds)
    assert one_swarm(world)


def test_a_peer_that_was_frozen_blames_nobody():
    world, peers = swarm(4)
    world.freeze(peers[0], 5 * TIMEOUT)
    world.clock.run(7 * TIMEOUT)
    assert peers[0].process.peer.ctx.counters["peers_lost"] == 0
    assert one_swarm(world)


def test_one_broken_link_kills_nobody():
    world, peers = swarm(4)
    world.cut(peers[0], peers[1], 10 * TIMEOUT)
    world.clock.run(9 * TIMEOUT)
    assert not any(peer.process.peer.ctx.counters["peers_lost"] for peer in peers)


@SIZES
def test_a_long_partition_heals_and_its_records_merge(size):
    world, peers = swarm(modes(size))
    for near in peers[::2]:
        for far in peers[1::2]:
            world.cut(near, far, 12 * TIMEOUT)
    world.clock.run(11 * TIMEOUT)
    assert not one_swarm(world)
    peers[0].process.handle(StoreRecord("key", "a", b"1", 1000))
    peers[1].process.handle(StoreRecord("key", "b", b"2", 1000))
    world.clock.run(9 * TIMEOUT)
    assert one_swarm(world)
    assert all(sorted(read(peer, "key")) == [b"1", b"2"] for peer in peers)


def test_a_false_report_of_death_is_refuted():
    world, peers = swarm(8)
    slander = Gossip(deaths=(Death(peers[5].process.id, 1, "made up"),))
    peers[0].process.handle(Received(peers[1].process.id, slander))
    world.clock.run(TIMEOUT)
    assert one_swarm(world)


@SIZES
def test_simultaneous_writes_settle_on_one_value_and_expire_everywhere(size):
    world, peers = swarm(modes(size))
    for index, peer in enumerate(peers[-3:]):
        peer.process.handle(StoreRecord("key", None, bytes([index]), 20.0))
    world.clock.run(2)
    assert len({value for peer in peers for value in read(peer, "key")}) == 1
    assert all(read(peer, "key") for peer in peers)
    world.clock.run(25)
    assert not any(read(peer, "key") for peer in peers)


def test_an_expired_write_does_not_let_an_older_one_return():
    world, peers = swarm(3)
    peers[0].process.handle(StoreRecord("key", None, b"old", 1000.0))
    world.clock.run(1)
    for peer in peers[:2]:
        world.cut(peer, peers[2], 3 * TIMEOUT)
    peers[0].process.handle(StoreRecord("key", None, b"new", 1.0))
    world.clock.run(8 * TIMEOUT)
    assert [read(peer, "key") for peer in peers] == [[], [], []]

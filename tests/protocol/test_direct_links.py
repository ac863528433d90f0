"""When clients open direct links, and who then reduces, on the simulated network."""

import pytest

from tests.protocol.kit import TIMEOUT, finish, group, ids, step, when
from zswarm.protocol.step_events import CloseAverager
from zswarm.testing import Machine, World
from zswarm.testing.sim.averager import PREFIX
from zswarm.wire import limits
from zswarm.wire.member import Mode
from zswarm.wire.punching import PunchAnswer, PunchOffer
from zswarm.wire.rounds import Broadcast, Chunk, GroupRequest

OPEN, RANDOM = "preserving", "random"


def behind(nats, listener=None, *, bandwidth=12.5e6, settle=0.5, chunks=64, **wish):
    """A world, its listener and its clients. Without a mode the listener only relays."""
    world = World(0, peer_timeout=TIMEOUT, chunks=chunks)
    machines = [Machine("node", listener or Mode.AUX, bandwidth=bandwidth)]
    machines += [Machine(f"c{i}", Mode.CLIENT, nat=nat) for i, nat in enumerate(nats)]
    node, *clients = world.found(machines, GroupRequest(**wish))
    if listener is None:
        node.process.handle(CloseAverager(PREFIX))
    world.clock.run(settle)
    return world, node, clients


def reducers(peer):
    return {member.peer for member in peer.averager.last.begin.members if member.share}


def direct(peer):
    return peer.process.peer.view.direct


def sent(world, kind):
    """A list that grows by the time, sender and receiver of each such message."""
    seen = []

    def spy(source, send):
        if type(send.message) is kind:
            seen.append((world.clock.now, source.id, send.peer))

    world.network.spy = spy
    return seen


def test_a_first_round_waits_for_the_links_that_are_under_way():
    world, _, clients = behind([OPEN] * 4, settle=0.0)
    assert step(world, clients) < 1.5
    assert reducers(clients[0]) == group(clients[0]) == ids(clients)


def test_a_link_that_cannot_come_holds_up_one_round_briefly_and_is_tried_ever_more_rarely():
    world, _, clients = behind([OPEN, RANDOM], settle=0.0)
    answers = sent(world, PunchAnswer)
    assert 1.5 < step(world, clients) < 2.5
    for _ in range(30):
        world.clock.run(1.0)
        assert step(world, clients) < 1.0
    world.clock.run(3600)
    assert 8 < len(answers) < 16


@pytest.mark.parametrize(
    ("nats", "listener", "reducing", "listener_reduces"),
    [
        ([OPEN, OPEN, OPEN, RANDOM], None, 3, False),
        ([OPEN, OPEN, OPEN, None], None, 3, False),
        ([OPEN, OPEN, OPEN, RANDOM], Mode.AUX, 3, True),
        ([OPEN, OPEN, RANDOM, RANDOM], Mode.AUX, 0, True),
        ([OPEN, OPEN, OPEN], Mode.NODE, 3, True),
        ([OPEN, OPEN, OPEN, RANDOM], Mode.NODE, 0, True),
        ([OPEN], Mode.NODE, 0, True),
    ],
)
def test_who_reduces(nats, listener, reducing, listener_reduces):
    world, node, clients = behind(nats, listener, settle=2.0)
    step(world, clients + [node] * bool(listener))
    assert reducers(clients[0]) == ids(clients[:reducing] + [node] * listener_reduces)


@pytest.mark.parametrize(("bandwidth", "keeps_a_share"), [(1e6, False), (1e9, True)])
def test_a_helper_keeps_its_share_only_if_it_proves_fast(bandwidth, keeps_a_share):
    world, node, clients = behind([OPEN] * 4, Mode.AUX, bandwidth=bandwidth, chunks=256)
    for _ in range(3):
        step(world, [node, *clients])
        assert (node.process.id in group(node)) and reducers(node) >= ids(clients)
    assert (node.process.id in reducers(node)) == keeps_a_share


def test_an_all_gather_among_linked_clients_needs_no_hub():
    world, _, clients = behind([OPEN] * 3, chunks=4, dense_bytes=10**8)
    broadcasts = sent(world, Broadcast)
    step(world, clients)
    assert len(broadcasts) == 4 * 3 * 2
    assert len({(source, target) for _, source, target in broadcasts}) == 3 * 2


def test_a_mapping_that_expires_in_a_round_is_noticed_and_renewed():
    world, _, clients = behind([OPEN] * 3)
    when(world, lambda _, s: type(s.message) is Chunk, lambda: world.expire_mappings(clients[0]))
    for client in clients:
        client.averager.step()
    assert finish(world) < TIMEOUT
    assert clients[0].averager.last.attempts == 2
    assert reducers(clients[0]) == ids(clients)


def test_a_client_that_another_cannot_reach_does_not_reduce():
    world, node, clients = behind([OPEN] * 4, Mode.NODE)
    clients[0].process.peer.view.set_reachable(clients[1].process.id, False)
    step(world, [node, *clients])
    assert group(node) == ids([node, *clients])
    assert reducers(node) == ids([node, *clients[2:]])


def test_a_dead_client_is_forgotten():
    world, _, (one, other) = behind([OPEN] * 2)
    assert direct(one) == {other.process.id}
    world.crash(other, vanish=True)
    world.clock.run(3 * TIMEOUT)
    assert not direct(one) and not one.process.peer.direct_links.pairs


def test_a_crowd_of_clients_opens_no_links():
    world, _, _ = behind([OPEN] * (limits.MAX_PUNCHING_CLIENTS + 1), Mode.AUX, settle=0.0)
    offers = sent(world, PunchOffer)
    world.clock.run(1.0)
    assert not offers
    world.leave(world.peers[-1])
    world.clock.run(3.0)
    assert len(direct(world.peers[1])) == limits.MAX_PUNCHING_CLIENTS - 1


def test_a_step_with_a_short_timeout_does_not_spend_it_waiting_for_a_link():
    world, node, clients = behind([OPEN, RANDOM], Mode.NODE, settle=0.0, chunks=4)
    node.averager.step(timeout=1.0)
    step(world, clients)
    assert group(node) == ids([node, *clients])


def test_a_client_that_hosts_says_who_has_not_called_step():
    world, _, clients = behind([OPEN] * 3, settle=2.0, minimum=3)
    host, ready, late = sorted(clients, key=lambda client: client.process.id)
    step(world, [host, ready], timeout=3.0)
    rows = {peer: text for peer, _, text in host.averager.last.text.rows}
    assert rows[ready.process.id] == "ready"
    assert "has not called step()" in rows[late.process.id]


def test_a_full_group_of_clients_that_cannot_reduce_takes_in_one_that_can():
    world, _, (*unable, able) = behind([None, None, OPEN], settle=2.0, target=2, minimum=2)
    for client in unable:
        client.averager.step(timeout=TIMEOUT)
    world.clock.run(0.5)
    step(world, [able], timeout=TIMEOUT)
    assert len(group(able)) == 2 and reducers(able) == ids([able])

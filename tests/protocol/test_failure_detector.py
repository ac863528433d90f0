"""A link that is broken between two live peers: who learns of it, and what groups do about it."""

import itertools

import pytest

from tests.protocol.kit import TIMEOUT, finish, group, ids, step, swarm
from zswarm.protocol.membership import StoreRecord
from zswarm.protocol.peer import ViewChanged
from zswarm.protocol.step_events import StepDone
from zswarm.wire.gossip import Ping
from zswarm.wire.link import Disconnect, Lane, LinkDown
from zswarm.wire.member import Mode

BEAT = TIMEOUT / 5
FOREVER = 1000 * TIMEOUT
PAIRS = pytest.mark.parametrize("pair", list(itertools.permutations(range(3), 2)), ids=str)
DIRECTIONS = pytest.mark.parametrize("both", [True, False], ids=["both ways", "one way"])


def view(peer):
    return peer.process.peer.view


def unreachable(peers):
    return [view(peer).unreachable for peer in peers]


def keep_stepping(world, peers):
    """Each peer steps again soon after each step. Returns a growing list of (time, result)."""
    commits = []

    def again(peer):
        if isinstance(peer.averager.last, StepDone):
            commits.append((world.clock.now, peer.averager.last))
        peer.process.later(0.2, peer.averager.step)

    for peer in peers:
        peer.averager.on_end = lambda peer=peer: again(peer)
        peer.averager.step()
    return commits


def seconds_until_all_share_a_round(world, commits):
    began = world.clock.now
    commits.clear()
    assert world.clock.run(
        40 * TIMEOUT, lambda: commits and len(commits[-1][1].begin.members) == len(world.live)
    )
    return world.clock.now - began


@DIRECTIONS
@pytest.mark.parametrize("size", [3, 8, 70])
@pytest.mark.parametrize("phase", [0.0, 0.3, 0.6, 0.9])
def test_a_cut_to_a_watched_peer_is_known_on_both_sides_until_it_heals(size, phase, both):
    world, peers = swarm(size)
    one, other, *rest = peers
    world.clock.run(TIMEOUT + phase * BEAT)
    digest = view(one).digest.total
    world.cut(one, other, FOREVER, both=both)
    world.clock.run(0.6 * TIMEOUT)
    assert view(one).unreachable == ids([other])
    world.clock.run(5 * TIMEOUT)
    assert unreachable([one, other]) == [ids([other]), ids([one])]
    assert not any(unreachable(rest))
    assert {view(peer).digest.total for peer in peers} == {digest}
    world.heal()
    world.clock.run(1.1 * BEAT)
    assert not any(unreachable(peers))


def test_a_peer_that_we_hear_all_the_time_but_that_does_not_hear_us_is_unreachable():
    world, (one, other, *_) = swarm(8)
    world.clock.run(TIMEOUT)
    world.cut(one, other, FOREVER, both=False)
    for _ in range(30):
        other.process.handle(StoreRecord("progress", None, b"", 100.0))
        world.clock.run(TIMEOUT / 50)
    assert view(one).unreachable == ids([other])


def test_each_change_of_reachability_is_announced_once():
    world, (one, other, _) = swarm(3)
    seen = []
    one.process.handlers[ViewChanged] = lambda _: seen.append(set(view(one).unreachable))
    world.clock.run(TIMEOUT)
    seen.clear()
    world.cut(one, other, 3 * TIMEOUT)
    world.clock.run(5 * TIMEOUT)
    assert seen == [ids([other]), set()]


@pytest.mark.parametrize("fault", ["freeze", "lag"])
@pytest.mark.parametrize("timeouts", [0.25, 0.45, 0.65, 0.85, 1.5])
def test_a_slow_or_frozen_peer_is_never_unreachable(fault, timeouts):
    world, peers = swarm(6, machine={"latency": 0.15})
    world.clock.run(TIMEOUT)
    getattr(world, fault)(peers[1], timeouts * TIMEOUT)
    assert not world.clock.run(4 * TIMEOUT, lambda: any(unreachable(peers)))


def test_an_unreachable_peer_that_dies_is_only_dead():
    world, (one, other, _) = swarm(3)
    world.cut(one, other, FOREVER)
    world.clock.run(TIMEOUT)
    world.crash(other, vanish=True)
    world.clock.run(1.2 * TIMEOUT)
    assert (view(one).unreachable, set(view(one).dead)) == (set(), ids([other]))


def test_an_unreachable_peer_is_pinged_every_beat_over_connections_that_are_renewed():
    world, (one, other, _) = swarm(3)
    world.cut(one, other, FOREVER)
    world.clock.run(2 * TIMEOUT)
    pings, disconnects = [], []

    def spy(source, send):
        if (source, send.peer, type(send.message)) == (one.process, other.process.id, Ping):
            pings.append(world.clock.now)

    world.network.spy = spy
    one.process.handlers[Disconnect] = disconnects.append
    world.clock.run(3.5 * TIMEOUT)
    assert max(b - a for a, b in itertools.pairwise(pings)) < 1.01 * BEAT
    assert 2 <= len(disconnects) <= 4


def test_a_peer_that_we_cannot_dial_is_made_to_dial_us():
    world, peers = swarm(8)
    world.block_dials(peers[0], peers[1], FOREVER)
    assert not world.clock.run(3 * TIMEOUT, lambda: any(unreachable(peers)))
    step(world, peers)
    assert group(peers[0]) == ids(peers)


def test_a_client_replaces_a_relay_that_it_cannot_reach():
    world, (*listeners, client) = swarm([Mode.NODE] * 3 + [Mode.CLIENT])
    relay = world.by_id[view(client).me.relays[0]]
    world.cut(client, relay, FOREVER)
    world.clock.run(2 * TIMEOUT)
    assert set(view(client).me.relays) == ids(listeners) - ids([relay])


@PAIRS
@DIRECTIONS
def test_a_known_cut_costs_a_step_no_stall_and_no_wait(pair, both):
    world, peers = swarm(3)
    world.cut(peers[pair[0]], peers[pair[1]], FOREVER, both=both)
    world.clock.run(TIMEOUT)
    for peer in peers:
        peer.averager.step(timeout=TIMEOUT)
    world.clock.run(0.5)
    (left_out,) = [peer for peer in peers if peer.averager.stepping]
    assert peers.index(left_out) in pair
    others = [peer for peer in peers if peer is not left_out]
    assert [(group(peer), peer.averager.last.attempts) for peer in others] == [(ids(others), 1)] * 2
    finish(world)
    assert "alive, but cannot be reached from this peer" in str(left_out.averager.last.text)


@DIRECTIONS
@pytest.mark.parametrize(
    ("size", "pair"), [(3, (0, 1)), (3, (2, 0)), (3, (1, 2)), (8, (0, 4)), (8, (4, 0)), (8, (2, 6))]
)
def test_the_others_keep_their_pace_during_a_cut_and_all_are_back_soon_after(size, pair, both):
    world, peers = swarm(size)
    commits = keep_stepping(world, peers)
    world.clock.run(1.0)
    world.cut(peers[pair[0]], peers[pair[1]], FOREVER, both=both)
    world.clock.run(6 * TIMEOUT)
    *pauses, longest = sorted(b[0] - a[0] for a, b in itertools.pairwise(commits))
    assert longest < TIMEOUT
    assert pauses[-1] < BEAT
    assert len(commits[-1][1].begin.members) == size - 1
    world.heal()
    assert seconds_until_all_share_a_round(world, commits) < TIMEOUT / 2
    world.ledger.check_agreement()


def test_a_group_that_needs_the_broken_link_forms_when_it_returns():
    world, peers = swarm(3, minimum=3)
    world.cut(peers[1], peers[2], 4 * TIMEOUT)
    assert step(world, peers) < 5 * TIMEOUT
    assert group(peers[0]) == ids(peers)
    assert "cannot be reached from" in peers[0].averager.last.setbacks[0]


def test_the_return_of_a_link_ends_the_shun_that_its_failure_caused():
    world, peers = swarm(3)
    commits = keep_stepping(world, peers)
    world.cut(peers[1], peers[2], FOREVER, bulk=True)
    world.clock.run(14.5 * TIMEOUT)  # long enough to be shunned for many timeouts
    world.cut(peers[1], peers[2], FOREVER)
    world.clock.run(1.5 * TIMEOUT)
    world.heal()
    assert seconds_until_all_share_a_round(world, commits) < TIMEOUT / 2


@pytest.mark.parametrize("timeouts", [1.2, 2.5, 4.3, 6.0, 7.5])
def test_a_shun_outlasts_a_short_cut_of_the_bulk_lane_by_about_two_timeouts(timeouts):
    world, peers = swarm(3)
    commits = keep_stepping(world, peers)
    world.cut(peers[1], peers[2], FOREVER, bulk=True)
    world.clock.run(timeouts * TIMEOUT)
    world.heal()
    assert seconds_until_all_share_a_round(world, commits) < 2.3 * TIMEOUT


def test_a_client_is_pinged_after_each_of_many_resets_and_not_judged_unasked():
    world, (listener, client) = swarm([Mode.NODE, Mode.CLIENT])
    (client_id,) = ids([client])
    for _ in range(10):
        listener.process.handle(LinkDown(client_id, Lane.BULK, "reset"))
        world.clock.run(0.15)
        assert not listener.process.peer.detector._reconnect_by  # it was asked, and has answered
    assert client_id in view(listener).live

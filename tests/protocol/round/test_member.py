import math

import pytest
from msgspec.structs import replace

from tests.protocol.kit import TIMEOUT, finish, group, ids, step, swarm, when
from zswarm.protocol.step_events import StepDone
from zswarm.wire.link import Lane
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, Chunk, Join, Ready, Result, Status

PHASES = [Join, Begin, Chunk, Result, Status, Ready]


def at(phase):
    return lambda sender, send: type(send.message) is phase


def outcomes(peers):
    return {(p.averager.last.begin.round, tuple(p.averager.values)) for p in peers}


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "follower"])
@pytest.mark.parametrize("phase", PHASES)
def test_survivors_of_a_kill_agree_without_waiting_for_a_timeout(phase, victim):
    world, peers = swarm(4, target=4)
    dead = peers.pop(victim)
    fired = when(world, at(phase), lambda: world.crash(dead))
    assert step(world, [dead, *peers]) < TIMEOUT / 10
    assert fired
    assert len(outcomes(peers)) == 1


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "follower"])
@pytest.mark.parametrize("phase", PHASES[1:])
def test_a_frozen_member_is_dropped_after_the_timeout_and_rejoins_when_thawed(phase, victim):
    world, peers = swarm(4, target=4)
    frozen = peers.pop(victim)
    when(world, at(phase), lambda: world.freeze(frozen, 3 * TIMEOUT))
    for peer in [frozen, *peers]:
        peer.averager.step(timeout=2 * TIMEOUT)
    assert world.clock.run(TIMEOUT + 0.5, lambda: not any(p.averager.stepping for p in peers))
    assert len(outcomes(peers)) == 1
    finish(world)
    world.clock.run(TIMEOUT / 2)
    step(world, [frozen, *peers])
    assert group(frozen) == ids([frozen, *peers])


@pytest.mark.parametrize("second", [1, 2, 4])
def test_a_second_failure_during_the_recovery_leaves_the_rest_agreed(second):
    world, peers = swarm(5)
    leader, other = peers[0], peers[second]
    when(world, lambda s, send: at(Ready)(s, send) and s != leader.process.id, leader.process.crash)
    fired = when(
        world,
        lambda s, send: type(send.message) is Ready and any(gone for _, gone in send.message.table),
        lambda: world.crash(other),
    )
    step(world, peers)
    assert fired
    assert len(outcomes(world.live)) == 1


@pytest.mark.parametrize("lane", Lane)
@pytest.mark.parametrize("phase", PHASES[2:])
def test_a_reset_connection_costs_nobody_their_place(phase, lane):
    world, peers = swarm([Mode.NODE, Mode.NODE, Mode.CLIENT])
    when(world, at(phase), lambda: world.reset(peers[0], peers[2], lane))
    assert step(world, peers) < TIMEOUT / 10
    assert all(group(peer) == ids(peers) for peer in peers)


@pytest.mark.parametrize("victim", [0, 3], ids=["leader", "follower"])
@pytest.mark.parametrize("fault", ["arithmetic", "bulk"])
def test_a_member_that_answers_pings_but_moves_no_data_is_left_out(fault, victim):
    world, peers = swarm(4)
    stuck = peers.pop(victim)
    if fault == "arithmetic":
        world.hang(stuck, 100 * TIMEOUT)
    for peer in peers if fault == "bulk" else ():
        world.cut(stuck, peer, 100 * TIMEOUT, bulk=True)
    step(world, [stuck, *peers], timeout=1.5 * TIMEOUT)
    assert all(group(peer) == ids(peers) for peer in peers)
    assert "moved no data" in peers[0].averager.last.setbacks[0]


def test_slow_progress_is_not_taken_for_death():
    world, peers = swarm(4, chunks=64, machine={"bandwidth": 3e4, "latency": 0.04})
    assert step(world, peers) > 10 * TIMEOUT
    assert all(peer.averager.last.attempts == 1 for peer in peers)


def test_a_pair_that_cannot_hear_each_other_does_not_stop_the_rest():
    world, peers = swarm(4)
    step(world, peers)
    world.cut(peers[1], peers[2], 100 * TIMEOUT, both=False)
    step(world, peers, timeout=3 * TIMEOUT)
    assert len(group(peers[0])) == 3
    assert group(peers[0]) == group(peers[3])


def test_followers_that_reduce_nothing_need_no_link_to_each_other():
    world, peers = swarm(3, declared=True, bandwidth=1e6)
    peers[0].averager.wish = replace(peers[0].averager.wish, bandwidth=3e6)
    world.cut(peers[1], peers[2], 100 * TIMEOUT)
    step(world, peers)
    assert [member.share for member in peers[0].averager.last.begin.members] == [1, 0, 0]
    assert len(outcomes(peers)) == 1


def test_each_side_of_a_partition_goes_on_and_they_reunite():
    world, peers = swarm(4)

    def split():
        for near in peers[:2]:
            for far in peers[2:]:
                world.cut(near, far, 5 * TIMEOUT)

    when(world, at(Chunk), split)
    step(world, peers)
    assert [group(peers[0]), group(peers[2])] == [ids(peers[:2]), ids(peers[2:])]
    world.clock.run(6 * TIMEOUT)
    step(world, peers)
    assert group(peers[0]) == ids(peers)


@pytest.mark.parametrize("phase", PHASES)
def test_a_cancel_either_leaves_the_round_or_has_no_effect(phase):
    world, peers = swarm(3)
    quitter = peers[2]
    before = list(quitter.averager.values)
    mine = quitter.process.id
    when(
        world,
        lambda s, send: at(phase)(s, send) and mine in (s, send.peer),
        quitter.averager.cancel,
    )
    step(world, peers)
    if phase in (Status, Ready):  # it has reported that it holds the result
        assert len(outcomes(peers)) == 1
    else:
        assert quitter.averager.last.failure == "cancelled"
        assert quitter.averager.values == before
        assert group(peers[0]) == ids(peers[:2])


def test_a_member_cut_off_after_reporting_is_told_that_the_outcome_is_unknown():
    world, peers = swarm(3)
    lost = peers[2]

    def isolate():
        for peer in peers[:2]:
            world.cut(peer, lost, 5 * TIMEOUT)

    when(world, at(Ready), isolate)
    step(world, peers)
    assert lost.averager.last.failure == "unknown"
    assert group(peers[0]) == group(peers[1]) == ids(peers)


def test_a_contributor_with_non_finite_values_is_left_out_at_once():
    world, peers = swarm(3)
    peers[1].averager.values[5] = math.inf
    assert step(world, peers) < 1
    assert (peers[1].averager.last.failure, peers[1].averager.last.chunk) == ("nonfinite", 5)
    assert group(peers[0]) == ids([peers[0], peers[2]])


def test_credits_bound_what_waits_for_a_slow_contributor():
    world, peers = swarm(3, chunks=3000)
    world.hang(peers[2], TIMEOUT)
    sent = []
    world.network.spy = lambda source, send: sent.append(send.message)
    for peer in peers:
        peer.averager.step()
    world.clock.run(TIMEOUT / 2)
    (begin,) = {message for message in sent if type(message) is Begin}
    chunks = sum(type(message) is Chunk for message in sent)
    assert 0 < chunks <= 4 * begin.window < 3000


def test_measured_bandwidth_moves_the_shares_off_a_slow_link():
    world, peers = swarm(4, chunks=200, machine={"bandwidth": 25e6})
    peers[1].process.bandwidth = 2.5e6
    for _ in range(3):
        step(world, peers)
    done = peers[0].averager.last
    assert isinstance(done, StepDone)
    assert done.begin.members[1].share < 0.02


@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_client_costs_other_clients_no_timeout(phase):
    world, peers = swarm([Mode.NODE, Mode.NODE, Mode.CLIENT, Mode.CLIENT])
    step(world, peers)
    when(world, at(phase), lambda: world.crash(peers[3]))
    assert step(world, peers) < TIMEOUT / 5
    assert len(outcomes(peers[:3])) == 1


def test_a_member_that_gives_up_does_not_keep_others_waiting_for_a_third():
    world, peers = swarm(3)

    def both_fail():
        world.crash(peers[2], vanish=True)
        world.clock.after(1.5, peers[1].averager.reopen)

    when(world, at(Ready), both_fail)
    assert step(world, peers) < 1.2 * TIMEOUT
    assert group(peers[0]) == ids(peers)


def test_members_agree_when_the_leader_hears_of_its_round_late():
    world, (_, *members) = swarm(4, target=3)
    delays = {members[0].process.id: 2.3, members[2].process.id: 2.4}
    send = world.network.send

    def slow_begin(source, action):
        first = type(action.message) is Begin and action.message.round.endswith(".1")
        world.clock.after(delays.get(action.peer, 0) * first, send, source, action)

    world.network.send = slow_begin
    step(world, members, weight=0.0)
    assert len({peer.averager.last.begin.round for peer in members}) == 1

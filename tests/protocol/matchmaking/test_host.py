import itertools
import statistics

import pytest
from msgspec.structs import replace

from tests.protocol.kit import TIMEOUT, finish, group, ids, step, swarm, when
from zswarm.testing import Machine, World
from zswarm.wire.link import Lane
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, GroupRequest, Join


def spread(peers):
    values = [peer.averager.values[0] for peer in peers]
    return max(values) - min(values)


def step_times(peer, count, after):
    def again():
        nonlocal count
        if count := count - 1:
            peer.averager.step()

    peer.averager.on_end = again
    peer.process.later(after, peer.averager.step)


@pytest.mark.parametrize("first", Mode)
def test_every_mix_of_modes_groups_in_every_order_of_arrival_at_one_instant(first):
    for rest in itertools.product(Mode, repeat=3):
        modes = [first, *rest]
        if set(modes) == {Mode.CLIENT}:
            continue
        for seed, order in enumerate(itertools.permutations(range(4))):
            # No delay at all: every message of the round carries the very same time.
            world, peers = swarm(
                modes, seed=seed, chunks=2, target=4, machine={"latency": 0, "bandwidth": 1e300}
            )
            for index in order:
                peers[index].averager.step(weight=index + 1.0)
            assert finish(world) < 0.01, (modes, order)
            assert all(group(peer) == ids(peers) for peer in peers), (modes, order)


def test_clients_alone_are_told_that_nobody_can_reduce():
    world, peers = swarm([Mode.CLIENT] * 4, target=4, patience=1.0)
    assert step(world, peers) == pytest.approx(1.0)
    assert all("nobody can reduce" in str(peer.averager.last.text) for peer in peers)


def test_a_group_closes_at_once_when_every_averager_is_in_it():
    world, peers = swarm(3, target=8)
    assert step(world, peers) < 0.2


def test_a_group_waits_matchmaking_time_for_an_averager_that_does_not_come():
    world, peers = swarm(3, patience=2.0)
    assert step(world, peers[1:]) == pytest.approx(2.0, abs=0.2)
    assert group(peers[1]) == ids(peers[1:])


def test_peers_that_arrive_together_after_the_time_is_up_stay_together():
    world, peers = swarm(3, patience=1.0)
    peers[0].averager.step()
    world.clock.run(3.0)
    peers[1].averager.step()
    world.clock.run(0.01)
    step(world, peers[2:])
    assert group(peers[0]) == ids(peers)


def test_a_view_that_lacks_an_averager_does_not_close_a_group_early():
    world, peers = swarm(2)
    late = world.spawn(Machine("late"), GroupRequest())
    world.join(late, [peers[0].process.address])
    world.clock.run(1.0)
    world.lag(late, 1.0)  # its card is held up on the way
    late.averager.open()
    step(world, [*peers, late])
    assert group(peers[0]) == ids([*peers, late])


def test_the_same_group_again_costs_one_message_each_way():
    world, peers = swarm(4)
    step(world, peers)
    sent = []
    world.network.spy = lambda source, send: sent.append(type(send.message))
    step(world, peers)
    assert sent[: sent.index(Begin) + 3] == [Join] * 3 + [Begin] * 3


def test_a_lost_begin_is_sent_again_without_waiting_for_a_timeout():
    world, peers = swarm(3)
    step(world, peers)
    victim = peers[2]
    fired = when(
        world,
        lambda _, send: type(send.message) is Begin and send.peer == victim.process.id,
        lambda: world.reset(peers[0], victim, Lane.CONTROL),
    )
    assert step(world, peers) < TIMEOUT / 10
    assert fired
    assert group(victim) == ids(peers)


def test_successive_groups_mix_into_the_exact_mean_even_if_one_group_is_early():
    world, peers = swarm(9, target=3, chunks=1)
    mean = sum(peer.averager.values[0] for peer in peers) / 9
    for index, peer in enumerate(peers):
        step_times(peer, 2, after=0.1 * (index // 3))
    world.clock.run(2.0)
    assert [peer.averager.values[0] for peer in peers] == pytest.approx([mean] * 9, abs=1e-15)


@pytest.mark.parametrize("lockstep", [True, False], ids=["in lockstep", "each at its own pace"])
@pytest.mark.parametrize(("side", "rounds"), [(2, 3), (3, 2), (4, 2), (2, 4), (3, 3)])
def test_peers_that_fill_a_grid_hold_the_exact_mean_after_one_round_for_each_dimension(
    side, rounds, lockstep
):
    for seed in range(3):
        world, peers = swarm(side**rounds, seed=seed, target=side, chunks=1)
        for _ in range(2):
            for peer in peers:
                peer.averager.train()
            mean = statistics.mean(peer.averager.values[0] for peer in peers)
            for count in [1] * rounds if lockstep else [rounds]:
                for peer in peers:
                    step_times(peer, count, after=world.rng.random() * 0.1)
                world.clock.run(0.1)
                assert finish(world) < 0.45
            values = [peer.averager.values[0] for peer in peers]
            assert values == pytest.approx([mean] * len(peers), abs=1e-15)


def test_the_first_round_of_a_grid_waits_for_nobody_in_particular():
    world, peers = swarm(8, target=2)
    for pair in ([0, 7], [5, 2], [1, 4], [3, 6]):
        assert step(world, [peers[index] for index in pair]) < 0.2


def test_absent_averagers_delay_the_lines_of_a_grid_only_briefly_and_once():
    world, peers = swarm(8, target=2)
    times = sorted(step(world, peers[:6]) for _ in range(8))
    assert times[-1] < 0.8
    assert times[-2] < 0.3


def test_a_grid_is_exact_again_once_its_absent_averagers_are_back():
    world, peers = swarm(8, target=2, chunks=1)
    for stepping in [peers[:6]] * 4 + [peers] * 4:
        step(world, stepping)
    for peer in peers:
        peer.averager.train()
    for _ in range(3):
        step(world, peers)
    assert spread(peers) < 1e-15


def test_a_large_swarm_settles_on_a_grid_and_a_death_moves_nobody():
    world = World(0, chunks=1)
    peers = world.found([Machine(f"p{i}") for i in range(81)], GroupRequest(target=9), slots=False)
    step(world, peers)
    first_row = group(peers[0])
    step(world, peers)
    assert spread(peers) < 1e-15
    world.clock.run(2.0)
    world.crash(
        min((p for p in peers if p.process.id not in first_row), key=lambda p: p.process.id)
    )
    assert step(world, world.live) < 2.0
    assert group(peers[0]) == first_row


def test_a_line_of_the_grid_waits_for_its_host_whose_row_is_late():
    world = World(0, chunks=1)
    peers = world.found([Machine(f"p{i}") for i in range(81)], GroupRequest(target=9))
    host = min(range(81), key=lambda index: peers[index].process.id)
    late = host // 9 * 9 + (host + 1) % 9
    for index, peer in enumerate(peers):
        step_times(peer, 2, after=1.0 if index == late else 0.1)
    world.clock.run(3.0)
    assert spread(peers) < 1e-15


def test_one_who_needs_more_than_the_others_target_does_not_block_them():
    world, peers = swarm(3, target=2)
    peers[0].averager.wish = replace(peers[0].averager.wish, target=4, minimum=4)
    step(world, peers, timeout=3.0)
    assert group(peers[1]) == ids(peers[1:])


def test_an_idle_averager_delays_a_full_group_only_briefly_and_once():
    world, peers = swarm(3, target=2)
    times = [step(world, peers[:2]) for _ in range(4)]
    assert sorted(times)[-1] < 0.7
    assert sorted(times)[-2] < 0.2


def test_one_who_wants_a_larger_group_does_not_hold_up_the_rest():
    world, peers = swarm(3)
    peers[0].averager.wish = replace(peers[0].averager.wish, minimum=5)
    step(world, peers, timeout=3.0)
    assert group(peers[1]) == ids(peers[1:])
    assert "5 peers needed" in str(peers[0].averager.last.text)


def test_the_error_says_what_each_peer_is_doing():
    world, peers = swarm(4, minimum=3)
    step(world, peers)
    world.crash(peers[3])
    world.clock.run(70.0)
    step(world, peers[:2], timeout=4.0)
    headline, *rows, remedy = str(peers[1].averager.last.text).splitlines()
    assert headline == "no group for 'model' after 4 s: 3 peers needed, 2 ready."
    doing = {row.split()[0]: row.split("  ")[-1].strip() for row in rows}
    assert doing[peers[0].process.name] == "ready"
    assert doing[peers[2].process.name].startswith("alive, but has not called step() for 7")
    assert doing[peers[3].process.name].endswith("its process ended")
    assert "min_group_size" in remedy


def test_nobody_else_is_blamed_while_the_host_is_silent():
    world, peers = swarm(3)
    host, *others = sorted(peers, key=lambda peer: peer.process.id)
    world.freeze(host, 5.0)
    step(world, others, timeout=1.0)
    headline, *rows, remedy = str(others[0].averager.last.text).splitlines()
    assert headline.endswith(f"no answer yet from {host.process.name}.")
    doing = {row.split()[0]: row.split("  ")[-1].strip() for row in rows}
    assert doing[others[1].process.name] == "alive"
    assert "peer_timeout" in remedy

"""How peers are split into groups and stages."""

import random
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zswarm.protocol.training.tree_plan import TOP, TreePlan, delegate, reluctance


def some_peers(count, seed=0, clients=0.0):
    rng = random.Random(seed)
    return {
        f"{rng.getrandbits(80):020x}": reluctance(rng.random() < clients, rng.random() < 0.2)
        for _ in range(count)
    }


def climb(plan, peers):
    """Play each peer's route out. Returns every group, and the contributions that reach the top."""
    routes = {peer: plan.route(peer) for peer in peers}
    carried, groups = {peer: [peer] for peer in peers}, []
    for stage in range(len(plan.stages)):
        met = defaultdict(dict)
        for peer in carried:
            met[routes[peer][stage][0]][peer] = peers[peer]
        assert all(routes[peer][stage][1] == group for group in met.values() for peer in group)
        groups += met.values()
        carried = {
            delegate(group): [each for peer in group for each in carried[peer]]
            for group in met.values()
        }
    assert list(met) == [TOP]
    return groups, next(iter(carried.values()))


@given(st.integers(1, 60), st.integers(2, 9), st.integers(0, 999))
def test_every_peer_counts_once_in_groups_that_fit(count, size, seed):
    peers = some_peers(count, seed)
    groups, reached = climb(TreePlan(peers, size), peers)
    assert sorted(reached) == sorted(peers)
    assert max(map(len, groups)) <= size


@given(st.integers(1, 60), st.integers(2, 9), st.integers(0, 999), st.floats(0.1, 1))
def test_no_group_is_left_without_a_reducer_that_the_run_has(count, size, seed, clients):
    peers = some_peers(count, seed, clients)
    groups, reached = climb(TreePlan(peers, size), peers)
    assert sorted(reached) == sorted(peers)
    client = reluctance(client=True, catching_up=False)
    assert len(groups) == 1 or all(min(group.values()) < client for group in groups)


def test_a_swarm_that_fits_in_a_group_has_one_stage():
    assert len(TreePlan(some_peers(32), 32).stages) == 1
    assert len(TreePlan(some_peers(33), 32).stages) == 2


@pytest.mark.parametrize(("clients", "most"), [(0.0, 3 * 32), (1.0, 2 * 128)])
def test_among_a_thousand_peers_each_meets_a_bounded_number(clients, most):
    peers = some_peers(1024, clients=clients)
    plan = TreePlan(peers, 32)
    assert max(sum(len(group) for _, group in plan.route(peer)) for peer in peers) <= most


def test_a_newcomer_changes_no_first_group_but_its_own():
    peers = some_peers(301)
    after = TreePlan(peers, 16)
    newcomer, _ = peers.popitem()
    before = TreePlan(peers, 16)
    moved = [peer for peer in peers if before.route(peer)[0] != after.route(peer)[0]]
    assert len({before.route(peer)[0][0] for peer in moved}) == 1
    assert newcomer in after.route(newcomer)[0][1]

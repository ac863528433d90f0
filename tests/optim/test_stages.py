"""Swarms larger than a group: the plan by itself, and real peers that follow it."""

import random
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    assert_same,
    batch,
    converge,
    joined,
    lockstep,
    network,
    plain_step,
    sgd,
    together,
    train_to,
)
from zswarm import RoundError, ZswarmError
from zswarm.optim.meeting import Meeting
from zswarm.optim.stages import TOP, Plan, delegate, reluctance


def roster(count, seed=0, clients=0.0):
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
    peers = roster(count, seed)
    groups, reached = climb(Plan(peers, size), peers)
    assert sorted(reached) == sorted(peers)
    assert max(map(len, groups)) <= size


@given(st.integers(1, 60), st.integers(2, 9), st.integers(0, 999), st.floats(0.1, 1))
def test_no_group_is_left_without_a_reducer_that_the_run_has(count, size, seed, clients):
    peers = roster(count, seed, clients)
    groups, reached = climb(Plan(peers, size), peers)
    assert sorted(reached) == sorted(peers)
    client = reluctance(client=True, following=False)
    assert len(groups) == 1 or all(min(group.values()) < client for group in groups)


def test_a_swarm_that_fits_in_a_group_has_one_stage():
    assert len(Plan(roster(32), 32).stages) == 1
    assert len(Plan(roster(33), 32).stages) == 2


@pytest.mark.parametrize(("clients", "most"), [(0.0, 3 * 32), (1.0, 2 * 128)])
def test_among_a_thousand_peers_each_meets_a_bounded_number(clients, most):
    peers = roster(1024, clients=clients)
    plan = Plan(peers, 32)
    assert max(sum(len(group) for _, group in plan.route(peer)) for peer in peers) <= most


def test_a_newcomer_changes_no_first_group_but_its_own():
    peers = roster(301)
    after = Plan(peers, 16)
    newcomer, _ = peers.popitem()
    before = Plan(peers, 16)
    moved = [peer for peer in peers if before.route(peer)[0] != after.route(peer)[0]]
    assert len({before.route(peer)[0][0] for peer in moved}) == 1
    assert newcomer in after.route(newcomer)[0][1]


def crowd(yard, sizes, **options):
    options = {"max_group_size": 3, "patience": LOCKSTEP, **options}
    peers = [yard.peer(network(), batch_size_per_step=size, **options) for size in sizes]
    acquainted(*peers)
    return peers


SIZES = [2, 3, 4, 5, 6, 7, 8, 9]


def test_a_step_in_stages_equals_one_large_batch_and_has_one_id(yard, monkeypatch):
    group_sizes, hold_round = [], Meeting._round

    def count(*arguments):
        outcome = hold_round(*arguments)
        group_sizes.append(len(outcome.result.peers))
        return outcome

    monkeypatch.setattr(Meeting, "_round", count)
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES))
    reference = network()
    optimizer = sgd(reference.parameters())
    for step in range(4):
        batches = [batch(10 * step + size, size) for size in SIZES]
        lockstep(peers, batches)
        plain_step(reference, optimizer, joined(*batches))
        assert len({peer.opt.last_round.round_id for peer in peers}) == 1
        for peer in peers:
            assert peer.opt.last_round.weights == {
                p.id: n for p, n in zip(peers, SIZES, strict=True)
            }
        acquainted(*peers)
    assert_same(*(peer.model for peer in peers))
    assert_same(reference, peers[0].model, atol=1e-5)
    assert max(group_sizes) <= 3


@pytest.mark.parametrize("options", [{"target_batch_size": 200}, {"sync_every": 5}])
def test_stages_keep_one_model_under_a_lossy_codec(yard, options):
    options = {"max_group_size": 3, "compression": "int4", **options}
    peers = [yard.peer(network(width=100), **options) for _ in range(7)]
    train_to(4, *peers)
    converge(*peers)
    if "sync_every" in options:
        assert_same(*(dict(enumerate(peer.opt._outer.anchor)) for peer in peers))
    else:
        assert_same(*(peer.model for peer in peers))


def test_a_failed_later_stage_applies_nothing_and_the_retry_counts_each_sample_once(
    yard, monkeypatch
):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES))
    failed, reduce = set(), Meeting._reduce

    def fail_the_last_stage_once(meeting, own):
        name, outcome = reduce(meeting, own)
        if name == TOP and meeting._me not in failed:
            failed.add(meeting._me)
            raise RoundError("the deciding round was aborted")
        return name, outcome

    monkeypatch.setattr(Meeting, "_reduce", fail_the_last_stage_once)
    batches = [batch(size, size) for size in SIZES]
    lockstep(peers, batches)
    reference = network()
    plain_step(reference, sgd(reference.parameters()), joined(*batches))
    assert failed and {peer.opt.local_epoch for peer in peers} == {1}
    assert_same(reference, *(peer.model for peer in peers), atol=1e-6)


def test_no_decision_is_taken_with_fewer_than_min_group_size(yard, monkeypatch):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES), min_group_size=len(SIZES))
    short, reduce = {}, Meeting._reduce

    def lose_a_group_once(meeting, own):
        name, outcome = reduce(meeting, own)
        if (
            name == TOP
            and short.setdefault("id", outcome.result.round_id) == outcome.result.round_id
        ):
            del outcome.parts[max(outcome.parts)]
        return name, outcome

    monkeypatch.setattr(Meeting, "_reduce", lose_a_group_once)
    lockstep(peers)
    assert {peer.opt.total_samples for peer in peers} == {sum(SIZES)}


@pytest.mark.parametrize("when", ["_reduce", "_hand_down"])
def test_the_survivors_hold_one_model_after_a_delegate_dies(yard, monkeypatch, when):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES), patience=1.0)
    first_groups = Plan({peer.id: 0 for peer in peers}, 3).stages[0].values()
    (victim,) = (peer for peer in peers if peer.id == delegate(max(first_groups, key=len)))
    go_on = getattr(Meeting, when)

    def die(meeting, *arguments):
        if meeting._me == victim.id and meeting._passed:
            victim.swarm.close()
        return go_on(meeting, *arguments)

    def train_until_dead():
        with pytest.raises(ZswarmError, match="closed"):
            victim.train_to(1000)

    monkeypatch.setattr(Meeting, when, die)
    survivors = [peer for peer in peers if peer is not victim]
    together(train_until_dead, *(lambda p=p: p.train_to(3) for p in survivors))
    converge(*survivors)
    assert_same(*(peer.model for peer in survivors))


def test_clients_that_outnumber_the_listeners_train_in_stages(yard):
    swarms = [yard.swarm(client_mode=index > 1) for index in range(8)]
    peers = [yard.peer(swarm=s, max_group_size=2, target_batch_size=64) for s in swarms]
    train_to(3, *peers)
    converge(*peers)
    assert_same(*(peer.model for peer in peers))

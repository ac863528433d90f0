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
from zswarm.optim.stages import Plan, delegate


def roster(count, seed=0):
    rng = random.Random(seed)
    return [f"{rng.getrandbits(80):020x}" for _ in range(count)]


def climb(plan, present, followers=()):
    """Play the plan out. Returns every group, and the contributions that reach the last."""
    carried, groups = {peer: [peer] for peer in present}, []
    for stage in range(plan.stages):
        cells = defaultdict(set)
        for peer in carried:
            cells[plan.cell(stage, peer)].add(peer)
        for members in cells.values():
            for peer in sorted(members)[:2]:
                assert plan.members(stage, peer, set(present) - {peer}, followers) == members
        groups += cells.values()
        carried = {
            delegate(members, followers): [each for peer in members for each in carried[peer]]
            for members in cells.values()
        }
    (reached,) = carried.values()
    return groups, reached


@given(st.integers(1, 60), st.integers(2, 9), st.integers(0, 999), st.integers(0, 20))
def test_every_present_peer_counts_once_in_groups_that_fit(count, size, seed, absent):
    peers = roster(count, seed)
    present = peers[min(absent, count - 1) :]
    groups, reached = climb(Plan(peers, size), present, followers=set(present[::5]))
    assert sorted(reached) == sorted(present)
    assert max(map(len, groups)) <= size


def test_a_swarm_that_fits_in_a_group_has_one_stage():
    assert Plan(roster(32), 32).stages == 1
    assert Plan(roster(33), 32).stages == 2


def test_among_a_thousand_peers_none_meets_more_than_three_groups():
    peers = roster(1024)
    groups, _ = climb(Plan(peers, 32), peers)
    met = defaultdict(int)
    for group in groups:
        for peer in group:
            met[peer] += len(group) - 1
    assert max(met.values()) <= 3 * 31


def test_a_newcomer_changes_no_first_group_but_its_own():
    *peers, newcomer = roster(301)
    before, after = Plan(peers, 16), Plan([*peers, newcomer], 16)
    moved = {peer for peer in peers if before.cell(0, peer) != after.cell(0, peer)}
    assert all(before.cell(0, peer) == before.cell(0, newcomer) for peer in moved)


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

    def fail_the_last_stage_once(meeting, stage, own):
        outcome = reduce(meeting, stage, own)
        if stage == meeting._plan.stages - 1 and meeting._me not in failed:
            failed.add(meeting._me)
            raise RoundError("the deciding round was aborted")
        return outcome

    monkeypatch.setattr(Meeting, "_reduce", fail_the_last_stage_once)
    batches = [batch(size, size) for size in SIZES]
    lockstep(peers, batches)
    reference = network()
    plain_step(reference, sgd(reference.parameters()), joined(*batches))
    assert failed and {peer.opt.local_epoch for peer in peers} == {1}
    assert_same(reference, *(peer.model for peer in peers), atol=1e-6)


@pytest.mark.parametrize("when", ["_reduce", "_hand_down"])
def test_the_survivors_hold_one_model_after_a_delegate_dies(yard, monkeypatch, when):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES), patience=1.0)
    plan = Plan([peer.id for peer in peers], 3)
    cells = defaultdict(list)
    for peer in peers:
        cells[plan.cell(0, peer.id)].append(peer)
    victim = min(max(cells.values(), key=len), key=lambda peer: peer.id)
    go_on = getattr(Meeting, when)

    def die(meeting, *arguments):
        if meeting._me == victim.id and arguments[0] != 0:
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

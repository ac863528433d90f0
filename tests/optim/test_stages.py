"""Real peers that reduce in stages, since they are more than a group holds."""

import pytest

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
from zswarm.optim.driver.averagers import RunAveragers
from zswarm.protocol.training.events import RoundEnded
from zswarm.protocol.training.tree_plan import TreePlan, delegate


def crowd(yard, sizes, **options):
    options = {"max_group_size": 3, "patience": LOCKSTEP, **options}
    peers = [yard.peer(network(), batch_size_per_step=size, **options) for size in sizes]
    acquainted(*peers)
    return peers


SIZES = [2, 3, 4, 5, 6, 7, 8, 9]


def watch_rounds(monkeypatch, watch):
    """`watch(peer_id, task, group)` sees each committed round, and may return another ending."""
    start = RunAveragers.start

    def watched_start(averagers, task, ended):
        def on_ended(ending):
            ended((ending.group and watch(averagers._swarm.peer_id, task, ending.group)) or ending)

        start(averagers, task, on_ended)

    monkeypatch.setattr(RunAveragers, "start", watched_start)


def is_decision(task, group):
    """Of the rounds on the way up, only the last one carries everybody's samples."""
    return task.min_contributors and sum(group.weights.values()) == sum(SIZES)


def test_a_step_in_stages_equals_one_large_batch_and_has_one_id(yard, monkeypatch):
    group_sizes = []
    watch_rounds(monkeypatch, lambda peer, task, group: group_sizes.append(len(group.weights)))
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
        assert_same(*(dict(enumerate(peer.opt._diloco.anchor)) for peer in peers))
    else:
        assert_same(*(peer.model for peer in peers))


def test_a_failed_later_stage_applies_nothing_and_the_retry_counts_each_sample_once(
    yard, monkeypatch
):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES))
    failed = set()

    def fail_the_last_stage_once(peer, task, group):
        if is_decision(task, group) and peer not in failed:
            failed.add(peer)
            return RoundEnded(error=RoundError("the deciding round was aborted"))

    watch_rounds(monkeypatch, fail_the_last_stage_once)
    batches = [batch(size, size) for size in SIZES]
    lockstep(peers, batches)
    reference = network()
    plain_step(reference, sgd(reference.parameters()), joined(*batches))
    assert failed and {peer.opt.local_epoch for peer in peers} == {1}
    assert_same(reference, *(peer.model for peer in peers), atol=1e-6)


def test_no_decision_is_taken_with_fewer_than_min_group_size(yard, monkeypatch):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES), min_group_size=len(SIZES))
    short = {}

    def lose_a_group_once(peer, task, group):
        if is_decision(task, group) and short.setdefault("id", group.round_id) == group.round_id:
            del group.parts[max(group.parts)]

    watch_rounds(monkeypatch, lose_a_group_once)
    lockstep(peers)
    assert short and {peer.opt.total_samples for peer in peers} == {sum(SIZES)}


@pytest.mark.parametrize("when", ["on the way up", "on the way down"])
def test_the_survivors_hold_one_model_after_a_delegate_dies(yard, monkeypatch, when):
    peers = crowd(yard, SIZES, target_batch_size=sum(SIZES), patience=1.0)
    first_groups = TreePlan({peer.id: 0 for peer in peers}, 3).stages[0].values()
    (victim,) = (peer for peer in peers if peer.id == delegate(max(first_groups, key=len)))
    start = RunAveragers.start

    def die(averagers, task, ended):
        way = "on the way up" if task.min_contributors else "on the way down"
        if averagers._swarm is victim.swarm and task.lossless and way == when:
            victim.swarm.close()
        start(averagers, task, ended)

    def train_until_dead():
        with pytest.raises(ZswarmError, match="closed"):
            victim.train_to(1000)

    monkeypatch.setattr(RunAveragers, "start", die)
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

"""Optimizer(overlap=True): rounds behind the next batches."""

import copy

import pytest

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    assert_same,
    background,
    batch,
    converge,
    joined,
    lockstep,
    loss_of,
    network,
    rounds_held_back,
    sgd,
    train_to,
)
from tests.waiting import until
from zswarm import SchemaMismatchError

OPTIONS = {"target_batch_size": 8, "overlap": True, "patience": LOCKSTEP}


def pair(yard, **options):
    peers = [yard.peer(network(), **OPTIONS | options) for _ in range(2)]
    acquainted(*peers)
    return peers


def backward(peer, data):
    peer.opt.zero_grad()
    loss_of(peer.model, data).backward()


def test_each_step_applies_the_gradient_of_the_weights_one_step_earlier(yard):
    peers = pair(yard, min_group_size=2)
    model = network()
    inner, waiting = sgd(model.parameters()), None
    for step in range(6):
        batches = [batch(step, 4), batch(100 + step, 4)]
        with rounds_held_back(*peers):
            lockstep(peers, batches)
        assert all(peer.opt.local_epoch == step and peer.opt.last_step.accepted for peer in peers)
        until(lambda: all(peer.run.backlog for peer in peers))  # the round ran with no step()
        acquainted(*peers)

        at = copy.deepcopy(model)
        loss_of(at, joined(*batches)).backward()
        if waiting is not None:
            for p, earlier in zip(model.parameters(), waiting.parameters(), strict=True):
                p.grad = earlier.grad
            inner.step()
            inner.zero_grad()
        waiting = at
    assert_same(peers[0].model, peers[1].model)
    assert_same(peers[0].model, model, atol=1e-6)


@pytest.mark.parametrize(("steps_missed", "accepted"), [(1, True), (2, False)])
def test_a_slow_batch_counts_if_it_is_one_step_old_and_not_if_two(yard, steps_missed, accepted):
    fast, slow = pair(yard, patience=0.0)
    backward(slow, batch(0, 3))
    for step in range(1, steps_missed + 1):
        with rounds_held_back(fast):
            fast.step(batch(step, 8))
        until(lambda step=step: fast.run.tip.step == slow.run.tip.step == step)
        until(lambda: slow.run.activity is None)
    slow.opt.step(batch_size=3)
    assert slow.opt.last_step.accepted is accepted
    acquainted(fast, slow)
    with rounds_held_back(fast):
        fast.step(batch(9, 8))
    until(lambda: fast.run.backlog and slow.run.backlog)
    converge(fast, slow)
    assert fast.opt.total_samples == 8 * (steps_missed + 1) + 3 * accepted
    assert_same(fast.model, slow.model)


def test_the_trainer_waits_once_the_next_global_batch_is_full(yard):
    options = OPTIONS | {"min_group_size": 2, "patience": 0.0}
    alone = yard.peer(network(), **options)
    for _ in range(3):  # two fill the first global batch, whose round cannot begin
        alone.step()
    waiting = background(alone.step)
    until(lambda: "2 peers needed" in alone.waiting_for and alone.run.applies_next)
    assert not waiting.done()
    yard.peer(network(), **options)
    waiting.result(60)
    assert alone.opt.local_epoch == 1 and alone.opt.total_samples == 8


def test_a_joiner_and_compression_keep_one_model(yard):
    peers = pair(yard, patience=None, compression="int2")
    train_to(5, *peers)
    until(lambda: not any(peer.run.activity for peer in peers))
    converge(*peers)  # a donor applies its last round only in step()
    peers.append(yard.peer(**OPTIONS | {"patience": None, "compression": "int2"}))
    train_to(peers[-1].opt.local_epoch + 5, *peers)
    until(lambda: not any(peer.run.activity for peer in peers))
    converge(*peers)
    assert_same(*(peer.model for peer in peers))
    with pytest.raises(SchemaMismatchError, match="overlap"):
        yard.peer(target_batch_size=8, compression="int2")

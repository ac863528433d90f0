"""DiLoCo against a plain loop that does what its paper says."""

import copy

import pytest
import torch

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    background,
    batch,
    converge,
    lockstep,
    loss_of,
    network,
    plain_step,
    sgd,
    together,
    train_to,
    values,
)
from tests.waiting import until
from zswarm import ConfigError
from zswarm.optim.algorithms.diloco import split
from zswarm.protocol.training.step_due import LocalSteps


def agreed(peer):
    with peer.opt.global_weights():
        return values(peer.model)


class Reference:
    """Workers in one process, with torch's own Nesterov step as the outer optimizer."""

    def __init__(self, weights, inner):
        self.anchor, self.weights = network(), weights
        self.outer = torch.optim.SGD(self.anchor.parameters(), 0.7, momentum=0.9, nesterov=True)
        self.workers = [network() for _ in weights]
        self.inners = [inner(worker.parameters()) for worker in self.workers]

    def local_step(self, batches):
        for worker, inner, data in zip(self.workers, self.inners, batches, strict=True):
            plain_step(worker, inner, data)

    @torch.no_grad()
    def sync(self, indices=range(4)):
        self.outer.zero_grad()
        columns = [list(model.parameters()) for model in (self.anchor, *self.workers)]
        chosen = [[column[index] for column in columns] for index in indices]
        for anchor, *own in chosen:
            moves = (w * (anchor - p) for w, p in zip(self.weights, own, strict=True))
            anchor.grad = sum(moves) / sum(self.weights)
        self.outer.step()
        for anchor, *own in chosen:
            for p in own:
                p.copy_(anchor)


@pytest.mark.parametrize("fragments", [1, 2])
def test_peers_equal_the_reference_weighted_by_their_samples(yard, fragments):
    options = {"sync_every": 4, "fragments": fragments, "patience": LOCKSTEP}
    peers = [yard.peer(network(), adam, batch_size_per_step=n, **options) for n in (4, 12)]
    acquainted(*peers)
    reference = Reference([4, 12], adam)
    parts = split([p.numel() for p in network().parameters()], fragments)
    for step in range(1, 13):
        batches = [batch(step, 4), batch(100 + step, 12)]
        lockstep(peers, batches)
        reference.local_step(batches)
        if step % (4 // fragments) == 0:
            reference.sync(parts[(step // (4 // fragments) - 1) % fragments])
        assert [peer.opt.local_epoch for peer in peers] == [step // 4] * 2
    assert_same(*map(agreed, peers))
    assert_same(reference.anchor, agreed(peers[0]), atol=1e-5)
    for worker, peer in zip(reference.workers, peers, strict=True):
        assert_same(worker, peer.model, atol=1e-5)
    assert peers[0].opt.last_round.weights == {peers[0].id: 16, peers[1].id: 48}


def test_without_a_batch_size_steps_are_counted_and_the_scheduler_follows_them(yard):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    peer = yard.peer(sync_every=3, batch_size_per_step=None, scheduler=schedule)
    for step in range(3):
        loss_of(peer.model, batch(step, 7)).backward()
        peer.opt.step()
    assert peer.opt.last_round.weights == {peer.id: 3}
    assert peer.opt.param_groups[0]["lr"] == 0.05 / 8


def test_local_steps_during_a_round_are_kept(yard):
    options = {"sync_every": 4, "overlap_steps": 3, "patience": LOCKSTEP}
    early, late = (yard.peer(network(), **options) for _ in range(2))
    acquainted(early, late)
    reference = Reference([1, 1], sgd)
    for step in range(4):
        early.step(batch(step, 4))
        reference.local_step([batch(step, 4), batch(50 + step, 4)])
    sent = values(early.model)
    # The round cannot end, as the other peer has not come. These steps do not wait for it.
    for step in (4, 5):
        early.step(batch(step, 4))
    assert early.opt.local_epoch == 0
    progress = {name: value - sent[name] for name, value in values(early.model).items()}
    for step in range(4):
        late.step(batch(50 + step, 4))
    until(lambda: early.run.backlog and late.run.backlog)
    converge(early, late)
    reference.sync()
    anchor = values(reference.anchor)
    assert_same(anchor, late.model, atol=1e-6)
    assert_same({name: anchor[name] + progress[name] for name in anchor}, early.model, atol=1e-6)
    assert_same(agreed(early), agreed(late))


def test_training_blocks_once_the_overlap_is_used_up(yard):
    early, late = yard.peers(2, sync_every=2, overlap_steps=1, patience=LOCKSTEP)
    early.step()
    early.step()
    third = background(early.step)
    until(lambda: early.run.in_call and early.run.model.local_steps == 3)
    assert not third.done()
    late.step()
    late.step()
    third.result(30)
    assert early.opt.local_epoch == 1


def test_a_slow_peer_holds_up_nobody_and_adds_what_it_has(yard):
    fast, slow = yard.peers(2, sync_every=5, patience=0.0)
    slow.step()
    slow.step()
    fast.train_to(1)
    assert fast.opt.last_round.weights == {fast.id: 20, slow.id: 8}
    fast.train_to(3)
    assert fast.opt.last_round.weights == {fast.id: 20, slow.id: 0}
    assert slow.opt.local_epoch == 0
    slow.step()
    assert slow.opt.local_epoch == 3 and slow.runner.last_load.metadata["local_epoch"] == 0
    assert_same(fast.model, agreed(slow))
    assert not torch.equal(fast.model[0].weight, slow.model[0].weight)


def test_a_late_joiner_gets_the_outer_momentum_the_inner_state_and_the_schedule(yard):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 11])

    options = {"inner": adam, "sync_every": 3, "scheduler": schedule, "patience": LOCKSTEP}
    first = yard.peer(network(norm=True), **options)
    first.train_to(3)
    joiner = yard.peer(network(9, norm=True), **options)
    acquainted(first, joiner)
    assert joiner.opt.local_epoch == 3
    for step in range(3):
        lockstep([first, joiner], [batch(step, 4)] * 2)
        assert_same(first.model, joiner.model)
    assert joiner.opt.local_epoch == 4
    assert joiner.opt.param_groups[0]["lr"] == pytest.approx(1e-5)


def test_a_joiner_starts_from_the_runs_weights_and_not_from_a_donors_local_steps(yard):
    first = yard.peer(sync_every=4)
    first.train_to(1)
    first.step()
    joiner = yard.peer(sync_every=4)
    assert_same(agreed(first), joiner.model)


@pytest.mark.parametrize("compression", ["int8", "int4"])
def test_streaming_with_a_lossy_codec_learns_and_keeps_one_model(yard, compression):
    options = {"sync_every": 12, "fragments": 2, "overlap_steps": 2, "compression": compression}
    peers = [yard.peer(network(width=64), adam, batch_size_per_step=32, **options) for _ in "abc"]
    held_out = batch(-1, 512)
    before = loss_of(peers[0].model, held_out)
    train_to(12, *peers)
    converge(*peers)
    assert_same(*map(agreed, peers))
    with peers[0].opt.global_weights():
        assert loss_of(peers[0].model, held_out) < before / 4


def test_a_checkpoint_between_two_rounds_resumes_exactly(yard):
    options = {"inner": adam, "sync_every": 4, "fragments": 2}
    whole = yard.peer(network(), **options)
    for step in range(7):
        whole.step(batch(step, 4))
    saved = copy.deepcopy(whole.opt.state_dict())
    resumed = yard.peer(network(5), swarm=yard.swarm(alone=True), **options)
    resumed.opt.load_state_dict(saved)
    for step in range(7, 14):
        together(lambda s=step: whole.step(batch(s, 4)), lambda s=step: resumed.step(batch(s, 4)))
        assert_same(whole.model, resumed.model)
    assert resumed.opt.local_epoch == 3


def test_a_round_during_an_evaluation_uses_the_peers_own_weights(yard):
    fast, slow = (yard.peer(network(), sync_every=2, patience=0.0) for _ in range(2))
    acquainted(fast, slow)
    reference = Reference([8, 4], sgd)
    slow.step(batch(0, 4))
    plain_step(reference.workers[1], reference.inners[1], batch(0, 4))
    own = values(slow.model)
    with slow.opt.global_weights():
        assert_same(network(), slow.model)
        for seed in (1, 2):
            fast.step(batch(seed, 4))
            plain_step(reference.workers[0], reference.inners[0], batch(seed, 4))
        with pytest.raises(ConfigError, match="global_weights"):
            slow.opt.step()
    assert_same(own, slow.model)
    reference.sync()
    assert_same(reference.anchor, fast.model, atol=1e-6)


@pytest.mark.parametrize("sizes", [[1, 1, 1], [100, 1, 1, 1], [1, 1, 100], [5] * 12, [0, 0, 0]])
def test_fragments_cover_the_model_in_order_and_none_is_empty(sizes):
    parts = split(sizes, 3)
    assert [index for part in parts for index in part] == list(range(len(sizes)))
    assert len(parts) == 3 and all(parts)


def test_equal_tensors_give_equal_fragments_and_intervals_add_up():
    assert list(map(len, split([5] * 12, 3))) == [4, 4, 4]
    assert [LocalSteps(10, 3, 0).interval(fragment) for fragment in range(3)] == [3, 3, 4]

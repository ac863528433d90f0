"""A global step equals one large batch in one process."""

import copy
import logging

import pytest
import torch
from torch import nn

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    batch,
    converge,
    joined,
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
from zswarm.optim.state import weight_probe


@pytest.mark.parametrize("inner", [sgd, adam])
def test_a_lone_peer_equals_plain_torch_with_the_same_accumulation(yard, inner):
    reference = network()
    optimizer = inner(reference.parameters())
    peer = yard.peer(network(), inner, target_batch_size=12)
    for step in range(10):
        parts = [batch(3 * step + part, 4) for part in range(3)]
        optimizer.zero_grad()
        for part in parts:
            assert peer.opt.local_epoch == step
            (loss_of(reference, part) / 3).backward()
            peer.step(part)
        optimizer.step()
    assert (peer.opt.local_epoch, peer.opt.total_samples) == (10, 120)
    assert_same(reference, peer.model, atol=1e-6)


def test_without_accumulation_a_lone_peer_equals_plain_torch_bit_for_bit(yard):
    reference = network()
    optimizer = adam(reference.parameters())
    peer = yard.peer(network(), adam, target_batch_size=4)
    for step in range(5):
        plain_step(reference, optimizer, batch(step, 4))
        peer.step(batch(step, 4))
    assert_same(reference, peer.model)


def test_unequal_and_short_batches_equal_one_process_on_their_union(yard):
    small, large = (
        yard.peer(network(), target_batch_size=32, batch_size_per_step=size, patience=LOCKSTEP)
        for size in (4, 28)
    )
    reference = network()
    optimizer = sgd(reference.parameters())
    acquainted(small, large)
    for step in range(20):
        mine, theirs = [batch(step, 4)], [batch(100 + step, 28)]
        if step == 19:
            theirs = [batch(200, 19), batch(201, 9)]
            large.step(theirs[0])
            acquainted(small, large)
        lockstep([small, large], [mine[0], theirs[-1]])
        plain_step(reference, optimizer, joined(*mine, *theirs))
        assert small.opt.last_round.weights == {small.id: 4, large.id: 28}
    assert_same(small.model, large.model)
    assert_same(reference, small.model, atol=1e-5)


def test_peers_at_their_own_pace_equal_one_process_on_the_samples_that_counted(yard):
    peers = [yard.peer(network(), target_batch_size=48, batch_size_per_step=n) for n in (3, 8, 13)]
    fed = {peer.id: {} for peer in peers}
    weights = {}

    def train(peer):
        seed = peer.swarm.seed
        while (epoch := peer.opt.local_epoch) < 12:
            data = batch(seed := seed + 1, peer.opt.batch_size_per_step)
            fed[peer.id].setdefault(epoch, []).append(data)
            peer.step(data)

    for peer in peers:
        apply = peer.opt.algorithm.apply

        def record(update, *rest, apply=apply):
            weights[update.parent.step] = update.output.result.weights
            apply(update, *rest)

        peer.opt.algorithm.apply = record
    together(*(lambda peer=peer: train(peer) for peer in peers))
    converge(*peers)
    reference = network()
    optimizer = sgd(reference.parameters())
    for step in range(peers[0].opt.local_epoch):
        counted = [
            tuple(part[: int(weight)] for part in joined(*fed[peer][step]))
            for peer, weight in weights[step].items()
            if weight
        ]
        assert sum(weights[step].values()) >= 48
        plain_step(reference, optimizer, joined(*counted))
    assert_same(*(peer.model for peer in peers))
    assert_same(reference, peers[0].model, atol=1e-5)


def test_clipping_groups_and_a_scheduler_act_on_the_global_step(yard):
    def grouped(parameters):
        first, *rest = parameters
        return torch.optim.AdamW([{"params": [first], "lr": 0.1}, {"params": rest}], lr=0.02)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=10)

    options = {"target_batch_size": 8, "max_grad_norm": 0.3, "patience": LOCKSTEP}
    peers = [yard.peer(network(), grouped, scheduler=schedule, **options) for _ in range(2)]
    acquainted(*peers)
    reference = network()
    optimizer = grouped(reference.parameters())
    scheduler = schedule(optimizer)
    for step in range(8):
        parts = [batch(step, 4), batch(50 + step, 4)]
        lockstep(peers, parts)
        optimizer.zero_grad()
        loss_of(reference, joined(*parts)).backward()
        assert nn.utils.clip_grad_norm_(reference.parameters(), 0.3) > 0.3
        optimizer.step()
        scheduler.step()
    assert_same(reference, *(peer.model for peer in peers), atol=1e-5)
    assert peers[1].opt.scheduler.get_last_lr() == scheduler.get_last_lr()


def test_every_peer_steps_with_one_members_hyperparameters(yard):
    peers = yard.peers(2, inner=adam, target_batch_size=8, patience=LOCKSTEP)
    peers[0].opt.param_groups[0].update(lr=0.5, betas=(0.5, 0.6))
    lockstep(peers)
    assert_same(*(peer.model for peer in peers))
    assert peers[0].opt.param_groups[0]["betas"] == peers[1].opt.param_groups[0]["betas"]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.never = network(), network(1), network(2)

    def forward(self, x, rare=False):
        return self.trunk(x) + (self.rare(x) if rare else 0)


def test_a_parameter_used_by_some_gets_the_global_gradient_and_an_unused_one_is_left_alone(yard):
    peers = [yard.peer(Branches(), adam, target_batch_size=16, patience=0.0) for _ in range(2)]
    acquainted(*peers)
    reference = Branches()
    optimizer = adam(reference.parameters())
    start = values(reference.never)
    for step, rare_in in enumerate([{0}, set(), {1}, {2, 3}, set(), {0, 1, 2, 3}]):
        optimizer.zero_grad()
        for index in range(4):
            peer, (x, y) = peers[index // 2], batch(4 * step + index, 4)
            peer.opt.zero_grad()
            for model, share in ((peer.model, 1), (reference, 4)):
                (nn.functional.mse_loss(model(x, index in rare_in), y) / share).backward()
            acquainted(*peers)
            peer.opt.step()
        optimizer.step()
        converge(*peers)
        assert_same(reference, *(peer.model for peer in peers), atol=1e-5)
    assert_same(start, peers[0].model.never)


def test_buffers_stay_in_step_and_constant_ones_stay_constant(yard):
    def model():
        made = network(norm=True)
        made.register_buffer("mask", torch.tensor([0.1, -torch.inf, 1 / 3]))
        made.register_buffer("cache", torch.rand(3), persistent=False)
        return made

    options = {"target_batch_size": 14, "patience": LOCKSTEP, "compression": "int8"}
    peers = [yard.peer(model(), batch_size_per_step=size, **options) for size in (3, 11)]
    acquainted(*peers)
    for _ in range(6):
        lockstep(peers)
        assert_same(*(peer.model for peer in peers))
    assert peers[0].model[1].running_mean.abs().sum() > 0
    assert torch.equal(peers[0].model.mask, model().mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes_and_strides_train_as_in_plain_torch(yard, dtype):
    def make():
        torch.manual_seed(0)
        return nn.ParameterList([torch.randn(5, 3).to(dtype).t(), torch.randn(()).to(dtype)])

    reference, peer = make(), yard.peer(make(), target_batch_size=4)
    optimizer = sgd(reference.parameters())
    for _ in range(3):
        for model, opt in ((reference, optimizer), (peer.model, peer.opt)):
            opt.zero_grad()
            (model[0] * model[1]).abs().square().mean().backward()
            opt.step()
    assert_same(reference, peer.model)


def test_sparse_gradients_count_as_dense_ones(yard):
    sparse = nn.Embedding(10, 3, sparse=True)
    dense = nn.Embedding.from_pretrained(sparse.weight.detach().clone(), freeze=False)
    peer = yard.peer(sparse, target_batch_size=4)
    for model, opt in ((sparse, peer.opt), (dense, sgd(dense.parameters()))):
        model(torch.tensor([1, 1, 7])).square().mean().backward()
        opt.step()
    assert_same(sparse, dense)


def test_step_leaves_the_batchs_own_gradient_and_runs_a_closure(yard):
    peer = yard.peer(target_batch_size=8)
    for seed in range(2):
        twin = copy.deepcopy(peer.model)
        twin.zero_grad()
        expected = loss_of(twin, batch(seed, 4))
        expected.backward()

        def closure(seed=seed):
            peer.opt.zero_grad()
            loss = loss_of(peer.model, batch(seed, 4))
            loss.backward()
            return loss

        with torch.no_grad():
            assert peer.opt.step(closure) == expected
        assert torch.equal(peer.model[0].weight.grad, twin[0].weight.grad)
    assert peer.opt.local_epoch == 1


def test_a_batch_with_a_nan_is_skipped_and_the_earlier_ones_are_kept(yard, caplog):
    reference = network()
    peer = yard.peer(network(), target_batch_size=8)
    peer.step(batch(0, 4))
    peer.step((batch(1, 4)[0] * torch.nan, batch(1, 4)[1]))
    assert peer.opt.local_epoch == 0 and "NaN" in caplog.text
    peer.step(batch(2, 4))
    plain_step(reference, sgd(reference.parameters()), joined(batch(0, 4), batch(2, 4)))
    assert_same(reference, peer.model, atol=1e-6)


def test_error_feedback_keeps_what_a_lossy_codec_rounds_away(yard):
    def model():
        return nn.ParameterList([torch.zeros(1024)])

    def inner(parameters):
        return torch.optim.SGD(parameters, lr=1.0)

    options = {"target_batch_size": 8, "patience": LOCKSTEP, "compression": "int4"}
    peers = [yard.peer(model(), inner, **options) for _ in range(2)]
    acquainted(*peers)
    gradient = torch.full((1024,), 0.02)
    gradient[::64] = 1.0  # beside which the rest is below int4's resolution
    for _ in range(50):
        for peer in peers:
            peer.model[0].grad = gradient.clone()
        together(*(peer.opt.step for peer in peers))
    assert_same(*(peer.model for peer in peers))
    torch.testing.assert_close(peers[0].model[0].detach(), -50 * gradient, rtol=0, atol=0.3)
    assert peers[0].opt.last_round.bytes_sent < 1024


def test_last_bit_differences_are_left_and_real_drift_is_averaged_away(yard, monkeypatch):
    monkeypatch.setattr(weight_probe, "PROBE_EVERY", 1)
    peers = yard.peers(2, target_batch_size=8, patience=LOCKSTEP)
    lockstep(peers)
    with torch.no_grad():
        peers[0].model[0].weight.mul_(1 + 2e-7)
    lockstep(peers)
    assert peers[0].run.tip.rounds == 2
    assert not torch.equal(peers[0].model[0].weight, peers[1].model[0].weight)
    with torch.no_grad():
        peers[0].model[0].weight.mul_(1.0003)
    lockstep(peers)
    assert (peers[0].run.tip.rounds, peers[0].opt.local_epoch) == (4, 3)
    assert peers[0].opt.last_round.weights[peers[0].id] == 4
    assert_same(*(peer.model for peer in peers))


@pytest.mark.parametrize("same", [True, False])
def test_peers_with_identical_gradients_are_warned(yard, caplog, same):
    peers = yard.peers(2, target_batch_size=8, patience=LOCKSTEP)
    lockstep(peers, [batch(0, 4), batch(0 if same else 1, 4)])
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert len([text for text in warnings if "identical" in text]) == (2 if same else 0)


def test_clients_train_through_one_listening_peer(yard):
    listener = yard.peer(target_batch_size=24)
    clients = [yard.peer(swarm=yard.swarm(client_mode=True), target_batch_size=24) for _ in "ab"]
    train_to(5, listener, *clients)
    converge(listener, *clients)
    assert_same(listener.model, *(client.model for client in clients))


def test_the_dashboard_record_tells_step_samples_and_loss(yard):
    peer = yard.peer(target_batch_size=8)
    for loss in (4.0, 2.0, 1.0):
        peer.opt.report(loss=torch.tensor(loss, requires_grad=True), lr=0.1)
        peer.step()
    observer = yard.swarm()

    def record():
        return (observer.get("zswarm/training") or {}).get(f"{peer.id}/run", {})

    until(lambda: record().get("samples") == 4 and record()["step"] == 1)
    found = record()
    assert found["history"] == [[0, 3.0], [1, 1.0]]
    assert found["metrics"] == {"loss": 1.0, "lr": 0.1}
    assert (found["kind"], found["target"], found["state"]) == ("optimizer", 8, "training")
    assert found["samples_per_second"] > 0

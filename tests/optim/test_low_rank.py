import copy

import pytest
import torch
from torch import nn

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    assert_same,
    batch,
    converge,
    joined,
    lockstep,
    loss_of,
    sgd,
    train_to,
)
from tests.tensors.group import randn, same_bits
from zswarm import ConfigError
from zswarm.optim.algorithms.low_rank import expand, inner_products, orthonormal

OPTIONS = {"target_batch_size": 16, "low_rank": 2, "patience": LOCKSTEP}
torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 2))


def start(yard, count, **options):
    peers = [yard.peer(copy.deepcopy(MODEL), **OPTIONS | options) for _ in range(count)]
    acquainted(*peers)
    return peers


def test_unequal_peers_equal_power_iteration_on_the_whole_batch(yard):
    peers = [yard.peer(copy.deepcopy(MODEL), batch_size_per_step=n, **OPTIONS) for n in (4, 12)]
    acquainted(*peers)
    model = copy.deepcopy(MODEL)
    inner, matrices = sgd(model.parameters()), [model[0].weight, model[2].weight]
    errors = [torch.zeros_like(matrix) for matrix in matrices]
    bases = [[orthonormal(torch.zeros(2, n)).T for n in matrix.shape] for matrix in matrices]
    for step in range(6):
        batches = [batch(step, 4), batch(100 + step, 12)]
        lockstep(peers, batches)
        inner.zero_grad()
        loss_of(model, joined(*batches)).backward()
        for index, (matrix, error) in enumerate(zip(matrices, errors, strict=True)):
            (a, b), wanted = bases[index], error + matrix.grad
            p, q = wanted @ b, wanted.T @ a
            matrix.grad = p @ b.T + a @ (q.T - a.T @ p @ b.T)
            error.copy_(wanted - matrix.grad)
            top = nn.functional.normalize(matrix.grad.T @ p[:, 0], dim=0)
            q[:, 0] = b[:, 0].lerp(top, 0.05)
            bases[index] = torch.linalg.qr(p).Q, torch.linalg.qr(q).Q
        inner.step()
    assert peers[0].opt.local_epoch == 6
    assert_same(peers[0].model, peers[1].model)
    assert_same(peers[0].model, model, atol=1e-5)
    dense = 4 * sum(p.numel() for p in model.parameters())
    assert peers[0].opt.last_round.bytes_sent < dense / 6


def test_a_joiner_gets_the_bases_and_no_errors_and_a_checkpoint_has_both(yard):
    peers = start(yard, 3, patience=None, max_group_size=2)
    train_to(5, *peers)
    peers += start(yard, 1, patience=None, max_group_size=2)
    assert not peers[-1].opt.state_dict()["zswarm"]["low_rank_errors"]
    train_to(peers[-1].opt.local_epoch + 3, *peers)
    converge(*peers)
    assert_same(*(peer.model for peer in peers))

    saved = copy.deepcopy(peers[0].opt.state_dict())
    resumed = yard.peer(copy.deepcopy(MODEL), swarm=yard.swarm(alone=True), **OPTIONS)
    resumed.opt.load_state_dict(saved)
    for key in ("low_rank_bases", "low_rank_errors"):
        assert saved["zswarm"][key]
        torch.testing.assert_close(resumed.opt.state_dict()["zswarm"][key], saved["zswarm"][key])


@pytest.mark.parametrize("before", [None, 3])
def test_a_run_may_go_on_from_a_checkpoint_with_another_rank(yard, before):
    [old] = start(yard, 1, low_rank=before)
    old.train_to(3)
    new = yard.peer(copy.deepcopy(MODEL), swarm=yard.swarm(alone=True), **OPTIONS)
    new.opt.load_state_dict(old.opt.state_dict())
    assert_same(new.model, old.model)
    new.train_to(5)


def test_drifted_weights_are_still_repaired(yard):
    peers = start(yard, 2, batch_size_per_step=8)
    for step in range(18):
        if step == 16:
            peers[1].model[2].weight.data.mul_(1.0005)
        lockstep(peers, [batch(step, 8), batch(100 + step, 8)])
    assert_same(peers[0].model, peers[1].model, atol=1e-6)  # their momenta still differ a little


def test_the_arithmetic_has_the_same_bits_with_any_number_of_threads():
    left, right, results = randn(4, 700, seed=0), randn(4, 300, seed=1), []
    left[2], usual = left[0] * 3, torch.get_num_threads()
    for threads in (1, 4, usual):
        torch.set_num_threads(threads)
        expand(basis := orthonormal(left), right, out := torch.empty(700, 300))
        results.append((out, inner_products(left, basis)))
    assert all(map(same_bits, results[0], results[1]))
    torch.testing.assert_close(results[0][1], left @ basis.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(basis @ basis.T, torch.eye(4))
    torch.testing.assert_close(out, basis.T @ right)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"low_rank": 0}, "low_rank"),
        ({"compression": "int8"}, "lossy"),
        ({"overlap": True}, "alone"),
    ],
)
def test_what_cannot_work_is_refused(yard, options, hint):
    with pytest.raises(ConfigError, match=hint):
        start(yard, 1, **options)

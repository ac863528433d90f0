"""Every layout, aliasing and dtype of a model's tensors, and changes to them while training."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import zswarm
from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    batch,
    converge,
    lockstep,
    loss_of,
    network,
    plain_step,
    sgd,
    values,
)
from tests.optim.odd_tensors import Wrapped, assert_buffers, odd_buffers, through_a_file
from tests.waiting import until

LARGE_BATCH = {"target_batch_size": 4}
# With these, DiLoCo on one peer is the wrapped optimizer alone.
DILOCO = {"sync_every": 1, "outer_lr": 1.0, "outer_momentum": 0.0}
both_methods = pytest.mark.parametrize("method", [LARGE_BATCH, DILOCO], ids=["batch", "diloco"])


def quantized(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.full((3,), seed + 1.0), 0.5, 0, torch.qint8)


def with_buffers(buffers, seed=0):
    model = network(seed)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


@both_methods
def test_buffers_of_every_kind_pass_whole_through_rounds_joiners_and_checkpoints(yard, method):
    options = {**method, "patience": LOCKSTEP}
    first = yard.peer(with_buffers(odd_buffers(0)), **options)
    first.step()
    joiner = yard.peer(with_buffers(odd_buffers(1), 1), **options)
    assert_buffers(joiner.model, odd_buffers(0))
    acquainted(first, joiner)
    lockstep([first, joiner])
    resumed = yard.peer(with_buffers(odd_buffers(2), 2), run_id="resumed", **method)
    resumed.opt.load_state_dict(through_a_file(joiner.opt.state_dict()))
    for peer in (first, joiner, resumed):
        assert_buffers(peer.model, odd_buffers(0))
        assert peer.model.expanded.stride() == (0, 1)


OPAQUE = {
    "coo": lambda seed: (torch.eye(3) * (seed + 1)).to_sparse(),
    "quantized": quantized,
    "wrapped": lambda seed: Wrapped(torch.full((3,), seed + 1.0)),
}


@pytest.mark.parametrize("make", OPAQUE.values(), ids=OPAQUE)
def test_a_buffer_that_cannot_be_averaged_must_be_equal_and_constant(yard, make):
    first = yard.peer(with_buffers({"graph": make(0)}), **LARGE_BATCH)
    first.step()
    with pytest.raises(zswarm.SchemaMismatchError, match="frozen buffer 'graph'"):
        yard.peer(with_buffers({"graph": make(1)}), **LARGE_BATCH)
    joiner = yard.peer(with_buffers({"graph": make(0)}, 1), **LARGE_BATCH)
    assert torch.equal(joiner.model[0].weight, first.model[0].weight)
    joiner.opt.close()
    first.model.graph = make(0)
    first.step()
    first.model.graph = make(1)
    with pytest.raises(zswarm.ConfigError, match=r"buffer 'graph' has changed.*persistent=False"):
        first.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3).expand(2, 3),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: torch.eye(3).to_sparse(),
        lambda: Wrapped(torch.ones(3)),
    ],
)
def test_a_parameter_that_cannot_be_written_is_refused_unless_it_is_frozen(yard, make):
    model = network()
    model.odd = nn.Parameter(make())
    with pytest.raises(zswarm.ConfigError, match=r"parameter 'odd' is .* or freeze it"):
        yard.peer(model, **LARGE_BATCH)
    model.odd.requires_grad_(False)
    peer = yard.peer(model, **LARGE_BATCH)
    peer.step()
    assert peer.opt.local_epoch == 1


def test_a_buffer_that_views_a_parameter_does_not_undo_the_outer_step(yard):
    plain, viewed = network(), network()
    viewed.register_buffer("view", viewed[0].weight.detach().t())
    for name, model in {"plain": plain, "viewed": viewed}.items():
        peer = yard.peer(model, run_id=name, sync_every=2)
        for step in range(4):
            peer.step(batch(step, 4))
    assert_same(viewed[0], plain[0])
    assert torch.equal(viewed.view.t(), viewed[0].weight)


@both_methods
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_stepped_as_in_torch(yard, method):
    def twice(parameters):
        first, *others = parameters
        return adam([first, *others, first])

    reference, peer = network(), yard.peer(network(), twice, **method)
    optimizer = twice(reference.parameters())
    for step in range(4):
        if step == 2:
            donor, peer = peer, yard.peer(network(1), twice, **method)
            donor.opt.close()
        plain_step(reference, optimizer, batch(step, 4))
        peer.step(batch(step, 4))
    assert_same(reference, peer.model, atol=1e-6)


class Twins(nn.Module):
    """Tied by one Parameter, or by two that share their memory."""

    def __init__(self, by_memory):
        super().__init__()
        self.first = nn.Parameter(torch.eye(6)[:, :2].clone())
        self.second = nn.Parameter(self.first.data) if by_memory else self.first

    def forward(self, x):
        return x @ self.first + x.tanh() @ self.second


def test_parameters_that_share_memory_keep_their_local_progress_once(yard):
    def train(run_id, by_memory):
        def peer(model):
            inner = functools.partial(torch.optim.SGD, lr=0.1)
            return yard.peer(model, inner, run_id=run_id, sync_every=1, patience=0.0)

        fast, slow = peer(Twins(by_memory)), peer(Twins(by_memory))
        acquainted(fast, slow)
        fast.step(batch(0, 4))
        until(lambda: slow.run.backlog)
        slow.step(batch(1, 4))  # on top of a round that it has only watched
        return slow.model.first

    assert torch.allclose(train("memory", True), train("one", False), atol=1e-6)
    with pytest.raises(zswarm.ConfigError, match=r"'first' and 'second' share memory.*fragments=1"):
        yard.peer(Twins(True), sync_every=2, fragments=2)


CHANGES = {
    "resized": (
        lambda m: m.stat.resize_(5),
        r"buffer 'stat' changed from \(3,\) float32 to \(5,\)",
    ),
    "none": (lambda m: setattr(m, "stat", None), "buffer 'stat' was removed or set to None"),
    "integer": (lambda m: setattr(m, "stat", m.stat.long()), "buffer 'stat' changed .* int64"),
    "sparse": (lambda m: setattr(m, "stat", m.stat.to_sparse()), "buffer 'stat' changed between"),
    "filled": (lambda m: setattr(m, "later", torch.ones(1)), "buffer 'later' was added"),
    "added": (lambda m: m[0].register_buffer("x", torch.ones(1)), "buffer '0.x' was added"),
    "untied": (lambda m: setattr(m, "twin", m.stat + 1), "buffer 'twin' was added, or untied"),
    "grown": (lambda m: setattr(m[2].bias, "data", torch.ones(3)), "parameter '2.bias' changed"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_that_is_converted_after_wrapping_trains_as_in_plain_torch(yard, dtype):
    peer, reference = yard.peer(network(), target_batch_size=4), network()
    for model, opt in ((peer.model, peer.opt), (reference, sgd(reference.parameters()))):
        model.to(dtype)
        for seed in range(3):
            inputs, targets = (part.to(dtype) for part in batch(seed, 4))
            (model(inputs) - targets).square().mean().backward()  # old mse_loss takes no bfloat16
            opt.step()
            opt.zero_grad()
    assert_same(reference, peer.model, atol=1e-7)


@pytest.mark.parametrize(("change", "message"), CHANGES.values(), ids=CHANGES)
def test_a_change_that_peers_cannot_follow_is_refused_by_name(yard, change, message):
    stat = torch.ones(3)
    peer = yard.peer(with_buffers({"stat": stat, "twin": stat, "later": None}), **DILOCO)
    peer.step()
    before = peer.model[2].weight.clone()
    change(peer.model)
    with pytest.raises(zswarm.ConfigError, match=message):
        peer.opt.step()
    assert peer.opt.local_epoch == 1 and torch.equal(peer.model[2].weight, before)


@both_methods
def test_a_buffer_resized_during_a_background_round_is_named_and_the_others_go_on(yard, method):
    good, bad = (yard.peer(with_buffers({"stat": torch.ones(0)}), **method) for _ in range(2))
    acquainted(good, bad)
    bad.model.stat.resize_(4)
    good.train_to(2)
    for _ in range(2):
        with pytest.raises(zswarm.ConfigError, match=r"buffer 'stat' changed.*one forward pass"):
            bad.step()


@both_methods
def test_replaced_tensors_and_modules_are_followed(yard, method):
    def change(model):
        model[0].weight.data = model[0].weight.data.t().contiguous().t()
        model[1].running_mean = model[1].running_mean.clone()
        model[1].register_buffer("cache", torch.ones(2), persistent=False)
        norm = copy.deepcopy(model[1])
        norm.weight, norm.bias = model[1].weight, model[1].bias
        model[1] = norm

    reference = network(norm=True)
    optimizer = torch.optim.AdamW(reference.parameters())
    peer = yard.peer(network(norm=True), lambda p: torch.optim.AdamW(p, fused=True), **method)
    for step in range(4):
        if step == 2:
            change(peer.model)
        plain_step(reference, optimizer, batch(step, 4))
        peer.step(batch(step, 4))
    assert torch.allclose(peer.model[0].weight, reference[0].weight, atol=1e-6)
    saved = peer.opt.state_dict()["zswarm"]["buffers"]
    assert torch.equal(saved["1.running_var"], peer.model[1].running_var)


def quantisation_aware(seed, version):
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), *network(seed))
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    return quantization.prepare_qat(model)


@both_methods
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 0], ids=["default", "unfused"])
def test_quantisation_aware_training_equals_plain_torch(yard, method, version):
    def model(seed):
        made = quantisation_aware(seed, version)
        if version == 0:  # the remedy that the refusal gives
            made(batch(9, 4)[0])
        return made

    reference, peer = model(0), yard.peer(model(0), **method)
    optimizer = sgd(reference.parameters())
    for step in range(4):
        if step == 2:
            donor, peer = peer, yard.peer(model(1), **method)
            donor.opt.close()
        plain_step(reference, optimizer, batch(step, 4))
        peer.step(batch(step, 4))
    assert_same(reference, peer.model, atol=1e-6)


@pytest.mark.parametrize("method", [{"target_batch_size": 8}, {"sync_every": 1}], ids=str)
def test_layers_frozen_after_wrapping_can_be_unfrozen_before_a_peer_joins(yard, method):
    def peer():
        return yard.peer(inner=adam, patience=LOCKSTEP, **method)

    def train(peers, steps):
        acquainted(*peers)
        while peers[0].opt.local_epoch < steps:
            for each in peers:
                each.model[0].requires_grad_(each.opt.local_epoch >= 3)
            lockstep(peers)

    peers = [peer(), peer()]
    frozen = values(peers[0].model[0])
    train(peers, 3)
    assert_same(frozen, peers[1].model[0])
    train(peers, 5)
    peers.append(peer())
    train(peers, 7)
    converge(*peers)
    assert not torch.equal(frozen["weight"], peers[2].model[0].weight)
    assert_same(*(each.model for each in peers))


def test_the_other_ways_to_unfreeze_point_to_that_one(yard):
    model, advice = network(), "wrap it, and freeze them afterwards"
    model[0].requires_grad_(False)
    peer = yard.peer(model, **LARGE_BATCH)
    peer.step()
    with pytest.raises(zswarm.SchemaMismatchError, match=advice):
        yard.peer(**LARGE_BATCH)
    with pytest.raises(zswarm.ConfigError, match=advice):
        peer.opt.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    model[0].requires_grad_(True)
    loss_of(model, batch(0, 4)).backward()
    with pytest.raises(zswarm.ConfigError, match=f"'0.weight' was unfrozen.*{advice}"):
        peer.opt.step()

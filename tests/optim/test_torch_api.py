"""The wrappers as torch optimizers, and the arguments that they refuse."""

import copy
import warnings

import pytest
import torch

import zswarm
from tests.optim.kit import (
    acquainted,
    assert_same,
    batch,
    converge,
    joined,
    loss_of,
    network,
    plain_step,
    sgd,
)
from zswarm import ConfigError


def fused(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, fused=True)


@pytest.mark.parametrize("inner", [sgd, fused])
def test_an_overflow_under_a_stock_grad_scaler_skips_one_batch_of_one_peer(yard, inner):
    peers = [yard.peer(network(), inner, target_batch_size=8, patience=0.0) for _ in range(2)]
    scalers = [torch.amp.GradScaler("cpu") for _ in peers]
    for index, seed, factor in [(0, 0, 1.0), (1, 1, 1e38), (1, 2, 1.0)]:
        acquainted(*peers)
        peer, scaler = peers[index], scalers[index]
        assert peer.opt.local_epoch == 0
        peer.opt.zero_grad()
        scaler.scale(factor * loss_of(peer.model, batch(seed, 4))).backward()
        scaler.step(peer.opt)
        scaler.update()
    converge(*peers)
    assert scalers[1].get_scale() == scalers[0].get_scale() / 2
    reference = network()
    plain_step(reference, inner(reference.parameters()), joined(batch(0, 4), batch(2, 4)))
    assert_same(reference, *(peer.model for peer in peers), atol=1e-6)


def test_a_step_inside_autocast_accumulates_in_fp32(yard):
    reference, peer = network(), yard.peer(network(), target_batch_size=8)
    optimizer = sgd(reference.parameters())
    for seed in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            (loss_of(reference, batch(seed, 4)) / 2).backward()
            peer.step(batch(seed, 4))
    optimizer.step()
    assert_same(reference, peer.model, atol=1e-7)


@pytest.mark.parametrize("made_on", ["wrapped", "wrapper"])
def test_a_frameworks_own_scheduler_steps_have_no_effect_and_warn_once(yard, made_on):
    peer = yard.peer(target_batch_size=8)
    scheduler = torch.optim.lr_scheduler.StepLR(
        peer.opt if made_on == "wrapper" else peer.opt.wrapped, step_size=1, gamma=0.5
    )
    peer.opt.scheduler = scheduler
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(6):
            peer.step()
            scheduler.step()
    assert [str(warning.message) for warning in caught] == [
        "zswarm steps this scheduler itself, so scheduler.step() has no effect"
    ]
    assert peer.opt.param_groups[0]["lr"] == 0.05 / 8
    peer.opt.close()
    assert type(scheduler) is torch.optim.lr_scheduler.StepLR


def test_it_is_a_torch_optimizer_with_live_groups_and_working_hooks(yard):
    peer = yard.peer(network(), target_batch_size=8)
    opt, calls = peer.opt, []
    assert isinstance(opt, torch.optim.Optimizer) and "'run'" in repr(opt)
    opt.register_step_post_hook(lambda *_: calls.append("batch"))
    opt.wrapped.register_step_post_hook(lambda *_: calls.append("global"))
    opt.load_state_dict(opt.state_dict())
    opt.param_groups[0]["lr"] = 0.0
    peer.step()
    peer.step()
    assert calls == ["batch", "global", "batch"]
    assert_same(network(), peer.model)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(opt)


def test_the_batch_size_may_be_a_tensor_and_must_be_known(yard):
    opt = yard.peer(target_batch_size=8, batch_size_per_step=None).opt
    with pytest.raises(ConfigError, match="batch_size_per_step"):
        opt.step()
    for size in (-1, 2.5, "3", True):
        with pytest.raises(ConfigError, match="batch_size must"):
            opt.step(batch_size=size)
    opt.step(batch_size=torch.ones(5).sum())
    opt.batch_size_per_step = 6
    opt.step()
    assert opt.total_samples == 11
    with pytest.raises(ConfigError, match="loss must be one number"):
        opt.report(loss=torch.ones(2))


def test_parameters_that_the_run_does_not_know_are_refused(yard):
    model = network()
    model[0].requires_grad_(False)
    peer = yard.peer(model, target_batch_size=4)
    with pytest.raises(ConfigError, match="fixed"):
        peer.opt.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
    model[0].requires_grad_(True)
    with pytest.raises(ConfigError, match="unfrozen"):
        peer.step()


def plateau(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


BAD = [
    {"run_id": ""},
    {"run_id": "a\nb"},
    {"target_batch_size": 0},
    {"batch_size_per_step": 0},
    {"max_grad_norm": 0},
    {"accumulate_on": "tape"},
    {"model": "gpt"},
    {"model": network(1)},
    {"scheduler": 0.1},
    {"scheduler": plateau},
    {"scheduler": lambda _: torch.optim.lr_scheduler.StepLR(sgd(network().parameters()), 1)},
    {"min_group_size": 0},
    {"max_group_size": 1},
    {"timeout": 0},
    {"patience": -1},
    {"compression": "zip"},
    {"compression": lambda name, size: 8},
    {"reduction": "max"},
    {"allow_state_sharing": "yes"},
    {"check_frozen": None},
    {"process_group": "world"},
    {"optimizer": torch.optim.SGD},
    {"optimizer": torch.optim.LBFGS(network().parameters())},
    {"swarm": "localhost:1"},
    {"sync_every": 0},
    {"sync_every": 8, "fragments": 9},
    {"sync_every": 8, "fragments": 5},
    {"sync_every": 8, "fragments": 2, "overlap_steps": 5},
    {"sync_every": 8, "outer_lr": float("nan")},
    {"sync_every": 8, "outer_momentum": 1},
]


@pytest.mark.parametrize("bad", BAD, ids=lambda bad: list(bad)[-1])
def test_a_bad_argument_is_named_and_leaves_the_swarm_usable(yard, bad):
    swarm = yard.swarm()
    kind = zswarm.DiLoCo if "sync_every" in bad else zswarm.Optimizer
    good = {"swarm": swarm, "optimizer": sgd(network().parameters()), "run_id": "run"}
    if kind is zswarm.Optimizer:
        good["target_batch_size"] = 8
    with pytest.raises(ConfigError, match=list(bad)[-1]):
        kind(**{**good, **bad})
    yard.peer(swarm=swarm, target_batch_size=4).train_to(1)


def test_a_sharded_model_is_refused_on_a_torch_whose_fsdp2_is_a_prototype(yard, monkeypatch):
    monkeypatch.delattr("torch.distributed.tensor.DTensor", raising=False)
    shard = type("DTensor", (torch.nn.Parameter,), {})(torch.ones(2))
    with pytest.raises(ConfigError, match="torch 2.6 or later"):
        zswarm.DiLoCo(yard.swarm(), torch.optim.SGD([shard], 0.1), run_id="run", sync_every=1)


def test_a_second_optimizer_of_one_run_on_one_swarm_is_refused(yard):
    first = yard.peer(target_batch_size=4)
    with pytest.raises(ConfigError, match="run"):
        yard.peer(swarm=first.swarm, target_batch_size=4)
    first.train_to(1)
    yard.peer(swarm=first.swarm, run_id="other", target_batch_size=4).train_to(1)


def test_a_compression_function_sees_the_parameters_names(yard):
    asked = {}

    def choose(name, size):
        asked[name] = size
        return "int8" if size > 10 else "none"

    yard.peer(network(norm=True), target_batch_size=4, compression=choose).train_to(1)
    assert asked == {name: p.numel() for name, p in network(norm=True).named_parameters()}

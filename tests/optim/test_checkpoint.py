"""Checkpoints: what they hold, and how a wrong one is refused."""

import copy
import pathlib
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from tests.optim.kit import adam, assert_same, batch, network, plain_step, values
from tests.optim.odd_tensors import through_a_file
from zswarm import ConfigError

STORED = pathlib.Path(__file__).parent / "checkpoints"
KINDS = {"optimizer": {"target_batch_size": 4}, "diloco": {"sync_every": 4, "fragments": 2}}


def decay(step, rate):
    return rate**step


class Decay:
    def __init__(self):
        self.rate, self.function = 0.8, decay

    def __call__(self, step):
        return self.function(step, self.rate)


SCHEDULERS = {
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, partial(decay, rate=0.8)),
    "object": lambda opt: lr_scheduler.LambdaLR(opt, Decay()),
    "milestones": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 8, 8]),
    "cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20),
    "sequence": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.MultiStepLR(opt, [4])], [3]
    ),
}


def lone(yard, seed, kind="optimizer", scheduler="milestones"):
    options = {"scheduler": SCHEDULERS[scheduler], "swarm": yard.swarm(alone=True), **KINDS[kind]}
    return yard.peer(network(seed, norm=True), adam, **options)


def feed(peer, steps):
    for step in steps:
        peer.step(batch(step, 4))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_stopped_run_resumes_exactly_from_a_checkpoint(yard, scheduler):
    whole, resumed = (lone(yard, seed, scheduler=scheduler) for seed in range(2))
    feed(whole, range(5))
    resumed.opt.load_state_dict(through_a_file(whole.opt.state_dict()))
    assert (resumed.opt.local_epoch, resumed.opt.total_samples) == (5, 20)
    for peer in (whole, resumed):
        feed(peer, range(5, 10))
    assert_same(whole.model, resumed.model)
    assert whole.opt.scheduler.get_last_lr() == resumed.opt.scheduler.get_last_lr()


def test_a_loaded_state_shares_no_memory_with_its_source(yard):
    source, loader = lone(yard, 0), lone(yard, 1)
    feed(source, range(2))
    loader.opt.load_state_dict(source.opt.state_dict())
    before = copy.deepcopy(source.opt.state_dict()["state"])
    feed(loader, range(2))
    torch.testing.assert_close(source.opt.state_dict()["state"], before, rtol=0, atol=0)


def test_a_checkpoint_holds_no_pending_gradient(yard):
    source, loader = (yard.peer(swarm=yard.swarm(alone=True), target_batch_size=8) for _ in "ab")
    feed(source, range(3))
    feed(loader, range(1))
    loader.opt.load_state_dict(source.opt.state_dict())
    feed(loader, range(1))
    assert loader.opt.local_epoch == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_checkpoint_of_format_1_resumes_as_it_did_when_it_was_written(yard, kind):
    stored = torch.load(STORED / f"{kind}-1.pt", weights_only=True)
    assert stored["checkpoint"]["zswarm"]["format"] == 1
    peer = lone(yard, 1, kind)
    peer.opt.load_state_dict(stored["checkpoint"])
    for x, y in zip(stored["inputs"], stored["targets"], strict=True):
        peer.step((x, y))
    assert peer.opt.local_epoch == stored["local_epoch"]
    # The bias before BatchNorm has a gradient of pure rounding noise, which Adam magnifies.
    stable = [name for name in stored["weights"] if name not in ("0.bias", "1.running_mean")]
    states = values(peer.model), stored["weights"]
    assert_same(*({name: state[name] for name in stable} for state in states), atol=1e-4)


def test_a_plain_optimizers_state_goes_to_the_wrapped_one_and_back(yard):
    model = network(norm=True)
    plain = adam(model.parameters())
    plain_step(model, plain, batch(0, 4))
    peer = lone(yard, 0)
    peer.opt.load_state_dict(plain.state_dict())
    other = adam(network(norm=True).parameters())
    other.load_state_dict(peer.opt.state_dict())
    torch.testing.assert_close(other.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (lambda s: s["zswarm"].update(format=2), "format 2.*upgrade"),
        (lambda s: s["zswarm"].update(kind="diloco"), "kind 'diloco'"),
        (lambda s: s["zswarm"].update(shard=[1, 4]), "shard 1 of 4"),
        (lambda s: s["zswarm"]["parameters"].update({"3.bias": torch.ones(3)}), "'3.bias' is"),
        (lambda s: s["zswarm"]["buffers"].popitem(), "2 buffers, and the model has 3"),
        (lambda s: s["zswarm"]["history"].update(step=-1), "damaged"),
        (lambda s: s["zswarm"].pop("scheduler"), "damaged"),
        (lambda s: s["zswarm"].update(shard=[torch.inf, 1]), "damaged"),
        (lambda s: s["zswarm"].update(format=torch.ones(2)), "damaged"),
        (lambda s: s["zswarm"]["scheduler"].update(missed="1"), "damaged"),
        (lambda s: s["zswarm"]["scheduler"]["state"].update(last_epoch="1"), "last_epoch"),
        (lambda s: s["state"].update({0: 5}), "damaged"),
        (lambda s: s["state"][0].update(exp_avg=torch.ones(1)), "'exp_avg' of parameter 0"),
        (lambda s: s["param_groups"][0].update(betas=(0.9,)), "betas"),
        (lambda s: s["param_groups"][0]["params"].pop(), "parameter groups"),
        (lambda s: s["param_groups"][0].pop("params"), "not an optimizer's"),
        (lambda s: s.update(state=[1]), "not an optimizer's"),
        (lambda s: s.clear(), "not an optimizer's"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_changes_nothing(yard, damage, told):
    source, loader = lone(yard, 0), lone(yard, 1)
    feed(source, range(2))
    state = through_a_file(source.opt.state_dict())
    damage(state)
    with pytest.raises(ConfigError, match=told):
        loader.opt.load_state_dict(state)
    assert_same(network(1, norm=True), loader.model)
    assert loader.opt.local_epoch == 0 and not loader.opt.state


STOCK = [
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize("name", [name for name in STOCK if hasattr(torch.optim, name)])
def test_a_joiner_takes_the_state_of_each_of_torchs_optimizers(yard, name):
    def make():
        model = torch.nn.Linear(6, 2, bias=False)
        return yard.peer(model, getattr(torch.optim, name), target_batch_size=4, timeout=10)

    first = make()
    first.train_to(2)
    states = (peer.opt.state_dict()["state"] for peer in (first, make()))
    torch.testing.assert_close(*states)

"""Optimizers with awkward attributes and methods, and state that no honest peer would send."""

import copy
import fractions

import pytest
import torch

from tests.optim.kit import adam, assert_same, network
from zswarm.optim.state.serialization import TAG, Decoder, Encoder


def test_a_tensor_that_is_both_an_attribute_and_state_survives_a_load(yard):
    class Aliasing(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.1, momentum=0.9)
            first = self.param_groups[0]["params"][0]
            self.velocity = self.state[first]["momentum_buffer"] = torch.zeros_like(first)

    peer = yard.peer(inner=Aliasing, target_batch_size=4)
    peer.train_to(3)
    saved = copy.deepcopy(peer.opt.state_dict())
    peer.train_to(4)
    peer.opt.load_state_dict(saved)
    assert saved["state"][0]["momentum_buffer"].any()
    assert_same(saved["state"], peer.opt.state_dict()["state"])


def test_settings_that_cannot_be_saved_keep_nobody_from_saving_or_joining(yard, caplog):
    class Keeping(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.1)
            self.given, self.names = parameters, {torch.nn.Tanh(): "activation"}

    first = yard.peer(inner=Keeping, target_batch_size=4)
    first.train_to(2)
    first.opt.load_state_dict(first.opt.state_dict())
    assert yard.peer(inner=Keeping, target_batch_size=4).opt.local_epoch == 2
    assert caplog.text.count("keeps its own Keeping.names") == 1 and "given" not in caplog.text


def test_a_method_that_would_step_outside_the_run_is_not_forwarded(yard):
    class TwoSteps(torch.optim.SGD):
        def second_step(self):
            super().step()

    with pytest.raises(AttributeError, match="outside the run"):
        yard.peer(inner=TwoSteps, target_batch_size=4).opt.second_step()


def test_a_plain_state_that_the_script_holds_outlasts_the_load_of_another(yard):
    peer = yard.peer(inner=adam, target_batch_size=4)
    peer.train_to(1)
    old = copy.deepcopy(peer.opt.wrapped.state_dict())
    peer.train_to(3)
    held = peer.opt.wrapped.state_dict()
    expected = held["state"][0]["exp_avg"].clone()
    peer.opt.load_state_dict(old)
    peer.opt.load_state_dict(held)
    assert torch.equal(peer.opt.state[peer.model[0].weight]["exp_avg"], expected)


def test_clipping_under_diloco_moves_no_anchor_at_a_resume_and_stops_no_joiner(yard):
    peer = yard.peer(network(), sync_every=4)
    for _ in range(6):
        peer.step()
    for parameter in peer.model.parameters():
        parameter.data.clamp_(-0.01, 0.01)
    saved = copy.deepcopy(peer.opt.state_dict())
    assert yard.peer(sync_every=4).opt.local_epoch == 1
    resumed = yard.peer(swarm=yard.swarm(alone=True), sync_every=4)
    resumed.opt.load_state_dict(saved)
    resumed.step()
    outer = resumed.opt.state_dict()["zswarm"]["outer"]
    assert outer["steps"] == 3
    assert_same(saved["zswarm"]["outer"]["anchor"], outer["anchor"])


class Plain:
    def __init__(self, value=0):
        self.value = value


def call(name, *arguments, number=0, items=()):
    return TAG, "call", number, name, arguments, None, items or [], {}


HUGE = call("builtins.range", 10**15, number=1)


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (call("builtins.list", HUGE), None),
        (call("collections.deque", HUGE), None),
        (call("collections.deque", items=HUGE), None),
        (call("fractions.Fraction", "1e999999999"), None),
        (call("torch.Tensor", 10**15), torch.zeros(1)),
        (call(f"{Plain.__module__}.Plain", "chosen by the peer"), Plain()),
    ],
)
def test_a_peer_chooses_no_size_and_no_constructor(saved, own):
    with pytest.raises(TypeError):
        Decoder().decode(saved, own, "the state")


@pytest.mark.parametrize("value", [range(10**15), fractions.Fraction(1, 3), 1 + 2j])
def test_small_descriptions_of_honest_values_still_arrive(value):
    assert Decoder().decode(Encoder().encode(value, "the state"), None, "the state") == value

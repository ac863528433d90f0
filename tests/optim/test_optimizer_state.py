"""A saved optimizer state is installed in the layout and the dtype that the optimizer assumes."""

import copy
import io

import pytest
import torch
from torch import nn

import zswarm
from tests.optim.kit import assert_same, network, sgd
from tests.optim.odd_tensors import Wrapped, through_a_file
from zswarm.optim.distributed import replica_group


class MasterWeights(torch.optim.Optimizer):
    """Keeps more than its parameters' dtype can hold."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(master=p.float().clone(), count=torch.tensor(2**60), mode="plain")
            state["count"] += 1
            p.copy_(state["master"].sub_(p.grad, alpha=0.01))


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def step_on_ones(peer):
    for p in peer.model.parameters():
        p.grad = torch.arange(p.numel()).view(p.shape).to(p).mul(0.01).add(torch.zeros_like(p))
    peer.opt.step()


def test_a_joiner_gets_the_moments_in_the_layout_of_its_parameters(yard):
    def peer():
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return yard.peer(model, lambda p: torch.optim.AdamW(p, fused=True), target_batch_size=4)

    donor = peer()
    step_on_ones(donor)
    joiner = peer()
    ours, theirs = (each.opt.state[each.model.weight]["exp_avg"] for each in (joiner, donor))
    assert ours.stride() == joiner.model.weight.stride()
    assert torch.equal(ours, theirs)


def test_state_that_is_wider_than_its_parameter_is_not_cast(yard):
    def peer(**options):
        return yard.peer(network().bfloat16(), MasterWeights, target_batch_size=4, **options)

    donor, resumed = peer(), peer(run_id="resumed")
    step_on_ones(donor)
    resumed.opt.load_state_dict(donor.opt.state_dict())
    for other in (peer(), resumed):
        for ours, theirs in zip(other.opt.state.values(), donor.opt.state.values(), strict=True):
            assert ours["mode"] == "plain"
            assert_same(*({key: s[key] for key in ("master", "count")} for s in (ours, theirs)))


def test_the_checkpoint_of_a_wider_model_is_cast_as_in_torch(yard):
    wide = yard.peer(network(), target_batch_size=4)
    wide.step()
    narrow = yard.peer(network().bfloat16(), run_id="narrow", target_batch_size=4)
    narrow.opt.load_state_dict(wide.opt.state_dict())
    assert {s["momentum_buffer"].dtype for s in narrow.opt.state.values()} == {torch.bfloat16}


def test_a_load_reuses_the_memory_of_the_old_state(yard):
    peer = yard.peer(network(), sgd, target_batch_size=4)
    peer.step()
    saved = copy.deepcopy(peer.opt.state_dict())
    peer.step()
    before = [state["momentum_buffer"] for state in peer.opt.state.values()]
    peer.opt.load_state_dict(saved)
    for index, (old, state) in enumerate(zip(before, peer.opt.state.values(), strict=True)):
        assert state["momentum_buffer"] is old
        assert torch.equal(old, saved["state"][index]["momentum_buffer"])


def test_a_joiner_gets_sparse_momentum(yard):
    donor = yard.peer(nn.Embedding(2000, 3, sparse=True), momentum, sync_every=1)
    donor.model(torch.arange(0, 2000, 3)).square().sum().backward()
    donor.opt.step()
    joiner = yard.peer(nn.Embedding(2000, 3, sparse=True), momentum, sync_every=1)
    ours, theirs = (
        each.opt.state[each.model.weight]["momentum_buffer"] for each in (joiner, donor)
    )
    assert ours.is_sparse and torch.equal(ours.to_dense(), theirs.to_dense())


def test_state_tensors_that_are_one_stay_one_and_the_others_stay_apart(yard):
    class KeepsMore(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, momentum=0.9)

    def peer(**options):
        return yard.peer(network(), KeepsMore, target_batch_size=4, **options)

    donor, resumed = peer(), peer(run_id="resumed")
    donor.step()
    resumed.step()
    counter, total, twins = torch.tensor(3), torch.ones(2000), torch.zeros(2)
    for state in donor.opt.state.values():
        state.update(step=counter, total=total, low=torch.zeros(2), high=torch.ones(2))
    for state in resumed.opt.state.values():
        state.update(low=twins, high=twins)
    resumed.opt.load_state_dict(through_a_file(donor.opt.state_dict()))
    for other in (peer(), resumed):
        first, *_, last = other.opt.state.values()
        assert first["step"] is last["step"] and first["total"] is last["total"]
        assert (first["low"].tolist(), first["high"].tolist()) == ([0, 0], [1, 1])


def test_packed_state_is_refused_to_a_joiner_by_name(yard):
    donor = yard.peer(target_batch_size=4)
    donor.step()
    donor.opt.state[donor.model[0].bias]["packed"] = Wrapped(torch.ones(8))
    with pytest.raises(zswarm.NoDonorError, match="'packed' of parameter 1 is a quantized"):
        yard.peer(target_batch_size=4, timeout=1.5)


def test_sparse_state_reaches_the_other_ranks_of_a_joiner():
    stream, sparse = io.BytesIO(), torch.eye(3).to_sparse()
    packer = replica_group._Packer(stream)
    packer.dump({"momentum_buffer": sparse})
    sent = (tensor.contiguous() for tensor in packer.tensors)
    stream.seek(0)
    arrived = replica_group._Unpacker(stream, lambda *_: next(sent)).load()
    assert torch.equal(arrived["momentum_buffer"].to_dense(), sparse.to_dense())

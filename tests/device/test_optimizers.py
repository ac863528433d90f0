"""On a device, both optimizers give what they give on the CPU."""

import contextlib
import io
import math

import pytest
import torch
from torch import nn

import zswarm
from tests.device.kit import backward, peer_on, step, train_to, weights
from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    network,
    rounds_held_back,
    sgd,
    together,
)
from tests.waiting import until
from zswarm.tensors import buckets, devices

METHODS = {
    "host": {"target_batch_size": 12, "max_grad_norm": 0.5},
    "device": {"target_batch_size": 12, "accumulate_on": "device"},
    "diloco": {"sync_every": 4, "fragments": 2},
}
each_method = pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
each_home = pytest.mark.parametrize("home", ["cpu", "device"])


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that tensors are cut, and there are several."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 160)


def twins(yard, device, make=lambda: network(norm=True), **options):
    """Two runs of one peer each."""
    return [peer_on(yard, d, make(), run_id=str(d), **options) for d in ("cpu", device)]


def assert_alike(here, there, atol=1e-5):
    assert here.opt.local_epoch == there.opt.local_epoch
    assert here.opt.total_samples == there.opt.total_samples
    ours, theirs = weights(here), weights(there)
    # Plain torch too rounds a step on bfloat16 differently from one device to another.
    torch.testing.assert_close(ours.pop("narrow", None), theirs.pop("narrow", None))
    assert_same(ours, theirs, atol=atol)


@each_method
def test_a_peer_trains_as_on_the_cpu(yard, device, options):
    peers = twins(yard, device, **options)
    for peer in peers:
        for seed in range(9):
            step(peer, seed, size=3 + seed % 3)
    assert peers[0].opt.local_epoch >= 2
    assert_alike(*peers)


@pytest.mark.parametrize(
    "options",
    [
        {"sync_every": 2, "density": 1 / 64},
        {"target_batch_size": 8, "low_rank": 1},
        {"target_batch_size": 8, "low_rank": 1, "accumulate_on": "device"},
        {"target_batch_size": 8, "overlap": True},
        {"target_batch_size": 8, "overlap": True, "accumulate_on": "device"},
    ],
    ids=["sparseloco", "low_rank", "low_rank on device", "overlap", "overlap on device"],
)
def test_the_methods_for_thin_links_train_as_on_the_cpu(yard, device, options):
    peers = twins(yard, device, **options)
    for peer in peers:
        for seed in range(9):
            # So that both apply an overlapped round at the same batch.
            with rounds_held_back(*[peer] * ("overlap" in options)):
                step(peer, seed)
            until(lambda peer=peer: peer.run.activity is None)
    assert peers[0].opt.local_epoch == 4
    assert_alike(*peers)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = network()
        self.image = nn.Parameter(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
        self.turned = nn.Parameter(torch.randn(9, 7).T)
        self.narrow = nn.Parameter(torch.randn(50).bfloat16())
        self.wave = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
        self.rare, self.never = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        self.nothing = nn.Parameter(torch.ones(0))
        self.register_buffer("mask", torch.tensor([0.5, -math.inf]))

    def forward(self, x):
        odd = self.image.square().mean() + self.turned.sum() + self.narrow.float().mean()
        odd = odd + torch.view_as_real(self.wave).sum() + self.nothing.sum()
        return self.trunk(x) + odd / 100 + (self.rare if len(x) == 5 else 0)


@each_method
def test_any_layout_and_dtype_trains_as_on_the_cpu(yard, device, options):
    peers = twins(yard, device, Mixed, **options)
    for peer in peers:
        for seed in range(9):
            step(peer, seed, size=3 + seed % 4)
    assert_alike(*peers, atol=1e-4)


@pytest.mark.parametrize("compression", ["none", "int8"])
@each_method
def test_peers_on_a_device_and_on_the_cpu_train_one_model(yard, device, options, compression):
    options = {**options, "patience": LOCKSTEP, "min_group_size": 2, "compression": compression}
    peers = [peer_on(yard, place, **options) for place in (device, "cpu")]
    peers[0].model.cpu()  # each moves after wrapping, and so does the second's round buffer
    peers[1].model.to(device)
    acquainted(*peers)
    together(*(lambda peer=peer: train_to(peer, 3) for peer in peers))
    with contextlib.ExitStack() as stack:
        for peer in peers if "sync_every" in options else ():
            stack.enter_context(peer.opt.global_weights())
        assert_alike(*peers)


def test_local_steps_that_a_round_did_not_carry_stay_on_top_of_its_result(yard, device):
    slow_ones = []
    for place in ("cpu", device):
        options = {"sync_every": 3, "patience": 0.0, "run_id": str(place)}
        fast, slow = peer_on(yard, "cpu", **options), peer_on(yard, place, **options)
        acquainted(fast, slow)
        step(slow, 7)
        train_to(fast, 1)
        step(slow, 8)
        assert slow.opt.last_round.weights == {fast.id: 12, slow.id: 4}
        # An integer buffer takes one contributor's value, and either may be that one.
        assert slow.model[1].num_batches_tracked.item() in (1, 3)
        slow.model[1].num_batches_tracked.zero_()
        slow_ones.append(slow)
    assert_alike(*slow_ones)


@each_home
@pytest.mark.parametrize("bad", [{1}, {2}, {1, 2, 3}, {4}])
def test_a_batch_that_is_not_finite_is_left_out(yard, device, home, bad, caplog):
    peers = twins(yard, device, Mixed, target_batch_size=12, accumulate_on=home)
    for peer in peers:
        caplog.clear()
        peer.opt.step(batch_size=0)
        for seed in range(1, 12):  # only the bad batches use `rare`
            step(peer, seed, *((5, math.nan) if seed in bad else (4, 1)))
        assert "skipped a batch" in caplog.text
    assert_alike(*peers, atol=1e-4)
    assert peers[1].model.rare.tolist() == [1, 1]


@pytest.mark.parametrize("options", [{"target_batch_size": 16}, {"sync_every": 4}])
def test_a_loader_s_batch_that_proves_not_to_be_finite_comes_again(yard, device, options):
    peer, seen = peer_on(yard, device, **options), []
    for index, indices in enumerate(zswarm.DataLoader(peer.opt, range(40), 4, shuffle=False)):
        backward(peer, index, scale=math.nan if index in (2, 5) else 1.0)
        peer.opt.step()
        seen += indices.tolist() * (index not in (2, 5))
    assert sorted(seen) == list(range(40)) and peer.opt.total_samples == 40


def test_diloco_steps_on_zeros_for_a_batch_that_is_not_finite(yard, device, caplog):
    peers = twins(yard, device, network, inner=lambda p: torch.optim.SGD(p, 0.1), sync_every=3)
    for peer in peers:
        caplog.clear()
        for seed in range(4):
            step(peer, seed, scale=math.inf if seed == 1 else 1)
        assert "skipped a batch" in caplog.text
    assert peers[1].opt.last_round.weights == {peers[1].id: 8}
    assert all(values.isfinite().all() for values in weights(peers[1]).values())


@each_method
def test_peers_whose_batches_are_all_bad_go_on_when_good_ones_come(yard, device, options):
    peers = [peer_on(yard, device, patience=0.0, timeout=20, **options) for _ in range(2)]
    for seed in range(6):
        for peer in peers:
            step(peer, seed, scale=math.nan)
    assert {peer.opt.total_samples for peer in peers} == {0}
    train_to(peers[0], 1)
    assert all(values.isfinite().all() for values in weights(peers[0]).values())


@each_home
@pytest.mark.parametrize("place", ["cpu", "device"])
def test_a_global_step_leaves_the_scripts_gradients_as_they_were(yard, device, home, place):
    place = device if place == "device" else place
    peer = peer_on(yard, place, Mixed(), target_batch_size=8, accumulate_on=home, max_grad_norm=0.1)
    step(peer, 0, size=5)
    backward(peer, 1)
    before = [None if p.grad is None else p.grad.clone() for p in peer.model.parameters()]
    peer.opt.step()
    assert peer.opt.local_epoch == 1
    torch.testing.assert_close([p.grad for p in peer.model.parameters()], before, rtol=0, atol=0)


@each_method
def test_a_joiner_gets_the_state_and_a_checkpoint_resumes(yard, device, options):
    first = peer_on(yard, device, inner=adam, **options)
    train_to(first, 2)
    file = io.BytesIO()
    torch.save(first.opt.state_dict(), file)
    joiner = peer_on(yard, device, network(5, norm=True), inner=adam, **options)
    assert joiner.opt.local_epoch == 2
    torch.testing.assert_close(joiner.opt.state_dict()["state"], first.opt.state_dict()["state"])
    joiner.opt.close()
    until(lambda: not first.run.others)
    resumed = peer_on(yard, device, network(6, norm=True), inner=adam, run_id="again", **options)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    resumed.opt.load_state_dict(saved)
    for peer in (first, resumed):
        train_to(peer, 4)
    assert_alike(first, resumed)


@each_method
def test_a_model_may_move_after_wrapping_and_between_any_two_batches(yard, device, options):
    still, moving = (yard.peer(Mixed(), run_id=name, **options) for name in "ab")
    for seed, place in enumerate([device, "cpu", device, device, "cpu", "cpu", device, device]):
        moving.model.to(place)
        for peer in (still, moving):
            step(peer, seed, size=5 if seed == 3 else 4)
    assert_alike(still, moving, atol=1e-4)


@pytest.mark.parametrize("inner", [sgd, adam])
@each_method
def test_a_joiner_may_move_its_model_after_wrapping(yard, device, options, inner):
    first = yard.peer(network(), inner=inner, **options)
    train_to(first, 2)
    still, joiner = (yard.peer(network(1), inner=inner, **options) for _ in range(2))
    for swarm in (first.swarm, still.swarm):
        swarm.close()
    joiner.model.to(device)
    train_to(joiner, 4)
    twin = yard.peer(network(), inner=inner, run_id="twin", **options)
    twin.opt.load_state_dict(still.opt.state_dict())
    train_to(twin, 4)
    assert_alike(twin, joiner, atol=1e-4)
    assert all(anchor.is_cpu for anchor in getattr(joiner.opt.algorithm, "anchor", []))


@each_method
def test_accelerate_may_move_the_model_and_the_state_after_wrapping(yard, device, options):
    move = pytest.importorskip("accelerate.optimizer").move_to_device
    peers = [yard.peer(network(), inner=adam, run_id=name, **options) for name in "ab"]
    for peer in peers:
        train_to(peer, 1)
    peers[1].model.to(device)  # these two lines are what prepare() does
    peers[1].opt.load_state_dict(move(peers[1].opt.state_dict(), device))
    for peer in peers:
        train_to(peer, 3)
    assert_alike(*peers, atol=1e-4)
    assert all(anchor.is_cpu for anchor in getattr(peers[1].opt.algorithm, "anchor", []))


@each_method
def test_other_threads_read_after_the_trainers_stream(yard, device, options):
    module = torch.get_device_module(device)
    slow, fast = (peer_on(yard, place, patience=0.0, **options) for place in (device, "cpu"))
    acquainted(slow, fast)
    stream = module.Stream(device)
    stream.wait_stream(module.current_stream(device))
    with module.stream(stream):
        step(slow, 0)
        backward(slow, 1)  # it moves the running statistics
        train_to(fast, 1)
        assert fast.opt.last_round.weights[slow.id] == 4
        fast.opt.close()
        step(slow, 2)
        backward(slow, 3)
        joiner = peer_on(yard, "cpu", **options)
        assert joiner.opt.local_epoch == 1
    module.synchronize()


@each_method
def test_a_device_without_float64_or_streams_trains_as_the_cpu(yard, device, like_mps, options):
    peers = twins(yard, device, **options)
    for peer in peers:
        train_to(peer, 2)
    assert_alike(*peers)


@each_method
def test_only_the_trainer_uses_a_device_that_allows_one_thread(
    yard, device, sim, like_mps, options, monkeypatch
):
    monkeypatch.setattr(devices, "SINGLE_THREADED", {device.type})
    sim.threads()
    donor = peer_on(yard, device, patience=0.0, **options)
    train_to(donor, 1)
    others = []

    def join_and_train():
        others.append(peer_on(yard, "cpu", patience=0.0, **options))
        acquainted(donor, *others)
        train_to(others[0], 2)

    def come_by():
        until(lambda: donor.opt.step(batch_size=0) or donor.opt.local_epoch == 2)

    together(join_and_train, come_by)
    assert donor.id in others[0].opt.last_round.peers
    assert not [name for name in sim.threads() if name.startswith("zswarm")]

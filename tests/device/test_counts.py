"""What crosses between the host and the device, and what the device holds: counted, not timed."""

import pytest
import torch

from tests.device.kit import backward, peer_on, stack_of, step, train_to
from tests.device.simulated import Counts
from tests.optim.kit import acquainted
from zswarm.tensors import buckets

# For three batches a global step, and a model of one bucket with float and integer buffers.
# The one unpinned copy holds a byte for each batch, which says if it was finite.
EXPECTED = {
    "host": (
        {"target_batch_size": 12},
        [Counts(downloads=1), Counts(uploads=1, downloads=1), Counts(5, 7, 1, 8)],
    ),
    "device": (
        {"target_batch_size": 12, "accumulate_on": "device"},
        [Counts(), Counts(), Counts(3, 6, 1, 8)],
    ),
    "diloco": ({"sync_every": 3}, [Counts(), Counts(), Counts(3, 6, 1, 9)]),
}


@pytest.mark.parametrize("layers", [4, 40])
@pytest.mark.parametrize(("options", "expected"), EXPECTED.values(), ids=EXPECTED)
def test_copies_do_not_grow_with_the_tensors_and_only_a_global_step_waits(
    yard, device, sim, layers, options, expected
):
    peer = peer_on(yard, device, stack_of(layers), **options)
    train_to(peer, 1)
    counted = []
    for seed in range(3):
        backward(peer, seed)
        with sim.counting() as counts:
            peer.opt.step()
        counted.append(counts)
    assert peer.opt.local_epoch == 2
    assert counted == expected


def test_looking_for_a_first_ports_mistakes_makes_no_batch_wait(yard, device, sim, caplog):
    peer = peer_on(yard, device, stack_of(4), target_batch_size=48, accumulate_on="device")
    for seed in range(12):
        backward(peer, seed)
        torch.nn.utils.clip_grad_norm_(peer.model.parameters(), 0.01)
        with sim.counting() as counts:
            peer.opt.step()
        assert counts == Counts() or seed in (0, 1, 11)  # the first two set up the weights' guard
    assert "clipped to a norm of 0.01" in caplog.text


def test_copies_grow_with_the_bytes(yard, device, sim, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1024)
    peer = peer_on(yard, device, torch.nn.Sequential(*stack_of(2, 96)), target_batch_size=12)
    train_to(peer, 1)
    step(peer, 0)
    backward(peer, 1)
    with sim.counting() as counts:
        peer.opt.step()
    assert counts == Counts(uploads=4, downloads=4)  # 866 floats


def lean_adam(parameters):
    """Its temporaries have the size of one tensor, and so hide nothing."""
    return torch.optim.AdamW(parameters, foreach=False)


def peak_of(device, work):
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    work()
    return module.max_memory_allocated(device)


@pytest.mark.parametrize("options", [options for options, _ in EXPECTED.values()], ids=EXPECTED)
def test_catching_up_does_not_raise_the_peak(yard, device, options, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1 << 16)
    options = {**options, "inner": lean_adam, "patience": 0.0}
    base = torch.get_device_module(device).memory_allocated(device)
    peer = peer_on(yard, device, stack_of(40, 128), **options)
    training = peak_of(device, lambda: train_to(peer, 2))
    ahead = peer_on(yard, "cpu", stack_of(40, 128), **options)
    acquainted(peer, ahead)
    train_to(ahead, 4)
    assert peak_of(device, lambda: step(peer, 0)) <= training  # it replays two steps
    assert peer.opt.local_epoch == 4
    acquainted(peer, ahead)
    assert peak_of(device, peer.opt.load_state_from_peers) <= training
    if device.type == "sim":  # a GPU's libraries have workspaces
        each = (training - base) / sum(p.numel() for p in peer.model.parameters())
        assert each < (21.5 if "accumulate_on" in options else 17.5)

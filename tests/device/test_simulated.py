"""The simulated device catches what the other tests rely on it to catch."""

import copy

import pytest
import torch

from tests.device.simulated import Counts
from tests.optim.kit import adam, assert_same, batch, network, plain_step


def test_a_model_trains_as_on_the_cpu(device):
    here = network(norm=True)
    there = copy.deepcopy(here).to(device)
    for model, place in ((here, "cpu"), (there, device)):
        plain_step(model, adam(model[-1].parameters()), [t.to(place) for t in batch(0, 4)])
    assert_same(here, there.cpu(), atol=1e-5)


def test_tensors_of_two_devices_do_not_mix(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)


def test_copies_and_waits_are_counted(device, sim):
    with sim.counting() as counts:
        values = torch.ones(2).to(device)
        values.tolist()
        values.sum().item()
    assert counts == Counts(uploads=1, downloads=2, unpinned_copies=2, waits=3)


def test_an_asynchronous_download_arrives_only_at_a_wait(device, sim):
    host = torch.zeros(2, pin_memory=True)
    host.copy_(torch.ones(2, device=device), non_blocking=True)
    assert host.tolist() == [0, 0]
    torch.sim.current_stream().record_event().synchronize()
    assert host.tolist() == [1, 1]


def test_the_source_of_an_upload_must_not_change_before_a_wait(device, sim):
    host = torch.zeros(2, pin_memory=True)
    host.to(device, non_blocking=True)
    host += 1
    with pytest.raises(RuntimeError, match="while an upload"):
        torch.sim.synchronize()


def test_a_stream_must_wait_for_the_one_that_wrote(device, sim):
    values, other = torch.ones(2, device=device), torch.sim.Stream(device)
    with torch.sim.stream(other), pytest.raises(RuntimeError, match="is using"):
        values.sum()
    other.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(other):
        assert values.sum().item() == 2


def test_the_peak_is_the_most_that_was_held(device, sim):
    torch.sim.reset_peak_memory_stats()
    torch.empty(1000, device=device)
    assert torch.sim.max_memory_allocated() - torch.sim.memory_allocated() == 4000


def test_float64_can_be_refused(device, like_mps):
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=device).double()

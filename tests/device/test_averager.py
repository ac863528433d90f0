import pytest
import torch

from tests.averaging import step_all
from tests.optim.kit import together
from tests.tensors import test_snapshot as snapshots
from tests.tensors.group import run_round, workspace
from tests.tensors.test_workspace import check_zoo, zoo
from zswarm.errors import ConfigError
from zswarm.tensors import devices


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_peers_on_a_device_and_on_the_cpu_end_with_the_same_bits(device, compression):
    on_host = zoo(1)
    mixed = {
        n: on_host[n] if len(n) % 2 and n != "embedding" else t for n, t in zoo(1, device).items()
    }
    check_zoo([zoo(0, device), mixed, zoo(2)], [0, 1, 3], compression)


def test_reads_wait_for_the_callers_stream_and_copy_no_model_on_the_device(device):
    module = torch.get_device_module(device)
    tensors = [torch.zeros(2**22, device=device) for _ in range(2)]
    spaces = [workspace([tensor]) for tensor in tensors]
    module.synchronize()
    module.reset_peak_memory_stats()
    with module.stream(module.Stream(device)):
        for _ in range(100):
            tensors[0].add_(1)
        spaces[0].check()
    run_round(spaces, chunk_elements=2**18)
    assert module.max_memory_allocated() - module.memory_allocated() < 2**23
    assert tensors[1].eq(50).all()


def test_a_round_makes_as_many_copies_for_4_tensors_as_for_40(device, sim, swarms, team):
    counted = []
    for count in (4, 40):
        members = [
            team.add(
                swarm,
                tensors=[torch.full((400 // count,), value, device=device) for _ in range(count)],
                prefix=f"{team.prefix}-{count}",
                target_group_size=2,
            )
            for swarm, value in zip(swarms, (1.0, 3.0), strict=False)
        ]
        step_all(members)
        with sim.counting() as counts:
            step_all(members)
        counted.append(counts)
        assert torch.cat(members[0].tensors).eq(2).all()
    assert counted[0] == counted[1]
    assert counted[0].unpinned_copies == counted[0].pinned_allocations == 0


def test_a_snapshot_carries_any_dtype_shape_and_stride(device, monkeypatch):
    snapshots.check_odd_tensors(monkeypatch, device)


def test_a_snapshot_and_a_load_follow_the_users_stream(device, swarms, team):
    module = torch.get_device_module(device)
    with module.stream(module.Stream(device)):
        donor, joiner = (team.add(s, tensors=[torch.zeros(9, device=device)]) for s in swarms[:2])
        with donor.averager.get_tensors():
            donor.tensor.fill_(7)
        joiner.averager.load_state_from_peers(timeout=30)
        assert joiner.tensor.eq(7).all()


@pytest.fixture
def one_thread(device, like_mps, monkeypatch):
    monkeypatch.setattr(devices, "SINGLE_THREADED", {device.type})


def test_a_device_that_allows_one_thread_is_averaged_only_while_the_caller_waits(
    device, one_thread, swarms, team
):
    members = [
        team.add(swarm, tensors=[torch.full((9,), value, device=device)], target_group_size=2)
        for swarm, value in zip(swarms, (1.0, 3.0), strict=False)
    ]
    together(*(member.step for member in members))
    assert members[0].tensor.eq(2).all()
    for call in (members[0].averager.step, members[0].averager.load_state_from_peers):
        with pytest.raises(ConfigError, match="wait=False"):
            call(wait=False)


def test_a_snapshot_keeps_off_a_device_that_allows_one_thread(
    device, one_thread, sim, swarms, team
):
    donor = team.add(swarms[0], tensors=[torch.zeros(9, device=device)])
    joiner = team.add(swarms[1], tensors=[torch.zeros(9)])
    with donor.averager.get_tensors():
        donor.tensor.fill_(7)
    with sim.counting() as counts:
        joiner.averager.load_state_from_peers(timeout=30)
    assert joiner.tensor.eq(7).all() and counts.downloads == 0

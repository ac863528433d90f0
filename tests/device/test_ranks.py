"""Jobs of several ranks: on NCCL with one for each GPU, and otherwise two on gloo."""

import os
import subprocess
from pathlib import Path

import torch
import torch.distributed as dist

from tests.torchrun import job_command
from zswarm.optim.distributed.replica_group import ReplicaGroup


def test_a_job_trains_as_one_process_does(device):
    ranks = torch.cuda.device_count() if device.type == "cuda" else 2
    job = subprocess.run(
        job_command("tests.device.ranks_script", device.type, ranks=ranks),
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stdout + job.stderr


def test_a_default_backend_that_cannot_carry_host_tensors_gets_none(device, sim, monkeypatch):
    """init_process_group() calls its backend "undefined", and on a GPU has only NCCL."""
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    answers = {
        "get_rank": 0,
        "get_world_size": 2,
        "get_process_group_ranks": [0, 1],
        "get_backend": "undefined",
        "get_backend_config": "sim:nccl",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    given = []
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: given.append(tensor.device))
    assert ReplicaGroup(None, sharded=False).total(3) == [3]
    assert given == [device]

"""One rank of a job under torchrun. It checks itself against the same training in one process."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zswarm
from tests.device.simulated import SimulatedDevice
from tests.optim.kit import assert_same, batch, joined, loss_of, network, sgd
from tests.optim.site_script import whole
from tests.torchrun import exit_rank

METHODS = {
    "host": (zswarm.Optimizer, {"target_batch_size": 8, "max_grad_norm": 0.5}),
    "device": (zswarm.Optimizer, {"target_batch_size": 8, "accumulate_on": "device"}),
    "diloco": (zswarm.DiLoCo, {"sync_every": 2}),
}


def train(model, device, parts, method, run_id, group=None):
    """Each batch is made of these ranks' parts. A global step has two."""
    kind, options = METHODS[method]
    if "target_batch_size" in options:
        options = {**options, "target_batch_size": 8 * dist.get_world_size(group)}
    options = {**options, "batch_size_per_step": 4, "model": model, "process_group": group}
    with (
        zswarm.Swarm() as swarm,
        kind(swarm, sgd(model.parameters()), run_id=run_id, **options) as opt,
    ):
        for step in range(6):
            data = joined(*(batch(100 * rank + step, 4) for rank in parts))
            opt.zero_grad()
            loss_of(model, [part.to(device) for part in data]).backward()
            opt.step()
        assert opt.local_epoch == 3
    return {name: values.cpu() for name, values in whole(model).items()}


def spread(engine, device):
    model = network(width=7).to(device)
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if engine == "fsdp":
        return fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    return model


def main(name):
    if name == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group()
        engines = {"ddp": device, "fsdp": device}
    else:
        # gloo cannot carry the simulated device's tensors, so there each rank takes all parts.
        SimulatedDevice()
        dist.init_process_group("gloo")
        cpu = torch.device("cpu")
        engines = {"ddp": cpu, "fsdp": cpu, "whole batches": torch.device(name, 0)}
    alone, _ = dist.new_subgroups(1)
    everyone = range(dist.get_world_size())
    for method in METHODS:
        expected = train(network(width=7), "cpu", everyone, method, "reference", alone)
        for engine, device in engines.items():
            parts = everyone if engine == "whole batches" else [dist.get_rank()]
            found = train(spread(engine, device), device, parts, method, engine)
            assert_same(expected, found, atol=1e-5)
    exit_rank()


if __name__ == "__main__":
    main(sys.argv[1])

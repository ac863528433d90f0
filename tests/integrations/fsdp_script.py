"""One FSDP2 site under torchrun, sharded with CPU offload and by accelerate."""

import copy
from unittest import mock

import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import zswarm
from tests.optim.kit import adam, loss_of, network
from tests.optim.site_script import rank_batch, whole
from zswarm.optim.state.tensor_views import is_sharded, local, shaped_like

METHODS = {
    "optimizer": (zswarm.Optimizer, {"target_batch_size": 8, "max_grad_norm": 0.5}),
    "diloco": (zswarm.DiLoCo, {"sync_every": 1, "outer_lr": 1.0, "outer_momentum": 0.0}),
}


def wrap(swarm, model, method):
    kind, options = METHODS[method]
    inner = adam(model.parameters())
    return kind(swarm, inner, run_id=method, batch_size_per_step=4, model=model, **options)


def train(model, opt, steps):
    for step in steps:
        loss_of(model, rank_batch(0, dist.get_rank(), step)).backward()
        opt.step()
        opt.zero_grad()


def offloaded():
    model, mesh = network(width=7), init_device_mesh("cpu", (2,))
    policy = CPUOffloadPolicy(pin_memory=False)  # pinning needs an accelerator
    fully_shard(model[0], mesh=mesh, offload_policy=policy)
    return fully_shard(model, mesh=mesh, offload_policy=policy)


def mesh_on_a_device():
    """What offload means to a tensor: its mesh is on another device than its shard."""
    return mock.patch.object(DeviceMesh, "device_type", "meta")


def fsdp_accelerator():
    """accelerate chooses FSDP only on GPUs and the like, but its code for that runs on a CPU."""
    accelerator = Accelerator(cpu=True)
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    return accelerator


def fsdp_variants(swarm):
    seen, model, accelerator = {}, offloaded(), fsdp_accelerator()
    with mesh_on_a_device():
        weight = model[0].weight
        seen["gradient"] = local(shaped_like(weight, local(weight) + 1)), local(weight) + 1
        with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
            try:
                wrap(swarm, model, "optimizer")
            except zswarm.ConfigError as error:
                seen["nccl alone"] = str(error)
    for method in METHODS:
        with wrap(swarm, model := offloaded(), method) as opt:
            train(model, opt, range(2))
            saved = copy.deepcopy(opt.state_dict())
        with wrap(swarm, model := offloaded(), method) as opt:
            opt.load_state_dict(saved)
            train(model, opt, [2])
            seen[f"offload {method}"] = opt.local_epoch, whole(model)
        model = accelerator.prepare(network(width=7))
        assert is_sharded(model[0].weight)
        with wrap(swarm, model, method) as opt:
            train(model, accelerator.prepare_optimizer(opt), range(3))
            seen[f"accelerate {method}"] = opt.local_epoch, whole(model)
    with wrap(swarm, model := network(width=7), "optimizer") as opt:
        try:
            train(*accelerator.prepare(model, opt), [0])
        except zswarm.ConfigError as error:
            seen["wrapped first"] = str(error)
    return seen

"""One of two ranks whose partner fails in turn in several ways. It prints what it saw as JSON."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zswarm


def wrap(swarm, run_id, target, sharded=False):
    model = torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.zeros_(model.weight)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    inner = torch.optim.SGD(model.parameters(), lr=1)
    options = {"run_id": run_id, "batch_size_per_step": 1, "target_batch_size": target}
    return model, zswarm.Optimizer(swarm, inner, model=model, **options)


def step(model, opt, gradient=1.0):
    """Returns the name of its error."""
    opt.zero_grad()
    model(torch.full((1, 1), gradient)).sum().backward()
    try:
        opt.step()
    except Exception as error:
        return type(error).__name__


def one_rank_closes(swarm, rank):
    model, opt = wrap(swarm, "closes", 2)
    if rank == 0:
        opt.close()
    return step(model, opt)


def one_rank_cannot_accumulate(swarm, rank):
    model, opt = wrap(swarm, "accumulates", 6, sharded=True)
    step(model, opt, 100.0)

    def fail(*_):
        del opt.algorithm.take_batch
        raise MemoryError

    if rank == 1:
        opt.algorithm.take_batch = fail
    error = step(model, opt, 100.0)
    while not opt.local_epoch:
        step(model, opt)
    return error, model.weight.to_local().item()


def one_rank_dies_during_a_round(swarm, rank):
    model, opt = wrap(swarm, "dies", 2)
    step(model, opt)
    if rank == 1:
        dist.broadcast = lambda *_, **__: os._exit(0)
    return step(model, opt)


def main(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    with zswarm.Swarm() as swarm:
        for failure in (one_rank_closes, one_rank_cannot_accumulate, one_rank_dies_during_a_round):
            print(json.dumps(failure(swarm, rank)), flush=True)
    os._exit(0)  # gloo may not shut down without its other rank


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

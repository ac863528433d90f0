"""One site of a run, under torchrun. Each rank saves what it saw, for the test to compare."""

import argparse
import copy
import io
import itertools
import pathlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import zswarm
from tests.optim.kit import LOCKSTEP, adam, batch, loss_of, network
from tests.torchrun import exit_rank
from zswarm.averager import Averager


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def rank_batch(site, rank, step):
    return batch(1000 * site + 100 * rank + step, 4)


class Branches(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.trunk, self.rare, self.never = network(seed), network(seed + 1), network(seed + 2)

    def forward(self, x, rare=False):
        return self.trunk(x) + (self.rare(x) if rare else 0)


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).clone() for k, v in state.items()
    }


def distribute(model, engine):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fsdp.fully_shard(model[0], mesh=mesh)
    return fsdp.fully_shard(model, mesh=mesh)


def train(opt, model, site, epoch):
    """The data follows from the run's position, so the test can repeat it in one process."""
    local = 0
    while opt.local_epoch < epoch:
        before = opt.local_epoch
        opt.zero_grad()
        loss_of(model, rank_batch(site, dist.get_rank(), 10 * before + local)).backward()
        opt.step()
        local = local + 1 if opt.local_epoch == before else 0


def company(swarm, name):
    """Meet the other site, whatever it has been doing."""
    if dist.get_rank() == 0:
        with Averager(swarm, [], prefix=name) as meeting:
            meeting.step(timeout=90)
    dist.barrier()


def fail_one_shard(opt):
    """Rank 1's round fails once, after the jobs have met. Rank 0's round commits."""
    averager = opt._driver.runner.averagers.averager(0, lossless=False)

    def fail(**_):
        del averager.step
        raise zswarm.RoundError("a shard's round failed")

    if dist.get_rank() == 1:
        averager.step = fail


def unsharded_root(swarm, site):
    """FSDP2 leaves the root's parameters whole after a forward pass, and uses them again."""
    x = batch(0, 4)[0]
    model = distribute(network(), "fsdp")
    seen = {}

    def compare(moment):
        with torch.no_grad():
            output, plain = model(x), network()
            model.reshard()
            plain.load_state_dict(whole(model))
            seen[moment] = (output - plain(x)).abs().max().item()
            model(x)

    inner = adam(model.parameters())
    compare("before wrapping")
    options = {"run_id": f"unsharded-{site}", "sync_every": 2, "model": model}
    with pytest.raises(zswarm.ConfigError, match="before any forward pass"):
        zswarm.DiLoCo(swarm, adam(model.parameters()), **options)
    compare("after a refusal")
    with zswarm.DiLoCo(swarm, inner, **options) as opt:
        saved = copy.deepcopy(opt.state_dict())
        loss_of(model, batch(1, 4)).backward()
        opt.step()
        compare("after a local step")
        with opt.global_weights():
            compare("in global_weights")
        compare("after global_weights")
        opt.load_state_dict(saved)
        compare("after a load")
    options = {"run_id": f"unsharded-batch-{site}", "target_batch_size": 8, "model": model}
    with zswarm.Optimizer(swarm, inner, **options) as opt:
        loss_of(model, batch(1, 4)).backward()
        compare("before a global step")
        opt.step(batch_size=4)
        compare("after a global step")
    return seen


def thin_links(swarm, site, engine):
    """The final weights under each method that sends less, or later."""
    methods = {
        "sparseloco": (zswarm.SparseLoCo, {"sync_every": 2}),
        "low_rank": (zswarm.Optimizer, {"target_batch_size": 16, "low_rank": 1}),
        "overlap": (zswarm.Optimizer, {"target_batch_size": 16, "overlap": True}),
    }
    seen = {}
    for name, (kind, options) in methods.items():
        model = distribute(network(width=16), engine)
        options |= {"batch_size_per_step": 4, "model": model, "min_group_size": 2, "max_steps": 3}
        try:
            opt = kind(swarm, adam(model.parameters()), run_id=name, **options)
        except zswarm.ConfigError as error:
            seen[name] = str(error)
            continue
        with opt:
            for step in itertools.takewhile(lambda _, opt=opt: not opt.finished, itertools.count()):
                opt.zero_grad()
                loss_of(model, rank_batch(site, dist.get_rank(), step)).backward()
                opt.step()
            seen[name] = whole(model)
    return seen


def two_sites(swarm, site, engine):
    """Site 0 takes two steps alone. Site 1 joins, and they take three more in lockstep."""
    seen = {}
    methods = {
        "optimizer": (zswarm.Optimizer, {"target_batch_size": 16, "max_grad_norm": 0.5}),
        "diloco": (zswarm.DiLoCo, {"sync_every": 2}),
    }
    for name, (kind, options) in methods.items():
        model = distribute(network(site, width=7), engine)
        options = {**options, "batch_size_per_step": 4, "model": model, "patience": LOCKSTEP}
        if site == 1:
            company(swarm, f"{name}-begun")
        with kind(
            swarm, adam(model.parameters()), run_id=name, scheduler=schedule, **options
        ) as opt:
            if site == 0:
                train(opt, model, site, 2)
                company(swarm, f"{name}-begun")
            company(swarm, f"{name}-joined")
            seen[f"{name} joined"] = opt.local_epoch, whole(model)
            if engine == "fsdp":
                fail_one_shard(opt)
            train(opt, model, site, 5)
            seen[name] = opt.local_epoch, whole(model), sorted(opt.last_round.weights.values())
            company(swarm, f"{name}-done")
            file = io.BytesIO()
            torch.save(opt.state_dict(), file)
        file.seek(0)
        model = distribute(network(7, width=7), engine)
        options["model"] = model
        inner = adam(model.parameters())
        with kind(swarm, inner, run_id=f"{name}-{site}", scheduler=schedule, **options) as opt:
            saved = torch.load(file, weights_only=True)
            if engine == "fsdp" or dist.get_rank() == 0:
                opt.load_state_dict(saved)
            if engine == "ddp":  # this step brings rank 0's checkpoint to the others
                opt.step(batch_size=0)
            train(opt, model, site, 6)
            seen[f"{name} resumed"] = whole(model)
    seen["thin links"] = thin_links(swarm, site, engine)
    model = distribute(network(), engine)
    options = {"target_batch_size": 8, "min_group_size": 2, "timeout": 0.2}
    with zswarm.Optimizer(swarm, adam(model.parameters()), run_id=f"lone-{site}", **options) as opt:
        try:
            opt.step(batch_size=4)
        except zswarm.NoGroupError as error:
            seen["error"] = str(error)
    unwrapped = network()
    options = {"run_id": f"unwrapped-{site}", "target_batch_size": 8}
    with zswarm.Optimizer(swarm, adam(unwrapped.parameters()), **options) as opt:
        loss_of(unwrapped, rank_batch(site, dist.get_rank(), 0)).backward()
        try:
            opt.step(batch_size=4)
        except zswarm.ConfigError as error:
            seen["unwrapped"] = str(error)
    return seen


def accelerated(swarm, steps=4):
    """bf16, accumulation, and parameters that get a gradient on some ranks and steps, or never."""
    from accelerate import Accelerator, DistributedDataParallelKwargs

    unused = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2, kwargs_handlers=[unused]
    )
    rank, ranks = accelerator.process_index, accelerator.num_processes
    bare = Branches(10 * rank)
    inner = torch.optim.SGD(bare.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    with zswarm.Optimizer(
        swarm,
        inner,
        run_id=f"accelerate-{swarm.seed if ranks == 1 else 0}",
        target_batch_size=16 * ranks,
        batch_size_per_step=8,
        model=bare,
        scheduler=schedule,
    ) as ours:
        model, opt, scheduler = accelerator.prepare(bare, ours, ours.scheduler)
        for index in range(4 * steps):
            with accelerator.accumulate(model):
                x, y = rank_batch(0, rank, index)
                accelerator.backward(nn.functional.mse_loss(model(x, uses_rare(rank, index)), y))
                opt.step()
                scheduler.step()
                opt.zero_grad()
        return {"epoch": ours.local_epoch, "weights": whole(bare)}


def uses_rare(rank, index):
    return (rank, index) in {(0, 1), (1, 11), (0, 13), (1, 13)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("engine")
    parser.add_argument("--peers", default="")
    parser.add_argument("--site", type=int, default=0)
    parser.add_argument("--out", type=pathlib.Path)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    with zswarm.Swarm(args.peers) as swarm:
        if args.engine == "accelerate":
            seen = accelerated(swarm)
        elif args.engine == "fsdp-variants":
            from tests.integrations.fsdp_script import fsdp_variants

            seen = fsdp_variants(swarm)
        elif args.engine == "unsharded":
            seen = unsharded_root(swarm, args.site)
        else:
            seen = two_sites(swarm, args.site, args.engine)
    torch.save(seen, args.out / f"{args.site}-{dist.get_rank()}.pt")
    exit_rank()


if __name__ == "__main__":
    main()

"""A job of two ranks under torchrun, with a follower and a keeper. A failed check fails the job."""

import contextlib
import pathlib
import sys

import torch
import torch.distributed as dist
from torch.distributed import fsdp

import zswarm
from tests.optim.kit import adam, assert_same, background, loss_of, network
from tests.optim.site_script import distribute, rank_batch, whole
from tests.torchrun import exit_rank

STEPS = 30
METHODS = {
    "optimizer": (zswarm.Optimizer, {"target_batch_size": 8}),
    "diloco": (zswarm.DiLoCo, {"sync_every": 1}),
}


def build(seed):
    model = network(seed, width=7, norm=True)  # 7 rows make unequal shards
    torch.nn.init.eye_(model[3].weight).requires_grad_(False)
    model[3].bias = torch.nn.Parameter(torch.zeros(1))  # and this leaves a rank with none
    model[3].forward = lambda x: x @ model[3].weight.T + model[3].bias
    return model


def from_rank_0(value):
    dist.broadcast_object_list(box := [value])
    return box[0]


def parameters(state):
    return {name: state[name] for name in ("0.weight", "0.bias", "1.weight", "3.bias")}


def follow(follower):
    seen = {}
    while not follower.finished:
        if follower.update(timeout=60):
            seen[follower.local_epoch] = parameters(whole(follower.model))
    return seen


def check(engine, method, folder):
    kind, options = METHODS[method]
    first = dist.get_rank() == 0

    def wrap(swarm, model):
        inner = adam(model.parameters())
        return kind(swarm, inner, run_id="run", model=model, max_steps=STEPS, **options)

    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(zswarm.Swarm())
        address = from_rank_0(hub.address)
        if first:
            keeper = zswarm.Keeper(hub, run_id="run", directory=folder, every=0.05)
            swarm = stack.enter_context(zswarm.Swarm(address, shared_memory=False))
            follower = zswarm.Follower(swarm, build(1), run_id="run")
        model = distribute(build(0), engine)
        with zswarm.Swarm(address) as swarm:
            opt, known = wrap(swarm, model), {0: whole(model)}
            following = background(lambda: follow(follower)) if first else None
            while not opt.finished:
                opt.zero_grad()
                loss_of(model, rank_batch(0, dist.get_rank(), opt.local_epoch)).backward()
                opt.step(batch_size=4)
                known[opt.local_epoch] = whole(model)
        if first:
            for step, seen in following.result(60).items():
                assert_same(seen, parameters(known[step]))  # so all shards were of one step
            assert_same(follower.model, known[STEPS])
            assert keeper.finished
        dist.barrier()

    with zswarm.Swarm() as hub:
        if first:
            zswarm.Keeper(hub, run_id="run", directory=folder)
            with zswarm.Swarm(hub.address) as swarm:
                pulled = zswarm.pull_weights(swarm, "run")
            assert pulled.left_out == ("3.weight",)
            assert_same({**pulled.tensors, "3.weight": build(0)[3].weight.data}, known[STEPS])
        model = distribute(build(2), engine)
        with zswarm.Swarm(from_rank_0(hub.address)) as swarm:
            assert wrap(swarm, model).finished
            assert_same(parameters(whole(model)), parameters(known[STEPS]))
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    for engine in ["ddp", *["fsdp"] * hasattr(fsdp, "fully_shard")]:
        for method in METHODS:
            check(engine, method, pathlib.Path(sys.argv[1], engine, method))
    exit_rank()

"""Two ranks under torchrun save to a folder and resume from it. Any failed check fails the job."""

import pathlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import zswarm
from tests.optim.kit import adam, assert_same, loss_of, network
from tests.optim.site_script import distribute, rank_batch, whole
from zswarm.optim.driver import checkpointer
from zswarm.optim.state.checkpoint_folder import CheckpointFolder

METHODS = {
    "optimizer": (zswarm.Optimizer, {"target_batch_size": 8}),
    "diloco": (zswarm.DiLoCo, {"sync_every": 1}),
}


def run(engine, method, folder, to, seed=0, width=7):
    """Returns the step that the constructor found, and the weights at the end."""
    kind, options = METHODS[method]
    model = distribute(network(seed, width=width), engine)
    if folder is not None:
        options = {**options, "checkpoint_dir": folder, "checkpoint_every": 1}
    with zswarm.Swarm() as swarm:
        opt = kind(swarm, adam(model.parameters()), run_id="run", model=model, **options)
        found = opt.local_epoch
        while opt.local_epoch < to:
            opt.zero_grad()
            loss_of(model, rank_batch(0, dist.get_rank(), opt.local_epoch)).backward()
            opt.step(batch_size=4)
            opt._driver._checkpointer._wait_for_writer()
    dist.barrier()
    return found, whole(model)


def check(engine, method, root):
    rank, sharded = dist.get_rank(), engine == "fsdp"
    unbroken = run(engine, method, None, 9)[1]

    def resumes(folder, step):
        found, weights = run(engine, method, folder, 9, seed=1)
        assert found == step, (engine, method, found)
        assert_same(weights, unbroken)

    run(engine, method, shared := root / "shared", 4)
    files = CheckpointFolder(shared, "run").files()
    assert len(files) == (6 if sharded else 3)
    dist.barrier()
    if rank == 0:
        files[0].path.write_bytes(b"damaged")  # under FSDP, that of rank 1
    dist.barrier()
    resumes(shared, 3)
    with pytest.raises(zswarm.ConfigError, match="cannot resume from step 9"):
        run(engine, method, shared, 9, width=9)

    # Each rank has a disk of its own, and that of rank 1 is full after step 2.
    run(engine, method, own := root / f"rank-{rank}", 2)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(checkpointer, "_save", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        run(engine, method, own, 8)
    resumes(own, 2 if sharded else 8)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    for engine in ["ddp", *["fsdp"] * hasattr(fsdp, "fully_shard")]:
        for method in METHODS:
            check(engine, method, pathlib.Path(sys.argv[1], engine, method))
    dist.destroy_process_group()

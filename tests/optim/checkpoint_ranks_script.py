"""Two ranks under torchrun save, resume and are warned. Any failed check fails the job."""

import io
import logging
import pathlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import zswarm
from tests.optim.kit import adam, assert_same, loss_of, network
from tests.optim.site_script import distribute, rank_batch, whole
from tests.torchrun import exit_rank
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
        options = {**options, "checkpoint_dir": folder, "checkpoint_every": 1, "max_steps": 9}
    with zswarm.Swarm() as swarm:
        opt = kind(swarm, adam(model.parameters()), run_id="run", model=model, **options)
        found = opt.local_epoch
        assert opt.finished == (found == 9)
        while opt.local_epoch < to:
            opt.zero_grad()
            loss_of(model, rank_batch(0, dist.get_rank(), opt.local_epoch)).backward()
            opt.step(batch_size=4)
            opt._driver._checkpointer._wait_for_writer()
    dist.barrier()
    return found, whole(model)


def warns_of_clipping(engine):
    """Under FSDP no rank's own norm is the one that the script clips to."""
    model, log = distribute(network(), engine), io.StringIO()
    logging.getLogger("zswarm.optim").addHandler(handler := logging.StreamHandler(log))
    with zswarm.Swarm() as swarm:
        opt = zswarm.Optimizer(swarm, adam(model.parameters()), run_id="a", target_batch_size=16)
        for index in range(20):
            opt.zero_grad()
            loss_of(model, rank_batch(0, dist.get_rank(), index)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            opt.step(batch_size=4)
    logging.getLogger("zswarm.optim").removeHandler(handler)
    assert log.getvalue().count("clipped to a norm of 0.2.") == (dist.get_rank() == 0)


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
    resumes(shared, 9)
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
        warns_of_clipping(engine)
        for method in METHODS:
            check(engine, method, pathlib.Path(sys.argv[1], engine, method))
    exit_rank()

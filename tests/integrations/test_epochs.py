"""Two real peers of each framework share the epochs of one dataset."""

import contextlib
import socket
import sys

import pytest
import torch
from torch.utils import data

import zswarm
from bench.processes import Launcher, close_all
from tests.integrations.counting_peer import EPOCHS, LENGTH
from zswarm.integrations.epochs import shared_loader

ACTOR = "tests.integrations.counting_peer"


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(Launcher(imports=[ACTOR])) as made:
        yield made


def two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    return [{**job, "GLOO_SOCKET_IFNAME": "lo", "RANK": r, "LOCAL_RANK": r} for r in "01"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the workers need Linux")
@pytest.mark.parametrize("method", ["optimizer", "diloco"])
@pytest.mark.parametrize("framework", ["trainer", "lightning", "accelerate"])
def test_a_job_of_two_ranks_and_a_single_process_use_each_sample_once_an_epoch(
    launcher, stack, tmp_path, framework, method
):
    node, workers = stack.enter_context(zswarm.Swarm(role="node")), []
    stack.callback(close_all, workers)
    for name, ranks, batch, accumulate in (("a", two_ranks(), 2, 2), ("b", [{}], 5, 1)):
        for environment in ranks:
            place = {"address": node.address, "folder": str(tmp_path / name), "method": method}
            workers.append(launcher.spawn(f"{ACTOR}:CountingPeer", **place, **environment))
            workers[-1].begin(framework, batch=batch, accumulate=accumulate)
    first, *others = seen = [worker.finish(120) for worker in workers]
    assert (first["finished"], first["samples"]) == (True, EPOCHS * LENGTH)
    assert all({**other, "evaluated": 0} == {**first, "evaluated": 0} for other in others)
    if method == "optimizer":
        assert first["counts"] == [EPOCHS] * LENGTH
    if framework != "accelerate":
        for each in seen:  # a peer that jumps over an epoch's end evaluates once
            assert each["evaluated"] in ([1, 2, 3], [1, 3], [2, 3], [3])
        last = f"checkpoint-{first['step']}" if framework == "trainer" else f"step-{first['step']}"
        assert [path.stem for path in tmp_path.glob("?/*")] == [last] * 2


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


class Weighted(data.DistributedSampler):
    def __iter__(self):
        return iter([0, 0, 0, 1])


ROWS = torch.arange(8)


@pytest.mark.parametrize(
    ("loader", "told"),
    [
        (data.DataLoader(Stream()), "is a stream"),
        ([data.DataLoader(ROWS)], "is a list"),
        (data.DataLoader(ROWS, 4, drop_last=True), "drop_last"),
        (data.DataLoader(ROWS, batch_sampler=[[0, 1]]), "in a way of its own"),
        (data.DataLoader(ROWS, 4, sampler=data.SubsetRandomSampler([1])), "SubsetRandomSampler"),
        (data.DataLoader(ROWS, 4, sampler=data.RandomSampler(ROWS, True)), "RandomSampler"),
        (data.DataLoader(ROWS, 4, sampler=data.SequentialSampler(ROWS[:4])), "SequentialSampler"),
        (data.DataLoader(ROWS, 4, sampler=Weighted(ROWS, 1, 0)), "Weighted"),
        (data.DataLoader(ROWS, 4, sampler=data.DistributedSampler(ROWS[:4], 1, 0)), "Distributed"),
        (data.DataLoader(ROWS, 2), "batch_size_per_step is 4"),
    ],
)
def test_a_loader_that_no_ledger_can_follow_is_refused(yard, loader, told):
    with pytest.raises(zswarm.ConfigError, match=f"{told}.*exact_epochs=False"):
        shared_loader(yard.peer(target_batch_size=4).opt, loader, 1, 0, 1)


def test_the_shared_loader_keeps_the_order_and_the_collation_of_the_scripts(yard):
    own = data.DataLoader(ROWS, 4, collate_fn=lambda rows: sum(rows).item())
    assert next(iter(shared_loader(yard.peer(target_batch_size=4).opt, own, 1, 0, 1))) == 6

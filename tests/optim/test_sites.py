"""Real torchrun jobs on gloo, against the same training in one process."""

import contextlib
import itertools
import os
import pathlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import zswarm
from tests.optim.kit import adam, assert_same, joined, loss_of, network, values
from tests.optim.site_script import Branches, accelerated, rank_batch, schedule, uses_rare
from tests.torchrun import job_command

ROOT = pathlib.Path(__file__).parents[2]


def torchrun(folder, engine, sites):
    """Returns what each rank of each site saw."""
    with contextlib.ExitStack() as stack:
        meeting_point = stack.enter_context(zswarm.Swarm())
        jobs = []
        for site in range(sites):
            log = stack.enter_context(open(folder / f"{site}.log", "w+"))
            options = f"--peers={meeting_point.address}", f"--site={site}", f"--out={folder}"
            command = job_command("tests.optim.site_script", engine, *options)
            env = {
                **os.environ,
                **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
            }
            job = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
            stack.callback(job.wait, 30)
            stack.callback(job.terminate)
            jobs.append(job)
        for job in jobs:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(150)
            assert job.returncode == 0, "\n".join(p.read_text() for p in folder.glob("*.log"))
    return [[torch.load(folder / f"{s}-{r}.pt") for r in range(2)] for s in range(sites)]


def site_batch(site, step):
    return joined(*(rank_batch(site, rank, step) for rank in range(2)))


def large_batch_reference():
    """The weights after each global step: two alone, three together, and one after a resume."""
    model = network(0, width=7)
    optimizer = adam(model.parameters())
    scheduler = schedule(optimizer)
    for step in range(6):
        alone = [site_batch(0, 10 * step), site_batch(0, 10 * step + 1)]
        parts = [site_batch(site, 10 * step) for site in range(2)] if 2 <= step < 5 else alone
        optimizer.zero_grad()
        loss_of(model, joined(*parts)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        yield values(model)


def diloco_reference():
    anchor = network(0, width=7)
    outer = torch.optim.SGD(anchor.parameters(), 0.7, momentum=0.9, nesterov=True)
    workers = [network(0, width=7) for _ in range(2)]
    inners = [adam(worker.parameters()) for worker in workers]
    schedulers = list(map(schedule, inners))
    for step in range(6):
        # While site 0 is alone, its twin takes the same steps, and so has the state of a joiner.
        sites = (0, 1) if 2 <= step < 5 else (0, 0)
        for index, local in itertools.product(range(2), range(2)):
            inners[index].zero_grad()
            loss_of(workers[index], site_batch(sites[index], 10 * step + local)).backward()
            inners[index].step()
            schedulers[index].step()
        moved = workers if step < 5 else workers[:1]
        for p, *own in zip(*(model.parameters() for model in (anchor, *moved)), strict=True):
            p.grad = (p - sum(own) / len(own)).detach()
        outer.step()
        for worker in workers:
            worker.load_state_dict(anchor.state_dict())
        yield values(anchor)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.fsdp2)])
def test_two_sites_of_two_ranks_train_as_one_process_would(tmp_path, engine):
    sites = torchrun(tmp_path, engine, sites=2)
    ranks = [*sites[0], *sites[1]]
    for name, reference, samples in [
        ("optimizer", list(large_batch_reference()), [8, 8]),
        ("diloco", list(diloco_reference()), [16, 16]),
    ]:
        assert [rank[f"{name} joined"][0] for rank in ranks] == [2] * 4
        assert_same(*(rank[f"{name} joined"][1] for rank in ranks))
        assert [rank[name][::2] for rank in ranks] == [(5, samples)] * 4
        assert_same(*(rank[name][1] for rank in ranks))
        assert_same(reference[4], ranks[0][name][1], atol=1e-5)
        assert_same(reference[5], *(rank[f"{name} resumed"] for rank in sites[0]), atol=1e-5)
    for name in ("sparseloco", "low_rank", "overlap"):
        ends = [rank["thin links"][name] for rank in ranks]
        if (name, engine) == ("overlap", "fsdp"):
            assert all("overlap must be False under FSDP" in end for end in ends)
        else:
            assert_same(*ends)
            assert not torch.equal(ends[0]["0.weight"], network(width=16)[0].weight)
    assert all("2 peers needed, 1 ready" in rank["error"] for rank in ranks)
    assert all("gradients differ" in rank["unwrapped"] for rank in ranks)


@pytest.mark.slow
def test_fsdp_computes_with_the_new_weights_after_a_forward_pass_left_the_old_ones_whole(tmp_path):
    (ranks,) = torchrun(tmp_path, "unsharded", sites=1)
    for errors in ranks:
        assert len(errors) == 8 and max(errors.values()) < 1e-6, errors


def assert_equals_plain_accumulation(seen, ranks):
    model = Branches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    scheduler = schedule(optimizer)
    for step in range(4):
        optimizer.zero_grad()
        for rank, index in itertools.product(range(ranks), range(4 * step, 4 * step + 4)):
            x, y = rank_batch(0, rank, index)
            with torch.autocast("cpu", torch.bfloat16):
                prediction = model(x, uses_rare(rank, index))
            (nn.functional.mse_loss(prediction.float(), y) / (4 * ranks)).backward()
        optimizer.step()
        scheduler.step()
    assert seen["epoch"] == 4
    assert_same(model, seen["weights"], atol=1e-4)
    assert torch.equal(seen["weights"]["never.0.weight"], Branches().never[0].weight)


def test_accelerate_with_bf16_accumulation_and_unused_parameters_on_one_rank(yard):
    state = pytest.importorskip("accelerate.state")
    try:
        with pytest.warns(UserWarning, match="has no effect"):
            seen = accelerated(yard.swarm())
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    assert_equals_plain_accumulation(seen, ranks=1)


@pytest.mark.slow
def test_accelerate_with_bf16_accumulation_and_unused_parameters_on_two_ranks(tmp_path):
    pytest.importorskip("accelerate")
    (ranks,) = torchrun(tmp_path, "accelerate", sites=1)
    assert_same(*(rank["weights"] for rank in ranks))
    assert_equals_plain_accumulation(ranks[0], ranks=2)

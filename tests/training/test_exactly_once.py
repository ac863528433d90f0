"""Real processes share a dataset out, under faults. The final weights say what has counted."""

import pytest

from bench.netlab import Lab
from tests.training.epoch_trainer import LENGTH
from tests.training.peers import call_all, until

ACTOR = "tests.training.epoch_trainer:EpochTrainer"
# DiLoCo's count cannot tell two epochs' turns of a sample apart within one round, so it has one.
METHODS = {"Optimizer": ({"target_batch_size": 96}, 2), "DiLoCo": ({"sync_every": 4}, 1)}
each_method = pytest.mark.parametrize(("method", "epochs"), METHODS.values(), ids=METHODS)


def start(run, known, method, epochs, batch_size, host=None, loader=None, **swarm):
    peer = run.spawn(known, host, ACTOR, **swarm)
    peer.call("open", **method)
    peer.call("start", batch_size=batch_size, epochs=epochs, **(loader or {}))
    return peer


def wait_for_step_of(peers):
    ids = {peer.id for peer in peers}
    until(lambda: peers[0].call("contributors") == ids, what="they share a step", every=0.02)


def assert_each_sample_counts(epochs, peers):
    call_all(peers, "hurry")
    for peer in peers:
        result = until(lambda peer=peer: peer.call("result"), what="the run ends", every=0.05)
        assert result == ({epochs}, epochs * LENGTH), peer.name


@each_method
@pytest.mark.parametrize("max_group_size", [32, 2], ids=["one group", "in stages"])
def test_under_kills_a_hang_and_late_joiners(run, method, epochs, max_group_size):
    method, peers = {**method, "max_group_size": max_group_size}, []
    for size in (8, 5, 12):
        peers.append(start(run, peers, method, epochs, size, loader={"num_workers": size // 12}))
    for size in (7, 9):
        wait_for_step_of(peers)
        peers.pop(0).worker.kill()
        peers.append(start(run, peers, method, epochs, size))
    wait_for_step_of(peers)
    hung = peers.pop()
    hung.hang("loop")
    assert_each_sample_counts(epochs, peers)
    for peer in peers:
        peer.worker.begin("close")  # which waits for the hung one
    hung.call("release", place="loop")
    assert_each_sample_counts(epochs, [hung])
    for peer in peers:
        peer.worker.finish(30)


@each_method
def test_when_the_whole_swarm_resumes_in_mid_epoch_with_other_batch_sizes(
    run, tmp_path, method, epochs
):
    method, peers = {**method, "checkpoint_dir": str(tmp_path), "checkpoint_every": 1}, []
    for size in (8, 12):
        peers.append(start(run, peers, method, epochs, size))
    until(lambda: peers[0].call("samples") > 300 and len([*tmp_path.rglob("*.pt")]) > 1, every=0.05)
    for peer in peers:
        peer.worker.kill()
    resumed = []
    for size in (3, 17, 10):
        resumed.append(start(run, resumed, method, epochs, size))
        assert 0 < resumed[-1].call("samples") < LENGTH
    assert_each_sample_counts(epochs, resumed)


@pytest.mark.netns
@pytest.mark.slow
@each_method
def test_through_a_partition_that_heals(run, stack, method, epochs):
    lab, hosts = stack.enter_context(Lab()), {}
    swarm = {"secret": "k" * 64, "shared_memory": False, "peer_timeout": 2.0}
    for size in (16, 11, 20):
        host, slow = lab.host(), {"seconds": 0.2}
        peer = start(
            run, hosts, method, epochs, size, host, slow, listen=f"{host.address}:7000", **swarm
        )
        hosts[peer] = host
    alone, *others = peers = list(hosts)
    wait_for_step_of(peers)
    for other in others:
        lab.cut(hosts[alone], hosts[other])
    wait_for_step_of([alone])
    wait_for_step_of(others)
    lab.heal()
    wait_for_step_of(peers)
    assert_each_sample_counts(epochs, peers)


@each_method
@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.fsdp2)])
def test_on_the_ranks_of_two_jobs_of_which_one_comes_late(run, tmp_path, engine, method, epochs):
    ranks = []
    for site, size in enumerate((8, 13)):
        job = [run.spawn(ranks, actor=ACTOR) for _ in range(2)]
        for index, rank in enumerate(job):
            rank.worker.begin(
                "distribute", engine=engine, rendezvous=tmp_path / f"{site}", rank=index
            )
        call_all(job, "open", **method)
        call_all(job, "start", batch_size=size, seconds=0.05, epochs=epochs)
        ranks += job
        wait_for_step_of(ranks[::2])
    assert_each_sample_counts(epochs, ranks)

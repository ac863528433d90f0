"""A peer says so whenever its weights, its step or its checkpoint are replaced."""

import copy
import logging

import pytest
import torch

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    converge,
    lockstep,
    network,
    stepped_out,
    train_to,
    values,
)
from zswarm.optim.state import weight_probe
from zswarm.protocol.training import drift

methods = pytest.mark.parametrize("options", [{"target_batch_size": 4}, {"sync_every": 1}])


def warnings(caplog, *words):
    found = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    return [text for text in found if all(word in text for word in words)]


def checkpoint_of(yard, run_id, step, **options):
    peer = yard.peer(swarm=yard.swarm(alone=True), run_id=run_id, **options)
    peer.train_to(step)
    saved, weights = copy.deepcopy(peer.opt.state_dict()), values(peer.model)
    peer.swarm.close()
    return saved, weights


def live_run(yard, **options):
    """Two peers at step 3, and a joiner."""
    peers = yard.peers(2, patience=0.0, **options)
    peers[0].train_to(3)
    converge(*peers)
    joiner = yard.peer(**{**options, "allow_foreign_checkpoints": True})
    acquainted(*peers, joiner)
    return peers, joiner


@methods
def test_joining_and_training_warn_of_nothing(yard, caplog, options):
    peers, joiner = live_run(yard, **options)
    joiner.opt.load_state_dict(joiner.opt.state_dict())
    joiner.train_to(5)
    converge(*peers, joiner)
    assert not warnings(caplog, "replace") and not warnings(caplog, "discard")


@methods
def test_every_peer_names_the_checkpoint_of_another_run_that_takes_over(yard, caplog, options):
    saved, weights = checkpoint_of(yard, "other\N{SNOWMAN}", 12, **options)
    peers, joiner = live_run(yard, **options)
    joiner.opt.load_state_dict(saved)
    for peer in peers:
        stepped_out(peer)
    converge(*peers, joiner)
    assert_same(weights, *(peer.model for peer in peers))
    source = "the run 'other\N{SNOWMAN}'"
    assert len(warnings(caplog, source, "model at step 3 is replaced", "step 12")) == 2
    assert len(warnings(caplog, source, "replaces the model of")) == 1


@methods
@pytest.mark.parametrize("labelled", [True, False], ids=["with its run_id", "without"])
def test_a_run_can_refuse_the_checkpoint_of_another(yard, caplog, options, labelled):
    saved, _ = checkpoint_of(yard, "other", 12, **options)
    if not labelled:  # as the first release wrote them
        del saved["zswarm"]["run_id"], saved["zswarm"]["history"]["origin"]
    peers, joiner = live_run(yard, allow_foreign_checkpoints=False, **options)
    weights = values(peers[0].model)
    joiner.opt.load_state_dict(saved)
    converge(*peers, joiner)
    assert joiner.opt.local_epoch == 3
    assert_same(weights, joiner.model)
    assert len(warnings(caplog, "(step 12) is discarded", "allow_foreign_checkpoints")) == 1


def test_a_run_that_refuses_other_runs_still_takes_its_own_later_checkpoint(yard):
    options = {"target_batch_size": 4, "allow_foreign_checkpoints": False}
    first = yard.peer(**options)
    first.train_to(2)
    early = copy.deepcopy(first.opt.state_dict())
    first.train_to(9)
    late = copy.deepcopy(first.opt.state_dict())
    first.swarm.close()
    restarted = yard.peer(**options)
    restarted.opt.load_state_dict(early)
    restarted.train_to(3)
    loader = yard.peer(**options)
    loader.opt.load_state_dict(late)
    converge(restarted, loader)
    assert restarted.opt.local_epoch == 9


@methods
def test_an_older_checkpoint_is_discarded_with_one_warning_that_says_how_to_roll_back(
    yard, caplog, options
):
    first = yard.peer(**options)
    first.train_to(2)
    saved, weights = copy.deepcopy(first.opt.state_dict()), values(first.model)
    first.train_to(6)
    joiner = yard.peer(**options)
    joiner.opt.load_state_dict(saved)
    converge(first, joiner)
    (told,) = warnings(caplog, "discarded")
    assert "(step 2)" in told and "ahead, at step 6 of peer-0" in told and "new run_id" in told

    rolled_back = yard.peers(2, run_id="run-2", **options)
    rolled_back[0].opt.load_state_dict(saved)
    converge(*rolled_back)
    assert [peer.opt.local_epoch for peer in rolled_back] == [2, 2]
    assert_same(weights, *(peer.model for peer in rolled_back))


def test_weights_that_a_script_loads_into_a_running_run_are_discarded_aloud(yard, caplog):
    first = yard.peer(target_batch_size=4)
    first.train_to(2)
    joiner = yard.peer(target_batch_size=4)
    joiner.model.load_state_dict(network(77).state_dict())
    joiner.step()
    assert len(warnings(caplog, "that the script loaded are discarded")) == 1


def test_a_step_that_goes_back_after_a_partition_is_explained(yard, caplog):
    saved, _ = checkpoint_of(yard, "run", 1, target_batch_size=4)
    sides = [
        yard.peer(swarm=yard.swarm(alone=True), target_batch_size=4, batch_size_per_step=size)
        for size in (4, 40)
    ]
    for peer, step in zip(sides, (6, 3), strict=True):
        peer.opt.load_state_dict(saved)
        peer.train_to(step)
    sides[0].swarm.connect([sides[1].swarm.address])
    converge(*sides)
    assert len(warnings(caplog, "local_epoch goes back from 6 to 3", "more samples")) == 1


@pytest.mark.parametrize("method", [{"target_batch_size": 12}, {"sync_every": 1}])
@pytest.mark.parametrize("group", [2, 32])
def test_weights_far_apart_are_named_and_replaced_by_the_majoritys(
    yard, caplog, monkeypatch, method, group
):
    monkeypatch.setattr(weight_probe, "PROBE_EVERY", 1)
    options = {"inner": adam, "max_group_size": group, "patience": LOCKSTEP, **method}
    first = yard.peer(**options)
    first.train_to(1)
    # In a group of two there is no majority, and the state that was loaded later loses.
    second = yard.peer(**options)
    acquainted(first, second)
    train_to(2, first, second)
    converge(first, second)
    others, odd = [first, second], yard.peer(**options)
    peers = [*others, odd]
    with torch.no_grad():
        weights = odd.opt.algorithm.anchor[2] if "sync_every" in method else odd.model[2].weight
        odd.opt.step(batch_size=0)  # or it would take this for weights that its script has loaded
        weights[0, 0] += 0.1
    step = odd.opt.local_epoch
    acquainted(*peers)
    lockstep(peers)
    converge(*peers)
    assert_same(*(peer.model for peer in peers))
    assert odd.opt.local_epoch == odd.history.rounds == step + 1
    told = warnings(caplog, "far beyond rounding", "'2.weight'")
    assert any("peer-2 (this peer) differ" in text for text in told)
    assert sum("weights of peer-2 differ" in text for text in told) == len(others)


@pytest.mark.parametrize("shape", [(), (3,), (5, 1024), (40, 77, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_probe_sees_any_one_value_and_no_layout(shape, dtype):
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    own = weight_probe.probe([torch.empty(0), weights])
    reversed_dimensions = tuple(range(len(shape)))[::-1]
    strided = weights.permute(reversed_dimensions).contiguous().permute(reversed_dimensions)
    assert weight_probe.probe([torch.empty(0), strided]) == own
    weights.view(-1)[weights.numel() // 2] += 0.1 * weights.norm()
    found = drift.distance(own, weight_probe.probe([torch.empty(0), weights]))
    assert found.relative > 1e-3 and found.tensor == 1


def test_a_model_of_very_many_tensors_has_a_bounded_probe_with_a_label_for_each_entry():
    labels = weight_probe.labels([f"w{index}" for index in range(2049)])
    assert len(weight_probe.probe([torch.ones(1)] * 2049)) == 8 * len(labels) <= 8192
    assert labels[0] == "one of 'w0' to 'w2'"

"""Real processes train one model while peers die, join and resume."""

import pytest

from tests.training.peers import (
    FOREVER,
    METHODS,
    call_all,
    each_method,
    wait_for_step_of,
    wait_for_steps,
)
from tests.training.trainer import loss_of, network

# A group waits for every batch, so each global step is seen by some peer's last_round.
LARGE_BATCH = {**METHODS["Optimizer"], "patience": FOREVER}


def test_several_peers_train_as_one_process_with_a_large_batch(run):
    wait_for_steps(run.start(3, LARGE_BATCH), 20)
    run.assert_equals_large_batch_training()
    run.assert_one_model_for_each_history()


@pytest.mark.parametrize("victim", [0, 2], ids=["the founder", "another"])
def test_the_others_go_on_when_a_peer_is_killed(run, victim):
    peers = run.start(3, LARGE_BATCH)
    wait_for_steps(peers, 5)
    peers.pop(victim).kill()
    wait_for_step_of(peers)
    wait_for_steps(peers, 10)
    run.assert_equals_large_batch_training()
    run.assert_one_model_for_each_history()
    assert not any(call.error for peer in peers for call in peer.seen("calls"))


def test_a_late_joiner_gets_the_weights_the_momentum_and_the_schedule(run):
    peers = run.start(2, LARGE_BATCH)
    wait_for_steps(peers, 10)
    (joiner,) = run.start(1, LARGE_BATCH, known=peers)
    assert joiner.steps[0].epoch >= 10
    wait_for_steps([*peers, joiner], 10)
    run.assert_equals_large_batch_training()
    run.assert_one_model_for_each_history()


@pytest.mark.parametrize(
    "options",
    [{"sync_every": 3}, {"sync_every": 4, "fragments": 2, "overlap_steps": 1}],
    ids=["plain", "streaming"],
)
def test_diloco_keeps_one_model_through_a_kill_and_a_joiner(run, options):
    peers = run.start(3, {"outer_momentum": 0.5, **options})
    wait_for_steps(peers, 5)
    peers.pop(0).kill()
    wait_for_step_of(peers)
    peers += run.start(1, {"outer_momentum": 0.5, **options}, known=peers)
    assert peers[-1].steps[0].epoch >= 5
    wait_for_steps(peers, 10)
    run.assert_one_model_for_each_history()
    assert loss_at(peers[-1].steps[-1]) < loss_at(run.peers[0].steps[0]) / 2


def loss_at(step):
    model, weights = network(), iter(step.weights)
    for parameter in model.parameters():
        parameter.data.apply_(lambda _: next(weights))
    return sum(loss_of(model, seed, 0).item() for seed in range(100, 120))


@each_method
def test_a_whole_swarm_resumes_from_one_peers_checkpoint(run, tmp_path, method):
    options = {**method, "patience": FOREVER}
    before = run.open(2, options)
    call_all(before, "train_to", epoch=8)
    before[1].call("save", path=tmp_path / "run.pt")
    for peer in before:
        peer.kill()

    after = run.open(1, options)
    after[0].call("load", path=tmp_path / "run.pt")
    saved, loaded = before[1].steps[-1], after[0].steps[-1]
    assert (loaded.epoch, loaded.head, loaded.weights) == (8, saved.head, saved.weights)
    after += run.open(2, options, known=after)
    call_all(after, "start")
    assert wait_for_step_of(after).epoch > 8
    run.assert_one_model_for_each_history()
    if "target_batch_size" in method:
        run.assert_equals_large_batch_training()

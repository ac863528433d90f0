"""The end of a run: max_steps, finished, every(), last_step, and the wait in close()."""

import copy

import pytest

import zswarm
from tests.optim.kit import (
    acquainted,
    assert_same,
    background,
    batch,
    network,
    stepped_out,
    together,
    values,
)
from tests.waiting import until
from zswarm import StepResult
from zswarm.optim.driver import run_driver

METHODS = {
    "Optimizer": {"target_batch_size": 8},
    "DiLoCo": {"sync_every": 3},
    "DiLoCo in fragments": {"sync_every": 4, "fragments": 2, "overlap_steps": 1},
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def finish(peer):
    while not peer.opt.finished:
        peer.step()


@each_method
def test_all_peers_end_with_one_model_that_step_no_longer_changes(yard, method):
    peers = yard.peers(3, max_steps=5, **method)
    together(*(lambda peer=peer: finish(peer) for peer in peers))
    final = values(peers[0].model)
    for peer in peers:
        peer.step()
        assert peer.opt.last_step == StepResult(False, "finished", 0)
        assert peer.opt.local_epoch == 5 and peer.opt.state_dict()["zswarm"]["history"]["finished"]
        assert_same(final, peer.model)


def test_every_fires_once_for_each_multiple(yard):
    peer, fired = yard.peer(target_batch_size=16, max_steps=61), []
    while not peer.opt.finished:
        peer.step()
        if peer.opt.every(15):
            fired.append(peer.opt.local_epoch)
    assert fired == [15, 30, 45, 60]
    with pytest.raises(zswarm.ConfigError, match="n must be"):
        peer.opt.every(0)


def test_every_fires_for_a_multiple_that_is_jumped_over_but_not_for_a_join(yard):
    fast, slow = yard.peers(2, target_batch_size=4, patience=0)
    fast.train_to(7)
    slow.step()
    assert slow.opt.last_step == StepResult(False, "stale", 7)
    assert slow.opt.every(5) and not slow.opt.every(8)
    slow.opt.step(batch_size=0)
    assert slow.opt.last_step == StepResult(False, "empty", 0) and not slow.opt.every(5)
    joiner = yard.peer(target_batch_size=4)
    assert joiner.opt.local_epoch == 7 and joiner.opt.last_step is None
    joiner.opt.step(batch_size=0)
    assert not joiner.opt.every(5)


def test_last_step_tells_what_became_of_the_batch(yard):
    peer = yard.peer(target_batch_size=8)
    peer.step()
    assert peer.opt.last_step == StepResult(True, None, 0)
    x, y = batch(0, 4)
    peer.step((x * float("nan"), y))
    assert peer.opt.last_step == StepResult(False, "not finite", 0)
    peer.step()
    assert peer.opt.last_step == StepResult(True, None, 1)
    with pytest.raises(zswarm.ConfigError):
        peer.opt.step(batch_size=-1)
    assert peer.opt.last_step == StepResult(False, "error", 0)


@each_method
def test_a_peer_that_evaluates_while_the_others_finish_ends_with_their_model(
    yard, method, monkeypatch, caplog
):
    monkeypatch.setattr(run_driver, "BACKLOG_ROUNDS", 2)
    monkeypatch.setattr("zswarm.optim.driver.linger.WARN_AFTER", 0)
    fast, busy = yard.peers(2, max_steps=8, patience=0, **method)
    finish(fast)
    stepped_out(busy)
    leaving = background(fast.swarm.close)
    until(lambda: "close() waits until peer-1" in caplog.text)
    busy.step()
    assert busy.opt.finished and not busy.opt.last_step.accepted
    assert_same(fast.model, busy.model)
    leaving.result(timeout=30)


def test_the_wait_in_close_is_bounded_and_names_who_was_left(yard, monkeypatch, caplog):
    monkeypatch.setattr(run_driver, "BACKLOG_ROUNDS", 2)
    fast, _ = yard.peers(2, max_steps=8, patience=0, target_batch_size=4)
    finish(fast)
    fast.opt.close(linger=0.1)
    assert "leaves before peer-1" in caplog.text


@each_method
def test_the_end_reaches_joiners_and_checkpoints_and_a_later_one_carries_the_run_on(yard, method):
    first = yard.peer(max_steps=3, **method)
    finish(first)
    joiner = yard.peer(**method)
    assert joiner.opt.finished
    assert_same(first.model, joiner.model)
    saved = copy.deepcopy(first.opt.state_dict())
    for steps, finished in ((3, True), (None, True), (5, False)):
        resumed = yard.peer(network(9), swarm=yard.swarm(alone=True), max_steps=steps, **method)
        resumed.opt.load_state_dict(saved)
        assert resumed.opt.finished == finished
        finish(resumed)
        assert resumed.opt.local_epoch == (steps or 3) and resumed.history.finished


def test_a_newcomer_with_another_max_steps_is_refused_and_one_without_ends_with_the_run(yard):
    first = yard.peer(target_batch_size=4, max_steps=6, patience=0)
    first.train_to(2)
    with pytest.raises(zswarm.SchemaMismatchError, match="max_steps is 4 here, 6 there"):
        yard.peer(target_batch_size=4, max_steps=4)
    open_ended = yard.peer(target_batch_size=4, patience=0)
    acquainted(first, open_ended)
    finish(open_ended)
    assert open_ended.opt.local_epoch == 6

"""`checkpoint_dir` on real peers: what is saved when, and what a new start finds."""

import contextlib
import copy
import logging
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch.distributed import fsdp

import zswarm
from tests.optim.kit import LOCKSTEP, adam, assert_same, batch, lockstep, network, values
from tests.torchrun import run_job
from tests.waiting import until
from zswarm.optim.driver import checkpointer
from zswarm.optim.state.checkpoint_folder import CheckpointFolder

BATCHES = {"target_batch_size": 4}
METHODS = [
    pytest.param(BATCHES, id="optimizer"),
    pytest.param({"sync_every": 1}, id="diloco"),
    pytest.param({"sync_every": 1, "density": 1 / 64}, id="sparseloco"),
]


def stored(folder):
    return CheckpointFolder(folder, "run").files()


def steps(folder):
    return [each.version.step for each in stored(folder)]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def train(peer, to):
    """On data that follows from the step, and with each checkpoint written before the next."""
    while peer.opt.local_epoch < to:
        peer.step(batch(peer.opt.local_epoch, 4))
        peer.opt._driver._checkpointer._wait_for_writer()


def alone(yard, folder, seed=0, **options):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    model, swarm = network(seed, norm=True), yard.swarm(alone=True)
    return yard.peer(model, adam, swarm, checkpoint_dir=folder, scheduler=schedule, **options)


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_equals_one_that_never_stopped(yard, tmp_path, caplog, method):
    first = alone(yard, tmp_path, checkpoint_every=2, **method)
    train(first, 9)
    assert steps(tmp_path) == [8, 6, 4]
    first.swarm.close()
    assert steps(tmp_path) == [9, 8, 6]
    second, unbroken = alone(yard, tmp_path, seed=1, **method), alone(yard, None, **method)
    assert (second.opt.local_epoch, second.opt.total_samples) == (9, 36)
    train(second, 12), train(unbroken, 12)
    assert_same(second.model, unbroken.model)
    assert not warnings_in(caplog)


def test_a_saved_file_is_one_that_load_state_dict_takes(yard, tmp_path):
    first, other = alone(yard, tmp_path, **BATCHES), alone(yard, None, seed=1, **BATCHES)
    train(first, 3)
    assert steps(tmp_path) == []
    first.opt.close()
    other.opt.load_state_dict(torch.load(stored(tmp_path)[0].path, weights_only=True))
    assert other.history == first.history
    assert_same(first.model, other.model)


def test_training_goes_on_during_a_write_which_holds_the_step_at_which_it_began(
    yard, tmp_path, monkeypatch
):
    disk, save = threading.Event(), checkpointer._save
    monkeypatch.setattr(checkpointer, "_save", lambda *given: disk.wait(60) and save(*given))
    peer = alone(yard, tmp_path, checkpoint_every=1, **BATCHES)
    peer.train_to(1)
    then = values(peer.model)
    peer.train_to(5)
    assert steps(tmp_path) == []
    disk.set()
    until(lambda: steps(tmp_path) == [1])
    assert_same(alone(yard, tmp_path, seed=1, **BATCHES).model, then)


def test_by_time_a_peer_skips_its_turn_if_another_has_saved_meanwhile(yard, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "INTERVAL", 0.0)
    monkeypatch.setattr(checkpointer, "_COPIES_PER_INTERVAL", 0)
    one, other = alone(yard, tmp_path, **BATCHES), alone(yard, tmp_path, **BATCHES)
    train(one, 1)
    train(other, 1)
    assert steps(tmp_path) == [1]
    train(other, 2)
    assert steps(tmp_path) == [2, 1]


def test_peers_that_share_a_folder_all_resume_without_a_download(yard, tmp_path, caplog):
    options = {"target_batch_size": 8, "patience": LOCKSTEP, "checkpoint_dir": tmp_path}
    peers = yard.peers(2, checkpoint_every=1, **options)
    for _ in range(5):
        lockstep(peers)
    for peer in peers:
        peer.swarm.close()
    assert steps(tmp_path)[0] == 5 and len(os.listdir(tmp_path)) <= 3
    again = yard.peers(2, **options)
    assert [(p.history, p.runner.last_load) for p in again] == [(peers[0].history, None)] * 2
    lockstep(again)
    assert [len(peer.opt.last_round.contributors) for peer in again] == [2, 2]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old"), ("empty", "new")])
def test_the_longest_history_wins_whichever_peer_starts_first(yard, tmp_path, order):
    for name, step in (("old", 2), ("new", 4)):
        peer = yard.peer(network(), checkpoint_dir=tmp_path / name, **BATCHES)
        train(peer, step)
        peer.swarm.close()
    first, second = (yard.peer(checkpoint_dir=tmp_path / name, **BATCHES) for name in order)
    assert second.history == peer.history
    until(lambda: first.opt.step(batch_size=0) or first.history == peer.history)
    assert_same(peer.model, first.model, second.model)


def test_diloco_saves_the_runs_weights_without_local_progress(yard, tmp_path):
    peer = yard.peer(sync_every=3, checkpoint_dir=tmp_path)
    peer.train_to(1)
    run_weights = values(peer.model)
    peer.step()
    peer.swarm.close()
    resumed = yard.peer(sync_every=3, checkpoint_dir=tmp_path)
    assert_same(resumed.model, run_weights)
    assert resumed.opt.algorithm.model_state().samples == (0,)


@pytest.mark.parametrize("damage", ["one bit", "cut short"])
def test_a_damaged_newest_file_is_reported_and_the_one_before_is_used(
    yard, tmp_path, caplog, damage
):
    peer = alone(yard, tmp_path, checkpoint_every=1, **BATCHES)
    train(peer, 2)
    before = values(peer.model)
    train(peer, 3)
    path = stored(tmp_path)[0].path
    data = bytearray(path.read_bytes())
    data[data.index(peer.model[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data if damage == "one bit" else data[:1000])
    resumed = alone(yard, tmp_path, seed=1, **BATCHES)
    assert resumed.opt.local_epoch == 2
    assert_same(resumed.model, before)
    assert [f"{path} is damaged" in line for line in warnings_in(caplog)] == [True]


def test_a_folder_with_no_whole_file_is_reported(yard, tmp_path, caplog):
    train(alone(yard, tmp_path, checkpoint_every=1, **BATCHES), 1)
    stored(tmp_path)[0].path.write_bytes(b"")
    assert alone(yard, tmp_path, **BATCHES).opt.local_epoch == 0
    assert "has no whole checkpoint" in caplog.text


@contextlib.contextmanager
def files_limited_to(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_takes_no_more_is_reported_and_costs_no_checkpoint(yard, tmp_path, caplog):
    model = network(width=100_000)  # its file is larger than any that pytest writes meanwhile
    peer = yard.peer(model, checkpoint_dir=tmp_path, checkpoint_every=1, **BATCHES)
    train(peer, 3)
    names = sorted(os.listdir(tmp_path))
    with files_limited_to(stored(tmp_path)[0].path.stat().st_size - 10_000):
        train(peer, 7)
    assert sorted(os.listdir(tmp_path)) == names
    assert len(lines := warnings_in(caplog)) == 4
    assert "could not save step 4" in lines[0] and "File too large" in lines[0]
    peer.opt.close()
    assert steps(tmp_path) == [7, 3, 2]


KILLED_WHILE_WRITING = """
import io, os, sys, torch, zswarm
from tests.optim.kit import Yard
from tests.optim.test_checkpoint_dir import BATCHES, alone, checkpointer, train

def half(state, file):
    torch.save(state, whole := io.BytesIO())
    file.write(whole.getvalue()[: whole.tell() // 2])
    file.flush()
    os.kill(os.getpid(), 9)

peer = alone(Yard(), sys.argv[1], checkpoint_every=1, **BATCHES)
train(peer, 2)
checkpointer._save = half
train(peer, 3)
"""


def test_a_kill_in_the_middle_of_a_write_is_reported_and_costs_no_checkpoint(
    yard, tmp_path, caplog, pytestconfig
):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == -signal.SIGKILL
    resumed, unbroken = alone(yard, tmp_path, seed=1, **BATCHES), alone(yard, None, **BATCHES)
    assert "ended while it wrote a checkpoint" in caplog.text
    assert steps(tmp_path) == [2, 1] and len(os.listdir(tmp_path)) == 2
    train(unbroken, 2)
    assert_same(resumed.model, unbroken.model)


@pytest.mark.parametrize("how", ["loaded", "in place"])
def test_weights_that_the_script_put_in_are_not_saved_as_the_runs(yard, tmp_path, caplog, how):
    peer = alone(yard, tmp_path, checkpoint_every=2, **BATCHES)
    train(peer, 3)
    if how == "loaded":
        peer.model.load_state_dict(network(5, norm=True).state_dict())
    else:
        for parameter in peer.model.parameters():
            parameter.data.zero_()
    peer.opt.close()
    assert steps(tmp_path) == [2]
    assert "other weights than the run's" in caplog.text


def test_a_run_that_goes_back_is_still_saved_and_is_told_what_a_restart_would_load(
    yard, tmp_path, caplog
):
    peer = alone(yard, tmp_path, checkpoint_every=2, **BATCHES)
    train(peer, 1)
    early = copy.deepcopy(peer.opt.state_dict())
    train(peer, 10)
    peer.opt.load_state_dict(early)
    train(peer, 2)
    assert steps(tmp_path) == [10, 8, 6, 2]
    train(peer, 3)
    peer.opt.close()
    assert steps(tmp_path) == [10, 8, 6, 3]
    (warning,) = warnings_in(caplog)
    assert "has gone back from step 10 to step 2" in warning


def test_a_half_updated_model_is_not_saved(yard, tmp_path, caplog):
    peer = alone(yard, tmp_path, checkpoint_every=2, **BATCHES)
    train(peer, 3)
    peer.opt.wrapped.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        peer.step()
    peer.opt.close()
    assert steps(tmp_path) == [2]
    assert "broke off" in caplog.text


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(yard, tmp_path):
    train(yard.peer(checkpoint_dir=tmp_path, checkpoint_every=1, **BATCHES), 1)
    yard.close()
    with pytest.raises(zswarm.ConfigError, match="cannot resume from step 1 .* '0.weight' is"):
        yard.peer(network(width=9), checkpoint_dir=tmp_path, **BATCHES)
    assert steps(tmp_path) == [1]
    assert yard.peer(run_id="other", checkpoint_dir=tmp_path, **BATCHES).opt.local_epoch == 0


def test_a_newer_format_is_refused(yard, tmp_path):
    peer = alone(yard, None, **BATCHES)
    train(peer, 1)
    state = peer.opt.state_dict()
    state["zswarm"]["format"] = 99
    CheckpointFolder(tmp_path, "run").write(peer.history, lambda file: torch.save(state, file))
    with pytest.raises(zswarm.ConfigError, match="format 99.*upgrade zswarm"):
        alone(yard, tmp_path, **BATCHES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint_every": 5}, "needs a checkpoint_dir"),
        ({"checkpoint_dir": ""}, "checkpoint_dir must be"),
        ({"checkpoint_dir": True}, "checkpoint_dir must be"),
        ({"checkpoint_dir": "a\0b"}, "cannot be kept"),
        ({"checkpoint_dir": "x", "checkpoint_every": 0}, "checkpoint_every must be"),
    ],
)
def test_wrong_arguments_are_named(yard, options, message):
    with pytest.raises(zswarm.ConfigError, match=message):
        yard.peer(**BATCHES, **options)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_ddp_and_fsdp_resume_from_the_newest_step_that_all_ranks_have(tmp_path):
    errors = run_job("tests.optim.checkpoint_ranks_script", tmp_path)
    assert ("No space left on device" in errors) == hasattr(fsdp, "fully_shard")


@pytest.mark.parametrize("method", METHODS)
def test_the_end_is_saved_at_once_and_a_later_peer_is_finished_from_its_start(
    yard, tmp_path, caplog, method
):
    first = alone(yard, tmp_path, max_steps=3, **method)
    first.train_to(3)
    until(lambda: steps(tmp_path) == [3])
    for settings in ({"max_steps": 3}, {}):
        late = alone(yard, tmp_path, seed=1, **settings, **method)
        assert (late.opt.finished, late.opt.local_epoch) == (True, 3)
        assert_same(late.model, first.model)
    assert not warnings_in(caplog)
    longer = alone(yard, tmp_path, max_steps=5, **method)
    assert not longer.opt.finished
    longer.train_to(5)
    longer.opt.close()
    assert steps(tmp_path) == [5, 3]

"""Joiners, slow peers, splits and peers that do not fit."""

import copy
import threading

import pytest
import torch

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    background,
    batch,
    converge,
    lockstep,
    loss_of,
    network,
    plain_step,
    sgd,
    stepped_out,
    together,
    train_to,
    values,
)
from tests.waiting import until
from zswarm import NoDonorError, NoGroupError, SchemaMismatchError, ZswarmError, ZswarmTimeout
from zswarm.optim.driver import reporter, run_driver
from zswarm.protocol.training import round_request
from zswarm.wire.training import Phase


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)


def test_peers_with_different_weights_hold_one_model_before_a_gradient_counts(yard):
    first = yard.peer(network(1), target_batch_size=8)
    second = yard.peer(network(2), target_batch_size=8)
    assert_same(network(1), first.model, second.model)


def test_eight_peers_that_start_at_one_instant_make_one_run(yard):
    yard.swarm()
    start = threading.Barrier(8)

    def join(seed):
        swarm, model = yard.swarm(), network(seed)
        swarm.wait_for_peers(8)
        start.wait()
        return yard.peer(model, swarm=swarm, target_batch_size=32, min_group_size=8)

    peers = together(*(lambda seed=seed: join(seed) for seed in range(8)))
    train_to(1, *peers)
    converge(*peers)
    assert_same(*(peer.model for peer in peers))
    assert len(peers[0].opt.last_round.weights) == 8


def test_a_late_joiner_with_adam_and_a_scheduler_equals_the_others(yard):
    options = {"inner": adam, "scheduler": cosine, "target_batch_size": 8, "patience": LOCKSTEP}
    first = yard.peer(network(norm=True), **options)
    first.train_to(7)
    joiner = yard.peer(network(5, norm=True), **options)
    assert joiner.opt.local_epoch == 7
    assert_same(first.model, joiner.model)
    acquainted(first, joiner)
    for _ in range(2):
        lockstep([first, joiner])
    assert_same(first.model, joiner.model)
    assert joiner.opt.scheduler.state_dict() == first.opt.scheduler.state_dict()
    assert joiner.opt.last_round.weights == {first.id: 4, joiner.id: 4}


def test_a_scheduler_that_is_made_after_joining_takes_the_runs_position(yard):
    first = yard.peer(scheduler=cosine, target_batch_size=4)
    first.train_to(7)
    joiner = yard.peer(target_batch_size=4)
    joiner.opt.load_state_dict(joiner.opt.state_dict())
    joiner.opt.scheduler = cosine(joiner.opt)
    assert joiner.opt.scheduler.last_epoch == 7
    assert joiner.opt.param_groups[0]["lr"] == first.opt.param_groups[0]["lr"]


def test_a_slow_peer_joins_from_the_background_and_drops_its_stale_batch(yard, caplog):
    fast, slow = yard.peers(2, target_batch_size=12, patience=0.0)
    slow.step()
    acquainted(fast, slow)
    fast.train_to(1)
    assert fast.opt.last_round.weights == {fast.id: 8, slow.id: 4}
    loaded = slow.runner.last_load
    for epoch in (3, 4, 5):
        assert "smaller batches" not in caplog.text
        fast.train_to(epoch)
        assert fast.opt.last_round.weights == {fast.id: 12, slow.id: 0}
        assert slow.opt.local_epoch < epoch
        slow.step()
        assert slow.opt.local_epoch == epoch
        assert_same(fast.model, slow.model)
    assert "smaller batches" in caplog.text
    assert slow.runner.last_load is loaded


def test_a_peer_whose_backlog_is_full_steps_out_and_catches_up_by_itself(yard, monkeypatch):
    monkeypatch.setattr(run_driver, "BACKLOG_ROUNDS", 3)
    fast, idle = yard.peers(2, inner=adam, target_batch_size=4, patience=0.0)
    fast.train_to(6)
    assert list(fast.opt.last_round.weights) == [fast.id]
    assert not idle.run.backlog
    idle.step()
    assert idle.opt.local_epoch == 6
    acquainted(fast, idle)
    idle.step()
    converge(fast, idle)
    assert fast.opt.last_round.weights == {fast.id: 0, idle.id: 4}
    assert_same(fast.model, idle.model)


@pytest.mark.parametrize("options", [{"target_batch_size": 400}, {"sync_every": 100}])
def test_a_step_that_only_accumulates_needs_no_io_thread(yard, options):
    peer, _ = yard.peers(2, **options)
    stopped, thaw = threading.Event(), threading.Event()
    peer.swarm.engine.reactor.call(lambda: (stopped.set(), thaw.wait()))
    try:
        assert stopped.wait(30)
        background(lambda: [peer.step() for _ in range(20)]).result(30)
    finally:
        thaw.set()
    assert peer.progress.samples == 80


def test_a_step_that_only_accumulates_does_not_wait_for_a_peer_that_never_answers(yard):
    peer, frozen = yard.peers(2, target_batch_size=400)
    thaw = threading.Event()
    frozen.swarm.engine.reactor.call(thaw.wait)
    try:
        for _ in range(20):
            peer.step()
        assert frozen.id in peer.run.others  # so nothing waited for its death either
    finally:
        thaw.set()
    assert peer.progress.samples == 80


class SlowDownload:
    """Holds a joiner's download back at its end, when its snapshot is long taken."""

    def __init__(self, joiner):
        self.arrived, self.release = threading.Event(), threading.Event()
        self.future = background(lambda: joiner.opt.load_state_from_peers(progress=self._hold))
        assert self.arrived.wait(30)

    def _hold(self, done, total):
        if done == total:
            self.arrived.set()
            self.release.wait(30)


@pytest.mark.parametrize("options", [{"target_batch_size": 4}, {"sync_every": 2, "fragments": 2}])
def test_a_download_that_outlasts_global_steps_is_completed_by_replay(yard, options):
    first, joiner = yard.peers(2, inner=adam, scheduler=cosine, patience=0.0, **options)
    download = SlowDownload(joiner)
    acquainted(first, joiner)
    first.train_to(5)
    download.release.set()
    assert download.future.result(30).metadata == {"local_epoch": 0}
    assert joiner.opt.local_epoch == 5
    assert joiner.history == first.history
    joiner.train_to(6)
    converge(first, joiner)
    assert first.opt.last_round.weights[joiner.id] > 0
    if "target_batch_size" in options:
        assert_same(first.model, joiner.model)
    else:
        with first.opt.global_weights(), joiner.opt.global_weights():
            assert_same(first.model, joiner.model)


def test_a_joiner_holds_no_staging_beside_its_download_and_its_backlog(yard):
    first, joiner = yard.peers(2, target_batch_size=4, patience=0.0)
    download = SlowDownload(joiner)
    acquainted(first, joiner)
    first.train_to(2)
    until(lambda: len(joiner.run.backlog) == 2)
    ours, theirs = (peer.runner.averagers.averager(0, False)._workspace for peer in (joiner, first))
    assert theirs._buffers.staging and not ours._buffers.staging
    download.release.set()
    download.future.result(30)
    assert_same(first.model, joiner.model)


def test_past_the_backlogs_bound_the_run_pauses_for_the_joiner(yard, monkeypatch):
    monkeypatch.setattr(run_driver, "BACKLOG_ROUNDS", 2)
    first, joiner = yard.peers(2, inner=adam, target_batch_size=4, patience=0.0)
    download = SlowDownload(joiner)
    acquainted(first, joiner)
    training = background(lambda: first.train_to(3))
    until(lambda: "paused until peer-1" in first.waiting_for)
    assert first.opt.local_epoch == 2
    download.release.set()
    assert download.future.result(30).metadata == {"local_epoch": 0}
    training.result(30)
    converge(first, joiner)
    assert_same(first.model, joiner.model)


def test_the_pause_is_bounded_and_happens_once(yard, monkeypatch):
    monkeypatch.setattr(run_driver, "BACKLOG_ROUNDS", 2)
    monkeypatch.setattr(round_request, "MAX_PAUSE", 0.2)
    first, joiner = yard.peers(2, target_batch_size=4, patience=0.0)
    download = SlowDownload(joiner)
    acquainted(first, joiner)
    first.train_to(3)
    monkeypatch.setattr(round_request, "MAX_PAUSE", 600.0)
    background(lambda: first.train_to(12)).result(30)
    download.release.set()
    download.future.result(30)
    converge(first, joiner)
    assert_same(first.model, joiner.model)


@pytest.mark.parametrize("options", [{"target_batch_size": 4}, {"sync_every": 2}])
def test_when_two_histories_meet_the_one_with_more_samples_wins(yard, options):
    ahead, behind = (yard.peer(swarm=yard.swarm(alone=True), **options) for _ in range(2))
    ahead.train_to(5)
    behind.train_to(3)
    winner = values(ahead.model)
    behind.swarm.connect([ahead.swarm.address])
    stepped_out(behind)
    behind.step()
    assert behind.opt.local_epoch == 5
    assert_same(winner, behind.model, ahead.model)


def test_a_checkpoint_at_a_later_step_wins_over_fresh_peers(yard):
    old = yard.peer(swarm=yard.swarm(alone=True), inner=adam, target_batch_size=4)
    old.train_to(50)
    saved, weights = old.opt.state_dict(), values(old.model)
    old.swarm.close()
    *fresh, restarted = yard.peers(3, inner=adam, target_batch_size=4)
    restarted.opt.load_state_dict(saved)
    for peer in fresh:
        stepped_out(peer)
        peer.step()
        assert peer.opt.local_epoch == 50
        assert_same(weights, peer.model)


@pytest.mark.parametrize("what", ["checkpoint", "weights", "both", "plain state"])
def test_a_script_that_loads_an_old_checkpoint_after_joining_harms_nobody(yard, what):
    options = {"inner": adam, "scheduler": cosine, "target_batch_size": 8}
    first = yard.peer(**options)
    first.train_to(5)
    saved, old = copy.deepcopy(first.opt.state_dict()), values(first.model)
    first.train_to(9)
    weights = values(first.model)
    restarted = yard.peer(**options)
    if what in ("weights", "both"):
        restarted.model.load_state_dict(old)
    if what == "plain state":
        del saved["zswarm"]
    if what != "weights":
        restarted.opt.load_state_dict(saved)
    assert_same(weights if what == "plain state" else old, restarted.model)
    restarted.step()
    assert_same(*(peer.opt.state_dict()["state"] for peer in (first, restarted)))
    assert (restarted.opt.local_epoch, restarted.opt.scheduler.last_epoch) == (9, 9)
    assert restarted.progress.samples == 0
    first.step()
    assert_same(weights, restarted.model, first.model)


@pytest.mark.parametrize("options", [{"target_batch_size": 400}, {"sync_every": 50}])
def test_weights_that_a_script_loads_before_any_training_replace_the_random_ones(yard, options):
    other, loader = yard.peers(2, **options)
    loader.model.load_state_dict(network(77).state_dict())
    loader.opt.load_state_dict(loader.opt.state_dict())  # as accelerate does
    loader.step()
    stepped_out(other)
    other.step()
    assert_same(network(77), other.model)


def test_a_donor_does_not_pass_off_replaced_weights_as_the_runs(yard):
    first = yard.peer(network(1), target_batch_size=400)
    first.model.load_state_dict(network(77).state_dict())
    joiner = yard.peer(network(2), target_batch_size=400)
    assert_same(network(2), joiner.model)
    stepping = background(joiner.step)
    until(lambda: joiner.phase is Phase.CATCHING_UP)
    first.step()
    stepping.result(30)
    assert_same(network(77), first.model, joiner.model)


def test_loading_ones_own_state_loses_neither_gradients_nor_rounds(yard):
    reference = network()
    peer = yard.peer(network(), target_batch_size=8)
    peer.step(batch(0, 4))
    peer.opt.load_state_dict(peer.opt.state_dict())
    peer.step(batch(0, 4))
    plain_step(reference, sgd(reference.parameters()), batch(0, 4))
    assert_same(reference, peer.model, atol=1e-7)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"target_batch_size": 16}, "target_batch_size is 16 here, 8 there"),
        ({"max_grad_norm": 1}, "max_grad_norm is 1.0 here, None there"),
        ({"compression": "int8"}, "compression is int8 here, none there"),
        ({"inner": adam}, "the optimizer is AdamW here, SGD there"),
        ({"model": network(width=9)}, r"'0.weight' is \(9, 6\) float32 here, \(8, 6\) float32"),
    ],
)
def test_a_peer_with_other_settings_is_told_which_and_the_run_goes_on(yard, change, told):
    first = yard.peer(target_batch_size=8)
    with pytest.raises(SchemaMismatchError, match=f"peer-0.*{told}"):
        yard.peer(**{"target_batch_size": 8, **change})
    first.train_to(2)


def test_a_misfit_that_started_apart_cannot_bring_down_a_run(yard, caplog):
    run = yard.peer(target_batch_size=8)
    run.train_to(1)
    swarm = yard.swarm(alone=True)
    misfit = yard.peer(swarm=swarm, target_batch_size=400)
    swarm.connect([run.swarm.address])
    until(lambda: "goes on without peer-1" in caplog.text and misfit.run.mismatched)
    with pytest.raises(SchemaMismatchError, match="target_batch_size is 400 here, 8 there"):
        misfit.step()
    run.train_to(3)
    assert "target_batch_size is 8 here, 400 there" in caplog.text


def adapter(base_seed):
    model = torch.nn.Sequential(torch.nn.Linear(6, 5000), torch.nn.Linear(5000, 6), network())
    torch.manual_seed(base_seed)
    for p in model[:2].parameters():
        torch.nn.init.normal_(p.requires_grad_(False), std=0.01)
    return model


def test_frozen_parameters_are_never_sent_or_saved(yard):
    options = {"target_batch_size": 8, "patience": LOCKSTEP}
    peers = [yard.peer(adapter(0), **options) for _ in range(2)]
    acquainted(*peers)
    lockstep(peers)
    # They take 260,000 bytes. A state has only a sample of each, by which followers check theirs.
    assert peers[1].opt.load_state_from_peers().bytes_by_donor[peers[0].id] < 13_000
    assert peers[0].opt.last_round.bytes_sent < 1000
    assert all(name.startswith("2.") for name in peers[0].opt.state_dict()["zswarm"]["parameters"])
    assert_same(*(peer.model for peer in peers))


def test_different_frozen_parameters_are_refused_unless_the_check_is_off(yard):
    first = yard.peer(adapter(0), target_batch_size=8)
    first.train_to(1)
    with pytest.raises(SchemaMismatchError, match="frozen parameter '0.weight'.*check_frozen"):
        yard.peer(adapter(1), target_batch_size=8)
    assert yard.peer(adapter(1), target_batch_size=8, check_frozen=False).opt.local_epoch == 1


def test_below_min_group_size_step_explains_itself_and_can_be_retried(yard, caplog, monkeypatch):
    monkeypatch.setattr(reporter, "WARN_AFTER", 0.0)
    options = {"target_batch_size": 4, "min_group_size": 2, "timeout": 1.0, "patience": 0.0}
    first = yard.peer(network(), **options)
    yard.swarm(name="by\nstander")
    with pytest.raises(NoGroupError, match="2 peers needed, 1 ready") as raised:
        first.step(batch(0, 4))
    assert "by\\nstander" in str(raised.value) and "not in this run" in str(raised.value)
    assert "2 peers needed, 1 ready" in caplog.text
    assert_same(network(), first.model)
    first.run.settings.timeout = None
    second = yard.peer(**{**options, "timeout": None})
    acquainted(first, second)
    first.step(batch(1, 4))
    assert first.opt.last_round.weights == {first.id: 8, second.id: 0}


@pytest.mark.parametrize("options", [{"target_batch_size": 8}, {"sync_every": 2}])
def test_a_peer_that_wants_more_company_holds_up_nobody_and_counts_once_it_has_it(yard, options):
    options = {"patience": LOCKSTEP, "timeout": 10, **options}
    modest, demanding = yard.peer(**options), yard.peer(min_group_size=3, **options)
    demanding.step(batch(1, 2))  # too few for the other's batch to be worth waiting for
    acquainted(modest, demanding)
    modest.train_to(2)
    assert modest.opt.last_round.weights == {modest.id: 8}
    peers = [modest, demanding, yard.peer(**options)]
    converge(*peers)
    acquainted(*peers)
    train_to(3, *peers)
    assert all(modest.opt.last_round.weights[peer.id] for peer in peers)


@pytest.mark.parametrize("options", [{"target_batch_size": 4}, {"sync_every": 1}])
def test_a_retried_step_counts_its_batch_once(yard, options):
    peer = yard.peer(min_group_size=2, timeout=0.05, **options)
    for _ in range(2):
        peer.opt.zero_grad(set_to_none=False)
        loss_of(peer.model, batch(0, 4)).backward()
        for _ in range(3):
            with pytest.raises(NoGroupError):
                peer.opt.step()
    assert peer.progress.samples == 8


def test_callers_go_back_to_waiting_when_their_company_leaves(yard):
    *staying, leaving = yard.peers(3, target_batch_size=4, min_group_size=3, patience=LOCKSTEP)
    stepping = background(lambda: lockstep(staying))
    until(lambda: any(peer.phase is Phase.CALLING for peer in staying))
    leaving.opt.close()
    until(lambda: all(peer.phase is Phase.READY for peer in staying))
    yard.peer(target_batch_size=4, min_group_size=3, patience=LOCKSTEP).step()
    stepping.result(30)
    assert {peer.opt.local_epoch for peer in staying} == {1}


def test_a_run_that_shares_no_state_cannot_be_joined_until_it_does(yard):
    first = yard.peer(target_batch_size=4, allow_state_sharing=False)
    first.train_to(2)
    swarm = yard.swarm()
    with pytest.raises(NoDonorError, match="peer-0, with allow_state_sharing off"):
        yard.peer(swarm=swarm, target_batch_size=4)
    first.train_to(3)
    first.opt.allow_state_sharing = True
    assert yard.peer(target_batch_size=4).opt.local_epoch == 3


def test_timeout_bounds_the_constructors_download(yard):
    first = yard.peer(target_batch_size=4)
    model = network(3)
    with first.opt._replica.lock, pytest.raises(ZswarmTimeout):
        yard.peer(model, target_batch_size=4, timeout=0.3)
    assert_same(network(3), model)
    first.train_to(2)


def test_a_lone_peer_has_nobody_to_load_from(yard):
    with pytest.raises(NoDonorError, match="no other peer.*by themselves"):
        yard.peer(target_batch_size=4).opt.load_state_from_peers()


@pytest.mark.parametrize("what", ["opt", "swarm"])
def test_the_run_goes_on_when_a_peer_that_it_waits_for_leaves(yard, what):
    staying, leaving = yard.peers(2, target_batch_size=4, patience=LOCKSTEP)
    stepping = background(staying.step)
    until(lambda: staying.phase is Phase.CALLING)
    getattr(leaving, what).close()
    stepping.result(10)
    assert staying.opt.last_round.weights == {staying.id: 4}


@pytest.mark.parametrize("what", ["opt", "swarm"])
def test_close_ends_a_waiting_step_and_leaves_no_thread(yard, what):
    swarm = yard.swarm()
    peer = yard.peer(swarm=swarm, target_batch_size=4, min_group_size=2)
    stepping = background(peer.step)
    until(lambda: peer.phase is Phase.READY)
    getattr(peer, what).close()
    assert isinstance(stepping.exception(10), ZswarmError)
    assert not {"zswarm-background", "zswarm-reporter"} & {t.name for t in threading.enumerate()}
    peer.opt.close()
    assert peer.opt.state_dict()["zswarm"]["history"]["step"] == 0
    with pytest.raises(ZswarmError, match="closed"):
        peer.step()
    if what == "opt":
        yard.peer(swarm=swarm, target_batch_size=4).train_to(1)

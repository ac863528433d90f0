"""Rounds that fail, peers that die, and members that misbehave."""

import gc
import threading

import msgspec
import pytest
import torch
from msgspec.structs import replace

import zswarm
from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    background,
    batch,
    converge,
    joined,
    lockstep,
    loss_of,
    network,
    plain_step,
    sgd,
    together,
    train_to,
    values,
)
from tests.waiting import until
from zswarm import NoDonorError, NonFiniteError, OutcomeUnknownError, RoundError
from zswarm.optim.driver import reporter
from zswarm.optim.driver.averagers import RunAveragers
from zswarm.optim.state import checkpoint
from zswarm.protocol import steps
from zswarm.protocol.training.events import RoundEnded
from zswarm.wire import training
from zswarm.wire.training import Phase

NESTED = b"\x91" * 20_000 + b"\0"


def fail_rounds(monkeypatch, choose):
    """`choose(peer_id)` returns an error to raise in place of that peer's round, or None."""

    start = RunAveragers.start

    def start_or_fail(averagers, task, ended):
        if error := choose(averagers._swarm.peer_id):
            ended(RoundEnded(error=error))
        else:
            start(averagers, task, ended)

    monkeypatch.setattr(RunAveragers, "start", start_or_fail)


def test_after_an_aborted_round_each_sample_counts_once(yard, monkeypatch):
    peers = [yard.peer(network(), target_batch_size=8, patience=LOCKSTEP) for _ in range(2)]
    acquainted(*peers)
    errors = {peer.id: RoundError("aborted") for peer in peers}
    fail_rounds(monkeypatch, lambda peer: errors.pop(peer, None))
    lockstep(peers, [batch(0, 4), batch(1, 4)])
    reference = network()
    plain_step(reference, sgd(reference.parameters()), joined(batch(0, 4), batch(1, 4)))
    assert not errors
    assert_same(reference, *(peer.model for peer in peers), atol=1e-6)


def test_a_gradient_whose_outcome_is_unknown_is_discarded(yard, monkeypatch):
    peer = yard.peer(network(), target_batch_size=4)
    errors = [OutcomeUnknownError("cut off")]
    fail_rounds(monkeypatch, lambda _: errors and errors.pop())
    peer.step(batch(0, 4))
    assert peer.opt.local_epoch == 0
    peer.step(batch(1, 4))
    reference = network()
    plain_step(reference, sgd(reference.parameters()), batch(1, 4))
    assert_same(reference, peer.model)


def test_a_peer_that_misses_a_commit_never_steps_alone_and_catches_up(yard):
    peers = yard.peers(2, target_batch_size=4, patience=LOCKSTEP)
    missed = []

    report = peers[1].runner.on_event

    def miss_one(event):
        if isinstance(event, RoundEnded) and event.group and not missed:
            missed.append(event)
            event = RoundEnded(error=OutcomeUnknownError("cut off"))
        report(event)

    peers[1].runner.on_event = miss_one
    lockstep(peers)
    converge(*peers)
    assert missed and {peer.opt.total_samples for peer in peers} == {8}
    assert_same(*(peer.model for peer in peers))


def test_a_frozen_peer_is_named_within_seconds_then_dropped_and_heals_when_thawed(
    yard, caplog, monkeypatch
):
    monkeypatch.setattr(reporter, "WARN_AFTER", 0.0)
    options = {"target_batch_size": 4, "patience": 0.0}
    running, frozen = (yard.peer(swarm=yard.swarm(peer_timeout=2.0), **options) for _ in "ab")
    acquainted(running, frozen)
    thaw = threading.Event()
    frozen.swarm.engine.reactor.call(thaw.wait)
    try:
        running.train_to(3)
    finally:
        thaw.set()
    assert any("has waited" in text and "peer-1" in text for text in caplog.messages)
    converge(running, frozen)
    assert frozen.opt.local_epoch == 3
    assert_same(running.model, frozen.model)


@pytest.mark.parametrize("options", [{"target_batch_size": 8}, {"sync_every": 1}])
def test_an_interrupt_inside_a_global_step_does_not_pass_for_the_runs_state(yard, options):
    healthy, interrupted = yard.peers(2, patience=LOCKSTEP, **options)
    method = interrupted.opt.algorithm

    def break_off(*_):
        del method.apply
        interrupted.model[0].weight.add_(1.0)
        raise KeyboardInterrupt

    method.apply = break_off
    stepping = background(interrupted.step)
    healthy.step()
    assert isinstance(stepping.exception(30), KeyboardInterrupt)
    weights = values(healthy.model)
    converge(healthy, interrupted)
    assert_same(weights, interrupted.model)


def test_a_diloco_peer_whose_weights_are_nan_is_told_and_the_others_go_on(yard):
    *healthy, broken = yard.peers(3, sync_every=2, patience=LOCKSTEP)
    lockstep([*healthy, broken])
    with torch.no_grad():
        broken.model[0].weight[0, 0] = torch.nan
    broken.opt.zero_grad()
    stepping = background(broken.opt.step)
    lockstep(healthy)
    assert isinstance(stepping.exception(30), NonFiniteError)
    assert healthy[0].opt.last_round.weights == {peer.id: 8 for peer in healthy}
    converge(*healthy, broken)
    assert_same(*(peer.model for peer in (*healthy, broken)))


@pytest.mark.parametrize("reduction", ["mean", "trimmed_mean", "centered_clip"])
def test_only_a_robust_reduction_learns_beside_a_peer_with_huge_wrong_gradients(yard, reduction):
    options = {"target_batch_size": 256, "patience": LOCKSTEP, "reduction": reduction}
    peers = yard.peers(8, inner=adam, batch_size_per_step=32, **options)
    for p in peers[0].model.parameters():
        p.register_hook(lambda grad: -1000 * grad)
    held_out = batch(-1, 512)
    before = loss_of(peers[1].model, held_out)
    for _ in range(30):
        lockstep(peers)
    learned = loss_of(peers[1].model, held_out) < 0.7 * before
    assert learned == (reduction != "mean")
    assert list(peers[1].opt.last_round.outliers) == [peers[0].id]


def test_a_malformed_progress_record_is_ignored(yard):
    peer = yard.peer(target_batch_size=4)
    nested = msgspec.msgpack.encode(["", "", "absent", {"x": 0}])[:-1] + NESTED
    for value in (b"\x93junk", {"step": 10**9}, None, nested):
        other = yard.swarm()
        other.store("zswarm/run/run", value, subkey=other.peer_id)
    until(lambda: len(peer.swarm.get("zswarm/run/run")) == 5)
    peer.train_to(2)
    assert peer.opt.last_round.weights == {peer.id: 4}


@pytest.mark.parametrize(
    ("count", "hyper"),
    [
        (2, {"betas": [(0.5,)], "eps": [(1.0, 2.0)], "weight_decay": [1e300], "lr": [torch.nan]}),
        (3, {"lr": [1e6], "betas": [(1.0, 1.0)]}),
    ],
)
def test_one_members_odd_hyperparameters_are_not_adopted(yard, count, hyper):
    peers = yard.peers(count, inner=adam, target_batch_size=4 * count, patience=LOCKSTEP)
    odd = min(peers, key=lambda peer: peer.id).opt.algorithm
    stage = odd.prepare_round
    odd.prepare_round = lambda *given: replace(stage(*given), hyper=hyper)
    before = {**peers[0].opt.param_groups[0], "params": None}
    lockstep(peers)
    assert all({**peer.opt.param_groups[0], "params": None} == before for peer in peers)
    assert_same(*(peer.model for peer in peers))


def test_a_member_that_claims_an_endless_pace_raises_nothing(yard):
    peer, odd = yard.peers(2, target_batch_size=4, timeout=30, patience=0.0)
    claim = training.encode(replace(odd.progress, pace=1e9, shards=(odd.id,)))
    odd.swarm.store(training.progress_key("run"), claim, subkey=odd.id)
    until(lambda: peer.run.others[odd.id].shards)
    peer.step()
    assert peer.opt.local_epoch == 1


def test_a_donors_damaged_state_is_refused_and_changes_nothing(yard, monkeypatch):
    yard.peer(inner=adam, target_batch_size=4).train_to(1)
    save = checkpoint.save

    def damaged(*given, **named):
        state = save(*given, **named)
        state["state"][0]["exp_avg"] = torch.ones(1)
        return state

    monkeypatch.setattr(checkpoint, "save", damaged)
    model = network(5)
    with pytest.raises(NoDonorError, match="exp_avg"):
        yard.peer(model, inner=adam, target_batch_size=4, timeout=1.5)
    assert_same(network(5), model)


def test_a_refused_dashboard_record_does_not_end_the_publishing(yard, monkeypatch):
    refusals = []

    def refuse(*_):
        refusals.append(None)
        raise zswarm.ZswarmError("the swarm's records are full")

    monkeypatch.setattr(reporter, "INTERVAL", 0.01)
    monkeypatch.setattr(reporter.Reporter, "_store", refuse)
    yard.peer(target_batch_size=4)
    until(lambda: len(refusals) > 1)


def test_clients_alone_train_and_join_through_an_auxiliary_peer(yard):
    stop = threading.Event()
    helper = zswarm.Averager(yard.swarm(), None, prefix="run/0.0", auxiliary=True, helper=True)

    def serve():
        while not stop.is_set():
            helper.step()

    serving = background(serve)
    first = yard.peer(swarm=yard.swarm(client_mode=True), target_batch_size=8, patience=LOCKSTEP)
    first.train_to(2)
    late = yard.peer(swarm=yard.swarm(client_mode=True), target_batch_size=8, patience=LOCKSTEP)
    acquainted(first, late)
    lockstep([first, late])
    assert first.opt.last_round.weights == {first.id: 4, late.id: 4, helper.swarm.peer_id: 0}
    assert_same(first.model, late.model)
    stop.set()
    helper.close()
    serving.exception(10)


def test_a_long_wait_for_a_patient_group_is_not_cut_short(yard, monkeypatch):
    monkeypatch.setattr(steps, "MATCHMAKING_SECONDS", 0.05)
    *early, late = yard.peers(3, target_batch_size=8, patience=LOCKSTEP)
    stepping = background(lambda: lockstep(early))
    until(
        lambda: (
            (early[0].swarm.get(training.STATUS_KEY) or {})
            .get(f"{early[0].id}/run", {})
            .get("waiting")
        )
    )
    assert Phase.CALLING in (early[0].phase, early[1].phase)
    late.step()
    stepping.result(30)
    assert late.opt.total_samples == 12


def footprint():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    dense = [t.untyped_storage() for t in tensors if t.layout is torch.strided]
    storages = {storage.data_ptr(): storage.nbytes() for storage in dense}
    ours = [t for t in threading.enumerate() if t.name in ("zswarm-background", "zswarm-reporter")]
    return sum(storages.values()), len(ours)


@pytest.mark.slow
@pytest.mark.long
def test_nothing_piles_up_over_500_global_steps_with_failures(yard, monkeypatch):
    rounds = iter(range(10**9))
    fail_rounds(monkeypatch, lambda _: RoundError("aborted") if next(rounds) % 29 == 0 else None)
    options = {"inner": adam, "target_batch_size": 8, "compression": "int8"}
    peers = [yard.peer(network(width=500), **options) for _ in range(2)]
    marks = []
    for _ in range(10):
        goal = peers[0].opt.local_epoch + 50
        doomed = yard.peer(network(width=500), **options)

        def die_midway(peer=doomed, goal=goal):
            peer.train_to(goal - 25)
            peer.swarm.close()

        together(die_midway, lambda goal=goal: train_to(goal, *peers))
        converge(*peers)
        yard.swarms.remove(doomed.swarm)
        del doomed, die_midway
        marks.append(footprint())
    assert_same(*(peer.model for peer in peers))
    model_bytes = sum(p.nbytes for p in peers[0].model.parameters())
    assert marks[-1][0] - marks[1][0] < 4 * model_bytes
    assert {threads for _, threads in marks} == {4}

import time
from types import SimpleNamespace

import pytest
import torch

import zswarm
from tests.cli.kit import answer_reports, await_records, mute, publish
from tests.optim import kit
from tests.waiting import until
from zswarm.dashboard import collector as module
from zswarm.dashboard.collector import OverviewCollector
from zswarm.dashboard.history import archive
from zswarm.testing import local_swarm


@pytest.fixture
def yard():
    yard = kit.Yard()
    yield yard
    yard.close()


@pytest.fixture(autouse=True)
def never_cached(monkeypatch):
    monkeypatch.setattr(module, "_FRESH_SECONDS", 0.0)


def finding(collector, kind):
    return until(lambda: next((f for f in collector.overview().findings if f.kind == kind), None))


def test_silent_and_garbled_peers_are_shown_as_such():
    with (
        local_swarm(4) as swarms,
        mute(swarms[1]),
        OverviewCollector(swarms[0], timeout=1) as collector,
    ):
        answer_reports(swarms[2], lambda: ["not", "a", "report"])
        overview = collector.overview()
    assert [peer.answered for peer in overview.peers] == [True, False, False, True]
    assert sorted(f.cause.partition("unreachable: ")[2] for f in overview.findings) == [
        "its report is unreadable.",
        "no answer within 1 s.",
    ]


def test_a_report_that_lay_unread_while_this_process_froze_dates_no_event(monkeypatch):
    frozen_for = []
    clock = SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + sum(frozen_for))
    monkeypatch.setattr(module, "time", clock)
    report = {"version": "1", "failures": [{"age": 1, "prefix": "net", "reason": "long ago"}]}
    with local_swarm(2) as (hub, other), OverviewCollector(hub) as collector:
        answer_reports(other, lambda: frozen_for.append(60) or report)
        assert not [event for event in collector.overview().events if event.failure]


def test_a_nodes_history_gets_longer_than_a_report_and_its_loss_is_told(monkeypatch, caplog):
    past = archive.Archive(archive.FORMAT, 0.0, [archive.RunEntry("old", "one", finished=True)])
    with zswarm.Swarm(role="node", name="hub") as node:
        node.on(module.HISTORY_TOPIC, lambda sender, value: archive.encode(past))
        with zswarm.Swarm(node.address, role="observer") as swarm:
            with OverviewCollector(swarm, timeout=1e-9) as collector:
                until(lambda: collector.overview().runs)
            past.format += 1
            with OverviewCollector(swarm) as collector:
                until(lambda: collector.overview() and "is missing" in caplog.text)
    assert "the history of hub" in caplog.text and "it has format 2" in caplog.text


def test_viewers_share_an_overview(monkeypatch):
    monkeypatch.setattr(module, "_FRESH_SECONDS", 600.0)
    asked = []
    with local_swarm(2) as (hub, other), OverviewCollector(hub) as collector:
        answer_reports(other, lambda: asked.append(1))
        collector.follow()
        assert not asked
        kit.together(*[collector.overview] * 8)
    assert len(asked) == 1


def test_the_peers_of_a_large_swarm_take_turns(monkeypatch):
    monkeypatch.setattr(module, "MOST_ASKED", 2)
    with local_swarm(5) as swarms, OverviewCollector(swarms[0]) as collector:
        assert [peer.state for peer in collector.overview().peers].count("not asked") == 3
        until(lambda: all(peer.answered for peer in collector.overview().peers))


def test_a_peer_that_is_gone_adds_nothing_to_a_run_that_goes_on():
    with local_swarm(2) as (hub, other), OverviewCollector(hub) as collector:
        publish(hub), publish(other, step=9, ttl=605)
        await_records(hub, 2)
        other.close()
        until(lambda: not hub.peers())
        overview = collector.overview()
    assert [(run.peers, run.step, run.samples_per_second) for run in overview.runs] == [(1, 3, 100)]
    assert not overview.findings


def test_a_waiting_averager_says_why_and_the_absent_peer_is_the_straggler():
    with local_swarm(2) as swarms, OverviewCollector(swarms[0]) as collector:
        first, _ = (zswarm.Averager(swarm, [torch.ones(1)], prefix="net") for swarm in swarms)
        first.step(wait=False)
        waiting, straggler = finding(collector, "waiting"), finding(collector, "straggler")
    assert "2 peers needed, 1 ready" in waiting.cause
    assert straggler.peers == [swarms[1].peer_id]
    assert straggler.cause.endswith("and holds up peer-0.")


def test_clients_without_a_reducer_are_told_to_run_a_node():
    with local_swarm(3, clients=[1, 2]) as (hub, *clients), OverviewCollector(hub) as collector:
        for swarm in clients:
            kit.Yard().peer(swarm=swarm, target_batch_size=8)
        await_records(hub, 2)
        assert "`zswarm node --aux run`" in finding(collector, "no reducer").remedy


@pytest.mark.parametrize("options", [{"target_batch_size": 8}, {"sync_every": 1}], ids=str)
def test_real_optimizers_show_their_progress_loss_and_rounds(yard, options):
    peers = yard.peers(2, patience=kit.LOCKSTEP, **options)
    for step in range(8):
        kit.lockstep(peers)
        for peer in peers:
            peer.opt.report(loss=8 - step, accuracy=0.5)
    epoch = peers[0].opt.local_epoch
    with OverviewCollector(yard.swarm(role="observer", client_mode=True)) as collector:
        until(lambda: [peer.loss for peer in collector.overview().peers] == [1, 1])
        overview = collector.overview()
    (run,) = overview.runs
    assert (run.id, run.peers, run.step) == ("run", 2, epoch)
    assert run.target == options.get("target_batch_size")
    assert run.metrics == {"loss": 1, "accuracy": 0.5}
    assert run.curve[0][1] > run.curve[-1][1]
    assert overview.rounds[0].id == peers[0].opt.last_round.round_id
    assert overview.rounds[0].slowest in {peer.id for peer in peers}


def test_a_slow_optimizer_is_the_straggler(yard):
    fast, slow = yard.peers(2, target_batch_size=64)
    stopped = False

    def train(peer, seconds):
        while not stopped:
            time.sleep(seconds)  # its batch
            peer.step()

    jobs = [kit.background(lambda: train(fast, 0.005)), kit.background(lambda: train(slow, 0.5))]
    with OverviewCollector(fast.swarm) as collector:
        try:
            straggler = finding(collector, "straggler")
        finally:
            stopped = True
    for job in jobs:
        job.result(60)
    assert straggler.peers == [slow.id]


def test_batches_that_a_grad_scaler_keeps_skipping_are_a_problem(yard):
    peer, scaler = yard.peer(target_batch_size=8), torch.amp.GradScaler("cpu")
    for seed in range(30):
        peer.opt.zero_grad()
        scaler.scale(torch.nan * kit.loss_of(peer.model, kit.batch(seed, 4))).backward()
        scaler.step(peer.opt)
        scaler.update()
    with OverviewCollector(peer.swarm) as collector:
        assert finding(collector, "skipping").peers == [peer.id]


def test_followers_and_keepers_are_not_idle(yard, tmp_path):
    trainer = yard.peer(target_batch_size=4)
    trainer.train_to(2)
    follower, keeper = (yard.swarm(name=name) for name in ("follower", "keeper"))
    with (
        zswarm.Follower(follower, kit.network(), run_id="run") as following,
        zswarm.Keeper(keeper, run_id="run", directory=tmp_path),
        OverviewCollector(trainer.swarm) as collector,
    ):
        following.update(30)
        duties = [("following", "run"), ("keeping", "run")]
        until(lambda: [(peer.state, peer.run) for peer in collector.overview().peers[:2]] == duties)


def test_optimizers_that_meet_with_other_settings_have_the_setting_named(yard):
    one = yard.peer(target_batch_size=8)
    two = yard.peer(swarm=yard.swarm(alone=True), target_batch_size=16)
    two.swarm.connect(one.swarm.address)
    with OverviewCollector(one.swarm) as collector:
        assert "target_batch_size is 16 here, 8 there" in finding(collector, "mismatch").cause

"""The page in a real browser, on records that are made up. test_run_life.py has real runs."""

import contextlib
import math

import pytest
import torch

import zswarm
from tests.cli.kit import MARKUP, answer_reports, await_records, publish, training_record
from zswarm.dashboard import serve
from zswarm.dashboard.collector import OverviewCollector
from zswarm.dashboard.parse import read_report, read_training
from zswarm.dashboard.peer_state import PeerState
from zswarm.net.identity import Identity
from zswarm.swarm import PeerInfo
from zswarm.testing import local_swarm
from zswarm.wire import training

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def visit(visit):
    @contextlib.contextmanager
    def visiting(swarm, **options):
        with serve(swarm) as url, visit(url, **options) as page:
            yield page

    return visiting


def test_an_empty_swarm_says_how_to_join(visit):
    with zswarm.Swarm(role="node") as node, visit(node) as page:
        expect(page.locator("#join")).to_contain_text(f"zswarm.Swarm('{node.address}')")
        expect(page.locator("#no-curve")).to_be_visible()


def test_the_page_follows_by_itself_and_says_when_its_node_is_gone(visit):
    with zswarm.Swarm(role="node") as node, visit(node) as page:
        with zswarm.Swarm(node.address) as peer:
            publish(peer, step=77)
            expect(page.locator("#tile-step b")).to_have_text("77")
        node.close()
        expect(page.locator("#pulse")).to_have_text("the node does not answer")


def test_four_peers_show_who_is_here_learning_slow_and_waiting(visit):
    with local_swarm(4, clients=[3]) as swarms:
        averagers = [zswarm.Averager(swarm, [torch.ones(99)], prefix="run/0") for swarm in swarms]
        for step in [averager.step(wait=False) for averager in averagers]:
            step.result()
        publish(swarms[0]), publish(swarms[1], state="waiting", waiting="peer-3 is computing")
        publish(swarms[2]), publish(swarms[3], samples_per_second=9)
        await_records(swarms[0], 4)
        with visit(swarms[0], color_scheme="dark") as page:
            expect(page.locator("#peers .name")).to_have_text([f"peer-{n}" for n in (3, 0, 1, 2)])
            expect(page.locator("#peers tr").first).to_contain_text("clienttrainingslow")
            expect(page.locator("#tile-step p")).to_have_text("64 of 128 samples toward the next")
            expect(page.locator("#tile-loss p")).to_have_text("↓ 50% since step 2")
            expect(page.locator("#findings")).to_contain_text("peer-3 is slow")
            expect(page.locator("#findings")).to_contain_text("peer-1 says: peer-3 is computing")
            expect(page.locator("#rounds .bar i")).to_have_count(3)
            expect(page.locator("#rounds .wrap")).to_contain_text("peer-")
            page.check("#log")
            assert page.evaluate("() => view.chart.plot.data") == [[1, 2, 3], [4, 2, 1]]


def test_markup_from_peers_stays_text(visit):
    with (
        zswarm.Swarm(name=MARKUP) as swarm,
        zswarm.Swarm(swarm.address, name="&amp;" * 40) as other,
    ):
        publish(
            swarm,
            run_id=MARKUP,
            state="waiting",
            waiting=MARKUP,
            metrics={MARKUP: 1},
            total_samples=5,
        )
        publish(other, run_id="second", step=5)
        round_ = {"age": 1, "prefix": MARKUP, "round": MARKUP, "phases": {"transfer": 1}}
        report = {
            "version": MARKUP,
            "rounds": [{**round_, "peers": [swarm.peer_id, "x"], "slowest": swarm.peer_id}],
            "failures": [{"age": 1, "prefix": "net", "reason": MARKUP}],
        }
        answer_reports(other, lambda: report)
        table = training.History(
            "0" * 32, 1, 1, 5, contributions=(training.Contribution(MARKUP, 5, 1),)
        )
        swarm.store(
            training.contributions_key(MARKUP), training.encode_contributions(table), subkey="a"
        )
        await_records(swarm, 2)
        with visit(swarm, width=420) as page:
            for part in (
                "#peers",
                "#findings",
                "#events",
                "#runs",
                "#rounds",
                "#numbers",
                "#credit",
            ):
                expect(page.locator(part)).to_contain_text(MARKUP[:50])
            assert page.locator("main img, main script").count() == 0
            assert page.evaluate("() => window.ran") is None
            page.select_option("#runs", "second")
            expect(page.locator("#tile-step b")).to_have_text("5")


def crowd(count):
    """What that many peers would say. Real ones would need thousands of file descriptors."""
    ids = [Identity().peer_id for _ in range(count)]
    history = [[step, 1 + 4 * math.exp(-step / 15)] for step in range(60)]
    phases = {"matchmaking": 0.2, "transfer": 1.5, "commit": 0.1}
    shared = {"prefix": "run/0", "peers": ids, "phases": phases, "slowest": ids[70]}
    rounds = [{"age": 5 * n, "round": f"r{n}", **shared} for n in range(32)]
    for index, peer in enumerate(ids):
        speed = 7 if index == 70 else 100 + index
        record = training_record(
            peer, step=59, target=4096, history=history, samples_per_second=speed
        )
        info = PeerInfo(peer, f"peer-{index}", f"tcp://127.0.0.1:{7000 + index}")
        state = PeerState(info, training=read_training([(record, 0.0)]))
        if index == 40:
            state.error = "no answer"
        else:
            state.report = read_report({"version": "1", "bandwidth": 90, "rounds": rounds})
        yield state


def test_a_hundred_peers_put_those_in_trouble_first_and_can_be_filtered_and_sorted(
    visit, monkeypatch
):
    peers = list(crowd(100))
    records = [record for peer in peers for record in peer.training]
    monkeypatch.setattr("zswarm.dashboard.parse.read_training", lambda values: records)
    monkeypatch.setattr(OverviewCollector, "_members", lambda self: [peer.info for peer in peers])
    monkeypatch.setattr(OverviewCollector, "_peer_states", lambda self: self.follow() and peers)
    with zswarm.Swarm() as swarm, visit(swarm) as page:
        names = page.locator("#peers .name")
        expect(page.locator("#tile-peers p")).to_have_text("99 training · 1 unreachable")
        expect(names).to_have_count(100)
        expect(page.locator("#no-curve")).to_be_hidden()
        expect(names.nth(0)).to_have_text("peer-40")
        expect(names.nth(1)).to_have_text("peer-70")
        page.fill("#filter", "slow")
        expect(names).to_have_text(["peer-70"])
        page.fill("#filter", "")
        page.get_by_role("button", name="Samples/s").dblclick()
        expect(names.first).to_have_text("peer-99")

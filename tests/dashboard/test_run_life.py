"""Real runs from their start to after their end, as the page, the commands and the metrics say."""

import json
import math
import re
import signal
import subprocess
import sys

import pytest

from bench.processes import call_all
from tests.dashboard.kit import BRIEF, row
from zswarm.net.secret import write_key_file

expect = pytest.importorskip("playwright.sync_api").expect


def assert_life(page, life):
    expect(page.locator("#life .pill")).to_have_text(life)


def test_a_run_whose_trainers_block_is_stalled_until_they_go_on(watched, visit, cli):
    swarm = watched(peer_timeout=BRIEF)
    trainers = swarm.train("a", "b")
    with visit(swarm.url) as page:
        expect(page.locator("#findings")).to_contain_text("all well")
        call_all(trainers, "behave", blocked=True)
        assert_life(page, "waiting")
        expect(page.locator("#findings")).not_to_contain_text("all well")
        assert_life(page, "stalled")
        said = r"Has stood at step \d+ for \d+ s\. a, b: no call of step\(\)\."
        expect(page.locator("#findings")).to_contain_text(re.compile(said))
        expect(page.locator("#summary")).to_contain_text("Last advance: ")
        assert re.search(f"stalled: {said}", cli("status", "--peers", swarm.address).output)
        doctor = cli("doctor", "--peers", swarm.address)
        assert doctor.exit_code == 1 and re.search(f"FAIL  stalled .*{said}", doctor.output)
        metrics = swarm.metrics()
        assert (metrics["zswarm_run_life", "stalled", "run"], metrics["zswarm_well",]) == (1, 0)
        assert metrics["zswarm_run_since_advance_seconds", "run"] > 6 * BRIEF
        call_all(trainers, "behave", blocked=False)
        assert_life(page, "training")
        expect(page.locator("#events")).to_contain_text("'run' stalled at step")
        expect(page.locator("#events")).to_contain_text("'run' went on at step")


def test_nan_is_shown_as_a_problem_in_gradients_in_the_loss_and_in_any_other_number(watched, visit):
    swarm = watched()
    a, b = swarm.train("a", "b", habits={"reports": {"accuracy": 0.5}})
    with visit(swarm.url) as page:
        findings, card = page.locator("#findings"), page.locator("#numbers .card")
        a.call("behave", reports={"accuracy": math.nan})
        expect(card.locator("b.problem")).to_have_text("NaN")
        expect(findings).to_contain_text("a reports nan as 'accuracy' in 'run'.")
        b.call("behave", reports={"loss": math.nan})
        expect(page.locator("#tile-loss b.problem")).to_have_text("NaN")
        expect(page.locator("#tile-loss p")).to_have_class("problem")
        expect(page.locator("#peers .problem")).to_have_text("NaN")
        assert math.isnan(swarm.metrics()["zswarm_run_reported", "loss", "run"])
        call_all([a, b], "behave", reports={"accuracy": 0.5}, gradient_factor=math.nan)
        expect(findings.locator(".problem")).to_have_text(["skipping"])
        expect(findings).to_contain_text("a, b: at least 8 of the last 16 batches of 'run' were")


def test_two_of_three_trainers_that_become_slow_are_both_named(watched, visit):
    swarm = watched()
    trainers = swarm.train("a", "b", "c", habits={"batch_seconds": 0.04})
    swarm.wait(lambda status: status["runs"][0]["step"] > 18)  # so that their speeds are known
    call_all(trainers[1:], "behave", batch_seconds=0.5)
    with visit(swarm.url) as page:
        expect(page.locator("#peers .slow .name")).to_have_text(["b", "c"])
        expect(page.locator("#findings")).to_contain_text(re.compile("b is slow.* earlier"))
        expect(page.locator("#findings")).to_contain_text(re.compile("c is slow.* earlier"))


def test_a_peer_with_huge_gradients_is_named_even_after_the_loss_has_diverged(watched, visit, cli):
    swarm = watched()
    swarm.train("a", "b", "bad")[2].call("behave", gradient_factor=1000)
    finding = swarm.finding("outlier")
    assert finding["severity"] == "problem" and finding["cause"].startswith("bad sent gradients")
    assert "max_norm_ratio=10" in finding["remedy"]
    remedy = swarm.finding("diverged")["remedy"]
    assert "gradients of bad" in remedy and "learning rate" not in remedy
    doctor = cli("doctor", "--peers", swarm.address)
    assert doctor.exit_code == 1 and "FAIL  outlier      bad sent" in doctor.output
    with visit(swarm.url) as page:
        expect(page.locator("#findings")).to_contain_text("or stop it. With max_norm_ratio=10")


def test_huge_gradients_that_are_left_out_are_only_a_warning(watched):
    swarm = watched()
    swarm.train("a", "b", "bad", max_norm_ratio=10)[2].call("behave", gradient_factor=1000)
    finding = swarm.finding("outlier", "They were left out.")
    assert finding["severity"] == "warning" and finding["cause"].startswith("bad sent gradients")


def test_a_finished_run_keeps_its_figures_and_its_page_until_a_new_one_takes_its_id(
    watched, visit, cli
):
    swarm = watched()
    swarm.train("other", run_id="second")
    trainers = swarm.open("a", "b", habits={"batch_seconds": 0.2})
    swarm.run("waiting")
    with visit(swarm.url) as page:
        assert_life(page, "waiting")
        call_all(trainers, "start", samples=1000, epochs=2)
        ahead = r"\d+% done · \d\.\d\d of 2 epochs · about \d+ (s|min) left"
        expect(page.locator("#end p")).to_have_text(re.compile(ahead))
        call_all(trainers, "behave", batch_seconds=0)
        swarm.wait(lambda status: not row(status, "a") and not row(status, "b"))
        step = trainers[0].call("progress")["step"]
        expect(page.locator("#tile-peers b")).to_have_text("2")
        assert_life(page, "finished")
        expect(page.locator("#tile-step")).to_contain_text(f"{step}2,000 samples in all")
        expect(page.locator("#end p")).to_have_text("100% done · 2.00 of 2 epochs")
        expect(page.locator("#credit .title")).to_contain_text(f"2,000 samples, up to step {step}")
        assert page.evaluate("() => view.chart.plot.data[0]") == list(range(step + 1))
        assert (
            f"finished: Finished at step {step}," in cli("status", "--peers", swarm.address).output
        )

        swarm.train("new", habits={"reports": {"loss": 7}})
        assert_life(page, "training")
        expect(page.locator("#tile-loss b")).to_have_text("7")
        assert set(page.evaluate("() => view.chart.plot.data[1]")) == {7}
        expect(page.locator("#contributions .name")).to_have_text(["new"])
        expect(page.locator("#events")).to_contain_text("a new run has taken the id 'run'")


def test_a_run_whose_trainers_are_killed_is_abandoned(watched, visit, cli):
    swarm = watched()
    trainers = swarm.train("a", "b", max_steps=10**6)
    with visit(swarm.url) as page:
        for trainer in trainers:
            trainer.kill()
        assert_life(page, "abandoned")
        run = swarm.run("abandoned")
        expect(page.locator("#summary")).to_contain_text("Its last trainer vanished")
        expect(page.locator("#tile-step b")).to_have_text(str(run["step"]))
        expect(page.locator("#findings .pill")).to_have_text(["abandoned", "lost", "lost"])
        expect(page.locator("#findings")).not_to_contain_text("The others go on")
        assert run["step"] > 2 and len(run["curve"]) >= run["step"]
    doctor = cli("doctor", "--peers", swarm.address)
    assert doctor.exit_code == 0 and doctor.output.count("'run' is abandoned") == 1


def test_the_page_is_plainly_stale_while_its_node_is_frozen_stopped_or_restarting(watched, visit):
    swarm = watched([], peer_timeout=3.0)
    swarm.train("a", "b")
    with visit(swarm.url) as page:
        page.evaluate(
            """() => {
                window.said = new Set();
                const note = () => ["#life .pill", "#findings .pill"].forEach(
                    (part) => said.add(document.querySelector(part)?.textContent));
                const all = { subtree: true, childList: true };
                new MutationObserver(note).observe(document.body, all);
            }"""
        )

        def assert_stale():
            expect(page.locator("#stale")).to_contain_text("the node does not answer")
            expect(page.locator("#findings")).not_to_contain_text("all well")
            assert_life(page, "was training")

        def assert_back():
            expect(page.locator("#stale")).to_be_hidden()
            expect(page.locator("#findings")).to_contain_text("all well")

        assert_back()
        swarm.node.send_signal(signal.SIGSTOP)
        assert_stale()
        swarm.node.send_signal(signal.SIGCONT)
        assert_back()
        swarm.stop_node()
        assert_stale()
        swarm.start_node_again()
        assert_back()
        said = set(page.evaluate("() => [...said]"))
        assert "stale" in said and not said & {"empty", "abandoned", "stalled"}


def test_a_death_that_a_frozen_peer_learns_of_late_is_one_event_with_its_true_time(watched, visit):
    swarm = watched()
    _, frozen, victim = swarm.train("a", "frozen", "victim")

    def deaths(status):
        return [event for event in status["events"] if "victim is gone" in event["text"]]

    with visit(swarm.url) as page:
        frozen.process.suspend()
        cells = page.locator("#peers tr", has_text="frozen").locator("td")
        expect(cells.nth(2)).to_contain_text("unreachable")
        expect(cells.nth(5)).to_have_text("–")
        victim.kill()
        before = swarm.wait(lambda status: any(event["age"] > 4 for event in deaths(status)))
        frozen.process.resume()

        def is_back(status):
            assert not row(status, "frozen")["slow"]
            return row(status, "frozen")["step"] > before["runs"][0]["step"] + 10

        (death,) = deaths(swarm.wait(is_back))
        expect(page.locator("#findings li", has_text="victim")).to_have_count(1)
        assert death["age"] > deaths(before)[0]["age"]
        expect(page.locator("#events tr", has_text="victim is gone")).to_have_count(1)


def test_peers_that_have_joined_and_do_not_train_are_idle(watched, visit):
    swarm = watched(peer_timeout=BRIEF)
    swarm.train("a"), swarm.open("lazy"), swarm.join("bare")
    with visit(swarm.url) as page:
        expect(page.locator("#findings")).to_contain_text("lazy: idle, with no batch of 'run' for")
        expect(page.locator("#findings")).to_contain_text("bare: idle, with neither an optimizer")
        expect(page.locator("#tile-peers p")).to_contain_text("2 idle")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_script_on_an_empty_page_joins_a_swarm_with_a_secret(watched, visit, tmp_path):
    write_key_file(key := tmp_path / "our lab's.key")
    swarm = watched(["--secret-file", key])
    with visit(swarm.url) as page:
        expect(page.locator("#join")).to_be_visible()
        script = page.locator("#join pre").text_content()
        assert key.read_text().strip() not in page.content()
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
        assert_life(page, "finished")
        expect(page.locator("#tile-step b")).to_have_text("100")
        expect(page.locator("#join")).to_be_hidden()


def test_each_reported_number_has_a_curve_and_the_chosen_run_outlasts_a_reload(watched, visit, cli):
    numbers = {"accuracy": 0.5, "lr": 0.01, "grad_norm": 2, "constructor": 4}
    swarm = watched()
    swarm.train("a", "b", run_id="team")
    swarm.train("c", run_id="team/x y&z", habits={"reports": numbers})
    with visit(swarm.url) as page:
        expect(page.locator("#numbers")).to_be_hidden()
        page.select_option("#runs", "team/x y&z")
        assert page.url.endswith("?run=team%2Fx+y%26z")
        page.reload()
        expect(page.locator("#runs")).to_have_value("team/x y&z")
        expect(page.locator("#numbers h2")).to_have_text(list(numbers))
        expect(page.locator("#numbers b")).to_have_text(list(map(str, numbers.values())))
        curves = page.evaluate("() => [...view.cards.values()].map(c => c.chart.plot.data[1])")
        assert [curve[:3] for curve in curves] == [pytest.approx([n] * 3) for n in numbers.values()]
        runs = page.locator("#peers [data-label=Run]")
        expect(runs).to_have_text(["team", "team", "team/x y&z", "–"])
    status = json.loads(cli("status", "--peers", swarm.address, "--json").output)
    assert [run["id"] for run in status["runs"]] == ["team", "team/x y&z"]
    for round_ in status["rounds"]:
        assert round_["run"] == round_["prefix"].rpartition("/")[0]


def test_all_is_readable_on_a_phone(watched, visit):
    names = [f"training-cluster-europe-west4-a100-worker-{n}" for n in range(3)]
    swarm = watched()
    trainers = swarm.train(*names, max_steps=900, habits={"reports": {"loss": 0.001234, "lr": 1}})
    trainers[2].call("behave", reports={"loss": 0.001234, "lr": math.nan})
    with visit(swarm.url, width=360) as page:
        expect(page.locator("#tile-loss b")).to_have_text("0.001234")
        expect(page.locator("#findings")).to_contain_text("reports nan")
        expect(page.locator("#contributions tr")).to_have_count(3)
        cut = """() => [...document.querySelectorAll("body *")].filter((e) =>
            e.scrollWidth > e.clientWidth + 1 && e.clientWidth && !e.closest(".uplot"))"""
        assert page.evaluate(f"{cut}.map((e) => e.id || e.className || e.tagName)") == []
        assert page.locator("#tile-loss b").bounding_box()["height"] < 40  # one line
        assert page.locator("#findings p").first.bounding_box()["width"] > 300
        page.fill("#filter", "nobody")
        expect(page.locator("#no-peers")).to_have_text("No peer matches 'nobody'.")
        page.fill("#filter", "worker")
        expect(page.locator("#peers .name")).to_have_text(names)

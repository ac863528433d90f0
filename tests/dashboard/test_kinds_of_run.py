"""Real runs of other methods, on other networks, and of mixed releases."""

import json
from collections import Counter

import pytest

import zswarm
from bench.monitoring.healthy_run import EVALUATE_EVERY, watch_healthy_run
from bench.netlab import Lab
from bench.processes import call_all
from tests.cli.kit import ZSWARM
from tests.dashboard.kit import row
from tests.waiting import until
from zswarm.dashboard.collector import OverviewCollector
from zswarm.net.secret import write_key_file

TRAINER = "bench.monitoring.trainer:Trainer"


@pytest.mark.parametrize("method", ["DiLoCo", "SparseLoCo"])
def test_a_run_with_local_steps_and_a_slash_in_its_id_trains_and_finishes(watched, method):
    swarm = watched()
    options = {"method": method, "sync_every": 4, "max_steps": 40, "run_id": "team/gpt"}
    trainers = swarm.train("a", "b", habits={"batch_seconds": 0.15}, **options)
    run = swarm.run("training", "team/gpt")
    assert run["kind"] == method.lower() and 0 < run["done"] < 1 and run["samples_per_second"] > 0
    assert {round_["run"] for round_ in swarm.status()["rounds"]} == {"team/gpt"}
    call_all(trainers, "behave", batch_seconds=0)
    status = swarm.wait(lambda status: len(status["peers"]) == 1)
    (run,) = status["runs"]
    assert (run["life"], run["step"], status["findings"]) == ("finished", 40, [])
    assert run["curve"][-1][1] < run["curve"][0][1]
    assert run["contributions"]["total_samples"] == trainers[0].call("progress")["samples"]


def test_the_further_ranks_of_a_job_are_not_idle(run, tmp_path):
    hub = run.spawn()
    ranks = run.open_site("ddp", tmp_path / "rendezvous", {"target_batch_size": 16}, [hub])
    for rank in ranks:
        rank.call("start")
    with zswarm.Swarm(hub.address, role="observer") as swarm, OverviewCollector(swarm) as collector:

        def states():
            return [(peer.state, peer.run) for peer in collector.overview().peers]

        until(lambda: states() == [("idle", None), ("training", "run"), ("rank", "run")], every=0.2)


def test_a_peer_of_another_release_is_named(watched, cli):
    swarm = watched()
    swarm.train("a", "b")
    (old := swarm.join("old", version="0.0.1")).call("open", run_id="run", target_batch_size=96)
    old.call("start")
    said = f"old: zswarm 0.0.1, while the others run {zswarm.__version__}."
    assert swarm.finding("version")["cause"] == said
    assert row(swarm.wait(lambda s: row(s, "old")["step"]), "old")["version"] == "0.0.1"
    doctor = cli("doctor", "--peers", swarm.address)
    assert doctor.exit_code == 0 and f"warn  version      {said}" in doctor.output


def test_contributions_add_up_after_kills_and_a_resume(watched, cli, tmp_path):
    swarm = watched()
    options = {"checkpoint_dir": str(tmp_path), "checkpoint_every": 5}
    first = swarm.train("a", "b", "c", **options)
    first.pop().kill()
    swarm.wait(lambda status: status["runs"][0]["step"] > 15)
    for trainer in first:
        trainer.kill()
    step = swarm.run("abandoned")["step"] + 30
    second = swarm.open("a", "d", max_steps=step, **options)
    call_all(second, "start")
    swarm.wait(lambda s: len(s["peers"]) == 1 and s["runs"][0]["life"] == "finished")

    (run,) = json.loads(cli("status", "--peers", swarm.address, "--json").output)["runs"]
    samples = {entry["name"]: entry["samples"] for entry in run["contributions"]["names"]}
    assert sorted(samples) == ["a", "b", "c", "d"] and not run["contributions"]["unattributed"]
    assert sum(samples.values()) == run["total_samples"] == second[0].call("progress")["samples"]
    metrics = swarm.metrics()
    assert {
        name: metrics["zswarm_run_contributed_samples", name, "run"] for name in samples
    } == samples
    assert (
        metrics["zswarm_run_contributed_steps", "a", "run"]
        > metrics["zswarm_run_contributed_steps", "b", "run"]
    )
    printed = cli("status", "--peers", swarm.address).output
    assert f"{samples['a']:,}" in printed and f"UP TO STEP {step}" in printed
    assert run["curve"][0][0] == 0 and run["curve"][-1][0] == step


@pytest.mark.netns
def test_the_peer_on_a_slow_link_is_named(launcher, stack):
    lab = stack.enter_context(Lab())
    swarm = {"insecure": True, "shared_memory": False}
    with (host := lab.host()).entered():
        node = stack.enter_context(zswarm.Swarm(role="node", listen=f"{host.address}:0", **swarm))
    trainers = [
        launcher.spawn(TRAINER, lab.host(rate=rate), initial_peers=node.address, name=name, **swarm)
        for name, rate in (("fast-1", 400), ("fast-2", 400), ("thin", 20))
    ]
    for trainer in trainers:
        stack.callback(trainer.kill)
    call_all(trainers, "open", width=32_000, run_id="run", target_batch_size=48)  # 4 MB
    call_all(trainers, "start")
    with OverviewCollector(node) as collector:

        def slow_links():
            findings = collector.overview().findings
            assert all(finding.severity == "warning" for finding in findings)
            return [finding.cause for finding in findings if "slow link" in finding.cause]

        (cause,) = until(slow_links, 60, every=0.5)
        assert cause.startswith("thin has a slow link")
        assert collector.overview().runs[0].life == "training"


@pytest.mark.netns
def test_clients_behind_nat_and_their_helper_are_shown_to_an_observer_behind_nat(
    launcher, stack, tmp_path
):
    write_key_file(key := tmp_path / "swarm.key")
    lab = stack.enter_context(Lab())
    public, homes = lab.host(), [lab.host(lab.nat("random")) for _ in range(3)]
    flags = ["--listen=:31337", f"--secret-file={key}", "--aux=team/run", "--name=hub"]
    public.popen([*ZSWARM, "node", *flags])
    swarm = {"initial_peers": f"{public.address}:31337", "secret": key, "join_timeout": 60}
    trainers = [launcher.spawn(TRAINER, homes[n], name=f"home-{n}", **swarm) for n in range(2)]
    for trainer in trainers:
        stack.callback(trainer.kill)
    call_all(trainers, "open", run_id="team/run", target_batch_size=96, min_group_size=2)
    call_all(trainers, "start")
    until(lambda: trainers[0].call("progress")["step"] > 20, 60, every=0.2)

    def well():
        flags = [f"--peers={swarm['initial_peers']}", f"--secret-file={key}", "--json"]
        status = json.loads(homes[2].run([*ZSWARM, "status", *flags]).stdout)
        return status["health"] == "well" and status["runs"][0]["contributions"] and status

    status = until(well, 60)
    assert Counter(peer["mode"] for peer in status["peers"]) == {"client": 2, "aux": 1}
    assert all(peer["answered"] for peer in status["peers"])
    assert (status["rounds"][0]["members"], status["rounds"][0]["run"]) == (3, "team/run")
    assert {e["name"] for e in status["runs"][0]["contributions"]["names"]} == {"home-0", "home-1"}


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_healthy_runs_with_uneven_peers_slow_batches_and_pauses_raise_no_problem(launcher):
    outcome = watch_healthy_run(launcher, lambda so_far: so_far.steps > EVALUATE_EVERY, pace=0.2)
    assert outcome.problems == []
    assert outcome.lives["large-batch training"] and outcome.lives["diloco training"]
    assert outcome.states["evaluating"] and outcome.states["idle"]

import json

import pytest

import zswarm
from bench.netlab import Lab
from tests.cli.kit import ZSWARM, running
from tests.optim.kit import together
from zswarm.cli.auxiliary import assisting
from zswarm.cli.bench.command import CODECS
from zswarm.cli.bench.timed_rounds import TimedRounds
from zswarm.runtime.link_probe import LARGEST_PROBE, PROBE_TOPIC
from zswarm.testing import local_swarm


def test_links_are_measured_by_real_traffic_and_a_broken_one_fails(cli):
    with local_swarm(3, clients=[1]) as swarms:
        swarms[2].on(PROBE_TOPIC, lambda sender, value: b"short")
        result = cli("bench", "--peers", swarms[0].address, "--link-seconds", 0.05, "--json")
        moved = swarms[0].stats()
    node, client, broken = json.loads(result.stdout)["links"]
    assert result.exit_code == 1
    assert min(link[key] for link in (node, client) for key in ("upload", "download")) > 0
    assert min(moved["bytes_sent"], moved["bytes_received"]) > 150_000
    assert moved["shared_bytes_sent"] == 0
    assert "wrong size" in broken["error"]


@pytest.mark.parametrize("size", [-1, LARGEST_PROBE + 1])
def test_a_probe_is_bounded(size):
    with local_swarm(2) as (one, two):
        assert len(one.request(two.peer_id, PROBE_TOPIC, LARGEST_PROBE)) == LARGEST_PROBE
        with pytest.raises(zswarm.RemoteError, match="at most"):
            one.request(two.peer_id, PROBE_TOPIC, size)


@pytest.mark.netns
def test_a_shaped_link_never_reads_as_faster_than_it_is():
    with Lab() as lab:
        server, laptop = lab.host(), lab.host(rate=20, delay=0.01)
        with server.entered():
            swarm = zswarm.Swarm(listen=":7000", insecure=True)
        with swarm:
            done = laptop.run([*ZSWARM, "bench", "--json", "--insecure", "--peers", swarm.address])
    (link,) = json.loads(done.stdout)["links"]
    assert link["round_trip"] >= 0.02
    assert 0 < link["upload"] < 30 and 0 < link["download"] < 30


def test_two_machines_time_and_check_rounds(cli):
    flags = ["--machines", "2", "--megabytes", "1", "--rounds", "2", "--link-seconds", "0.05"]
    with running("bench", *flags, "--json") as first:
        result = cli("bench", *flags, "--peers", first.stderr.readline().split()[-1])
        report = json.loads(first.communicate()[0])
    assert result.exit_code == first.returncode == 0
    assert result.output.count("correct, and identical on all") == 2
    assert len(report["links"]) == 1
    assert [round_["problem"] for round_ in report["rounds"]] == ["", ""]


def trials(swarms, *codecs):
    return together(
        *(
            lambda s=s, c=c: TimedRounds(s, len(swarms), 0.6, 1, c, 30)
            for s, c in zip(swarms, codecs, strict=True)
        )
    )


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_passes_its_check(codec):
    with local_swarm(3) as swarms:
        results = together(*(trial.run for trial in trials(swarms, *[codec] * 3)))
    assert [round_.problem for (round_,) in results] == [""] * 3


def test_machines_that_are_all_clients_run_through_an_aux_node():
    with local_swarm(3, clients=[1, 2]) as (hub, *clients), assisting(hub, ["zswarm-bench"]):
        results = together(*(trial.run for trial in trials(clients, "none", "none")))
    assert [round_.problem for (round_,) in results] == ["", ""]


def test_a_wrong_result_is_caught_on_both_sides():
    with local_swarm(2) as swarms:
        faulty, sound = trials(swarms, "none", "none")
        step = faulty._averager.step

        def spoil(**options):
            result = step(**options)
            faulty._values[-1] += 0.01
            return result

        faulty._averager.step = spoil
        (ours,), (theirs,) = together(faulty.run, sound.run)
    assert ours.problem == "WRONG: off the true mean by 0.01"
    assert theirs.problem == "WRONG: other bytes on peer-0"


def test_machines_with_other_flags_are_told():
    with local_swarm(2) as swarms, pytest.raises(zswarm.ConfigError, match="the same flags"):
        trials(swarms, "none", "int8")

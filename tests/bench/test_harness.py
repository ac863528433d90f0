import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

from bench import mpi, team
from bench.harness import Run
from bench.inputs import TOLERANCE, Inputs, WrongResult
from bench.processes import WorkerError
from bench.report import render
from bench.results import Table
from bench.scenarios.shaped import best_time


def bench(root, *arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")
def test_a_run_gives_samples_a_ratio_a_plot_and_markdown(pytestconfig, tmp_path):
    saved = tmp_path / "results.json"
    options = [
        "tcp",
        "--systems",
        "zswarm,gloo",
        "--peers",
        "2",
        "--rounds",
        "2",
        "--floats",
        "100000",
    ]
    bench(pytestconfig.rootpath, *options, "--json", saved)

    [table] = json.loads(saved.read_text())["tables"]
    ours, gloo = table["figures"]
    assert (ours["label"], gloo["label"]) == ("zswarm", "gloo")
    assert len(ours["samples"]) == len(gloo["samples"]) == 2
    assert table["targets"][0]["value"] == pytest.approx(ours["median"] / gloo["median"])
    assert ours["wire_bytes"] is None or ours["wire_bytes"] > 400_000

    text = bench(pytestconfig.rootpath, "--load", saved, "--markdown", "--plots", tmp_path)
    assert "| zswarm / gloo |" in text
    assert (tmp_path / "tcp.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")
def test_a_wrong_result_is_a_line_for_a_rival_and_an_error_for_zswarm(monkeypatch):
    monkeypatch.setitem(team.ACTORS, "gloo", "tests.bench.idle_peer:IdlePeer")
    monkeypatch.setitem(team.ACTORS, "absent", "tests.bench.idle_peer:NoSuchPeer")
    setups = [team.Setup(system, 2, 1000) for system in ("gloo", "absent", "zswarm")]
    with contextlib.closing(Run()) as run:
        table = Table("", team.race(run, setups, rounds=2))
        monkeypatch.setitem(team.ACTORS, "zswarm", team.ACTORS["gloo"])
        with pytest.raises(WorkerError, match="off the mean"):
            team.race(run, setups[2:], rounds=1)
    table.ratio("zswarm", "gloo")
    wrong, crashed, ours = render(Table.from_json(table.to_json())).splitlines()[2:]
    assert "wrong result" in wrong and "off the mean" in wrong
    assert "crashed" in crashed and "NoSuchPeer" in crashed
    assert " ms" in ours and not table.targets


@pytest.mark.slow
@pytest.mark.skipif(not mpi.available(), reason="needs Open MPI and mpi4py")
def test_open_mpi_averages_by_tcp_and_by_shared_memory():
    setups = [team.Setup("mpi", 2, 250_000, shared_memory=shared) for shared in (False, True)]
    with contextlib.closing(Run()) as run:
        tcp, shared = team.race(run, setups, rounds=1)
    assert (tcp.failure, shared.failure) == ("", "")
    assert tcp.wire_bytes is None or tcp.wire_bytes > 10**6 > 100 * shared.wire_bytes


@pytest.mark.parametrize("damage", [1e-4, np.nan])
def test_the_check_finds_one_wrong_value_and_a_stale_turn(damage):
    inputs, held = Inputs(), np.empty((3, 200_000), dtype=np.float32)
    for rank in range(3):
        inputs.fill([held[rank]], turn=7, rank=rank)
    mean = held.mean(axis=0)
    inputs.check([mean], 7, range(3), TOLERANCE["none"])
    with pytest.raises(WrongResult):
        inputs.check([mean], 8, range(3), TOLERANCE["int4"])
    mean[-1] += damage
    with pytest.raises(WrongResult):
        inputs.check([mean], 7, range(3), TOLERANCE["none"])


@pytest.mark.parametrize(
    ("rates", "seconds"),
    [([32, 32], 1), ([32] * 4, 1.5), ([320, 320, 320, 32], 1), ([48, 48, 48, 32], 6 / 5.5)],
)
def test_the_best_split_matches_cases_worked_by_hand(rates, seconds):
    assert best_time(1_000_000, rates) == pytest.approx(seconds)


@pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")
def test_only_the_baseline_takes_zswarm_from_the_other_checkout(tmp_path):
    (tmp_path / "zswarm").mkdir()
    for module in ("__init__", "averager", "swarm"):
        (tmp_path / "zswarm" / f"{module}.py").write_text("class OnlyHere:\n    close = int\n")
    with contextlib.closing(Run(baseline=tmp_path)) as run:
        assert run.turns("zswarm") == ["zswarm", "baseline", "baseline", "zswarm"]
        assert run.spawn("baseline", "zswarm:OnlyHere", None).call("close") == 0
        with pytest.raises(WorkerError, match="no attribute 'OnlyHere'"):
            run.spawn("zswarm", "zswarm:OnlyHere", None).finish()

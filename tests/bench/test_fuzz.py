import subprocess
import sys
from pathlib import Path

import pytest

from bench.fuzzing import TARGETS, load
from bench.fuzzing.mutation import Mutator
from zswarm.protocol.transfer import Donor, Joiner


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_survives_their_mutations(name):
    target = load(name)
    seeds = target.seeds()
    assert all(map(target.run, seeds))
    mutate = Mutator(seeds, target.preamble, lambda data, _: data[:-1])
    outcomes = {target.run(mutate(seeds[n % len(seeds)], 16384, n)) for n in range(100)}
    assert False in outcomes
    assert True in outcomes or TARGETS[name] != "dashboard"  # their inputs are maps


@pytest.mark.parametrize("machine", [Donor, Joiner])
def test_the_peer_target_notices_a_transfer_that_never_ends(monkeypatch, machine):
    target = load("peer")
    cut_short = [seed[:1] + b"\x90" for seed in target.seeds()]
    monkeypatch.setattr(machine, "tick", lambda self: None)
    monkeypatch.setattr(machine, "peer_lost", lambda self, peer, reason: None)
    with pytest.raises(AssertionError, match="still busy"):
        all(map(target.run, cut_short))


@pytest.mark.slow
def test_the_command_reports_its_runs(tmp_path):
    pytest.importorskip("atheris")
    command = ["-m", "bench.fuzz", "schemas", "--seconds=1", "--seed=1", f"--findings={tmp_path}"]
    done = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0 and "no finding" in done.stdout, done.stdout + done.stderr

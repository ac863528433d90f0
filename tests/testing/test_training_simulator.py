"""Seeded fault schedules for the training machines, and the planted bugs that they must catch."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from zswarm.protocol.training.run_state import RunState
from zswarm.testing import Violation, simulate
from zswarm.testing.sim.training.mutations import TRAINING_MUTATIONS, WHOLE_RUN_MUTATIONS

# Each of these once ended without a round of all peers: a joiner that came back in the middle of
# every step, a stage that failed on one member only, and a back-off that never ended. In 12574
# the only honest peer leaves.
HARD_SEEDS = [103, 289, 588, 625, 3798, 11690, 12574, 15867]
HARD_WHOLE_RUNS = [
    18606,  # a bad peer steps alone, and that round is then given up
    83206,  # the same, because applying it raises
    36516,  # a claim and the attempts to take it over yield to each other, in step
    74693,  # a local step raises while a round waits to be applied
]


def test_fault_schedules_keep_every_promise():
    tally = Counter()
    for seed in [*range(400), *HARD_SEEDS]:
        tally.update(simulate(seed, training=True).tally)
    kinds = ["of DiLoCo", "of Optimizer", "in stages", "with shards"]
    assert all(tally[f"schedules {kind}"] > 50 for kind in kinds)
    for seen in ("fault hang", "states loaded", "calls that raised KeyboardInterrupt"):
        assert tally[seen] > 5
    assert tally["contributions left out"] > 30


@pytest.mark.parametrize(
    ("mutation", "first_seed", "symptom"),
    [
        ("stale-batch", 0, "for weights that it did not see"),
        ("no-tie-break", 0, "no round of all live peers"),
        ("deadline-restarts", 1100, "with timeout="),
        ("credits-by-card-alone", 500, "lists the contributions"),
        ("no-norm-limit", 0, "an outsized batch beside honest ones"),
    ],
)
def test_a_planted_bug_is_caught_with_a_command_that_replays_it(mutation, first_seed, symptom):
    with TRAINING_MUTATIONS[mutation](), pytest.raises(Violation) as caught:
        any(simulate(seed, training=True) is None for seed in range(first_seed, 4000))
    headline, *_, replay = str(caught.value).splitlines()
    seed = int(headline.split()[1].rstrip(":"))
    assert symptom in headline
    assert replay == f"Replay with: python -m zswarm.testing --seed {seed} --training"
    simulate(seed, training=True)


def test_whole_runs_count_each_sample_once_and_get_to_one_end():
    tally = Counter()
    for seed in [*range(300, 500), *HARD_WHOLE_RUNS]:
        tally.update(simulate(seed, whole_run=True).tally)
    kinds = ["of DiLoCo", "of Optimizer", "in stages", "with shards", "with a keeper"]
    assert all(tally[f"schedules {kind}"] > 30 for kind in kinds)
    for seen in ("swarms resumed", "batches skipped", "batches refused as duplicate"):
        assert tally[seen] > 10
    assert tally["contributions left out"] > 30 and tally["groups left out"]
    assert tally["rounds void for overlap"] and tally["peers that dropped batches"]


@pytest.mark.parametrize(
    ("mutation", "first_seed", "symptom"),
    [
        ("trusted-leases", 300, "twice"),
        ("lost-batches", 0, "which never counted"),
        ("left-out-samples-count", 0, "which never counted"),
        ("no-take-over", 0, "did not get to one end"),
    ],
)
def test_a_planted_bug_in_the_sharing_of_data_is_caught(mutation, first_seed, symptom):
    with WHOLE_RUN_MUTATIONS[mutation](), pytest.raises(Violation) as caught:
        any(simulate(seed, whole_run=True) is None for seed in range(first_seed, 3000))
    headline, *_, replay = str(caught.value).splitlines()
    assert symptom in headline and replay.endswith("--whole-run")
    simulate(int(headline.split()[1].rstrip(":")), whole_run=True)


def test_overlapped_rounds_count_each_batch_once_and_at_most_one_step_late():
    tally = Counter()
    for seed in range(100):
        tally.update(simulate(seed, overlap=True, whole_run=seed % 2 == 0).tally)
    assert tally["stale batches applied"] > 100 and tally["batches refused as stale"] > 5


def test_a_batch_that_is_two_steps_late_is_caught(monkeypatch):
    monkeypatch.setattr(RunState, "_is_fresh", lambda *_: True)
    with pytest.raises(Violation, match=r"(?s)weights that it did not see.*--overlap"):
        any(simulate(seed, overlap=True) is None for seed in range(300))


def test_one_seed_gives_one_history_in_any_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "zswarm.testing", "--training", "--count", "60"]
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=env, capture_output=True, check=True).stdout

    assert replay("1") == replay("2")

import os
import subprocess
import sys
from collections import Counter

import pytest

from zswarm.protocol.transfer import Donor
from zswarm.testing import Violation, simulate
from zswarm.testing.sim.mutations import MUTATIONS
from zswarm.testing.sim.scale import measure_growth, measure_mixing
from zswarm.wire.member import Member


@pytest.mark.parametrize("first", [0, 200])
def test_fault_schedules_keep_every_promise(first):
    tally = Counter()
    for seed in range(first, first + 200):
        tally.update(simulate(seed).tally)
    for seen in ("steps that regrouped", "steps unknown", "states loaded", "fault partition"):
        assert tally[seen] > 5
    assert tally["fault revoke"] > 5


def test_sixteen_peers_keep_every_promise():
    assert all(simulate(seed, peers=16).tally["rounds"] for seed in range(8))


@pytest.mark.parametrize(
    ("mutation", "symptom"),
    [
        ("equal-time-tie", "no group of all live peers"),
        ("early-commit", "holds"),
        ("no-fencing", "differently"),
    ],
)
def test_a_known_bug_is_caught_with_a_timeline_and_a_replay_command(mutation, symptom):
    with MUTATIONS[mutation](), pytest.raises(Violation) as caught:
        any(simulate(seed) is None for seed in range(3000))
    headline, *timeline, replay = str(caught.value).splitlines()
    seed = int(headline.split()[1].rstrip(":"))
    assert symptom in headline
    assert any("starts as" in line for line in timeline)
    assert replay == f"Replay with: python -m zswarm.testing --seed {seed}"
    simulate(seed)


def test_a_lease_that_outlives_its_joiner_is_caught(monkeypatch):
    monkeypatch.setattr(Donor, "tick", lambda self: None)
    monkeypatch.setattr(Donor, "peer_lost", lambda self, peer, reason: None)
    with pytest.raises(Violation, match=r"still lends|snapshot was left"):
        any(simulate(seed) is None for seed in range(3000))


def test_a_revoked_member_that_gets_back_in_is_caught(monkeypatch):
    monkeypatch.setattr(Member, "member", None)
    with pytest.raises(Violation, match="revoked member back in"):
        any(simulate(seed) is None for seed in range(1, 3000, 5))


def test_one_seed_gives_one_history_in_any_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "zswarm.testing", "--seed", "1", "--count", "40"]
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=env, capture_output=True, check=True).stdout

    assert replay("1") == replay("2")
    assert simulate(7).timeline == simulate(7).timeline != simulate(8).timeline


def test_a_thousand_peers_reach_the_exact_mean_in_two_rounds():
    mixing = measure_mixing(1024, 32, waves=2)
    assert mixing.errors[1] > 0.01
    assert mixing.errors[2] < 1e-15
    assert mixing.largest_group == 32
    assert mixing.most_connections < 200


def test_groups_converge_under_churn():
    errors = measure_mixing(144, 12, waves=4, churn=0.1).errors
    assert errors[-1] < errors[0] / 100


def test_the_load_on_each_peer_grows_far_slower_than_the_swarm():
    small, large = measure_growth(64), measure_growth(512)
    assert large.idle_bytes_per_second < 1.2 * small.idle_bytes_per_second
    assert large.join_bytes < 2.5 * small.join_bytes
    assert large.mean_connections < 2 * small.mean_connections

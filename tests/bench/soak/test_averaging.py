import sys

import pytest

from bench.soak.averaging import AveragingSoak
from bench.soak.averaging_checks import AveragingChecks
from bench.soak.averaging_peer import changed, inputs, not_the_mean
from bench.soak.checks import Fault


@pytest.mark.skipif(sys.platform != "linux", reason="forks its peers")
def test_a_short_soak_breaks_no_promise():
    summary = AveragingSoak(seed=1, gap=0.4, peer_timeout=1.0).run(seconds=4).summary()
    assert summary["violations"] == []
    assert summary["faults"] >= 1
    assert summary["rounds"] >= 1


@pytest.mark.parametrize("name", ["plain", "half", "lossy"])
def test_one_stale_value_is_not_taken_for_the_mean(name):
    first, second = inputs(5), inputs(900)
    mean = {key: (first[key] + 3 * second[key]) / 4 for key in first}
    parts = [(5, 1.0), (900, 3.0)]
    assert not_the_mean(mean, parts) == []
    assert not_the_mean(mean, [(5, 1.0), (900, 2.0)]) == list(mean)
    index = (mean[name] - first[name]).abs().argmax()
    for wrong in (first[name][index], float("nan")):
        mean[name][index] = wrong
        assert not_the_mean(mean, parts) == [name]
    assert changed(first, 5) == []
    assert changed(first | {name: mean[name]}, 5) == [name]


def commit(peer, **changes):
    event = {"kind": "committed", "peer": peer, "round": "r", "began": 10.0, "ended": 11.0}
    event |= {"members": [["a", 1, 1.0], ["b", 1, 1.0]], "contributors": ["a", "b"]}
    return event | {"own": [1, 1.0], "digest": "same", "wrong": [], "setbacks": [], **changes}


def failure(peer, began, wrong=()):
    return {"kind": "failed", "peer": peer, "began": began, "wrong": list(wrong)}


def judge(events, faults=(), samples=()):
    checks = AveragingChecks()
    for event in [{"kind": "joined", "peer": peer, "id": peer} for peer in "ab"] + events:
        checks.add(event)
    checks.faults, checks.samples = list(faults), list(samples)
    checks.close(until=100.0)
    return "\n".join(checks.violations)


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (commit("b", digest="other"), "different bytes"),
        (commit("b", wrong=["plain"]), "wrong values"),
        (commit("b", contributors=["b"]), "differently"),
        (commit("b", own=[1, 2.0]), "does not list"),
        (failure("b", 10.0), "b did not"),
        (failure("b", 10.0, wrong=["half"]), "a failed step of b changed"),
    ],
)
def test_the_checks_reject_members_that_disagree(other, verdict):
    assert judge([commit("a"), commit("b")]) == ""
    assert verdict in judge([commit("a"), other])


def test_only_a_fault_during_the_round_excuses_a_member():
    assert judge([commit("a")], [Fault("kill", "b", 10.5)]) == ""
    assert judge([commit("a")], [Fault("freeze", "b", 10.5, 15.0)]) == ""
    assert "b did not" in judge([commit("a")], [Fault("freeze", "b", 2.0, 5.0)])
    assert "b did not" in judge([commit("a"), failure("b", 12.0)], [Fault("kill", "b", 20.0)])


def test_the_checks_reject_a_leak():
    samples = [{"memory": 10**8, "threads": 9, "descriptors": 40 + i} for i in range(60)]
    assert judge([commit("a"), commit("b")], samples=samples).startswith("descriptors grew")

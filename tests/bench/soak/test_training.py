import sys

import pytest

from bench.soak.checks import Fault
from bench.soak.training import TrainingSoak
from bench.soak.training_checks import TrainingChecks
from bench.soak.training_peer import METHODS


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks its peers")
@pytest.mark.parametrize("method", METHODS)
def test_a_short_soak_breaks_no_promise(method):
    soak = TrainingSoak(method, seed=1, gap=0.1, peer_timeout=2.0)
    summary = soak.run(seconds=22).summary()  # time for about one fault of each kind
    assert summary["violations"] == []
    assert summary["faults"] >= 1
    assert summary["models compared with an earlier report"] >= 1


def model(peer, at, epoch, **changes):
    event = {"kind": "model", "peer": peer, "at": at, "epoch": epoch, "samples": 32 * epoch}
    return event | {"head": f"h{epoch}", "digest": f"d{epoch}", "contributors": 2, **changes}


def fed(events, faults=()):
    checks = TrainingChecks(longest_stall=6.0)
    checks.faults = list(faults)
    for event in events:
        checks.add(event)
    return checks


def judge(events, faults=(), now=None):
    checks = fed(events, faults)
    checks.check_progress(now or events[-1]["at"])
    return "\n".join(checks.violations)


def test_the_checks_reject_two_models_under_one_history():
    assert judge([model("a", 1, 1), model("b", 1, 1)]) == ""
    assert judge([model("a", 1, 1), model("b", 1, 1, head="fork", digest="other")]) == ""
    assert "different models" in judge([model("a", 1, 1), model("b", 1, 1, digest="other")])
    assert "different models" in judge([model("a", 1, 1), model("a", 2, 1, digest="changed")])


def test_the_checks_reject_a_stall_whether_or_not_it_ends():
    assert judge([model("a", 1, 1), model("a", 6, 2)], now=11) == ""
    assert "stood at step 1 for 7.0 s" in judge([model("a", 1, 1), model("a", 8, 2)])
    assert "stood at step 1 for 7.0 s" in judge([model("a", 1, 1)], now=8)


def test_a_peer_that_only_catches_up_does_not_hide_a_stall():
    events = [model("a", 1, 9), model("b", 4, 7), model("b", 6, 8)]
    assert "though a was healthy" in judge(events, now=8)


def test_only_a_fault_of_every_peer_that_is_up_to_date_excuses_a_stall():
    level, ahead = [model("a", 1, 1), model("b", 1, 1)], [model("b", 1, 1), model("a", 1, 2)]
    assert "though b was healthy" in judge(level, [Fault("hang in step", "a", 1)], now=8)
    assert judge(ahead, [Fault("hang in step", "a", 1)], now=8) == ""
    assert judge(ahead, [Fault("freeze", "a", 1, until=5)], now=8) == ""
    assert "though a was healthy" in judge(ahead, [Fault("freeze", "a", 1, until=5)], now=12)
    assert "though b was healthy" in judge(ahead, [Fault("kill", "a", 1)], now=8)


def test_peers_have_recovered_only_after_a_new_step_of_them_all():
    def recovered(other):
        return fed([model("a", 5, 2), other]).all_took_part(["a", "b"], since=4)

    assert recovered(model("b", 5, 2))
    assert not recovered(model("b", 3, 2))
    assert not recovered(model("b", 5, 2, head="fork"))
    assert not recovered(model("b", 5, 2, contributors=1))
    assert not recovered(model("c", 5, 2))


@pytest.mark.parametrize(
    ("name", "growth"), [("memory", 10**6), ("threads", 1), ("descriptors", 1)]
)
def test_the_checks_reject_a_leak(name, growth):
    checks, flat = fed([]), {"memory": 10**8, "threads": 9, "descriptors": 40}
    checks.samples = [flat] * 60
    checks.check_for_leaks()
    assert checks.violations == []
    checks.samples = [flat | {name: flat[name] + growth * second} for second in range(60)]
    checks.check_for_leaks()
    assert [text.split()[:2] for text in checks.violations] == [[name, "grew"]]

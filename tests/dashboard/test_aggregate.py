import copy
import json
import math

import click
import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest

from tests.cli.kit import training_record
from zswarm.cli.status import render
from zswarm.dashboard.aggregate import build_overview
from zswarm.dashboard.loss_curves import MOST_POINTS, LossCurves
from zswarm.dashboard.metrics import PrometheusCollector
from zswarm.dashboard.parse import read_report, read_training
from zswarm.dashboard.peer_state import PeerState
from zswarm.net.identity import Identity
from zswarm.swarm import PeerInfo
from zswarm.wire.member import AveragerInfo

IDS = {name: Identity().peer_id for name in "abcdefgh"}


def peer(name, training=None, helper=False, **report):
    info = PeerInfo(
        IDS[name], name, "tcp://127.0.0.1:1", offers=(AveragerInfo("net", "", helper, helper),)
    )
    records = {} if training is None else {"": training_record(IDS[name], **training)}
    report = read_report({"version": "1", "uptime": 60, **report})
    return PeerState(info, report, training=read_training(records))


def rounds(count, matchmaking, transfer=0.01, members="ab", slowest=None):
    phases = {"matchmaking": matchmaking, "transfer": transfer, "commit": 0.001}
    shared = {"prefix": "net", "peers": [IDS[name] for name in members], "phases": phases}
    return [
        {"age": n, "round": f"r{n}", "slowest": IDS.get(slowest), **shared} for n in range(count)
    ]


def look(*peers):
    curves = LossCurves()
    curves.extend(record for peer in peers for record in peer.training)
    return build_overview(None, peers, curves, [])


def causes(*peers):
    return [finding.cause for finding in look(*peers).findings]


def test_peers_that_differ_a_little_or_are_loading_are_not_blamed():
    assert not causes(
        peer("a", {"samples_per_second": 100}, rounds=rounds(5, 0.1), bandwidth=9000),
        peer("b", {"samples_per_second": 40}, rounds=rounds(5, 0.0), bandwidth=900),
        peer("c", {"samples_per_second": 0, "state": "loading"}),
        peer("d", {"samples_per_second": 0}, uptime=1),
    )


@pytest.mark.parametrize(
    ("speed", "cause"), [(20, "b is slow: 20.0"), (0, "b finishes no batches")]
)
def test_a_slow_trainer_is_blamed(speed, cause):
    overview = look(peer("a", {}), peer("b", {"samples_per_second": speed}))
    assert [row.slow for row in overview.peers] == [False, True]
    assert overview.findings[0].cause.startswith(cause)


def test_the_peer_that_waited_least_came_last():
    overview = look(
        peer("a", rounds=rounds(4, 1.5, slowest="a")), peer("b", rounds=rounds(4, 0.01))
    )
    assert {(r.slowest_name, r.slowest_in) for r in overview.rounds} == {("b", "matchmaking")}
    assert "b came last to 4 of the last 4 rounds" in overview.findings[0].cause


def test_a_helpers_idle_time_is_not_waiting():
    idle = [{"prefix": "net", "state": "waiting", "seconds": 99, "waiting": "only helpers"}]
    overview = look(
        peer("a", helper=True, rounds=rounds(4, 30), averagers=idle), peer("b", rounds=rounds(4, 0))
    )
    assert not overview.findings
    assert overview.peers[0].mode == "aux"
    assert overview.rounds[0].phases.matchmaking == 0


def test_a_helper_tells_of_rounds_whose_contributors_have_left():
    helper = peer("a", helper=True, rounds=rounds(4, 30, transfer=2))
    assert not look(helper, peer("b")).rounds
    overview = look(helper)
    assert [(r.phases.matchmaking, r.phases.transfer) for r in overview.rounds] == [(0, 2)] * 4
    assert not overview.findings


def test_a_slow_link_is_blamed_once_transfers_take_time():
    overview = look(
        peer("a", rounds=rounds(2, 0.01, 4.0, slowest="b"), bandwidth=200),
        peer("b", rounds=rounds(2, 0.02, 4.0), bandwidth=20),
    )
    assert (overview.rounds[0].slowest_name, overview.rounds[0].slowest_in) == ("b", "transfer")
    assert overview.findings[0].cause.startswith("b has a slow link: 20.0 Mbit/s")


def test_a_peer_that_misses_the_others_rounds_is_blamed():
    def idle(seconds):
        return [{"prefix": "net", "state": "idle", "seconds": seconds}]

    others = [peer(name, rounds=rounds(5, 0.01), averagers=idle(0)) for name in "ab"]
    assert causes(*others, peer("c", averagers=idle(9))) == [
        "c has not called step() on 'net' for 9 s, and misses the others' rounds."
    ]


def test_a_loss_of_nan_is_a_problem_and_another_release_a_warning():
    assert causes(
        peer("a", {"metrics": {"loss": math.nan}}), peer("b"), peer("c", version="2")
    ) == [
        "a reports a loss of nan in 'run'.",
        "c: zswarm 2, while the others run 1.",
    ]


def test_many_findings_of_one_kind_are_folded():
    silent = [PeerState(peer(name).info, error="no answer") for name in "abcdefg"]
    assert causes(*silent)[4:] == ["And 3 more."]


def test_an_event_that_several_saw_is_told_once():
    events = [{"age": 40, "text": "x joined"}, {"age": 5, "text": "x joined"}]
    events.append({"age": 59.9, "text": "was-here-first joined"})
    merged = look(peer("a", events=events), peer("b", events=events[1:])).events
    assert [(event.age, event.seen_by) for event in merged] == [(5, ["a", "b"]), (40, ["a"])]


def extend(curves, *histories):
    records = {n: training_record(IDS[n], history=h) for n, h in zip(IDS, histories, strict=False)}
    curves.extend(read_training(records))
    return curves.of("run")


def test_a_curve_is_the_mean_of_its_peers_and_starts_again_with_its_run():
    curves = LossCurves()
    assert extend(curves, [[1, 4], [2, 2]], [[1, 2]]) == [(1, 3), (2, 2)]
    assert extend(curves, [[2, 2], [3, 1]], [[1, 2], [2, 4]]) == [(1, 3), (2, 3), (3, 1)]
    assert extend(curves, [[1, 9]]) == [(1, 9)]


def test_a_long_curve_stays_bounded_and_keeps_its_shape():
    curves = LossCurves()
    for start in range(0, 10_000, 50):
        curve = extend(curves, [[step, step] for step in range(start, start + 60)])
        assert len(curve) <= MOST_POINTS
    assert curve[0][0] < 100 and curve[-1] == (10_009, 10_009)
    assert all(abs(step - loss) < 100 for step, loss in curve)


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.binary(max_size=4)
    | st.text('\x1b\n\r"\\<é\u202e', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 3), inner, max_size=3)
    ),
    max_leaves=4,
)
SOUND = {
    "record": training_record(IDS["a"], state="waiting", waiting="why"),
    "report": {
        "version": "1",
        "uptime": 9,
        "bandwidth": 5,
        "stats": {"rounds": 1},
        "averagers": [{"prefix": "net", "state": "waiting", "seconds": 9, "waiting": "why"}],
        "rounds": rounds(1, 0.0, 1.0, slowest="b"),
        "failures": [{"age": 1, "prefix": "net", "reason": "why"}],
        "events": [{"age": 1, "text": "x is gone: why"}],
    },
}


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in ((*path, key), *places(value[key], (*path, key)))]


@settings(max_examples=30)
@given(ANYTHING)
@example("\x1b]0;\n\u202e")
@example(math.nan)
@example(1.7e308)
def test_any_value_in_any_place_of_an_answer_gives_a_printable_overview(junk):
    for *path, last in places(SOUND):
        target = said = copy.deepcopy(SOUND)
        for key in path:
            target = target[key]
        target[last] = junk
        training = read_training({"": said["record"]})
        odd = PeerState(peer("a").info, read_report(said["report"]), training=training)
        overview = look(odd, peer("b", {}, bandwidth=50))
        json.dumps(msgspec.to_builtins(overview), allow_nan=False)
        assert all(click.unstyle(line).isprintable() for line in render(overview))
        registry = CollectorRegistry()
        registry.register(PrometheusCollector(overview))
        assert b"\x1b" not in generate_latest(registry)

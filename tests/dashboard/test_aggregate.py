import copy
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bench.fuzzing.dashboard import SOUND_RECORD, SOUND_REPORT, show
from tests.cli.kit import training_record
from zswarm.dashboard.aggregate import build_overview
from zswarm.dashboard.history.events import events_of
from zswarm.dashboard.history.swarm_history import SwarmHistory
from zswarm.dashboard.parse import read_report, read_training
from zswarm.dashboard.peer_state import PeerState
from zswarm.net.identity import Identity
from zswarm.swarm import PeerInfo
from zswarm.wire.member import AveragerInfo

IDS = {name: Identity().peer_id for name in "abcdefgh"}


def peer(name, training=None, helper=False, member=None, **report):
    info = PeerInfo(
        IDS[name],
        name,
        "tcp://127.0.0.1:1",
        offers=(AveragerInfo("net", "", helper, helper),),
        member=member,
    )
    records = [] if training is None else [(training_record(IDS[name], **training), 0.0)]
    report = read_report({"version": "1", "uptime": 60, **report})
    return PeerState(info, report, training=read_training(records))


def rounds(count, matchmaking, transfer=0.01, members="ab", slowest=None):
    phases = {"matchmaking": matchmaking, "transfer": transfer, "commit": 0.001}
    shared = {"prefix": "net", "peers": [IDS[name] for name in members], "phases": phases}
    return [
        {"age": n, "round": f"r{n}", "slowest": IDS.get(slowest), **shared} for n in range(count)
    ]


def look(*peers):
    history, records = SwarmHistory(), [record for peer in peers for record in peer.training]
    history.update(records, [peer.id for peer in peers], lambda run_id: [], 1000.0)
    for peer in peers:
        history.add_events(events_of(peer.report, peer.name, 1000.0) if peer.report else ())
    return build_overview(peers[0].info, peers, history, [], 1000.0)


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
    ("speeds", "cause"),
    [
        ({"batch_speed": 20}, "b is slow: 20.0 samples/s in 'run', against 100.0 for others"),
        ({"best_batch_speed": 900}, "b is slow: 100.0 samples/s in 'run', against 900.0 earlier"),
    ],
)
def test_a_slow_trainer_is_blamed(speeds, cause):
    overview = look(peer("a", {}), peer("b", speeds))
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


@pytest.mark.parametrize(("age", "told"), [(60, 1), (2 * 86400, 0)])
def test_a_run_that_ended_with_a_loss_of_nan_is_told_of_for_a_day(age, told):
    last = {"metrics": {"loss": math.nan}, "finished": True, "closed": True}
    history, viewer = SwarmHistory(), peer("a", last)
    history.update(viewer.training, [], lambda run_id: [], 0.0)
    findings = build_overview(viewer.info, [], history, [], age).findings
    assert [finding.cause for finding in findings] == ["'run' ended with a loss of nan."] * told


def test_many_findings_of_one_kind_are_folded():
    silent = [PeerState(peer(name).info, error="no answer") for name in "abcdefg"]
    assert causes(*silent)[4:] == ["And 3 more."]


def test_a_problem_is_not_folded_away_behind_warnings_of_its_kind():
    metrics = {**dict.fromkeys("vwxyz", math.inf), "loss": math.nan}
    overview = look(peer("a", {"metrics": metrics}))
    assert overview.health == "problem"
    assert overview.findings[0].cause == "a reports a loss of nan in 'run'."


def test_an_event_that_several_saw_is_told_once():
    events = [{"age": 40, "text": "x joined"}, {"age": 5, "text": "x joined"}]
    events.append({"age": 59.9, "text": "was-here-first joined"})
    merged = look(peer("a", events=events), peer("b", events=events[1:])).events
    assert [(event.age, event.seen_by) for event in merged] == [(5, ["a", "b"]), (40, ["a"])]


def test_a_peer_goes_only_once_before_it_is_back():
    def told(*texts):
        return [{"age": age, "text": f"x {text}", "about": "x"} for age, text in texts]

    silent, ended = "is gone: silent for 10 s", "is gone: its process ended"
    overview = look(
        peer("a", events=told((50, silent), (40, "is back"), (30, ended))),
        peer("b", events=told((45, silent), (5, "joined"), (4, ended))),
        peer("c", events=[{"age": 4, "text": f"a round of 'net' failed: x {ended}"}]),
    )
    assert [event.age for event in overview.events] == [30, 40, 50]
    assert [finding.cause for finding in overview.findings] == [f"x {ended} (30 s ago)."]


QUIET = {"since_advance": 61, "since_batch": 61}
NEW = {**QUIET, "has_batches": False, "has_advanced": False, "has_rounds": False}


@pytest.mark.parametrize(
    ("trainers", "life"),
    [
        ([{}, QUIET], "training"),
        ([{"since_advance": 40, "idle_after": 90}], "training"),
        ([{"since_advance": 20}], "waiting"),
        ([{**QUIET, "state": "evaluating", "stalled_after": 600}, QUIET], "waiting"),
        ([NEW], "waiting"),
        ([{**QUIET, "has_rounds": False, "state": "waiting"}], "waiting"),
        ([{**QUIET, "state": "waiting"}], "stalled"),
        ([QUIET, {**NEW, "since_advance": 1}], "stalled"),
        ([{"since_advance": 61, "has_advanced": False, "skipped": 3}], "stalled"),
        ([{"ttl": 61}], "stalled"),  # all was well when it was written
        ([{**QUIET, "finished": True}], "finished"),
    ],
)
def test_a_run_is_well_only_on_fresh_evidence(trainers, life):
    overview = look(*map(peer, IDS, trainers))
    assert overview.runs[0].life == life
    assert (overview.health == "well") == (life == "training")
    assert (overview.health == "problem") == (life == "stalled")


@pytest.mark.parametrize(("age", "health"), [(0, "well"), (30, "quiet")])
def test_plain_averagers_are_well_only_while_their_rounds_go_on(age, health):
    past = [entry | {"age": entry["age"] + age} for entry in rounds(5, 0.01)]
    past[-1]["age"] += 86400  # one long pause says nothing of their pace
    assert look(peer("a", rounds=past), peer("b", rounds=past)).health == health


@pytest.mark.parametrize(
    ("factors", "left_out", "severity"),
    [([30], 0, None), ([30] * 4, 0, "warning"), ([1000], 0, "problem"), ([1000], 1, "warning")],
)
def test_an_outlier_is_a_problem_only_if_it_is_huge_and_was_averaged_in(
    factors, left_out, severity
):
    past = rounds(5, 0.01)
    for entry, factor in zip(past, factors, strict=False):
        entry |= {"outliers": {IDS["b"]: factor}, "left_out": [IDS["b"]] * left_out}
    findings = look(peer("a", rounds=past), peer("b", member="bob")).findings
    assert [finding.severity for finding in findings] == [severity] * bool(severity)
    assert all("`zswarm revoke bob`" in finding.remedy for finding in findings)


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
SOUND = {"record": SOUND_RECORD, "report": SOUND_REPORT}


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in ((*path, key), *places(value[key], (*path, key)))]


@settings(max_examples=5)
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
        show(**said)

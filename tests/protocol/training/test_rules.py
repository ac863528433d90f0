"""The rules that the training machines apply to the peers' progress."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from zswarm.protocol.training import history, patience, roster, round_metadata
from zswarm.protocol.training.broken_links import yields_to
from zswarm.protocol.training.config_mismatch import prevailing_peer
from zswarm.protocol.training.step_due import imminent_samples
from zswarm.wire.training import PREFERRED, YIELDS, History, PeerProgress, Phase, RoundMetadata

START = History("0" * 32)
TIP = history.extended(START, "a", 100, 1)
NEXT = history.extended(TIP, "b", 100, 1)


def peer(phase=Phase.TRAINING, tip=TIP, config="t", **fields):
    return PeerProgress(config, "", phase, tip, fields.pop("applied", tip.head), **fields)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_a_history_outranks_its_ancestors_even_by_rounds_without_samples(samples):
    chain = [History("f" * 32, merit=PREFERRED)]
    for index, count in enumerate(samples):
        chain.append(history.extended(chain[-1], str(index), count, 0))
    assert all(a.order < b.order for a, b in itertools.pairwise(chain))


def test_more_samples_beat_more_steps_and_a_tie_goes_by_hash():
    assert history.extended(START, "a", 201, 1).order > NEXT.order
    assert history.extended(START, "b", 100, 1).order != TIP.order


def test_replaced_weights_win_before_training_and_lose_after_it():
    assert history.edited(START, "x") == history.edited(History("1" * 32), "x")
    assert (
        History("f" * 32, merit=YIELDS).order
        < START.order
        < history.edited(START, "x").order
        < TIP.order
    )
    assert START.order < history.edited(TIP, "x").order < TIP.order


def test_a_joiners_head_puts_nobody_behind():
    assert roster.best_history([peer(Phase.ABSENT, NEXT), peer()]) == NEXT
    assert roster.best_history([peer(Phase.CATCHING_UP, NEXT), peer()]) == TIP


def test_a_round_expects_laggards_and_joiners_with_room_but_nobody_who_is_absent():
    others = {
        "lagging": peer(Phase.CALLING, START),
        "out": peer(Phase.ABSENT),
        "roomy": peer(Phase.CATCHING_UP, holds_until=2),
        "full": peer(Phase.CATCHING_UP, holds_until=1),
    }
    assert roster.expected(TIP, others) == ["lagging", "roomy"]
    assert roster.full_joiners(TIP, others) == {"full"}
    assert roster.trainers(others) == ["lagging"]
    assert roster.callers(TIP, others) == []


def test_only_samples_on_our_history_count():
    others = {
        "a": peer(samples=5),
        "b": peer(tip=START, samples=7),
        "c": peer(Phase.ABSENT, samples=9),
    }
    assert roster.gathered(TIP, others) == 5


def test_only_batches_that_are_about_to_end_are_counted_on():
    others = {
        "soon": peer(batch=1, pace=10.0, elapsed=8.0),
        "just begun": peer(batch=2, pace=10.0),
        "long overdue": peer(batch=4, pace=1.0, elapsed=30.0),
        "done": peer(Phase.READY, batch=8),
        "leaving our last round": peer(Phase.CALLING, START, batch=16, pace=0.5),
    }
    assert imminent_samples(TIP, others, dict.fromkeys(others, 1.5), horizon=1.0) == 1 + 16


@pytest.mark.parametrize(
    ("pace", "elapsed", "batches", "waits"),
    [
        (10.0, 9.5, 1, True),
        (10.0, 10.2, 1, True),
        (10.0, 2.0, 1, False),
        (10.0, 60.0, 1, False),
        (0.2, 0.0, 3, True),
        (0.2, 0.0, 30, False),
        (0.0, 0.1, 1, True),
        (0.0, 60.0, 1, False),
    ],
)
def test_a_group_waits_only_for_a_batch_that_is_about_to_end(pace, elapsed, batches, waits):
    assert (patience.grace(pace, elapsed, batches, patience=1.0) > 0) == waits


@given(*[st.floats(0, 1e4)] * 3, st.integers(1, 99))
def test_no_grace_outlasts_the_groups_matchmaking(pace, elapsed, waits, batches):
    longest = patience.longest_grace_of(peer(pace=pace), waits)
    assert patience.grace(pace, elapsed, batches, waits) <= longest


def test_a_donor_must_share_and_have_applied_a_round_that_the_joiner_follows():
    others = {
        "good": peer(),
        "private": peer(sharing=False),
        "stale": peer(applied=START.head),
        "joiner": peer(Phase.CATCHING_UP),
    }
    assert roster.donors({TIP.head}, others) == ["good"]


def test_of_two_parties_exactly_one_yields_and_never_one_that_has_trained():
    a, b = peer(config="a"), peer(config="b")
    yields = prevailing_peer
    assert (yields(a, {}, {"b": b}), yields(b, {}, {"a": a})) == ("b", None)
    assert yields(b, {}, {"a": a, "c": a}) == "a"
    veteran = replace(a, established=True)
    assert yields(veteran, {}, {"b": b, "c": replace(b, established=True)}) is None
    assert yields(b, {"c": b}, {"a": veteran}) == "a"


def test_a_merge_ignores_the_mask_and_hyperparameters_of_weightless_members():
    parts = {
        "a": RoundMetadata(used=b"\x04", hyper={"lr": [9.0]}),
        "c": RoundMetadata(used=b"\x00\x01", hyper={"lr": [2.0]}),
        "b": RoundMetadata(used=b"\x01", hyper={"lr": [1.0]}),
    }
    merged = round_metadata.merge(parts, {"a": 0.0, "b": 4.0, "c": 28.0})
    assert (merged.samples, merged.used, merged.hyper) == (32, b"\x01\x01", {"lr": [1.0]})


def test_samples_that_two_delegates_carry_are_noticed():
    one, other = RoundMetadata(weights={"a": 4, "b": 0}), RoundMetadata(weights={"b": 4, "c": 4})
    assert not round_metadata.counts_twice({"a": one, "c": other})
    assert round_metadata.counts_twice({"c": other, "d": RoundMetadata(weights={"b": 4})})


def staying_out(broken, phases):
    """Those who decide to stay out, each from the same records."""
    peers = {
        name: peer(phase, unreachable=tuple(b for a, b in broken if a == name))
        for name, phase in phases.items()
    }
    return {
        me
        for me, own in peers.items()
        if yields_to(
            me,
            own.phase is Phase.TRAINING,
            own.unreachable,
            {name: other for name, other in peers.items() if name != me},
        )
    }


@given(
    st.lists(st.permutations("abcde").map(lambda names: names[:2]), max_size=6),
    st.fixed_dictionaries(dict.fromkeys("abcde", st.sampled_from([Phase.TRAINING, Phase.CUT_OFF]))),
)
def test_those_who_stay_in_rounds_reach_each_other_and_nobody_stays_out_needlessly(broken, phases):
    out = staying_out(broken, phases)
    assert all(a in out or b in out for a, b in broken)
    assert all(any(set(pair) - out and name in pair for pair in broken) for name in out)


def test_the_peer_with_many_broken_links_stays_out_and_a_choice_once_made_holds():
    everybody = dict.fromkeys("abc", Phase.TRAINING)
    assert staying_out([("a", "b"), ("c", "a")], everybody) == {"a"}
    assert staying_out([("a", "b")], everybody) == {"b"}
    assert staying_out([("a", "b")], {**everybody, "a": Phase.CUT_OFF}) == {"a"}

"""The decisions of a run, without a socket."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from zswarm.optim import standing, summary
from zswarm.optim.history import PREFERRED, YIELDS, History
from zswarm.optim.standing import Phase, Standing
from zswarm.optim.summary import Summary

START = History("0" * 32)
TIP = START.extended("a", 100, 1)
NEXT = TIP.extended("b", 100, 1)


def peer(phase=Phase.TRAINING, tip=TIP, terms="t", **fields):
    return Standing(terms, "", phase, tip, fields.pop("applied", tip.head), **fields)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_a_chain_outranks_its_ancestors_even_by_rounds_without_samples(samples):
    chain = [History.fresh(PREFERRED)]
    for index, count in enumerate(samples):
        chain.append(chain[-1].extended(str(index), count, 0))
    assert all(a.rank < b.rank for a, b in itertools.pairwise(chain))


def test_more_samples_beat_more_steps_and_a_tie_goes_by_hash():
    assert START.extended("a", 201, 1).rank > NEXT.rank
    assert START.extended("b", 100, 1).rank != TIP.rank


def test_replaced_weights_win_before_training_and_lose_after_it():
    assert START.edited("x") == History.fresh().edited("x")
    assert History.fresh(YIELDS).rank < History.fresh().rank < START.edited("x").rank < TIP.rank
    assert START.rank < TIP.edited("x").rank < TIP.rank


def test_a_followers_head_puts_nobody_behind():
    assert standing.behind(TIP, {"a": peer(Phase.OUT, NEXT)})
    assert not standing.behind(TIP, {"a": peer(Phase.FOLLOWING, NEXT), "b": peer()})


def test_a_round_expects_laggards_and_followers_with_room_but_nobody_who_is_out():
    others = {
        "lagging": peer(Phase.CALLING, START),
        "out": peer(Phase.OUT),
        "roomy": peer(Phase.FOLLOWING, room=2),
        "full": peer(Phase.FOLLOWING, room=1),
    }
    assert standing.expected(TIP, others) == {"lagging", "roomy"}
    assert standing.holders(TIP, others) == {"full"}
    assert standing.trainers(TIP, others) == {"lagging"}
    assert standing.callers(TIP, others) == []


def test_only_samples_on_our_chain_count():
    others = {
        "a": peer(samples=5),
        "b": peer(tip=START, samples=7),
        "c": peer(Phase.OUT, samples=9),
    }
    assert standing.gathered(TIP, others) == 5


def test_only_batches_that_are_about_to_end_are_counted_on():
    others = {
        "soon": peer(batch=1, pace=10.0, elapsed=8.0),
        "just begun": peer(batch=2, pace=10.0),
        "long overdue": peer(batch=4, pace=1.0, elapsed=30.0),
        "done": peer(Phase.READY, batch=8),
        "leaving our last round": peer(Phase.CALLING, START, batch=16, pace=0.5),
    }
    assert standing.imminent(TIP, others, dict.fromkeys(others, 1.5), horizon=1.0) == 1 + 16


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
    assert (standing.grace(pace, elapsed, batches, patience=1.0) > 0) == waits


@given(*[st.floats(0, 1e4)] * 3, st.integers(1, 99))
def test_no_grace_outlasts_the_groups_matchmaking(pace, elapsed, patience, batches):
    longest = standing.longest_grace(peer(pace=pace), patience)
    assert standing.grace(pace, elapsed, batches, patience) <= longest


def test_a_donor_must_share_and_have_applied_a_round_that_the_joiner_follows():
    others = {
        "good": peer(),
        "private": peer(sharing=False),
        "stale": peer(applied=START.head),
        "follower": peer(Phase.FOLLOWING),
    }
    assert standing.donors({TIP.head}, others) == {"good"}


def test_of_two_parties_exactly_one_yields_and_never_one_that_has_trained():
    a, b = peer(terms="a"), peer(terms="b")
    yields = standing.prevailing_stranger
    assert (yields(a, {}, {"b": b}), yields(b, {}, {"a": a})) == ("b", None)
    assert yields(b, {}, {"a": a, "c": a}) == "a"
    veteran = replace(a, established=True)
    assert yields(veteran, {}, {"b": b, "c": replace(b, established=True)}) is None
    assert yields(b, {"c": b}, {"a": veteran}) == "a"


def test_a_merge_ignores_the_mask_and_hyperparameters_of_weightless_members():
    parts = {
        "a": Summary(used=b"\x04", hyper={"lr": [9.0]}, low=(1.0,), high=(1.0,)),
        "c": Summary(used=b"\x00\x01", hyper={"lr": [2.0]}, low=(3.0,), high=(3.0,)),
        "b": Summary(used=b"\x01", hyper={"lr": [1.0]}),
    }
    merged = summary.merge(parts, {"a": 0.0, "b": 4.0, "c": 28.0})
    assert (merged.samples, merged.used, merged.hyper) == (32, b"\x01\x01", {"lr": [1.0]})
    assert summary.spread(merged) == pytest.approx(2 / 3)


@given(st.binary(max_size=40) | st.none() | st.integers())
def test_any_gathered_value_reads_as_a_summary(gathered):
    assert isinstance(summary.decode(gathered), Summary)

"""Who is left out of a round, by the norms that its members declare."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zswarm.protocol.round.norm_limit import too_large
from zswarm.wire.rounds import DeclaredNorm


def judge(norms, weights=None, usual=(), limits=None):
    weights, limits = weights or [1] * len(norms), limits or [10] * len(norms)
    members = zip(weights, limits, norms, strict=True)
    return too_large({i: (w, DeclaredNorm(k, n, *usual)) for i, (w, k, n) in enumerate(members)})


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        ([1, 2, 3, 2000], {3: 1000}),
        ([1, 2, 3, 20], {}),
        ([1, 2, 2000], {2: 1000}),
        ([1, 2, 2000, 4000], {2: 1000, 3: 2000}),
        ([1e-9, 1, 2], {}),
        ([0, 0, 0, 5], {}),
        ([2, 2000], {1: 1000}),
        ([1e-300, 1e300], {1: 1e300}),
    ],
)
def test_a_contributor_is_compared_with_the_median_of_the_others(norms, expected):
    assert judge(norms) == expected


def test_the_usual_norm_stands_in_for_missing_contributors():
    assert judge([1e-3, 2], usual=(1, 1)) == {}
    assert judge([1e-3, 2000], usual=(1, 1)) == {1: 2000}
    assert judge([2000, 0, 0], [1, 0, 0], usual=(1, 1)) == {0: 2000}
    assert judge([2000], usual=(1, 1)) == {}  # alone, it could never step again
    assert judge([2000] * 3, usual=(1, 1)) == {}  # a majority outranks the past


def test_a_small_batch_may_be_noisier_and_a_large_one_gains_nothing():
    assert judge([1, 1, 1, 90], [100, 100, 100, 1]) == {}
    assert judge([1, 1, 1, 1000], [100, 100, 100, 1]) == {3: 100}
    assert judge([1, 1, 1, 11], [1, 1, 1, 10**6]) == {3: 11}
    assert judge([90, 0], [1, 0], usual=(1, 100)) == {}  # the short last step of a run


def test_a_member_without_the_option_is_not_judged():
    members = {name: (1, DeclaredNorm(10, 1)) for name in "abc"}
    assert too_large({**members, "d": (1, None)}) == too_large({"a": (1, None)}) == {}


amounts = st.floats(0, 1e300)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(1, 9.9), min_size=2, max_size=6), st.tuples(*[amounts] * 4))
def test_nothing_that_one_member_declares_gets_two_honest_ones_left_out(norms, lie):
    members = {index: (4, DeclaredNorm(10, norm, 1, 4)) for index, norm in enumerate(norms)}
    members["liar"] = lie[0], DeclaredNorm(1.001, *lie[1:])
    assert too_large(members).keys() <= {"liar"}

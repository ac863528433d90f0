import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from zswarm.protocol.matchmaking.plan import shares
from zswarm.protocol.round.scatter_reduce import split
from zswarm.wire.member import Mode

members = st.lists(st.tuples(st.sampled_from(Mode), st.floats(1, 1000)), min_size=2, max_size=8)


def slowest(modes, speeds, parts):
    n = sum(mode is not Mode.AUX for mode in modes)
    loads = [
        n * part if mode is Mode.AUX else 1 + (n - 2) * part
        for mode, part in zip(modes, parts, strict=True)
    ]
    return max(load / speed for load, speed in zip(loads, speeds, strict=True))


@given(members, st.data())
def test_no_other_split_finishes_sooner(group, data):
    modes, speeds = zip(*group, strict=True)
    assume(set(modes) != {Mode.CLIENT} and set(modes) != {Mode.AUX})
    parts = shares(modes, speeds)
    assert sum(parts) == pytest.approx(1)
    rival = [0 if mode is Mode.CLIENT else data.draw(st.floats(0.001, 1)) for mode in modes]
    rival = [part / sum(rival) for part in rival]
    assert slowest(modes, speeds, parts) <= slowest(modes, speeds, rival) * 1.001


def test_a_slow_peer_among_fast_ones_reduces_nothing():
    assert shares([Mode.NODE] * 4, [200, 200, 200, 20]) == pytest.approx([1 / 3] * 3 + [0])


@given(st.lists(st.integers(0, 100), max_size=50), st.lists(st.integers(0, 5), min_size=1))
def test_every_chunk_has_one_reducer_and_it_has_a_share(sizes, weights):
    assume(any(weights))
    runs = split(sizes, [weight / sum(weights) for weight in weights])
    assert [chunk for run in runs for chunk in run] == list(range(len(sizes)))
    assert all(weight or not run for weight, run in zip(weights, runs, strict=True))

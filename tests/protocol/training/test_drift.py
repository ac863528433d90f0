"""How a group judges its members' weights from their probes."""

import math

import pytest

from zswarm.protocol.training import drift
from zswarm.wire.training import RoundMetadata


def member(name, second=0.0, **fields):
    probe = drift.pack([(1.0, 1.0), (second, 1.0)])
    return name, RoundMetadata(probe=probe, probe_of=name, **fields)


def compare(*members):
    return drift.compare(RoundMetadata(), dict(members), tolerance=1e-4)


def test_small_differences_are_drift_and_name_nobody():
    merged = compare(member("a"), member("b", 5e-4), ("c", RoundMetadata()))
    assert (merged.drift, merged.diverged, merged.votes) == (pytest.approx(5e-4), {}, 2)


def test_the_minority_is_named_with_its_tensor_and_adds_no_drift():
    merged = compare(member("a", 0.5), member("b", loaded_at=9), member("c", loaded_at=9))
    assert (merged.probe_of, merged.diverged, merged.drift) == ("b", {"a": 1}, 0.0)


def test_a_tie_goes_to_the_older_state_unless_that_is_not_finite():
    assert compare(member("a", 0.5, loaded_at=9), member("b")).diverged == {"a": 1}
    assert compare(member("a", 0.5, loaded_at=9), member("b", math.nan)).diverged == {"b": 1}


def test_a_delegate_votes_for_its_whole_group_and_passes_its_findings_on():
    delegate = member("c", 0.5, votes=3, loaded_at=9, diverged={"d": 0})
    assert compare(member("a"), member("b"), delegate).diverged == {"a": 1, "b": 1, "d": 0}


def test_a_difference_in_any_shard_shows_in_the_whole():
    same, other = member("a")[1].probe, member("b", 0.5)[1].probe
    whole = drift.combine_shards([same, same])
    assert drift.distance(whole, drift.combine_shards([same, other])).relative > 0.3

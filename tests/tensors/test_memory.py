"""Copies of many byte ranges, with neighbours merged."""

import random

import pytest

from zswarm.tensors.memory import GIL_BYTES, copy_all


@pytest.mark.parametrize("seed", range(20))
def test_merged_copies_equal_single_ones(seed):
    rng = random.Random(seed)
    sources = [memoryview(rng.randbytes(12 * GIL_BYTES)) for _ in range(2)]
    merged, single = (memoryview(bytearray(12 * GIL_BYTES)) for _ in range(2))
    pairs, to, start = [], 0, 0
    for _ in range(8):
        size = rng.choice([0, 7, GIL_BYTES - 1, GIL_BYTES, GIL_BYTES, GIL_BYTES + 3])
        to += rng.choice([0, 0, 5])
        start += rng.choice([0, 0, 5])
        source = sources[rng.random() < 0.2][start : start + size]
        pairs.append((merged[to : to + size], source))
        single[to : to + size] = source
        to, start = to + size, start + size
    copy_all(pairs)
    assert merged == single


def test_a_pair_that_does_not_fit_is_refused():
    target = bytearray(2 * GIL_BYTES)
    with pytest.raises(ValueError, match="different structures"):
        copy_all([(memoryview(target), memoryview(b"x" * GIL_BYTES))])
    assert not any(target)


def test_a_read_only_target_is_refused():
    target = bytes(GIL_BYTES)
    with pytest.raises(TypeError, match="read-only"):
        copy_all([(memoryview(target), memoryview(b"x" * GIL_BYTES))])
    assert not any(target)

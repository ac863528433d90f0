"""Results that stay where they lie until the commit."""

import weakref

import numpy as np
import pytest
import torch

from tests.tensors.group import CHUNK, average, randn, same_bits, workspace
from zswarm.tensors.errors import BadPayload


def model(seed):
    return [
        randn(7, seed=seed),
        randn(300, 701, seed=seed),
        randn(40_001, seed=seed).to(torch.bfloat16),
        randn(20_000, seed=seed).double(),
        randn(33, 5, seed=seed),
        randn(CHUNK + 5, seed=seed) > 0,
        torch.arange(9000) * seed,
    ]


def exchange_keeping(spaces, kept, chunk_elements=CHUNK):
    """Like `exchange`, but the chunks that `kept` picks are never staged. Also gives the rooms."""
    passes = [space.begin(chunk_elements, [1.0] * 3, own) for own, space in enumerate(spaces)]
    rooms = []
    for chunk, size in enumerate(passes[0].sizes):
        reducer, room = passes[chunk % 3], np.full(size, 255, np.uint8)
        payloads = [None if member is reducer else bytes(member.encode(chunk)) for member in passes]
        result = reducer.reduce(chunk, payloads, room.data if kept(chunk) else None)
        for member in passes:
            if member is not reducer:
                member.store(chunk, result, keep=kept(chunk))
        rooms.append(weakref.ref(room))
    return passes, rooms


@pytest.mark.parametrize("chunk_elements", [CHUNK, 8 * CHUNK])
def test_any_mix_of_kept_and_staged_results_commits_the_same_bits(chunk_elements):
    peers = [model(seed) for seed in range(3)]
    spaces = [workspace(tensors) for tensors in peers]
    mixes = [lambda c: False, lambda c: c % 2, lambda c: True, lambda c: c % 5, lambda c: False]
    for turn, kept in enumerate(mixes):
        expected = [model(3 * turn + seed) for seed in range(3)]
        for tensors, fresh in zip(peers, expected, strict=True):
            for tensor, values in zip(tensors, fresh, strict=True):
                tensor.copy_(values)
        passes, rooms = exchange_keeping(spaces, kept, chunk_elements)
        assert all(map(same_bits, peers[0], expected[0]))
        average(expected, chunk_elements=chunk_elements)
        for member, tensors in zip(passes, peers, strict=True):
            member.commit()
            assert all(map(same_bits, tensors, expected[0]))
        assert not any(room() is not None for room in rooms)


def test_kept_results_reach_a_tensor_that_became_strided_meanwhile():
    peers, expected = ([model(seed) for seed in range(3)] for _ in range(2))
    passes, _ = exchange_keeping([workspace(tensors) for tensors in peers], lambda c: c % 2)
    peers[0][1].data = torch.zeros(701, 300).t()
    passes[0].commit()
    average(expected)
    assert all(map(same_bits, peers[0], expected[0]))


def test_dropped_results_are_freed_and_cannot_be_committed():
    peers = [model(seed) for seed in range(3)]
    passes, rooms = exchange_keeping([workspace(tensors) for tensors in peers], lambda c: True)
    assert all(room() is not None for room in rooms)
    for member in passes:
        member.drop_kept_results()
    assert not any(room() is not None for room in rooms)
    with pytest.raises(RuntimeError, match="commit"):
        passes[0].commit()
    assert all(map(same_bits, peers[0], model(0)))


def test_a_result_of_the_wrong_size_is_not_kept():
    member = workspace([torch.zeros(CHUNK)]).begin(CHUNK, [1.0, 1.0], 0)
    with pytest.raises(BadPayload):
        member.store(0, bytes(4 * CHUNK - 4), keep=True)

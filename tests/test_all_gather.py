"""Rounds of sparse chunks on real sockets."""

import pytest
import torch

from tests.optim.kit import together
from tests.tensors.group import randn, same_bits
from tests.tensors.test_top_k import CODEC, rounded
from zswarm import Averager, Swarm
from zswarm.protocol.matchmaking import plan
from zswarm.tensors.top_k import TILE, TopK

ELEMENTS = 1024 * TILE
MESSAGE = CODEC.wire_bytes(ELEMENTS, torch.float32)


def group(stack, modes, codec=CODEC, elements=ELEMENTS):
    first = stack.enter_context(Swarm())
    swarms = [first]
    swarms += (stack.enter_context(Swarm(first.address, client_mode=m == "c")) for m in modes[1:])
    tensors, averagers = [], []
    for seed, (swarm, mode) in enumerate(zip(swarms, modes, strict=True)):
        swarm.wait_for_peers(len(modes) - 1, timeout=30)
        tensors.append(None if mode == "a" else [randn(elements, seed=seed)])
        options = {"min_group_size": len(modes), "auxiliary": mode == "a", "compression": codec}
        averagers.append(stack.enter_context(Averager(swarm, tensors[-1], prefix="p", **options)))
    return tensors, averagers


@pytest.mark.parametrize("modes", ["nnn", "nncc", "accc", "anc"])
def test_nodes_clients_and_helpers_end_with_one_mean(stack, monkeypatch, modes):
    monkeypatch.setattr(plan, "_EARLY_CHUNKS", 1)  # a window of three, so that credit is needed
    tensors, averagers = group(stack, modes)
    contributors = [each[0] for each in tensors if each]
    weights = [1.0 + rank for rank in range(len(modes))]
    sent = [w * rounded(each[0]) for w, each in zip(weights, tensors, strict=True) if each]
    steps = zip(averagers, weights, strict=True)
    results = together(*(lambda a=a, w=w: a.step(weight=w, timeout=60) for a, w in steps))
    total = sum(w for w, each in zip(weights, tensors, strict=True) if each)
    torch.testing.assert_close(contributors[0], sum(sent) / total)
    assert all(same_bits(contributors[0], other) for other in contributors)
    for mode, result in zip(modes, results, strict=True):
        assert mode != "c" or result.bytes_sent == MESSAGE
        assert mode == "a" or result.bytes_received == (len(contributors) - 1) * MESSAGE


def test_a_group_too_large_to_gather_goes_by_scatter_reduce(stack):
    codec, elements = TopK(1024), 64 * TILE  # five such messages outweigh one and a dense result
    tensors, averagers = group(stack, "n" * 8, codec, elements)
    mean = sum(rounded(each[0], codec) for each in tensors) / 8
    results = together(*(lambda a=a: a.step(timeout=60) for a in averagers))
    torch.testing.assert_close(tensors[0][0], mean, atol=0.01, rtol=0)
    assert all(same_bits(tensors[0][0], each[0]) for each in tensors)
    gathering = 8 * 7 * codec.wire_bytes(elements, torch.float32)
    assert sum(result.bytes_received for result in results) < gathering

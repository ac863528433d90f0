"""Runs the passes of a whole group in one thread, with bytes in place of the network."""

import torch

from zswarm.tensors.tensorset import TensorSet
from zswarm.tensors.workspace import Workspace

CHUNK = 2**14


def workspace(tensors, compression="none", reduction="mean", **options):
    tensor_set = TensorSet(tensors, compression, reduction)
    return Workspace(tensor_set.schema, tensor_set, **options)


def exchange(workspaces, weights=None, *, auxiliary=None, chunk_elements=CHUNK):
    """Everything up to the commit. Members take turns to reduce; returns their passes."""
    weights = weights or [1.0] * len(workspaces)
    passes = [space.begin(chunk_elements, weights, own) for own, space in enumerate(workspaces)]
    members = passes + ([auxiliary.begin(chunk_elements, weights, None)] if auxiliary else [])
    assert all(member.sizes == members[0].sizes for member in members)
    for chunk in range(len(members[0].sizes)):
        reducer = members[chunk % len(members)]
        payloads = [
            bytes(member.encode(chunk)) if weight and member is not reducer else None
            for member, weight in zip(passes, weights, strict=True)
        ]
        result = bytes(reducer.reduce(chunk, payloads))
        for member in passes:
            if member is not reducer:
                member.store(chunk, result)
    return members


def run_round(workspaces, weights=None, **options):
    members = exchange(workspaces, weights, **options)
    for member in members:
        member.commit()
    return members


def average(peers, weights=None, compression="none", reduction="mean", **options):
    spaces = [workspace(tensors, compression, reduction) for tensors in peers]
    return run_round(spaces, weights, **options)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_bits(one, two):
    copies = [torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()) for t in (one, two)]
    raw = [copy.view(-1).view(torch.uint8) for copy in copies]
    return one.shape == two.shape and torch.equal(*raw)

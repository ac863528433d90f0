"""Condenses each weight tensor into two numbers, by which peers notice that their models differ."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zswarm.protocol.training import drift
from zswarm.text import printable
from zswarm.wire.training import MAX_PROBED_TENSORS

PROBE_EVERY = 16  # global steps

_WIDTH = 1024
_LEAST_SCALE = 0.01  # a weight near 0 is measured against this, or its rounding would look large


def probe(tensors: Sequence[Tensor]) -> bytes:
    """`tensors` are real and local. All their numbers leave the device in one copy."""
    device = tensors[0].device
    rows = torch.stack([_measure(tensor).to(device) for tensor in tensors]).tolist()
    pairs = []
    for run in _runs(len(tensors)):
        least = _LEAST_SCALE * math.sqrt(sum(tensors[index].numel() for index in run))
        norm = math.hypot(*(rows[index][1] for index in run))
        pairs.append((sum(rows[index][0] for index in run), max(norm, least)))
    return drift.pack(pairs)


def labels(names: Sequence[str]) -> tuple[str, ...]:
    """What a warning calls each entry of the probe of tensors with these names."""
    quoted = [f"'{printable(name, 120)}'" for name in names]
    return tuple(
        quoted[run[0]] if len(run) == 1 else f"one of {quoted[run[0]]} to {quoted[run[-1]]}"
        for run in _runs(len(names))
    )


def _runs(count: int) -> list[range]:
    """In a model of very many tensors, neighbours share an entry."""
    each = -(-count // MAX_PROBED_TENSORS)
    return [range(start, min(start + each, count)) for start in range(0, count, each)]


def _measure(tensor: Tensor) -> Tensor:
    """Row by row, since one float32 sum over millions of values would depend on the hardware."""
    flat, dtype = tensor.reshape(-1), torch.promote_types(tensor.dtype, torch.float32)
    whole = len(flat) - len(flat) % _WIDTH
    rows, rest = flat[:whole].view(-1, _WIDTH), flat[whole:].to(dtype)
    columns = rows.sum(0, dtype=dtype)
    columns[: len(rest)] += rest
    squares = torch.linalg.vector_norm(rows, dim=1, dtype=dtype).square().sum()
    projection = (columns * _direction(tensor.device)).sum()
    return torch.stack([projection, (squares + rest.square().sum()).sqrt()]).float()


@functools.cache
def _direction(device: torch.device) -> Tensor:
    """Random, with a variance of 1, and the same in every release of torch."""
    noise = hashlib.shake_128(b"zswarm probe").digest(_WIDTH)
    values = [(byte - 127.5) / 73.9 for byte in noise]
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device)

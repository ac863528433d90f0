"""The target for a run's weights as a follower or `zswarm pull` reads them."""

from __future__ import annotations

import math

import msgspec
import torch

from bench.fuzzing import Target
from bench.fuzzing.wire import frame_value, unframe_value
from zswarm.errors import NoDonorError
from zswarm.export import run_weights
from zswarm.export.run_reader import BAD_DATA
from zswarm.wire.base import Malformed
from zswarm.wire.training import History
from zswarm.wire.values import decode_value, encode_value
from zswarm.wire.weights import ModelLayout, Placement


def _weights(data: bytes) -> bool:
    """The input has each layout as a tree, so that mutations reach into it."""
    try:
        shards = decode_value(frame_value(data))
        for shard in shards:
            shard["layout"] = msgspec.json.encode(shard["layout"]).decode()
    except (Malformed, TypeError, LookupError, OverflowError):
        return False
    try:
        weights, _ = run_weights.parse(shards)
    except NoDonorError as error:
        assert str(error).isprintable()
        return False
    except BAD_DATA:
        return False
    for tensor in weights.tensors:
        if tensor.pieces:
            assert math.prod(tensor.shape) <= len(data), "a tensor larger than its data"
            assert tensor.whole().shape == tensor.shape
    return True


def _shard(index: int, count: int) -> dict[str, object]:
    rows = 4 // count
    layout = ModelLayout(
        {"a": Placement(("a", "tied"), (4, 3), "", (index * rows, 0), (rows, 3))},
        {"b": Placement(("b",), (2,), "complex64", (0,), (2,))},
        {"c": Placement(("c",), (), "", (), ())},
    )
    return {
        "shard": [index, count],
        "parameters": {"a": torch.ones(rows, 3)},
        "buffers": {"b": torch.ones(2, 2)},
        "frozen_samples": {"c": torch.ones(())},
        "changed_frozen": {},
        "layout": msgspec.to_builtins(layout),
        "extra_entries": {},
        "history": msgspec.to_builtins(History("0" * 32)),
    }


def _seeds() -> list[bytes]:
    return [unframe_value(encode_value([_shard(i, n) for i in range(n)])) for n in (1, 2)]


WEIGHTS = Target(_weights, _seeds)

"""Describes a replica's tensors by the model's own names, for peers that have no optimizer."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from zswarm.optim.state import tensor_views
from zswarm.optim.state.replica import Replica
from zswarm.text import printable
from zswarm.wire.schema import bare_name
from zswarm.wire.weights import ModelLayout, Placement, encode_layout

# A script may convert its model among these at any time, and the values travel as they are.
PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Obstacle(Exception):
    """Why nobody could put the model together from this replica."""


def names_by_tensor(model: nn.Module) -> dict[int, list[str]]:
    """For the id of each parameter and persistent buffer, its keys in the model's state_dict()."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    names: dict[int, list[str]] = defaultdict(list)
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in own:
            names[id(value)].append(bare_name(name))
    # A hook may leave a parameter out of state_dict(), or put a copy there.
    named = set(names)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) not in named:
            names[id(parameter)].append(bare_name(name))
    return dict(names)


def describe(replica: Replica) -> str:
    """The encoded `ModelLayout`. Call it on the trainer's thread, as FSDP reshards for it."""
    try:
        return encode_layout(_layout(replica))
    except _Obstacle as obstacle:
        return encode_layout(ModelLayout(obstacle=str(obstacle)))


def _layout(replica: Replica) -> ModelLayout:
    if (model := replica.model) is None:
        raise _Obstacle("its optimizer was made without model=, so its tensors have no names")
    names, buffers = names_by_tensor(model), dict(model.named_buffers())

    def placements(tensors: dict[str, Tensor]) -> dict[str, Placement]:
        return {key: _placement(key, t, names.get(id(t), [])) for key, t in tensors.items()}

    return ModelLayout(
        placements(dict(zip(replica.names, replica.parameters, strict=True))),
        placements({name: buffers[name] for name in replica.buffer_names}),
        placements({key: t for key, t in replica.frozen.items() if not t.is_nested}),
    )


def _placement(key: str, tensor: Any, names: list[str]) -> Placement:
    offset, size = [0] * tensor.dim(), list(tensor.shape)
    for axis, how in enumerate(tensor.placements if tensor_views.is_sharded(tensor) else ()):
        if type(how).__name__ == "Shard":  # as torch.chunk() cuts
            length = -(-size[how.dim] // tensor.device_mesh.size(axis))
            start = min(length * tensor.device_mesh.get_local_rank(axis), size[how.dim])
            offset[how.dim] += start
            size[how.dim] = min(length, size[how.dim] - start)
        elif not how.is_replicate():
            raise _Obstacle(
                f"'{printable(key)}' is sharded as {how!r}, which zswarm cannot put together"
            )
    dtype = "" if tensor.dtype in PLAIN_FLOATS else str(tensor.dtype).removeprefix("torch.")
    return Placement(tuple(names), tuple(tensor.shape), dtype, tuple(offset), tuple(size))

"""Checks the weights that a run's peers gave, and puts the shards of each tensor together."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import Tensor

from zswarm.errors import NoDonorError
from zswarm.optim.state.model_layout import PLAIN_FLOATS
from zswarm.text import printable
from zswarm.wire.base import Malformed
from zswarm.wire.training import History
from zswarm.wire.weights import Placement, decode_layout

Box = tuple[slice, ...]


@dataclass
class RunTensor:
    """One tensor of the run's model.

    Attributes:
        key: How the state calls it.
        names: Its keys in the model's state_dict().
        pieces: Each shard's part of it, and the values there. They must not be written to.
        samples: In place of `pieces` for a frozen tensor that no script has changed: a sample of
            each part. There are none if the run does not check them.
    """

    key: str
    names: tuple[str, ...]
    shape: tuple[int, ...]
    frozen: bool
    pieces: list[tuple[Box, Tensor]] = field(default_factory=list)
    samples: list[tuple[Box, Tensor]] = field(default_factory=list)

    def write_to(self, target: Tensor) -> None:
        for box, values in self.pieces:
            target[box].copy_(values)

    def whole(self) -> Tensor:
        if len(self.pieces) == 1:
            return self.pieces[0][1]
        self.write_to(
            joined := torch.zeros(self.shape, dtype=self.pieces[0][1].dtype, device="cpu")
        )
        return joined


@dataclass
class RunWeights:
    """`tensors` has the parameters last, so that they prevail over buffers that are their views.

    `extra_entries` are the other entries of the model's state_dict(), still encoded.
    """

    tensors: list[RunTensor]
    extra_entries: dict[str, Any]

    def values(self) -> list[Tensor]:
        return [values for tensor in self.tensors for _, values in tensor.pieces]


def history_of(shards: list[Any]) -> History:
    """The one history of all the shards of a state. Raises as bad data does."""
    histories = {msgspec.convert(shard["history"], History) for shard in shards}
    places = [list(shard["shard"]) for shard in shards]
    if len(histories) > 1 or places != [[index, len(shards)] for index in range(len(shards))]:
        raise Malformed("shards that are not those of one state")
    return histories.pop()


def parse(shards: list[Any]) -> tuple[RunWeights, History]:
    """Read what `weights_of` made of each shard's state.

    Raises:
        NoDonorError: The donor's state gives no model, and says why.
        Malformed, LookupError, TypeError, ValueError, AttributeError, RuntimeError: It is bad data.
    """
    history = history_of(shards)
    tensors: dict[str, RunTensor] = {}
    for shard in shards:
        layout = decode_layout(shard["layout"])
        if layout.obstacle:
            raise NoDonorError(printable(layout.obstacle))
        for places, section in (
            (layout.frozen, "changed_frozen"),
            (layout.buffers, "buffers"),
            (layout.parameters, "parameters"),
        ):
            for key, place in places.items():
                fresh = RunTensor(key, place.names, place.shape, places is layout.frozen)
                tensor = tensors.setdefault(key, fresh)
                if (tensor.names, tensor.shape) != (place.names, place.shape):
                    raise Malformed("shards of different models")
                box = tuple(slice(a, a + n) for a, n in zip(place.offset, place.size, strict=True))
                if not tensor.frozen or key in shard[section]:
                    _add(tensor.pieces, box, _as_in_model(shard[section][key], place))
                elif key in shard["frozen_samples"]:
                    _add(tensor.samples, box, _dense(shard["frozen_samples"][key]))
    for tensor in tensors.values():
        _require_whole(tensor)
    names = [name for tensor in tensors.values() for name in tensor.names or (tensor.key,)]
    if len(set(names)) < len(names):
        raise Malformed("two tensors with one name")
    extra_entries = msgspec.convert(shards[0]["extra_entries"], dict[str, Any])
    return RunWeights(list(tensors.values()), extra_entries), history


def _add(pieces: list[tuple[Box, Tensor]], box: Box, values: Tensor) -> None:
    """Ranks may hold the same part, as all do of a buffer. The first one's counts."""
    if all(box != known for known, _ in pieces):
        pieces.append((box, values))


def _require_whole(tensor: RunTensor) -> None:
    count = sum(values.numel() for _, values in tensor.pieces)
    if not tensor.pieces or count == math.prod(tensor.shape):
        return
    if tensor.frozen:  # each rank sends its shard only if it has seen that change
        raise NoDonorError(f"has changed only some shards of the frozen '{printable(tensor.key)}'")
    raise Malformed("shards that do not make up their tensor")


def _dense(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.is_sparse:
        raise Malformed("something else in the place of a tensor")
    return value


def _as_in_model(sent: Any, place: Placement) -> Tensor:
    """Undoes the forms in which a state holds complex numbers, 8-bit floats and packed bits."""
    values = _dense(sent)
    dtype = vars(torch)[place.dtype] if place.dtype else values.dtype
    if not isinstance(dtype, torch.dtype):
        raise Malformed("an unknown dtype")
    if dtype.is_complex and not values.is_complex():
        values = torch.view_as_complex(values).to(dtype)
    elif values.dtype != dtype:
        values = values.to(dtype) if values.dtype in PLAIN_FLOATS else values.view(dtype)
    if values.shape != place.size:
        raise Malformed("a tensor without the shape that its layout states")
    return values

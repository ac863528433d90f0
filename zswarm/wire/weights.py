"""What lets a peer with no model code read a run's weights: their prefix, names and shapes.

A `ModelLayout` travels as JSON text of up to `MAX_LAYOUT_BYTES`, inside each state of a run.
"""

from __future__ import annotations

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import DECODE_ERRORS, Malformed
from zswarm.wire.schema import MAX_DIMENSIONS, MAX_ELEMENTS, MAX_TENSOR_NAME, MAX_TENSORS

MAX_LAYOUT_BYTES = 64 * limits.MIB

Shape = Annotated[
    tuple[Annotated[int, Meta(ge=0, le=MAX_ELEMENTS)], ...], Meta(max_length=MAX_DIMENSIONS)
]
TensorName = Annotated[str, Meta(max_length=MAX_TENSOR_NAME)]


def state_prefix(run_id: str, shard: int) -> str:
    """Under which state transfer gives a whole state, as a joiner needs it."""
    return f"{run_id}/state.{shard}"


def weights_prefix(run_id: str, shard: int) -> str:
    """Under which it gives the model alone."""
    return f"{run_id}/weights.{shard}"


class Placement(Struct, frozen=True, array_like=True):
    """Where one tensor of a state belongs in the model.

    Attributes:
        names: Its keys in the model's state_dict(): several if it is tied, and none if it is a
            parameter that only the optimizer has.
        shape: Of the whole tensor.
        dtype: In the model, where the values travel as another. Otherwise empty.
        offset, size: The part of it that this shard holds.
    """

    names: Annotated[tuple[TensorName, ...], Meta(max_length=MAX_TENSORS)]
    shape: Shape
    dtype: Annotated[str, Meta(pattern=r"\A[a-z0-9_]{0,32}\Z")]
    offset: Shape
    size: Shape


Placements = Annotated[dict[TensorName, Placement], Meta(max_length=MAX_TENSORS)]


class ModelLayout(Struct, frozen=True, array_like=True):
    """By each tensor's key in the state. With `obstacle`, the state gives no model: it says why."""

    parameters: Placements = {}
    buffers: Placements = {}
    frozen: Placements = {}
    obstacle: Annotated[str, Meta(max_length=limits.MAX_TEXT)] = ""


_decoder = msgspec.json.Decoder(ModelLayout)


def encode_layout(layout: ModelLayout) -> str:
    return msgspec.json.encode(layout).decode()


def decode_layout(text: object) -> ModelLayout:
    """Raises `Malformed`."""
    if not isinstance(text, str) or len(text) > MAX_LAYOUT_BYTES:
        raise Malformed("no layout of the model")
    try:
        layout = _decoder.decode(text)
    except DECODE_ERRORS as error:
        raise Malformed(f"a bad layout of the model: {printable(str(error))}") from None
    for place in (*layout.parameters.values(), *layout.buffers.values(), *layout.frozen.values()):
        if not len(place.shape) == len(place.offset) == len(place.size) or any(
            start + length > whole
            for whole, start, length in zip(place.shape, place.offset, place.size, strict=True)
        ):
            raise Malformed("a shard that lies outside its tensor")
    return layout

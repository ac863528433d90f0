"""Turns the user's `compression` argument into the codec that carries each tensor."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.tensors.codecs import BUILT_IN, RAW, Codec
from zswarm.tensors.top_k import TopK
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.schema import LABEL

Compression = str | Codec | Callable[[str, int], str | Codec]

MAX_BLOCK = 2**13  # the smallest chunk, which is one of 8-byte values


def as_codec(choice: object, argument: str = "compression") -> Codec:
    """The codec that a name or an object stands for. Its `ConfigError` names `argument`."""
    if isinstance(choice, str) and choice in BUILT_IN:
        return BUILT_IN[choice]
    if not isinstance(choice, Codec):
        raise ConfigError(
            f"{argument} must be one of {', '.join(map(repr, BUILT_IN))} or an instance of "
            f"zswarm.Codec, not {printable(repr(choice), 80)}"
        )
    name, kind = getattr(choice, "name", None), type(choice).__name__
    if not isinstance(name, str) or not re.match(LABEL, name):
        raise ConfigError(
            f"{argument}: {kind}.name must be 1 to 64 letters, digits or characters of _.:=,()+-"
        )
    if name in BUILT_IN:
        if type(choice) is not type(BUILT_IN[name]):
            raise ConfigError(f"{argument}: {kind} needs a name of its own, as '{name}' is taken")
        return BUILT_IN[name]
    block = choice.block
    if not isinstance(block, int) or not 1 <= block <= MAX_BLOCK or block & (block - 1):
        raise ConfigError(f"{argument}: {kind}.block must be a power of two up to {MAX_BLOCK}")
    return choice


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic and lossy codecs use for a floating dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def padded(elements: int, codec: Codec) -> int:
    """`elements`, rounded up to whole blocks of the codec."""
    return -(-elements // codec.block) * codec.block


def effective_codec(codec: Codec, dtype: torch.dtype, elements: int) -> Codec:
    """The codec that really carries a tensor for which `codec` was chosen.

    Integers and bools are never rounded. A built-in lossy codec is skipped where it would save
    nothing, as for a tensor much smaller than a block.
    """
    if not codec.lossless and not dtype.is_floating_point:
        return RAW
    if isinstance(codec, TopK):
        return codec
    if codec.name not in BUILT_IN:
        return _UserCodec(codec)
    if codec.lossless:
        return codec
    if codec.name == "bf16" and dtype == torch.float64:
        codec = BUILT_IN["fp16"]  # its scales cover the range that bfloat16 lacks
    if codec.name == "int2" and dtype == torch.float64:
        codec = BUILT_IN["int4"]  # the same
    saves = codec.wire_bytes(padded(elements, codec), working_dtype(dtype)) < (
        elements * dtype.itemsize
    )
    return codec if saves else RAW


class _UserCodec(Codec):
    """Wraps a user's codec, which may overwrite its input or return memory that it reuses."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.name, self.lossless, self.block = codec.name, codec.lossless, codec.block

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        return max(1, int(self._codec.wire_bytes(elements, dtype)))

    def encode(self, values: Tensor) -> bytes:
        encoded: Any = self._codec.encode(values.clone())
        try:
            payload = memoryview(encoded).tobytes()
        except TypeError:
            raise ConfigError(
                f"compression: encode() of codec '{self.name}' must return bytes, "
                f"not a {type(encoded).__name__}"
            ) from None
        if len(payload) > limits.MAX_PAYLOAD_BYTES:
            raise ConfigError(
                f"compression: codec '{self.name}' made {len(payload)} bytes of one chunk, "
                f"over the limit of {limits.MAX_PAYLOAD_BYTES}"
            )
        return payload

    def decode(self, payload: memoryview, out: Tensor) -> None:
        try:
            # A writable, aligned copy, so that torch.frombuffer() takes it without a warning.
            self._codec.decode(memoryview(bytearray(payload)), out)
        except Exception as error:
            raise ValueError(f"codec '{self.name}' failed: {printable(repr(error))}") from error

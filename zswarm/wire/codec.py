"""Encodes messages as bytes, and decodes them with a check of every type and bound."""

from __future__ import annotations

import functools
import operator

import msgspec

from zswarm.wire import gossip, limits, punching, rounds, rpc, transfer
from zswarm.wire.base import DECODE_ERRORS, Malformed, Message

MESSAGES: tuple[type[Message], ...] = (
    *gossip.MESSAGES,
    *punching.MESSAGES,
    *rpc.MESSAGES,
    *rounds.MESSAGES,
    *transfer.MESSAGES,
)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    functools.reduce(operator.or_, MESSAGES)
)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes | memoryview) -> Message:
    """Raises `Malformed` for anything but a valid message of `MESSAGES`."""
    if len(data) > limits.MAX_HEADER_BYTES:
        raise Malformed(f"a message of {len(data)} bytes, over {limits.MAX_HEADER_BYTES}")
    try:
        return _decoder.decode(data)
    except DECODE_ERRORS as error:
        raise Malformed(str(error)) from None

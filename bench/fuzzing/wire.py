"""Targets for the decoders of `zswarm.wire`. What one accepts must survive a round trip."""

from __future__ import annotations

import contextlib
from typing import Any

import msgpack
import numpy as np
from msgspec import inspect

from bench.fuzzing import Target
from zswarm.errors import ConfigError
from zswarm.net.identity import Identity, verify
from zswarm.net.session import Envelopes, Session
from zswarm.wire import codec, greeting, rounds
from zswarm.wire.address import parse_address
from zswarm.wire.base import Malformed
from zswarm.wire.schema import Schema, TensorSpec
from zswarm.wire.values import decode_value, encode_value

_US = Identity()
_SCHEMAS = (
    Schema([TensorSpec("0", (3, 4), "float32"), TensorSpec("1", (), "int64")]),
    Schema(
        [
            TensorSpec("a", (0, 2), "bfloat16", "int8"),
            TensorSpec("module.b", (0, 2), "bfloat16", "int8", 0),
        ],
        "trimmed_mean",
        named=True,
    ),
)


def example(kind: inspect.Type) -> Any:
    """A valid value of a wire type, with nothing left empty."""
    match kind:
        case inspect.StructType():
            return kind.cls(*(example(field.type) for field in kind.fields))
        case inspect.UnionType():
            return example(kind.types[0])
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.EnumType():
            return next(iter(kind.cls))
        case inspect.TupleType():
            return tuple(map(example, kind.item_types))
        case inspect.VarTupleType():
            return (example(kind.item_type),)
        case inspect.IntType():
            return max(kind.ge or 0, 1)
        case inspect.FloatType():
            return (kind.gt or 0) + 1.0
        case inspect.BytesType():
            return b"k" * (kind.min_length or 16)
    return {inspect.StrType: "a", inspect.BoolType: True}[type(kind)]


def _message(data: bytes) -> bool:
    with contextlib.suppress(Malformed):
        rounds.unpack_gathers(data, 2)
        return True
    try:
        message = codec.decode(data)
    except Malformed:
        return False
    assert codec.decode(codec.encode(message)) == message
    return True


def _message_seeds() -> list[bytes]:
    messages = [codec.encode(example(inspect.type_info(kind))) for kind in codec.MESSAGES]
    return [*messages, rounds.pack_gathers([b"one", b""])]


def _greeting(data: bytes) -> bool:
    try:
        message = greeting.decode_link_message(data)
    except Malformed:
        return False
    assert greeting.decode_link_message(greeting.encode_link_message(message)) == message
    with contextlib.suppress(Malformed):
        if isinstance(message, greeting.Hello | greeting.Welcome):
            session = Session(_US, message.card, data, message.nonce, dialling=False)
            assert verify(message.card), "a session with an unsigned card"
            session.check(getattr(message, "proof", b""))
            raise AssertionError("a proof made without our key was accepted")
        if isinstance(message, greeting.Forwarded):
            Envelopes(_US, message.key).open(message.number, 0, message.sealed, None)
            raise AssertionError("an envelope that nobody sealed was opened")
    return True


def _greeting_seeds() -> list[bytes]:
    messages = [example(inspect.type_info(kind)) for kind in greeting.LINK_MESSAGES]
    card = Identity().sign(messages[0].card)
    messages.append(greeting.Welcome(card, bytes(16), bytes(32)))
    return [greeting.encode_link_message(message) for message in messages]


def _address(data: bytes) -> bool:
    try:
        address = parse_address(data.decode(errors="ignore"), argument="address")
    except ConfigError as error:
        assert str(error).isprintable()
        return False
    assert str(address).isprintable()
    assert parse_address(str(address), argument="address") == address
    return True


def _address_seeds() -> list[bytes]:
    texts = ("tcp://192.0.2.1:7000", "[::1]:80", "[fe80::1%eth0]:1", " Bücher.example:65535 ")
    return [text.encode() for text in texts]


def frame_value(data: bytes) -> bytes:
    """A pair of a tree and its arrays' bytes as an encoded value. Anything else stays as it is."""
    try:
        tree, blobs = msgpack.unpackb(data, strict_map_key=False)
        packed = msgpack.packb(tree)
        return len(packed).to_bytes(4, "little") + packed + blobs
    except (ValueError, TypeError, msgpack.UnpackException):
        return data


def unframe_value(encoded: bytes) -> bytes:
    end = 4 + int.from_bytes(encoded[:4], "little")
    return b"\x92" + encoded[4:end] + msgpack.packb(encoded[end:])


def _value(data: bytes) -> bool:
    try:
        value = decode_value(frame_value(data))
    except Malformed:
        return False
    encoded = encode_value(value)
    assert encode_value(decode_value(encoded)) == encoded
    return True


def _value_seeds() -> list[bytes]:
    import torch

    values = [
        [None, True, -1, 2**63, 0.5, "text", b"bytes", (1, (2,)), {"a": {0: [], 0.5: ()}}],
        [np.arange(6, dtype=">i2").reshape(2, 3), np.float32(1), np.ones((0, 4), complex)],
        [torch.ones(2, 2), torch.tensor(True), torch.ones(0, 3, dtype=torch.bfloat16)],
    ]
    encoded = [encode_value(value) for value in values]
    return [*encoded, *map(unframe_value, encoded), encode_value({(1, (2,)): None})]


def _schema(data: bytes) -> bool:
    try:
        schema = Schema.decode(data)
    except Malformed as error:
        assert str(error).isprintable()
        return False
    assert Schema.decode(schema.encode()).digest == schema.digest
    assert schema.nbytes >= schema.elements
    for ours in _SCHEMAS:
        for difference in (ours.difference(schema), schema.difference(ours)):
            assert (difference is None) == (ours.digest == schema.digest)
            assert (difference or "").isprintable()
    return True


MESSAGES = Target(_message, _message_seeds)
GREETINGS = Target(_greeting, _greeting_seeds, len(greeting.PREAMBLE))
ADDRESSES = Target(_address, _address_seeds)
VALUES = Target(_value, _value_seeds)
SCHEMAS = Target(_schema, lambda: [schema.encode() for schema in _SCHEMAS])

"""The base classes of messages, and the bounded types of their fields."""

from __future__ import annotations

import re
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct

from zswarm.wire import limits

_PEER_ID = r"\A[0-9a-z]{1,32}\Z"
PeerId = Annotated[str, Meta(max_length=32, pattern=_PEER_ID)]
Token = Annotated[str, Meta(max_length=64, pattern=r"\A[0-9a-z.-]*\Z")]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME)]
Text = Annotated[str, Meta(max_length=limits.MAX_TEXT)]
Endpoint = Annotated[str, Meta(max_length=300)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
# Bounds on a float also refuse NaN and infinity.
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
MAX_AMOUNT = 1e300
Amount = Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]

# On a real network, a `Scattered` or anything with the buffer protocol. The simulator carries other
# objects.
Payload = Any

# What a msgspec decoder may raise for bytes from another peer.
DECODE_ERRORS = (DecodeError, UnicodeError, RecursionError, OverflowError)


def is_peer_id(value: object) -> bool:
    return isinstance(value, str) and re.match(_PEER_ID, value) is not None


class Malformed(Exception):
    """Another peer sent something invalid. It is dropped and counted, and no user sees this."""


class Part(Struct, frozen=True, array_like=True, gc=False):
    """A value inside a message. Fields go by position: append new ones, with defaults."""


class Message(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """What one state machine sends another. On the wire: its class name, then its fields.

    Fields go by position, and trailing ones that we do not know are ignored. So a field may be
    renamed, or appended with a default. Any other change needs a new `PROTOCOL_VERSION`.
    """

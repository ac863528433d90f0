"""Messages that carry the values of `Swarm.send()` and `Swarm.request()`."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from zswarm.wire import limits
from zswarm.wire.base import Count, Message, Name, Text

Kind = Literal["send", "request", "reply"]


class ValuePart(Message, frozen=True):
    """From a value's sender, as far as its credit allows. The payload is part of the value."""

    value_id: Count  # the sender's number for this value
    kind: Kind
    topic: Name
    answers: Count  # in a reply, the id of the request
    size: Annotated[int, Meta(ge=0, le=limits.MAX_VALUE_BYTES)]
    offset: Count


class Credit(Message, frozen=True):
    """From a value's receiver, as parts arrive and when it is handled: makes room for more."""

    value_id: Count
    taken: Count


class Refusal(Message, frozen=True):
    """From a value's receiver: it did not accept the value, or its handler failed."""

    value_id: Count
    reason: Text


MESSAGES = (ValuePart, Credit, Refusal)

"""Messages that carry the values of send() and request()."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from zswarm.wire import limits
from zswarm.wire.base import Count, Message, Name, Text

Kind = Literal["send", "request", "reply"]


class ValuePart(Message, frozen=True):
    """Part of an encoded value, which is the payload."""

    letter: Count  # the sender's number for this value
    kind: Kind
    topic: Name
    answers: Count  # in a reply, the letter of the request
    size: Annotated[int, Meta(ge=0, le=limits.MAX_VALUE_BYTES)]
    offset: Count


class Credit(Message, frozen=True):
    """The receiver has taken this much of a letter, so as much again may be sent."""

    letter: Count
    taken: Count


class Refusal(Message, frozen=True):
    """A letter was not taken, or its handler failed."""

    letter: Count
    reason: Text


MESSAGES = (ValuePart, Credit, Refusal)

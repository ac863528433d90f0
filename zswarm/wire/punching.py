"""Messages by which two clients, through a relay, arrange to open a direct link.

    offerer                    answerer
      PunchOffer      ->
                      <-       PunchAnswer

Each then dials the other's port from its own. `net/hole_punch.py` describes that part.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from zswarm.wire.base import Endpoint, Message, Part

Nonce = Annotated[bytes, Meta(min_length=16, max_length=16)]


class PunchPort(Part, frozen=True):
    """A TCP port that a client has set aside for one attempt."""

    inner: Endpoint  # as its own machine knows it
    outer: Endpoint  # as a listener beyond its NAT sees it
    nonce: Nonce  # goes into the link's keys


class PunchOffer(Message, frozen=True):
    """Asks for a direct link, in place of any that the two have. Repeated until it is answered."""

    port: PunchPort


class PunchAnswer(Message, frozen=True):
    """Accepts the offer that has this nonce. Its sender has begun to dial."""

    offer: Nonce
    port: PunchPort


MESSAGES = (PunchOffer, PunchAnswer)

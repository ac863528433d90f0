"""A link: the way to one peer on one lane, whichever end dialled it."""

from __future__ import annotations

import abc
from collections.abc import Callable

from zswarm.net.context import TransportContext
from zswarm.net.descriptors import Descriptor
from zswarm.wire.base import Payload
from zswarm.wire.frames import NO_PAYLOAD
from zswarm.wire.greeting import LinkMessage, encode_link_message
from zswarm.wire.link import Lane
from zswarm.wire.member import Member

CLOSED = "the connection was closed"
ALTERED = "a message was altered on its way"
NOT_READING = "the peer has stopped reading its messages"


class Link(abc.ABC):
    """What a `ZmqLink` and a `Stream` have in common.

    Its owner sets `on_message` and `on_broken`: `ConnectAttempt` or `Listener` during the greeting,
    and `ConnectionPool` afterwards.
    """

    member: Member  # known once greeted
    on_message: Callable[[Link, bytes, memoryview | None], None]
    on_broken: Callable[[Link, str], None]

    def __init__(self, context: TransportContext, *, dialled: bool) -> None:
        self.context = context
        self.dialled = dialled  # by us
        self.open = True
        self.peer = ""
        self.lane = Lane.CONTROL
        self.address = ""  # the listener's, as the dialler knew it
        self.host = ""  # the IP address of the other end
        self.inspected = False  # `InterfaceWatcher` has read the IP address of our end
        self.descriptor: Descriptor | None = None
        self.since = 0.0  # when the greeting ended
        self.redialled = False  # the dialler had no link to us on this lane
        self.sent = self.received = 0
        self.activity, self.quiet_sweeps = 0, 0  # how `ConnectionPool` tells that it is idle

    def greeted(self, member: Member) -> None:
        self.member, self.peer = member, member.id
        self.since = self.context.reactor.now()
        self.sent = self.received = 0

    @abc.abstractmethod
    def send(self, header: bytes, payload: Payload = None, size: int = NO_PAYLOAD) -> None:
        """Never blocks. If the message cannot be queued, the link breaks.

        `payload` is flat bytes, or on a stream also `Scattered`. It is not copied, and may be read
        until the peer has it.
        """

    def send_link_message(self, message: LinkMessage) -> None:
        self.send(encode_link_message(message))

    def fail(self, reason: str) -> None:
        """Close, and report that to the owner."""
        if self.open:
            self.close()
            self.on_broken(self, reason)

    @abc.abstractmethod
    def close(self, linger: float = 0.0) -> None:
        """Close without a report. What is not out after `linger` seconds is dropped."""


def ignore_break(link: Link, reason: str) -> None:
    """The `on_broken` of a connection that nobody relies on yet."""

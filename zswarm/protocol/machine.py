"""The base class of a peer's state machines, and the context that they share."""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

from zswarm.protocol.view import View
from zswarm.wire.base import Message, Payload
from zswarm.wire.link import Lane, Send

MessageHandler = Callable[[str, Any, Payload], None]
CommandHandler = Callable[[Any], None]


class Context:
    """The time, the view of the swarm, and the actions that `Peer.handle` will return.

    There are two clocks, both in seconds. `now` stands still while this process is stalled, so that
    it never blames others for its own silence; timeouts on other peers use it. `real` does not
    stand still; a caller's deadline uses it.
    """

    def __init__(self, view: View, peer_timeout: float, rng: random.Random) -> None:
        self.me = view.me.id
        self.view = view
        self.peer_timeout = peer_timeout
        self.beat = peer_timeout / 5  # how often anything is repeated that may have been lost
        self.rng = rng
        self.now = 0.0
        self.real = 0.0
        self.wake_at = math.inf  # when the next tick is wanted
        self.actions: list[Any] = []
        self.counters: Counter[str] = Counter()
        self.log: deque[tuple[float, str, str]] = deque(maxlen=200)  # see `note`
        self.watched: dict[object, tuple[str, ...]] = {}  # owner -> the peers that it needs
        self.to_self: deque[tuple[Message, Payload]] = deque()  # handled after this event

    def send(
        self, peer: str, message: Message, payload: Payload = None, lane: Lane = Lane.CONTROL
    ) -> None:
        """Send a message, at most once. One to this peer itself skips the network."""
        if peer == self.me:
            self.to_self.append((message, payload))
        else:
            self.actions.append(Send(peer, message, payload, lane))

    def emit(self, action: object) -> None:
        """Hand an action to whoever drives this peer."""
        self.actions.append(action)

    def wake(self, at: float) -> None:
        """Ask for a tick once `now` reaches `at`. Each tick clears all such requests."""
        if at < self.wake_at:
            self.wake_at = at

    def due(self, at: float) -> bool:
        """Whether `now` has reached `at`. If not, a tick is booked for then."""
        if self.now >= at - 1e-6:
            return True
        self.wake(at)
        return False

    def overdue(self, deadline: float) -> bool:
        """`due`, for a deadline in `real` time."""
        return self.due(deadline - self.real + self.now)

    def watch(self, owner: object, peers: Iterable[str]) -> None:
        """Have the failure detector watch these peers, in place of the owner's earlier ones."""
        if chosen := tuple(peers):
            self.watched[owner] = chosen
            for peer in chosen:
                self.view.watched_since.setdefault(peer, self.now)
        else:
            self.watched.pop(owner, None)

    def note(self, text: str, about: str = "") -> None:
        """Add to the bounded log that explains this peer's state.

        `about` is the id of the peer that came or went, if that is the news.
        """
        self.log.append((self.real, text, about))


class StateMachine:
    """One protocol of a peer. `Peer` calls the hooks below, and the handlers in the two tables.

    A message handler that raises `Malformed` must do so before it changes any state.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.messages: dict[type, MessageHandler] = {}  # handler(sender, message, payload)
        self.commands: dict[type, CommandHandler] = {}  # local events

    def tick(self) -> None:
        """Time has passed: act on what is due, and book the next tick."""

    def peer_lost(self, peer: str, reason: str) -> None:
        """The peer died, fell silent or left. It is no longer in the view."""

    def link_down(self, peer: str, lane: Lane, reason: str) -> None:
        """Messages to or from the peer may have been lost."""

    def view_changed(self) -> None:
        """A peer came or went, changed its card, or entered or left `view.unreachable`."""

    def leave(self) -> None:
        """This peer is closing: release others from waiting for it."""

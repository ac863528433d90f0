"""Keeps the connections to each peer: dials on demand, queues meanwhile, closes idle ones.

For each peer and lane, messages go one of three ways:

    chosen    a link is up: they are sent on it
    pending   they are queued, while we dial, while we wait for the peer to dial us, or while a
              link waits for an answer (to `Idle` or `CatchUp`)
    neither   the next one calls `reach`, which makes the peer pending or leaves it to the relay
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from zswarm.net.connect import ConnectAttempt
from zswarm.net.context import TransportContext
from zswarm.net.dial import Dial, Failures, describe, dialable
from zswarm.net.link import CLOSED, Link, ignore_break
from zswarm.net.reactor import Timer
from zswarm.net.stream.stream import Stream
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.greeting import DialRequest, Idle, IdleAnswer, Revoked
from zswarm.wire.link import Lane, LinkDown, LinkUp
from zswarm.wire.member import Member, Revocation

IDLE_SECONDS = 60.0
_SWEEPS = 4  # checks for idle links within IDLE_SECONDS
_CROSSING_SECONDS = limits.MAX_GREETING_SECONDS
_REQUEST_DIAL_AFTER = 0.5  # a dial that takes this long may be hitting a firewall
_FAREWELL_SECONDS = 1.0  # for a revoked peer to read why its link ends
_V = TypeVar("_V")


@dataclass(slots=True, eq=False)
class PendingMessages:
    """Messages for a peer and lane whose connection is not ready."""

    timer: Timer | None = None
    dial: Dial | None = None
    link: Link | None = None  # one that is up, but must first give an answer
    queue: list[tuple[bytes, Payload, int]] = field(default_factory=list)
    size: int = 0
    dialled: Member | None = None  # the card whose addresses `dial` tries


class ConnectionPool:
    """Owns every greeted link. `Transport`, `Relay` and `DialBackService` send through it.

    Attributes:
        links: All open links, by peer. Two peers that dial each other at once get two on a lane.
        on_adopted, on_removed: Callbacks for each link that comes or goes, for whatever reason.
        on_lost: Callbacks of (peer, lane, reason) for each `LinkDown` that the pool reports.
    """

    def __init__(
        self,
        context: TransportContext,
        directory: Callable[[str], Member | None],
        on_message: Callable[[Link, bytes, memoryview | None], None],
    ) -> None:
        self._context, self._directory, self._on_message = context, directory, on_message
        # By lane, then by peer. We send on one link while it lives, so that order holds.
        self.chosen: tuple[dict[str, Link], ...] = ({}, {})
        self.pending: tuple[dict[str, PendingMessages], ...] = ({}, {})
        self.links: dict[str, list[Link]] = {}
        self.count = 0
        self.on_loopback = False  # whether a loopback address means the same to us as to others
        self.on_adopted: list[Callable[[Link], None]] = []
        self.on_removed: list[Callable[[Link], None]] = []
        self.on_lost: list[Callable[[str, Lane, str], None]] = []
        # Whether a new link has to wait for `resume`, so as not to overtake another path.
        self.would_overtake: Callable[[Link], bool] = lambda link: False
        self._closing_idle: dict[Link, Timer] = {}
        self._cards: dict[str, Member] = {}
        self._last_reached: dict[str, tuple[str, int]] = {}  # the address, and the peer's `moves`
        self._replaced_hosts: dict[str, str] = {}  # this machine's lost IP addresses -> new ones
        context.reactor.call_later(IDLE_SECONDS / _SWEEPS, self._sweep)

    def card(self, peer: str) -> Member | None:
        """The peer's card from the view, or else from its last greeting."""
        return self._directory(peer) or self._cards.get(peer)

    def reach(self, peer: str, lane: Lane, *, clients: bool = True) -> bool:
        """Have a direct link ready or on its way. False if there is no means to get one.

        With `clients`, waiting for a peer without an address to dial us counts as a means.
        """
        if peer in self.chosen[lane] or peer in self.pending[lane]:
            return True
        context, card = self._context, self.card(peer)
        if card is not None and (dial := self._dial(peer, lane, card)) is not None:
            request_dial = functools.partial(self._request_dial, peer, lane)
            timer = context.reactor.call_later(_REQUEST_DIAL_AFTER, request_dial)
            self.pending[lane][peer] = PendingMessages(timer, dial, dialled=card)
            return True
        if not clients:
            return False
        we_relay_for_it = card is not None and context.identity.peer_id in card.relays
        if not (self._link_dialled_by(peer, lane) or we_relay_for_it):
            return False
        self._wait_for_dial(peer, lane, "it cannot be dialled, and did not dial this peer in time")
        return True

    def send(self, peer: str, lane: Lane, header: bytes, payload: Payload, size: int) -> None:
        """Send or queue a message. `reach` must have returned True."""
        if (link := self.chosen[lane].get(peer)) is not None:
            link.send(header, payload, size)
        elif (pending := self.pending[lane].get(peer)) is not None:
            pending.queue.append((header, payload, size))
            pending.size += len(header) + size
            if (
                len(pending.queue) >= limits.MAX_UNSENT_MESSAGES
                or pending.size > limits.MAX_WAITING_BYTES
            ):
                self._give_up(peer, lane, "too many messages were waiting for its connection")

    def accept(self, attempt: ConnectAttempt) -> Link:
        """Finish the greeting of a successful dial, and adopt its link."""
        link = attempt.accept()
        _remember(self._last_reached, link.peer, (link.address, link.member.moves))
        self.adopt(link)
        return link

    def adopt(self, link: Link) -> None:
        """Take over a link that has just been greeted."""
        link.on_message, link.on_broken = self._on_message, self._broken
        # It may have been revoked during its greeting.
        if (revocation := self._context.revocation_of(link.member.certificate)) is not None:
            _send_off(link, revocation)
            return
        self._drop_links_from_before_move(link.member)
        already_closed, old = not link.open, self.chosen[link.lane].get(link.peer)
        # Two peers may dial each other at once, and then both links are good. If ours is much
        # older, the peer dialled because it has lost that one.
        if old is not None and link.redialled and link.since > old.since + _CROSSING_SECONDS:
            old.fail("the peer lost this connection and dialled again")
        _remember(self._cards, link.peer, link.member)
        self.links.setdefault(link.peer, []).append(link)
        self.count += 1
        self._context.emit(LinkUp(link.member, link.lane))
        self._choose_oldest(link.peer, link.lane)
        for callback in self.on_adopted:
            callback(link)
        if already_closed:
            self._broken(link, CLOSED)

    def disconnect(self, peer: str) -> None:
        """Close the peer's links and drop its queued messages, without a `LinkDown`."""
        for lane in Lane:
            self._end_pending(peer, lane)
        for link in list(self.links.get(peer, ())):
            link.close()
            self._remove(link)

    def expel(self, revocation: Revocation) -> None:
        """End all links to a member, those of its peers that the view does not list included."""
        for link in self.all_links():
            if link.member.member == revocation.member:
                _send_off(link, revocation)
                self._end_pending(link.peer, link.lane)
                self._remove(link)

    def start_over(self, replaced_hosts: dict[str, str]) -> None:
        """This machine has moved: break every link, and begin every dial again."""
        self._replaced_hosts.update(replaced_hosts)
        for link in self.all_links():
            link.fail("this machine's address has changed")
        for lane in Lane:
            for peer in list(self.pending[lane]):
                self._restart_dial(peer, lane)

    def follow_moved_peers(self) -> None:
        """Give up the links and dials that lead to where a peer no longer is, by its card.

        A peer that has moved dials us if it can. If it cannot, only gossip tells us of the move.
        """
        for peer in list(self.links):
            if (card := self._directory(peer)) is not None and card.moves:
                self._drop_links_from_before_move(card)
        for lane in Lane:
            for peer, pending in list(self.pending[lane].items()):
                old, new = pending.dialled, self._directory(peer)
                if old and new and (old.address, old.alternates) != (new.address, new.alternates):
                    self._restart_dial(peer, lane)

    def close(self, linger: float) -> None:
        """Close streams, and what we dialled. Accepted control links end with the listener."""
        for link in self.all_links():
            if isinstance(link, Stream):
                link.flush()
                link.close()
            elif link.dialled:
                link.close(linger)
        for lane in Lane:
            for peer in list(self.pending[lane]):
                self._end_pending(peer, lane)

    def report_down(self, peer: str, lane: Lane, reason: str, refused: bool = False) -> None:
        self._context.emit(LinkDown(peer, lane, reason, refused))
        for callback in self.on_lost:
            callback(peer, lane, reason)

    def on_dial_request(self, link: Link, message: DialRequest, payload: Payload) -> None:
        self.reach(link.peer, message.lane, clients=False)

    def on_idle(self, link: Link, message: Idle, payload: Payload) -> None:
        if link.dialled:
            raise Malformed("only the dialler closes an idle connection")
        # If we have sent more than it has received, closing now would lose the rest.
        agreed = message.received == link.sent and not self._is_pending(link)
        link.send_link_message(IdleAnswer(agreed))
        if agreed and link.open:
            link.close(limits.MAX_GREETING_SECONDS)
            self._remove(link)
            self._choose_oldest(link.peer, link.lane)

    def on_idle_answer(self, link: Link, message: IdleAnswer, payload: Payload) -> None:
        if link not in self._closing_idle:
            raise Malformed("an answer to no question")
        self._closing_idle.pop(link).cancel()
        peer, lane = link.peer, link.lane
        if message.agreed:
            link.close()
            self._remove(link)
        self._choose_oldest(peer, lane)
        pending = self._end_pending(peer, lane) if self._is_pending(link) else None
        if pending is not None and pending.queue:
            if not self.reach(peer, lane):
                self.report_down(
                    peer, lane, "its idle connection was closed, and it has no address"
                )
            for queued in pending.queue:
                self.send(peer, lane, *queued)

    def resume(self, peer: str, lane: Lane) -> None:
        """Start to send on a link that was held back for the sake of relayed messages."""
        pending = self.pending[lane].get(peer)
        if (
            pending is not None
            and pending.link is not None
            and pending.link not in self._closing_idle
        ):
            self._choose(pending.link, keep_order=False)

    def all_links(self) -> list[Link]:
        return [link for links in self.links.values() for link in links]

    def _dial(self, peer: str, lane: Lane, card: Member) -> Dial | None:
        """Start to dial the card's addresses, if it has any."""
        if card.address is None:
            return None
        known = self._known_address(peer)
        addresses = dialable([known, card.address, *card.alternates])
        if not addresses:
            return None
        # A peer at an address that this machine has lost runs here too, and has moved with us.
        if (host := self._replaced_hosts.get(addresses[0].host)) is not None:
            addresses = list(dict.fromkeys([*addresses, Address(host, addresses[0].port)]))
        failed = functools.partial(self._dial_failed, peer, lane)
        first, timeout = addresses[0] if known else None, self._context.dial_timeout
        return Dial(
            self._context, addresses, lane, peer, self.accept, failed, timeout=timeout, known=first
        )

    def _known_address(self, peer: str) -> str | None:
        """Where we last reached the peer, unless it has moved since: another may be there now."""
        address, moves = self._last_reached.get(peer, (None, 0))
        card = self.card(peer)
        return address if card is None or card.moves <= moves else None

    def _restart_dial(self, peer: str, lane: Lane) -> None:
        pending, card = self.pending[lane].get(peer), self.card(peer)
        if pending is None or pending.dial is None or card is None:
            return
        pending.dial.cancel()
        pending.dial, pending.dialled = self._dial(peer, lane, card), card
        if pending.dial is None:
            self._give_up(peer, lane, "it has become a client")

    def _drop_links_from_before_move(self, card: Member) -> None:
        for link in list(self.links.get(card.id, ())):
            if link.member.moves < card.moves:
                link.fail("its machine's address has changed")

    def _choose(self, link: Link, keep_order: bool = True) -> None:
        peer, lane = link.peer, link.lane
        pending = self._end_pending(peer, lane) or PendingMessages()
        if keep_order and self.would_overtake(link) and link.open:
            resume = functools.partial(self.resume, peer, lane)
            timer = self._context.reactor.call_later(self._context.dial_timeout, resume)
            self.pending[lane][peer] = PendingMessages(
                timer, None, link, pending.queue, pending.size
            )
        elif link in self.links.get(peer, ()):
            self.chosen[lane][peer] = link
            for message in pending.queue:
                link.send(*message)

    def _is_pending(self, link: Link) -> bool:
        """Whether messages are queued until this link gets an answer."""
        pending = self.pending[link.lane].get(link.peer)
        return pending is not None and pending.link is link

    def _choose_oldest(self, peer: str, lane: Lane) -> None:
        for link in self.links.get(peer, ()):
            if link.lane is lane and link not in self._closing_idle:
                if peer not in self.chosen[lane] and not self._is_pending(link):
                    self._choose(link)
                return

    def _remove(self, link: Link) -> None:
        links = self.links[link.peer]
        links.remove(link)
        if not links:
            del self.links[link.peer]
        if self.chosen[link.lane].get(link.peer) is link:
            del self.chosen[link.lane][link.peer]
        if link in self._closing_idle:
            self._closing_idle.pop(link).cancel()
        self.count -= 1
        for callback in self.on_removed:
            callback(link)

    def _broken(self, link: Link, reason: str) -> None:
        if self._is_pending(link):
            self._end_pending(link.peer, link.lane)
        self._remove(link)
        self._choose_oldest(link.peer, link.lane)
        self.report_down(link.peer, link.lane, reason)

    def _link_dialled_by(self, peer: str, lane: Lane) -> Link | None:
        """A link that the peer dialled on the other lane, on which to send a `DialRequest`."""
        links = self.links.get(peer, ())
        return next((link for link in links if not link.dialled and link.lane is not lane), None)

    def _request_dial(self, peer: str, lane: Lane) -> None:
        if (link := self._link_dialled_by(peer, lane)) is not None:
            link.send_link_message(DialRequest(lane))

    def _wait_for_dial(self, peer: str, lane: Lane, reason: str) -> PendingMessages:
        """Wait for the peer to dial us."""
        reactor = self._context.reactor
        deadline = reactor.now() + self._context.dial_timeout
        self.pending[lane][peer] = pending = PendingMessages()
        repeat = functools.partial(self._repeat_dial_request, peer, lane, reason, deadline)
        pending.timer = reactor.call_later(0, repeat)
        return pending

    def _repeat_dial_request(self, peer: str, lane: Lane, reason: str, deadline: float) -> None:
        """The peer ignores a request while it still believes in a link that we have closed."""
        reactor = self._context.reactor
        if reactor.now() >= deadline:
            self._give_up(peer, lane, reason)
        else:
            again = functools.partial(self._repeat_dial_request, peer, lane, reason, deadline)
            at = min(deadline, reactor.now() + _REQUEST_DIAL_AFTER)
            self.pending[lane][peer].timer = reactor.call_at(at, again)
            self._request_dial(peer, lane)

    def _end_pending(self, peer: str, lane: Lane) -> PendingMessages | None:
        pending = self.pending[lane].pop(peer, None)
        if pending is not None:
            for running in (pending.timer, pending.dial):
                if running is not None:
                    running.cancel()
        return pending

    def _give_up(self, peer: str, lane: Lane, reason: str, refused: bool = False) -> None:
        self._end_pending(peer, lane)
        self.report_down(peer, lane, reason, refused)

    def _dial_failed(self, peer: str, lane: Lane, failures: Failures) -> None:
        # A refusal proves a death only at an address known to lead to the peer's machine.
        def is_conclusive(address: Address) -> bool:
            reached = str(address) == self._known_address(peer)
            return reached or (self.on_loopback and address.is_loopback)

        refused = any(failure.refused and is_conclusive(at) for at, failure in failures.items())
        pending = self.pending[lane][peer]
        # A dial that fails quickly must still leave the peer its chance to dial us.
        not_yet_asked = pending.timer is not None and pending.timer.fn is not None
        if not_yet_asked and not refused and self._link_dialled_by(peer, lane):
            self._end_pending(peer, lane)
            renewed = self._wait_for_dial(peer, lane, describe(failures))
            renewed.queue, renewed.size = pending.queue, pending.size
        else:
            self._give_up(peer, lane, describe(failures), refused)

    def _sweep(self) -> None:
        """Find the links that we dialled and that have carried nothing for `IDLE_SECONDS`."""
        self._context.reactor.call_later(IDLE_SECONDS / _SWEEPS, self._sweep)
        relays = self._context.card().relays
        for link in self.all_links():
            activity = link.sent + link.received
            link.quiet_sweeps = link.quiet_sweeps + 1 if activity == link.activity else 0
            link.activity = activity
            if link.dialled and link.quiet_sweeps >= _SWEEPS and link not in self._closing_idle:
                self._close_idle(link, relays)

    def _close_idle(self, link: Link, relays: tuple[str, ...]) -> None:
        """Ask the other end first, so that no message on its way is lost without a `LinkDown`."""
        chosen = self.chosen[link.lane].get(link.peer) is link
        needed = chosen and link.lane is Lane.CONTROL and link.peer in relays
        if needed or not link.open or self._is_pending(link):
            return
        unanswered = functools.partial(link.fail, "it did not answer on an idle connection")
        reactor = self._context.reactor
        self._closing_idle[link] = reactor.call_later(self._context.dial_timeout, unanswered)
        if chosen:
            del self.chosen[link.lane][link.peer]
            self.pending[link.lane][link.peer] = PendingMessages(link=link)
        link.send_link_message(Idle(link.received))


def _send_off(link: Link, revocation: Revocation) -> None:
    if link.lane is Lane.BULK:
        link.close()
    else:
        link.on_broken = ignore_break
        link.send_link_message(Revoked(revocation))
        link.close(_FAREWELL_SECONDS)


def _remember(table: dict[str, _V], peer: str, value: _V) -> None:
    """Set an entry. The table stays bounded by forgetting the entry that was set longest ago."""
    table.pop(peer, None)
    table[peer] = value
    if len(table) > limits.MAX_MEMBERS:
        del table[next(iter(table))]

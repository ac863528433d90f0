"""Which connection leads to which peer: dials on demand, queues meanwhile, closes when idle."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import zmq

from zswarm.net.connect import ConnectAttempt
from zswarm.net.context import TransportContext
from zswarm.net.dial import Dial, Failures, describe, dialable
from zswarm.net.link import CLOSED, Link
from zswarm.net.reactor import Timer
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.greeting import DialRequest, Idle, IdleAnswer
from zswarm.wire.link import Lane, LinkDown, LinkUp
from zswarm.wire.member import Member

IDLE_SECONDS = 60.0
_SWEEPS = 4
_CROSSING_SECONDS = limits.MAX_GREETING_SECONDS
_SUMMON_AFTER = 0.5
_V = TypeVar("_V")


@dataclass(slots=True, eq=False)
class PendingMessages:
    """Messages for a peer and lane whose connection is not ready."""

    timer: Timer | None = None
    dial: Dial | None = None
    link: Link | None = None  # one that is up, but must first give an answer
    queue: list[tuple[bytes, Payload, int]] = field(default_factory=list)
    size: int = 0


class ConnectionPool:
    def __init__(
        self,
        station: TransportContext,
        directory: Callable[[str], Member | None],
        on_message: Callable[[Link, bytes, zmq.Frame | None], None],
    ) -> None:
        self._station, self._directory, self._on_message = station, directory, on_message
        # By lane, then by peer. We send on one link while it lives, so that order holds.
        self.chosen: tuple[dict[str, Link], ...] = ({}, {})
        self.waits: tuple[dict[str, PendingMessages], ...] = ({}, {})
        self.links: dict[str, list[Link]] = {}
        self.count = 0
        self.on_loopback = False  # whether a loopback address means the same to us as to others
        self.on_adopted: list[Callable[[Link], None]] = []
        self.on_removed: list[Callable[[Link], None]] = []
        self.on_lost: list[Callable[[str, Lane, str], None]] = []
        # Whether a new link has to wait for `resume`, so as not to overtake another path.
        self.overtakes: Callable[[Link], bool] = lambda link: False
        self._retiring: dict[Link, Timer] = {}
        self._cards: dict[str, Member] = {}
        self._reached: dict[str, str] = {}
        station.reactor.call_later(IDLE_SECONDS / _SWEEPS, self._sweep)

    def card(self, peer: str) -> Member | None:
        return self._directory(peer) or self._cards.get(peer)

    def reach(self, peer: str, lane: Lane, *, clients: bool = True) -> bool:
        """Have a direct link ready or on its way. False if there is no means to get one."""
        if peer in self.chosen[lane] or peer in self.waits[lane]:
            return True
        station, card = self._station, self.card(peer)
        if card is not None and card.address is not None:
            known = self._reached.get(peer)
            if addresses := dialable([known, card.address, *card.alternates]):
                lost = functools.partial(self._dial_failed, peer, lane)
                first = addresses[0] if known else None
                timeout = station.dial_timeout
                dial = Dial(
                    station, addresses, lane, peer, self.accept, lost, timeout=timeout, known=first
                )
                summon = functools.partial(self._summon, peer, lane)
                self.waits[lane][peer] = PendingMessages(
                    station.reactor.call_later(_SUMMON_AFTER, summon), dial
                )
                return True
        if not clients:
            return False
        counts_on_us = card is not None and station.identity.peer_id in card.relays
        if not (self._line_to(peer, lane) or counts_on_us):
            return False
        self._await(peer, lane, "it cannot be dialled, and did not dial this peer in time")
        return True

    def send(self, peer: str, lane: Lane, header: bytes, payload: Payload, size: int) -> None:
        """Send or queue, after `reach` said yes."""
        if (link := self.chosen[lane].get(peer)) is not None:
            link.send(header, payload, size)
        elif (wait := self.waits[lane].get(peer)) is not None:
            wait.queue.append((header, payload, size))
            wait.size += len(header) + size
            if (
                len(wait.queue) >= limits.MAX_UNSENT_MESSAGES
                or wait.size > limits.MAX_WAITING_BYTES
            ):
                self._give_up(peer, lane, "too many messages were waiting for its connection")

    def accept(self, attempt: ConnectAttempt) -> Link:
        link = attempt.accept()
        _remember(self._reached, link.peer, link.address)
        self.adopt(link)
        return link

    def adopt(self, link: Link) -> None:
        """Take over a link that has just been greeted."""
        link.on_message, link.on_broken = self._on_message, self._broken
        stillborn, old = not link.open, self.chosen[link.lane].get(link.peer)
        # Two peers may dial each other at once. Any older link is one that the dialler has lost.
        if old is not None and link.redialled and link.since > old.since + _CROSSING_SECONDS:
            old.fail("the peer lost this connection and dialled again")
        _remember(self._cards, link.peer, link.member)
        self.links.setdefault(link.peer, []).append(link)
        self.count += 1
        self._station.emit(LinkUp(link.member, link.lane))
        self._choose_oldest(link.peer, link.lane)
        for callback in self.on_adopted:
            callback(link)
        if stillborn:
            self._broken(link, CLOSED)

    def disconnect(self, peer: str) -> None:
        for lane in Lane:
            self._end_wait(peer, lane)
        for link in list(self.links.get(peer, ())):
            link.close()
            self._remove(link)

    def close(self, linger: float) -> None:
        """Close what we dialled. Accepted links end with the listener."""
        links = [link for links in self.links.values() for link in links]
        for link in sorted(links, key=lambda link: link.lane):
            if link.route is None:
                link.close(linger if link.lane is Lane.CONTROL else 0)
        for lane in Lane:
            for peer in list(self.waits[lane]):
                self._end_wait(peer, lane)

    def lose(self, peer: str, lane: Lane, reason: str, refused: bool = False) -> None:
        self._station.emit(LinkDown(peer, lane, reason, refused))
        for callback in self.on_lost:
            callback(peer, lane, reason)

    def on_summon(self, link: Link, note: DialRequest, payload: Payload) -> None:
        self.reach(link.peer, note.lane, clients=False)

    def on_idle(self, link: Link, note: Idle, payload: Payload) -> None:
        if link.route is None:
            raise Malformed("only the dialler closes an idle connection")
        agreed = note.received == link.sent and not self._awaited(link)
        link.tell(IdleAnswer(agreed))
        if agreed and link.open:
            link.close(limits.MAX_GREETING_SECONDS)
            self._remove(link)
            self._choose_oldest(link.peer, link.lane)

    def on_idle_answer(self, link: Link, note: IdleAnswer, payload: Payload) -> None:
        if link not in self._retiring:
            raise Malformed("an answer to no question")
        self._retiring.pop(link).cancel()
        peer, lane = link.peer, link.lane
        if note.agreed:
            link.close()
            self._remove(link)
        self._choose_oldest(peer, lane)
        wait = self._end_wait(peer, lane) if self._awaited(link) else None
        if wait is not None and wait.queue:
            if not self.reach(peer, lane):
                self.lose(peer, lane, "its idle connection was closed, and it has no address")
            for message in wait.queue:
                self.send(peer, lane, *message)

    def resume(self, peer: str, lane: Lane) -> None:
        wait = self.waits[lane].get(peer)
        if wait is not None and wait.link is not None and wait.link not in self._retiring:
            self._choose(wait.link, patient=False)

    def _choose(self, link: Link, patient: bool = True) -> None:
        peer, lane = link.peer, link.lane
        wait = self._end_wait(peer, lane) or PendingMessages()
        if patient and self.overtakes(link) and link.open:
            resume = functools.partial(self.resume, peer, lane)
            timer = self._station.reactor.call_later(self._station.dial_timeout, resume)
            self.waits[lane][peer] = PendingMessages(timer, None, link, wait.queue, wait.size)
        elif link in self.links.get(peer, ()):
            self.chosen[lane][peer] = link
            for message in wait.queue:
                link.send(*message)

    def _awaited(self, link: Link) -> bool:
        wait = self.waits[link.lane].get(link.peer)
        return wait is not None and wait.link is link

    def _choose_oldest(self, peer: str, lane: Lane) -> None:
        for link in self.links.get(peer, ()):
            if link.lane is lane and link not in self._retiring:
                if peer not in self.chosen[lane] and not self._awaited(link):
                    self._choose(link)
                return

    def _remove(self, link: Link) -> None:
        links = self.links[link.peer]
        links.remove(link)
        if not links:
            del self.links[link.peer]
        if self.chosen[link.lane].get(link.peer) is link:
            del self.chosen[link.lane][link.peer]
        if link in self._retiring:
            self._retiring.pop(link).cancel()
        self.count -= 1
        for callback in self.on_removed:
            callback(link)

    def _broken(self, link: Link, reason: str) -> None:
        if self._awaited(link):
            self._end_wait(link.peer, link.lane)
        self._remove(link)
        self._choose_oldest(link.peer, link.lane)
        self.lose(link.peer, link.lane, reason)

    def _line_to(self, peer: str, lane: Lane) -> Link | None:
        """A link that the peer has dialled on the other lane: it can be asked to dial again."""
        links = self.links.get(peer, ())
        return next((link for link in links if link.route and link.lane is not lane), None)

    def _summon(self, peer: str, lane: Lane) -> None:
        if (link := self._line_to(peer, lane)) is not None:
            link.tell(DialRequest(lane))

    def _await(self, peer: str, lane: Lane, reason: str) -> PendingMessages:
        """Wait for the peer to dial us."""
        reactor = self._station.reactor
        deadline = reactor.now() + self._station.dial_timeout
        self.waits[lane][peer] = wait = PendingMessages()
        remind = functools.partial(self._remind, peer, lane, reason, deadline)
        wait.timer = reactor.call_later(0, remind)
        return wait

    def _remind(self, peer: str, lane: Lane, reason: str, deadline: float) -> None:
        """It ignores a summons while it still believes in a link that we have closed."""
        reactor = self._station.reactor
        if reactor.now() >= deadline:
            self._give_up(peer, lane, reason)
        else:
            again = functools.partial(self._remind, peer, lane, reason, deadline)
            at = min(deadline, reactor.now() + _SUMMON_AFTER)
            self.waits[lane][peer].timer = reactor.call_at(at, again)
            self._summon(peer, lane)

    def _end_wait(self, peer: str, lane: Lane) -> PendingMessages | None:
        wait = self.waits[lane].pop(peer, None)
        if wait is not None:
            for pending in (wait.timer, wait.dial):
                if pending is not None:
                    pending.cancel()
        return wait

    def _give_up(self, peer: str, lane: Lane, reason: str, refused: bool = False) -> None:
        self._end_wait(peer, lane)
        self.lose(peer, lane, reason, refused)

    def _dial_failed(self, peer: str, lane: Lane, failures: Failures) -> None:
        def telling(address: Address) -> bool:
            reached = str(address) == self._reached.get(peer)
            return reached or (self.on_loopback and address.is_loopback)

        refused = any(failure.refused and telling(at) for at, failure in failures.items())
        wait = self.waits[lane][peer]
        unsummoned = wait.timer is not None and wait.timer.fn is not None
        if unsummoned and not refused and self._line_to(peer, lane):
            self._end_wait(peer, lane)
            renewed = self._await(peer, lane, describe(failures))
            renewed.queue, renewed.size = wait.queue, wait.size
        else:
            self._give_up(peer, lane, describe(failures), refused)

    def _sweep(self) -> None:
        self._station.reactor.call_later(IDLE_SECONDS / _SWEEPS, self._sweep)
        relays = self._station.card().relays
        for link in [link for links in self.links.values() for link in links]:
            activity = link.sent + link.received
            link.quiet_sweeps = link.quiet_sweeps + 1 if activity == link.activity else 0
            link.activity = activity
            if link.route is None and link.quiet_sweeps >= _SWEEPS and link not in self._retiring:
                self._retire(link, relays)

    def _retire(self, link: Link, relays: tuple[str, ...]) -> None:
        chosen = self.chosen[link.lane].get(link.peer) is link
        needed = chosen and link.lane is Lane.CONTROL and link.peer in relays
        if needed or not link.open or self._awaited(link):
            return
        unanswered = functools.partial(link.fail, "it did not answer on an idle connection")
        reactor = self._station.reactor
        self._retiring[link] = reactor.call_later(self._station.dial_timeout, unanswered)
        if chosen:
            del self.chosen[link.lane][link.peer]
            self.waits[link.lane][link.peer] = PendingMessages(link=link)
        link.tell(Idle(link.received))


def _remember(table: dict[str, _V], peer: str, value: _V) -> None:
    table.pop(peer, None)
    table[peer] = value
    if len(table) > limits.MAX_MEMBERS:
        del table[next(iter(table))]

"""A simulated network with connections, delay, bandwidth and faults, behind `wire/link.py`."""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Callable
from typing import Literal, Protocol

from zswarm.testing.sim.clock import Clock
from zswarm.wire import codec
from zswarm.wire.base import Payload
from zswarm.wire.link import (
    Connect,
    Disconnect,
    Greet,
    Greeted,
    GreetFailed,
    Lane,
    LinkDown,
    LinkUp,
    Received,
    Send,
)
from zswarm.wire.member import Member, Revocation

_BULK = Lane.BULK

# What a router does with a connection's port. Hole punching gets through only the first kind.
Nat = Literal["preserving", "random"]


class SimEndpoint(Protocol):
    """One process, as the network sees it."""

    id: str
    address: str | None
    nat: Nat | None
    latency: float  # to the middle of the network
    bandwidth: float  # bytes a second, each way
    running: bool
    frozen: bool
    vanished: bool  # it stopped without closing its connections
    revoked: dict[str, Revocation]  # it admits no connection with these

    def card(self, peer: str) -> Member | None: ...

    def handle(self, event: object) -> None: ...


class LazyPayload:
    """A payload that is read when it is delivered, as a zero-copy send may be."""

    __slots__ = ("buffer", "index", "nbytes")

    def __init__(self, buffer: list[float], index: int, nbytes: int) -> None:
        self.buffer, self.index, self.nbytes = buffer, index, nbytes

    def read(self) -> LazyPayload:
        return LazyPayload([self.buffer[self.index]], 0, self.nbytes)


class Pipe:
    """One direction of a connection. It keeps order, and holds its messages while it is cut."""

    __slots__ = ("back", "delay", "expired", "free_at", "held", "lane", "open", "source", "target")
    back: Pipe

    def __init__(self, source: SimEndpoint, target: SimEndpoint, lane: Lane, delay: float) -> None:
        self.source, self.target, self.lane, self.delay = source, target, lane, delay
        self.open = True
        self.expired = False  # a NAT has forgotten it, so not even its end gets through
        self.free_at = 0.0
        self.held: deque[Send | None] = deque()  # None is the end of the stream


class Network:
    def __init__(self, clock: Clock, rng: random.Random, dial_timeout: float) -> None:
        self._clock = clock
        self._rng = rng
        self._dial_timeout = dial_timeout
        self._pipes: dict[str, dict[tuple[str, Lane], Pipe]] = {}
        self._dials: dict[tuple[str, str, Lane], list[Send]] = {}
        self._blocked: dict[Pipe, None] = {}
        self._sending: dict[str, dict[str, float]] = {}  # until when each flow is busy
        self._receiving: dict[str, dict[str, float]] = {}
        self.stations: dict[str, SimEndpoint] = {}
        self.by_address: dict[str, SimEndpoint] = {}
        # Faults are counted, so that they may overlap. A cut's key is (from, to), or
        # (from, to, lane) for one lane.
        self.cuts: Counter[tuple[object, ...]] = Counter()
        self.undialable: Counter[tuple[str, str]] = Counter()
        self.spy: Callable[[SimEndpoint, Send], None] | None = None  # sees every message sent
        self.on_closed: Callable[[Pipe], None] = lambda pipe: None  # its source has let go of it
        self.encode = False  # pass messages through their encoding, and count the bytes
        self.bytes_sent: Counter[str] = Counter()

    def attach(self, station: SimEndpoint) -> None:
        self.stations[station.id] = station
        self._pipes[station.id] = {}
        if station.address is not None:
            self.by_address[station.address] = station

    def connections(self, station: SimEndpoint) -> int:
        return len(self._pipes[station.id])

    def send(self, source: SimEndpoint, send: Send) -> None:
        if self.encode:
            data = codec.encode(send.message)
            self.bytes_sent[source.id] += len(data)
            send.message = codec.decode(data)
        if self.spy is not None:
            self.spy(source, send)
        pipe = self._pipes[source.id].get((send.peer, send.lane))
        if pipe is not None:
            self._write(pipe, send)
        elif (card := source.card(send.peer)) is None:
            self._tell(source, LinkDown(send.peer, send.lane, "no route"), 0.0)
        elif card.address is None:
            self._relay(source, card, send)
        else:
            self._dial(source, send.peer, send.lane).append(send)

    def perform(self, source: SimEndpoint, action: Connect | Disconnect | Greet) -> None:
        if isinstance(action, Greet):
            self._clock.after(6 * source.latency, self._greet, source, action.address)
        elif isinstance(action, Disconnect):
            for lane in Lane:
                self._dials.pop((source.id, action.peer, lane), None)
                if (pipe := self._pipes[source.id].get((action.peer, lane))) is not None:
                    self._shut(pipe, flush=False)
        elif (action.peer, action.lane) not in self._pipes[source.id]:
            card = source.card(action.peer)
            if card is not None and card.address is not None:
                self._dial(source, action.peer, action.lane)

    # Faults

    def stop(self, station: SimEndpoint, flush: bool) -> None:
        """An endpoint's process has ended. Without `flush`, what it had queued may be lost."""
        for pipe in list(self._pipes[station.id].values()):
            if station.vanished:
                pipe.open = False
            else:
                self._shut(pipe, flush or self._rng.random() < 0.5)

    def reset(self, one: SimEndpoint, other: SimEndpoint, lane: Lane) -> None:
        if (pipe := self._pipes[one.id].get((other.id, lane))) is not None:
            pipe.back.open = False
            self._shut(pipe, flush=False)
            self._tell(one, LinkDown(other.id, lane, "reset"), 0.0)

    def break_link(self, source: SimEndpoint, peer: str, lane: Lane) -> None:
        """Have an endpoint give up a connection, if it has that one."""
        if (pipe := self._pipes[source.id].get((peer, lane))) is not None:
            self._shut(pipe, flush=False)
            self._tell(source, LinkDown(peer, lane, "given up"), 0.0)

    def expire_direct_links(self, station: SimEndpoint) -> None:
        """A client's links to other clients lose all that is sent on them, and nobody is told."""
        for pipe in self._pipes[station.id].values():
            if station.address is None and pipe.target.address is None:
                pipe.expired = pipe.back.expired = True

    def is_silent(self, pipe: Pipe) -> bool:
        source = pipe.source
        return pipe.expired or source.frozen or not source.running or self._is_cut(pipe)

    def mend(self) -> None:
        """Deliver what was held back by cuts that have been lifted."""
        self.cuts = +self.cuts
        for pipe in [pipe for pipe in self._blocked if not self._is_cut(pipe)]:
            del self._blocked[pipe]
            self._clock.after(self._rng.random() * 4 * pipe.delay, self._release, pipe)

    # Connections

    def _is_cut(self, pipe: Pipe) -> bool:
        source, target = pipe.source.id, pipe.target.id
        return (source, target) in self.cuts or (source, target, pipe.lane) in self.cuts

    def reaches(self, one: SimEndpoint, other: SimEndpoint) -> bool:
        if one.id in other.revoked or other.id in one.revoked:
            return False
        return (one.id, other.id) not in self.cuts and (other.id, one.id) not in self.cuts

    def _dial(self, source: SimEndpoint, peer: str, lane: Lane) -> list[Send]:
        key = (source.id, peer, lane)
        if key not in self._dials:
            queue: list[Send] = []
            self._dials[key] = queue
            delay = 3 * (source.latency + self.stations[peer].latency)
            deadline = self._clock.now + self._dial_timeout
            self._clock.after(delay, self._connect, key, queue, deadline)
        return self._dials[key]

    def _connect(self, key: tuple[str, str, Lane], queue: list[Send], deadline: float) -> None:
        if self._dials.get(key) is not queue:
            return
        source, target, lane = self.stations[key[0]], self.stations[key[1]], key[2]
        answers = self.reaches(source, target) and not self.undialable[source.id, target.id]
        if answers and not target.running and not target.vanished:
            del self._dials[key]
            self._tell(source, LinkDown(target.id, lane, "refused", refused=True), 0.0)
        elif answers and target.running and not target.frozen and not source.frozen:
            if source.running or queue:
                self.establish(source, target, lane)
        elif self._clock.now < deadline:
            self._clock.after(self._dial_timeout / 3, self._connect, key, queue, deadline)
        else:
            del self._dials[key]
            self._tell(source, LinkDown(target.id, lane, "no answer"), 0.0)

    def establish(self, source: SimEndpoint, target: SimEndpoint, lane: Lane) -> Pipe:
        delay = (source.latency + target.latency) * self._rng.uniform(1.0, 1.5)
        there, back = Pipe(source, target, lane, delay), Pipe(target, source, lane, delay)
        there.back, back.back = back, there
        for pipe in (there, back):
            # One end may not have noticed yet that the last connection is gone.
            if (old := self._pipes[pipe.source.id].get((pipe.target.id, lane))) is not None:
                old.open = old.back.open = False
                self._tell(pipe.source, LinkDown(pipe.target.id, lane, "replaced"), 0.0)
            self._pipes[pipe.source.id][pipe.target.id, lane] = pipe
            card = pipe.target.card(pipe.target.id)
            assert card is not None
            self._tell(pipe.source, LinkUp(card, lane), 0.0)
            for send in self._dials.pop((pipe.source.id, pipe.target.id, lane), ()):
                self._write(pipe, send)
        if not source.running:
            self.stop(source, flush=True)
        return there

    def _shut(self, pipe: Pipe, flush: bool) -> None:
        """Close the source's end. The other end learns of that as it does of any message."""
        del self._pipes[pipe.source.id][pipe.target.id, pipe.lane]
        self.on_closed(pipe)
        pipe.back.open = False
        pipe.open = pipe.open and flush
        when = max(pipe.free_at if flush else 0.0, self._clock.now + pipe.delay)
        self._clock.at(when, self._arrive, pipe, None)

    def _greet(self, source: SimEndpoint, address: str) -> None:
        target = self.by_address.get(address)
        if target and target.running and not target.frozen and self.reaches(source, target):
            if (target.id, Lane.CONTROL) not in self._pipes[source.id] and target is not source:
                self.establish(source, target, Lane.CONTROL)
            card = target.card(target.id)
            assert card is not None
            self._tell(source, Greeted(address, card), 0.0)
        else:
            self._tell(source, GreetFailed(address, "no answer"), self._dial_timeout / 2)

    # Messages

    def _write(self, pipe: Pipe, send: Send) -> None:
        when = self._clock.now + pipe.delay
        if pipe.lane is _BULK and send.payload is not None:
            when = self._carry(pipe.source, pipe.target, send.payload) + pipe.delay
        if when < pipe.free_at:
            when = pipe.free_at
        pipe.free_at = when
        self._clock.at(when, self._arrive, pipe, send)

    def _carry(self, source: SimEndpoint, target: SimEndpoint, payload: Payload) -> float:
        """When the last byte is through. Flows share each link evenly, as with TCP."""
        now, size = self._clock.now, getattr(payload, "nbytes", 0)
        out = self._sending.setdefault(source.id, {})
        into = self._receiving.setdefault(target.id, {})
        start, out[target.id], into[source.id] = (
            max(now, out.get(target.id, 0.0)),
            math.inf,
            math.inf,
        )
        rate = min(
            source.bandwidth / sum(until > now for until in out.values()),
            target.bandwidth / sum(until > now for until in into.values()),
        )
        out[target.id] = into[source.id] = done = start + size / rate
        return done

    def _arrive(self, pipe: Pipe, send: Send | None) -> None:
        if pipe.held or (self.cuts and self._is_cut(pipe)):
            if not pipe.held:
                self._blocked[pipe] = None
            pipe.held.append(send)
        else:
            self._hand_over(pipe, send)

    def _release(self, pipe: Pipe) -> None:
        if self._is_cut(pipe):
            self._blocked[pipe] = None
            return
        while pipe.held:
            self._hand_over(pipe, pipe.held.popleft())

    def _hand_over(self, pipe: Pipe, send: Send | None) -> None:
        source, target = pipe.source, pipe.target
        if pipe.expired:
            return
        if send is None:
            if self._pipes[target.id].get((source.id, pipe.lane)) is pipe.back:
                del self._pipes[target.id][source.id, pipe.lane]
                down = LinkDown(source.id, pipe.lane, "closed")
                if source.address is None and target.address is None:
                    self.on_closed(pipe.back)
                    self._tell(target, down, 0.0)  # after the `DirectLinkDown`
                else:
                    target.handle(down)
        elif pipe.open:
            payload = send.payload.read() if type(send.payload) is LazyPayload else send.payload
            target.handle(Received(source.id, send.message, payload))

    def _relay(self, source: SimEndpoint, card: Member, send: Send) -> None:
        """Through a relay, a message may be lost without anyone being told."""
        target = self.stations[card.id]
        relays = [self.stations[relay] for relay in card.relays]
        relay = next((r for r in relays if r.running or r.vanished), None)
        if relay is None:
            self._tell(source, LinkDown(card.id, send.lane, "no relay"), source.latency)
        elif relay.running and not relay.frozen and self.reaches(source, relay):
            delay = source.latency + 2 * relay.latency + target.latency
            when = self._carry(source, target, send.payload) if send.payload else self._clock.now
            self._clock.at(when + delay, self._forward, source, relay, target, send)

    def _forward(
        self, source: SimEndpoint, relay: SimEndpoint, target: SimEndpoint, send: Send
    ) -> None:
        if self.reaches(relay, target):
            payload = send.payload.read() if type(send.payload) is LazyPayload else send.payload
            target.handle(Received(source.id, send.message, payload))

    def _tell(self, station: SimEndpoint, event: object, delay: float) -> None:
        self._clock.after(delay, station.handle, event)

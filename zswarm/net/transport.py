"""Carries out the network actions of `zswarm.wire.link`, and delivers the events."""

from __future__ import annotations

import atexit
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import zmq

from zswarm import system
from zswarm.errors import JoinError
from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.dealer import Dealer
from zswarm.net.dial import dialable
from zswarm.net.dial_back import DialBackService
from zswarm.net.hole_punch import HolePuncher
from zswarm.net.identity import Identity
from zswarm.net.idle_timer import IdleTimer
from zswarm.net.interfaces import InterfaceWatcher
from zswarm.net.link import Link
from zswarm.net.listener import Listener
from zswarm.net.port_mapping import PortMapping
from zswarm.net.reactor import Reactor
from zswarm.net.relay import Relay
from zswarm.net.resolve import Resolver
from zswarm.net.secret import Secret
from zswarm.net.shared_memory.channel import SHARE_FROM, SharedReader, SharedSender
from zswarm.net.shared_memory.segment import RetainedBytes
from zswarm.net.stream.joining import StreamJoiner
from zswarm.net.stream.stream import Stream
from zswarm.wire import greeting, limits
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed, Message, Payload
from zswarm.wire.codec import decode, encode
from zswarm.wire.frames import NO_PAYLOAD
from zswarm.wire.link import (
    AddressesChanged,
    Connect,
    Disconnect,
    Expel,
    FirstDialled,
    Lane,
    LinkDown,
    NetworkAction,
    NetworkEvent,
    PreparePunch,
    Punch,
    Received,
    RevocationFound,
    Send,
    TcpReport,
)
from zswarm.wire.member import Member, Revocation
from zswarm.wire.scattered import Scattered

DIAL_SECONDS = 5.0
IDLE_BUFFER_SECONDS = 1.0
_WAIT_SECONDS = 0.05  # short, so that Ctrl-C gets through on every system
_LINK_MESSAGE_START = greeting.MAGIC[:1]


class Transport:
    """One peer's whole network. `Engine` makes it before the reactor starts; it binds at once.

    Its methods are for the I/O thread unless they say otherwise. It calls back on that thread:
    `card` for our own card, `directory` for another peer's, `revoked` for the revoked members, and
    `deliver` with each event. The constructor raises `JoinError` if it cannot listen.
    """

    def __init__(
        self,
        reactor: Reactor,
        *,
        identity: Identity,
        listen: Address | None,
        announce: Address | None,
        secret: Secret | None,
        shared_memory: bool,
        peer_timeout: float,
        card: Callable[[], Member],
        directory: Callable[[str], Member | None],
        deliver: Callable[[NetworkEvent], None],
        port_mapping: bool = False,
        revoked: Callable[[], Mapping[str, Revocation]] = dict,
    ) -> None:
        self._awaits_first_dial = announce is None
        self._reactor = reactor
        self._listener: Listener | None = None
        self.port_mapping: PortMapping | None = None
        self._flush_until = 0.0
        zmq_context = zmq.Context()
        zmq_context.set(zmq.MAX_SOCKETS, min(int(zmq_context.get(zmq.SOCKET_LIMIT)), 16384))
        timeout = min(peer_timeout, DIAL_SECONDS)
        self._context = context = TransportContext(
            reactor,
            zmq_context,
            Resolver(reactor),
            identity,
            secret,
            timeout,
            card,
            deliver,
            revoked,
        )
        self._pool = pool = ConnectionPool(context, directory, self._on_message)
        self._chosen = pool.chosen
        self._relay = relay = Relay(context, pool)
        interval = min(max(peer_timeout / 10, 0.05), 1.0)
        self._interfaces = InterfaceWatcher(context, pool, interval)
        self._dial_back = dial_back = DialBackService(context, pool, self._interfaces)
        self._shared_sender = shared_sender = SharedSender(context, pool, shared_memory)
        self._shared_reader = shared_reader = SharedReader(context, pool, shared_memory)
        self._joiner = joiner = StreamJoiner(context, pool)
        self.hole_puncher = puncher = HolePuncher(context, pool, peer_timeout)
        buffers = context.buffers
        buffers.on_use = IdleTimer(context, IDLE_BUFFER_SECONDS, buffers.release).touch
        self._link_handlers: dict[type, Callable[[Link, Any, Payload], Received | None]] = {
            greeting.Revoked: self._on_revoked,
            greeting.DialRequest: pool.on_dial_request,
            greeting.Idle: pool.on_idle,
            greeting.IdleAnswer: pool.on_idle_answer,
            greeting.KeepAlive: puncher.on_keep_alive,
            greeting.AddConnections: joiner.on_add_connections,
            greeting.DialBack: dial_back.on_dial_back,
            greeting.DialledBack: dial_back.on_dialled_back,
            greeting.Forward: relay.on_forward,
            greeting.Forwarded: relay.on_forwarded,
            greeting.Taken: relay.on_taken,
            greeting.Unrelayed: relay.on_unrelayed,
            greeting.CatchUp: relay.on_catch_up,
            greeting.CaughtUp: relay.on_caught_up,
            greeting.SegmentOffer: shared_reader.on_offer,
            greeting.SegmentGone: shared_reader.on_gone,
            greeting.Stored: shared_reader.on_stored,
            greeting.SegmentAnswer: shared_sender.on_answer,
            greeting.Released: shared_sender.on_released,
        }
        _transports.add(self)
        reactor.at_exit(self._close_sockets)
        if listen is not None:
            try:
                self._listen(listen, announce)
                if port_mapping:
                    self._map_port()
            except BaseException as error:
                reactor.stop()
                if isinstance(error, zmq.ZMQError):
                    raise JoinError(f"cannot listen on {listen}: {error}.") from None
                raise

    @property
    def addresses(self) -> tuple[str, ...]:
        """Where others may reach this peer, best first. Empty for a client."""
        return self._interfaces.addresses

    def perform(self, action: NetworkAction) -> None:
        """Start an action. Its outcome is delivered later, never from within this call."""
        if type(action) is Send:
            self._send(action)
        elif isinstance(action, Connect):
            self._pool.reach(action.peer, action.lane, clients=False)
        elif isinstance(action, Disconnect):
            self._disconnect(action.peer)
        elif isinstance(action, Expel):
            self._pool.expel(action.revocation)
        elif isinstance(action, PreparePunch):
            self.hole_puncher.prepare(action)
        elif isinstance(action, Punch):
            self.hole_puncher.punch(action)
        else:
            assert not isinstance(action, Send)
            self._dial_back.greet(action)

    def reserve_shared(self, peers: Iterable[str], size: int) -> memoryview | None:
        """A buffer in shared memory for a payload, if one of `peers` is on this machine.

        Sending it to those peers then needs no copy. Fill it before the first send, and never write
        it afterwards.
        """
        if size < SHARE_FROM:
            return None
        return self._shared_sender.reserve_shared(map(self._chosen[Lane.BULK].get, peers), size)

    def may_keep(self, payload: Payload) -> bool:
        """Whether a received payload may be held until its round ends, in place of a copy."""
        return isinstance(payload, memoryview) and isinstance(payload.obj, RetainedBytes)

    def receive_into(self, destination: Callable[[Message, int], memoryview | None]) -> None:
        """Have large payloads written where they are wanted in the end, which saves a copy.

        `destination` is asked with a message and the size of its payload, before the payload has
        come. The view that it gives becomes the payload of the `Received` event. Until that event
        it holds unchecked bytes, and if the event never comes it may be written at any later time.
        """
        self._context.buffers.destination = destination

    def tcp_report(self, peer: str) -> TcpReport | None:
        """How our bulk data to this peer fares. None without a link, or if the system is silent."""
        link = self._chosen[Lane.BULK].get(peer)
        return link.report() if isinstance(link, Stream) else None

    def stay_warm(self, seconds: float) -> None:
        """Keep idle buffers for `seconds` from now, as a round is coming. Call from any thread."""
        self._context.warm_until = self._reactor.now() + seconds

    def stats(self) -> dict[str, int]:
        return {**dataclasses.asdict(self._context.counters), "connections": self._pool.count}

    def close(self, flush: float) -> None:
        """Give queued control messages up to `flush` seconds to get out, then stop the reactor."""
        reactor = self._reactor
        if reactor.forked:
            return
        if reactor.running:
            until = reactor.now() + flush
            reactor.call(lambda: self._leave(until))
            if reactor.on_thread():
                return
            while not reactor.wait(_WAIT_SECONDS):
                pass
        reactor.stop()
        if self.port_mapping is not None:
            self.port_mapping.wait_until_removed()

    def _send(self, action: Send) -> None:
        peer, lane, header, payload = (
            action.peer,
            action.lane,
            encode(action.message),
            action.payload,
        )
        if type(payload) is Scattered:
            payload = payload if lane is Lane.BULK else bytes(payload)
        elif payload is not None:
            payload = view.cast("B") if (view := memoryview(payload)).nbytes else b""
        size = NO_PAYLOAD if payload is None else len(payload)
        if size > limits.MAX_PAYLOAD_BYTES or len(header) > limits.MAX_HEADER_BYTES:
            self._context.emit(LinkDown(peer, lane, "a message was too large to send"))
        elif (link := self._chosen[lane].get(peer)) is not None:
            if size < SHARE_FROM or not self._shared_sender.send(link, header, action.payload):
                link.send(header, payload, size)
        elif self._pool.reach(peer, lane):
            self._pool.send(peer, lane, header, payload, size)
        else:
            flat = bytes(payload) if type(payload) is Scattered else payload
            self._relay.send(peer, lane, header, flat)

    def _listen(self, listen: Address, announce: Address | None) -> None:
        self._listener = Listener(
            self._context, listen, self._on_accepted, self._joiner.on_accepted
        )
        bound = self._listener.bound
        self._interfaces.listen(bound, announce)
        if announce is None and not bound.is_loopback:
            self._dial_back.port = bound.port

    def _map_port(self) -> None:
        """Wait for the router's answer, so that the first card has the mapped address."""
        assert self._listener is not None
        self.port_mapping = mapping = PortMapping(
            self._listener.bound, lambda at: self._reactor.call(lambda: self._on_mapped(at))
        )
        self._reactor.at_exit(mapping.stop)
        mapping.start()
        self._interfaces.set_mapped(mapping.address)

    def _on_mapped(self, address: Address | None) -> None:
        if self._interfaces.set_mapped(address):
            self._context.emit(AddressesChanged(self.addresses, moved=False))

    def _on_accepted(self, link: Link) -> None:
        if self._awaits_first_dial and not Address(link.host, 0).is_loopback:
            for address in dialable([link.address]):
                if not address.is_loopback:
                    self._awaits_first_dial = False
                    self._context.emit(FirstDialled(str(address)))
        self._pool.adopt(link)

    def _on_revoked(self, link: Link, message: greeting.Revoked, payload: Payload) -> None:
        self._context.emit(RevocationFound(message.revocation))

    def _on_message(self, link: Link, header: bytes, payload: memoryview | None) -> None:
        context = self._context
        counters = context.counters
        link.received += 1
        counters.messages_received += 1
        counters.bytes_received += len(header) + (0 if payload is None else len(payload))
        try:
            if header[:1] != _LINK_MESSAGE_START:
                event: Received | None = Received(link.peer, decode(header), payload)
            else:
                message = greeting.decode_link_message(header)
                if (handler := self._link_handlers.get(type(message))) is None:
                    raise Malformed(f"{type(message).__name__} after the greeting")
                event = handler(link, message, payload)
        except Malformed as error:
            context.malformed(link.peer, error)
            return
        # Queued events are older than this message: its link's `LinkUp` may be among them.
        if context.events:
            context.flush_events()
        if event is not None and not context.closing:
            context.deliver(event)
        # Release a payload in shared memory now. Left to the reactor's next turn, a busy socket
        # could put that off until the sender's segment is full.
        del event
        self._shared_reader.release()

    def _disconnect(self, peer: str) -> None:
        self._pool.disconnect(peer)
        self.hole_puncher.end(peer, "this peer has closed its connections to it")
        self._relay.forget(peer)
        events = self._context.events
        for event in [e for e in events if isinstance(e, LinkDown) and e.peer == peer]:
            events.remove(event)

    def _leave(self, until: float) -> None:
        """Stop the reactor once no control message waits for a dial, or at `until`."""
        self._context.closing = True
        self._flush_until = until
        waiting = any(pending.queue for pending in self._pool.pending[Lane.CONTROL].values())
        if waiting and self._reactor.now() < until:
            self._reactor.call_later(0.002, lambda: self._leave(until))
        else:
            self._reactor.stop()

    def _close_sockets(self) -> None:
        self._context.closing = True
        _transports.discard(self)
        linger = max(0.0, self._flush_until - self._reactor.now())
        try:
            self._dial_back.close()
            self._shared_sender.close()
            self._shared_reader.close()
            self._joiner.close()
            self.hole_puncher.close()
            self._context.buffers.release()
            self._pool.close(linger)
            if self._listener is not None:
                self._listener.close(linger)
            self._pool.count = 0
        finally:
            self._close_own_sockets()
            self._context.zmq_context.destroy(linger=0)

    def _close_own_sockets(self) -> None:
        for sock in list(self._context.own_sockets):
            self._context.close_socket(sock)

    def _disown_sockets(self) -> None:
        """In a forked child, let go of the parent's sockets without closing its connections."""
        self._close_own_sockets()
        links = (link for links in self._pool.links.values() for link in links)
        descriptors = [link.descriptor for link in links if isinstance(link, Dealer)]
        if (listener := self._listener) is not None:
            descriptors += (
                listener.listening,
                *(c.descriptor for c in listener.connections.values()),
            )
        for descriptor in filter(None, descriptors):
            descriptor.disown()


def _after_fork() -> None:
    """A child's copies of our sockets would keep the port and connections open after we end."""
    for transport in _transports:
        transport._disown_sockets()


@atexit.register
def _close_all() -> None:
    """ZeroMQ's threads outlive the interpreter, and would crash on the payloads that it frees."""
    for transport in list(_transports):
        transport.close(0)


_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
system.after_fork_in_child(_after_fork)

"""Targets for the frames of a stream, and for the link messages of relays and shared memory."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator
from typing import Any

import msgpack
import msgspec

from bench.fuzzing import Target
from zswarm import system
from zswarm.net.identity import Identity
from zswarm.net.link import Link
from zswarm.net.reactor import Reactor
from zswarm.net.session import Cipher, Envelopes
from zswarm.net.shared_memory.segment import Segment
from zswarm.net.stream.receiving import FrameReader, Reassembler
from zswarm.net.stream.sending import FrameWriter, Outbox
from zswarm.net.transport import Transport
from zswarm.wire import greeting, limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.codec import encode
from zswarm.wire.frames import NO_PAYLOAD, SMALLEST_PIECE, Shape
from zswarm.wire.link import Lane, NetworkEvent, Received, Send
from zswarm.wire.member import Member
from zswarm.wire.rpc import Credit

_KEY = bytes(32)
_UNWRITTEN = b"\xa5"
_US, *_OTHERS = (Identity() for _ in range(3))
_CREDIT = encode(Credit(1, 0))
_OWN_SEGMENT = "the fuzzer's segment"  # stands for its handle, which differs from run to run
_BAD_INPUT = (ValueError, TypeError, struct.error, msgpack.UnpackException)


def _frames(data: bytes) -> bool:
    """The input is [sealed, bytes a read, [[connection, head's fields, filler], ...]].

    Each frame gets a body of the length that its head promises, sealed by a peer that has the key.
    A filler that is bytes and no number goes on the wire as it is.
    """
    try:
        sealed, step, frames = msgpack.unpackb(data)
        wires = _lay_out(bool(sealed), frames)
        step = max(int(step), 512)
        honest = all(isinstance(filler, int) for _, _, filler in frames)
    except (*_BAD_INPUT, OverflowError):
        return False

    def allocate(size: int, header: bytes | None) -> memoryview:
        assert size <= limits.MAX_WIRE_PAYLOAD_BYTES
        return memoryview(bytearray(_UNWRITTEN * size))

    messages = Reassembler(allocate)
    readers = [FrameReader(messages, Cipher(_KEY) if sealed else None) for _ in wires]
    try:
        while busy := [i for i, wire in enumerate(wires) if wire and not readers[i].paused]:
            for index in busy:
                room, wire = readers[index].room(), wires[index]
                count = min(len(room), len(wire), step)
                assert count, "a reader that is not paused has no room"
                room[:count], wires[index] = wire[:count], wire[count:]
                readers[index].received(count)
                assert messages.held <= limits.MAX_REASSEMBLY_BYTES + 2 * limits.MAX_PAYLOAD_BYTES
                while (message := messages.pop()) is not None:
                    assert not honest or _UNWRITTEN not in bytes(message[1] or b""), "a hole"
                    for reader in readers:
                        if reader.paused:
                            reader.received(0)
    except Malformed:
        return False
    return not messages.held


def _lay_out(sealed: bool, frames: Any) -> list[memoryview]:
    wires = [bytearray(), bytearray()]
    writers = [FrameWriter(Cipher(_KEY) if sealed else None) for _ in wires]
    for connection, (*fields, index), filler in frames:
        wire, writer, shape = wires[connection % 2], writers[connection % 2], Shape(*fields)
        head = shape.head(index)
        if not isinstance(filler, int):
            wire += head + filler
            continue
        start, stop = shape.bounds(index) if index else (0, shape.header_bytes)
        body = bytes([filler % 100]) * min(max(stop - start, 0), 4 * SMALLEST_PIECE)
        if len(body) < stop - start and not sealed:  # the next head would count as its bytes
            wire += head
            break
        writer.load([(head, [memoryview(body)], len(body))])
        wire += b"".join(writer.pieces)
        writer.pieces.clear()
    return list(map(memoryview, wires))


def _frame_seeds() -> list[bytes]:
    outbox = Outbox(SMALLEST_PIECE)
    for size in (10_000, None, 0, 4096):
        outbox.add(_CREDIT, None if size is None else memoryview(bytes(size)))
    heads = [struct.unpack("<QIiII", head) for head, _, _ in outbox.take(10**6)]
    return [
        msgpack.packb([sealed, 3000, [[n % ways, head, n] for n, head in enumerate(heads)]])
        for sealed in (False, True)
        for ways in (1, 2)
    ]


class _FakeLink(Link):
    """A greeted link that sends into nothing."""

    def __init__(self, transport: Transport, identity: Identity, lane: Lane) -> None:
        super().__init__(transport._context, dialled=False)
        self.greeted(identity.sign(Member(identity.peer_id)))  # no address, so nothing is dialled
        self.lane = lane

    def send(self, header: bytes, payload: Payload = None, size: int = NO_PAYLOAD) -> None:
        assert size == (NO_PAYLOAD if payload is None else len(payload))
        assert len(header) <= limits.MAX_LINK_MESSAGE_BYTES

    def close(self, linger: float = 0.0) -> None:
        self.open = False


@contextlib.contextmanager
def _transport(events: list[NetworkEvent]) -> Iterator[tuple[Transport, list[Link]]]:
    """A transport that has no socket and whose reactor never runs, with links to two peers."""
    reactor = Reactor("fuzz", lambda error: None)
    transport = Transport(
        reactor,
        identity=_US,
        listen=None,
        announce=None,
        secret=None,
        shared_memory=True,
        peer_timeout=10.0,
        card=lambda: Member(_US.peer_id),
        directory=lambda peer: None,
        deliver=events.append,
    )
    try:
        links: list[Link] = [_FakeLink(transport, o, lane) for o in _OTHERS for lane in Lane]
        for link in links:
            transport._pool.adopt(link)
        yield transport, links
    finally:
        reactor.stop()


@functools.cache
def _segment() -> Segment:
    return Segment()


def _link_messages(kinds: tuple[type, ...], data: bytes) -> bool:
    """The input is [[link, message, payload], ...].

    In place of a message, None breaks the link, and a number sends it a payload of so many KiB.
    """
    try:
        steps = [(int(link) % 4, tree, payload) for link, tree, payload in msgpack.unpackb(data)]
    except (*_BAD_INPUT, OverflowError):
        return False
    events: list[NetworkEvent] = []
    with _transport(events) as (transport, links):
        for index, tree, payload in steps[:64]:
            link = links[index]
            if tree is None:
                link.fail("the fuzzer broke it")
            elif isinstance(tree, int):
                transport.perform(
                    Send(link.peer, Credit(0, 0), bytes(tree % 256 * 1024), link.lane)
                )
            elif link.open:
                try:
                    header = _checked_header(kinds, tree)
                except Malformed:
                    return False
                link.on_message(
                    link, header, memoryview(payload) if type(payload) is bytes else None
                )
            _check_relay_accounts(transport)
        for event in events:
            if isinstance(event, Received) and event.payload is not None:
                bytes(event.payload[-1:])  # a view beyond its mapping would crash here
                sealed_by_sender = event.message == Credit(1, 0) and event.payload == b"data"
                assert greeting.Stored in kinds or sealed_by_sender, "a forgery was delivered"
        for link in links:
            link.fail("the end")
        for lane in Lane:  # in place of the timers, which this reactor never runs
            for peer in list(transport._pool.pending[lane]):
                transport._pool._give_up(peer, lane, "it did not dial in time")
        assert transport._relay._held == 0
        assert not transport._shared_sender._readers and not transport._shared_reader._mapped
        return not transport.stats()["malformed"]


def _checked_header(kinds: tuple[type, ...], tree: Any) -> bytes:
    """Other kinds of message could dial, and another handle could name another process."""
    header = greeting.PREAMBLE + msgpack.packb(tree)
    message = greeting.decode_link_message(header)
    if not isinstance(message, kinds):
        raise Malformed("not of this target")
    if isinstance(message, greeting.SegmentOffer):
        ours = _segment().handle
        handle = ours if message.handle == _OWN_SEGMENT else ours[:-1] + message.handle[:8]
        return greeting.encode_link_message(msgspec.structs.replace(message, handle=handle))
    return header


def _check_relay_accounts(transport: Transport) -> None:
    relay = transport._relay
    held = [flow.held for flows in relay._flows for flow in flows.values()]
    assert sum(held) == relay._held <= limits.MAX_RELAY_TOTAL_BYTES
    assert all(0 <= size <= limits.MAX_RELAY_BYTES for size in held)


def _seed(*steps: tuple[int, object, bytes | None]) -> bytes:
    return msgspec.msgpack.encode(steps)


def _relay_seeds() -> list[bytes]:
    one, two = _OTHERS
    header, payload = Envelopes(two, _US.key).seal(1, Lane.BULK, _CREDIT, b"data")
    return [
        _seed(
            (1, greeting.Forward(two.peer_id, 1, b"sealed"), b"data"),
            (3, greeting.Taken(100), None),
            (3, None, None),
        ),
        _seed(
            (3, greeting.CatchUp(1), None),
            (1, greeting.Forwarded(two.key, 1, header), bytes(payload or b"")),
            (1, greeting.Unrelayed(two.peer_id, "gone"), None),
            (3, greeting.CaughtUp(), None),
            (2, greeting.Forward(one.peer_id, 2, b""), None),
        ),
        _seed((3, None, None), (1, greeting.Forward(two.peer_id, 1, b"sealed"), b"data")),
    ]


def _shared_seeds() -> list[bytes]:
    offer = greeting.SegmentOffer(_OWN_SEGMENT, system.network_namespace())
    answer = greeting.SegmentAnswer(True)
    return [
        _seed(
            (1, offer, None),
            (1, greeting.Stored(0, 4096, 70_000, _CREDIT), None),
            (1, greeting.SegmentGone(), None),
        ),
        _seed(
            *((link, step, None) for step in (answer, 100) for link in (1, 3)),
            (1, greeting.Released((0,)), None),
            (3, None, None),
            (1, 100, None),
        ),
    ]


_RELAY = (
    *(greeting.Forward, greeting.Forwarded, greeting.Taken, greeting.Unrelayed),
    *(greeting.CatchUp, greeting.CaughtUp, greeting.AddConnections),
)
_SHARED = (
    *(greeting.SegmentOffer, greeting.SegmentAnswer, greeting.SegmentGone),
    *(greeting.Stored, greeting.Released),
)

FRAMES = Target(_frames, _frame_seeds)
RELAY = Target(functools.partial(_link_messages, _RELAY), _relay_seeds)
SHARED = Target(functools.partial(_link_messages, _SHARED), _shared_seeds)

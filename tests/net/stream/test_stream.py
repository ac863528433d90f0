import errno
import random
import signal
import socket
import sys
import time

import pytest

from tests.waiting import until
from zswarm import system
from zswarm.net import connection_pool, transport
from zswarm.net.secret import generate_key
from zswarm.net.stream import handover
from zswarm.net.stream import stream as stream_module
from zswarm.wire import limits
from zswarm.wire.frames import Shape
from zswarm.wire.greeting import Proof
from zswarm.wire.link import Connect, Lane, LinkDown, LinkUp, Received, Send
from zswarm.wire.rpc import Credit
from zswarm.wire.scattered import Scattered

SECRETS = pytest.mark.parametrize("secret", [None, generate_key()], ids=["open", "secret"])


def stream_of(peer, other):
    return peer.run(lambda: peer.transport._chosen[Lane.BULK].get(other.id))


def own_sockets(peer):
    return len(peer.transport._context.own_sockets)


def connected(start, **options):
    dialler, listener = start(listen=None, **options), start(**options)
    dialler.perform(Connect(listener.id, Lane.BULK))
    listener.expect(LinkUp)
    return dialler, listener


def spread(sender, receiver, count):
    """Have the sender's stream behave as if its trials had led to so many connections."""
    stream = stream_of(sender, receiver)

    def grow():
        stream._count.wanted, stream._count._period = count, 1e9
        stream.on_shortage(stream, count)

    sender.run(grow)
    until(lambda: own_sockets(sender) == own_sockets(receiver) == len(stream.connections) == count)
    return stream


@pytest.fixture
def long_link_without_bbr(monkeypatch):
    monkeypatch.setattr(system, "use_bbr", lambda sock: False)
    monkeypatch.setattr(stream_module, "_LONG_ROUND_TRIP", 0.0)


@SECRETS
@pytest.mark.parametrize("from_dialler", [True, False])
def test_several_connections_keep_the_order(long_link_without_bbr, start, secret, from_dialler):
    sender, receiver = connected(start, secret=secret)[:: 1 if from_dialler else -1]
    stream = spread(sender, receiver, 5)
    rng = random.Random(0)
    payloads = [rng.randbytes(rng.choice([0, 100, 10**5, 10**6])) for _ in range(30)]
    for number, payload in enumerate(payloads):
        sender.send(receiver, number, payload, Lane.BULK)
    events = [receiver.expect(Received) for _ in payloads]
    assert [(e.message.value_id, e.payload) for e in events] == list(enumerate(payloads))
    assert all(system.tcp_info(c.socket).packets_sent > 20 for c in stream.connections)
    assert sender.stat("connections") == 1


def test_the_end_of_one_connection_breaks_the_stream_at_both_ends(long_link_without_bbr, start):
    a, b = connected(start)
    stream = spread(a, b, 3)
    a.run(lambda: stream.connections[2].socket.shutdown(2))
    assert a.expect(LinkDown).lane is b.expect(LinkDown).lane is Lane.BULK
    assert own_sockets(a) == own_sockets(b) == 0


def test_a_connection_joins_only_a_stream_of_its_own_dialler(long_link_without_bbr, start):
    owner, listener = connected(start)
    intruder = start(listen=None)
    intruder.send(listener, lane=Lane.BULK)
    listener.expect(Received)
    stream = stream_of(intruder, listener)
    stream.name = stream_of(owner, listener).name
    intruder.run(lambda: stream.on_shortage(stream, 2))
    intruder.expect(LinkDown)
    assert len(stream_of(listener, owner).connections) == 1


@SECRETS
def test_an_idle_stream_closes_unreported_with_all_its_sockets(start, monkeypatch, secret):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0.1)
    a, b = start(secret=secret), start(secret=secret)
    for number in range(2):
        a.send(b, number, bytes(10**5), Lane.BULK)
        assert b.numbers(1) == [number]
        until(lambda: own_sockets(a) == own_sockets(b) == 0)
    assert not a.seen(LinkDown) and not b.seen(LinkDown)


@pytest.mark.parametrize("stops_before", [handover.OVERSIZED, None], ids=["drop", "ticket"])
def test_a_handover_that_is_never_finished_frees_its_socket(start, monkeypatch, stops_before):
    monkeypatch.setattr(limits, "MAX_GREETING_SECONDS", 1.0)
    write = handover.Handover.write
    monkeypatch.setattr(
        handover.Handover,
        "write",
        lambda self, data: write(self, data) if not stops_before and len(data) < 32 else None,
    )
    a, b = start(), start()
    a.perform(Connect(b.id, Lane.BULK))
    a.expect(LinkDown)
    until(lambda: own_sockets(a) == own_sockets(b) == 0)
    assert not b.seen(LinkUp)


def test_bulk_cannot_stay_on_zeromq(start, raw):
    a = start()
    member = raw(a)
    member.hello(Lane.BULK)
    member.hear()
    member.tell(Proof(bytes(32)))
    until(lambda: a.stat("malformed") and not own_sockets(a))
    assert not a.seen(LinkUp)


@SECRETS
@pytest.mark.parametrize("path", ["stream", "control", "shared memory", "relay"])
def test_a_scattered_payload_arrives_whole_by_every_path(start, secret, path):
    options = {"secret": secret, "shared_memory": path == "shared memory"}
    relay = start(**options)
    a = start(listen=None, **options)
    b = start(listen=None, relays=[relay], **options) if path == "relay" else start(**options)
    b.send(relay)
    relay.expect(Received)
    parts = [random.Random(n).randbytes(1 + n % 700) for n in range(3000)]
    lane = Lane.CONTROL if path == "control" else Lane.BULK

    def arrives_as_meant():
        a.send(b, 0, Scattered(list(map(memoryview, parts))), lane)
        assert b.expect(Received).payload == b"".join(parts)
        return bool(a.stat("shared_bytes_sent")) == options["shared_memory"]

    until(arrives_as_meant)


def test_buffers_are_reused_but_never_while_held_and_freed_when_idle(start, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_BUFFER_SECONDS", 0.05)
    a, b = connected(start)
    b.transport.stay_warm(600)
    buffers = b.transport._context.buffers
    a.send(b, 0, b"k" * 2**20, Lane.BULK)
    kept = b.expect(Received).payload
    for number in range(20):
        a.send(b, number, bytes(2**20), Lane.BULK)
        b.expect(Received)
    assert kept == b"k" * 2**20
    until(lambda: 1 <= sum(map(len, buffers._pool._spare.copy().values())) <= 3)
    b.transport.stay_warm(0)
    until(lambda: not buffers._pool._spare)


def test_a_failed_write_breaks_a_stream_whose_connection_lives_on(start, monkeypatch):
    def refuse(sock, pieces):
        raise OSError(errno.ENOBUFS, "No buffer space available")

    a, b = connected(start)
    monkeypatch.setattr(system, "send_pieces", refuse)
    a.send(b, 0, bytes(10**5), Lane.BULK)
    assert a.expect(LinkDown).lane is b.expect(LinkDown).lane is Lane.BULK


def test_a_stream_that_waits_for_a_message_that_never_comes_breaks(start, monkeypatch):
    a, b = connected(start)
    monkeypatch.setattr(limits, "MAX_REASSEMBLY_BYTES", 10**4)
    monkeypatch.setattr(limits, "MAX_GREETING_SECONDS", 0.2)
    stream = stream_of(a, b)

    def skip_a_message_and_hang_up():
        stream.connections[0].socket.send(Shape(1, 1, 10**5, 4096).head(0))
        stream.fail("a connection that held the first message has ended")

    a.run(skip_a_message_and_hang_up)
    assert b.expect(LinkDown).lane is Lane.BULK
    assert own_sockets(b) == 0


def test_a_stream_that_waits_for_a_slower_connection_goes_on(
    long_link_without_bbr, start, monkeypatch
):
    a, b = connected(start)
    stream = spread(a, b, 2)
    monkeypatch.setattr(limits, "MAX_REASSEMBLY_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_GREETING_SECONDS", 0.1)
    receiving = stream_of(b, a)

    def hold_back_two_messages():
        for number in range(2):
            a.transport.perform(Send(b.id, Credit(number, 0), None, Lane.BULK))
        return [head + body[0] for head, body, _ in stream.outbox.take(10**4)]

    first, second = a.run(hold_back_two_messages)
    stream.connections[1].socket.send(second)
    until(lambda: any(connection.paused for connection in receiving.connections))
    time.sleep(0.2)
    stream.connections[0].socket.send(first)
    assert b.numbers(2) == [0, 1]
    time.sleep(0.2)
    assert receiving.open


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere ZeroMQ sets an option on the socket")
def test_writing_to_an_ended_connection_raises_no_signal():
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append("SIGPIPE"))
    try:
        ours, theirs = socket.socketpair()
        theirs.close()
        with ours, pytest.raises(BrokenPipeError):
            system.send_pieces(ours, [memoryview(b"late")])
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals

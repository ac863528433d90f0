import contextlib
import random
import socket

import pytest
import zmq
from msgspec.structs import replace

from tests.net.peers import PATIENCE
from tests.waiting import until
from zswarm.net.secret import generate_key
from zswarm.wire import greeting, limits
from zswarm.wire.address import parse_address
from zswarm.wire.codec import encode
from zswarm.wire.greeting import PREAMBLE, Proof, Reject, encode_link_message
from zswarm.wire.link import LinkDown, LinkUp, Received
from zswarm.wire.rpc import Credit

KEY = generate_key()
MESSAGE = encode(Credit(7, 0))


def connect(peer):
    address = parse_address(peer.address, argument="address")
    return socket.create_connection((address.host, address.port), PATIENCE)


def read_to_the_end(sock):
    with sock:
        while sock.recv(4096):
            pass


def test_a_message_before_the_greeting_is_dropped(start, raw):
    a = start()
    raw(a).socket.send(MESSAGE)
    until(lambda: a.stat("malformed") == 1)
    assert not a.seen(Received)


def test_a_copied_card_proves_nothing(start, raw):
    a, b = start(), start()
    impostor = raw(a, routing_id=b.id.encode())
    impostor.hello(card=b.card)
    impostor.prove()
    impostor.socket.send(MESSAGE)
    until(lambda: a.stat("malformed"))
    assert not a.seen(LinkUp | Received)


def test_an_altered_card_is_dropped(start, raw):
    a = start()
    dialler = raw(a)
    dialler.hello(card=replace(dialler.card, name="altered"))
    until(lambda: a.stat("malformed"))
    assert not dialler.socket.poll(0)


def test_a_recorded_greeting_cannot_be_replayed(start, raw):
    a = start()
    first, second = raw(a).greet(), raw(a)
    a.expect(LinkUp)
    second.socket.send(first.said)
    second.tell(Proof(first.session.proof))
    until(lambda: a.stat("malformed"))
    assert not a.seen(LinkUp)


def test_the_public_key_of_the_swarm_admits_nobody(start, raw):
    a = start(secret=KEY)
    raw(a, secret=KEY, client_keys=zmq.curve_keypair()).hello()
    until(lambda: a.stat("denied"))
    assert a.stat("messages_sent") == 0


@pytest.mark.parametrize("fault", ["not sealed", "repeated", "payload added", "payload changed"])
def test_with_a_secret_only_the_greeted_peer_can_speak_on_its_link(start, raw, fault):
    a = start(secret=KEY)
    member = raw(a, secret=KEY).greet()
    first, _ = member.session.sending.seal(MESSAGE, None)
    second, payload = member.session.sending.seal(MESSAGE, b"data" if "changed" in fault else None)
    member.socket.send(first)
    frames = {
        "not sealed": [MESSAGE],
        "repeated": [first],
        "payload added": [second, bytes(16)],
        "payload changed": [second, bytes(payload or b"")[::-1]],
    }
    member.socket.send_multipart(frames[fault])
    assert "altered" in a.expect(LinkDown).reason
    assert len(a.seen(Received)) == 1


def test_100000_junk_messages_are_counted_and_the_link_lives_on(start, raw):
    a, rng = start(), random.Random(0)
    member = raw(a).greet()
    kinds = [
        lambda: [b"\xc1" + rng.randbytes(rng.randrange(40))],
        lambda: [MESSAGE[: rng.randrange(len(MESSAGE))], b"payload"],
        lambda: [PREAMBLE + rng.randbytes(rng.randrange(20))],
        lambda: [MESSAGE, b"one", b"too many"],
        lambda: [member.said],
        lambda: [encode_link_message(greeting.IdleAnswer(True))],
        lambda: [encode_link_message(greeting.DialledBack(()))],
        lambda: [encode_link_message(greeting.Released((1,)))],
    ]
    junk = [rng.choice(kinds)() for _ in range(1000)]
    for frames in junk * 100:
        member.socket.send_multipart(frames)
    member.socket.send(MESSAGE)
    assert a.numbers(1) == [7]
    assert a.stat("malformed") == 100_000
    assert not a.seen(LinkDown)


def test_an_oversized_frame_ends_the_connection(start, raw):
    a = start()
    member = raw(a).greet()
    member.socket.send_multipart([MESSAGE, bytes(limits.MAX_PAYLOAD_BYTES + 1000)])
    assert a.expect(LinkDown).peer == member.id
    assert not a.seen(Received)


@pytest.mark.parametrize("secret", [None, KEY], ids=["open", "secret"])
def test_bytes_that_are_not_zeromq_do_no_harm(start, secret):
    a, b, rng = start(secret=secret), start(secret=secret), random.Random(0)
    for opening in (b"GET / HTTP/1.1\r\n\r\n", b"\x01\0\x03\0hi", b"\xff" + bytes(8) + b"\x7f\1\5"):
        for _ in range(10):
            with connect(a) as sock:
                sock.sendall(opening + rng.randbytes(300))
                with contextlib.suppress(OSError):  # it may have hung up on us already
                    sock.shutdown(socket.SHUT_WR)
                    read_to_the_end(sock)
    b.send(a, 1)
    assert a.numbers(1) == [1]


def test_a_connection_that_never_finishes_its_greeting_expires(start, raw, monkeypatch):
    a = start()
    monkeypatch.setattr(limits, "MAX_GREETING_SECONDS", 0.2)
    listener = a.transport._listener
    with a.frozen():
        dawdler = raw(a)
        monitor = dawdler.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        dawdler.hello()
    assert monitor.poll(PATIENCE * 1000)
    dawdler.socket.disable_monitor()
    until(lambda: not listener.connections and not listener._links)


def test_too_many_ungreeted_connections_push_out_the_oldest(start, monkeypatch):
    a, b = start(), start()
    monkeypatch.setattr(limits, "MAX_UNGREETED", 4)
    idlers = [connect(a) for _ in range(10)]
    for sock in idlers[:6]:
        read_to_the_end(sock)
    assert a.stat("throttled") == 6
    b.send(a, 1)
    assert a.numbers(1) == [1]
    for sock in idlers:
        sock.close()


def test_greetings_are_rate_limited(start, raw, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GREETINGS_PER_SECOND", 0)
    dialler = raw(start())
    dialler.hello()
    answer = dialler.hear()
    assert isinstance(answer, Reject)
    assert "too many greetings" in answer.reason

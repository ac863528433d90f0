import pytest
from msgspec.structs import replace

from tests.waiting import until
from zswarm.net import connection_pool
from zswarm.net.identity import Identity
from zswarm.net.secret import generate_key
from zswarm.net.session import Envelopes
from zswarm.wire import limits
from zswarm.wire.codec import encode
from zswarm.wire.greeting import Forwarded
from zswarm.wire.link import Connect, Lane, LinkDown, LinkUp, Received
from zswarm.wire.rpc import Credit


def client(start, *relays, **options):
    peer = start(listen=None, relays=relays, **options)
    for relay in relays:
        peer.perform(Connect(relay.id, Lane.CONTROL))
        while relay.expect(LinkUp).member.id != peer.id:
            pass
    return peer


@pytest.mark.parametrize("secret", [None, generate_key()], ids=["open", "secret"])
def test_clients_exchange_more_than_a_relay_holds_at_once(start, monkeypatch, secret):
    monkeypatch.setattr(limits, "MAX_RELAY_BYTES", 8 * 2**20)
    relay = start(secret=secret)
    a, b = (client(start, relay, secret=secret) for _ in range(2))
    for batch in range(0, 24, 3):
        for number in range(batch, batch + 3):
            a.send(b, number, bytes([number]) * 2**20, Lane.BULK)
        for number in range(batch, batch + 3):
            event = b.expect(Received)
            assert (event.peer, event.message.value_id) == (a.id, number)
            assert event.payload.tobytes() == bytes([number]) * 2**20
        b.send(a, batch)
        assert a.expect(Received) == Received(b.id, Credit(batch, 0))
    assert relay.stat("relayed_bytes") > 24 * 2**20
    assert not relay.seen(Received)


def test_a_client_answers_a_stranger_through_the_relay_that_it_came_by(start):
    relay = start()
    a, b = client(start, relay), client(start, relay, directory={relay.id: relay.card})
    a.directory[b.id] = b.card
    a.send(b, 1, b"")
    assert b.expect(Received).payload == b""
    b.send(a, 2)
    assert a.numbers(1) == [2]


def test_a_relay_holds_a_message_until_its_client_connects(start):
    relay = start()
    a = start(listen=None, relays=[relay])
    relay.send(a, 1)
    a.perform(Connect(relay.id, Lane.CONTROL))
    assert a.numbers(1) == [1]


def test_a_client_without_a_relay_is_reported(start):
    a, b = start(), start(listen=None)
    a.send(b)
    assert "no relay" in a.expect(LinkDown).reason


@pytest.mark.parametrize("dying", ["sender", "target"])
def test_the_end_of_one_client_reaches_the_other(start, dying):
    relay = start()
    a, b = client(start, relay), client(start, relay)
    a.send(b)
    b.expect(Received)
    dead, alive = (a, b) if dying == "sender" else (b, a)
    dead.close()
    down = alive.expect(LinkDown)
    assert (down.peer, down.refused) == (dead.id, False)


def test_the_next_relay_takes_over_from_a_dead_one(start):
    first, second = start(), start()
    a, b = start(), client(start, first, second)
    a.send(b, 1)
    assert b.numbers(1) == [1]
    first.close()
    assert {a.expect(LinkDown).peer for _ in range(2)} == {first.id, b.id}
    a.send(b, 2)
    assert b.numbers(1) == [2]


def test_a_relay_refuses_more_than_it_may_hold(start, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RELAY_BYTES", 3 * 2**20)
    relay = start()
    a, b = client(start, relay), client(start, relay)
    with b.frozen():
        for _ in range(6):
            a.send(b, 0, bytes(2**20), Lane.BULK)
        assert "queue is full" in a.expect(LinkDown).reason
    assert relay.stat("relayed_bytes") <= 3 * 2**20


def test_a_relay_can_neither_read_nor_forge_nor_alter_nor_replay(start, raw):
    a, sender = start(), Identity()
    relay = raw(a).greet()
    envelopes = Envelopes(sender, a.identity.key)
    header, sealed = envelopes.seal(5, Lane.CONTROL, encode(Credit(1, 0)), b"data")
    true, payload = Forwarded(sender.key, 5, header), bytes(sealed)
    assert b"data" not in payload
    relay.tell(replace(true, key=Identity().key), payload)
    relay.tell(replace(true, key=bytes(64)), payload)
    relay.tell(replace(true, number=6), payload)
    relay.tell(true, payload[::-1])
    relay.tell(true)
    relay.tell(true, payload)
    relay.tell(true, payload)
    until(lambda: a.stat("malformed") == 6)
    assert a.seen(Received) == [Received(sender.peer_id, Credit(1, 0), b"data")]


def test_a_client_keeps_only_its_idle_link_to_its_relay(start, monkeypatch):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0.1)
    relay, other = start(), start()
    a = client(start, relay)
    a.send(other)
    other.expect(Received)
    until(lambda: other.stat("connections") == 0)
    assert relay.stat("connections") == 1


def test_a_new_direct_link_does_not_overtake_relayed_messages(start):
    relay = start()
    a, b = start(), client(start, relay)
    a.send(b, 0)
    assert b.numbers(1) == [0]
    with relay.frozen():
        a.send(b, 1)
        b.send(a)
        a.expect(Received)
        a.send(b, 2)
    assert b.numbers(2) == [1, 2]
    with relay.frozen():
        a.send(b, 3)
        assert b.numbers(1) == [3]

"""The network's part of a direct link between clients, on loopback."""

import socket

import pytest
from msgspec.structs import replace

from tests.net.peers import PATIENCE
from zswarm import system
from zswarm.net import descriptor_budget
from zswarm.wire.address import parse_address
from zswarm.wire.link import (
    Connect,
    DirectLinkDown,
    DirectLinkUp,
    Disconnect,
    Lane,
    LinkUp,
    PreparePunch,
    Punch,
    PunchPrepared,
    Received,
)

SECRET = "k" * 64


@pytest.fixture
def prepared(start):
    """A relay, two clients, and the port that each has prepared for the other."""

    def prepare(**options):
        relay = start(secret=SECRET)
        clients = [start(listen=None, relays=[relay], secret=SECRET, **options) for _ in range(2)]
        for client, other in (clients, clients[::-1]):
            client.perform(Connect(relay.id, Lane.CONTROL))
            client.expect(LinkUp)
            client.perform(PreparePunch(other.id, 1))
        return relay, clients, [client.expect(PunchPrepared).port for client in clients]

    return prepare


def link(clients, ports):
    for index, client in enumerate(clients):
        client.perform(Punch(clients[1 - index].id, ports[1 - index], offerer=not index))
    for client in clients:
        client.expect(DirectLinkUp)


def test_bulk_takes_the_link_and_goes_back_to_the_relay_when_it_ends(prepared):
    relay, (a, b), ports = prepared()
    link([a, b], ports)
    a.send(b, 1, bytes(100_000), Lane.BULK)
    assert len(b.expect(Received).payload) == 100_000
    assert relay.stat("relayed_bytes") == 0
    b.perform(Disconnect(a.id))
    assert a.expect(DirectLinkDown).attempt == b.expect(DirectLinkDown).attempt == 1
    a.send(b, 2, bytes(100_000), Lane.BULK)
    assert b.numbers(1) == [2]
    assert relay.stat("relayed_bytes") > 100_000


def test_a_connection_without_the_proof_gets_nothing_and_spoils_nothing(prepared):
    _, (a, b), ports = prepared()
    a.perform(Punch(b.id, replace(ports[1], inner="tcp://x:1"), offerer=True))
    at = parse_address(ports[0].outer, argument="port")
    b.perform(Disconnect(a.id))
    with socket.create_connection((at.host, at.port), PATIENCE) as stranger:
        stranger.sendall(bytes(32))
        assert stranger.recv(1) == b""
    assert not a.seen(DirectLinkUp) and not a.seen(DirectLinkDown)


def test_keys_from_another_attempt_make_no_link(prepared):
    _, (a, b), ports = prepared(peer_timeout=2.0)
    a.perform(Punch(b.id, ports[1], offerer=True))
    b.perform(Punch(a.id, replace(ports[0], nonce=bytes(16)), offerer=False))
    for client in (a, b):
        client.expect(DirectLinkDown)
        assert not client.seen(DirectLinkUp)


@pytest.mark.parametrize("address", ["", "nonsense", "tcp://a.name:1", "tcp://[::1]:1"])
def test_an_unusable_address_ends_the_attempt(prepared, address):
    _, (a, b), ports = prepared()
    a.perform(Punch(b.id, replace(ports[1], inner=address, outer=address), offerer=True))
    assert "no address" in a.expect(DirectLinkDown).reason


def test_a_silent_link_is_given_up(prepared):
    _, (a, b), ports = prepared(peer_timeout=3.0)
    link([a, b], ports)
    with b.frozen():
        assert "fell silent" in a.expect(DirectLinkDown).reason


def test_without_a_listener_an_attempt_fails_at_once(start):
    alone = start(listen=None)
    alone.perform(PreparePunch("other", 7))
    assert "no connection to a listener" in alone.expect(DirectLinkDown).reason


def test_attempts_leave_the_last_descriptors_to_other_connections(prepared, monkeypatch):
    _, (a, b), _ = prepared()
    free = descriptor_budget.TO_DIAL + 8
    monkeypatch.setattr(system, "has_free_descriptors", lambda needed: needed <= free)
    a.perform(PreparePunch(b.id, 2))
    replaced, refused = a.expect(DirectLinkDown), a.expect(DirectLinkDown)
    assert (replaced.attempt, refused.attempt) == (1, 2)
    assert "file descriptors" in refused.reason

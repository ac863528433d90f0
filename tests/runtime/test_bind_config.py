"""These only choose addresses. No socket is opened."""

import pytest

from zswarm import ConfigError
from zswarm.runtime.bind_config import choose_bind_config
from zswarm.wire.address import parse_addresses


def site(peers="", listen=None, announce=None):
    peers = parse_addresses(peers, argument="initial_peers")
    return choose_bind_config(peers, listen, announce, client=False, remote_allowed=True)


@pytest.mark.parametrize(
    ("given", "host", "port", "dial_back"),
    [
        ({}, "127.0.0.1", 0, False),
        ({"listen": " ", "announce": ""}, "127.0.0.1", 0, False),
        ({"peers": "[::1]:7000"}, "::1", 0, False),
        ({"peers": "198.51.100.1:7000"}, "0.0.0.0", 0, True),
        ({"peers": "[2001:db8::1]:7000"}, "::", 0, True),
        ({"announce": "198.51.100.1:9000"}, "0.0.0.0", 9000, True),
    ],
)
def test_a_peer_listens_where_its_initial_peers_can_reach_it(given, host, port, dial_back):
    siting = site(**given)
    assert (siting.listen.host, siting.listen.port, siting.dial_back) == (host, port, dial_back)


@pytest.mark.parametrize(("remote_allowed", "host"), [(True, "0.0.0.0"), (False, "127.0.0.1")])
def test_this_machines_own_name_does_not_hide_a_peer_from_others(monkeypatch, remote_allowed, host):
    monkeypatch.setattr("zswarm.net.resolve.resolve", lambda name: ["127.0.1.1"])
    peers = parse_addresses("lab-a:7000", argument="initial_peers")
    assert (
        choose_bind_config(
            peers, None, None, client=False, remote_allowed=remote_allowed
        ).listen.host
        == host
    )


def test_each_local_rank_takes_the_next_port(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    siting = site(listen="0.0.0.0:7000", announce="198.51.100.1:9000")
    assert (siting.listen.port, siting.announce.port) == (7003, 9003)
    assert site().listen.port == 0
    with pytest.raises(ConfigError, match="local rank 3"):
        site(listen="127.0.0.1:65534")

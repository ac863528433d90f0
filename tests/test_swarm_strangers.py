import contextlib
import socket
import struct

import pytest

from bench.netlab import Lab
from zswarm import Swarm

SECRET = "a passphrase for tests"


def test_a_huge_handshake_is_cut_off_long_before_it_would_expire():
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(20, b"\0") + bytes(32)
    with Swarm(secret=SECRET) as swarm:
        port = int(swarm.address.rpartition(":")[2])
        stranger = socket.create_connection(("127.0.0.1", port), timeout=5)
        with stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(greeting + b"\x06" + struct.pack(">Q", 2**24) + bytes(2**20))
            while stranger.recv(4096):
                pass
        assert swarm.stats()["malformed"] == 1
        with Swarm(swarm.address, secret=SECRET) as member:
            assert len(member.peers()) == 1


@pytest.mark.netns
def test_a_peer_that_joined_through_loopback_is_reached_from_another_machine(stack):
    lab = stack.enter_context(Lab())
    here, there = lab.host(), lab.host()
    with here.entered():
        stack.enter_context(Swarm(listen=":7000", secret=SECRET))
        local = stack.enter_context(Swarm("127.0.0.1:7000", secret=SECRET))
    with there.entered():
        remote = stack.enter_context(Swarm(f"{here.address}:7000", secret=SECRET))
    assert local.address.startswith("tcp://127.")
    local.on("echo", lambda sender, value: value)
    remote.on("echo", lambda sender, value: value)
    local.wait_for_peers(2)
    assert local.request(remote.peer_id, "echo", 1) == 1
    assert remote.request(local.peer_id, "echo", bytes(10**6)) == bytes(10**6)

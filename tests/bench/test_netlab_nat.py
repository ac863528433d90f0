"""The lab's kinds of NAT router, seen through plain sockets."""

import errno
import select
import shutil
import socket
import time

import pytest

from bench.netlab import Lab, LabError
from tests.waiting import PATIENCE

pytestmark = pytest.mark.netns
needs_conntrack = pytest.mark.skipif(not shutil.which("conntrack"), reason="needs conntrack")

PORT, OWN_PORT = 7000, 40000


@pytest.fixture
def lab(stack):
    return stack.enter_context(Lab())


@pytest.fixture
def dial(stack):
    """Begin to connect from a host's `OWN_PORT`, without waiting."""

    def dial(host, address):
        with host.entered():
            sock = stack.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("", OWN_PORT))
        sock.setblocking(False)
        assert sock.connect_ex(address) == errno.EINPROGRESS
        sock.settimeout(PATIENCE)
        return sock

    return dial


@pytest.fixture
def meet(lab, stack, dial):
    """Connect a host to a new public server. Returns both ends, the host's first."""

    def meet(host):
        public = lab.host()
        with public.entered():
            server = stack.enter_context(socket.create_server(("", PORT)))
        server.settimeout(PATIENCE)
        near = dial(host, (public.address, PORT))
        far = stack.enter_context(server.accept()[0])
        far.settimeout(PATIENCE)
        return near, far

    return meet


def outcome(sock, seconds=PATIENCE):
    """0 once connected, the number of the error, or None if it is still trying."""
    if not select.select([], [sock], [], seconds)[1]:
        return None
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def assert_carries(one, other):
    for sender, receiver in ((one, other), (other, one)):
        sender.sendall(b"x")
        assert receiver.recv(1) == b"x"


@pytest.mark.parametrize(("kind", "kept"), [("drop", True), ("reset", True), ("random", False)])
def test_only_a_randomising_router_changes_the_port(lab, meet, kind, kept):
    host = lab.host(lab.nat(kind))
    seen = {meet(host)[1].getpeername() for _ in range(2)}
    assert (seen == {(host.router.address, OWN_PORT)}) == kept


def test_a_simultaneous_open_passes_two_routers_that_keep_ports(lab, meet, dial):
    a, b = lab.host(lab.nat()), lab.host(lab.nat())
    outer_a, outer_b = (meet(host)[1].getpeername() for host in (a, b))
    at_a = dial(a, outer_b)
    # This SYN is dropped at the other router, where it must not use up the port.
    assert outcome(at_a, 0.2) is None
    at_b = dial(b, outer_a)
    assert (outcome(at_a), outcome(at_b)) == (0, 0)
    assert_carries(at_a, at_b)


def test_a_simultaneous_open_does_not_pass_a_randomising_router(lab, meet, dial):
    a, b = lab.host(lab.nat()), lab.host(lab.nat("random"))
    outer_a, outer_b = (meet(host)[1].getpeername() for host in (a, b))
    at_a, at_b = dial(a, outer_b), dial(b, outer_a)
    assert (outcome(at_a, 1.5), outcome(at_b, 0)) == (None, None)  # past the second SYN


def test_resetting_routers_refuse_an_early_syn_and_pass_two_that_cross(lab, dial):
    a, b = (lab.host(lab.nat("reset", rate=100, delay=0.25)) for _ in range(2))
    outer_a, outer_b = ((host.router.address, OWN_PORT) for host in (a, b))
    # To another port: TCP may repeat this SYN, and the copy would reset the connection below.
    with dial(a, (b.router.address, PORT)) as early:
        assert outcome(early) == errno.ECONNREFUSED
    at_a, at_b = dial(a, outer_b), dial(b, outer_a)
    assert (outcome(at_a), outcome(at_b)) == (0, 0)


@needs_conntrack
def test_an_expired_mapping_silences_its_connection_and_new_ones_work(lab, meet):
    host = lab.host(lab.nat())
    near, far = meet(host)
    assert_carries(near, far)
    host.expire_mappings()
    near.sendall(b"x")
    far.sendall(b"x")
    assert select.select([near, far], [], [], 1.0)[0] == []  # past several retransmissions
    assert_carries(*meet(host))


@needs_conntrack
def test_a_resetting_router_ends_a_connection_whose_mapping_has_expired(lab, meet):
    host = lab.host(lab.nat("reset"))
    near, far = meet(host)
    assert_carries(near, far)
    host.expire_mappings()
    far.sendall(b"x")
    with pytest.raises(ConnectionResetError):
        far.recv(1)


def test_a_host_behind_a_shaped_router_is_held_back_and_counted(lab, meet):
    host, size = lab.host(lab.nat(rate=10, delay=0.02)), 100_000
    near, far = meet(host)
    assert near.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"cubic")
    start = time.monotonic()
    near.sendall(bytes(size))
    assert len(far.makefile("rb").read(size)) == size
    assert time.monotonic() - start >= 0.08
    for counted in (host.traffic(), host.router.traffic()):
        assert counted.sent > size > counted.received


def test_mistakes_are_named(lab):
    with pytest.raises(LabError, match="not 'cone'"):
        lab.nat("cone")
    with pytest.raises(LabError, match="not behind NAT"):
        lab.host().expire_mappings()

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.netlab import Lab
from tests.waiting import until

pytestmark = pytest.mark.netns

PORT = 7000


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


def listen(host):
    with host.entered():
        server = socket.create_server(("", PORT))
    server.settimeout(10)
    return server


def dial(host, address, port=PORT, timeout=10):
    with host.entered():
        return socket.create_connection((address, port), timeout)


def datagram_socket(host):
    with host.entered():
        sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("", PORT))
    sock.settimeout(10)
    return sock


def namespaces(prefix):
    return list(Path("/run/netns").glob(f"{prefix}-*"))


def test_a_shaped_link_holds_back_and_counts_the_bytes(lab):
    sender, receiver, size = lab.host(), lab.host(rate=10, delay=0.02), 100_000
    with listen(receiver) as server:
        start = time.monotonic()
        with dial(sender, receiver.address) as near, server.accept()[0] as far:
            connected = time.monotonic()
            near.sendall(bytes(size))
            assert len(far.makefile("rb").read(size)) == size
    assert connected - start >= 0.04
    assert time.monotonic() - connected >= 0.06
    assert receiver.traffic().received > size > receiver.traffic().sent


def test_nat_hides_a_host_until_a_port_is_forwarded(lab):
    home = lab.nat()
    public, private = lab.host(), lab.host(home)
    with listen(public) as server, dial(private, public.address):
        connection, (seen_as, _) = server.accept()
        connection.close()
    assert seen_as == home.router.address != private.address
    with listen(private):
        for address in (private.address, home.router.address):
            with pytest.raises(TimeoutError):
                dial(public, address, timeout=0.2)
        assert home.forward(9000, private, PORT) == f"{home.router.address}:9000"
        dial(public, home.router.address, 9000).close()


def test_a_one_way_cut_drops_one_direction_until_healed(lab):
    a, b = lab.host(), lab.host()
    with datagram_socket(a) as at_a, datagram_socket(b) as at_b:
        lab.cut(a, b, one_way=True)
        at_b.sendto(b"back", (a.address, PORT))
        assert at_a.recv(10) == b"back"
        at_a.sendto(b"lost", (b.address, PORT))
        lab.heal()
        at_a.sendto(b"healed", (b.address, PORT))
        assert at_b.recv(10) == b"healed"


def test_an_isolated_host_is_out_of_reach_until_healed(lab):
    a, b = lab.host(), lab.host()
    with listen(b):
        lab.isolate(b)
        with pytest.raises(TimeoutError):
            dial(a, b.address, timeout=0.2)
        lab.heal()
        dial(a, b.address).close()


def test_a_second_interface_reaches_a_second_network(lab):
    lan = lab.network()
    both, neighbour = lab.host(), lab.host(lan)
    address = both.attach(lan)
    with listen(both):
        dial(neighbour, address).close()
    assert address in both.run(["ip", "address", "show", "eth1"]).stdout


def test_closing_ends_processes_and_removes_namespaces():
    with Lab() as lab:
        process = lab.host().popen(["sleep", "60"])
        assert namespaces(lab.prefix)
    assert process.returncode == -9
    assert not namespaces(lab.prefix)


def test_namespaces_go_when_their_owner_is_killed(pytestconfig):
    script = "from bench.netlab import Lab; lab = Lab(); print(lab.prefix, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=pytestconfig.rootpath,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as owner:
        prefix = owner.stdout.readline().strip()
        assert namespaces(prefix)
        owner.kill()
    until(lambda: not namespaces(prefix), every=0.01)

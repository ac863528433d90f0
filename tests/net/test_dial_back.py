import contextlib
import http.server
import socket
import threading

import pytest
import zmq

from bench import netlab
from zswarm.net import dial_back
from zswarm.net.resolve import is_local
from zswarm.net.secret import generate_key
from zswarm.wire import limits
from zswarm.wire.address import Address, parse_address
from zswarm.wire.greeting import MAGIC, PREAMBLE, DialBack, DialledBack
from zswarm.wire.link import FirstDialled, Greet, Greeted, GreetFailed, LinkUp, Received

KEY, OTHER_KEY = generate_key(), generate_key()


def greet(peer, address, dial_back=False):
    peer.perform(Greet(address, dial_back))
    return peer.expect(Greeted | GreetFailed)


@pytest.fixture
def names(monkeypatch):
    """A resolver that knows only these names, and blocks on 'slow' until the test ends."""
    known, ended = {"lab": "127.0.0.1", "far": "192.0.2.1", "void": "0.0.0.0"}, threading.Event()

    def look_up(host, *args, **options):
        if host == "slow":
            ended.wait()
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known[host], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    yield
    ended.set()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "lab"])
def test_a_greeted_connection_goes_on_as_a_link(start, names, host):
    a, b = start(directory={}, listen=None), start(directory={})
    typed = b.address.replace("127.0.0.1", host)
    assert greet(a, typed) == Greeted(typed, b.card)
    b.expect(LinkUp)
    b.send(a, 1)
    assert a.numbers(1) == [1]
    assert not b.seen(FirstDialled)


def test_a_peer_that_greets_itself_gets_its_own_card_and_no_link(start):
    a = start()
    assert greet(a, a.address, dial_back=True) == Greeted(a.address, a.card)
    assert not a.seen(LinkUp)


def test_a_refused_port_is_no_denial(start, refusing):
    failed = greet(start(secret=KEY), refusing)
    assert "refused" in failed.reason
    assert not failed.denied


@pytest.mark.parametrize("host", ["typo", "void", "slow"])
def test_an_unknown_name_is_named(start, names, host):
    assert f"'{host}' was not found" in greet(start(peer_timeout=0.3), f"{host}:7000").reason


def test_only_names_of_loopback_are_local(names):
    hosts = ["localhost", "lab", "::1", "far", "typo", "0.0.0.0"]
    assert [host for host in hosts if is_local(Address(host, 1))] == hosts[:3]


def test_a_port_that_accepts_and_stays_silent_is_named(start, silent):
    failed = greet(start(secret=KEY, peer_timeout=1), silent)
    assert "stayed silent" in failed.reason
    assert not failed.denied


@pytest.mark.parametrize("secret", [None, KEY], ids=["open", "secret"])
def test_a_web_server_is_not_a_zswarm_port(start, secret):
    class Quiet(http.server.BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Quiet) as server:
        server.handle_error = lambda *args: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        failed = greet(start(secret=secret), f"127.0.0.1:{server.server_port}")
        server.shutdown()
    assert "not a zswarm port" in failed.reason
    assert not failed.denied


def test_a_port_that_hangs_up_is_not_taken_for_a_wrong_secret(start):
    a = start(secret=KEY)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.01)
        a.perform(Greet(f"127.0.0.1:{server.getsockname()[1]}"))
        while not a.seen(GreetFailed):
            with contextlib.suppress(TimeoutError):
                server.accept()[0].close()
    failed = a.expect(GreetFailed)
    assert "closed it" in failed.reason
    assert not failed.denied


def test_a_listener_of_another_version_is_named(start):
    a = start()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as future:
        a.perform(Greet(f"127.0.0.1:{future.bind_to_random_port('tcp://127.0.0.1')}"))
        route, hello = future.recv_multipart()
        assert hello.startswith(PREAMBLE)
        future.send_multipart([route, MAGIC + b"\0\x09 anything"])
        assert "protocol version 9, and this peer version 2" in a.expect(GreetFailed).reason


def test_a_dialler_of_another_version_is_told_ours(start, raw):
    future = raw(start())
    future.socket.send(MAGIC + b"\0\x09 anything")
    assert future.socket.recv().startswith(PREAMBLE)


@pytest.mark.parametrize(
    ("ours", "theirs", "hint"),
    [
        (KEY, OTHER_KEY, "wrong secret"),
        (None, KEY, "this peer has none"),
        (KEY, None, "that swarm has none"),
    ],
    ids=["wrong", "only there", "only here"],
)
def test_secrets_that_differ_are_a_denial(start, ours, theirs, hint):
    a, b = start(secret=ours), start(secret=theirs)
    failed = greet(a, b.address)
    assert failed.denied
    assert hint in failed.reason
    assert not b.seen(LinkUp | Received)


@pytest.mark.parametrize("secret", [None, KEY], ids=["open", "secret"])
def test_a_dial_back_confirms_our_address_and_leaves_no_link(start, secret):
    a, b = start(secret=secret), start(secret=secret)
    assert greet(a, b.address, dial_back=True).reachable == (a.address,)
    assert a.stat("connections") == b.stat("connections") == 1


@pytest.mark.parametrize("there", ["refusing", "silent", "another peer"])
def test_a_dial_back_says_why_an_announced_address_fails(start, request, monkeypatch, there):
    monkeypatch.setattr(dial_back, "DIAL_BACK_SECONDS", 1.0)
    wrong = start().address if there == "another peer" else request.getfixturevalue(there)
    a = start(announce=parse_address(wrong, argument="announce"))
    greeted = greet(a, start().address, dial_back=True)
    assert greeted.reachable == ()
    assert greeted.problem.startswith(wrong)
    assert there.replace("ing", "ed") in greeted.problem


def test_dial_backs_are_rate_limited(start, raw, monkeypatch, refusing):
    monkeypatch.setattr(limits, "MAX_DIAL_BACKS_PER_SECOND", 0)
    a = start()
    asker = raw(a).greet()
    asker.tell(DialBack((refusing,), None))
    assert asker.hear() == DialledBack(None)
    assert a.stat("dials") == 0


@pytest.mark.netns
def test_peers_on_all_interfaces_learn_where_they_can_be_reached(start):
    with netlab.Lab() as lab:
        first, second, hidden = lab.host(), lab.host(), lab.host(lab.nat())
        peers = []
        for host, port in ((first, 7000), (first, 7001), (second, 7000), (hidden, 7000)):
            with host.entered():
                peers.append(start(listen=Address("0.0.0.0", port), secret=KEY))
        a, beside, far, behind_nat = peers
        assert a.transport.addresses == (f"tcp://{first.address}:7000",)
        assert greet(beside, "127.0.0.1:7000", True).reachable[0] == f"tcp://{first.address}:7001"
        assert not a.seen(FirstDialled)
        assert greet(far, a.address, True).reachable == (f"tcp://{second.address}:7000",)
        assert a.expect(FirstDialled).address == a.address
        greeted = greet(behind_nat, a.address, True)
        assert greeted.reachable == ()
        assert f"{hidden.address}:7000: no answer" in greeted.problem
        for peer in peers:
            peer.close()

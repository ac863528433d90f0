import contextlib
import gc
import os
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.waiting import until
from zswarm.errors import JoinError
from zswarm.net import connection_pool
from zswarm.net.secret import generate_key
from zswarm.wire import limits
from zswarm.wire.address import Address, parse_address
from zswarm.wire.codec import decode
from zswarm.wire.link import Connect, Disconnect, Greet, Lane, LinkDown, LinkUp, Received, Send
from zswarm.wire.rpc import Credit

KEY = generate_key()
either_way = pytest.mark.parametrize("secret", [None, KEY], ids=["open", "secret"])


def linked(dialler, listener, lane=Lane.CONTROL):
    dialler.perform(Connect(listener.id, lane))
    assert dialler.expect(LinkUp) == LinkUp(listener.card, lane)
    assert listener.expect(LinkUp) == LinkUp(dialler.card, lane)


def burst(sender, receiver, count):
    sender.perform(*(Send(receiver.id, Credit(number, 0)) for number in range(count)))


def address_of(peer):
    return parse_address(peer.address, argument="listen")


@either_way
def test_messages_arrive_in_order_over_one_connection_used_both_ways(start, secret):
    a, b = start(secret=secret), start(secret=secret)
    burst(a, b, 3000)
    assert b.numbers(3000) == list(range(3000))
    burst(b, a, 3000)
    assert a.numbers(3000) == list(range(3000))
    assert a.stat("connections") == b.stat("connections") == 1
    assert a.stat("bytes_received") > 3000 * 8


@either_way
@pytest.mark.parametrize("size", [0, 8, 5000, 8192, 8200, 2**16, limits.MAX_PAYLOAD_BYTES])
def test_payloads_arrive_intact_and_aligned(start, secret, size):
    a, b = start(secret=secret), start(secret=secret)
    payload = np.arange(size // 4, dtype=np.int32)
    for sender, receiver in ((a, b), (b, a)):
        sender.send(receiver, 1, payload, Lane.BULK)
        event = receiver.expect(Received)
        arrived = np.frombuffer(event.payload, np.int32)
        assert event.peer == sender.id
        assert np.array_equal(arrived, payload)
        assert not size or arrived.ctypes.data % 8 == 0


def test_peers_that_dial_each_other_at_once_lose_nothing(start):
    for _ in range(10):
        a, b = start(), start()
        with a.frozen(), b.frozen():
            a.reactor.call(lambda a=a, b=b: a.transport.perform(Connect(b.id, Lane.CONTROL)))
            b.reactor.call(lambda a=a, b=b: b.transport.perform(Connect(a.id, Lane.CONTROL)))
        for number in range(30):
            a.send(b, number)
            b.send(a, number)
        assert a.numbers(30) == b.numbers(30) == list(range(30))
        assert not a.seen(LinkDown) + b.seen(LinkDown)


@pytest.mark.parametrize("leaver", ["dialler", "listener"])
def test_last_words_arrive_before_the_link_goes_down(start, leaver):
    a, b = start(), start()
    linked(a, b)
    leaving, staying = (a, b) if leaver == "dialler" else (b, a)
    with staying.frozen():
        burst(leaving, staying, 200)
        leaving.close(flush=10)
    assert staying.expect(LinkDown).peer == leaving.id
    assert [event.message.value_id for event in staying.passed] == list(range(200))


def test_close_lets_a_dial_in_progress_finish(start):
    a, b = start(), start()
    a.send(b, 7)
    a.close(flush=10)
    assert b.numbers(1) == [7]


def test_close_gives_up_on_a_dial_that_hangs(start, silent):
    a, b = start(), start()
    b.publish(address=silent)
    a.send(b)
    a.close(flush=0.05)
    assert not a.reactor.running


def test_close_does_not_wait_for_bulk_that_nobody_reads(start):
    a, deaf = start(), start()
    deaf.send(a, lane=Lane.BULK)
    a.expect(Received)
    with deaf.frozen():
        for _ in range(16):
            a.send(deaf, 0, bytes(2**22), Lane.BULK)
        closing = threading.Thread(target=a.close, args=(600,), daemon=True)
        closing.start()
        until(lambda: not closing.is_alive())


def test_a_dead_peer_is_refused_where_it_was_reached(start):
    a, b = start(listen=None), start()
    linked(a, b)
    b.close()
    assert not a.expect(LinkDown).refused
    a.send(b)
    down = a.expect(LinkDown)
    assert down.refused
    assert b.address in down.reason


def test_a_refusal_proves_nothing_where_the_peer_was_never_reached(start, refusing):
    client, local, b = start(listen=None), start(), start()
    b.publish(address=refusing)
    client.send(b)
    local.send(b)
    assert not client.expect(LinkDown).refused
    assert local.expect(LinkDown).refused


def test_a_successor_on_the_same_port_gets_nothing_meant_for_the_dead(start):
    a, b = start(), start()
    linked(a, b)
    b.close()
    successor = start(listen=address_of(b))
    a.expect(LinkDown)
    a.send(b)
    down = a.expect(LinkDown)
    assert down.refused
    assert "another peer" in down.reason
    assert not successor.seen(Received | LinkUp)


def test_a_silent_peer_fails_the_dial_without_a_refusal(start, silent):
    a, b = start(peer_timeout=0.3), start()
    b.publish(address=silent)
    a.send(b)
    down = a.expect(LinkDown)
    assert not down.refused
    assert "0.3 s" in down.reason


def test_alternates_are_tried_when_the_address_fails(start, silent, refusing):
    a, b = start(), start()
    b.publish(address=silent, alternates=("junk", "tcp://0.0.0.0:1", refusing, b.address))
    a.send(b, 3)
    assert b.numbers(1) == [3]


def test_a_greeted_peer_is_redialled_where_it_was_reached(start, refusing):
    a, b = start(directory={}), start()
    b.publish(address=refusing)
    a.perform(Greet(b.address))
    a.expect(LinkUp)
    a.send(b, 4, b"x", Lane.BULK)
    assert b.numbers(1) == [4]


@pytest.mark.parametrize("claims", ["nothing", "refusing", "silent"])
def test_a_peer_that_cannot_be_dialled_is_asked_to_dial(start, request, claims):
    # The announced name keeps `a` from taking a refusal on loopback as proof of death.
    a, b = start(announce=Address("lab.invalid", 1)), start(listen=None)
    a.publish(address=f"tcp://127.0.0.1:{a.transport._listener.bound.port}")
    b.publish(address=None if claims == "nothing" else request.getfixturevalue(claims))
    linked(b, a)
    a.send(b, 5, b"x", Lane.BULK)
    assert b.numbers(1) == [5]


def test_a_failure_is_never_delivered_from_inside_perform(start):
    a = start()
    send = Send("nobody", Credit(0, 0))
    assert a.run(lambda: (a.transport.perform(send), a.events.empty())[1])
    assert a.expect(LinkDown) == LinkDown("nobody", Lane.CONTROL, "its address is not known")


@pytest.mark.parametrize("closer", ["dialler", "listener"])
def test_disconnect_is_reported_on_the_other_side_only(start, closer):
    a, b = start(), start()
    linked(a, b)
    linked(a, b, Lane.BULK)
    here, there = (a, b) if closer == "dialler" else (b, a)
    here.perform(Disconnect(there.id))
    assert {there.expect(LinkDown).lane for _ in Lane} == set(Lane)
    there.send(here, 1)
    assert here.numbers(1) == [1]
    assert not here.seen(LinkDown)


def test_disconnect_frees_what_was_queued(start):
    a, deaf = start(), start()
    deaf.send(a, lane=Lane.BULK)
    a.expect(Received)
    freed = threading.Event()
    payload = np.zeros(2**22, np.uint8)
    weakref.finalize(payload, freed.set)
    with deaf.frozen():
        for _ in range(16):
            a.send(deaf, 0, payload, Lane.BULK)
        del payload
        assert not freed.is_set()
        a.perform(Disconnect(deaf.id))
        until(freed.is_set)


def test_a_peer_that_reads_nothing_loses_its_link(start, raw, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_MESSAGES", 8)
    a = start()
    deaf = raw(a, rcvhwm=1).greet()
    a.expect(LinkUp)
    a.perform(*[Send(deaf.id, Credit(0, 0), bytes(2**20))] * 100)
    assert "stopped reading" in a.expect(LinkDown).reason


def test_the_queue_of_a_dial_is_bounded(start, silent, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_BYTES", 100)
    a, b = start(), start()
    b.publish(address=silent)
    a.send(b, 0, bytes(200))
    assert "too many messages" in a.expect(LinkDown).reason


def test_a_link_that_its_dialler_has_lost_is_replaced(start, raw, monkeypatch):
    monkeypatch.setattr(connection_pool, "_CROSSING_SECONDS", 0)
    a = start()
    old, new = raw(a).greet(), raw(a)
    a.expect(LinkUp)
    new.identity, new.card = old.identity, old.card
    new.hello(expected=a.id)
    new.prove()
    assert a.expect(LinkDown).peer == old.id
    a.send(old, 2)
    assert decode(new.socket.recv()) == Credit(2, 0)


@either_way
def test_idle_links_close_unreported_and_lose_nothing(start, monkeypatch, secret):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0.004)
    a, b = start(secret=secret), start(secret=secret)
    pause = threading.Event()
    for number in range(100):
        (a if number % 2 else b).send(b if number % 2 else a, number)
        pause.wait(number % 10 / 1000)  # so that sends meet every stage of a close
    assert sorted(a.numbers(50) + b.numbers(50)) == list(range(100))
    until(lambda: a.stat("connections") == b.stat("connections") == 0)
    assert not a.seen(LinkDown) + b.seen(LinkDown)
    assert a.stat("malformed") == b.stat("malformed") == 0


def test_a_crash_closes_the_sockets(start):
    a, b = start(), start()
    linked(a, b)
    b.reactor.call(lambda: 1 / 0)
    assert a.expect(LinkDown).peer == b.id
    until(lambda: b.crashes)
    assert isinstance(b.crashes.pop(), ZeroDivisionError)


def test_a_busy_port_is_named(start):
    taken = address_of(start())
    with pytest.raises(JoinError, match=f"port {taken.port} is in use"):
        start(listen=taken)


def test_works_over_ipv6(start):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    a, b = start(), start(listen=Address("::1", 0))
    assert b.address.startswith("tcp://[::1]:")
    linked(a, b)


def test_64_peers_in_one_process_leave_nothing_behind(start):
    def resources():
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    before = resources()
    peers = [start() for _ in range(64)]
    for index, peer in enumerate(peers):
        peer.send(peers[index - 1], index)
    assert [peer.numbers(1)[0] for peer in peers] == [*range(1, 64), 0]
    for peer in peers:
        peer.close(flush=1)
    until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


@pytest.mark.parametrize("spare", range(4))
def test_running_out_of_descriptors_fails_only_the_dial(start, spare):
    resource = pytest.importorskip("resource")
    a, b = start(), start()
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    hoard = []
    gc.collect()
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, allowed[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(hoard.pop())
        with b.frozen():
            a.send(b)
            down = a.expect(LinkDown)
    finally:
        for fd in hoard:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, allowed)
    assert "ulimit -n" in down.reason
    a.send(b, 1)
    assert b.numbers(1) == [1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_closes_our_sockets_nor_keeps_them_open(start):
    a, b = start(), start()
    linked(a, b)
    a.send(b, lane=Lane.BULK)
    b.expect(Received)
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            a.close(flush=1)
            b.close(flush=1)
            theirs.send(b"!")
            theirs.recv(1)
        finally:
            os._exit(0)
    with ours:
        theirs.close()
        assert ours.recv(1) == b"!"
        a.send(b, 1)
        a.send(b, 1, lane=Lane.BULK)
        assert b.numbers(2) == [1, 1]
        b.close()
        assert {a.expect(LinkDown).lane for _ in Lane} == set(Lane)
        start(listen=address_of(b))
    os.waitpid(child, 0)


NEVER_CLOSES = """
from tests.net.peers import Peer
from zswarm.wire.link import Lane

directory = {}
a, b = Peer(directory), Peer(directory)
for _ in range(50):
    a.send(b, 0, bytes(2**22), Lane.BULK)
b.numbers(1)
"""


def test_a_process_may_exit_with_payloads_in_flight():
    command, root = [sys.executable, "-c", NEVER_CLOSES], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")

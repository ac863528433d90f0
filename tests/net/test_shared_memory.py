import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench import netlab
from tests.waiting import until
from zswarm import segments, system
from zswarm.net.shared_memory import channel, segment
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.codec import encode
from zswarm.wire.greeting import SegmentAnswer, SegmentOffer, Stored
from zswarm.wire.link import Disconnect, Lane, LinkDown, LinkUp, Received, Send
from zswarm.wire.rpc import Credit

pytestmark = pytest.mark.skipif(not segments.shareable(), reason="needs memfd")
MIB = 2**20


def chunk(value, size=MIB):
    return np.full(size, value, np.uint8)


def carry(sender, receiver, payload):
    sender.send(receiver, 0, payload, Lane.BULK)
    return np.frombuffer(receiver.expect(Received).payload, np.uint8)


def settle(a, b):
    """Go there and back, so that each has read all that the other had to say."""
    for sender, receiver in ((a, b), (b, a), (a, b), (b, a)):
        carry(sender, receiver, b"")


def mapped():
    """The inodes of the segments that this process maps."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:zswarm-" in line}


def borrow(sender, receiver, value):
    room = sender.run(lambda: sender.transport.reserve_shared([receiver.id], MIB))
    if room is not None:
        room[:] = chunk(value)
    return room


@pytest.fixture
def pair(start):
    a, b = start(shared_memory=True), start(shared_memory=True)
    settle(a, b)
    return a, b


@pytest.fixture
def one_slot(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEGMENT_BYTES", MIB)
    monkeypatch.setattr(segment, "RETAINED_BYTES", MIB)
    monkeypatch.setattr(channel, "IDLE_SECONDS", 600)


def test_large_payloads_go_through_memory_aligned_and_in_order(pair):
    a, b = pair
    sizes = [2**16 + 1, 100, 4 * MIB, 2**16, 5000, MIB + 3]
    a.perform(
        *(Send(b.id, Credit(n, 0), chunk(n, n_bytes), Lane.BULK) for n, n_bytes in enumerate(sizes))
    )
    for number, size in enumerate(sizes):
        event = b.expect(Received)
        arrived = np.frombuffer(event.payload, np.uint8)
        assert event.message.value_id == number
        assert np.array_equal(arrived, chunk(number, size))
        assert arrived.ctypes.data % 16 == 0
    large = sum(size for size in sizes if size >= 2**16)
    assert a.stat("shared_bytes_sent") == b.stat("shared_bytes_received") == large


def test_a_slot_is_reused_only_after_the_last_view_of_it_dies(one_slot, pair):
    a, b = pair
    view = carry(a, b, chunk(1))[100:200]
    settle(a, b)
    assert (carry(a, b, chunk(2)) == 2).all()
    assert (view == 1).all()
    assert a.stat("shared_bytes_sent") == MIB
    del view
    settle(a, b)
    assert (carry(a, b, chunk(3)) == 3).all()
    assert a.stat("shared_bytes_sent") == 2 * MIB


def test_a_payload_for_several_peers_takes_one_slot_until_all_release_it(one_slot, pair, start):
    (a, b), c = pair, start(shared_memory=True)
    settle(a, c)
    payload = chunk(1)
    a.perform(*(Send(peer.id, Credit(0, 0), payload, Lane.BULK) for peer in (b, c)))
    kept = c.expect(Received).payload
    assert b.expect(Received).payload == kept
    assert a.stat("shared_bytes_sent") == 2 * MIB
    settle(a, b)
    payload[:] = 2
    assert (carry(a, b, payload) == 2).all()
    assert kept == chunk(1).data


@pytest.mark.parametrize("ending", ["disconnect", "close"])
def test_a_dropped_reader_keeps_its_bytes(one_slot, pair, start, ending):
    (a, b), c = pair, start(shared_memory=True)
    settle(a, c)
    kept = carry(a, b, chunk(1))
    if ending == "close":
        a.close()
    else:
        a.perform(Disconnect(b.id))
        assert (carry(a, c, chunk(2)) == 2).all()
        assert a.stat("shared_bytes_sent") == 2 * MIB
    assert (kept == 1).all()


@pytest.mark.parametrize("last", ["borrower", "reader"])
def test_borrowed_room_is_lent_again_only_when_nobody_can_read_it(one_slot, pair, last):
    a, b = pair
    views = {"borrower": borrow(a, b, 1)}
    views["reader"] = carry(a, b, views["borrower"])
    assert a.stat("shared_bytes_sent") == MIB
    view = np.frombuffer(views[last][100:200], np.uint8)
    views.clear()
    settle(a, b)
    assert borrow(a, b, 2) is None
    assert (carry(a, b, chunk(2)) == 2).all()
    assert (view == 1).all()
    del view
    settle(a, b)
    assert (carry(a, b, borrow(a, b, 3)) == 3).all()


def test_a_reader_may_keep_only_what_was_made_in_borrowed_room(pair):
    a, b = pair
    for payload, lasts in ((borrow(a, b, 1), True), (chunk(1), False)):
        a.send(b, 0, payload, Lane.BULK)
        assert b.transport.may_keep(b.expect(Received).payload) is lasts


def test_a_part_of_borrowed_room_arrives_as_that_part(pair):
    a, b = pair
    room = borrow(a, b, 1)
    room[MIB // 2 :] = chunk(2, MIB // 2)
    assert np.array_equal(carry(a, b, room[MIB // 2 :]), chunk(2, MIB // 2))


@pytest.mark.parametrize("ending", ["disconnect", "close"])
def test_a_dropped_reader_keeps_what_was_made_in_borrowed_room(one_slot, pair, start, ending):
    (a, b), c = pair, start(shared_memory=True)
    settle(a, c)
    kept, unsent = carry(a, b, borrow(a, b, 1)), None
    if ending == "close":
        a.close()
    else:
        a.perform(Disconnect(b.id))
        unsent = borrow(a, c, 2)
        assert unsent is not None
        a.close()
    assert (kept == 1).all()
    assert unsent is None or unsent == chunk(2).data


def test_no_room_is_lent_for_a_peer_that_cannot_read_it(start):
    a, b = start(shared_memory=True), start(shared_memory=False)
    settle(a, b)
    assert borrow(a, b, 1) is None


def test_memory_outlasts_idleness_while_a_round_is_expected(start, monkeypatch):
    monkeypatch.setattr(channel, "IDLE_SECONDS", 0.01)
    a, b = start(shared_memory=True), start(shared_memory=True)
    a.transport.stay_warm(600)
    settle(a, b)
    sharing = a.transport._shared_sender
    for _ in range(3):
        timer = a.run(lambda: sharing._idle._timer)
        until(lambda timer=timer: timer.fn is None)
    assert sharing._segment is not None
    a.transport.stay_warm(0)
    until(lambda: sharing._segment is None)


def test_idle_memory_is_freed_and_comes_back_on_demand(start, monkeypatch):
    monkeypatch.setattr(channel, "IDLE_SECONDS", 0.02)
    before = mapped()
    a, b = start(shared_memory=True), start(shared_memory=True)
    settle(a, b)
    for value in (1, 2):
        kept = carry(a, b, chunk(value))
        until(lambda: a.transport._shared_sender._segment is None)
        assert (kept == value).all()
        assert mapped() - before
        del kept
        until(lambda: mapped() <= before)
    assert a.stat("shared_bytes_sent") == 2 * MIB


@pytest.mark.parametrize("obstacle", ["sender", "receiver", "no memfd", "out of reach"])
def test_falls_back_to_tcp(start, monkeypatch, obstacle):
    if obstacle == "no memfd":
        monkeypatch.delattr(os, "memfd_create")
    if obstacle == "out of reach":
        monkeypatch.setattr(channel, "open_segment", lambda handle: None)
    a, b = start(shared_memory=obstacle != "sender"), start(shared_memory=obstacle != "receiver")
    settle(a, b)
    assert (carry(a, b, chunk(1)) == 1).all()
    assert a.stat("shared_bytes_sent") == a.stat("malformed") == b.stat("malformed") == 0


@pytest.mark.netns
def test_peers_in_different_network_namespaces_stay_on_tcp(start):
    with netlab.Lab() as lab:
        peers = []
        for host in (lab.host(), lab.host()):
            with host.entered():
                peers.append(start(listen=Address(host.address, 0), shared_memory=True))
        settle(*peers)
        assert (carry(*peers, chunk(1)) == 1).all()
        assert peers[0].stat("shared_bytes_sent") == 0


def test_a_segment_that_could_shrink_is_refused(start, raw):
    a = start(shared_memory=True)
    member = raw(a).greet()
    fd, handle = segments.create_segment(MIB)
    member.tell(SegmentOffer(handle, system.network_namespace()))
    assert member.hear() == SegmentAnswer(False)
    os.close(fd)
    member.tell(Stored(0, 0, MIB, encode(Credit(0, 0))))
    assert "shared memory" in a.expect(LinkDown).reason


def test_a_payload_outside_the_segment_is_dropped(start, raw):
    a, shared = start(shared_memory=True), channel.Segment()
    member = raw(a).greet()
    a.expect(LinkUp)
    member.tell(SegmentOffer(shared.handle, system.network_namespace()))
    assert member.hear() == SegmentAnswer(True)
    shared.close()
    member.tell(
        Stored(0, limits.MAX_SEGMENT_BYTES + segment.RETAINED_BYTES - 16, 17, encode(Credit(0, 0)))
    )
    until(lambda: a.stat("malformed"))
    assert not a.seen(Received)


SENDER = """
import sys
from tests.net.peers import Peer
from zswarm.wire.link import Greet, Greeted, Lane, Received

peer = Peer({}, shared_memory=True)
peer.perform(Greet(sys.argv[1]))
other = peer.expect(Greeted).member
while True:
    peer.send(other, 0, b"x" * 2**20, Lane.BULK)
    peer.expect(Received)
"""


def test_a_killed_sender_leaves_only_the_payloads_still_in_use(start):
    before, a = mapped(), start(shared_memory=True)
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", SENDER, a.address], cwd=root) as process:
        try:
            event = a.expect(Received)
            while not a.stat("shared_bytes_received"):
                a.perform(Send(event.peer, Credit(0, 0), None, Lane.BULK))
                event = a.expect(Received)
        finally:
            process.kill()
    assert {a.expect(LinkDown).lane for _ in Lane} == set(Lane)
    assert event.payload == b"x" * MIB
    assert mapped() - before
    del event
    until(lambda: mapped() <= before)

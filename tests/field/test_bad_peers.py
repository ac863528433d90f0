import contextlib
import random
import socket

import pytest

from tests.field.cast import agreed_round, average, begin_steps
from tests.field.nonsense import Nonsense
from tests.waiting import until
from zswarm import AuthError, Swarm
from zswarm.wire.frames import NO_PAYLOAD
from zswarm.wire.link import Lane

SECRET = "k" * 64
MIB = 2**20


def send_frames(swarm, peer, frames):
    pool = swarm.engine.transport._pool

    def send(_):
        for index, (header, payload) in enumerate(frames):
            lane, size = Lane(index % 2), NO_PAYLOAD if payload is None else len(payload)
            assert pool.reach(peer, lane)
            pool.send(peer, lane, header, payload, size)

    swarm.engine.query(send)


def assert_flat(process, before):
    memory, threads, descriptors = process.call("usage")
    assert memory < before[0] + 8 * MIB
    assert threads <= before[1] + 4
    assert descriptors <= before[2] + 8


@pytest.mark.slow
def test_a_member_that_sends_a_hundred_thousand_bad_messages_harms_no_round(cast, stack):
    trio = cast.gather(3, secret=SECRET, averager={"size": 50_000, "min_group_size": 3})
    vandal = stack.enter_context(Swarm(trio[0].address, secret=SECRET, peer_timeout=1000))
    leader, nonsense = trio[0], Nonsense(seed=0, words=[])
    result = average(trio)
    for batch in range(110):
        if batch == 10:
            before, counted = leader.call("usage"), leader.swarm("stats")
        coming = f"{leader.id}.{int(result.round_id.rpartition('.')[2]) + 1}"
        nonsense.words = ["", "x", result.round_id, coming, f"{vandal.peer_id}.1", *result.peers]
        frames = [nonsense.frames() for _ in range(1000)]
        begin_steps(trio)
        send_frames(vandal, leader.id, frames)
        result = agreed_round(trio)
        assert (len(result.peers), result.attempts) == (3, 1)
    until(lambda: leader.swarm("stats")["messages_received"] - counted["messages_received"] > 1e5)
    assert leader.swarm("stats")["malformed"] - counted["malformed"] > 35_000
    assert_flat(leader, before)


def test_a_peer_without_the_secret_learns_nothing_and_harms_no_round(cast):
    pair, rng = cast.gather(2, secret=SECRET), random.Random(0)
    target = pair[0]
    host, port = target.address.removeprefix("tcp://").split(":")
    for turn in range(6):
        if turn == 2:
            before = target.call("usage")
        begin_steps(pair)
        for _ in range(50):
            with socket.create_connection((host, int(port))) as line, contextlib.suppress(OSError):
                line.sendall(
                    rng.choice([b"", b"\xff" + bytes(8) + b"\x7f"]) + rng.randbytes(20_000)
                )
        with pytest.raises(AuthError) as caught:
            Swarm(target.address, secret=[None, "j" * 64][turn % 2])
        assert target.id not in str(caught.value)
        assert agreed_round(pair).attempts == 1
    assert target.knows() == {pair[1].id}
    assert_flat(target, before)

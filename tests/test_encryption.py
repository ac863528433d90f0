"""Swarms with a secret, seen from a proxy on the path. It leads to the one announced port."""

import collections
import concurrent.futures
import contextlib

import pytest
import torch

from tests.net.wiretap import ATTACKS, Wiretap
from tests.waiting import until
from zswarm import Averager, Swarm
from zswarm.net import session
from zswarm.net.secret import generate_key
from zswarm.net.stream import stream

OPTIONS = {"secret": generate_key(), "shared_memory": False}
FLOATS = 2**20
BASE = torch.randint(2**22, (FLOATS,), generator=torch.Generator().manual_seed(0)).float()


@pytest.fixture
def tap(stack, monkeypatch):
    monkeypatch.setattr(stream, "_SEALED_PIECE", 16384)  # so that every chunk has several frames
    return stack.enter_context(contextlib.closing(Wiretap()))


@pytest.fixture
def swarms(tap, stack):
    """A listener that can be reached only through the tap, and a client."""
    listener = stack.enter_context(Swarm(listen="127.0.0.1:0", announce=tap.address, **OPTIONS))
    tap.target = listener.engine.transport._listener.bound.port
    client = stack.enter_context(Swarm(tap.address, client_mode=True, **OPTIONS))
    listener.wait_for_peers(1, timeout=30)
    return listener, client


def averagers(stack, swarms):
    tensors = [BASE + 2 * rank for rank in range(len(swarms))]
    return tensors, [
        stack.enter_context(Averager(swarm, [tensor], prefix="p", min_group_size=len(swarms)))
        for swarm, tensor in zip(swarms, tensors, strict=True)
    ]


def average(group):
    return [step.result() for step in [a.step(wait=False, timeout=60) for a in group]]


def test_rounds_state_and_messages_pass_one_port_on_streams_without_plaintext(tap, swarms, stack):
    tensors, group = averagers(stack, swarms)
    average(group)
    assert all(torch.equal(tensor, BASE + 1) for tensor in tensors)
    tensors[1].zero_()
    group[1].load_state_from_peers(timeout=60)
    assert torch.equal(tensors[1], BASE + 1)
    swarms[0].on("echo", lambda sender, value: value)
    letter = b"a plain letter. " * 2**16
    assert swarms[1].request(swarms[0].peer_id, "echo", letter, timeout=60) == letter

    on_streams = sum(len(frame) for recording in tap.streams for frame in recording.frames)
    assert on_streams > 3 * 4 * FLOATS + 2 * len(letter)
    assert on_streams > 0.99 * sum(len(recording.data) for recording in tap.recordings)
    values = [(BASE[1000:1004] + offset).numpy().tobytes() for offset in (1, 2)]
    for plain in (*values, letter[:16], b"Chunk", b"Result", b"ValuePart"):
        assert not any(plain in recording.data for recording in tap.recordings)


@pytest.mark.parametrize("inward", [True, False], ids=["chunk", "result"])
@pytest.mark.parametrize("attack", ATTACKS)
def test_tampering_fails_the_attempt_and_leaves_the_tensors(tap, swarms, stack, attack, inward):
    tensors, group = averagers(stack, swarms)
    tap.attack = inward, ATTACKS[attack]
    steps = [averager.step(wait=False, timeout=60) for averager in group]
    until(lambda: tap.attacks_made >= 2)  # so the first attempt has ended
    assert torch.equal(tensors[0], BASE) and torch.equal(tensors[1], BASE + 2)
    assert not any(step.done() for step in steps)
    assert swarms[not inward].stats()["malformed"] or attack == "truncated"

    tap.attack = None
    concurrent.futures.wait(steps, 60)
    assert all(step.result().attempts > 1 for step in steps)
    assert all(torch.equal(tensor, BASE + 1) for tensor in tensors)


def test_a_ticket_admits_no_second_connection(tap, swarms, stack):
    tensors, group = averagers(stack, swarms)
    average(group)
    used = tap.streams[0].ticket
    tap.forge_ticket = lambda ticket: used
    tap.cut()
    tensors[0] += 2
    steps = [averager.step(wait=False, timeout=60) for averager in group]
    until(lambda: swarms[0].stats()["malformed"] >= 2)
    assert torch.equal(tensors[0], BASE + 3) and torch.equal(tensors[1], BASE + 1)

    tap.forge_ticket = lambda ticket: ticket
    for step in steps:
        step.result()
    assert all(torch.equal(tensor, BASE + 2) for tensor in tensors)
    assert len({recording.ticket for recording in tap.streams}) == len(tap.streams)


@pytest.fixture
def sealings(monkeypatch):
    """How often each pair of a key and a nonce has encrypted."""
    counts, real = collections.Counter(), session.AESGCM

    class Counting:
        def __init__(self, key):
            self.key, self.aes = key, real(key)
            self.decrypt_into = self.aes.decrypt_into

        def encrypt(self, nonce, *rest):
            counts.update([(self.key, nonce)])
            return self.aes.encrypt(nonce, *rest)

        def encrypt_into(self, nonce, *rest):
            counts.update([(self.key, nonce)])
            return self.aes.encrypt_into(nonce, *rest)

    monkeypatch.setattr(session, "AESGCM", Counting)
    monkeypatch.setattr(session, "_USES_OF_A_KEY", 100)
    return counts


def test_no_key_and_nonce_repeat_across_reconnects_retries_and_relays(sealings, tap, swarms, stack):
    other = stack.enter_context(Swarm(tap.address, client_mode=True, **OPTIONS))
    other.on("echo", lambda sender, value: value)
    swarms[1].wait_for_peers(2, timeout=30)
    tensors, group = averagers(stack, swarms)
    for _ in range(2):
        assert swarms[1].request(other.peer_id, "echo", bytes(10**5), timeout=60) == bytes(10**5)
    assert swarms[0].stats()["relayed_bytes"] > 4 * 10**5
    for turn in range(3):
        tap.attack = turn % 2 == 0, ATTACKS["changed"]
        made = tap.attacks_made
        tap.cut()
        steps = [averager.step(wait=False, timeout=60) for averager in group]
        until(lambda made=made: tap.attacks_made > made)
        tap.attack = None
        assert all(step.result().attempts > 1 for step in steps)
    assert torch.equal(tensors[0], BASE + 1)
    assert len(tap.streams) >= 6 and len(sealings) > 1500
    assert max(sealings.values()) == 1
    assert max(collections.Counter(key for key, _ in sealings).values()) <= 100

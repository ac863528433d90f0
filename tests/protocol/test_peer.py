"""Well-formed nonsense from a member, at every stage of a round, never crashes the machines."""

import random

import msgspec
import pytest
from msgspec import inspect

from tests.protocol.kit import TIMEOUT, swarm
from zswarm.protocol.peer import Tick
from zswarm.testing.sim.network import LazyPayload
from zswarm.wire import codec
from zswarm.wire.link import Received, Send


def invent(kind, rng, words):
    """A value within the type's bounds, that prefers edges and names which mean something."""
    if isinstance(kind, inspect.Metadata):
        return invent(kind.type, rng, words)
    if isinstance(kind, inspect.StructType):
        return kind.cls(*(invent(field.type, rng, words) for field in kind.fields))
    if isinstance(kind, inspect.UnionType):
        return invent(rng.choice(kind.types), rng, words)
    if isinstance(kind, inspect.LiteralType):
        return rng.choice(kind.values)
    if isinstance(kind, inspect.EnumType):
        return rng.choice(list(kind.cls))
    if isinstance(kind, inspect.TupleType):
        return tuple(invent(item, rng, words) for item in kind.item_types)
    if isinstance(kind, inspect.VarTupleType):
        length = max(kind.min_length or 0, rng.choice((0, 1, 2, 3)))
        return tuple(invent(kind.item_type, rng, words) for _ in range(length))
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        low, high = kind.ge or 0, kind.le if kind.le is not None else kind.lt - 1
        value = min(high, rng.choice((low, low, low + 1, low + 2, low + 3, high)))
        return float(value) if isinstance(kind, inspect.FloatType) else value
    if isinstance(kind, inspect.StrType):
        return rng.choice(words)
    if isinstance(kind, inspect.BytesType):
        return rng.choice((b"", b"\x01" * 16))
    return rng.random() < 0.5 if isinstance(kind, inspect.BoolType) else None


def mutate(message, rng, words):
    field = rng.choice(inspect.type_info(type(message)).fields)
    return msgspec.structs.replace(message, **{field.name: invent(field.type, rng, words)})


@pytest.mark.parametrize("seed", range(8))
def test_nonsense_is_survived_and_all_that_we_send_stays_valid(seed):
    rng = random.Random(seed)
    kinds = [inspect.type_info(message) for message in codec.MESSAGES]
    delivered = 0
    for attempt in range(60):
        world, peers = swarm(3, seed=attempt)
        seen = []
        world.network.spy = lambda source, send, seen=seen: seen.append((source.id, send))
        for peer in peers:
            peer.averager.step()
        peers[1].state.load(None)
        world.clock.run(rng.choice((0.004, 0.01, 0.02, 0.04, 0.06)) * rng.uniform(0.5, 1.5))
        victim = rng.choice(peers).process
        machines, now = victim.peer, world.clock.now
        words = ["", "model", "0", "stranger", *world.by_id, *machines.rounds.active]
        for _ in range(100):
            sender, send = rng.choice(seen)
            message = rng.choice(
                (mutate(send.message, rng, words), invent(rng.choice(kinds), rng, words))
            )
            try:
                message = codec.decode(codec.encode(message))
            except codec.Malformed:
                continue
            payload = rng.choice((None, b"", b"\x90", b"x" * 100))
            if isinstance(send.payload, LazyPayload):
                payload = b"x" * 100
            now += rng.choice((0, 0, 0, 0, 0.01, TIMEOUT / 20))
            actions = machines.handle(Received(sender, message, payload), now)
            if machines.wake_at <= now:
                actions += machines.handle(Tick(), now)
            for action in actions:
                if isinstance(action, Send):
                    codec.decode(codec.encode(action.message))
            delivered += 1
    assert delivered > 4000

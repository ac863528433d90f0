"""Averagers on real sockets in this process, with inputs that their gathered seeds reproduce."""

import contextlib
import itertools
import socket

import torch

from tests.waiting import PATIENCE, until
from zswarm import Averager
from zswarm.protocol.round.work import Encode, Reduce

FOREVER = 1000.0  # a setting that a passing test never waits out
SMALL, LARGE = 1000, 300_000  # one chunk on the control connection, and many on the bulk one

_prefixes = itertools.count()


def values(seed, size=SMALL):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def mean_of(result, size):
    """The weighted mean over the contributors that a round reports. Each gathered its seed."""
    weights = {peer: result.weights[peer] for peer in result.contributors}
    total = sum(weight * values(result.gathered[p], size).double() for p, weight in weights.items())
    return (total / sum(weights.values())).float()


def same_bits(a, b):
    flat = [t.detach().contiguous().reshape(-1).view(torch.uint8) for t in (a, b)]
    return a.shape == b.shape and torch.equal(*flat)


class Member:
    def __init__(self, swarm, seed, prefix, *, size=SMALL, tensors=..., **options):
        self.swarm, self.id, self.seed, self.size = swarm, swarm.peer_id, seed, size
        self.tensors = [values(seed, size)] if tensors is ... else tensors
        options = {"matchmaking_time": FOREVER, **options}
        self.averager = Averager(swarm, self.tensors, prefix=prefix, **options)
        self.prefix = prefix

    @property
    def tensor(self):
        return self.tensors[0]

    @property
    def untouched(self):
        return torch.equal(self.tensor, values(self.seed, self.size))

    def reset(self):
        with self.averager.get_tensors():
            self.tensor.copy_(values(self.seed, self.size))

    def step(self, **options):
        return self.averager.step(**{"gather": self.seed, "timeout": PATIENCE, **options})

    def start(self, **options):
        return self.step(wait=False, **options)

    def wait_for_round(self):
        until(lambda: self.averager.waiting_for().startswith("a round"))

    def wait_for_ready(self, count):
        """Until the host of the group has told this peer of so many that wait, itself included."""
        until(lambda: self.averager.waiting_for().count("  ready") >= count)


class Team:
    """Makes members with one new prefix, and closes them."""

    def __init__(self, stack):
        self._stack = stack
        self._seeds = itertools.count(1)
        self.prefix = f"run-{next(_prefixes)}"

    def add(self, swarm, **options):
        member = Member(swarm, next(self._seeds), **{"prefix": self.prefix, **options})
        self._stack.enter_context(member.averager)
        return member

    def __call__(self, swarms, **options):
        return [self.add(swarm, **options) for swarm in swarms]


def step_all(members, weights=None, **options):
    weights = weights or [1.0] * len(members)
    futures = [m.start(weight=w, **options) for m, w in zip(members, weights, strict=True)]
    return outcomes(futures)


def outcomes(futures):
    return [future.result(2 * PATIENCE) for future in futures]


def assert_averaged(members, results):
    """They all report one round, and its contributors hold the same bits of its mean."""
    first = results[0]
    for result in results:
        for field in ("round_id", "peers", "contributors", "gathered", "weights"):
            assert getattr(result, field) == getattr(first, field)
    assert {member.id for member in members} <= set(first.peers)
    held = [member.tensor for member in members if member.id in first.contributors]
    for tensor in held:
        assert torch.equal(tensor, held[0])
    if held:
        torch.testing.assert_close(held[0], mean_of(first, len(held[0])), rtol=0, atol=1e-5)


@contextlib.contextmanager
def muted(swarm):
    """The peer joins rounds and answers pings, but neither contributes nor reduces a chunk."""
    handlers = swarm.engine._handlers
    usual = {work: handlers[work] for work in (Encode, Reduce)}
    handlers.update(dict.fromkeys(usual, lambda work: None))
    try:
        yield
    finally:
        handlers.update(usual)


@contextlib.contextmanager
def reserved_port():
    """An address that refuses connections, and that only a listener told of it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"

"""Small models, their data, and peers that train them on real swarms in this process."""

import concurrent.futures
import copy
import threading
import time

import torch
from torch import nn

import zswarm
from zswarm.optim.standing import Phase

# With this much patience a group waits for every batch, so peers advance in lockstep.
LOCKSTEP = 60.0

_seeding = threading.Lock()


def network(seed=0, norm=False, width=8):
    with _seeding:
        torch.manual_seed(seed)
        middle = [nn.BatchNorm1d(width)] if norm else []
        return nn.Sequential(nn.Linear(6, width), *middle, nn.Tanh(), nn.Linear(width, 2))


def batch(seed, size):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return x, torch.stack([x[:, 0] * x[:, 1], x[:, 2:].sum(1)], 1)


def joined(*batches):
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))


def loss_of(model, data):
    return nn.functional.mse_loss(model(data[0]), data[1])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def plain_step(model, optimizer, data):
    optimizer.zero_grad()
    loss_of(model, data).backward()
    optimizer.step()


def values(model):
    return copy.deepcopy(dict(model.state_dict()))


def assert_same(*models, atol=0.0):
    states = [m if isinstance(m, dict) else m.state_dict() for m in models]
    for other in states[1:]:
        torch.testing.assert_close(dict(other), dict(states[0]), rtol=0, atol=atol)


def until(condition, seconds=30.0):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def background(work):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(*jobs):
    futures = [background(job) for job in jobs]
    for future in concurrent.futures.as_completed(futures, timeout=60):
        future.result()
    return [future.result() for future in futures]


class Trainer:
    def __init__(self, swarm, model, opt):
        self.swarm, self.model, self.opt = swarm, model, opt
        self.id = swarm.peer_id
        self._batches = 0

    @property
    def seat(self):
        return self.opt._rank.conductor.seat

    def step(self, data=None):
        if data is None:
            self._batches += 1
            data = batch(self.swarm.seed + self._batches, self.opt.batch_size_per_step or 4)
        self.opt.zero_grad()
        loss_of(self.model, data).backward()
        self.opt.step(batch_size=len(data[0]))

    def train_to(self, epoch):
        while self.opt.local_epoch < epoch:
            self.step()


class Yard:
    """Makes the peers of one run, and closes them all."""

    def __init__(self):
        self.swarms = []

    def swarm(self, alone=False, **options):
        known = [] if alone else [s.address for s in self.swarms if s.engine.running and s.address]
        options.setdefault("name", f"peer-{len(self.swarms)}")
        swarm = zswarm.Swarm(known[:3], **options)
        self.swarms.append(swarm)
        return swarm

    def peer(self, model=None, inner=sgd, swarm=None, **options):
        swarm = swarm or self.swarm()
        model = network(len(self.swarms)) if model is None else model
        kind = zswarm.DiLoCo if "sync_every" in options else zswarm.Optimizer
        options = {"run_id": "run", "batch_size_per_step": 4, "model": model, **options}
        return Trainer(swarm, model, kind(swarm, inner(model.parameters()), **options))

    def peers(self, count, **options):
        made = [self.peer(**options) for _ in range(count)]
        acquainted(*made)
        return made

    def close(self):
        for swarm in reversed(self.swarms):
            swarm.close()


def acquainted(*peers):
    """Wait until each has the others' latest standing."""

    def current(seen, other):
        own = other.seat.board.own
        return seen and (seen.tip, seen.phase, seen.samples) == (own.tip, own.phase, own.samples)

    until(
        lambda: all(
            current(peer.seat.others().get(other.id), other)
            for peer in peers
            for other in peers
            if other is not peer
        )
    )


def stepped_out(peer):
    until(lambda: peer.seat.phase is Phase.OUT)


def lockstep(peers, batches=None):
    batches = batches or [None] * len(peers)
    together(*(lambda p=p, b=b: p.step(b) for p, b in zip(peers, batches, strict=True)))


def train_to(epoch, *peers):
    together(*(lambda peer=peer: peer.train_to(epoch) for peer in peers))


def converge(*peers):
    """Once no more rounds are called, let each peer apply or load what it lacks."""

    def level():
        for peer in peers:
            peer.opt.zero_grad()
            peer.opt.step(batch_size=0)
        return len({peer.seat.replica.history for peer in peers}) == 1

    until(level)

"""Small models, their data, and peers that train them on real swarms in this process."""

import concurrent.futures
import contextlib
import copy
import functools
import threading

import torch
from torch import nn

import zswarm
from tests.waiting import until
from zswarm.wire.training import Phase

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
    def run(self):
        """The coordinator's state. Other threads change it, so read one attribute at a time."""
        return self.opt._driver.dispatcher.coordinator.run

    @property
    def runner(self):
        return self.opt._driver.runner

    @property
    def history(self):
        return self.opt._replica.history

    def _ask(self, question):
        dispatcher = self.opt._driver.dispatcher
        with dispatcher.lock:
            return question(dispatcher.coordinator)

    @property
    def phase(self):
        return self._ask(lambda coordinator: coordinator.phase())

    @property
    def progress(self):
        return self._ask(lambda coordinator: coordinator.run.progress(coordinator.phase()))

    @property
    def waiting_for(self):
        wait = self._ask(lambda coordinator: coordinator.waiting_for())
        return wait.text if wait else ""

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
        kind = zswarm.SparseLoCo if "density" in options else kind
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
    """Wait until each has the others' latest progress."""

    def current(seen, other):
        own = other.progress
        return seen and (seen.tip, seen.phase, seen.samples) == (own.tip, own.phase, own.samples)

    until(
        lambda: all(
            current(peer.run.others.get(other.id), other)
            for peer in peers
            for other in peers
            if other is not peer
        )
    )


def finish_the_data(peer, dataset, epochs):
    """Take a run to its end, on rows of (x, y) or on dicts of them."""
    for rows in zswarm.DataLoader(peer.opt, dataset, 4, epochs=epochs):
        peer.opt.zero_grad()
        loss_of(peer.model.net, list(rows.values() if isinstance(rows, dict) else rows)).backward()
        peer.opt.step()


@contextlib.contextmanager
def rounds_held_back(*peers):
    """The end of a round that starts in this block is told only after it, however quick it is."""
    released, usual = threading.Event(), [peer.runner.on_event for peer in peers]

    def later(tell, event):
        background(lambda: released.wait(60) and tell(event))

    for peer, tell in zip(peers, usual, strict=True):
        peer.runner.on_event = functools.partial(later, tell)
    try:
        yield
    finally:
        for peer, tell in zip(peers, usual, strict=True):
            peer.runner.on_event = tell
        released.set()


def stepped_out(peer):
    until(lambda: peer.phase is Phase.ABSENT)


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
        return len({peer.history for peer in peers}) == 1

    until(level)

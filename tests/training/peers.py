"""Starts trainers in processes, waits for their progress, and checks the models that they hold."""

import itertools
import time

import pytest

from tests.training.trainer import BATCH, flat, loss_of, momentum_sgd, network, schedule
from tests.waiting import PATIENCE, until

FOREVER = 1000.0  # a timeout that never passes, so that whatever happens was not waited out
METHODS = {"Optimizer": {"target_batch_size": 6 * BATCH}, "DiLoCo": {"sync_every": 3}}

each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


class Peer:
    """The test's side of a `Trainer`."""

    def __init__(self, worker, seed, name):
        self.worker, self.seed, self.name = worker, seed, name
        self.id, self.address = self.call("card")
        self._last_seen = None

    def call(self, method, /, **arguments):
        self.worker.begin(method, **arguments)
        return self.worker.finish(PATIENCE)

    def seen(self, what):
        return self.call("seen", what=what) if self._last_seen is None else self._last_seen[what]

    @property
    def steps(self):
        return self.seen("steps")

    @property
    def epoch(self):
        return self.steps[-1].epoch

    def logged(self, level, text):
        return [line for kind, line in self.seen("log") if kind == level and text in line]

    def hang(self, place):
        """Returns once the trainer is stuck at this place."""
        self.call("hang", place=place)
        until(
            lambda: self.call("hangs", place=place),
            what=f"{self.name} hangs in its {place}",
            every=0.05,
        )

    def kill(self):
        """Send SIGKILL. What the peer had seen until just before stays readable."""
        self._last_seen = {what: self.seen(what) for what in ("steps", "calls", "log")}
        self.worker.kill()


class Run:
    """Makes the peers of one run, and kills them when the test ends."""

    def __init__(self, launcher, stack):
        self._launcher, self._stack = launcher, stack
        self.peers = []

    def spawn(
        self, known=(), host=None, actor="tests.training.trainer:Trainer", name=None, **swarm
    ):
        """A peer without an optimizer yet, in the swarm of the `known` peers."""
        seed = len(self.peers)
        name = name or f"peer-{seed}"
        swarm = {"initial_peers": [p.address for p in known], "peer_timeout": FOREVER, **swarm}
        worker = self._launcher.spawn(actor, host, seed=seed, name=name, **swarm)
        self._stack.callback(worker.kill)
        self.peers.append(Peer(worker, seed, name))
        return self.peers[-1]

    def open(self, count, options, known=(), **swarm):
        """So many peers with optimizers, which have yet to train."""
        peers = []
        for _ in range(count):
            peers.append(self.spawn([*known, *peers], **swarm))
            peers[-1].call("open", **options)
        return peers

    def start(self, count, options, known=(), **swarm):
        """So many peers that train. Returns once they and the `known` have shared a step."""
        peers = self.open(count, options, known, **swarm)
        call_all(peers, "start")
        wait_for_step_of([*known, *peers])
        return peers

    def open_site(self, engine, rendezvous, options, known=()):
        """The two ranks of a torch.distributed job, with optimizers."""
        ranks = [self.spawn(known), self.spawn(known)]
        for index, rank in enumerate(ranks):
            rank.worker.begin("distribute", engine=engine, rendezvous=rendezvous, rank=index)
        call_all(ranks, "open", **options)
        return ranks

    def assert_one_model_for_each_history(self):
        models = {}
        for peer in self.peers:
            for step in peer.steps:
                if step.epoch:  # before the first step a script may still replace its weights
                    model = step.epoch, step.weights
                    assert models.setdefault(step.head, model) == model, peer.name
        assert models

    def assert_equals_large_batch_training(self):
        """Repeat each global step in this process, on the batches that its round names."""
        steps = [step for peer in self.peers for step in peer.steps]
        rounds = {step.epoch: step.samples for step in steps if step.samples}
        seeds = {peer.id: peer.seed for peer in self.peers}
        model = network()
        optimizer = momentum_sgd(model)
        scheduler = schedule(optimizer)
        for epoch in range(1, max(rounds) + 1):
            optimizer.zero_grad()
            for peer, samples in rounds[epoch].items():
                share = samples / sum(rounds[epoch].values())
                (share * loss_of(model, seeds[peer], epoch - 1)).backward()
            optimizer.step()
            scheduler.step()
            expected = pytest.approx(flat(model.parameters()), abs=1e-4)
            assert all(step.weights == expected for step in steps if step.epoch == epoch), epoch


def call_all(peers, method, **arguments):
    for peer in peers:
        peer.worker.begin(method, **arguments)
    return [peer.worker.finish(PATIENCE) for peer in peers]


def wait_for_step_of(peers):
    """Wait for a new global step to which just these peers contribute, and which all apply."""
    since, ids = time.monotonic(), {peer.id for peer in peers}

    def shared():
        heads = set.intersection(*({step.head for step in peer.steps} for peer in peers))
        steps = (step for step in peers[0].steps if step.head in heads and step.at > since)
        return next((step for step in steps if step.samples.keys() == ids), None)

    return until(shared, what=f"{', '.join(peer.name for peer in peers)} share a step", every=0.05)


def wait_for_steps(peers, count):
    """Wait until each of these is so many global steps beyond the one that is now furthest."""
    goal = max(peer.epoch for peer in peers) + count
    until(
        lambda: all(peer.epoch >= goal for peer in peers),
        what=f"the run is {count} steps further",
        every=0.05,
    )


def pauses(peer, longer_than, since):
    """The long stretches, in seconds, in which this peer's model took no global step."""
    times = [since, *(step.at for step in peer.steps if step.at > since)]
    gaps = (after - before for before, after in itertools.pairwise(times))
    return [gap for gap in gaps if gap > longer_than]

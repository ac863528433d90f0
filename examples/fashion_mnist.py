"""Does a swarm that loses one peer and gains another learn as well as one process?

python examples/fashion_mnist.py [--data FOLDER] [--plot FILE]

Every run has the same model, schedule and number of samples. A swarm starts with four processes.
One is killed after a third of the samples, and a new one joins after half of them.
"""

import argparse
import hashlib
import json
import multiprocessing
import multiprocessing.connection
import statistics
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import nn

import zswarm

from corpora import FASHION_MNIST, endless_batches, fashion_mnist, scaled

PEERS, BATCH, RATE, SYNC_EVERY, POINTS = 4, 128, 4e-3, 50, 24
GLOBAL_BATCH = PEERS * BATCH
SWARMS = {
    "Optimizer": (zswarm.Optimizer, {"target_batch_size": GLOBAL_BATCH}),
    "Optimizer, int8": (
        zswarm.Optimizer,
        {"target_batch_size": GLOBAL_BATCH, "compression": "int8"},
    ),
    "DiLoCo, int4": (
        zswarm.DiLoCo,
        {"sync_every": SYNC_EVERY, "compression": "int4", "outer_momentum": 0.6},
    ),
}


@dataclass
class Outcome:
    curve: list = field(default_factory=list)  # samples, and test accuracy in percent
    sent: int = 0


class Learner:
    def __init__(self, args, seed, batch):
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
        self.adam = torch.optim.AdamW(self.model.parameters(), RATE, weight_decay=0.05, fused=True)
        self._batches = endless_batches(*fashion_mnist(args.data, "train"), batch)
        images, self._labels = fashion_mnist(args.data, "t10k")
        self._images, self._budget, self._point = scaled(images), args.samples, 0

    def learn(self, opt, samples):
        """The rate falls with the run's samples, so it is the same however large a step is."""
        opt.param_groups[0]["lr"] = RATE * (1 - samples / self._budget)
        images, labels = next(self._batches)
        opt.zero_grad()
        nn.functional.cross_entropy(self.model(images), labels).backward()
        opt.step()

    def point_is_due(self, samples):
        before, self._point = self._point, samples * POINTS // self._budget
        return self._point > before

    @torch.no_grad()
    def accuracy(self):
        return 100 * (self.model(self._images).argmax(1) == self._labels).double().mean().item()


def train_alone(args, seed):
    learner, outcome, samples = Learner(args, seed, GLOBAL_BATCH), Outcome(), 0
    while samples < args.samples:
        learner.learn(learner.adam, samples)
        samples += GLOBAL_BATCH
        if learner.point_is_due(samples):
            outcome.curve.append((samples, learner.accuracy()))
    return outcome


def run_peer(args, label, seed, address, pipe):
    """Tells the run's samples and its own bytes after each global step, and its model at last."""
    kind, options = SWARMS[label]
    learner = Learner(args, seed, BATCH)
    pipe.send(None)
    observing = pipe.recv()  # the signal to start
    with zswarm.Swarm(address, shared_memory=False) as swarm:
        opt = kind(swarm, learner.adam, run_id="fashion", batch_size_per_step=BATCH, **options)
        samples = opt.total_samples
        last_start = args.samples - options.get("sync_every", 1) * GLOBAL_BATCH
        while samples <= last_start:
            learner.learn(opt, samples)
            if opt.total_samples != samples:
                samples = opt.total_samples
                accuracy = None
                if observing and (learner.point_is_due(samples) or samples > last_start):
                    accuracy = accuracy_of_run(learner, opt)
                pipe.send((samples, swarm.stats()["bytes_sent"], accuracy))
        pipe.send((samples, swarm.stats()["bytes_sent"], None))
        state = opt.state_dict()["zswarm"]
        weights = state["outer"]["anchor"] if kind is zswarm.DiLoCo else state["parameters"]
        pipe.send(hashlib.sha256(b"".join(w.numpy().tobytes() for w in weights.values())).digest())
        pipe.recv()  # a slow joiner still needs a donor


def accuracy_of_run(learner, opt):
    if isinstance(opt, zswarm.DiLoCo):
        with opt.global_weights():
            return learner.accuracy()
    return learner.accuracy()


def train_swarm(args, label, context):
    outcome, sent, digests, pipes = Outcome(), {}, {}, {}
    with zswarm.Swarm(role="node") as node:
        for seed in range(PEERS + 1):
            pipe, theirs = context.Pipe()
            arguments = args, label, args.seed + seed, node.address, theirs
            pipes[pipe] = context.Process(target=run_peer, args=arguments, daemon=True)
            pipes[pipe].start()
            theirs.close()
        for pipe in pipes:
            pipe.recv()
        victim, observer, *_, joiner = pipes
        waiting = pipes.pop(joiner)
        for pipe in pipes:
            pipe.send(pipe is observer)
        while pipes:
            pipe = multiprocessing.connection.wait(pipes)[0]
            if isinstance(message := pipe.recv(), bytes):
                digests[pipe] = message
                pipes.pop(pipe)
                continue
            samples, sent[pipe], accuracy = message
            if accuracy is not None:
                outcome.curve.append((samples, accuracy))
            if pipe is victim and samples >= args.samples / 3:
                pipes.pop(victim).kill()
            if waiting and samples >= args.samples / 2:
                pipes[joiner], waiting = waiting, None
                joiner.send(False)
        outcome.sent = sum(sent.values()) + node.stats()["bytes_sent"]
        for pipe in digests:
            pipe.send(None)
    models = len(set(digests.values()))
    if len(digests) != PEERS or models != 1:
        raise SystemExit(f"{label}: {len(digests)} peers ended with {models} models.")
    return outcome


def kept(path, run):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(run())))
    return Outcome(**json.loads(path.read_text()))


def plot(outcomes, budget, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, colours = figure.subplots(), iter(["#2a7ab0", "#d9822b", "#3a9a5c"])
    for index, (label, outcome) in enumerate(outcomes.items()):
        samples, accuracy = zip(*outcome.curve, strict=True)
        style = {"color": "#999999", "lw": 1, "label": None if index else "one process, each seed"}
        if label in SWARMS:
            style = {"color": next(colours), "label": f"{label}: {outcome.sent / 1e6:,.0f} MB sent"}
        axes.plot([count / 1e3 for count in samples], accuracy, **style)
    for share, text in ((1 / 3, " a peer is killed"), (1 / 2, " a peer joins")):
        axes.axvline(share * budget / 1e3, color="black", lw=0.6, ls=":")
        axes.text(share * budget / 1e3, 0.96, text, transform=axes.get_xaxis_transform(), size=9)
    axes.set(xlabel="thousands of samples", ylabel="test accuracy, %", xlim=0)
    axes.set_title("Fashion-MNIST on four peers and on one process", loc="left", size=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="Fashion-MNIST's folder")
    parser.add_argument("--samples", type=int, default=1_400 * GLOBAL_BATCH, help="of each run")
    parser.add_argument("--seeds", type=int, default=3, help="how often one process trains")
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--only", choices=SWARMS, action="append", help="leave other swarms out")
    parser.add_argument("--plot", type=Path, help="draw the curves into this file")
    parser.add_argument("--keep", type=Path, help="a folder of finished runs, to resume from")
    args = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["zswarm.optim", "torch._dynamo"])

    seeds = range(args.seed, args.seed + args.seeds)
    runs = {f"one process, seed {seed}": partial(train_alone, args, seed) for seed in seeds}
    runs |= {label: partial(train_swarm, args, label, context) for label in args.only or SWARMS}
    outcomes, alone = {}, []
    print(f"{'':20} {'samples':>9} {'accuracy':>9} {'difference':>11} {'MB sent':>9}")
    for label, run in runs.items():
        outcome = kept(args.keep / f"{label}, {args.samples}.json", run) if args.keep else run()
        outcomes[label], (samples, accuracy) = outcome, outcome.curve[-1]
        line = f"{label:20} {samples:9,} {accuracy:8.2f}%"
        if label not in SWARMS:
            alone.append(accuracy)
        elif alone:
            line += f" {accuracy - statistics.fmean(alone):+11.2f}"
        print(f"{line:52} {outcome.sent / 1e6:9,.1f}", flush=True)
    if args.plot:
        plot(outcomes, args.samples, args.plot)


if __name__ == "__main__":
    main()

"""A script with zswarm.DataLoader in a process of its own. Its weights count the samples."""

import threading
import time
import traceback

import torch

import zswarm
from tests.optim.tally import Counter, Tally
from tests.training.trainer import Trainer
from zswarm.optim.algorithms.diloco import DiLoCoAlgorithm

LENGTH = 2001


class EpochTrainer(Trainer):
    """Until `hurry` it slows down toward the end, so that the run outlasts a test's faults."""

    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        self.model, self._batch_seconds, self._done = Tally(LENGTH), 0.0, False

    def open(self, **options):
        options |= {"run_id": "run", "model": self.model}
        if "sync_every" not in options:
            self.opt = zswarm.Optimizer(self.swarm, Counter(self.model.parameters()), **options)
            return
        inner = torch.optim.SGD(self.model.parameters(), lr=1.0)
        apply = DiLoCoAlgorithm.apply

        def apply_counts(algorithm, update, flats, receipt):
            """The outer step adds 1 for each sample that has moved any contributor's weights."""
            for flat in flats or algorithm.buffers[0].flats:
                flat.copy_((flat * (flat.abs() > 1e-5)).sign())
            apply(algorithm, update, flats, receipt)

        DiLoCoAlgorithm.apply = apply_counts  # already for the rounds that the constructor replays
        self.opt = zswarm.DiLoCo(self.swarm, inner, outer_lr=1.0, outer_momentum=0.0, **options)

    def start(self, batch_size, seconds=0.02, **options):
        self._batch_seconds = seconds
        threading.Thread(target=self._train, args=(batch_size, options), daemon=True).start()

    def _train(self, batch_size, options):
        try:
            loader = zswarm.DataLoader(self.opt, range(LENGTH), batch_size, **options)
            for indices in loader:
                self._gates["loop"].pass_through()
                self.opt.zero_grad()
                self.model(indices).backward()
                time.sleep(self._batch_seconds / max(1 - loader.epoch / loader.epochs, 0.2) ** 3)
                self.opt.step()
            counts = next(self.model.parameters()).detach()
            self._counts = counts.full_tensor() if hasattr(counts, "full_tensor") else counts
            self._done = True
        except BaseException:
            self._crash = traceback.format_exc()

    def hurry(self):
        self._batch_seconds = 0.0

    def contributors(self):
        """Those of the latest global step."""
        assert self._crash is None, self._crash
        weights = self.opt.last_round.weights if self.opt.last_round else {}
        return {peer for peer, weight in weights.items() if weight}

    def samples(self):
        return self.opt.total_samples

    def result(self):
        """None until the loop has ended. Then the counts that occur, and the run's samples."""
        assert self._crash is None, self._crash
        return (set(self._counts.tolist()), self.opt.total_samples) if self._done else None

    def close(self):
        self.swarm.close()

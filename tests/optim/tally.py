"""A model whose weights say how often each sample has counted, whatever the loader believes."""

import torch
from torch import nn

import zswarm


class Tally(nn.Module):
    """Sample `i` has the loss `-counts[i]`, so a gradient holds each sample's share of its step."""

    def __init__(self, length):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(length))

    def forward(self, indices):
        return -self.counts[indices].mean()


class Counter(torch.optim.SGD):
    """Adds 1 for each time that a sample is in the step, and refuses weights that are uneven."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=1.0)

    @torch.no_grad()
    def step(self):
        counts = self.param_groups[0]["params"][0]
        shares = -(counts.grad.full_tensor() if hasattr(counts, "full_tensor") else counts.grad)
        times = shares / shares[shares > 0].min()
        assert torch.allclose(times, times.round(), atol=1e-3), times[times > 0]
        counts.add_((counts.grad / -shares[shares > 0].min()).round())


def tally_peer(yard, length, **options):
    options = {"target_batch_size": 32, "batch_size_per_step": None, **options}
    return yard.peer(Tally(length), Counter, **options)


def loader_of(peer, batch_size=8, **options):
    return zswarm.DataLoader(peer.opt, range(len(peer.model.counts)), batch_size, **options)


def train(peer, batches, before_step=lambda indices: None):
    """The plain loop. Returns the samples of the batches that step() accepted."""
    accepted = []
    for indices in batches:
        peer.opt.zero_grad()
        peer.model(indices).backward()
        before_step(indices)
        peer.opt.step()
        accepted += indices.tolist() * peer.opt.last_step.accepted
    return accepted


def counts_of(peer):
    return peer.model.counts.round().int().tolist()

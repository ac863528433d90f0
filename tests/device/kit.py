"""Peers whose models are on a device."""

import torch
from torch import nn

from tests.optim.kit import batch, loss_of, network


def stack_of(layers, width=6):
    """Two tensors a layer, and three buffers for every other one."""
    torch.manual_seed(0)
    kinds = [lambda: nn.Linear(width, width), lambda: nn.BatchNorm1d(width)]
    middle = [kinds[index % 2]() for index in range(layers - 2)]
    return nn.Sequential(nn.Linear(6, width), *middle, nn.Linear(width, 2))


def peer_on(yard, device, model=None, **options):
    return yard.peer((model or network(norm=True)).to(device), **options)


def backward(peer, seed, size=4, scale=1.0):
    device = next(peer.model.parameters()).device
    peer.opt.zero_grad()
    (loss_of(peer.model, [part.to(device) for part in batch(seed, size)]) * scale).backward()


def step(peer, seed, size=4, scale=1.0):
    backward(peer, seed, size, scale)
    peer.opt.step(batch_size=size)


def train_to(peer, epoch):
    while peer.opt.local_epoch < epoch:
        step(peer, peer.opt.local_epoch)


def weights(peer):
    return {name: value.cpu() for name, value in peer.model.state_dict().items()}

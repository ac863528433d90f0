"""Each method for thin links, with all that a run may have around it."""

import pytest
import torch
from torch import nn

import zswarm
from tests.optim.kit import adam, assert_same, batch, loss_of, together, values
from tests.waiting import until
from zswarm.cli.auxiliary import assisting

METHODS = {
    "sparseloco": {"sync_every": 4, "density": 1 / 64, "fragments": 2, "overlap_steps": 1},
    "int2": {"sync_every": 2, "compression": "int2", "outer_momentum": 0.0},
    "low_rank": {"target_batch_size": 16, "low_rank": 2},
    "overlap": {"target_batch_size": 16, "overlap": True},
}
DATA = torch.utils.data.TensorDataset(*batch(0, 64))


class Awkward(nn.Module):
    """Every kind of parameter that tiles, factors and blocks must cope with."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 128), nn.BatchNorm1d(128)
        self.conv = nn.Conv2d(32, 70, 2).to(memory_format=torch.channels_last)
        self.coarse, self.fine = nn.Linear(70, 128).bfloat16(), nn.Linear(128, 65).double()
        self.rotation = nn.Parameter(torch.randn(65, 20, dtype=torch.complex64) / 8)
        self.last, self.unused = nn.Linear(20, 2), nn.Linear(128, 128)
        self.scale, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0, 70))

    def forward(self, x):
        x = self.norm(self.first(x).repeat(2, 1))[: len(x)]  # a last batch may have one sample
        x = self.coarse(self.conv(x.view(-1, 32, 2, 2)).flatten(1).tanh().bfloat16())
        x = self.fine(x.double().tanh()).to(torch.complex64) @ self.rotation
        return self.scale * self.last(x.real) + self.empty.sum()


def train(peer, epochs):
    loader = zswarm.DataLoader(peer.opt, DATA, 4, epochs=epochs)
    for data in loader:
        peer.opt.zero_grad()
        loss_of(peer.model, data).backward()
        peer.opt.step()
    assert (loader.epoch, loader.skipped) == (epochs, 0)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_clients_a_helper_a_keeper_and_a_follower_and_then_a_resume(yard, stack, tmp_path, method):
    def start(**swarm):
        return yard.peer(Awkward(), adam, yard.swarm(**swarm), **options)

    options = {**method, "checkpoint_dir": tmp_path / "checkpoints", "checkpoint_every": 2}
    stack.enter_context(assisting(yard.swarm(), ["run"]))
    keeper = zswarm.Keeper(yard.swarm(), run_id="run", directory=tmp_path / "kept", every=0.01)
    peers = [start(client_mode=True), start(client_mode=True)]
    together(*(lambda peer=peer: train(peer, 1) for peer in peers))
    until(lambda: keeper.finished)
    final = values(peers[0].model)
    assert_same(final, peers[1].model)
    for peer in peers:
        peer.opt.close()
    follower = zswarm.Follower(yard.swarm(), Awkward(), run_id="run")  # the keeper serves it
    assert follower.update()
    assert_same(final, follower.model)
    stack.close()
    yard.close()

    peers = [start()]
    assert_same(final, peers[0].model)
    options = method
    peers.append(start())
    together(*(lambda peer=peer: train(peer, 2) for peer in peers))
    assert_same(*(peer.model for peer in peers))
    # In fragments, local steps that a peer drops may already have counted in part.
    assert peers[0].opt.total_samples == 2 * len(DATA) or "fragments" in method
    assert not torch.equal(peers[1].model.conv.weight, final["conv.weight"])


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("persistent", [True, False])
def test_a_large_buffer_that_undoes_the_compression_is_named(yard, caplog, name, persistent):
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256))
    model.register_buffer("mask", torch.ones(512, 512).tril(), persistent=persistent)
    yard.peer(model, **METHODS[name])
    warned = "take 2.1 MB of each message" in caplog.text and "largest is 'mask'" in caplog.text
    assert warned == bool(caplog.text) == (persistent and name != "overlap")

"""max_norm_ratio on real swarms: a contribution that is far too large changes nothing."""

import pytest
import torch

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    assert_same,
    batch,
    converge,
    lockstep,
    network,
    sgd,
    together,
    train_to,
)
from tests.optim.tally import counts_of, loader_of, tally_peer, train
from tests.waiting import until
from zswarm import ConfigError, SchemaMismatchError

METHODS = {
    "plain": {"target_batch_size": 12},
    "int4": {"target_batch_size": 12, "compression": "int4"},
    "low_rank": {"target_batch_size": 12, "low_rank": 1},
    "overlap": {"target_batch_size": 12, "overlap": True},
    "stages": {"target_batch_size": 12, "max_group_size": 2},
    "diloco": {"sync_every": 2},
    "fragments": {"sync_every": 4, "fragments": 2, "overlap_steps": 1},
    "sparseloco": {"sync_every": 2, "density": 1 / 4},
}


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02)


def inflate(model, factor=1000):
    return [p.register_hook(lambda grad: factor * grad) for p in model.parameters()]


def largest_weight(peer):
    state = peer.opt.state_dict()["zswarm"]
    weights = state["outer"]["anchor"] if "outer" in state else state["parameters"]
    return max(float(values.abs().max()) for values in weights.values())


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_bad_peer_adds_nothing_and_counts_again_once_it_is_mended(yard, caplog, method):
    peers = yard.peers(4, inner=plain_sgd, max_norm_ratio=10, patience=LOCKSTEP, **method)
    bad, hooks = peers[0], inflate(peers[0].model)

    def train_all_to(step):
        def loop(peer):
            peer.train_to(step)
            done.append(peer)
            until(lambda: peer.opt.step(batch_size=0) or len(done) == len(peers))

        done = []
        together(*(lambda peer=peer: loop(peer) for peer in peers))

    train_all_to(4)
    assert peers[1].opt.contributions.keys() == {"peer-1", "peer-2", "peer-3"}
    assert "this peer's contribution was over 10 times as large" in caplog.text
    assert "times the median, and were left out" in caplog.text

    for hook in hooks:
        hook.remove()
    train_all_to(9)
    converge(*peers)
    counts = bad.opt.contributions
    assert len(counts) == 4 and sum(c.samples for c in counts.values()) == bad.opt.total_samples
    assert largest_weight(bad) < 1.5  # so no error feedback has kept what was left out


def test_the_step_is_that_of_the_others_alone(yard):
    options = {"target_batch_size": 16, "max_norm_ratio": 10, "patience": LOCKSTEP}
    peers = [yard.peer(network(), **options) for _ in range(4)]
    acquainted(*peers)
    inflate(peers[0].model, 1e30)  # its squares overflow
    batches = [batch(seed, 4) for seed in range(4)]
    lockstep(peers, batches)
    reference = yard.peer(network(), sgd, yard.swarm(alone=True), target_batch_size=12)
    for data in batches[1:]:
        reference.step(data)
    assert_same(reference.model, *(peer.model for peer in peers), atol=1e-6)
    for peer in peers:
        result = peer.opt.last_round
        assert result.left_out.keys() == result.outliers.keys() == {peers[0].id}
        assert (result.weights[peers[0].id], result.attempts) == (0, 1)
        assert (peer.opt.local_epoch, peer.opt.total_samples) == (1, 12)


@pytest.mark.parametrize("method", [{"target_batch_size": 8}, {"sync_every": 1}], ids=str)
def test_a_bad_peer_cannot_take_a_step_while_the_others_compute(yard, caplog, method):
    honest, bad = peers = yard.peers(2, max_norm_ratio=10, patience=LOCKSTEP, **method)
    train_to(1, *peers)
    assert "only 2 of the peers contributed to a round, and max_norm_ratio needs 3" in caplog.text
    for peer in peers:
        peer.run.settings.patience = 0.0
    inflate(bad.model)
    for _ in range(6):
        bad.step()
    assert "so its samples were left out" in caplog.text and bad.opt.local_epoch == 1
    honest.train_to(2)
    converge(*peers)
    assert largest_weight(bad) < 1.5


def test_unequal_batches_and_paces_leave_nobody_out(yard):
    options = {"sync_every": 60, "max_norm_ratio": 3, "patience": 0}
    fast, *slow = yard.peers(3, inner=lambda p: torch.optim.SGD(p, lr=1e-4), **options)
    for peer in slow:
        peer.step(batch(0, 64))
    acquainted(fast, *slow)
    while not fast.opt.local_epoch:
        fast.step(batch(0, 64))
    assert sorted(fast.opt.last_round.weights.values()) == [64, 64, 60 * 64]


def test_the_samples_of_a_bad_peer_are_trained_on_by_the_others(yard):
    options = {"target_batch_size": 32, "max_norm_ratio": 10, "patience": LOCKSTEP}
    peers = [tally_peer(yard, 403, **options) for _ in range(4)]
    acquainted(*peers)
    inflate(peers[0].model, 1e4)
    seen = together(*(lambda p=p: train(p, loader_of(p, epochs=2)) for p in peers))
    assert seen[0] and "peer-0" not in peers[0].opt.contributions
    assert all(counts_of(p) == [2] * 403 and p.opt.total_samples == 806 for p in peers)


def test_peers_must_agree_on_the_ratio(yard):
    yard.peer(target_batch_size=8, max_norm_ratio=10)
    with pytest.raises(SchemaMismatchError, match=r"max_norm_ratio is absent here, 10\.0 there"):
        yard.peer(target_batch_size=8)


@pytest.mark.parametrize("ratio", [1, 0, -3, True, "10", float("nan")])
def test_a_ratio_that_would_leave_honest_peers_out_is_refused(yard, ratio):
    with pytest.raises(ConfigError, match="max_norm_ratio must be"):
        yard.peer(target_batch_size=8, max_norm_ratio=ratio)

"""SparseLoCo against a plain loop that does what its paper says."""

import copy

import pytest
import torch
from torch import nn

from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    batch,
    converge,
    lockstep,
    plain_step,
    train_to,
    values,
)
from tests.tensors.test_top_k import rounded
from zswarm import ConfigError, NoGroupError, SchemaMismatchError
from zswarm.tensors.top_k import TILE, from_tiles, to_tiles

OPTIONS = {"sync_every": 2, "density": 1 / 64, "patience": LOCKSTEP}
torch.manual_seed(0)
MODEL = nn.Sequential(
    nn.Linear(6, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2)
)


def start(yard, count, **options):
    peers = [yard.peer(copy.deepcopy(MODEL), adam, **OPTIONS | options) for _ in range(count)]
    acquainted(*peers)
    return peers


def agreed(peer):
    with peer.opt.global_weights():
        return values(peer.model)


def feedback(peer):
    return copy.deepcopy(peer.opt.state_dict()["zswarm"]["error_feedback"])


def compressed(error):
    to_tiles(tiled := error.clone())
    padded = nn.functional.pad(tiled.flatten(), (0, -error.numel() % TILE))
    return from_tiles(rounded(padded)[: error.numel()].view_as(error))


def test_peers_equal_the_reference_and_send_a_sixth_of_a_bit(yard):
    peers = start(yard, 2, error_decay=0.9, outer_lr=0.8)
    anchor, workers = copy.deepcopy(MODEL), [copy.deepcopy(MODEL) for _ in peers]
    inners = [adam(worker.parameters()) for worker in workers]
    errors = [[torch.zeros_like(p) for p in anchor.parameters()] for _ in peers]
    for step in range(1, 7):
        batches = [batch(step, 4), batch(100 + step, 4)]
        lockstep(peers, batches)
        for worker, inner, data in zip(workers, inners, batches, strict=True):
            plain_step(worker, inner, data)
        with torch.no_grad():
            for index, p in enumerate(anchor.parameters() if step % 2 == 0 else ()):
                own, sent = [list(worker.parameters())[index] for worker in workers], []
                for weights, error in zip(own, errors, strict=True):
                    sent.append(compressed(error[index].mul_(0.9).add_(p - weights)))
                    error[index] -= sent[-1]
                p -= 0.8 * (sum(sent) / 2)
                for weights in own:
                    weights.copy_(p)
    assert_same(*map(agreed, peers))
    assert_same(agreed(peers[0]), anchor, atol=1e-6)
    assert peers[0].opt.last_round.bytes_sent == 9 * 84  # the model has nine tiles


def test_feedback_survives_a_failed_round_and_a_checkpoint_and_a_joiner_has_none(yard):
    first, second = start(yard, 2, min_group_size=2)
    train_to(2, first, second)
    owed = feedback(first)
    assert all(error.any() for error in owed.values())
    second.opt.close()
    first.run.settings.timeout = 0.2
    with pytest.raises(NoGroupError):
        first.train_to(3)
    assert_same(feedback(first), owed)

    joiner = yard.peer(copy.deepcopy(MODEL), adam, **OPTIONS)
    assert joiner.opt.local_epoch == 2 and not any(e.any() for e in feedback(joiner).values())
    assert_same(agreed(joiner), agreed(first))
    first.opt.close()
    resumed = yard.peer(copy.deepcopy(MODEL), adam, yard.swarm(alone=True), **OPTIONS)
    resumed.opt.load_state_dict(first.opt.state_dict())
    assert_same(feedback(resumed), owed)


def test_fragments_overlap_clients_and_stages_keep_one_model(yard):
    options = {"sync_every": 4, "fragments": 2, "overlap_steps": 1, "max_group_size": 2}
    peers = start(yard, 3, patience=None, **options)
    client = yard.swarm(client_mode=True)
    peers.append(yard.peer(copy.deepcopy(MODEL), adam, client, **OPTIONS | options))
    train_to(3, *peers)
    converge(*peers)
    assert_same(*map(agreed, peers))
    assert not torch.equal(agreed(peers[0])["2.weight"], MODEL[2].weight)


def test_a_peer_with_another_density_is_told_so_in_those_words(yard):
    start(yard, 1)
    with pytest.raises(SchemaMismatchError, match="density is 1/32 here, 1/64 there"):
        start(yard, 1, density=1 / 32)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"density": 0.5}, "int2"),
        ({"density": 1e-5}, "1/4096"),
        ({"error_decay": 1.5}, "error_decay"),
        ({"reduction": "trimmed_mean"}, "centered_clip"),
    ],
)
def test_what_cannot_work_is_refused(yard, options, hint):
    with pytest.raises(ConfigError, match=hint):
        start(yard, 1, **options)

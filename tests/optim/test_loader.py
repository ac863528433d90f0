"""zswarm.DataLoader on real swarms. The model's weights count how often each sample has counted."""

import copy
import itertools
import time
from collections import Counter

import pytest
import torch

import zswarm
from tests.optim.kit import acquainted, assert_same, batch, loss_of, network, together
from tests.optim.tally import counts_of, loader_of, tally_peer, train
from tests.waiting import until
from zswarm import ConfigError, SchemaMismatchError


@pytest.mark.parametrize(
    ("length", "batch_size", "options"),
    [(100, 8, {}), (1, 8, {}), (37, 64, {"shuffle": False}), (101, 7, {"num_workers": 2})],
)
def test_one_peer_counts_each_sample_once_an_epoch(yard, length, batch_size, options):
    peer = tally_peer(yard, length, target_batch_size=1)
    loader = loader_of(peer, min(batch_size, length), epochs=3, **options)
    seen = train(peer, loader)
    assert counts_of(peer) == [3] * length
    assert peer.opt.finished and peer.opt.total_samples == 3 * length and loader.epoch == 3
    epochs = [seen[start : start + length] for start in range(0, len(seen), length)]
    assert all(sorted(epoch) == list(range(length)) for epoch in epochs)
    assert (epochs[0] != epochs[1]) == (length > 1 and options.get("shuffle", True))


def test_two_epochs_with_a_slow_peer_and_a_late_one(yard):
    fast, slow = (tally_peer(yard, 1200, target_batch_size=96) for _ in range(2))
    acquainted(fast, slow)

    def join_late():
        until(lambda: fast.opt.local_epoch >= 4)
        late = tally_peer(yard, 1200, target_batch_size=96)
        return late, train(late, loader_of(late, 12, epochs=2), lambda _: time.sleep(0.005))

    by_fast, by_slow, (late, by_late) = together(
        lambda: train(fast, loader_of(fast, epochs=2), lambda _: time.sleep(0.005)),
        lambda: train(slow, loader_of(slow, epochs=2), lambda _: time.sleep(0.05)),
        join_late,
    )
    assert by_fast and by_slow and by_late
    assert counts_of(fast) == [2] * 1200 and fast.opt.total_samples == 2400
    assert_same(fast.model, slow.model, late.model)


@pytest.mark.parametrize(
    "method",
    [
        {"sync_every": 4},
        {"sync_every": 6, "fragments": 3, "overlap_steps": 1, "max_group_size": 2},
        {"sync_every": 4, "density": 1 / 64},
        {"target_batch_size": 24, "low_rank": 1},
        {"target_batch_size": 24, "overlap": True},
    ],
    ids=["diloco", "fragments", "sparseloco", "low_rank", "overlap"],
)
def test_peers_of_each_method_share_the_epochs_and_end_with_one_model(yard, method):
    peers, data = yard.peers(3, **method), torch.utils.data.TensorDataset(*batch(0, 203))

    def loop(peer, size):
        for x, y in zswarm.DataLoader(peer.opt, data, size, epochs=2):
            peer.opt.zero_grad()
            loss_of(peer.model, (x, y)).backward()
            peer.opt.step()

    together(*(lambda p=p, size=size: loop(p, size) for size, p in enumerate(peers, 3)))
    assert_same(*(peer.model for peer in peers))
    assert all(p.opt.finished and p.history.ledger.done == (0, 406) for p in peers)
    assert peers[0].opt.total_samples == 406 or "fragments" in method


def test_a_peer_that_hangs_with_its_batch_does_not_hold_up_the_end(yard):
    fast, hung = (tally_peer(yard, 200) for _ in range(2))
    acquainted(fast, hung)
    batches = iter(loader_of(hung, num_workers=1))
    train(hung, itertools.islice(batches, 1))
    held = next(batches)
    acquainted(fast, hung)
    train(fast, loader_of(fast))
    assert counts_of(fast) == [1] * 200
    assert train(hung, [held]) == [] and list(batches) == []
    assert_same(fast.model, hung.model)


def test_a_round_with_the_same_samples_from_two_peers_is_void(yard, monkeypatch, caplog):
    caplog.set_level("INFO", "zswarm.optim")
    peers = [tally_peer(yard, 64, target_batch_size=16, patience=60) for _ in range(2)]
    acquainted(*peers)
    for peer in peers:  # until the clash, each is blind to the other's leases
        leases, honest = peer.run.data, peer.run.data._leases_in_force
        leases._contested = False
        monkeypatch.setattr(leases, "give_up", lambda: None)
        monkeypatch.setattr(
            leases, "_leases_in_force", lambda see=honest: see() if "same s" in caplog.text else {}
        )
    together(*(lambda peer=peer: train(peer, loader_of(peer)) for peer in peers))
    assert "two batches had the same samples" in caplog.text
    assert counts_of(peers[0]) == counts_of(peers[1]) == [1] * 64


def looking_ahead(batches):
    """As accelerate and Lightning do."""
    for current, _ in itertools.pairwise(itertools.chain(batches, [None])):
        yield current


def in_groups(batches, size):
    """As the transformers Trainer does: it draws a step's batches before it computes any."""
    batches = iter(batches)
    while group := list(itertools.islice(batches, size)):
        yield from group


@pytest.mark.parametrize("length", [96, 97, 107, 5])
@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize("fetching", ["plain", "ahead", "in groups", "workers"])
def test_accumulation_and_fetching_ahead_keep_every_weight_exact(
    yard, caplog, length, each, fetching
):
    peer = tally_peer(yard, length)
    loader = loader_of(peer, 4, num_workers=int(fetching == "workers"))
    wrap = {"ahead": looking_ahead, "in groups": lambda batches: in_groups(batches, each)}
    for index, indices in enumerate(wrap.get(fetching, iter)(loader), 1):
        (peer.model(indices) / each).backward()
        if index % each == 0:
            peer.opt.step()
            peer.model.zero_grad()
    assert counts_of(peer) == [1] * length and peer.opt.total_samples == length
    assert (loader.lookahead, loader.batches_per_step) == (fetching == "ahead", each)
    assert caplog.text.count("Set loader.lookahead") == (fetching == "ahead")


@pytest.mark.parametrize("each", [1, 2])
@pytest.mark.parametrize("wrap", [iter, looking_ahead])
def test_the_batches_of_a_step_that_a_scaler_skips_come_again(yard, each, wrap):
    peer, scaler = tally_peer(yard, 120), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    loader, reasons = loader_of(peer, 4), Counter()
    for index, indices in enumerate(wrap(loader), 1):
        overflows = scaler.get_scale() > 2.0**30 or index in (41, 42)
        scaler.scale(peer.model(indices) * (torch.inf if overflows else 1 / each)).backward()
        if index % each == 0:
            scaler.step(peer.opt)
            scaler.update()
            peer.model.zero_grad()
            reasons[peer.opt.last_step.reason] += 1
    assert reasons["not finite"] >= 10
    assert counts_of(peer) == [1] * 120 and loader.skipped == 0


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_batch_whose_gradient_the_script_throws_away_comes_again(yard, clears_first):
    peer = tally_peer(yard, 64)
    for index, indices in enumerate(loader_of(peer)):
        if clears_first:
            peer.opt.zero_grad()
        peer.model(indices).backward()
        if index != 3:
            peer.opt.step()
        if not clears_first:
            peer.opt.zero_grad()
    assert counts_of(peer) == [1] * 64


def test_a_second_backward_pass_on_one_batch_does_not_lose_it(yard):
    peer = tally_peer(yard, 64)

    def again(indices):
        peer.opt.zero_grad()
        peer.model(indices).backward()

    assert len(train(peer, loader_of(peer), again)) == 64
    assert counts_of(peer) == [1] * 64


@pytest.mark.parametrize("bad", [10, 63])
def test_a_batch_that_is_never_finite_is_skipped_and_named(yard, caplog, bad):
    peer, tries = tally_peer(yard, 64, target_batch_size=8), []
    loader = loader_of(peer, shuffle=False)

    def poison(indices):
        if bad in indices:
            tries.append(indices.tolist())
            peer.model.counts.grad[bad] = torch.nan

    train(peer, loader, poison)
    assert len(tries) == 3 and loader.skipped == 8 and peer.opt.finished
    assert counts_of(peer) == [int(index not in tries[0]) for index in range(64)]
    assert f"items {', '.join(map(str, tries[0]))}." in caplog.text


def test_a_checkpoint_resumes_in_mid_epoch_and_more_epochs_carry_a_finished_run_on(yard, caplog):
    peer = tally_peer(yard, 100)
    train(peer, itertools.islice(loader_of(peer, epochs=2), 9))
    for epochs, size in ((2, 5), (3, 11)):
        saved = copy.deepcopy(peer.opt.state_dict())
        peer.swarm.close()
        peer = tally_peer(yard, 100)
        peer.opt.load_state_dict(saved)
        assert peer.opt.finished == (epochs == 3)
        loader = loader_of(peer, size, epochs=epochs)
        train(peer, loader)
        assert counts_of(peer) == [epochs] * 100
    assert "has ended already" not in caplog.text
    assert list(loader) == [] and "has ended already" in caplog.text


def test_diloco_drops_a_checkpoint_s_local_steps_since_their_samples_come_again(yard):
    peer = yard.peer(sync_every=4)
    data = torch.utils.data.TensorDataset(*batch(0, 40))

    def loop(peer, steps=None):
        for x, y in itertools.islice(zswarm.DataLoader(peer.opt, data, 4), steps):
            peer.opt.zero_grad()
            loss_of(peer.model, (x, y)).backward()
            peer.opt.step()

    loop(peer, 6)
    resumed = yard.peer(network(5), swarm=yard.swarm(alone=True), sync_every=4)
    resumed.opt.load_state_dict(peer.opt.state_dict())
    loop(resumed)
    assert resumed.opt.total_samples == 40


def test_another_run_may_begin_other_data_from_a_checkpoint_but_the_same_run_may_not(yard, caplog):
    peer = tally_peer(yard, 50)
    train(peer, loader_of(peer))
    same, other = (
        tally_peer(yard, 50, swarm=yard.swarm(alone=True), run_id=name) for name in ("run", "next")
    )
    for each in (same, other):
        each.opt.load_state_dict(peer.opt.state_dict())
    with pytest.raises(SchemaMismatchError, match="its history has it: the dataset's length is 20"):
        next(iter(zswarm.DataLoader(same.opt, range(20), 4)))
    train(other, zswarm.DataLoader(other.opt, range(20), 4))
    assert counts_of(other) == [2] * 20 + [1] * 30 and "has other data" in caplog.text


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(
    ("length", "options", "named"),
    [
        (99, {}, "the dataset's length is 99 here, 100 there"),
        (100, {"seed": 7}, "the loader's seed is 7 here, 0 there"),
        (100, {"shuffle": False}, "shuffle is False here, True there"),
        (100, {"epochs": None}, "epochs is None here, 1 there"),
    ],
)
def test_a_peer_with_other_data_is_refused_and_named(yard, caplog, steps, length, options, named):
    first = tally_peer(yard, 100)
    batches = iter(loader_of(first))
    train(first, itertools.islice(batches, steps))
    odd = tally_peer(yard, 100)
    until(lambda: odd.run.others[first.id].leases.counted)
    with pytest.raises(SchemaMismatchError, match=f"peer-1.* as peer-0.* has it: {named}"):
        next(iter(zswarm.DataLoader(odd.opt, range(length), 8, **options)))
    until(lambda: "peer-1 has other data" in caplog.text)
    train(first, batches)
    assert counts_of(first) == [1] * 100


def test_max_steps_ends_data_without_an_end_and_a_given_size_weighs_the_batch(yard):
    peer = tally_peer(yard, 10, max_steps=4, target_batch_size=100)
    for indices in loader_of(peer, 5, epochs=None):
        peer.opt.zero_grad()
        peer.model(indices).backward()
        peer.opt.step(batch_size=50)
    assert counts_of(peer) == [4] * 10 and peer.opt.total_samples == 400


def test_a_loop_goes_on_after_a_peek_a_break_or_an_error_of_the_dataset(yard):
    peer, errors = tally_peer(yard, 60), [OSError("disk")]

    def collate(items):
        if 30 in items and errors:
            raise errors.pop()
        return torch.tensor(items)

    loader = loader_of(peer, shuffle=False, collate_fn=collate)
    next(iter(loader))
    train(peer, itertools.islice(loader, 2))
    with pytest.raises(OSError, match="disk"):
        train(peer, loader)
    train(peer, loader)
    assert counts_of(peer) == [1] * 60


def test_a_fraction_of_an_epoch_with_a_bar_for_the_run(yard, capsys):
    peer = tally_peer(yard, 40)
    train(peer, loader_of(peer, epochs=1.5, progress=True))
    assert Counter(counts_of(peer)) == {1: 20, 2: 20}
    assert "60/60" in capsys.readouterr().err


def test_a_hugging_face_dataset_works_and_its_stream_is_refused(yard):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"index": list(range(40))}).with_format("torch")
    peer = tally_peer(yard, 40)
    loader = zswarm.DataLoader(peer.opt, data, 8, num_workers=1)
    train(peer, (rows["index"] for rows in loader))
    assert counts_of(peer) == [1] * 40
    with pytest.raises(ConfigError, match="without streaming=True"):
        zswarm.DataLoader(peer.opt, data.to_iterable_dataset(), 8)
    with pytest.raises(ConfigError, match="keys train: pass one of its splits"):
        zswarm.DataLoader(peer.opt, datasets.DatasetDict(train=data), 8)


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


def test_what_the_loader_cannot_do_is_refused_with_a_remedy(yard):
    peer = tally_peer(yard, 8)
    for dataset, options, text in [
        (Stream(), {}, "iterable-style.*max_steps"),
        (iter([1]), {}, "iterable-style"),
        ([], {}, "empty"),
        (torch.utils.data.DataLoader([1]), {}, "pass its .dataset"),
        ([1], {"sampler": [0]}, "takes no sampler"),
        ([1], {"drop_last": True}, "takes no drop_last"),
        ([1], {"in_order": False}, "in_order"),
        ([1], {"epochs": 0}, "epochs must be"),
        ([1], {"workers": 2}, "refuses these options"),
    ]:
        with pytest.raises(ConfigError, match=text):
            zswarm.DataLoader(peer.opt, dataset, 4, **options)
    with pytest.raises(ConfigError, match="first argument"):
        zswarm.DataLoader([1, 2], peer.opt, 4)
    older, newer = loader_of(peer), loader_of(peer)
    with pytest.raises(ConfigError, match="a newer zswarm.DataLoader"):
        iter(older)
    with pytest.raises(ConfigError, match="only for training"):
        list(newer)

"""Real processes train beside one whose gradients are a thousand times too large."""

import pytest

from tests.training.peers import FOREVER, METHODS, call_all, each_method
from tests.waiting import PATIENCE

SIZES = (128, 128, 64, 192)


def train(peers, scales, **options):
    for peer in peers:
        peer.call("open", patience=FOREVER, min_group_size=len(peers), **options)
    for peer, size, scale in zip(peers, SIZES, scales, strict=True):
        peer.worker.begin("train", batch_size=size, scale=scale)
    return zip(*(peer.worker.finish(4 * PATIENCE) for peer in peers), strict=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_with_a_bad_peer_ends_as_a_clean_one_does(run, method):
    peers = []
    for _ in SIZES:
        peers.append(run.spawn(peers, actor="tests.training.classifier:Classifier"))
    names, options = {peer.name for peer in peers}, {"method": method, "max_norm_ratio": 10}

    clean, contributors, left_out = train(peers, [1, 1, 1, 1], run_id="clean", **options)
    assert contributors[0] == names and not any(left_out)
    assert len(set(clean)) == 1 and clean[0] < 1  # a guess has 2.08

    guarded, contributors, left_out = train(peers, [1000, 1, 1, 1], run_id="guarded", **options)
    assert contributors[0] == names - {"peer-0"} and left_out == (True, False, False, False)
    assert guarded == (pytest.approx(clean[0], rel=0.02),) * 4

    if method == "DiLoCo":  # once is enough to show what the option is for
        unguarded, _, _ = train(peers, [1000, 1, 1, 1], run_id="unguarded", method=method)
        assert not unguarded[0] < 2 * clean[0]


@each_method
@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.fsdp2)])
def test_a_job_with_one_bad_value_is_left_out_with_all_its_ranks(run, tmp_path, engine, method):
    options = {**method, "max_norm_ratio": 10, "patience": FOREVER, "max_steps": 3}
    honest = run.open_site(engine, tmp_path / "honest", options)
    bad = run.open_site(engine, tmp_path / "bad", options, known=honest)
    call_all(bad, "inflate_second_output", factor=1e4)  # under FSDP only rank 1 holds its row
    call_all(honest + bad, "train_to", epoch=3)
    for counts, total in call_all(honest + bad, "contributions"):
        assert counts == {honest[0].name: (total, 3)}
    for ours, theirs in zip(call_all(honest, "weights"), call_all(bad, "weights"), strict=True):
        assert ours == theirs and max(map(abs, ours)) < 1

import pytest
import torch

from tests.tensors.group import average, randn, run_round, same_bits, workspace
from zswarm.tensors.reduction import trimmed_mean

ROBUST = ["trimmed_mean", "centered_clip"]


@pytest.mark.parametrize("count", [*range(3, 19), 33, 100])
def test_the_trimmed_mean_equals_that_of_a_full_sort(count):
    rows, trim = randn(count, 40_000 if count < 6 else 300, seed=count), max(1, count // 4)
    before, out = rows.clone(), torch.empty(rows.shape[1])
    trimmed_mean(list(rows), [1.0] * count, out)
    torch.testing.assert_close(out, rows.sort(0).values[trim:-trim].mean(0))
    assert same_bits(rows, before)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_centered_clip_of_similar_contributors_is_their_weighted_mean(scale):
    rows, weights = randn(8, 3000, seed=0), [2, 3, 2, 3, 2, 3, 4, 2]
    peers = [[row * scale] for row in rows]
    average(peers, weights, reduction="centered_clip")
    torch.testing.assert_close(peers[0][0] / scale, torch.tensor(weights).float() @ rows / 21)


@pytest.mark.parametrize("reduction", ROBUST)
@pytest.mark.parametrize("count", [3, 4, 8])
@pytest.mark.parametrize(("scale", "lie"), [(1, 1e3), (1, 3e38), (1e-30, 1e-25)])
def test_neither_huge_values_nor_a_huge_weight_move_a_robust_result(reduction, count, scale, lie):
    peers = [[(5 + randn(3000, seed=seed) / 10) * scale] for seed in range(count)]
    peers[1][0].fill_(-lie)
    average(peers, [1, 1e300] + [1] * (count - 2), reduction=reduction)
    assert (peers[0][0] / scale - 5).abs().max() < 1
    assert same_bits(peers[0][0], peers[2][0])


@pytest.mark.parametrize("reduction", ROBUST)
def test_two_contributors_get_their_weighted_mean(reduction):
    peers = [[torch.full((3,), value)] for value in (0.0, 4.0)]
    average(peers, [1, 3], reduction=reduction)
    assert peers[0][0].eq(3).all()


@pytest.mark.parametrize("compression", ["none", "int8"])
@pytest.mark.parametrize("factor", [1000, -1000])
@pytest.mark.parametrize("reduction", ["mean", *ROBUST])
def test_only_robust_training_survives_one_of_eight_scaling_its_gradient(
    reduction, factor, compression
):
    truth, model = randn(50, seed=0), torch.zeros(50)
    gradients = [torch.zeros(50) for _ in range(8)]
    spaces = [workspace([g], compression, reduction, error_feedback=True) for g in gradients]
    for step in range(12 if reduction == "mean" else 60):
        for peer, gradient in enumerate(gradients):
            batch = randn(32, 50, seed=1 + 8 * step + peer)
            gradient.copy_(batch.T @ batch @ (model - truth) / 32)
        gradients[3] *= factor
        run_round(spaces)
        model -= 0.2 * gradients[0]
    assert ((model - truth).norm() < 0.01 * truth.norm()) == (reduction != "mean")


@pytest.mark.parametrize("reduction", ["mean", *ROBUST])
def test_every_reducer_reports_who_is_far_larger_than_the_median(reduction):
    scales = [1e9, 1, 1000, 3, 1, 0]
    peers = [[randn(150_000, seed=seed) * scale] for seed, scale in enumerate(scales)]
    for member in average(peers, [0, 1, 1, 1, 1, 1], reduction=reduction):
        assert member.outliers() == {2: pytest.approx(1000, rel=0.25)}


@pytest.mark.parametrize("scales", [[1, 1000], [0, 0, 1], [1, 2, 5]])
def test_nobody_is_an_outlier_without_a_clear_majority(scales):
    peers = [[randn(999, seed=seed) * scale] for seed, scale in enumerate(scales)]
    assert average(peers)[0].outliers() == {}

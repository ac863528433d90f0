import io

import pytest
import torch

from tests.tensors.group import exchange, randn, run_round, same_bits, workspace
from zswarm.errors import ConfigError


def gradient(seed):
    return randn(3, 16_001, seed=seed)


def make(count, compression="int4", feedback=True):
    tensors = [gradient(seed) for seed in range(count)]
    return tensors, [workspace([t], compression, error_feedback=feedback) for t in tensors]


@pytest.mark.parametrize("weights", [[1, 1], [4, 28], [1, 2, 3, 0]])
def test_errors_cancel_over_rounds_instead_of_adding_up(weights):
    exact = sum(w * gradient(seed) for seed, w in enumerate(weights)) / sum(weights)
    bias = {}
    for feedback in (False, True):
        (tensors, spaces), total = make(len(weights), feedback=feedback), 0
        for _ in range(30):
            for seed, tensor in enumerate(tensors):
                tensor.copy_(gradient(seed))
            run_round(spaces, weights)
            assert same_bits(tensors[0], tensors[1])
            total = total + tensors[0]
        bias[feedback] = (total / 30 - exact).abs().max()
    assert bias[True] < bias[False] / 15


def test_an_abandoned_round_changes_neither_the_residual_nor_the_tensors():
    tensors, spaces = make(2)
    run_round(spaces)
    residual, before = spaces[0].residual()[0], tensors[0].normal_().clone()
    assert residual.abs().max() > 0
    exchange(spaces)
    assert same_bits(spaces[0].residual()[0], residual) and same_bits(tensors[0], before)
    run_round(spaces, [0, 1])
    spaces[0].release()
    assert same_bits(spaces[0].residual()[0], residual)


def test_a_reducer_of_tiny_weight_does_not_blow_up_the_next_round():
    tensors, spaces = make(2, "int8")
    run_round(spaces, [1e-9, 1])
    before = tensors[0].clone()
    run_round(spaces)
    assert (tensors[0] - before).abs().max() < 0.25


def test_a_residual_cannot_push_the_largest_values_to_infinity():
    noise = gradient(0)
    start = noise / noise.abs().amax(1, keepdim=True).div(3)
    start = start.clamp(-1, 1) * torch.finfo(torch.float32).max
    tensors, spaces = make(2)
    for _ in range(4):
        for tensor in tensors:
            tensor.copy_(start)
        run_round(spaces, [1, 15])
        assert tensors[0].isfinite().all() and spaces[0].residual()[0].isfinite().all()


def test_a_saved_residual_resumes_the_same_run():
    (tensors, spaces), (copies, resumed) = make(2), make(2)
    run_round(spaces)
    for space, other, tensor, copy in zip(spaces, resumed, tensors, copies, strict=True):
        torch.save(space.residual(), file := io.BytesIO())
        other.set_residual(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        copy.copy_(tensor)
    run_round(spaces)
    run_round(resumed)
    assert same_bits(tensors[0], copies[0])
    spaces[0].set_residual(None)
    assert spaces[0].residual()[0].eq(0).all()


def test_there_is_no_residual_where_nothing_is_lost():
    assert make(1, "lz4")[1][0].residual() is None
    assert make(1, feedback=False)[1][0].residual() is None
    space = workspace([torch.arange(500), torch.zeros(500).half()], "int8", error_feedback=True)
    assert [(t.numel(), t.dtype) for t in space.residual()] == [
        (0, torch.float32),
        (500, torch.float32),
    ]


@pytest.mark.parametrize("residual", [[], [torch.zeros(3)], [gradient(0) / 0], [None], "x"])
def test_a_residual_that_does_not_fit_is_refused(residual):
    with pytest.raises(ConfigError, match="residual"):
        make(1)[1][0].set_residual(residual)

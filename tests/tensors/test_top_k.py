"""The sparse codec, and the rounds that carry it."""

import numpy as np
import pytest
import torch

from tests.tensors.group import CHUNK, randn, run_round, same_bits, workspace
from zswarm.tensors import top_k
from zswarm.tensors.codecs import BUILT_IN
from zswarm.tensors.errors import BadPayload, NonFinite
from zswarm.tensors.top_k import TILE, TopK
from zswarm.tensors.workspace import Workspace

CODEC = TopK(64)


def rounded(values, codec=CODEC):
    out = torch.empty_like(values)
    codec.decode(memoryview(bytes(codec.encode(values))), out)
    return out


def all_gather(spaces, weights):
    attempts = [space.begin(CHUNK, weights, own, True) for own, space in enumerate(spaces)]
    for chunk in range(len(attempts[0].sizes)):
        payloads = [a.encode(chunk) if w else None for a, w in zip(attempts, weights, strict=True)]
        for attempt in attempts:
            attempt.reduce(chunk, payloads)
    for attempt in attempts:
        attempt.commit()
    return attempts


@pytest.mark.parametrize("kept", [1, 3, 32, 64, 100, 1024])
def test_each_tile_keeps_its_largest_values_with_their_signs(kept):
    codec, values = TopK(kept), randn(3 * TILE, seed=kept)
    out, tiles = rounded(values, codec).view(3, TILE), values.view(3, TILE)
    sent = out != 0
    assert sent.sum(1).tolist() == [kept] * 3
    smallest_sent = tiles.abs().masked_fill(~sent, 99).amin(1)
    assert (smallest_sent >= 0.999 * tiles.abs().masked_fill(sent, 0).amax(1)).all()
    assert torch.equal(out[sent].sign(), tiles[sent].sign())
    assert (out - tiles)[sent].norm() < 0.2 * tiles[sent].norm()
    assert len(codec.encode(values)) == codec.wire_bytes(3 * TILE, torch.float32)
    assert TopK.named(codec.name).kept == kept


def test_the_format_is_the_one_that_the_manual_describes():
    values = torch.zeros(TILE)
    values[5::64] = torch.tensor([1.0, -4.0]).repeat(32)
    fields, marks = bytes([5 << 2, 5 << 2 | 3] * 32), b"\x55" * 16
    assert bytes(CODEC.encode(values)) == b"\x80\x3f\x80\x40" + fields + marks
    assert 8 * CODEC.wire_bytes(TILE, torch.float32) / TILE < 0.165


@pytest.mark.parametrize("codec", [CODEC, BUILT_IN["int2"]], ids=["top-k", "int2"])
@pytest.mark.filterwarnings("error")
def test_two_bits_never_enlarge_the_error_and_keep_unused_rows_zero(codec):
    noise, largest = randn(TILE, seed=0), torch.finfo(torch.float32).max
    few = torch.zeros(TILE).index_fill_(0, torch.arange(0, TILE, 128), 3.0)
    spread = noise * 10 ** (randn(TILE, seed=1) * 6)
    for values in (noise, few, spread, noise * 0, noise * 1e-40, noise.sign() * largest):
        out = rounded(values, codec)
        assert (out.double() - values).norm() <= values.double().norm()
        assert out.isfinite().all() and not out[values == 0].any()
    assert torch.equal(rounded(few, codec), few)
    assert (rounded(noise, BUILT_IN["int2"]) - noise).norm() < 0.36 * noise.norm()


def damaged(at, value):
    values = torch.zeros(TILE)
    values[:64] = 1
    payload = bytearray(CODEC.encode(values))
    payload[at] = value
    return bytes(payload)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (damaged(slice(5, 6), b"\0"), "repeat"),
        (damaged(slice(4, 6), b"\4\0"), "out of order"),
        (damaged(slice(80, 81), b"\1"), "number of indices"),
        (damaged(slice(68, 69), b"\0"), "number of indices"),
        (damaged(slice(0, 2), b"\xc0\x7f"), "magnitude"),
        (damaged(slice(2, 4), b"\x80\xbf"), "magnitude"),
        (damaged(slice(0, 1), b""), "bytes instead of"),
    ],
    ids=["repeated", "unordered", "extra", "missing", "nan", "negative", "short"],
)
def test_a_malformed_chunk_is_blamed_on_its_sender(payload, reason):
    tensor = torch.ones(TILE)
    attempt = workspace([tensor], CODEC).begin(CHUNK, [1, 1], 0, True)
    with pytest.raises(BadPayload, match=reason) as caught:
        attempt.reduce(0, [attempt.encode(0), payload])
    assert caught.value.index == 1 and tensor.eq(1).all()


@pytest.mark.parametrize("shape", [(128, 192), (130, 128), (64, 2, 64), (128, 100), (5000,), ()])
def test_tiling_can_be_undone_and_puts_squares_together(shape):
    values = torch.arange(float(np.prod(shape))).view(shape)
    top_k.to_tiles(tiled := values.clone())
    assert torch.equal(top_k.from_tiles(tiled), values)
    if shape in ((128, 192), (130, 128)):
        assert torch.equal(tiled.flatten()[TILE : 2 * TILE], values[:64, 64:128].flatten())


def test_all_members_gather_the_same_weighted_mean_whatever_their_threads_and_denormals():
    def choose(name, size):
        return "none" if size < 100 else CODEC

    def inputs(seed):
        tiny = randn(TILE, seed=seed) * 2.0**-99
        return [randn(5 * TILE, seed=seed), tiny, randn(50, seed=seed).double(), torch.tensor(seed)]

    weights, results, usual = [3.0, 0.0, 1.0, 7.0], [], torch.get_num_threads()
    try:
        for threads, flush in ((1, False), (3, True)):
            torch.set_num_threads(threads)
            torch.set_flush_denormal(flush)
            peers = [inputs(seed) for seed in range(4)]
            all_gather([workspace(tensors, choose) for tensors in peers], weights)
            results += peers
    finally:
        torch.set_num_threads(usual)
        torch.set_flush_denormal(False)
    assert all(same_bits(a, b) for other in results for a, b in zip(results[0], other, strict=True))
    for index, send in ((0, rounded), (2, lambda values: values)):
        mean = sum(w * send(inputs(seed)[index]) for seed, w in enumerate(weights)) / 11
        torch.testing.assert_close(results[0][index], mean)
    assert results[0][3] == 0


def test_scatter_reduce_gives_the_same_mean_in_int8_also_through_a_helper():
    gathered, scattered = ([[randn(12 * TILE, seed=seed)] for seed in range(2)] for _ in range(2))
    all_gather([workspace(tensors, CODEC) for tensors in gathered], [1.0, 2.0])
    spaces = [workspace(tensors, CODEC) for tensors in scattered]
    run_round(spaces, [1.0, 2.0], auxiliary=Workspace(spaces[0].schema, None))
    assert same_bits(scattered[0][0], scattered[1][0])
    torch.testing.assert_close(scattered[0][0], gathered[0][0], atol=0.02, rtol=0)


def test_feedback_keeps_the_decayed_rest_and_changes_only_with_a_commit():
    values = [randn(TILE, seed=seed) for seed in range(2)]
    spaces = [workspace([v.clone()], TopK(64, 0.5), error_feedback=True) for v in values]
    spaces[0].begin(CHUNK, [1, 1], 0, True).encode(0)
    assert not spaces[0].residual()[0].any()
    all_gather(spaces, [1, 1])
    assert torch.equal(spaces[0].residual()[0], 0.5 * (values[0] - rounded(values[0])))


@pytest.mark.parametrize("reduction", ["mean", "centered_clip"])
def test_a_huge_update_is_named_and_under_clipping_limited(reduction):
    peers = [[randn(TILE, seed=seed) * (1000 if seed == 2 else 1)] for seed in range(4)]
    attempts = all_gather([workspace(tensors, CODEC, reduction) for tensors in peers], [1.0] * 4)
    assert all(list(attempt.outliers()) == [2] for attempt in attempts)
    assert (peers[0][0].abs().max() < 4) == (reduction == "centered_clip")


def test_a_nan_is_not_encoded_away():
    values = torch.ones(TILE).index_fill_(0, torch.tensor([7]), torch.nan)
    with pytest.raises(NonFinite):
        workspace([values], CODEC).begin(CHUNK, [1, 1], 0, True).encode(0)

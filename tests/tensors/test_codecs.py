import random

import numpy as np
import pytest
import torch

from tests.tensors.group import CHUNK, average, randn, same_bits, workspace
from zswarm.errors import ConfigError
from zswarm.tensors.codecs import BUILT_IN, Codec, Int8
from zswarm.tensors.errors import BadPayload, NonFinite

LOSSY = ["fp16", "bf16", "int8", "int4"]


def encode(name, values):
    return memoryview(bytes(BUILT_IN[name].encode(values)))


def decode(name, payload, like):
    out = torch.empty_like(like)
    BUILT_IN[name].decode(payload, out)
    return out


def stated_bound(name, values):
    """The table of docs/compression.md."""
    size = values.double().abs().view(-1, 128)
    peak = size.amax(1, keepdim=True).expand_as(size)
    bound = {
        "fp16": size * 2**-11 + peak * 2**-39,
        "bf16": size * 2**-8,
        "int8": peak / 253,
        "int4": peak / 13.99,
    }[name]
    return bound.reshape(-1) + torch.finfo(values.dtype).tiny


def samples(dtype):
    info, noise = torch.finfo(dtype), randn(1024, seed=0).to(dtype)
    unit = noise / noise.abs().max()
    yield from (noise * scale for scale in (0, 1, 1e-8, 1e6, info.tiny, info.tiny * 1e3))
    yield from (unit * info.max, unit * info.tiny * info.eps * 50)
    for constant in (0.1, -3, info.max, -info.max, info.tiny, info.tiny * info.eps):
        yield torch.full_like(noise, constant)
    yield noise * torch.logspace(-30, 30, 1024, dtype=dtype)
    yield noise * 10 ** (randn(1024, seed=1).to(dtype) * 6)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in LOSSY]
    + [(name, torch.float64) for name in LOSSY if name != "bf16"],
)
@pytest.mark.filterwarnings("error")
def test_lossy_codecs_keep_their_stated_error_at_every_magnitude(name, dtype):
    for values in samples(dtype):
        before = values.clone()
        payload = encode(name, values)
        error = (decode(name, payload, values).double() - values.double()).abs()
        assert (error <= stated_bound(name, values)).all()
        assert error[values == 0].eq(0).all()
        assert len(payload) == BUILT_IN[name].wire_bytes(len(values), dtype)
        assert same_bits(values, before)


@pytest.mark.parametrize("name", LOSSY)
def test_decoding_does_not_depend_on_whether_denormals_are_flushed(name):
    for values in samples(torch.float32):
        payload = encode(name, values)
        expected = decode(name, payload, values)
        torch.set_flush_denormal(True)
        try:
            flushed = decode(name, payload, values)
        finally:
            torch.set_flush_denormal(False)
        assert same_bits(flushed, expected)


def test_the_formats_are_those_that_the_manual_describes():
    values = randn(256, seed=0)
    scales = np.abs(values.numpy()).reshape(2, 128).max(1, keepdims=True)
    for name, top in (("int8", 127), ("int4", 7)):
        levels = np.rint(values.numpy().reshape(2, 128) / (scales / top)).astype(np.int8)
        packed = levels if name == "int8" else levels[0] + 16 * levels[1]
        assert encode(name, values) == (scales / top).tobytes() + packed.tobytes()
        decoded = decode(name, encode(name, values), values)
        assert np.array_equal(decoded.numpy().reshape(2, 128), levels * (scales / top))
    assert encode("fp16", torch.ones(128)) == np.full(128, 2**14, "<f2").tobytes() + b"\xf2"


@pytest.mark.parametrize(
    ("name", "ratio"), [("fp16", 1.99), ("bf16", 2), ("int8", 3.87), ("int4", 7.5)]
)
def test_wire_sizes_reach_the_stated_ratios(name, ratio):
    assert 4e6 / workspace([torch.zeros(10**6)], name).wire_bytes >= ratio


@pytest.mark.parametrize("name", LOSSY)
def test_a_small_valued_tensor_keeps_its_precision_beside_a_huge_one(name):
    small = randn(201, seed=0) * 1e-8
    tensors = [torch.full((333,), 1e9), small.clone(), torch.full((333,), 1e9)]
    average([tensors], compression=name)
    assert 0 < (tensors[1] - small).abs().max() <= small.abs().max() / 13.99


@pytest.mark.parametrize("name", LOSSY)
def test_what_a_codec_cannot_shrink_travels_exactly(name):
    tensors = [randn(3, seed=0).bfloat16(), torch.arange(999) * (2**50 + 1)]
    before = [tensor.clone() for tensor in tensors]
    assert sum(average([tensors], compression=name)[0].sizes) == 6 + 999 * 8
    assert all(map(same_bits, tensors, before))


def test_lz4_shrinks_sparse_values_and_leaves_dense_ones_alone():
    dense, sparse = randn(2**16, seed=0), torch.zeros(2**16)
    sparse[5000:5500] = dense[:500]
    assert encode("lz4", dense) == dense.numpy().tobytes()
    assert len(encode("lz4", sparse)) < sparse.nbytes / 50
    for values in (dense, sparse, dense[:1], sparse[:9]):
        assert same_bits(decode("lz4", encode("lz4", values), values), values)


def test_lz4_that_expands_past_the_chunk_is_refused():
    with pytest.raises(ValueError, match="lz4"):
        decode("lz4", encode("lz4", torch.zeros(2**16)), torch.zeros(2**12))


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.filterwarnings("error")
def test_random_bytes_give_a_finite_mean_or_are_blamed(name):
    rng, tensor = random.Random(0), randn(256, seed=0)
    attempt = workspace([tensor], name).begin(CHUNK, [1] * 3, 0)
    good, blamed = bytes(attempt.encode(0)), []
    for _ in range(300):
        bad = rng.randbytes(rng.choice([len(good), len(good), rng.randrange(2000)]))
        try:
            result = attempt.reduce(0, [None, bad, good])
        except (BadPayload, NonFinite) as fault:
            blamed.append(fault.index)
        else:
            assert decode(name, memoryview(result), tensor).isfinite().all()
            attempt.outliers()
    assert set(blamed) == {1}


class Signs(Codec):
    """Careless on purpose: it overwrites its input and reuses its output."""

    name = "signs"
    block = 8

    def __init__(self):
        self.buffer = np.zeros(2**12, np.uint8)

    def encode(self, values):
        packed = np.packbits(values.numpy() > 0)
        values.zero_()
        self.buffer[: len(packed)] = packed
        return self.buffer[: len(packed)]

    def decode(self, payload, out):
        bits = np.unpackbits(torch.frombuffer(payload, dtype=torch.uint8).numpy())
        out.copy_(torch.from_numpy(bits).view_as(out) * 2.0 - 1)


@pytest.mark.filterwarnings("error")
def test_a_custom_codec_carries_a_round_and_cannot_harm_the_tensors():
    start = randn(2 * CHUNK + 3, seed=0)
    peers = [[start.clone()] for _ in range(2)]
    attempt = workspace(peers[0], Signs()).begin(CHUNK, [1, 1], 0)
    first = attempt.encode(0)
    assert first != attempt.encode(1)
    with pytest.raises(BadPayload, match="codec 'signs' failed"):
        attempt.store(0, b"short")
    assert same_bits(peers[0][0], start)
    average(peers, compression=Signs())
    assert same_bits(peers[0][0], start.sign()) and same_bits(peers[1][0], start.sign())


def test_a_custom_codec_is_told_what_it_does_wrong():
    def variant(base, **attributes):
        return type("Variant", (base,), attributes)()

    for codec, words in [
        (variant(Int8), "name of its own"),
        (variant(Signs, name="two words"), "Variant.name"),
        (variant(Signs, block=3), "Variant.block"),
        (variant(Signs, encode=lambda self, values: values), "must return bytes"),
        (Signs, "instance of zswarm.Codec"),
    ]:
        with pytest.raises(ConfigError, match=words):
            average([[torch.ones(8)]], compression=codec)

import collections
import itertools
import pickle
import random
import struct
import subprocess
import sys
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch

from zswarm.errors import ConfigError
from zswarm.wire import limits, values
from zswarm.wire.base import Malformed
from zswarm.wire.values import decode_value, encode_value

NUMPY, TENSOR = msgpack.ExtType(2, b""), msgpack.ExtType(3, b"")


def echo(value):
    return decode_value(encode_value(value))


def framed(tree, blobs=b""):
    tree = tree if isinstance(tree, bytes) else msgpack.packb(tree)
    return struct.pack("<I", len(tree)) + tree + blobs


def nested(depth):
    return [nested(depth - 1)] if depth else np.float32(1)


@pytest.mark.parametrize(
    "value",
    [
        None,
        [True, -(2**63), 2**64 - 1, 0.1, float("inf"), "é\n", b"\0", [], (), {}],
        {1: (2, [3, (4,)]), (1, "a"): None, b"k": 1.5, None: ()},
        {b"nd": True, b"kind": b"O", b"type": "|O", b"data": pickle.dumps(1)},
        [np.float64(1.5), np.int8(-3), np.bool_(True), np.complex64(1j), {np.int64(1): 2}],
        nested(limits.MAX_VALUE_DEPTH),
    ],
)
def test_values_arrive_with_their_types(value):
    assert repr(echo(value)) == repr(value)


def test_kinds_of_dict_and_tuple_arrive_as_the_plain_one():
    sent = [collections.OrderedDict(b=1, a=2), collections.Counter([3]), torch.Size([2])]
    sent.append(collections.defaultdict(list, x=[]))
    assert repr(echo(sent)) == "[{'b': 1, 'a': 2}, {3: 1}, (2,), {'x': []}]"


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", "f8", "c16"])
def test_arrays_of_any_order_arrive_equal_and_writable(dtype):
    base = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for array in (base, base.T, base[:, ::-2], base[:0], base[0, 0, 1, ...]):
        found = echo(array)
        assert isinstance(found, np.ndarray) and found.flags.writeable
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float8_e5m2", "complex64"])
@pytest.mark.filterwarnings("error")
def test_tensors_of_any_dtype_and_stride_arrive_equal_and_writable(dtype):
    base = torch.arange(12).view(3, 4).to(getattr(torch, dtype))
    for tensor in (base, base.T, base[:0], base[1, 1], base[:1].expand(5, 4), base.conj()):
        with torch.inference_mode():
            found = echo(tensor)
        assert found.dtype == tensor.dtype and found.tolist() == tensor.tolist()
        found.copy_(tensor)


def test_an_optimizers_state_arrives_exactly():
    layer = torch.nn.Linear(3, 2)
    adam = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    adam.step()
    state, weight = echo([adam.state_dict(), layer.weight])
    assert state["param_groups"] == adam.state_dict()["param_groups"]
    torch.testing.assert_close(state["state"], adam.state_dict()["state"], rtol=0, atol=0)
    assert torch.equal(weight, layer.weight) and not weight.requires_grad


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [0, {1, 2}]}, r"value\['a'\]\[1\]: it is a set"),
        ((2**64,), r"value\[0\].*64 bits"),
        (np.array([None]), "dtype object"),
        (np.ma.array([1]), "MaskedArray"),
        ("\ud800", "Unicode"),
        ([torch.eye(2).to_sparse()], "sparse"),
        (nested(limits.MAX_VALUE_DEPTH + 1), "nested"),
    ],
    ids=range(7),
)
def test_what_cannot_be_sent_is_named_with_its_place(value, words):
    with pytest.raises(ConfigError, match=words):
        encode_value(value)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        framed(None) + b"x",
        framed(b"\xc0\xc0"),
        framed([1, 2])[:-1],
        framed(b"\x91" * 5000 + b"\xc0"),
        framed(b"\xdd\x00\x3f\xff\xff" * 60),
        framed(b"\xdb\xff\xff\xff\xff"),
        framed(b"\x81\x90\x00"),
        framed(msgpack.Timestamp(1)),
        framed([NUMPY, "|O", [1], True], bytes(8)),
        framed([NUMPY, "<f4", [2**40], True], bytes(4)),
        framed([NUMPY, "<f4", [-1], True], bytes(4)),
        framed([TENSOR, "bool", [1], True], b"\2"),
        framed([TENSOR, "load", [1], True], bytes(4)),
        framed([TENSOR, "float32", [0, 2**62, 2**62], True]),
    ],
    ids=range(15),
)
def test_bad_bytes_are_malformed_in_little_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            decode_value(data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_both_sides_draw_the_limit_on_items_at_the_same_place(monkeypatch):
    value = [(1, 2), {3: np.zeros(1)}]
    data = encode_value(value)
    monkeypatch.setattr(values, "MAX_ITEMS", 10)
    assert echo(value) == value
    monkeypatch.setattr(values, "MAX_ITEMS", 9)
    with pytest.raises(ConfigError, match="over 9 items"):
        encode_value(value)
    with pytest.raises(Malformed, match="over 9 items"):
        decode_value(data)


def test_damaged_bytes_are_malformed_or_a_value_that_can_be_sent_on():
    good = encode_value({1: (np.ones((2, 1)), np.int8(1)), "t": [torch.ones(2, 0), b"x", 0.5]})
    rng, refused = random.Random(0), 0
    for _ in range(10_000):
        data = bytearray(good)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            encode_value(decode_value(data))
        except Malformed:
            refused += 1
    assert 0 < refused < 10_000


def test_values_schemas_and_faults_work_without_importing_torch():
    script = (
        "import sys, numpy, zswarm.tensors.errors, zswarm.wire.values as v;"
        "v.decode_value(v.encode_value([numpy.ones(2)]));"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_dict_whose_keys_were_chosen_to_collide_is_malformed():
    zeros = [n * sys.hash_info.modulus for n in range(8)]
    keys = list(itertools.product(zeros, repeat=3))
    assert len(set(map(hash, keys))) == 1
    for fine in (keys[: values.MAX_ALIKE_KEYS], list(itertools.product(range(-9, 9), repeat=3))):
        assert list(echo(dict.fromkeys(fine))) == fine
    with pytest.raises(Malformed, match="keys of one hash"):
        echo(dict.fromkeys(keys[: values.MAX_ALIKE_KEYS + 1]))

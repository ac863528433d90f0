import itertools
import random

import pytest

from zswarm.wire.base import Malformed
from zswarm.wire.schema import MAX_TENSORS, Schema, TensorSpec

CONV = TensorSpec("unet.conv_in.weight", (320, 4, 3, 3), "float32")


def variant(reduction="mean", named=True, **changes):
    fields = {"name": "z", "shape": CONV.shape, "dtype": "float32", **changes}
    return Schema([CONV, TensorSpec(**fields)], reduction, named=named)


DIFFERENCES = {
    "tensor 'z' is (320, 4, 3, 3) here, (9,) there": variant(shape=(9,)),
    "tensor 'z' is float32 here, int64 there": variant(dtype="int64"),
    "tensor 'z' is not tied here, tied to tensor 'unet.conv_in.weight' there": variant(tie=0),
    "tensor 'z' has compression 'none' here, 'int8' there": variant(codec="int8"),
    "the reduction is 'mean' here, 'trimmed_mean' there": variant("trimmed_mean"),
    "tensor 'z' exists here, but not there": variant(name="y"),
    "the tensors are a mapping from names here, a sequence there": variant(named=False),
    "tensor 'zz\\x1b' exists there, but not here": Schema(
        [*variant().entries, TensorSpec("zz\x1b", (), "bool")], named=True
    ),
}


@pytest.mark.parametrize("words", DIFFERENCES)
def test_a_difference_names_the_tensor_and_both_sides(words):
    assert variant().difference(DIFFERENCES[words]) == words


def test_digests_differ_exactly_when_there_is_a_difference():
    others = [Schema([]), Schema([], named=True), Schema([CONV]), variant(name="module.z")]
    others += [variant(named=False, name="1"), Schema(variant().entries[::-1], named=True)]
    for one, two in itertools.product([variant(), *DIFFERENCES.values(), *others], repeat=2):
        assert (one.digest == two.digest) == (one.difference(two) is None)
        same_state = one.difference(two, codecs=False) is None
        assert (one.state_digest == two.state_digest) == same_state


def test_state_does_not_depend_on_codecs_or_the_reduction():
    assert variant("centered_clip", codec="int4").state_digest == variant().state_digest


def test_a_schema_survives_the_wire_and_counts_ties_once():
    schema = Schema.decode(variant(tie=0).encode())
    assert schema.entries == variant(tie=0).entries and schema.named
    assert (schema.elements, schema.nbytes, len(schema.digest)) == (11520, 46080, 32)


@pytest.mark.parametrize(
    "schema",
    [
        variant(dtype="object"),
        variant(shape=(-1,)),
        variant(shape=(2**30, 2**30)),
        variant(shape=(1,) * 33),
        variant(tie=1),
        variant(tie=7),
        variant(tie=0, shape=(1,)),
        variant(codec="a\nb"),
        variant(name="n" * 1001),
        Schema([TensorSpec("", (), "bool")] * (MAX_TENSORS + 1)),
    ],
    ids=itertools.count(),
)
def test_an_impossible_schema_is_malformed(schema):
    with pytest.raises(Malformed):
        Schema.decode(schema.encode())


def test_damaged_bytes_are_malformed_or_a_usable_schema():
    rng, good, refused = random.Random(0), variant(tie=0).encode(), 0
    for _ in range(3000):
        data = bytearray(good)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            schema = Schema.decode(data)
        except Malformed:
            refused += 1
        else:
            assert (schema.difference(variant()) or "").isprintable() and schema.nbytes >= 0
    assert 0 < refused < 3000

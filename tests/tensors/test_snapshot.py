import os
import struct

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zswarm import segments
from zswarm.errors import ConfigError
from zswarm.tensors.snapshot import layout
from zswarm.tensors.snapshot.donor_copy import Snapshot, SnapshotAbandoned
from zswarm.tensors.snapshot.joiner_copy import SnapshotCopy
from zswarm.tensors.snapshot.layout import SnapshotLayout, unpack
from zswarm.tensors.tensorset import TensorSet
from zswarm.wire.base import Malformed
from zswarm.wire.schema import Schema
from zswarm.wire.values import encode_value

linux_only = pytest.mark.skipif(not segments.shareable(), reason="needs Linux")


def take(tensors, metadata=None):
    schema = TensorSet(tensors).schema
    layout = SnapshotLayout(schema, tensors, metadata)
    snapshot = Snapshot(layout.size)
    return schema, snapshot, snapshot.fill(layout, lambda: True).result()


def carry(tensors, metadata=None):
    schema, snapshot, manifest = take(tensors, metadata)
    copy = SnapshotCopy(manifest)
    for index in reversed(range(manifest.chunks)):
        assert copy.store(index, *snapshot.read(index, True))
    return copy.unpack(schema)


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected.detach().cpu(), rtol=0, atol=0, equal_nan=True)
        return
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert found == expected


def odd_tensors(device="cpu"):
    with torch.device(device):
        tied = torch.nn.Parameter(torch.randn(70, 33))
        return [
            tied,
            torch.randn(3).bfloat16(),
            torch.randn(301, 257, dtype=torch.float64).T,
            torch.randn(1, 9000, 4)[:, :, 1],
            torch.randn(5, 3)[:1, 1],
            torch.empty(0, 4),
            torch.tensor(float("nan")),
            torch.arange(5000) % 3 == 0,
            torch.arange(7, dtype=torch.int8),
            tied,
        ]


def test_tensors_of_any_dtype_shape_and_stride_arrive_exactly(monkeypatch):
    check_odd_tensors(monkeypatch, "cpu")


def check_odd_tensors(monkeypatch, device):
    monkeypatch.setattr(layout, "SLICE_BYTES", 10_000)
    tensors = odd_tensors(device)
    found, metadata = carry(tensors, {"again": tensors})
    assert_same(found, tensors)
    assert_same(metadata, {"again": tensors})
    assert found[0] is found[-1]


leaves = st.sampled_from(
    [
        *(None, 0, 1, True, 2.5, "x", b"y", torch.tensor(3.0), torch.randn(2000), np.arange(3)),
        *(np.arange(2000.0).reshape(40, 50).T, torch.randn(600, dtype=torch.complex64).conj()),
    ]
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(
            st.integers(0, 9) | st.text(max_size=2) | st.just((0, 1)), inner, max_size=3
        )
    ),
    max_leaves=8,
)


@given(trees)
def test_nested_metadata_keeps_its_types_keys_and_arrays(metadata):
    assert_same(carry([torch.ones(2)], metadata)[1], metadata)


def test_a_loaded_optimizer_steps_like_the_original():
    ours, theirs = (torch.nn.Parameter(torch.ones(3000)) for _ in range(2))
    first, second = torch.optim.Adam([ours]), torch.optim.Adam([theirs])
    ours.grad = theirs.grad = torch.randn(3000)
    first.step()
    (theirs.data,), state = carry([ours], first.state_dict())
    second.load_state_dict(state)
    first.step()
    second.step()
    assert torch.equal(ours, theirs)


def test_thousands_of_tiny_tensors_share_chunks():
    tensors = [torch.randn(3) for _ in range(3000)]
    assert take(tensors)[2].chunks == 3
    assert torch.equal(torch.cat(carry(tensors)[0]), torch.cat(tensors))


def test_the_manifest_depends_on_the_values_alone():
    values = torch.randn(300, 200)
    manifest = take([values], {"n": 1})[2]
    assert take([values.T.contiguous().T], {"n": 1})[2] == manifest
    assert take([values], {"n": 2})[2] != manifest
    values[-1, -1] += 1
    assert take([values], {"n": 1})[2] != manifest


def test_only_chunks_that_shrink_are_compressed():
    _, snapshot, _ = take([torch.randn(100_000), torch.zeros(100_000)])
    assert not snapshot.read(0, True)[1]
    view, packed = snapshot.read(8, True)
    assert packed and len(view) < snapshot.chunk_bytes / 50
    assert not snapshot.read(8, False)[1]


def test_a_wrong_chunk_is_not_kept():
    _, snapshot, manifest = take([torch.randn(100_000)])
    copy, good = SnapshotCopy(manifest), bytes(snapshot.read(0, False)[0])
    for payload in (good[:-1], good + b"x", b"", bytes([good[0] ^ 1]) + good[1:]):
        assert not copy.store(0, payload, False)
        assert not copy.store(0, payload, True)
    assert not copy.store(1, good, False)
    assert copy.store(0, good, False)


@linux_only
def test_a_local_reader_gets_nothing_once_the_snapshot_is_freed():
    _, snapshot, manifest = take([torch.randn(100_000)])
    reading = SnapshotCopy(manifest).copy_from(snapshot.handle, [0, 1])
    assert next(reading)
    snapshot.free()
    assert list(reading) == [False]
    with pytest.raises(SnapshotAbandoned):
        snapshot.read(0, False)


def test_systems_without_memfd_or_pread_use_a_temporary_file(monkeypatch):
    for name in ("memfd_create", "preadv", "pwritev"):
        monkeypatch.delattr(os, name, raising=False)
    tensors = odd_tensors()
    assert take(tensors)[1].handle == ""
    assert_same(carry(tensors)[0], tensors)


def test_the_copy_stops_when_nobody_wants_it():
    tensors = [torch.zeros(100)]
    layout = SnapshotLayout(TensorSet(tensors).schema, tensors, None)
    with pytest.raises(SnapshotAbandoned):
        Snapshot(layout.size).fill(layout, lambda: False)


@linux_only
def test_a_kept_tensor_does_not_pin_the_rest_of_the_download():
    kept = torch.randn(5000)
    tensors, metadata = carry([torch.ones(8 << 20)], [torch.ones(8 << 20), kept])
    before = psutil.Process().memory_info().rss
    survivor = metadata[1][10:]
    del tensors, metadata
    assert before - psutil.Process().memory_info().rss > 60 << 20
    assert torch.equal(survivor, kept[10:])


def test_what_cannot_travel_is_named():
    tensors = [torch.zeros(2)]
    schema = TensorSet(tensors).schema
    with pytest.raises(ConfigError, match=r"metadata\['a'\]\[1\]: it is a set"):
        SnapshotLayout(schema, tensors, {"a": (0, set())})
    with pytest.raises(ConfigError, match="dtype"):
        SnapshotLayout(schema, tensors, np.full(5000, None))
    loop = []
    loop.append(loop)
    with pytest.raises(ConfigError, match="holds itself"):
        SnapshotLayout(schema, tensors, loop)
    with pytest.raises(ConfigError, match="no longer"):
        SnapshotLayout(schema, [torch.zeros(3)], None)


def with_outline(value, body=b"", length=None):
    outline = encode_value(value)
    return body + outline + struct.pack("<Q", len(outline) if length is None else length)


@pytest.mark.parametrize(
    "data",
    [
        b"short",
        with_outline(None, length=2**60),
        with_outline(None, length=2),
        with_outline(None, bytes(64)),
        with_outline(()),
        with_outline((torch.empty(0), [2**40], 1), bytes(64)),
        with_outline((torch.empty(0), [-4, -4], 1), bytes(64)),
        with_outline(("float32", [16], 1), bytes(64)),
        with_outline((torch.empty(0, dtype=torch.bool), [64], 1), b"\x02" * 64),
        with_outline((torch.tensor([[7]]), torch.ones(1), [3], 2)),
        with_outline((torch.tensor([[0]]), torch.ones(1), ["3"], 2)),
        with_outline((torch.tensor([[0]]), None, [3], 2)),
        with_outline([torch.ones(1), (1, 3)]),
    ],
    ids=lambda data: str(len(data)),
)
def test_a_state_that_lies_about_its_sizes_is_malformed(data):
    array = np.frombuffer(bytearray(data), np.uint8)
    with pytest.raises(Malformed):
        unpack(Schema([]), len(data), lambda start, length: array[start : start + length])

"""Targets for the bytes that become tensors: snapshots, their chunks, and the chunks of rounds."""

from __future__ import annotations

import itertools

import lz4.block
import numpy as np
import torch
import xxhash

from bench.fuzzing import Target
from bench.fuzzing.wire import frame_value, unframe_value
from zswarm.tensors.codecs import BUILT_IN
from zswarm.tensors.snapshot import differences
from zswarm.tensors.snapshot.joiner_copy import SnapshotCopy
from zswarm.tensors.snapshot.layout import SnapshotLayout, encode_outline, unpack
from zswarm.tensors.tensorset import TensorSet
from zswarm.tensors.top_k import TILE, TopK
from zswarm.wire.base import Malformed
from zswarm.wire.transfer import MIN_CHUNK_BYTES, Manifest

_TENSORS = [torch.ones(3, 2), torch.zeros(5, dtype=torch.bool), torch.ones(0)]
_SCHEMA = TensorSet(_TENSORS, "none", "mean").schema
_TENSOR_BYTES = 128
_ARRAY_BYTES = 4096  # the smallest that leaves the outline
_METADATA = (
    None,
    [1, (2, "three"), {0: torch.ones(2)}],
    [torch.zeros(32, 32), np.zeros(_ARRAY_BYTES, bool), (torch.zeros(2048, dtype=torch.half),)],
)


def _layout(data: bytes) -> bool:
    """After a first byte below 4 comes the outline of that many arrays; otherwise a whole state."""
    state = data[1:]
    if data[:1] < b"\4":
        outline = frame_value(state)
        arrays = bytes(_TENSOR_BYTES + _ARRAY_BYTES * sum(data[:1]))
        state = arrays + outline + len(outline).to_bytes(8, "little")
    memory, regions = np.frombuffer(bytearray(state), np.uint8), []

    def region(start: int, length: int) -> np.ndarray:
        assert 0 <= start <= start + length <= len(memory), "a region outside the state"
        regions.append((start, start + length))
        return memory[start : start + length]

    try:
        tensors, _ = unpack(_SCHEMA, len(memory), region)
    except Malformed:
        return False
    assert [(t.shape, t.dtype) for t in tensors] == [(t.shape, t.dtype) for t in _TENSORS]
    assert all(one[1] == two[0] for one, two in itertools.pairwise(sorted(regions)))
    return True


def _layout_seeds() -> list[bytes]:
    seeds = []
    for metadata in _METADATA:
        outline = encode_outline(metadata, large := [])
        seeds.append(bytes([len(large)]) + unframe_value(outline))
        seeds.append(b"\xff" + b"".join(SnapshotLayout(_SCHEMA, _TENSORS, metadata).pieces()))
    return seeds


_CHUNK = bytes(range(50)) * 8
_MANIFEST = Manifest(len(_CHUNK), MIN_CHUNK_BYTES, xxhash.xxh3_128_digest(_CHUNK))


def _chunk(data: bytes) -> bool:
    """The first byte says whether the rest is compressed."""
    copy = SnapshotCopy(_MANIFEST)
    kept = copy.store(0, memoryview(data[1:]), data[:1] != b"\0")
    assert copy._memory[:] == (_CHUNK if kept else bytes(len(_CHUNK)))
    return kept


def _chunk_seeds() -> list[bytes]:
    return [b"\0" + _CHUNK, b"\1" + lz4.block.compress(_CHUNK, store_size=False)]


_OLD_CHUNK = b"\xff\xff" + _CHUNK[2:-3]


def _difference(data: bytes) -> bool:
    """Whatever a donor sends, a follower keeps the right chunk or none, and its old one."""
    old = SnapshotCopy(Manifest(len(_OLD_CHUNK), MIN_CHUNK_BYTES, b""))
    old._memory[:] = _OLD_CHUNK
    copy = SnapshotCopy(_MANIFEST, old)
    kept = copy.store(0, memoryview(data), packed=False, difference=True)
    assert copy._memory[:] == (_CHUNK if kept else bytes(len(_CHUNK)))
    assert old._memory[:] == _OLD_CHUNK
    return kept


def _difference_seeds() -> list[bytes]:
    log = differences.extend((), b"old", _OLD_CHUNK, _CHUNK, MIN_CHUNK_BYTES)
    return [differences.encode(log, b"old", _CHUNK, MIN_CHUNK_BYTES, slow=True) or b""]


_FORMATS = list(itertools.product(BUILT_IN.values(), (torch.float32, torch.float64), (128, 256)))
_FORMATS.remove((BUILT_IN["int2"], torch.float64, 128))  # such tensors travel as int4
_FORMATS.remove((BUILT_IN["int2"], torch.float64, 256))


def _codec(data: bytes) -> bool:
    """The first byte picks the codec, dtype and length."""
    codec, dtype, elements = _FORMATS[sum(data[:1]) % len(_FORMATS)]
    outs = [torch.full((elements,), fill, dtype=dtype) for fill in (1.0, 2.0)]
    try:
        for out in outs:
            codec.decode(memoryview(data)[1:], out)
    except ValueError:
        return False
    assert torch.equal(*(out.view(torch.uint8) for out in outs)), "bits that the payload left open"
    return True


def _codec_seeds() -> list[bytes]:
    return [
        bytes([number]) + bytes(codec.encode(torch.arange(elements, dtype=dtype) % 7))
        for number, (codec, dtype, elements) in enumerate(_FORMATS)
    ]


def _sparse(data: bytes) -> bool:
    """The first byte picks how many values a tile keeps. Two tiles follow."""
    codec = _SPARSE[sum(data[:1]) % len(_SPARSE)]
    try:
        chunk = codec.unpack(memoryview(data)[1:], 2 * TILE)
    except ValueError:
        return False
    assert (chunk.indices // TILE == np.arange(2)[:, None]).all(), "an index outside its tile"
    assert len(np.unique(chunk.indices)) == 2 * codec.kept, "an index that repeats"
    assert np.isfinite(chunk.levels).all()
    return True


def _sparse_seeds() -> list[bytes]:
    values = torch.randn(2 * TILE, generator=torch.Generator().manual_seed(0))
    return [bytes([number]) + bytes(codec.encode(values)) for number, codec in enumerate(_SPARSE)]


_SPARSE = [TopK(kept) for kept in (1, 3, 64, 100, 1024)]

SPARSE = Target(_sparse, _sparse_seeds)
LAYOUTS = Target(_layout, _layout_seeds, 1)
CHUNKS = Target(_chunk, _chunk_seeds)
DIFFERENCES = Target(_difference, _difference_seeds)
CODECS = Target(_codec, _codec_seeds)

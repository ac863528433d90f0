"""Compares the peers' weights through their probes, as a last line of defence.

Peers of one history should hold the same weights. A *probe* has two numbers for each tensor: a
fixed projection, and the norm. Two probes then tell about how far apart each tensor is.

| distance | it is | remedy |
|---|---|---|
| up to the tolerance | rounding | none |
| up to `FAR` times that | drift between unlike hardware | the next round averages the weights |
| more | a bug, in a script or here | the minority is named, and reloads the majority's state |
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from zswarm.wire.training import MAX_DIVERGED, MAX_TALLY, RoundMetadata

FAR = 10.0


class Distance(NamedTuple):
    """Of the tensor that differs most, relative to its norm."""

    relative: float
    tensor: int


def pack(pairs: Sequence[tuple[float, float]]) -> bytes:
    """Beyond float32's range a number becomes infinite."""
    numbers = [x if abs(x) < 3e38 else math.inf for pair in pairs for x in pair]
    return struct.pack(f"<{len(numbers)}f", *numbers)


def _unpack(probe: bytes) -> list[tuple[float, float]]:
    return list(struct.iter_unpack("<2f", probe[: len(probe) // 8 * 8]))


def combine_shards(probes: Sequence[bytes]) -> bytes:
    """The probe of a whole model, from those of its shards."""
    tensors = zip(*map(_unpack, probes), strict=True)
    return pack([(sum(p for p, _ in t), math.hypot(*(norm for _, norm in t))) for t in tensors])


def distance(one: bytes, other: bytes) -> Distance:
    worst = Distance(0.0, 0)
    if one == other:
        return worst
    if len(one) != len(other):
        return Distance(math.inf, 0)
    for tensor, (a, b) in enumerate(zip(_unpack(one), _unpack(other), strict=True)):
        if not math.isfinite(sum(a) + sum(b)):
            relative = math.inf if math.isfinite(sum(a)) != math.isfinite(sum(b)) else 0.0
        else:
            relative = max(abs(a[0] - b[0]), abs(a[1] - b[1])) / max(a[1], b[1], 1e-30)
        if relative > worst.relative:
            worst = Distance(relative, tensor)
    return worst


def compare(
    merged: RoundMetadata, parts: Mapping[str, RoundMetadata], tolerance: float
) -> RoundMetadata:
    """Add the majority's probe to a group's metadata, and how the members differ from it.

    In a tie, the peer that has had its state for longest is taken to be right.
    """

    def precedence(name: str) -> tuple[bool, int, str]:
        broken = not all(math.isfinite(sum(pair)) for pair in _unpack(parts[name].probe))
        return broken, parts[name].loaded_at, name

    probed = sorted((name for name, part in parts.items() if part.probe), key=precedence)
    if not probed:
        return merged
    votes: dict[str, int] = {}  # for the first member of each set that agrees
    distances: dict[tuple[str, str], Distance] = {}

    def apart(name: str, other: str) -> Distance:
        if (name, other) not in distances:
            distances[name, other] = distance(parts[name].probe, parts[other].probe)
        return distances[name, other]

    for name in probed:
        first = next((n for n in votes if apart(name, n).relative <= FAR * tolerance), name)
        votes[first] = votes.get(first, 0) + parts[name].votes
    right = max(votes, key=votes.__getitem__)
    drift, diverged = 0.0, {}
    for name in probed:
        found = apart(name, right)
        if found.relative > FAR * tolerance:
            diverged[parts[name].probe_of] = found.tensor
        else:
            drift = max(drift, found.relative, parts[name].drift)
            diverged.update(parts[name].diverged)
    return replace(
        merged,
        probe=parts[right].probe,
        probe_of=parts[right].probe_of,
        loaded_at=parts[right].loaded_at,
        votes=min(votes[right], MAX_TALLY),
        drift=drift,
        diverged=dict(sorted(diverged.items())[:MAX_DIVERGED]),
    )

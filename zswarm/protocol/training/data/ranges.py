"""Sets of positions, as `Ranges`: the starts and stops of their runs, in rising order."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from zswarm.wire.training import Ranges


def pairs(ranges: Ranges) -> Iterator[tuple[int, int]]:
    return zip(ranges[::2], ranges[1::2], strict=True)


def size(ranges: Ranges) -> int:
    return sum(ranges[1::2]) - sum(ranges[::2])


def pieces(ranges: Ranges) -> int:
    return len(ranges) // 2


def union(*sets: Ranges) -> Ranges:
    return union_of(sets)


def union_of(sets: Iterable[Ranges]) -> Ranges:
    result: Ranges = ()
    for each in sets:
        if each:
            result = _spliced(result, each, inside=True) if result else each
    return result


def minus(ranges: Ranges, other: Ranges) -> Ranges:
    return _spliced(ranges, other, inside=False) if ranges and other else ranges


def common(ranges: Ranges, other: Ranges) -> Ranges:
    return minus(ranges, minus(ranges, other)) if ranges and other else ()


def first(ranges: Ranges, count: int) -> Ranges:
    """The lowest `count` positions, or all."""
    bounds: list[int] = []
    for start, stop in pairs(ranges):
        if count <= 0:
            break
        bounds += start, min(stop, start + count)
        count -= stop - start
    return tuple(bounds)


def after(ranges: Ranges, count: int) -> Ranges:
    """All but the lowest `count` positions."""
    return minus(ranges, first(ranges, count))


def _spliced(ranges: Ranges, other: Ranges, inside: bool) -> Ranges:
    """Put the positions of `other` in the set, or take them out."""
    for index in range(0, len(other), 2):
        start, stop = other[index], other[index + 1]
        low, high = bisect_left(ranges, start), bisect_right(ranges, stop)
        # An odd index lies within a run. A new bound is needed where membership changes.
        opening = (start,) if low % 2 != inside else ()
        closing = (stop,) if high % 2 != inside else ()
        ranges = ranges[:low] + opening + closing + ranges[high:]
    return ranges

"""Sets of positions, as `Ranges`: the starts and stops of their runs, in rising order."""

from __future__ import annotations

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
    filled = [each for each in sets if each]
    if len(filled) < 2:
        return filled[0] if filled else ()
    bounds: list[int] = []
    for start, stop in sorted(pair for each in filled for pair in pairs(each)):
        if not bounds or start > bounds[-1]:
            bounds += start, stop
        elif stop > bounds[-1]:
            bounds[-1] = stop
    return tuple(bounds)


def minus(ranges: Ranges, other: Ranges) -> Ranges:
    return ranges if _apart(ranges, other) else _where(ranges, other, in_other=False)


def common(ranges: Ranges, other: Ranges) -> Ranges:
    return () if _apart(ranges, other) else _where(ranges, other, in_other=True)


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


def _apart(one: Ranges, other: Ranges) -> bool:
    return not one or not other or one[-1] <= other[0] or other[-1] <= one[0]


def _where(ranges: Ranges, other: Ranges, in_other: bool) -> Ranges:
    ours, theirs = set(ranges), set(other)
    bounds: list[int] = []
    in_ours = in_theirs = False
    for point in sorted(ours | theirs):
        in_ours ^= point in ours
        in_theirs ^= point in theirs
        if (in_ours and in_theirs == in_other) != len(bounds) % 2:
            bounds.append(point)
    return tuple(bounds)

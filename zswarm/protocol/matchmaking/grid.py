"""The grid of Moshpit SGD: whom a peer averages with in each round, so that the mean gets exact.

Peers hold numbered slots. Written with the group size as its base, a slot has one digit for each
dimension, and the slots that differ in that digit alone are a *line*. Each round averages along the
next dimension, so a full grid holds the exact global mean after one round for each.
"""

from __future__ import annotations

from collections.abc import Mapping


def count_dimensions(side: int, slots: int) -> int:
    """How many dimensions hold so many slots. At least two."""
    dimensions = 2
    while side**dimensions < slots:
        dimensions += 1
    return dimensions


def line_through(slot: int, side: int, dimension: int) -> range:
    stride: int = side**dimension
    first = slot - slot // stride % side * stride
    return range(first, first + side * stride, stride)


def lines_if_full(turns: Mapping[str, int], side: int) -> dict[str, list[str]]:
    """The line of each peer's next round, if these peers fill a grid and keep to it.

    Args:
        turns: How many rounds each peer has had, in the order of their slots.
        side: The size of a group.

    Returns:
        Nothing if their number is no power of `side`, or if a peer has gone past a round that it
        should have had with its line.
    """
    if side < 2 or side ** (dimensions := count_dimensions(side, len(turns))) != len(turns):
        return {}
    peers = list(turns)
    lines = {
        peer: [peers[other] for other in line_through(slot, side, turns[peer] % dimensions)]
        for slot, peer in enumerate(peers)
    }
    intact = all(turns[other] <= turns[peer] for peer in peers for other in lines[peer])
    return lines if intact else {}

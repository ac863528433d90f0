"""Whom a seeker asks for a group.

Peers are ranked by id alone. That is a strict total order which involves no clock, so seekers with
one view ask one host, and nobody waits for a peer that waits for them.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence

from zswarm.protocol.view import View

POOL = 64  # one host serves up to this many averagers; more are split into cells
_CELL = 32  # a cell's size where no target is given


def choose_host(view: View, prefix: str, among: Sequence[str] | None, deaf: Collection[str]) -> str:
    """The best-ranked listener with this prefix. A client that finds none is its own host."""
    offers = view.offers.get(prefix, {})
    for candidates in (among, offers) if among and len(offers) > POOL else (offers,):
        listeners = [p for p in candidates if p in offers and p not in view.clients]
        if usable := [peer for peer in listeners if peer not in deaf]:
            return min(usable)
    return view.me.id


def choose_cell(
    view: View, prefix: str, phase: int, target: int, minimum: int
) -> tuple[int, tuple[str, ...]] | None:
    """Our line of the Moshpit grid, and its dimension, if there are too many for one host.

    Averagers fill a grid in rank order, and each phase averages along the next dimension. A full
    grid therefore holds the exact global mean after one round for each dimension.
    """
    offers = view.offers.get(prefix, {})
    if len(offers) <= POOL:
        return None
    mine = offers[view.me.id]
    if mine.helper or not mine.schema:
        return None
    ranked = sorted(peer for peer, offer in offers.items() if offer.schema == mine.schema)
    largest = max(target or max(_CELL, minimum), 2)
    if len(ranked) <= max(POOL, largest):
        return None
    dimensions = 2
    while largest**dimensions < len(ranked):
        dimensions += 1
    side = min(max(minimum, 2), largest)
    while side**dimensions < len(ranked):
        side += 1
    index = bisect.bisect_left(ranked, view.me.id)
    for turn in range(dimensions):
        dimension = (phase + turn) % dimensions
        stride = side**dimension
        first = index - index // stride % side * stride
        cell = tuple(ranked[first : first + side * stride : stride])
        if len(cell) >= max(minimum, 2):
            return dimension, cell
    return None

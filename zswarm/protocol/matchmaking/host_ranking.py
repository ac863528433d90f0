"""Chooses which peer to ask for a group and, in a large swarm, which peers to average with.

Peers are ranked by id alone. That is a strict total order which involves no clock, so seekers with
one view ask one host, and nobody waits for a peer that waits for them.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from zswarm.protocol.matchmaking.grid import count_dimensions, line_through
from zswarm.protocol.view import View

MAX_PER_HOST = 64  # one host serves up to this many averagers; more are laid out on a grid
_DEFAULT_CELL_SIZE = 32  # peers on a line of the grid, where no target is given


def choose_host(
    view: View, prefix: str, among: Sequence[str] | None, silent_hosts: Collection[str]
) -> str:
    """The best-ranked peer that can host and that we reach, or else this peer itself."""
    offers = view.offers.get(prefix, {})
    for candidates in (among, offers) if among and len(offers) > MAX_PER_HOST else (offers,):
        usable = [p for p in candidates if p in offers and p not in silent_hosts]
        if hosts := possible_hosts(view, usable):
            return min(hosts)
    return view.me.id


def possible_hosts(view: View, peers: Iterable[str]) -> list[str]:
    """The listeners among these that we reach. If there are none, the clients that can reduce."""
    reached = [peer for peer in peers if peer not in view.unreachable]
    listeners = [peer for peer in reached if peer not in view.clients]
    return listeners or [peer for peer in reached if view.clients[peer].punches]


def assign_slots(view: View, prefix: str) -> dict[str, int]:
    """Each averager's place in the grid. Empty if one host can serve all that are like ours.

    A peer keeps the slot on its card, so that a death or a join moves nobody else, and views that
    differ for a moment still agree on nearly every line. Those without a slot of their own take the
    free ones in rank order, as do those whom a shrinking swarm has left far out.
    """
    offers = view.offers.get(prefix, {})
    if len(offers) <= MAX_PER_HOST or offers[view.me.id].helper or not offers[view.me.id].schema:
        return {}
    schema = offers[view.me.id].schema
    ranked = sorted(peer for peer, offer in offers.items() if offer.schema == schema)
    if len(ranked) <= MAX_PER_HOST:
        return {}
    holders: dict[int, str] = {}
    unplaced: list[str] = []
    for peer in ranked:
        slot = offers[peer].slot
        if slot is None or slot >= 2 * len(ranked) or holders.setdefault(slot, peer) != peer:
            unplaced.append(peer)
    free = (slot for slot in itertools.count() if slot not in holders)
    return {peer: slot for slot, peer in holders.items()} | dict(zip(unplaced, free, strict=False))


def choose_cell(
    slots: dict[str, int], me: str, turn: int, target: int, minimum: int
) -> tuple[int, tuple[str, ...]] | None:
    """Our line of the Moshpit grid for this turn, and its dimension."""
    side = max(target or max(_DEFAULT_CELL_SIZE, minimum), 2)
    if len(slots) <= side:
        return None
    dimensions = count_dimensions(side, max(slots.values()) + 1)
    holders = {slot: peer for peer, slot in slots.items()}
    for skip in range(dimensions):
        dimension = (turn + skip) % dimensions
        line = line_through(slots[me], side, dimension)
        cell = tuple(holders[slot] for slot in line if slot in holders)
        if len(cell) >= max(minimum, 2):
            return dimension, cell
    return None

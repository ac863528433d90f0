"""Chooses whom a peer gossips with, watches and relays through, in a swarm of any size.

The listeners, sorted by id, form a ring. Each choice is a few places on it, so that the work of a
peer stays bounded as the swarm grows.
"""

from __future__ import annotations

import bisect

from zswarm.protocol.view import View

SMALL_SWARM = 32  # up to this size, news goes straight to everyone
RING_WATCH = 2  # successors
RELAYS = 2


def is_small(view: View) -> bool:
    return len(view.live) <= SMALL_SWARM


def successors(view: View, peer: str, count: int) -> list[str]:
    """The listeners that follow `peer` on the ring of ids."""
    ring = view.listeners
    start = bisect.bisect_right(ring, peer)
    found = (ring[(start + step) % len(ring)] for step in range(min(count, len(ring))))
    return [other for other in found if other != peer]


def watched_clients(view: View) -> list[str]:
    """The clients that we relay for, and those with no live relay whose successor we are."""
    me = view.me.id
    return [
        client.id
        for client in view.clients.values()
        if me in client.relays
        or (
            not any(relay in view.live for relay in client.relays)
            and me in successors(view, client.id, 1)
        )
    ]


def watched(view: View) -> list[str]:
    """The peers that this one always watches. Every peer is on somebody's list."""
    if view.me.address is None:
        return [relay for relay in view.me.relays if relay in view.live]
    return successors(view, view.me.id, RING_WATCH) + watched_clients(view)


def neighbours(view: View) -> list[str]:
    """Where news goes. Flooding along these reaches everyone in about log2(n) hops."""
    if is_small(view):
        return [peer for peer in view.live if peer != view.me.id]
    found = dict.fromkeys(watched(view))
    if view.me.address is not None:
        # Ids are uniformly random, so the successors of fixed points are fingers that rarely
        # change as peers come and go.
        alphabet = "234567abcdefghijklmnopqrstuvwxyz"
        position = 0
        for character in view.me.id[:4]:
            position = position * 32 + min(bisect.bisect_left(alphabet, character), 31)
        for level in range(1, min(len(view.listeners).bit_length(), 20) + 1):
            point = (position + (1 << (20 - level))) % (1 << 20)
            key = "".join(alphabet[point >> shift & 31] for shift in (15, 10, 5, 0))
            found.update(dict.fromkeys(successors(view, key, 1)))
    found.pop(view.me.id, None)
    return list(found)


def choose_relays(view: View) -> tuple[str, ...]:
    """A client's relays: those that it still reaches, then nodes, then other listeners."""
    relays = [
        relay for relay in view.me.relays if relay in view.live and relay not in view.unreachable
    ]
    if len(relays) < RELAYS:
        ring = successors(view, view.me.id, SMALL_SWARM)
        spare = [peer for peer in ring if peer not in relays and peer not in view.unreachable]
        spare.sort(key=lambda peer: view.live[peer].role != "node")
        relays += spare[: RELAYS - len(relays)]
    return tuple(relays)

"""Chooses which members of a group may reduce, by which of them reach each other.

Every listener may. A client may if its data need not pass a relay, or if there is no better way.
An *outsider* is a client that lacks a direct link to some client that reduces. Its chunks and
results go through a relay, which then carries two payloads each way for it.
"""

from __future__ import annotations

from collections.abc import Sequence

from zswarm.protocol.matchmaking.grouping import WaitingSeeker, may_reduce
from zswarm.wire.member import Mode


def reducing_clients(group: Sequence[WaitingSeeker], bulk: bool) -> list[str]:
    """The clients that get a share. Without `bulk` the data is too small to take direct links."""
    clients = [seeker for seeker in group if seeker.mode is Mode.CLIENT]
    if len(clients) < 2:
        return []
    claims = {s.peer: set(s.request.paths.direct) for s in clients if s.request.paths}
    # A link counts only if both ends have it: one may not have noticed its end yet.
    links = {
        seeker.peer: {p for p in claims[seeker.peer] if seeker.peer in claims.get(p, ())}
        - {seeker.peer}
        for seeker in may_reduce(clients)
    }
    modes = {seeker.mode for seeker in group}
    if modes == {Mode.CLIENT}:
        return _clique(links)
    if not bulk:
        return []
    if Mode.NODE in modes:  # it serves an outsider without any relay
        return [peer for peer, linked in links.items() if len(linked) == len(clients) - 1]
    # An auxiliary peer that reduces it all carries one payload each way for every client.
    clique = _clique(links)
    return clique if 2 * (len(clients) - len(clique)) < len(clients) else []


def _clique(links: dict[str, set[str]]) -> list[str]:
    """Many peers that all have links to each other. The best linked are taken first."""
    chosen: list[str] = []
    for peer in sorted(links, key=lambda peer: (-len(links[peer]), peer)):
        if links[peer].issuperset(chosen):
            chosen.append(peer)
    return chosen

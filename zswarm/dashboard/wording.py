"""Puts names and times into the sentences of findings and summaries."""

from __future__ import annotations

from collections.abc import Collection

from zswarm.dashboard.peer_state import PeerState
from zswarm.text import printable


def list_names(peers: Collection[PeerState], most: int = 4) -> str:
    """The peers' names for a sentence, such as "a, b, c, d and 3 more"."""
    names = sorted(peer.name for peer in peers)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def quoted(prefix: str) -> str:
    return f"'{printable(prefix, 80)}'"


def span(seconds: float) -> str:
    """A length of time in its largest fitting unit, such as "12 min"."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"

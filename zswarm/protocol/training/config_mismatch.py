"""Decides who has to leave when peers with one `run_id` have different models or settings."""

from __future__ import annotations

from collections import defaultdict

from zswarm.errors import SchemaMismatchError
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import PeerProgress


class ConfigMismatch(SchemaMismatchError):
    """The run belongs to `peer`. The driver asks it for its settings, to name the difference."""

    def __init__(self, peer: str) -> None:
        super().__init__(peer)
        self.peer = peer


def matches(config: str, frozen: str, peer: PeerProgress) -> bool:
    """Frozen parameters are compared only if both sides check them."""
    return config == peer.config and (frozen == peer.frozen or not (frozen and peer.frozen))


def prevailing_peer(me: PeerProgress, matching: Peers, mismatched: Peers) -> str | None:
    """A peer with other settings to which this one must yield.

    Peers that have trained never yield, so no newcomer can bring a run down.
    """
    ours = [me, *matching.values()]
    if any(peer.established for peer in ours):
        return None
    sides: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, peer in mismatched.items():
        sides[peer.config, peer.frozen].append(name)
    ranked = [(_strength([mismatched[n] for n in names]), min(names)) for names in sides.values()]
    top = max(ranked, default=None)
    return top[1] if top and top[0] > _strength(ours) else None


def _strength(side: list[PeerProgress]) -> tuple[bool, int, int, str]:
    return (
        any(peer.established for peer in side),
        len(side),
        max(peer.tip.samples for peer in side),
        max(peer.config + peer.frozen for peer in side),
    )

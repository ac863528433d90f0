"""The peers that a joiner considers as donors, and how it chooses among them."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from zswarm.protocol.machine import Context
from zswarm.protocol.transfer.download import DonorRequests
from zswarm.text import printable
from zswarm.wire.base import Payload
from zswarm.wire.transfer import Decline, Grant, Manifest, Version

ASK_ALL_UP_TO = 64  # peers in the swarm
SAMPLE = 32  # asked at a time in a larger swarm
MAX_CANDIDATES = 256

_REASONS = {
    "absent": "has nothing under this prefix",
    "auxiliary": "is an auxiliary peer, which holds no state",
    "private": "has allow_state_sharing off",
    "schema": "has a different model",
    "busy": "is serving too many joiners",
    "failed": "could not make a snapshot",
    "ended": "keeps ending the lease",
}


class CandidateState(enum.Enum):
    """Each value describes the state in an error. `load_attempt.py` has the transitions."""

    ASKED = "has not answered"
    HOLDING = "holds the state"
    BORROWING = "is still making its snapshot"
    GRANTED = "has a snapshot ready"
    SENDING = "is sending"
    SPARE = "holds an older or different state"
    OUT = "does not qualify"


LEASED = (CandidateState.BORROWING, CandidateState.GRANTED, CandidateState.SENDING)


@dataclass(slots=True, eq=False)
class Candidate:
    peer: str
    ticket: int = 0
    state: CandidateState = CandidateState.ASKED
    since: float = 0.0  # when it reached this state
    heard_at: float = 0.0
    resend_at: float = 0.0
    ttl: float = math.inf
    version: Version | None = None  # None until its first answer
    tried: Version | None = None  # a version whose bytes were not the ones being downloaded
    grant: Grant | None = None
    requests: DonorRequests | None = None
    lapses: int = 0  # leases that it ended while it was not delivering
    reason: str = ""  # why it is OUT
    schema: Payload = None  # its encoded schema, if that is the reason

    @property
    def rank(self) -> Version:
        """The version without its last number, which only counts the donor's own edits."""
        return (self.version or ())[:-1]


def explain(decline: Decline) -> str:
    return _REASONS[decline.why] + (f": {printable(decline.detail)}" if decline.detail else "")


def next_to_ask(
    ctx: Context, prefix: str, allowed: Collection[str] | None, asked: Collection[str]
) -> list[str]:
    """Peers not asked yet. A view can be stale, so in a small swarm their offers do not count."""
    view = ctx.view
    if allowed is not None:
        peers = {peer for peer in allowed if peer in view.live}
    elif len(view.live) <= ASK_ALL_UP_TO:
        peers = {peer for peer, member in view.live.items() if member.role != "observer"}
    else:
        peers = {
            peer
            for name, offers in view.offers.items()
            if name == prefix or name.startswith(prefix + "/")
            for peer, offer in offers.items()
            if not offer.auxiliary
        }
    fresh = sorted(peers.difference(asked, [ctx.me]))
    limit = ASK_ALL_UP_TO if len(view.live) <= ASK_ALL_UP_TO else SAMPLE
    limit = min(limit, MAX_CANDIDATES - len(asked))
    return fresh if len(fresh) <= limit else ctx.rng.sample(fresh, limit)


def best_grant(grants: Sequence[Grant], partial: Manifest | None) -> tuple[Grant, int]:
    """The snapshot to download, and how many donors have it: the newest, then the most common."""
    copies = Counter(grant.manifest for grant in grants)

    def merit(grant: Grant) -> tuple[Version, int, bool, Version, bytes]:
        manifest = grant.manifest
        resumes = manifest == partial
        return grant.version[:-1], copies[manifest], resumes, grant.version, manifest.hashes

    best = max(grants, key=merit)
    return best, copies[best.manifest]

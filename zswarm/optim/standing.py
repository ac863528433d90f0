"""What a peer tells the others of its run, and what follows from it. No clock, no socket."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from zswarm.optim.history import Head, History, Tally
from zswarm.wire.base import PeerId, Seconds, Token

MIN_PATIENCE = 0.1  # below this, scheduling noise decides who is late
FIRST_BATCH = 1.0  # the time allowed for a batch while its pace is unknown
PATIENCE_SHARE = 0.2  # of the computation since the last round


class Phase(enum.Enum):
    TRAINING = "training"  # computing a batch
    READY = "ready"  # inside step(), with nothing more to compute for this round
    CALLING = "calling"  # asking for a round
    FOLLOWING = "following"  # downloading the state, and collecting the rounds meanwhile
    OUT = "out"  # joins no round before its next step()
    LEFT = "left"


class Standing(Struct, frozen=True, array_like=True):
    terms: Token  # a digest of the settings and the model's shapes
    frozen: Token  # a digest of the frozen parameters; empty if they are not checked
    phase: Phase
    tip: History  # with the rounds that are committed but not applied yet
    applied: Head  # the state that this peer could give
    sharing: bool = True
    established: bool = False  # has been in a round of this run
    samples: Tally = 0  # gathered toward the round after `tip`
    batch: Tally = 0  # the size of the batch being computed
    pace: Seconds = 0.0  # the time that a batch takes; 0 if unknown
    elapsed: Seconds = 0.0  # the time spent on this batch so far
    patience: Seconds = 0.0  # how long this peer would wait for another's batch
    room: Tally = 0  # a follower can collect results until the chain has this many rounds
    shards: Annotated[tuple[PeerId, ...], Meta(max_length=2048)] = ()  # an FSDP site's ranks
    client: bool = False
    failures: Tally = 0  # attempts at a step in stages that it has given up
    least: Tally = 1  # its min_group_size

    def fits(self, other: Standing) -> bool:
        checked = self.frozen and other.frozen
        return self.terms == other.terms and (not checked or self.frozen == other.frozen)


Standings = Mapping[str, Standing]


def best_chain(others: Standings) -> History | None:
    """The best history whose state some peer has. A follower only knows the head."""
    tips = (peer.tip for peer in others.values() if peer.phase is not Phase.FOLLOWING)
    return max(tips, key=lambda tip: tip.rank, default=None)


def behind(tip: History, others: Standings) -> bool:
    best = best_chain(others)
    return best is not None and best.rank > tip.rank


def callers(tip: History, others: Standings) -> list[Standing]:
    return [p for p in others.values() if p.phase is Phase.CALLING and p.tip.head == tip.head]


def holders(tip: History, others: Standings) -> set[str]:
    """Followers with no room for another result: the run pauses or goes on without them."""
    return {
        name
        for name, peer in others.items()
        if peer.phase is Phase.FOLLOWING and peer.room <= tip.rounds
    }


def expected(tip: History, others: Standings) -> set[str]:
    """Whom the round after `tip` waits for.

    A peer on a lesser chain counts too. Either its record lags, or it is about to step out.
    """
    present = {name for name, peer in others.items() if peer.phase is not Phase.OUT}
    return present - holders(tip, others)


def trainers(tip: History, others: Standings) -> set[str]:
    """The peers that count toward min_group_size."""
    return {name for name in expected(tip, others) if others[name].phase is not Phase.FOLLOWING}


def quorum(leasts: Collection[int]) -> int:
    """The size of the largest party in which each has the company that it asks for."""
    return max((size for size, least in enumerate(sorted(leasts), 1) if least <= size), default=0)


def gathered(tip: History, others: Standings) -> int:
    """The samples that the others would bring to the round after `tip`."""
    return sum(
        peer.samples
        for peer in others.values()
        if peer.tip.head == tip.head and peer.phase is not Phase.OUT
    )


def imminent(tip: History, others: Standings, ages: Mapping[str, float], horizon: float) -> int:
    """The samples of batches that are due within `horizon`, or overdue by less than that."""
    samples = 0
    for name, peer in others.items():
        if peer.phase in (Phase.OUT, Phase.FOLLOWING):
            continue
        if peer.phase is Phase.TRAINING and peer.tip.head == tip.head:
            remaining = peer.pace - peer.elapsed - ages[name]
        elif peer.tip.rounds == tip.rounds - 1:
            remaining = peer.pace  # it was in our last round, and its record is on the way
        else:
            continue
        samples += peer.batch if abs(remaining) <= horizon else 0
    return samples


def horizon(pace: float, batch: int, missing: int) -> float:
    """How long others' batches may take for it to be better to wait than to compute more."""
    alone = pace * math.ceil(missing / max(batch, 1))
    return max(pace, min(MIN_PATIENCE, alone))


def patience(pace: float, computed: float) -> float:
    return max(MIN_PATIENCE, pace, PATIENCE_SHARE * computed)


def grace(pace: float, elapsed: float, batches: int, patience: float) -> float:
    """How long a called peer lets the group wait for its next `batches` batches."""
    if pace == 0:
        return max(0.0, max(FIRST_BATCH, patience) - elapsed)
    remaining = batches * pace - elapsed
    if remaining > patience:
        return 0.0
    return max(0.0, remaining + max(MIN_PATIENCE, patience / 2))


def longest_grace(peer: Standing, patience: float) -> float:
    """The most that `peer` keeps a group waiting. An FSDP site can only join inside step()."""
    usual = FIRST_BATCH + 1.5 * patience
    return usual + 3 * peer.pace + FIRST_BATCH if peer.shards else usual


def donors(heads: Collection[str], others: Standings) -> set[str]:
    return {
        name
        for name, peer in others.items()
        if peer.sharing and peer.phase is not Phase.FOLLOWING and peer.applied in heads
    }


def prevailing_stranger(me: Standing, fellows: Standings, strangers: Standings) -> str | None:
    """A peer with other settings to which this one must yield.

    A party that has trained never yields, so no newcomer can bring a run down.
    """
    mine = [me, *fellows.values()]
    if any(peer.established for peer in mine):
        return None

    def strength(party: list[Standing]) -> tuple[bool, int, int, str]:
        return (
            any(peer.established for peer in party),
            len(party),
            max(peer.tip.samples for peer in party),
            max(peer.terms + peer.frozen for peer in party),
        )

    parties: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, peer in strangers.items():
        parties[peer.terms, peer.frozen].append(name)
    ranked = [(strength([strangers[n] for n in names]), min(names)) for names in parties.values()]
    top = max(ranked, default=None)
    return top[1] if top and top[0] > strength(mine) else None

"""What follows from the other peers' progress: who is ahead, who is waited for, who can donate."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from zswarm.wire.training import History, PeerProgress, Phase

Peers = Mapping[str, PeerProgress]

NOT_COMING = (Phase.ABSENT, Phase.STUCK, Phase.CUT_OFF, Phase.KEEPING)


def best_history(peers: Iterable[PeerProgress]) -> History | None:
    """The best history whose state some peer has. One that is catching up only knows the head."""
    best = None
    for peer in peers:
        if peer.phase is not Phase.CATCHING_UP and (best is None or peer.tip.order > best.order):
            best = peer.tip
    return best


def callers(tip: History, others: Peers) -> list[PeerProgress]:
    """The peers that ask for the round after `tip`."""
    return [p for p in others.values() if p.phase is Phase.CALLING and p.tip.head == tip.head]


def full_joiners(tip: History, others: Peers) -> set[str]:
    """Joiners that cannot hold another result: the run pauses, or goes on without them."""
    return {
        name
        for name, peer in others.items()
        if peer.phase is Phase.CATCHING_UP and peer.holds_until <= tip.rounds
    }


def expected(tip: History, others: Peers) -> list[str]:
    """Whom the round after `tip` waits for.

    A peer on a lesser history counts too. Either its record lags, or it is about to step out.
    """
    return [
        name
        for name, peer in others.items()
        if peer.phase not in NOT_COMING
        and (peer.phase is not Phase.CATCHING_UP or peer.holds_until > tip.rounds)
    ]


def trainers(others: Peers) -> list[str]:
    """The peers that count toward min_group_size."""
    return [
        name
        for name, peer in others.items()
        if peer.phase not in NOT_COMING and peer.phase is not Phase.CATCHING_UP
    ]


def quorum(min_group_sizes: Collection[int]) -> int:
    """The size of the largest group in which everybody's min_group_size is met."""
    sizes = enumerate(sorted(min_group_sizes), 1)
    return max((size for size, least in sizes if least <= size), default=0)


def gathered(tip: History, others: Peers) -> int:
    """The samples that the others would bring to the round after `tip`."""
    # A record that lags by a round has them as its samples ahead.
    return sum(
        peer.samples if peer.tip.head == tip.head else peer.samples_ahead
        for peer in others.values()
        if peer.phase not in NOT_COMING
        and (peer.tip.head == tip.head or peer.tip.rounds == tip.rounds - 1)
    )


def gathered_ahead(tip: History, others: Peers) -> int:
    """The same for the round after that, which only overlapped training gathers for."""
    return sum(
        peer.samples_ahead if peer.tip.head == tip.head else peer.samples
        for peer in others.values()
        if peer.phase not in NOT_COMING
        and (peer.tip.head == tip.head or peer.tip.rounds == tip.rounds + 1)
    )


def donors(heads: Collection[str], others: Peers) -> list[str]:
    """The peers that can give a state with one of these heads."""
    return [
        name
        for name, peer in others.items()
        if peer.sharing and peer.phase is not Phase.CATCHING_UP and peer.applied in heads
    ]

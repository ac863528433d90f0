"""Finds what is wrong with a swarm, and says what to change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from zswarm.dashboard.history.events import lost_peer
from zswarm.dashboard.overview import Event, Finding
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.rounds import run_of
from zswarm.dashboard.stragglers import LONG_WAIT
from zswarm.dashboard.wording import list_names, quoted
from zswarm.text import printable

_OF_A_KIND = 4
_RECENT_SECONDS = 120.0


def find_faults(peers: Sequence[PeerState], events: Sequence[Event]) -> list[Finding]:
    """Stragglers, mismatches and the faults of runs have modules of their own."""
    return [
        *_silent(peers),
        *_lost(peers, events),
        *_without_reducer(peers),
        *_waiting(peers),
        *_other_versions(peers),
    ]


def rank_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Put problems before warnings. Many of one kind are folded, so as not to hide the rest."""
    kinds: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity != "problem"):
        kinds[finding.kind].append(finding)
    shown: list[Finding] = []
    for kind, alike in kinds.items():
        shown += alike[:_OF_A_KIND]
        if rest := alike[_OF_A_KIND:]:
            peers = [peer for finding in rest for peer in finding.peers]
            shown.append(Finding(kind, rest[0].severity, peers, f"And {len(rest)} more.", ""))
    return sorted(shown, key=lambda finding: finding.severity != "problem")


def long_wait(peer: PeerState) -> tuple[str, str] | None:
    """The run or prefix on which this peer has long been waiting, and its own reason. Or None."""
    for record in peer.training:
        if record.state == "waiting" and record.waiting and record.waited >= LONG_WAIT:
            return record.run_id, record.waiting
    for averager in peer.averagers:
        if averager.state == "waiting" and averager.seconds >= LONG_WAIT:
            return averager.prefix, averager.waiting
    return None


def _silent(peers: Sequence[PeerState]) -> Iterator[Finding]:
    """Peers that were asked and gave no report."""
    for peer in peers:
        if peer.error:
            address = peer.info.address
            where = f" at {printable(address)}" if address else ""
            way = "a firewall blocks its port" if address else "its connection is broken"
            yield Finding(
                "unreachable",
                "problem",
                [peer.id],
                f"{peer.name}{where} is unreachable: {peer.error}.",
                f"See whether its process is frozen or out of memory, or {way}.",
            )


def _lost(peers: Sequence[PeerState], events: Sequence[Event]) -> Iterator[Finding]:
    """Peers that recently vanished without saying that they leave, and have not come back."""
    accounted = {peer.name for peer in peers}
    others = any(peer.training or (peer.info.offers and peer.info.role == "peer") for peer in peers)
    outlook = " The others go on, and it may join again." if others else ""
    for event in events:
        name = lost_peer(event.text) if event.peer else None
        if name is not None and name not in accounted and event.age < _RECENT_SECONDS:
            accounted.add(name)
            yield Finding(
                "lost",
                "warning",
                [],
                f"{event.text} ({event.age:.0f} s ago).",
                f"Check its machine, network and log.{outlook}",
            )


def _without_reducer(peers: Sequence[PeerState]) -> Iterator[Finding]:
    """Prefixes that only clients have. No round can form there, as a client cannot reduce."""
    prefixes: dict[str, list[PeerState]] = defaultdict(list)
    for peer in peers:
        for offer in peer.info.offers:
            prefixes[offer.prefix].append(peer)
    # Name the run, where there is one: its user never chose the prefixes under it.
    stuck = {
        run_of(prefix, (record.run_id for record in members[0].training)) or prefix: members
        for prefix, members in prefixes.items()
        if len(members) > 1
        and all(p.info.client_mode and not p.info.hole_punching for p in members)
    }
    for prefix, members in stuck.items():
        yield Finding(
            "no reducer",
            "problem",
            [peer.id for peer in members],
            f"Nobody can reduce for {quoted(prefix)}: {list_names(members)} are all clients.",
            f"Let one of them listen, or run `zswarm node --aux {printable(prefix)}` on a "
            "machine that all can reach.",
        )


def _waiting(peers: Sequence[PeerState]) -> Iterator[Finding]:
    prefixes: dict[str, list[tuple[PeerState, str]]] = defaultdict(list)
    for peer in sorted(peers, key=lambda peer: peer.name):
        if peer.report is not None and (wait := long_wait(peer)) is not None:
            prefixes[wait[0]].append((peer, wait[1]))
    for prefix, waiting in prefixes.items():
        members, (speaker, why) = [peer for peer, _ in waiting], waiting[0]
        cause = f"Waiting on {quoted(prefix)}: {list_names(members)}.\n{speaker.name} says: {why}"
        yield Finding("waiting", "warning", [peer.id for peer in members], cause, "")


def _other_versions(peers: Sequence[PeerState]) -> Iterator[Finding]:
    versions = Counter(peer.report.version for peer in peers if peer.report)
    if len(versions) > 1:
        usual = versions.most_common(1)[0][0]
        odd = [peer for peer in peers if peer.report and peer.report.version != usual]
        others = ", ".join(sorted(set(versions) - {usual})[:_OF_A_KIND])
        yield Finding(
            "version",
            "warning",
            [peer.id for peer in odd],
            f"{list_names(odd)}: zswarm {others}, while the others run {usual}.",
            "Install the same release everywhere.",
        )

"""Merges the reports of several peers on the same rounds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from zswarm.dashboard.overview import RoundRow
from zswarm.dashboard.parse import Phases, RoundEntry
from zswarm.dashboard.peer_state import PeerState
from zswarm.text import printable


def merge_rounds(peers: Sequence[PeerState]) -> list[RoundRow]:
    """Return one row for each round that any peer reports, the newest first."""
    by_id = {peer.id: peer for peer in peers}
    accounts: dict[tuple[str, str], dict[str, RoundEntry]] = defaultdict(dict)
    for peer in peers:
        for entry in peer.report.rounds if peer.report else ():
            accounts[entry.prefix, entry.round][peer.id] = entry
    helpers = {(o.prefix, peer.id) for peer in peers for o in peer.info.offers if o.helper}
    rounds = []
    for (prefix, _), entries in accounts.items():
        helping = {p for p in entries if (prefix, p) in helpers or by_id[p].info.role == "node"}
        # A helper's matchmaking is all the time since its last round.
        if waited := {p: e.phases.matchmaking for p, e in entries.items() if p not in helping}:
            rounds.append(_merge(entries, waited, by_id))
        elif helping.issuperset(by_id.keys() & {p for e in entries.values() for p in e.peers}):
            # The contributors have left, and with them their accounts of matchmaking.
            told = {p: replace(e, phases=_after_matchmaking(e)) for p, e in entries.items()}
            rounds.append(_merge(told, dict.fromkeys(told, 0.0), by_id))
    return sorted(rounds, key=lambda round_: round_.age)


def run_of(prefix: str, run_ids: Iterable[str]) -> str | None:
    """The run to which a prefix belongs. One run's id may begin with another's and a slash."""
    return max((run for run in run_ids if prefix.startswith(f"{run}/")), key=len, default=None)


def _after_matchmaking(entry: RoundEntry) -> Phases:
    return replace(entry.phases, matchmaking=0.0)


def _merge(
    entries: dict[str, RoundEntry], waited: dict[str, float], peers: dict[str, PeerState]
) -> RoundRow:
    """Make one row from the members' entries. `waited` is their seconds in matchmaking."""
    first, last = max(waited, key=waited.__getitem__), min(waited, key=waited.__getitem__)
    entry = entries[first]
    merged = RoundRow(
        printable(entry.round),
        printable(entry.prefix),
        entry.age + peers[first].age,
        len(entry.peers),
        max(other.attempts for other in entries.values()),
        entry.phases,
    )
    # All leave matchmaking together, so whoever spent the least time in it came last.
    lag = waited[first] - waited[last]
    complete = entries.keys() >= set(entry.peers)
    named = next((e.slowest for e in entries.values() if e.slowest in entry.peers), None)
    if complete and merged.attempts == 1 and lag > entry.phases.transfer:
        merged.slowest, merged.slowest_in = last, "matchmaking"
    elif named is not None and len(entry.peers) > 1:
        merged.slowest, merged.slowest_in = printable(named), "transfer"
    if (slowest := merged.slowest) is not None:
        merged.slowest_name = peers[slowest].name if slowest in peers else slowest[:8]
    return merged

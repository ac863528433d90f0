"""Merges the reports of several peers on the same rounds and events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from zswarm.dashboard.overview import Event, RoundRow
from zswarm.dashboard.parse import Phases, RoundEntry
from zswarm.dashboard.peer_state import PeerState
from zswarm.text import printable

_SAME_MOMENT = 3.0  # seconds within which equal texts from two peers are one event
_NAMED = 8
_GOODBYE = "it left"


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


def merge_events(peers: Sequence[PeerState]) -> list[Event]:
    """Return the peers' failures and membership events without repeats, the newest first."""
    told: list[tuple[float, bool, str, str]] = []
    for peer in peers:
        if peer.report is not None:
            told += (
                (
                    entry.age + peer.age,
                    True,
                    f"{printable(entry.prefix)}: {entry.reason}",
                    peer.name,
                )
                for entry in peer.report.failures
            )
            told += (
                (event.age + peer.age, lost_peer(event.text) is not None, event.text, peer.name)
                for event in peer.report.events
                if not _is_initial_member_list(event.text, event.age, peer)
            )
    latest: dict[str, Event] = {}
    events: list[Event] = []
    for age, failure, text, name in sorted(told):
        same = latest.get(text)
        if same is None or age - same.age > _SAME_MOMENT:
            latest[text] = Event(age, failure, text, [name])
            events.append(latest[text])
        elif name not in same.seen_by and len(same.seen_by) < _NAMED:
            same.seen_by.append(name)
    return events


def lost_peer(text: str) -> str | None:
    """If the event is about a peer that went without saying so, return that peer's name."""
    name, told, reason = text.rpartition(" is gone: ")
    return name if told and reason != _GOODBYE else None


def _is_initial_member_list(text: str, age: float, reporter: PeerState) -> bool:
    """Whether a "joined" event only means that the reporter itself had just joined."""
    assert reporter.report is not None
    return text.endswith(" joined") and reporter.report.uptime - age < 1.0

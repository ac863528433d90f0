"""Merges what several peers tell of the same events into one bounded list."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from zswarm.dashboard.history.archive import MAX_EVENT_TEXT, MAX_WITNESSES, PastEvent
from zswarm.dashboard.parse import PeerReport
from zswarm.text import printable

_SAME_MOMENT = 3.0  # seconds within which equal texts from two peers are one event
_GONE = " is gone: "
_FAILED_ROUND = re.compile(r"a round of '(.*?)' failed: (.*)")
_MEANT = ("it left", "it was revoked")
_FOR_GOOD = (*_MEANT, "its process ended")
# Each kind has its own room, since joins or failed rounds may be many.
_KEPT = {"life": 40, "lost": 40, "failure": 60, "other": 60}


def events_of(report: PeerReport, name: str, at: float) -> Iterator[PastEvent]:
    """The events in a report that the peer `name` made at the time `at`."""
    for failure in report.failures:
        text = f"{printable(failure.prefix)}: {failure.reason}"[:MAX_EVENT_TEXT]
        yield PastEvent(at - failure.age, text, True, [name])
    for event in report.events:
        text, when = event.text[:MAX_EVENT_TEXT], at - event.age
        if failed := _FAILED_ROUND.fullmatch(text):  # worded as its step will report it
            yield PastEvent(when, f"{failed[1]}: {failed[2]}", True, [name])
        # A peer that has just started sees all the others join.
        elif not (text.endswith(" joined") and report.uptime - event.age < 1.0):
            yield PastEvent(when, text, lost_peer(text) is not None, [name], event.about)


def merge_events(events: Iterable[PastEvent]) -> list[PastEvent]:
    """Drop the repeats, and what there is no room for. Returns the newest first."""
    merged: list[PastEvent] = []
    by_text: dict[str, PastEvent] = {}
    by_peer: dict[str, PastEvent] = {}
    for event in sorted(events, key=lambda event: event.at):
        known = by_peer if event.about else by_text
        earlier = known.get(key := event.about or event.text)
        if earlier is None or _is_news(event, earlier):
            known[key] = replace(event, seen_by=list(event.seen_by))
            merged.append(known[key])
        elif event.at - earlier.at <= _SAME_MOMENT:
            earlier.seen_by = list(dict.fromkeys(earlier.seen_by + event.seen_by))[:MAX_WITNESSES]
    deaths = tuple(f": {event.text}" for event in merged if event.about and _GONE in event.text)
    kept, counts = [], Counter[str]()
    for event in reversed(merged):
        if not event.about and event.text.endswith(deaths):
            continue  # a round that failed for that death, which would list it again
        counts[kind := _kind(event)] += 1
        if counts[kind] <= _KEPT[kind]:
            kept.append(event)
    return kept


def lost_peer(text: str) -> str | None:
    """If the event is about a peer that went without saying so, return that peer's name."""
    name, told, reason = text.rpartition(_GONE)
    return name if told and reason not in _MEANT else None


def _is_news(event: PastEvent, earlier: PastEvent) -> bool:
    """A peer that was frozen learns of a death late. So a peer goes only once before it is back."""
    if not event.about:
        return event.at - earlier.at > _SAME_MOMENT
    if _GONE not in earlier.text:
        return _GONE in event.text
    return _GONE not in event.text and not earlier.text.endswith(_FOR_GOOD)


def _kind(event: PastEvent) -> str:
    if not event.seen_by:
        return "life"
    return "other" if not event.failure else "lost" if event.about else "failure"

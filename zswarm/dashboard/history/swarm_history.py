"""Remembers a swarm's runs and events, beyond the lives of their peers."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from zswarm.dashboard.history import runs
from zswarm.dashboard.history.archive import FORMAT, MAX_RUNS, Archive, PastEvent, RunEntry
from zswarm.dashboard.history.events import merge_events
from zswarm.dashboard.life import ENDED, FRESH_SECONDS, Life, judge_life
from zswarm.dashboard.parse import TrainerRecord
from zswarm.dashboard.wording import quoted
from zswarm.wire.training import History

Tables = Callable[[str], Sequence[tuple[History, float]]]  # a run's contributions, with their ages


class SwarmHistory:
    """Any thread may call it. It has no clock: `now` is in seconds since 1970."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._runs: dict[tuple[str, str], RunEntry] = {}  # by id and origin
        self._events: list[PastEvent] = []
        self._next_look = math.inf
        self._away_since = self._stale_until = -math.inf
        self._heard_at: dict[tuple[str, str], float] = {}  # when each run last had a live trainer

    def update(
        self, records: Sequence[TrainerRecord], peers: Collection[str], tables: Tables, now: float
    ) -> None:
        """Take in all the trainers' records that there are. `peers` are the ids of live peers."""
        by_run: dict[str, list[TrainerRecord]] = defaultdict(list)
        for record in records:
            by_run[record.run_id].append(record)
        with self._lock:
            trainers = {}
            for run_id, own in by_run.items():
                live = [record for record in own if record.peer in peers and not record.closed]
                if entry := self._take(runs.still_true(own, live), bool(live), now):
                    entry.contributions = runs.choose_contributions(entry, tables(run_id), now)
                    trainers[run_id, entry.origin] = live
                    if any(record.age <= FRESH_SECONDS for record in live):
                        self._heard_at[run_id, entry.origin] = now
            by_age = sorted(self._runs.items(), key=lambda item: -item[1].seen_at)
            self._runs = dict(by_age[:MAX_RUNS])
            self._heard_at = {key: at for key, at in self._heard_at.items() if key in self._runs}
            for key, entry in self._runs.items():
                if not self.is_stale(entry, now):
                    self._set_life(entry, judge_life(trainers.get(key, ()), entry.finished))

    def add_events(self, events: Iterable[PastEvent]) -> None:
        with self._lock:
            self._events = merge_events([*self._events, *events])

    def plan_look(self, now: float, next_look: float, catch_up: float) -> None:
        """Say that `update` comes again by `next_look`.

        If this is the first look, or a late one, the watcher has been away. The peers then get
        `catch_up` seconds to find it again.
        """
        with self._lock:
            if self._next_look == math.inf or now > self._next_look:
                self._away_since, self._stale_until = min(now, self._next_look), now + catch_up
            self._next_look = next_look

    def is_catching_up(self, now: float) -> bool:
        """Whether the watcher has only just started or woken, and may not have heard of all."""
        return now < self._stale_until or now > self._next_look

    def is_stale(self, entry: RunEntry, now: float) -> bool:
        """Whether the silence of a run may be the watcher's own fault. It then keeps its life."""
        if entry.life in ENDED or entry.left or not self.is_catching_up(now):
            return False
        away_since = self._next_look if now > self._next_look else self._away_since
        return self._heard_at.get((entry.id, entry.origin), -math.inf) <= away_since

    def run_ids(self) -> set[str]:
        with self._lock:
            return {run_id for run_id, _ in self._runs}

    def export(self, now: float) -> Archive:
        """A copy, with the runs that were seen last first."""
        with self._lock:
            stale_for = min(max(self._stale_until - now, 0.0), 1e9)
            entries = [_copied(entry) for entry in self._runs.values()]
            return Archive(FORMAT, now, entries, list(self._events), stale_for)

    def adopt(self, archive: Archive, shift: float = 0.0) -> None:
        """Merge another history's runs and events into this one.

        `shift` is how far our clock is ahead of the writer's.
        """
        with self._lock:
            for entry in archive.runs:
                entry.seen_at += shift
                entry.stated_at += shift
                entry.advanced_at = entry.advanced_at and entry.advanced_at + shift
                for number in entry.reported.values():
                    number.at += shift
                known = self._runs.get(key := (entry.id, entry.origin))
                self._runs[key] = runs.merge_entries(known, entry) if known else entry
            self.add_events(replace(event, at=event.at + shift) for event in archive.events)
            if archive.stale_for:
                until = archive.written_at + shift + archive.stale_for
                self._stale_until = max(self._stale_until, until)

    def _take(self, records: list[TrainerRecord], live: bool, now: float) -> RunEntry | None:
        """Update the entry of the furthest among these records, which share a `run_id`."""
        furthest = max(records, key=lambda record: record.position)
        run_id, origin = furthest.run_id, furthest.origin
        earlier = [other for other in self._runs.values() if other.id == run_id and other.origin]
        # Before its first round a model has no origin. Its trainer may yet load the earlier run,
        # so its entry stands beside that one, and goes once it is no longer needed.
        if origin or (not live and (earlier or not furthest.has_batches)):
            self._runs.pop((run_id, ""), None)
            if not origin:
                return None
        records = [record for record in records if record.origin == origin]
        if (entry := self._runs.get((run_id, origin))) is None:
            entry = self._runs[run_id, origin] = RunEntry(run_id, origin)
            if origin and earlier and live:
                self.add_events([PastEvent(now, f"a new run has taken the id {quoted(run_id)}")])
        written = now - min(record.age for record in records)
        # The last records expire one by one, which must not change the last figures.
        if live or written > min(entry.seen_at + runs.SAME_MOMENT, now - FRESH_SECONDS):
            runs.update_entry(entry, records, now)
        return entry

    def _set_life(self, entry: RunEntry, life: Life) -> None:
        before, entry.life = entry.life, life
        at, text = entry.advanced_at or entry.seen_at, ""
        if life == before:
            return
        if life in ("stalled", "finished"):
            text = life
        elif life == "abandoned":
            at, text = entry.seen_at, "was abandoned"
        elif before in ("stalled", *ENDED):
            at, text = entry.seen_at, "went on"
        if text:
            text = f"{quoted(entry.id)} {text} at step {entry.step:,}"
            self.add_events([PastEvent(at, text, life == "stalled")])


def _copied(entry: RunEntry) -> RunEntry:
    reported = {
        name: replace(number, curve=replace(number.curve, points=dict(number.curve.points)))
        for name, number in entry.reported.items()
    }
    return replace(entry, reported=reported)

"""Brings the entry of one run up to date from its trainers' records. Uses no clock."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from zswarm.dashboard.history.archive import MAX_NAMES, NotFinite, Reported, RunEntry
from zswarm.dashboard.history.curves import LOSS_POINTS, OTHER_POINTS
from zswarm.dashboard.life import FRESH_SECONDS
from zswarm.dashboard.parse import TrainerRecord, finite
from zswarm.wire.training import History

SAME_MOMENT = 1.0  # seconds; a record's age leaves out its time on the way


def still_true(
    records: Sequence[TrainerRecord], live: Sequence[TrainerRecord]
) -> list[TrainerRecord]:
    """The records of one `run_id`, without those of gone trainers after whom others went on."""
    oldest, alive = _since_activity(records) + SAME_MOMENT, {record.peer for record in live}
    return [record for record in records if record.peer in alive or record.age <= oldest]


def update_entry(entry: RunEntry, records: Sequence[TrainerRecord], now: float) -> None:
    """`records` are still true, and of the entry's origin."""
    newest, furthest = min(records, key=lambda r: r.age), max(records, key=lambda r: r.position)
    entry.seen_at, entry.left = now - newest.age, newest.closed
    if advances := [now - record.quiet_for for record in records if record.has_advanced]:
        entry.advanced_at = max(*advances, entry.advanced_at or -math.inf)
    if furthest.position < entry.position:
        # A laggard that outlives the others takes nothing back. Only training on from there does.
        if now - _since_activity(records) <= entry.stated_at + SAME_MOMENT:
            return
        _go_back(entry, records, furthest.step)
    entry.stated_at, entry.kind, entry.target = now - furthest.age, furthest.kind, furthest.target
    entry.total_samples, entry.rounds, entry.step = furthest.position
    entry.finished, entry.done = furthest.finished, furthest.done
    entry.max_steps, entry.epoch, entry.epochs = furthest.max_steps, furthest.epoch, furthest.epochs
    _take_numbers(entry, [r for r in records if r.age <= newest.age + FRESH_SECONDS], now)
    _extend_curves(entry, records)


def merge_entries(one: RunEntry, other: RunEntry) -> RunEntry:
    """Of two watchers' entries of one run, the newer, with its curves begun by the older."""
    older, newer = sorted((one, other), key=lambda entry: entry.seen_at)
    for name in newer.reported.keys() & older.reported.keys():
        newer.reported[name].curve.prepend(older.reported[name].curve)
    return newer


def choose_contributions(
    entry: RunEntry, tables: Sequence[tuple[History, float]], now: float
) -> History | None:
    """The table that fits the entry best. Each of `tables` comes with its age.

    One that is further than the entry is either newer, or from before the run went back.
    """
    fitting = [
        table
        for table, age in tables
        if table.origin == entry.origin
        and (table.samples <= entry.total_samples or now - age >= entry.stated_at - SAME_MOMENT)
    ]
    fitting += [entry.contributions] if entry.contributions else []
    return max(fitting, key=lambda table: table.order, default=None)


def not_finite(value: float) -> NotFinite | None:
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    return "nan" if math.isnan(value) else None


def _since_activity(records: Sequence[TrainerRecord]) -> float:
    """The seconds since any of these trainers joined or ended a batch."""
    return min(record.age + record.since_batch for record in records)


def _go_back(entry: RunEntry, records: Sequence[TrainerRecord], step: int) -> None:
    """As after a restart from a checkpoint. What came after that is no longer part of the run."""
    reported = (at for record in records for points in record.curves.values() for at, _ in points)
    entry.went_back, entry.went_back_to = entry.went_back + 1, min([step, *reported])
    for number in entry.reported.values():
        number.curve.cut(entry.went_back_to)
        number.value = number.not_finite = None
    entry.contributions = None


def _number(entry: RunEntry, name: str) -> Reported:
    """Beyond `MAX_NAMES`, it is one that the entry does not keep."""
    if name not in entry.reported and len(entry.reported) >= MAX_NAMES:
        return Reported()
    return entry.reported.setdefault(name, Reported())


def _take_numbers(entry: RunEntry, records: Sequence[TrainerRecord], now: float) -> None:
    reporters: dict[str, list[TrainerRecord]] = defaultdict(list)
    for record in records:
        for name in record.metrics:
            reporters[name].append(record)
    for name, group in reporters.items():
        number, values = _number(entry, name), [record.metrics[name] for record in group]
        usable = [value for value in values if finite(value) is not None]
        number.value = statistics.fmean(usable) if usable else None
        number.not_finite = max(filter(None, map(not_finite, values)), default=None)  # NaN first
        number.at = now - min(record.age + record.reported.get(name, 0.0) for record in group)


def _extend_curves(entry: RunEntry, records: Sequence[TrainerRecord]) -> None:
    reports: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, points in record.curves.items():
            for step, value in points:
                reports[name][step].append(value)
    for name, by_step in reports.items():
        _number(entry, name).curve.extend(by_step, LOSS_POINTS if name == "loss" else OTHER_POINTS)

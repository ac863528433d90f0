"""The ledger of a history: which positions its rounds have used.

    no ledger --(a round with a report)--> open --(every position is used or skipped)--> complete

Each member of a round sends a `DataReport` of the positions in its contribution. All members get
the same reports, so all find the same `clash`, or all add the same positions. A round with a clash
is void. That check alone makes each sample count once, whatever the leases have done.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from zswarm.protocol.training.data import ranges
from zswarm.wire.training import (
    MAX_LEDGER_RANGES,
    MAX_REPORT_RANGES,
    MAX_TALLY,
    DataPlan,
    DataReport,
    Ledger,
    Ranges,
)


def remaining(ledger: Ledger | None, plan: DataPlan) -> Ranges:
    return ranges.minus((0, plan.total or MAX_TALLY), ledger.done if ledger else ())


def covers(ledger: Ledger, plan: DataPlan) -> bool:
    done = ledger.done
    return bool(done) and done[0] == 0 and 0 < plan.total <= done[1]


def is_complete(ledger: Ledger | None) -> bool:
    return ledger is not None and covers(ledger, ledger.plan)


def same_order(one: DataPlan, other: DataPlan) -> bool:
    """Whether a position means the same sample in both. They may still differ in their epochs."""
    return (one.length, one.shuffle, one.seed) == (other.length, other.shuffle, other.seed)


def replanned(ledger: Ledger, plan: DataPlan) -> Ledger:
    """The ledger for another plan. Other epochs keep the position, and other data begins anew."""
    return replace(ledger, plan=plan) if same_order(ledger.plan, plan) else Ledger(plan)


def clash(ledger: Ledger | None, reports: Sequence[DataReport]) -> str:
    """Why a round with these reports must not count. Empty if it may."""
    if not reports:
        return ""
    if any(report.plan != (ledger or reports[0]).plan for report in reports):
        return "its members have different data"
    done = ledger.done if ledger else ()
    sets = [done, *(each for report in reports for each in (report.counted, report.partial))]
    if ranges.size(ranges.union_of(sets)) != sum(map(ranges.size, sets)):
        return "two batches had the same samples"
    merged = merge(reports)
    assert merged is not None
    if (
        ranges.pieces(merged.counted) + ranges.pieces(merged.partial) > MAX_REPORT_RANGES
        or ranges.pieces(ranges.union(done, merged.counted)) > MAX_LEDGER_RANGES
    ):
        return "its samples are in more pieces than the ledger holds"
    return ""


def merge(reports: Sequence[DataReport]) -> DataReport | None:
    """The report of a whole group."""
    if not reports:
        return None
    return DataReport(
        reports[0].plan,
        ranges.union_of(report.counted for report in reports),
        ranges.union_of(report.partial for report in reports),
        min(sum(report.skipped for report in reports), MAX_TALLY),
        any(report.flush for report in reports),
    )


def extended(ledger: Ledger | None, report: DataReport | None) -> Ledger | None:
    """The ledger after a round without a clash."""
    if report is None:
        return ledger
    ledger = ledger or Ledger(report.plan)
    skipped = min(ledger.skipped + report.skipped, MAX_TALLY)
    return Ledger(ledger.plan, ranges.union(ledger.done, report.counted), skipped)

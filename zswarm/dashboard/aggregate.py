"""Builds an `Overview` from what the peers have reported. Uses no clock and no socket."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

from zswarm._version import __version__
from zswarm.dashboard.findings import find_faults, long_wait, rank_findings
from zswarm.dashboard.loss_curves import LossCurves
from zswarm.dashboard.overview import Finding, Overview, PeerRow, Run
from zswarm.dashboard.parse import finite
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.stragglers import find_stragglers
from zswarm.dashboard.timeline import merge_events, merge_rounds
from zswarm.text import printable
from zswarm.wire.training import TrainingStatus

_ROUNDS, _EVENTS, _RUNS, _METRICS = 40, 60, 64, 32


def build_overview(
    address: str | None,
    peers: Sequence[PeerState],
    curves: LossCurves,
    mismatches: Sequence[Finding],
) -> Overview:
    """Merge the peers' reports and records, and look for faults and stragglers in them.

    `address` is that of the peer that looks. `mismatches` are passed in, because finding them needs
    the network.
    """
    rounds, events = merge_rounds(peers), merge_events(peers)
    mismatched = {peer for finding in mismatches for peer in finding.peers}
    # A peer with another model misses every round. That is one finding, not two.
    stragglers = [f for f in find_stragglers(peers, rounds) if f.peers[0] not in mismatched]
    slow = {finding.peers[0] for finding in stragglers}
    # Joins are many in a large swarm, and must not push the failures out.
    kept = sorted(events, key=lambda event: not event.failure)[:_EVENTS]
    return Overview(
        version=__version__,
        address=address,
        peers=sorted((_row(peer, peer.id in slow) for peer in peers), key=_by_name),
        runs=_runs(peers, curves),
        rounds=rounds[:_ROUNDS],
        findings=rank_findings([*mismatches, *stragglers, *find_faults(peers, events)]),
        events=sorted(kept, key=lambda event: event.age),
    )


def _by_name(row: PeerRow) -> tuple[str, str]:
    """A sort key that puts gpu-2 before gpu-10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), row.name.lower()), row.id


def _row(peer: PeerState, slow: bool) -> PeerRow:
    info, report, wait = peer.info, peer.report, long_wait(peer)
    record = min(peer.training, key=lambda r: (r.state == "idle", r.run_id), default=None)
    row = PeerRow(
        id=peer.id,
        name=peer.name,
        mode="client" if info.client_mode else "node",
        address=info.address and printable(info.address),
        state=_state(peer, record),
        answered=report is not None if report or peer.error else None,
        slow=slow,
        waiting=wait[1] if wait else record.waiting if record else "",
        run=printable(record.run_id) if record else None,
        step=record.step if record else None,
        samples_per_second=record.samples_per_second if record else None,
        loss=finite(record.metrics.get("loss")) if record else None,
        bandwidth=report.bandwidth if report else None,
        round_trip=info.round_trip,
        version=report.version if report else None,
        stats=report.stats if report else {},
    )
    if info.offers and all(offer.auxiliary for offer in info.offers):
        row.mode = "aux"
    elif info.role == "node":
        row.mode = "meeting point"
    return row


def _state(peer: PeerState, record: TrainingStatus | None) -> str:
    """The word in the STATE column."""
    if peer.error:
        return "unreachable"
    if record is not None:
        return record.state
    if peer.report is None:
        return "not asked"
    if any(averager.state == "averaging" for averager in peer.report.averagers):
        return "averaging"
    if any(averager.state == "waiting" for averager in peer.averagers):
        return "waiting"
    return "ready" if peer.info.role == "node" else "idle"


def _runs(peers: Sequence[PeerState], curves: LossCurves) -> list[Run]:
    """Summarize each training run. The one with the most peers comes first."""
    runs: dict[str, list[tuple[PeerState, TrainingStatus]]] = defaultdict(list)
    for peer in peers:
        for record in peer.training:
            runs[record.run_id].append((peer, record))
    found = []
    for run_id in sorted(runs, key=lambda run_id: (-len(runs[run_id]), run_id))[:_RUNS]:
        records = [record for _, record in runs[run_id]]
        furthest = max(records, key=lambda record: record.step)
        working = [record for peer, record in runs[run_id] if not peer.error]
        metrics: dict[str, list[float]] = defaultdict(list)
        for record in working:
            for name, value in record.metrics.items():
                if finite(value) is not None and (name in metrics or len(metrics) < _METRICS):
                    metrics[name].append(value)
        found.append(
            Run(
                id=printable(run_id),
                kind=printable(furthest.kind, 20),
                peers=len(records),
                step=furthest.step,
                samples=sum(record.samples for record in working if record.step == furthest.step),
                target=furthest.target or None,
                samples_per_second=sum(record.samples_per_second for record in working),
                metrics={name: statistics.fmean(values) for name, values in metrics.items()},
                curve=curves.of(run_id),
            )
        )
    return found

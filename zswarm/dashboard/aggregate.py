"""Builds an `Overview` from what the peers have reported. Uses no clock and no socket."""

from __future__ import annotations

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

from zswarm._version import __version__
from zswarm.dashboard.findings import find_faults, long_wait, rank_findings
from zswarm.dashboard.history.runs import not_finite
from zswarm.dashboard.history.swarm_history import SwarmHistory
from zswarm.dashboard.life import ENDED
from zswarm.dashboard.overview import Event, Finding, Health, Overview, PeerRow, RoundRow, Run
from zswarm.dashboard.parse import TrainerRecord, finite
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.rounds import merge_rounds, run_of
from zswarm.dashboard.run_findings import find_idle_peers, find_outliers, find_run_faults
from zswarm.dashboard.run_summary import is_current, summarize_run
from zswarm.dashboard.stragglers import find_stragglers
from zswarm.swarm import PeerInfo
from zswarm.text import printable

_ROUNDS = 40
_FRESH_ROUND = 10.0  # seconds, or three times the usual gap between rounds if that is longer


def build_overview(
    viewer: PeerInfo,
    peers: Sequence[PeerState],
    history: SwarmHistory,
    mismatches: Sequence[Finding],
    now: float,
) -> Overview:
    """Merge the peers' reports and records with the history, and look for faults in them.

    `viewer` is the peer that looks. `mismatches` are passed in, because finding them needs the
    network. `now` is by the history's clock.
    """
    past, rounds, outliers = history.export(now), merge_rounds(peers), list(find_outliers(peers))
    here = [printable(viewer.name, 60)]
    events = [
        Event(
            max(now - e.at, 0.0), e.failure, e.text, e.seen_by or here, printable(e.about) or None
        )
        for e in past.events
    ]
    trainers = defaultdict(list)
    for peer in peers:
        for record in peer.training:
            trainers[record.run_id].append((peer, record))
    runs: dict[str, Run] = {}
    findings = [*mismatches, *outliers]
    for entry in past.runs:
        if entry.id not in runs:  # otherwise a later run has taken its id
            own = trainers[entry.id]
            runs[entry.id] = run = summarize_run(entry, own, history.is_stale(entry, now), now)
            findings += find_run_faults(run, entry.left, own, outliers)
    for round_ in rounds[:_ROUNDS]:
        round_.run = run_of(round_.prefix, (run.id for run in runs.values()))

    # A peer with another model misses every round. That is one finding, not two.
    mismatched = {peer for finding in mismatches for peer in finding.peers}
    stragglers = [f for f in find_stragglers(peers, rounds) if f.peers[0] not in mismatched]
    slow = {finding.peers[0] for finding in stragglers}
    idle = find_idle_peers([peer for peer in peers if peer.id not in mismatched])
    findings = rank_findings([*findings, *stragglers, *find_faults(peers, events), *idle])
    return Overview(
        version=__version__,
        address=viewer.address,
        health=_health(findings, list(runs.values()), rounds),
        catching_up=history.is_catching_up(now),
        peers=sorted((_row(peer, peer.id in slow) for peer in peers), key=_by_name),
        runs=sorted(runs.values(), key=lambda run: (-run.peers, not run.peers and run.age, run.id)),
        rounds=rounds[:_ROUNDS],
        findings=findings,
        events=events,
    )


def _health(findings: Sequence[Finding], runs: Sequence[Run], rounds: Sequence[RoundRow]) -> Health:
    """No finding is not enough for "well": something has to be seen to advance."""
    if findings:
        return findings[0].severity
    if any(run.stale for run in runs):
        return "stale"
    if lives := {run.life for run in runs if run.life not in ENDED}:
        return "well" if lives == {"training"} else "quiet"
    ages = [round_.age for round_ in rounds[:_ROUNDS] if round_.run is None]  # of plain averagers
    gap = statistics.median_low([b - a for a, b in itertools.pairwise(ages)] or [0.0])
    return "well" if ages and ages[0] < max(_FRESH_ROUND, 3 * gap) else "quiet"


def _by_name(row: PeerRow) -> tuple[str, str]:
    """A sort key that puts gpu-2 before gpu-10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), row.name.lower()), row.id


def _row(peer: PeerState, slow: bool) -> PeerRow:
    info, report, wait = peer.info, peer.report, long_wait(peer)
    record = min(
        peer.training, key=lambda r: (r.state in ("idle", "finished"), r.run_id), default=None
    )
    metrics = record.metrics if record else {}
    row = PeerRow(
        id=peer.id,
        name=peer.name,
        mode="client" if info.client_mode else "node",
        address=info.address and printable(info.address),
        state=_state(peer, record),
        answered=report is not None if report or peer.error else None,
        slow=slow,
        waiting=wait[1] if wait else record.waiting if record else "",
        run=printable(record.run_id) if record else peer.duty and printable(peer.duty[1]),
        step=record.step if record else None,
        samples_per_second=record.samples_per_second
        if record and is_current(peer, record)
        else None,
        loss=finite(metrics.get("loss")),
        bandwidth=report.bandwidth if report else None,
        round_trip=None if peer.error else info.round_trip,
        version=report.version if report else None,
        stats=report.stats if report else {},
        member=info.member and printable(info.member),
        age=record.age if record else peer.age if report else None,
        not_finite={name: kind for name, value in metrics.items() if (kind := not_finite(value))},
    )
    if info.offers and all(offer.auxiliary for offer in info.offers):
        row.mode = "aux"
    elif info.role == "node":
        row.mode = "meeting point"
    return row


def _state(peer: PeerState, record: TrainerRecord | None) -> str:
    """The word in the STATE column."""
    if peer.error:
        return "unreachable"
    if record is not None:
        return record.state if is_current(peer, record) else "silent"
    if peer.duty is not None:
        return peer.duty[0]
    if peer.report is None:
        return "not asked"
    if any(averager.state == "averaging" for averager in peer.report.averagers):
        return "averaging"
    if any(averager.state == "waiting" for averager in peer.averagers):
        return "waiting"
    return "ready" if peer.info.role == "node" else "idle"

"""Finds the peers that hold the others up, and says in what they are slow."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from zswarm.dashboard.overview import Finding, RoundRow
from zswarm.dashboard.parse import AveragerState, TrainerRecord
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.wording import list_names, quoted

SLOW_FACTOR = 3.0  # how far below the others' median, or its own best, counts as slow
LONG_WAIT = 2.0  # seconds

_RECENT_SECONDS, _RECENT_ROUNDS = 120.0, 10
_NOTICEABLE = 0.25  # seconds of a phase below which nobody is worth blaming
_MISSED_ROUNDS = 3


def find_stragglers(peers: Sequence[PeerState], rounds: Sequence[RoundRow]) -> list[Finding]:
    """Return at most one finding for each peer: the first of the four causes that applies."""
    recent = [round_ for round_ in rounds if round_.age < _RECENT_SECONDS]
    found: dict[str, Finding] = {}
    for peer, cause, remedy in (
        *_slow_trainers(peers),
        *_not_stepping(peers),
        *_latecomers(peers, recent),
        *_slow_links(peers, recent),
    ):
        finding = Finding("straggler", "warning", [peer.id], f"{peer.name} {cause}.", remedy)
        found.setdefault(peer.id, finding)
    return list(found.values())


_Stragglers = Iterator[tuple[PeerState, str, str]]  # the peer, the cause and the remedy


def _typical(values: Sequence[float]) -> float:
    """The median. Of two values the higher, so that a slow peer is not compared with itself."""
    return statistics.median_high(values) if values else 0.0


def _slow_trainers(peers: Sequence[PeerState]) -> _Stragglers:
    """Peers that compute far more slowly than the others of their run, or than they did before.

    The speeds are medians over batches, so that a wait, a freeze or an evaluation does not count.
    """
    runs: dict[str, list[tuple[PeerState, TrainerRecord]]] = defaultdict(list)
    for peer in peers:
        for record in peer.training if peer.report else ():
            if record.batch_speed and record.state in ("training", "averaging", "waiting"):
                runs[record.run_id].append((peer, record))
    for run_id, members in runs.items():
        typical = _typical([record.batch_speed for _, record in members])
        for peer, record in members:
            speed, best = record.batch_speed, record.best_batch_speed
            cause = f"is slow: {speed:,.1f} samples/s in {quoted(run_id)}, against"
            if speed * SLOW_FACTOR < best:
                remedy = "See what else runs on its machine, and check its heat and data loading."
                yield peer, f"{cause} {best:,.1f} earlier", remedy
            elif speed * SLOW_FACTOR < typical:
                yield (
                    peer,
                    f"{cause} {typical:,.1f} for others",
                    "Give it smaller batches, so that its work arrives in time, and check its "
                    "device and data loading.",
                )


def _not_stepping(peers: Sequence[PeerState]) -> _Stragglers:
    """Peers whose averager is idle while others wait for it, or go on without it."""
    prefixes: dict[str, list[tuple[PeerState, AveragerState]]] = defaultdict(list)
    for peer in peers:
        for averager in peer.averagers:
            prefixes[averager.prefix].append((peer, averager))
    remedy = (
        "See what its script does between steps. With a shorter matchmaking_time and a lower "
        "min_group_size the others go on without it."
    )
    for prefix, members in prefixes.items():
        waiting = [p for p, a in members if a.state == "waiting" and a.seconds >= LONG_WAIT]
        # The time within which some member has finished `_MISSED_ROUNDS` rounds.
        streaks = (
            sorted(e.age for e in p.report.rounds if e.prefix == prefix)[_MISSED_ROUNDS - 1 :]
            for p, _ in members
            if p.report
        )
        streak = min((ages[0] for ages in streaks if ages), default=_RECENT_SECONDS)
        for peer, averager in members:
            # An optimizer has averagers that it steps rarely, and says itself what it is doing.
            if averager.state != "idle" or averager.seconds < LONG_WAIT or peer.training:
                continue
            cause = f"has not called step() on {quoted(prefix)} for {averager.seconds:.0f} s"
            if waiting:
                yield peer, f"{cause}, and holds up {list_names(waiting)}", remedy
            elif streak < min(averager.seconds, _RECENT_SECONDS):
                yield peer, f"{cause}, and misses the others' rounds", "See what its script does."


def _latecomers(peers: Sequence[PeerState], rounds: Sequence[RoundRow]) -> _Stragglers:
    """The peer that came last to most of a prefix's recent rounds, if that cost time."""
    by_id = {peer.id: peer for peer in peers}
    prefixes: dict[str, list[RoundRow]] = defaultdict(list)
    for round_ in rounds:
        prefixes[round_.prefix].append(round_)
    for prefix, all_rounds in prefixes.items():
        latest = all_rounds[:_RECENT_ROUNDS]
        late = [
            r
            for r in latest
            if r.slowest_in == "matchmaking" and r.phases.matchmaking > _NOTICEABLE
        ]
        for slowest, count in Counter(r.slowest for r in late).most_common(1):
            if count >= 2 and 2 * count > len(latest) and slowest in by_id:
                wait = statistics.median(r.phases.matchmaking for r in late if r.slowest == slowest)
                yield (
                    by_id[slowest],
                    f"came last to {count} of the last {len(latest)} rounds of {quoted(prefix)}, "
                    f"and others waited {wait:.1f} s each time",
                    "Give it less work between rounds, or let the others go on sooner with a "
                    "shorter matchmaking_time.",
                )


def _slow_links(peers: Sequence[PeerState], rounds: Sequence[RoundRow]) -> _Stragglers:
    """Peers with far less bandwidth than the others, if transfers take noticeable time."""
    if not any(round_.phases.transfer > _NOTICEABLE for round_ in rounds[:_RECENT_ROUNDS]):
        return
    speeds = [(p, p.report.bandwidth) for p in peers if p.report and p.report.bandwidth]
    typical = _typical([speed for _, speed in speeds])
    for peer, speed in speeds:
        if speed * SLOW_FACTOR < typical:
            yield (
                peer,
                f"has a slow link: {speed:,.1f} Mbit/s, against {typical:,.0f} for others",
                'Send less with compression="int8", or less often with DiLoCo or a larger '
                "target_batch_size.",
            )

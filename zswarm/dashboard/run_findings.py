"""Finds what is wrong with the training itself, and says what to change."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from zswarm.dashboard.life import ENDED
from zswarm.dashboard.overview import Finding, Run, Severity
from zswarm.dashboard.parse import RoundEntry
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.rounds import run_of
from zswarm.dashboard.run_summary import Trainers, is_current
from zswarm.dashboard.wording import list_names, quoted, span
from zswarm.text import printable
from zswarm.wire.training import RECENT_BATCHES

_BAD_END_SECONDS = 86400.0  # for which a run that ended badly has a finding
_HUGE = 100.0  # times the median; a much smaller batch alone can explain ten


def find_run_faults(
    run: Run, left: bool, trainers: Trainers, outliers: Sequence[Finding]
) -> Iterator[Finding]:
    """The findings of one run. `left`: its last trainer closed its optimizer."""
    if run.stale:
        return
    name = quoted(run.id)
    if run.life == "stalled":
        # Those that only wait are not at fault, unless all do.
        blamed = [peer for peer, record in trainers if record.state != "waiting"]
        yield Finding(
            "stalled",
            "problem",
            [peer.id for peer in blamed or (peer for peer, _ in trainers)],
            f"{name} is stalled. {run.summary}",
            "Look at their logs, and at where their scripts stand: `py-spy dump --pid PID`.",
        )
    # To leave is how a run without a set end does end.
    unmeant = run.done is not None or not left
    if run.life == "abandoned" and unmeant and run.age < _BAD_END_SECONDS:
        remedy = "Start its trainers again. They resume from their checkpoints, or from a keeper."
        yield Finding("abandoned", "warning", [], f"{name} is abandoned. {run.summary}", remedy)
    bad_loss = next((r.not_finite for r in run.readings if r.name == "loss"), None)
    if bad_loss and not trainers and run.age < _BAD_END_SECONDS:
        cause = f"{name} ended with a loss of {bad_loss}."
        yield Finding("diverged", "warning", [], cause, "Resume it from an earlier checkpoint.")
    if run.life not in ENDED:
        yield from _skipping(name, trainers)
    if run.life in ("waiting", "training"):
        yield from _idle_trainers(name, trainers)
    ids = {peer.id for peer, _ in trainers}
    yield from _not_finite(name, trainers, [f for f in outliers if f.peers[0] in ids])


def find_outliers(peers: Sequence[PeerState]) -> Iterator[Finding]:
    """Live peers whose values were far larger than the others', in the rounds that peers keep."""
    rounds: dict[str, dict[str, RoundEntry]] = defaultdict(dict)  # by prefix and id
    suspects: dict[tuple[str, str], None] = {}
    for peer in peers:
        for entry in peer.report.rounds if peer.report else ():
            rounds[entry.prefix][entry.round] = entry
            suspects.update(dict.fromkeys((named, entry.prefix) for named in entry.outliers))
    unnamed = {peer.id: peer for peer in peers}
    for suspect, prefix in suspects:
        if (found := unnamed.get(suspect)) is not None:
            own = [entry for entry in rounds[prefix].values() if suspect in entry.peers]
            if finding := _outlier(found, prefix, own):
                del unnamed[suspect]
                yield finding


def find_idle_peers(peers: Sequence[PeerState]) -> Iterator[Finding]:
    """Peers that have joined, and have neither an optimizer nor an averager."""
    idle = [
        peer
        for peer in peers
        if peer.info.role == "peer"
        and not (peer.training or peer.duty or peer.info.offers)
        and peer.report is not None
        and peer.report.uptime > peer.report.peer_timeout
    ]
    if idle:
        yield Finding(
            "idle",
            "warning",
            [peer.id for peer in idle],
            f"{list_names(idle)}: idle, with neither an optimizer nor an averager.",
            "See whether the script is still loading its model or data.",
        )


def _outlier(peer: PeerState, prefix: str, rounds: Sequence[RoundEntry]) -> Finding | None:
    """`rounds` are those that the peer was in."""
    named = [entry for entry in rounds if peer.id in entry.outliers]
    factor = max((entry.outliers[peer.id] for entry in named), default=0.0)
    if factor < _HUGE and (len(named) < 3 or 2 * len(named) <= len(rounds)):
        return None
    run = run_of(prefix, (record.run_id for record in peer.training))
    times = f"{factor:,.0f}" if factor < 1e6 else f"{factor:.1e}"
    cause = (
        f"{peer.name} sent {'gradients' if run else 'values'} up to {times} times the median, "
        f"in {len(named)} of its last {len(rounds)} rounds of {quoted(run or prefix)}."
    )
    member = peer.info.member
    removal = f"remove it with `zswarm revoke {shlex.quote(member)}`" if member else "stop it"
    remedy = f"Check its loss scale and its data, or {printable(removal)}."
    if all(peer.id in entry.left_out for entry in named):
        return Finding("outlier", "warning", [peer.id], f"{cause} They were left out.", remedy)
    remedy += " With max_norm_ratio=10 on all peers, such a contribution is left out."
    return Finding("outlier", "problem" if factor >= _HUGE else "warning", [peer.id], cause, remedy)


def _skipping(run: str, trainers: Trainers) -> Iterator[Finding]:
    if skipping := [peer for peer, record in trainers if 2 * record.skipped >= RECENT_BATCHES]:
        yield Finding(
            "skipping",
            "problem",
            [peer.id for peer in skipping],
            f"{list_names(skipping)}: at least {RECENT_BATCHES // 2} of the last {RECENT_BATCHES} "
            f"batches of {run} were skipped, as their gradients hold NaN or infinity.",
            "Check the data and the precision. If the weights have diverged, resume from a "
            "checkpoint.",
        )


def _idle_trainers(run: str, trainers: Trainers) -> Iterator[Finding]:
    idle = [
        (peer, record.since_batch)
        for peer, record in trainers
        if is_current(peer, record)
        and (
            record.state == "idle"
            or (record.state == "evaluating" and record.since_batch > record.stalled_after)
        )
    ]
    if idle:
        peers, pauses = zip(*idle, strict=True)
        yield Finding(
            "idle",
            "warning",
            [peer.id for peer in peers],
            f"{list_names(peers)}: idle, with no batch of {run} for {span(min(pauses))}.",
            "See whether the script is stuck in data loading, evaluation or saving.",
        )


def _not_finite(run: str, trainers: Trainers, outliers: Sequence[Finding]) -> Iterator[Finding]:
    """One finding for each name that report() got NaN or infinity for."""
    reporters: dict[tuple[str, str], list[PeerState]] = defaultdict(list)
    for peer, record in trainers:
        for name, value in record.metrics.items():
            if not math.isfinite(value):
                reporters[name, str(value)].append(peer)
    remedy = "Check the data and the precision, lower the learning rate, or set max_grad_norm."
    if blamed := {f.peers[0] for f in outliers if f.severity == "problem"}:
        names = list_names([peer for peer, _ in trainers if peer.id in blamed])
        remedy = (
            f"The gradients of {names} are the likely cause. Resume from an earlier checkpoint."
        )
    for (name, value), peers in reporters.items():
        # Infinity may be a script's way to say "no best value yet".
        severity: Severity = "problem" if name == "loss" or value == "nan" else "warning"
        what = f"a loss of {value}" if name == "loss" else f"{value} as {quoted(name)}"
        cause = f"{list_names(peers)} report{'s' * (len(peers) == 1)} {what} in {run}."
        yield Finding("diverged", severity, [peer.id for peer in peers], cause, remedy)

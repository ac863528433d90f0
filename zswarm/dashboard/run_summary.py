"""Sums one run up, from its entry in the history and its live trainers."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from zswarm.dashboard.history.archive import RunEntry
from zswarm.dashboard.life import FRESH_SECONDS
from zswarm.dashboard.overview import Contributions, Contributor, Reading, Run
from zswarm.dashboard.parse import TrainerRecord
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.wording import list_names, span
from zswarm.text import printable
from zswarm.wire.training import History

Trainers = Sequence[tuple[PeerState, TrainerRecord]]

_DOING = {
    "loading": "downloading the run's state",
    "averaging": "averaging",
    "waiting": "waiting for others",
    "evaluating": "evaluating",
}


def is_current(peer: PeerState, record: TrainerRecord) -> bool:
    """Whether the record's speed and samples can be taken for the present ones."""
    return not peer.error and record.age <= FRESH_SECONDS


def summarize_run(entry: RunEntry, trainers: Trainers, stale: bool, now: float) -> Run:
    """`stale`: see `SwarmHistory.is_stale`."""
    current = [record for peer, record in trainers if is_current(peer, record)]
    estimates = [record.time_left for record in current if record.time_left is not None]
    numbers = dict(sorted(entry.reported.items(), key=lambda item: item[0] != "loss"))
    curves = {name: number.curve.series() for name, number in numbers.items()}
    run = Run(
        id=printable(entry.id),
        kind=printable(entry.kind, 20),
        life=entry.life,
        stale=stale,
        summary="",
        age=max(now - entry.seen_at, 0.0),
        since_advance=entry.advanced_at and max(now - entry.advanced_at, 0.0),
        peers=len(trainers),
        step=entry.step,
        samples=sum(record.samples for record in current if record.step == entry.step),
        target=entry.target or None,
        total_samples=entry.total_samples,
        samples_per_second=sum(record.samples_per_second for record in current),
        done=1.0 if entry.finished else entry.done,
        time_left=statistics.median(estimates) if estimates and entry.life == "training" else None,
        max_steps=entry.max_steps or None,
        epoch=entry.epoch,
        epochs=entry.epochs or None,
        metrics={name: n.value for name, n in numbers.items() if n.value is not None},
        readings=[
            Reading(name, number.value, number.not_finite, max(now - number.at, 0.0))
            for name, number in numbers.items()
        ],
        curve=curves.pop("loss", []),
        curves=curves,
        contributions=_contributions(entry.contributions) if entry.contributions else None,
    )
    run.summary = _in_words(run, entry, trainers)
    return run


def who_does_what(trainers: Trainers) -> str:
    """For a run that does not advance: its trainers, grouped by what they do instead."""
    groups: dict[str, list[PeerState]] = {}
    for peer, record in trainers:
        if not is_current(peer, record):
            doing = "silent"
        elif record.state in _DOING:
            doing = _DOING[record.state]
        elif record.skipped and record.since_batch < record.idle_after:
            doing = "batches are skipped"
        else:
            doing = "no call of step()" if record.has_batches else "no batch yet"
        groups.setdefault(doing, []).append(peer)
    return " ".join(f"{list_names(peers)}: {doing}." for doing, peers in groups.items())


def _in_words(run: Run, entry: RunEntry, trainers: Trainers) -> str:
    step, quiet = f"step {run.step:,}", span(run.since_advance or run.age)
    if run.stale:
        return (
            f"No news for {span(run.age)}, when it was {run.life} at {step}. The node has been "
            "away, and waits for the peers to find it again."
        )
    if run.life == "finished":
        return f"Finished at {step}, {quiet} ago."
    if run.life == "abandoned":
        how = "left" if entry.left else "vanished"
        end = "before the run's end" if run.done is not None else "of a run with no set end"
        return f"Its last trainer {how} {span(run.age)} ago, at {step} {end}."
    if run.life == "training":
        return f"At {step}. It last advanced {quiet} ago."
    if run.since_advance is None:
        return f"Has not advanced from {step}. {who_does_what(trainers)}"
    return f"Has stood at {step} for {quiet}. {who_does_what(trainers)}"


def _contributions(history: History) -> Contributions:
    ranked = sorted(history.contributions, key=lambda entry: (-entry.samples, entry.name))
    names = [Contributor(printable(entry.name), entry.samples, entry.steps) for entry in ranked]
    return Contributions(history.step, history.samples, history.unattributed, names)

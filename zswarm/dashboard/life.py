"""Says where a run is in its life. The page, `status`, `doctor` and the metrics all show this.

    waiting     It has trainers, but none has lately advanced it: they have yet to start, wait for
                a group, evaluate or pause.
    training    A trainer has counted a batch or been in a round within its `idle_after`.
    stalled     Each trainer that has had a batch is past its `stalled_after`.
    finished    Its model has reached the run's end, whether or not trainers are left.
    abandoned   It has no trainer, and has not reached an end.

Any state can follow any other, since a run may be resumed. Each trainer works out its own two
limits, in optim/driver/activity.py. Its record ages, so silence never counts as an advance.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from zswarm.dashboard.parse import TrainerRecord

Life = Literal["waiting", "training", "stalled", "finished", "abandoned"]
ENDED = ("finished", "abandoned")

FRESH_SECONDS = 5.0  # the age up to which a record's figures count as the present ones

_RECORD_GAP = 1.5  # the seconds by which a healthy trainer's record may lag


def judge_life(trainers: Sequence[TrainerRecord], finished: bool) -> Life:
    """`trainers` are the records of the run's live ones."""
    if finished:
        return "finished"
    if not trainers:
        return "abandoned"
    if any(map(advances, trainers)):
        return "training"
    # A run that waits for its first group has not begun, however long that takes.
    if not any(t.has_rounds for t in trainers) and any(t.state == "waiting" for t in trainers):
        return "waiting"
    # A newcomer has no say, or a script that keeps restarting would hide a stall.
    begun = [trainer for trainer in trainers if trainer.has_batches]
    return "stalled" if begun and all(t.quiet_for > t.stalled_after for t in begun) else "waiting"


def advances(trainer: TrainerRecord) -> bool:
    return trainer.has_advanced and trainer.quiet_for <= trainer.idle_after + _RECORD_GAP

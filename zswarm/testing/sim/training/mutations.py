"""Bugs planted in the training machines on purpose, to show that the checks can fail."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from msgspec.structs import replace

from zswarm.protocol.training import contributions, norm_limit
from zswarm.protocol.training.data import ledger
from zswarm.protocol.training.data.leases import DataLeases
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.run_state import RunState
from zswarm.protocol.training.trainer_calls import Step

Mutation = Callable[[], contextlib.AbstractContextManager[object]]


def _stale_batch() -> contextlib.AbstractContextManager[object]:
    """A batch is accumulated although a global step was applied after it was computed."""
    return mock.patch.object(Step, "_stale", lambda self: False)


def _no_tie_break() -> contextlib.AbstractContextManager[object]:
    """Of two histories with as many samples and rounds, neither yields."""

    def behind(self: RunState) -> bool:
        best = self.best_history()
        return best is not None and best.length > self.tip.length

    return mock.patch.object(RunState, "behind", behind)


def _deadline_restarts() -> contextlib.AbstractContextManager[object]:
    """Each round and each download gives a call its whole timeout again."""

    def data_moved(self: Deadline, now: float) -> None:
        self.at = Deadline(self.timeout, now).at

    return mock.patch.object(Deadline, "data_moved", data_moved)


def _credits_by_card_alone() -> contextlib.AbstractContextManager[object]:
    """A member whose card has not arrived, or is gone, gets no credit."""
    of_members = contributions.of_members

    def by_card(parts: Any, *arguments: Any) -> dict[str, int]:
        return of_members({n: replace(part, name="") for n, part in parts.items()}, *arguments)

    return mock.patch.object(contributions, "of_members", by_card)


def _left_out_samples_count() -> contextlib.AbstractContextManager[object]:
    """The positions of a contribution that is left out go into the ledger all the same."""
    return mock.patch.object(norm_limit, "without_left_out", lambda group: group)


def _no_norm_limit() -> contextlib.AbstractContextManager[object]:
    """No peer tells its group how large its contribution is."""
    return mock.patch.object(norm_limit.NormLimit, "declare", lambda *_: None)


def _trusted_leases() -> contextlib.AbstractContextManager[object]:
    """A round counts although two of its members have brought the same samples."""
    return mock.patch.object(ledger, "clash", lambda known, reports: "")


def _lost_batches() -> contextlib.AbstractContextManager[object]:
    """A peer reports its batches as counted even in a round to which it adds nothing."""
    stage = DataLeases.stage
    return mock.patch.object(DataLeases, "stage", lambda self, part, _: stage(self, part, True))


def _no_take_over() -> contextlib.AbstractContextManager[object]:
    """Positions that a peer has drawn stay its own, although it has dropped their batch."""
    return mock.patch.multiple(
        DataLeases, release=lambda self, positions: None, take_over=lambda *arguments: None
    )


WHOLE_RUN_MUTATIONS: dict[str, Mutation] = {
    "left-out-samples-count": _left_out_samples_count,
    "trusted-leases": _trusted_leases,
    "lost-batches": _lost_batches,
    "no-take-over": _no_take_over,
}

TRAINING_MUTATIONS: dict[str, Mutation] = {
    "stale-batch": _stale_batch,
    "no-tie-break": _no_tie_break,
    "deadline-restarts": _deadline_restarts,
    "credits-by-card-alone": _credits_by_card_alone,
    "no-norm-limit": _no_norm_limit,
}

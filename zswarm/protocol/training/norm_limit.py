"""What one peer knows of `max_norm_ratio` over a run: the usual norm, and what it has warned of.

`protocol/round/norm_limit.py` decides who is left out of a round. Such a member has weight 0 there,
although its metadata has samples.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace as replace_fields
from typing import Literal

from msgspec.structs import replace

from zswarm.protocol.round.norm_limit import MAJORITY
from zswarm.protocol.training.events import Group
from zswarm.wire.rounds import DeclaredNorm
from zswarm.wire.training import RoundMetadata


def is_left_out(group: Group, peer: str) -> bool:
    return peer in group.parts and group.parts[peer].samples > 0 and not group.weights[peer]


def without_left_out(group: Group) -> Group:
    """The group as if those members had brought nothing, so that their positions stay unused."""
    parts = {
        peer: replace(part, data=None, weights=dict.fromkeys(part.weights, 0.0))
        if is_left_out(group, peer)
        else part
        for peer, part in group.parts.items()
    }
    return replace_fields(group, parts=parts)


class NormLimit:
    """Without a `max_ratio` it does nothing."""

    def __init__(
        self,
        run_id: str,
        max_ratio: float | None,
        log: Callable[[Literal["warning"], str], object],
    ) -> None:
        self._run_id, self._max_ratio, self._log = run_id, max_ratio, log
        self._usual: dict[int, tuple[float, float]] = {}  # by fragment: a norm, and its samples
        self._times_left_out = self._times_too_few = 0

    def declare(self, norm: float, fragment: int) -> DeclaredNorm | None:
        if self._max_ratio is None:
            return None
        return DeclaredNorm(self._max_ratio, norm, *self._usual.get(fragment, ()))

    def forget(self) -> None:
        """The rounds that gave the usual norm are no longer in this peer's history."""
        self._usual.clear()

    def note_step(self, decided: RoundMetadata, fragment: int, brought: int) -> None:
        """`brought`: the contributors of this peer's groups, with those who were left out."""
        if not decided.norm:
            return
        contributors = max(1, sum(weight > 0 for weight in decided.weights.values()))
        self._usual[fragment] = decided.norm, decided.samples / contributors
        if len(decided.weights) > 1 and (count := max(contributors, brought)) < MAJORITY:
            self._times_too_few += 1
            if self._times_too_few.bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
                self._log(
                    "warning",
                    f"'{self._run_id}': only {count} of the peers contributed to a round, and "
                    f"max_norm_ratio needs {MAJORITY} to tell for sure which is wrong. Add peers, "
                    "or give slow ones time with a larger patience.",
                )

    def note_left_out(self) -> None:
        self._times_left_out += 1
        if self._times_left_out.bit_count() == 1:
            self._log(
                "warning",
                f"'{self._run_id}': this peer's contribution was over {self._max_ratio:g} times as "
                f"large as the others', so its samples were left out (in {self._times_left_out} "
                "of its rounds so far). Check its data, the scale of its loss and its learning "
                "rate. If they are right, raise max_norm_ratio on all peers.",
            )

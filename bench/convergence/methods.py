"""The methods, and the one search that tunes them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.convergence.trial import SYNC_EVERY
from bench.results import Target

Options = dict[str, Any]

LADDERS: dict[str, Sequence[float]] = {
    "lr": (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2, 6.4e-2),
    "outer_momentum": (0.0, 0.3, 0.5, 0.7, 0.9),
    "outer_lr": (0.7, 1.0, 1.5, 2.0, 3.0, 4.0),
}


@dataclass(frozen=True)
class Method:
    """One way to train.

    Attributes:
        options: For `LanguageTrainer.start`.
        start: The settings to tune, with the values from which the search begins.
        like: In place of a search, the method whose tuned settings it takes.
    """

    options: Options
    start: Options = field(default_factory=dict)
    like: str | None = None


_LOCAL = {"sync_every": SYNC_EVERY}
_SPARSE = _LOCAL | {"density": 1 / 64, "error_decay": 0.99}
METHODS = {
    # Error feedback delays a gradient as momentum does, so low_rank does best with less of that.
    "Optimizer": Method({"beta1": 0.6}, {"lr": 8e-3}),
    "low_rank=4": Method({"low_rank": 4, "beta1": 0.3}, {"lr": 8e-3}),
    "DiLoCo": Method(_LOCAL, {"outer_momentum": 0.5, "lr": 1.6e-2}),
    "DiLoCo, int4": Method(_LOCAL | {"compression": "int4"}, like="DiLoCo"),
    "DiLoCo, int2": Method(_LOCAL | {"compression": "int2"}, like="DiLoCo"),
    "SparseLoCo": Method(_SPARSE, {"outer_lr": 2.0, "lr": 1.6e-2}),
}


def tune(start: Options, loss: Callable[[Options], float]) -> Options:
    """Move each setting in turn along its ladder, until neither neighbour has a lower loss."""
    best, lowest = start, loss(start)
    for name in start:
        ladder, before = LADDERS[name], best
        for direction in (-1, 1):
            place = ladder.index(before[name]) + direction
            while 0 <= place < len(ladder):
                tried = before | {name: ladder[place]}
                if not (found := loss(tried)) < lowest:
                    break
                best, lowest, place = tried, found, place + direction
            if best is not before:
                break
    return best


def savings(sent: Mapping[str, float]) -> list[Target]:
    """Judge the bytes that each method has sent."""
    return [
        Target(f"bytes of {more} / {less}", sent[more] / sent[less], at_least=factor)
        for more, less, factor in (
            ("DiLoCo, int4", "SparseLoCo", 8.0),
            ("DiLoCo, int4", "DiLoCo, int2", 1.7),
            ("Optimizer", "low_rank=4", 20.0),
        )
    ]

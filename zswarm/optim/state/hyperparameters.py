"""Reads and writes the numbers in an optimizer's parameter groups, such as the learning rate."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zswarm.wire.training import Hyperparameters

Groups = list[dict[str, Any]]

# Keys of a parameter group that belong to a machine, not to the run.
LOCAL_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")

_LARGEST = torch.finfo(torch.float32).max  # torch raises on a larger factor


def as_number(value: Any) -> int | float | tuple[float, ...] | None:
    """A number or a short tuple of them, such as `betas`. None for anything else."""
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, tuple | list) and 0 < len(value) <= 8:
        parts = tuple(as_number(item) for item in value)
        if all(isinstance(part, int | float) for part in parts):
            return parts  # type: ignore[return-value]
    return None


def read_hyper(groups: Groups) -> Hyperparameters:
    """For each key, one value if all groups agree, and otherwise one for each group."""
    hyper: Hyperparameters = {}
    for key in {key: None for group in groups for key in group if key not in LOCAL_KEYS}:
        column = [as_number(group.get(key)) for group in groups]
        if len(set(column)) > 1:
            hyper[key] = column
        elif column[0] is not None:
            hyper[key] = column[:1]
    return hyper


def _alike(own: Any, value: Any) -> bool:
    """Whether another peer's value has the form of ours, and is finite if ours is."""
    if isinstance(own, tuple) and isinstance(value, tuple):
        return len(own) == len(value) and all(map(_alike, own, value))
    if isinstance(own, tuple) or isinstance(value, tuple):
        return False
    return not abs(own) <= _LARGEST or abs(value) <= _LARGEST  # NaN fails both comparisons


def check_group(saved: Mapping[str, Any], own: dict[str, Any]) -> None:
    """Raise ValueError if a saved parameter group has something else where ours has numbers."""
    for key, value in saved.items():
        mine = None if key in LOCAL_KEYS or value is None else as_number(own.get(key))
        if mine is not None and ((theirs := as_number(value)) is None or not _alike(mine, theirs)):
            raise ValueError(f"the optimizer's {key!r}")


def write_hyper(groups: Groups, hyper: Hyperparameters) -> None:
    """Set the values that these groups have a place for. `hyper` may come from another peer."""
    for key, column in hyper.items():
        values = column * len(groups) if len(column) == 1 else column
        for group, value in zip(groups, values, strict=False):
            own = None if key in LOCAL_KEYS else as_number(group.get(key))
            if own is None or value is None or own == value or not _alike(own, value):
                continue
            if isinstance(group[key], Tensor):
                group[key].fill_(value)
            else:
                group[key] = value

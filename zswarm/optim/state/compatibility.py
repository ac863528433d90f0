"""Checks that a saved optimizer state fits the wrapped optimizer.

torch loads whatever it is given, and fails at the next step or writes out of bounds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.optim.state import tensor_views
from zswarm.optim.state.hyperparameters import LOCAL_KEYS, as_number, check_group
from zswarm.optim.state.optimizer_list import parameters_of
from zswarm.text import printable

_SCALARS = ("step", "mu_product", "eta", "mu")  # in the state of torch's own optimizers
_ADAMS = ("step", "exp_avg", "exp_avg_sq")
_NEEDED = {
    "ASGD": ("step", "eta", "mu", "ax"),
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adafactor": ("step",),
    "Adagrad": ("step", "sum"),
    "Adam": _ADAMS,
    "AdamW": _ADAMS,
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "NAdam": (*_ADAMS, "mu_product"),
    "RAdam": _ADAMS,
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
    "SparseAdam": _ADAMS,
}
_USUALLY_FULL = ("exp_avg", "exp_avg_sq", "momentum", "momentum_buffer")


def check_groups(optimizer: torch.optim.Optimizer, state: Any) -> None:
    try:
        theirs = [len(group["params"]) for group in state["param_groups"]]
        if not isinstance(state["state"], Mapping):
            raise TypeError("state")
    except (KeyError, TypeError, IndexError):
        raise ConfigError(
            "this is not an optimizer's state_dict(), which has 'state' and 'param_groups'"
        ) from None
    mine = [len(group["params"]) for group in optimizer.param_groups]
    if theirs != mine:
        raise ConfigError(
            f"the checkpoint's parameter groups have sizes {printable(str(theirs), 80)}, "
            f"and the optimizer's have {printable(str(mine), 80)}"
        )


def check_entries(
    optimizer: torch.optim.Optimizer, state: dict[str, Any], saved_by: str | None, plain: bool
) -> None:
    """Of one optimizer and its decoded state. Raises ConfigError, or ValueError for damage.

    Args:
        saved_by: The name of the optimizer's class that wrote it, if that is known.
        plain: Whether it came without the model's parameters, whose shapes would tell more.
    """
    name = type(optimizer).__name__
    if saved_by not in (None, name) and not (name in _NEEDED and saved_by in _NEEDED):
        raise _of_another_optimizer(name, f"it was saved by {printable(str(saved_by), 80)}")
    for theirs, mine in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for key, value in optimizer.defaults.items():
            needed = key in mine and key not in LOCAL_KEYS and as_number(value) is not None
            if needed and key not in theirs and saved_by != name:
                raise _of_another_optimizer(name, f"its parameter groups have no {key!r}")
        check_group(theirs, mine)
    indices = [index for group in state["param_groups"] for index in group["params"]]
    parameters = dict(zip(indices, parameters_of(optimizer), strict=True))
    entries = {index: entry for index, entry in state["state"].items() if index in parameters}
    if type(optimizer).__module__.startswith("torch.optim."):
        for index, entry in entries.items():
            _check_stock_entry(name, index, entry, parameters[index])
    elif plain:
        _check_widths(entries, parameters)


def _check_stock_entry(name: str, index: Any, entry: Any, parameter: Tensor) -> None:
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            if not (value is None or (key in _SCALARS and isinstance(value, int | float))):
                raise ValueError(f"the optimizer's {key!r} of parameter {index}")
        elif key in _SCALARS:
            if value.numel() != 1:
                raise ValueError(f"the optimizer's {key!r} of parameter {index}")
        elif not _fits(value, parameter, factored=name == "Adafactor"):
            raise _of_another_model(key, index, value, parameter)
    if entry and (lacking := [key for key in _NEEDED.get(name, ()) if key not in entry]):
        raise _of_another_optimizer(name, f"its state has no {lacking[0]!r}")


def _check_widths(entries: dict[Any, Any], parameters: dict[Any, Tensor]) -> None:
    """Other optimizers keep what they like. Only plain moments of another shape are sure."""
    tensors = {
        index: {key: v for key, v in entry.items() if isinstance(v, Tensor) and v.numel() > 1}
        for index, entry in entries.items()
        if isinstance(entry, Mapping)
        and all(isinstance(v, Tensor | int | float) for v in entry.values())
    }
    full = {*_USUALLY_FULL}
    for index, entry in tensors.items():
        full.update(key for key, value in entry.items() if _fits(value, parameters[index]))
    for index, entry in tensors.items():
        if len({value.shape for value in entry.values()}) == 1:
            for key in full & entry.keys():
                value, parameter = entry[key], parameters[index]
                if value.dim() == parameter.dim() and not _fits(value, parameter, factored=True):
                    raise _of_another_model(key, index, value, parameter)


def _fits(value: Tensor, parameter: Tensor, factored: bool = False) -> bool:
    whole = tensor_views.is_sharded(value)
    shape = parameter.shape if whole else tensor_views.local(parameter).shape
    if factored and value.dim() == len(shape):
        return all(size in (1, full) for size, full in zip(value.shape, shape, strict=True))
    return value.shape == shape


def _of_another_optimizer(name: str, evidence: str) -> ConfigError:
    return ConfigError(
        f"the checkpoint is not one of {name}: {evidence}. Resume with the optimizer that saved "
        "it, or load only the weights into the model. Nothing has changed."
    )


def _of_another_model(key: Any, index: Any, value: Tensor, parameter: Tensor) -> ConfigError:
    return ConfigError(
        f"the checkpoint is of another model: the optimizer's {printable(repr(key), 80)} of "
        f"parameter {index} is {tuple(value.shape)}, and the parameter is "
        f"{tuple(parameter.shape)}. Nothing has changed."
    )

"""Presents several optimizers of one model, such as Muon and AdamW, as one torch optimizer."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch

from zswarm.errors import ConfigError

State = dict[str, Any]


class OptimizerList(torch.optim.Optimizer):
    """Its groups are the members' own, one after another. `[index]` gives a member.

    Its state_dict() has the form of one optimizer's, with the parameters numbered right through.
    """

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = tuple(optimizers)
        held = [{id(p) for p in parameters_of(member)} for member in optimizers]
        if sum(map(len, held)) != len(set().union(*held)):
            raise ConfigError("optimizer lists two optimizers that have a parameter in common")
        # As for one optimizer: a scheduler may rely on each of these keys in every group.
        self.defaults = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in member.defaults for member in optimizers)
        }
        super().__setstate__({})  # torch's hooks, without groups of our own

    def __getitem__(self, index: int) -> torch.optim.Optimizer:
        return self.optimizers[index]

    def __getstate__(self) -> State:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    @property
    def param_groups(self) -> list[State]:
        return [group for member in self.optimizers for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[State]) -> None:
        rest = iter(groups)
        for member in self.optimizers:
            member.param_groups = [next(rest) for _ in member.param_groups]

    @property
    def state(self) -> _JoinedState:  # type: ignore[override]
        return _JoinedState(self.optimizers)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for member in self.optimizers:
            member.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: State) -> None:
        raise ConfigError("add the group to one of the listed optimizers, before wrapping them")

    def state_dict(self) -> State:
        return join([member.state_dict() for member in self.optimizers])

    def load_state_dict(self, state_dict: State) -> None:
        for member, part in zip(self.optimizers, split(self, state_dict), strict=True):
            member.load_state_dict(part)

    def __repr__(self) -> str:
        return repr(list(self.optimizers))


class _JoinedState(MutableMapping[Any, Any]):
    """A live view of the members' `state`."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def _holder(self, key: Any) -> Any:
        for member in self._optimizers:
            if key in member.state:
                return member.state
        for member in self._optimizers:
            if any(key is p for p in parameters_of(member)):
                return member.state
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getitem__(self, key: Any) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holder(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for member in self._optimizers for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._optimizers)


def members(optimizer: torch.optim.Optimizer) -> tuple[torch.optim.Optimizer, ...]:
    return optimizer.optimizers if isinstance(optimizer, OptimizerList) else (optimizer,)


def name_of(optimizer: torch.optim.Optimizer) -> str:
    return " + ".join(type(member).__name__ for member in members(optimizer))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def join(parts: Sequence[State]) -> State:
    """One state_dict() from those of the members. What belongs to no parameter is in "members"."""
    if len(parts) == 1:
        return parts[0]
    joined: State = {"state": {}, "param_groups": []}
    others, start = [], 0
    for part in parts:
        indices = [index for group in part["param_groups"] for index in group["params"]]
        moved = {index: start + place for place, index in enumerate(indices)}
        start += len(indices)
        for group in part["param_groups"]:
            joined["param_groups"].append({**group, "params": [moved[i] for i in group["params"]]})
        joined["state"].update({moved[k]: v for k, v in part["state"].items() if k in moved})
        other = {key: value for key, value in part.items() if key != "param_groups"}
        other["state"] = {k: v for k, v in part["state"].items() if k not in moved}
        others.append(other)
    if any(other["state"] or len(other) > 1 for other in others):
        joined["members"] = others
    return joined


def split(optimizer: torch.optim.Optimizer, joined: State) -> list[State]:
    """The inverse of join()."""
    if len(members(optimizer)) == 1:
        return [joined]
    parts, groups = [], iter(joined["param_groups"])
    for number, member in enumerate(members(optimizer)):
        part = dict(joined["members"][number]) if "members" in joined else {"state": {}}
        own = [next(groups) for _ in member.param_groups]
        moved = {i: place for place, i in enumerate(i for group in own for i in group["params"])}
        part["param_groups"] = [{**g, "params": [moved[i] for i in g["params"]]} for g in own]
        entries = {moved[k]: v for k, v in joined["state"].items() if k in moved}
        parts.append({**part, "state": {**entries, **part["state"]}})
    return parts

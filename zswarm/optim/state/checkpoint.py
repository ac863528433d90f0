"""Writes, checks and loads checkpoints. A joiner downloads the same dict.

The top level is the wrapped optimizer's own state_dict(), which frameworks look into. Everything
else is under "zswarm".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.optim.state import optimizer_state
from zswarm.optim.state.hyperparameters import LOCAL_KEYS, check_group
from zswarm.optim.state.replica import Replica
from zswarm.optim.state.serialization import plain, restore
from zswarm.text import printable
from zswarm.wire.base import Name
from zswarm.wire.training import History

FORMAT = 1

_SCALARS = ("step", "mu_product", "eta", "mu")  # in the state of torch's own optimizers
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)

State = dict[str, Any]
Shard = tuple[int, int]  # this rank's shard, and how many there are


class Checkpointed(Protocol):
    """A training method, as far as checkpoints know it."""

    replica: Replica

    @property
    def kind(self) -> str: ...
    def save(self, for_joiner: bool) -> dict[str, Any]: ...
    def check(self, saved: dict[str, Any]) -> None: ...
    def load(self, saved: dict[str, Any]) -> None: ...


def save(method: Checkpointed, shard: Shard, for_joiner: bool = False) -> State:
    """As with torch, the tensors are the live ones."""
    replica = method.replica
    state: State = plain(replica.optimizer.state_dict())
    state["zswarm"] = {
        "format": FORMAT,
        "kind": method.kind,
        "shard": list(shard),
        "history": msgspec.to_builtins(replica.history),
        "parameters": dict(zip(replica.names, replica.weights(), strict=True)),
        "buffers": dict(zip(replica.buffer_names, replica.buffers(), strict=True)),
        # Weights that no longer match it were replaced by the script, unknown to the history.
        "fingerprint": replica.guard.fingerprint(),
        "scheduler": replica.schedule.save(),
        **method.save(for_joiner),
    }
    return state


def check(method: Checkpointed, shard: Shard, state: Any) -> History:
    """Raise ConfigError, before anything has changed, if load() could not take this."""
    replica = method.replica
    try:
        ours = state["zswarm"]
        if ours["format"] != FORMAT:
            raise ConfigError(
                f"the checkpoint has format {printable(repr(ours['format']), 20)}, and this "
                f"release of zswarm reads format {FORMAT}: upgrade zswarm"
            )
        if ours["kind"] != method.kind:
            raise ConfigError(
                f"the checkpoint is of kind {printable(repr(ours['kind']), 20)}, not "
                f"'{method.kind}': load its ['zswarm']['parameters'] into the model instead"
            )
        index, count = map(int, ours["shard"])
        if (index, count) != shard:
            raise ConfigError(
                f"the checkpoint holds shard {index} of {count}, and this rank needs shard "
                f"{shard[0]} of {shard[1]}: give each rank the file that it saved"
            )
        check_tensors("parameter", ours["parameters"], replica.names, replica.weights())
        check_tensors("buffer", ours["buffers"], replica.buffer_names, replica.buffers())
        check_inner(replica, state)
        _check_entries(replica, state)
        replica.schedule.check(ours["scheduler"])
        if not isinstance(ours["fingerprint"], str | None):
            raise TypeError("fingerprint")
        msgspec.convert(ours.get("run_id", ""), Name)
        method.check(ours)
        return msgspec.convert(ours["history"], History)
    except ConfigError:
        raise
    except (*_DAMAGE, msgspec.ValidationError) as error:
        raise ConfigError(f"the checkpoint is damaged: {printable(repr(error), 200)}") from None


def check_tensors(what: str, saved: Any, names: Sequence[str], own: Sequence[Tensor]) -> None:
    """Tensors go by position, as in the wrapped optimizer's state."""
    if len(saved) != len(own):
        raise ConfigError(f"the checkpoint has {len(saved)} {what}s, and the model has {len(own)}")
    if set(saved) == set(names) and list(saved) != list(names):
        raise ConfigError(f"the checkpoint has the model's {what}s in another order")
    for name, theirs, mine in zip(names, saved.values(), own, strict=True):
        if not isinstance(theirs, Tensor):
            raise TypeError(name)
        if theirs.shape != mine.shape:
            raise ConfigError(
                f"{what} '{printable(name)}' is {tuple(mine.shape)} in the model, "
                f"{tuple(theirs.shape)} in the checkpoint"
            )


def check_inner(replica: Replica, state: Any) -> None:
    """Of the wrapped optimizer's own part."""
    try:
        theirs = [len(group["params"]) for group in state["param_groups"]]
        if not isinstance(state["state"], Mapping):
            raise TypeError("state")
    except (KeyError, TypeError, IndexError):
        raise ConfigError(
            "this is not an optimizer's state_dict(), which has 'state' and 'param_groups'"
        ) from None
    mine = [len(group["params"]) for group in replica.optimizer.param_groups]
    if theirs != mine:
        raise ConfigError(
            f"the checkpoint's parameter groups have sizes {printable(str(theirs), 80)}, "
            f"and the optimizer's have {printable(str(mine), 80)}"
        )


def _check_entries(replica: Replica, state: State) -> None:
    """torch loads whatever it is given, and fails at the next step or writes out of bounds."""
    optimizer = replica.optimizer
    for theirs, mine in zip(state["param_groups"], optimizer.param_groups, strict=True):
        check_group(theirs, mine)
    indices = [index for group in state["param_groups"] for index in group["params"]]
    parameters = dict(zip(indices, replica.listed, strict=True))
    stock = type(optimizer).__module__.startswith("torch.optim.") and not replica.sharded
    factored = type(optimizer).__name__ == "Adafactor"
    for index, entry in state["state"].items():
        if index not in parameters or not stock:
            continue  # other optimizers keep what they like
        for key, value in entry.items():
            shape = () if key in _SCALARS else parameters[index].shape
            if isinstance(value, Tensor):
                fits = factored or value.shape == shape
            else:
                fits = value is None or (key in _SCALARS and isinstance(value, int | float))
            if not fits:
                raise ValueError(f"the optimizer's {key!r} of parameter {index}")


@torch.no_grad()
def load(method: Checkpointed, state: State, copy: bool) -> None:
    """Load what has passed `check`. With `copy`, no tensor of `state` is kept."""
    replica, ours = method.replica, state["zswarm"]
    load_inner(replica, state, copy)
    saved = [*ours["parameters"].values(), *ours["buffers"].values()]
    for mine, theirs in zip([*replica.weights(), *replica.buffers()], saved, strict=True):
        mine.copy_(theirs)
    replica.schedule.load(ours["scheduler"])
    method.load(ours)
    replica.edits += 1


def load_inner(replica: Replica, state: State, copy: bool) -> None:
    optimizer = replica.optimizer
    own = optimizer.state_dict()
    inner = restore({key: state[key] for key in state if key not in ("zswarm", "state")}, own)
    inner["state"] = restore(state["state"], own["state"], copy=False)
    for group, mine in zip(inner["param_groups"], own["param_groups"], strict=True):
        group.update({key: mine[key] for key in LOCAL_KEYS[1:] if key in mine})
        for key, value in mine.items():
            group.setdefault(key, value)  # what only this peer's scheduler has added
    del own  # or the old state could not be freed while the new one is made
    # A peer's state is for our dtypes. One from the script may be of another model's.
    cast = copy and not _has_our_dtypes(replica, state)
    optimizer_state.install(optimizer, inner, copy=copy, cast=cast)


def _has_our_dtypes(replica: Replica, state: State) -> bool:
    saved = state["zswarm"]["parameters"].values() if "zswarm" in state else ()
    return [tensor.dtype for tensor in saved] == [tensor.dtype for tensor in replica.weights()]

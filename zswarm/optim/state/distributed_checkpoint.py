"""Gives torch.distributed.checkpoint a form of our state that survives it.

It keeps only "state" and "param_groups", loads only the keys that a fresh optimizer already has,
and takes tensors of one name on several ranks for copies. But it stores a tuple whole. So it gets
the whole checkpoint in one tuple, as the state of one parameter, under a key for each shard.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from zswarm.errors import ConfigError
from zswarm.optim.state.checkpoint import Shard, State
from zswarm.optim.state.replica import Replica
from zswarm.optim.state.serialization import on_host

_PREFIX = "zswarm_shard_"


def is_calling() -> bool:
    """It calls the same methods as a script does, and only the stack tells the two apart."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("torch.distributed.checkpoint."):
            return True
        frame = frame.f_back
    return False


def pack(state: State, replica: Replica, shard: Shard) -> State:
    # It insists on a state for each trainable parameter, and drops that of the others.
    trained = [index for index, p in enumerate(replica.listed) if p.requires_grad]
    entries: dict[int, State] = {index: {"zswarm": 0} for index in trained}
    # On the host, or each rank would load the tensors onto the device of the rank that wrote them.
    entries[trained[0]] = {_key(shard): (on_host(state, copy=False),)}
    groups = [{"params": list(group["params"])} for group in state["param_groups"]]
    return {"state": entries, "param_groups": groups}


def unpack(state: Any, shard: Shard) -> Any:
    """The checkpoint that pack() was given. Any other state passes as it is."""
    entries = state.get("state") if isinstance(state, Mapping) else None
    for entry in entries.values() if isinstance(entries, Mapping) else ():
        if isinstance(entry, Mapping) and any(str(key).startswith(_PREFIX) for key in entry):
            packed = entry.get(_key(shard))
            if not isinstance(packed, tuple | list) or len(packed) != 1:
                raise ConfigError(
                    f"the checkpoint lacks shard {shard[0]} of {shard[1]}. Resume with as many "
                    "ranks as saved it, and without full_state_dict or broadcast_from_rank0."
                )
            return packed[0]
    return state


def _key(shard: Shard) -> str:
    return f"{_PREFIX}{shard[0]}_of_{shard[1]}"

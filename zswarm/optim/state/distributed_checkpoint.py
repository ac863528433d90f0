"""Packs a checkpoint so that torch.distributed.checkpoint saves and loads all of it.

It keeps only "state" and "param_groups", loads only the keys that a fresh optimizer already has,
and takes tensors of one name on several ranks for copies. But it stores a tuple whole. So it gets
the whole checkpoint in one tuple, as the state of one parameter, under a key for each shard.
"""

from __future__ import annotations

import inspect
import io
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from zswarm.errors import ConfigError
from zswarm.optim.state.checkpoint import Shard, State
from zswarm.optim.state.replica import Replica
from zswarm.optim.state.serialization import on_host

_PREFIX = "zswarm_shard_"
_WHOLE = "zswarm_file"


def is_calling() -> bool:
    """It calls the same methods as a script does, and only the stack tells the two apart."""
    return next(_its_frames(), None) is not None


def pack(state: State, replica: Replica, shard: Shard) -> State:
    """Raises ConfigError for the options of its get_state_dict() that cannot work."""
    if _has_option("flatten_optimizer_state_dict"):
        raise ConfigError("a zswarm optimizer's state cannot be flattened: leave that option out")
    # On the host, or each rank would load the tensors onto the device of the rank that wrote them.
    packed: Any = {_key(shard): (on_host(state, copy=False),), _WHOLE: 0}
    if _has_option("full_state_dict"):
        if shard[1] > 1:
            raise ConfigError(
                "a zswarm optimizer's shards cannot be gathered: save it without full_state_dict"
            )
        # Loading with that option takes tuples apart too, and needs the key in any state of ours.
        torch.save(packed[_key(shard)][0], file := io.BytesIO())
        packed = {_WHOLE: file.getvalue()}
    # It insists on a state for each trainable parameter, and drops that of the others.
    trained = [index for index, p in enumerate(replica.listed) if p.requires_grad]
    entries = {index: packed if index == trained[0] else {"zswarm": 0} for index in trained}
    groups = [{"params": list(group["params"])} for group in state["param_groups"]]
    return {"state": entries, "param_groups": groups}


def unpack(state: Any, shard: Shard) -> Any:
    """The checkpoint that pack() was given. Any other state passes as it is."""
    entries = state.get("state") if isinstance(state, Mapping) else None
    # Last first: its load() adds an entry "0" behind the entry 0 that served as its template.
    for entry in reversed(list(entries.values())) if isinstance(entries, Mapping) else ():
        if not isinstance(entry, Mapping):
            continue
        if isinstance(entry.get(_WHOLE), bytes):
            return torch.load(io.BytesIO(entry[_WHOLE]), weights_only=True)
        if _key(shard) in entry:
            return entry[_key(shard)][0]
        if any(str(key).startswith(_PREFIX) for key in entry):
            raise ConfigError(
                f"the checkpoint lacks shard {shard[0]} of {shard[1]}: resume with as many ranks "
                "as saved it"
            )
    return state


def _key(shard: Shard) -> str:
    return f"{_PREFIX}{shard[0]}_of_{shard[1]}"


def _its_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("torch.distributed.checkpoint."):
            yield frame
        frame = frame.f_back


def _has_option(name: str) -> bool:
    """In the `options` argument of its public get_state_dict() or get_optimizer_state_dict()."""
    getting = (frame for frame in _its_frames() if frame.f_code.co_name.startswith("get_"))
    return any(getattr(frame.f_locals.get("options"), name, False) for frame in getting)

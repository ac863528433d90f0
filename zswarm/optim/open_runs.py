"""Refuses a second optimizer that would collide with an open one, as in a rerun notebook cell."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from zswarm.errors import ConfigError
from zswarm.optim.state.optimizer_list import members

if TYPE_CHECKING:
    from zswarm.optim.driver.run_driver import RunDriver
    from zswarm.optim.options import Options
    from zswarm.optim.state.replica import Replica
    from zswarm.swarm import Swarm

_CLOSE_IT = "Call close() on that wrapper, or on its swarm, before you wrap again."
_LIST_THEM = (
    "To train one model with several optimizers, give one wrapper a list of them: "
    "zswarm.Optimizer(swarm, [muon, adamw], ...)."
)

_lock = threading.Lock()
# By driver, which its swarm keeps open even if the script has dropped the wrapper.
_runs: weakref.WeakKeyDictionary[RunDriver, tuple[Swarm, Options, Replica]]
_runs = weakref.WeakKeyDictionary()


def register(driver: RunDriver, swarm: Swarm, options: Options, replica: Replica) -> None:
    """Raises ConfigError, before anything has changed, if another wrapper is in the way."""
    with _lock:
        others = [run for other, run in list(_runs.items()) if not other.closed]
        for other_swarm, other_options, other in others:
            _check(options, replica, other_options, other, swarm is other_swarm)
        for _, _, other in others:
            replica.changed_frozen.leave_out(other.parameters)
            other.changed_frozen.leave_out(replica.parameters)
        _runs[driver] = swarm, options, replica


def _check(
    options: Options, replica: Replica, other_options: Options, other: Replica, one_swarm: bool
) -> None:
    holder = f"an open wrapper with run_id '{other_options.run_id}'"
    one_run = options.run_id == other_options.run_id
    if {*members(replica.optimizer)} & {*members(other.optimizer)}:
        raise ConfigError(f"optimizer is held already by {holder}. {_CLOSE_IT}")
    ours, theirs = ({id(p) for p in each.parameters} for each in (replica, other))
    if ours & theirs:
        if one_run:
            raise ConfigError(f"these parameters are trained already by {holder}. {_CLOSE_IT}")
    elif (
        theirs & set(map(id, replica.frozen.values())) or ours & set(map(id, other.frozen.values()))
    ) and (one_run or options.check_frozen or other_options.check_frozen):
        raise ConfigError(
            f"another part of this model is trained by {holder}, and each wrapper would take the "
            f"other's parameters for frozen. {_LIST_THEM} For separate runs, give each its own "
            "run_id, and as model= only its own part."
        )
    if one_run and one_swarm:
        raise ConfigError(f"this swarm already has {holder}. {_CLOSE_IT} {_LIST_THEM}")

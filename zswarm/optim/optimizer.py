"""zswarm.Optimizer: synchronous large-batch training, with peers that come and go."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.optim import shards
from zswarm.optim.base import SwarmOptimizer
from zswarm.optim.gradients import Gradients
from zswarm.optim.options import Options, batch_size
from zswarm.optim.replica import Replica
from zswarm.optim.site import Site

if TYPE_CHECKING:
    from zswarm.swarm import Swarm
    from zswarm.tensors.compression import Compression


class Optimizer(SwarmOptimizer):
    """Gathers gradients until the swarm has `target_batch_size` samples; then all take one step.

    The constructor adopts the run's state if the run exists. See docs/training.md.

    Args:
        optimizer: A ready torch optimizer, which takes the global steps.
        run_id: Peers with the same one train one model.
        batch_size_per_step: The default for step()'s `batch_size`.
        max_grad_norm: Clips the global gradient. Switch a framework's own clipping off.
        accumulate_on: Where the fp32 accumulator lives: "cpu", or "device" for the model's.
        model: Brings names, buffers and frozen parameters.
        scheduler: A scheduler, or a function that makes one from `optimizer`. It is stepped once
            a global step.
        min_group_size: The contributors without which no global step is taken.
        max_group_size: More peers than this reduce in stages.
        timeout: Bounds each wait for a global step or a download. None allows 10 minutes for
            peers to appear, and any time while data moves.
        patience: How long a group waits for a batch to end. None goes by the measured pace.
        process_group: The ranks that act as this one peer. By default, the initialised world.
    """

    def __init__(
        self,
        swarm: Swarm,
        optimizer: torch.optim.Optimizer,
        *,
        run_id: str,
        target_batch_size: int,
        batch_size_per_step: int | None = None,
        max_grad_norm: float | None = None,
        accumulate_on: str | torch.device = "cpu",
        model: torch.nn.Module | None = None,
        scheduler: Any = None,
        min_group_size: int = 1,
        max_group_size: int = 32,
        timeout: float | None = None,
        patience: float | None = None,
        compression: Compression = "none",
        reduction: str = "mean",
        allow_state_sharing: bool = True,
        check_frozen: bool = True,
        process_group: Any = None,
    ) -> None:
        options = Options(
            run_id,
            min_group_size,
            max_group_size,
            timeout,
            patience,
            compression,
            reduction,
            allow_state_sharing,
            check_frozen,
        )
        self.target_batch_size = batch_size("target_batch_size", target_batch_size)
        if max_grad_norm is not None:
            max_grad_norm = arguments.amount("max_grad_norm", max_grad_norm, zero=False)
        if isinstance(optimizer, torch.optim.SparseAdam):
            raise ConfigError("optimizer is SparseAdam, but the global gradient is dense: use Adam")
        replica = Replica(optimizer, model)
        device = _device(accumulate_on, replica)
        method = Gradients(replica, self.target_batch_size, max_grad_norm, device)
        site = Site(process_group, replica.sharded)
        super().__init__(swarm, method, options, site, scheduler, batch_size_per_step)


def _device(choice: Any, replica: Replica) -> torch.device:
    if choice == "device":
        return shards.local(replica.parameters[0]).device
    try:
        if isinstance(choice, str | torch.device) and torch.device(choice).type != "meta":
            return torch.empty(0, device=choice).device
    except (RuntimeError, AssertionError):
        pass
    raise arguments.refuse("accumulate_on", "'cpu', 'device' or a device of this machine", choice)

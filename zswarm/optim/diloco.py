"""zswarm.DiLoCo: training that communicates once in many steps."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.optim.algorithms.diloco import DiLoCoAlgorithm
from zswarm.optim.local_steps import LocalStepsOptimizer
from zswarm.optim.options import Options
from zswarm.optim.state.replica import Replica

if TYPE_CHECKING:
    from zswarm.swarm import Swarm
    from zswarm.tensors.compression import Compression


class DiLoCo(LocalStepsOptimizer):
    """Each peer takes local steps; every `sync_every` of them, all take one outer step.

    The other arguments, and the errors, are those of `Optimizer`. See docs/training.md.

    Args:
        optimizer: A ready torch optimizer, which takes the local steps, or a list of them.
        sync_every: The local steps of the fastest peer in a global step.
        outer_lr, outer_momentum: Of the Nesterov step on the mean pseudo-gradient.
        fragments: The model syncs in this many parts, in turn.
        overlap_steps: The local steps that may pass while a round is in flight.
        batch_size_per_step: Weighs this peer. Without any batch size, steps are counted.
        scheduler: Is stepped once a local step.
    """

    def __init__(
        self,
        swarm: Swarm,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        run_id: str,
        sync_every: int,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        fragments: int = 1,
        overlap_steps: int = 0,
        batch_size_per_step: int | None = None,
        max_steps: int | None = None,
        model: torch.nn.Module | None = None,
        scheduler: Any = None,
        min_group_size: int = 1,
        max_group_size: int = 32,
        timeout: float | None = None,
        patience: float | None = None,
        compression: Compression = "none",
        reduction: str = "mean",
        max_norm_ratio: float | None = None,
        allow_state_sharing: bool = True,
        check_frozen: bool = True,
        allow_foreign_checkpoints: bool = True,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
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
            allow_foreign_checkpoints,
            max_steps=max_steps,
            max_norm_ratio=max_norm_ratio,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
        )
        outer_lr = arguments.amount("outer_lr", outer_lr, zero=False)
        outer_momentum = arguments.amount("outer_momentum", outer_momentum)
        if outer_momentum >= 1:
            raise ConfigError(f"outer_momentum must be below 1, not {outer_momentum}")

        def make(replica: Replica, every: int, parts: int, overlap: int) -> DiLoCoAlgorithm:
            return DiLoCoAlgorithm(replica, every, outer_lr, outer_momentum, parts, overlap)

        super().__init__(
            swarm,
            optimizer,
            options,
            make,
            sync_every=sync_every,
            fragments=fragments,
            overlap_steps=overlap_steps,
            batch_size_per_step=batch_size_per_step,
            model=model,
            scheduler=scheduler,
            process_group=process_group,
        )

"""zswarm.DiLoCo: training that communicates once in many steps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.optim.algorithms.diloco import DiLoCoAlgorithm
from zswarm.optim.base import SwarmOptimizer
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.options import Options
from zswarm.optim.state.replica import Replica

if TYPE_CHECKING:
    from zswarm.swarm import Swarm
    from zswarm.tensors.compression import Compression

MAX_FRAGMENTS = 32


class DiLoCo(SwarmOptimizer):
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
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
        )
        self.sync_every = arguments.whole("sync_every", sync_every, 1, 10**9)
        fragments = arguments.whole("fragments", fragments, 1, min(MAX_FRAGMENTS, self.sync_every))
        overlap_steps = arguments.whole(
            "overlap_steps", overlap_steps, 0, self.sync_every // fragments
        )
        outer_lr = arguments.amount("outer_lr", outer_lr, zero=False)
        outer_momentum = arguments.amount("outer_momentum", outer_momentum)
        if outer_momentum >= 1:
            raise ConfigError(f"outer_momentum must be below 1, not {outer_momentum}")
        replica = Replica(optimizer, model)
        group = ReplicaGroup(process_group, replica.sharded)
        if group.sharded and overlap_steps:
            raise ConfigError(
                "overlap_steps must be 0 under FSDP, whose ranks can only sync inside step()"
            )
        self._diloco = DiLoCoAlgorithm(
            replica, self.sync_every, outer_lr, outer_momentum, fragments, overlap_steps
        )
        super().__init__(swarm, self._diloco, options, group, scheduler, batch_size_per_step)

    @contextlib.contextmanager
    def global_weights(self) -> Iterator[None]:
        """Let the model hold the run's one set of weights for a while, to evaluate or export it.

        Outside this block it also holds this peer's local steps since each fragment's round.

        Raises:
            ConfigError: The model is sharded by FSDP2, and was not passed as `model`.
        """
        if self._replica.sharded and self._replica.model is None:
            raise ConfigError(
                "global_weights() must drop the copies of the weights that FSDP keeps after a "
                "forward pass, and needs the modules for that: pass model= to DiLoCo"
            )
        with self._calls, self._replica.mode.in_training():
            if self._replica.set_aside is not None:  # inside another such block
                yield
                return
            try:
                with DeferredSignals():
                    self._replica.reshard()
                    self._diloco.show_anchor()
                yield
            finally:
                with DeferredSignals():
                    self._replica.reshard()
                    self._diloco.hide_anchor()

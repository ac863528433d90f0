"""What DiLoCo and SparseLoCo have in common: local steps, and the run's weights beside them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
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

MAX_FRAGMENTS = 32


class LocalStepsOptimizer(SwarmOptimizer):
    """`make` gets the replica, and the checked `sync_every`, `fragments` and `overlap_steps`."""

    def __init__(
        self,
        swarm: Swarm,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        options: Options,
        make: Callable[[Replica, int, int, int], DiLoCoAlgorithm],
        *,
        sync_every: int,
        fragments: int,
        overlap_steps: int,
        batch_size_per_step: int | None,
        model: torch.nn.Module | None,
        scheduler: Any,
        process_group: Any,
    ) -> None:
        self.sync_every = arguments.whole("sync_every", sync_every, 1, 10**9)
        fragments = arguments.whole("fragments", fragments, 1, min(MAX_FRAGMENTS, self.sync_every))
        overlap_steps = arguments.whole(
            "overlap_steps", overlap_steps, 0, self.sync_every // fragments
        )
        replica = Replica(optimizer, model)
        group = ReplicaGroup(process_group, replica.sharded)
        if group.sharded and overlap_steps:
            raise ConfigError(
                "overlap_steps must be 0 under FSDP, whose ranks can only sync inside step()"
            )
        self._diloco = make(replica, self.sync_every, fragments, overlap_steps)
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
                "forward pass, and needs the modules for that: pass model= to the optimizer"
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

"""zswarm.SparseLoCo: local steps, and a sync of a sixth of a bit for each parameter."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.optim.algorithms.sparseloco import SparseLoCoAlgorithm
from zswarm.optim.local_steps import LocalStepsOptimizer
from zswarm.optim.options import Options
from zswarm.optim.state.replica import Replica
from zswarm.tensors.top_k import MOST_KEPT, TILE, TopK

if TYPE_CHECKING:
    from zswarm.swarm import Swarm


class SparseLoCo(LocalStepsOptimizer):
    """Like `DiLoCo`, but a peer sends only the largest entries of its progress, in two bits each.

    It keeps the rest, and adds it to its next progress. The other arguments, and the errors, are
    those of `DiLoCo`. See docs/thin-links.md.

    Args:
        density: The share of the entries that is sent, from 1/4096 to 1/4.
        error_decay: What is kept of the unsent rest from one sync to the next, from 0 to 1.
        outer_lr: Of the plain step on the mean of what the peers sent. There is no momentum.
        reduction: "mean", or "centered_clip" to limit one peer's huge update.
        max_group_size: More peers than this reduce in stages, the later of which are dense.
    """

    def __init__(
        self,
        swarm: Swarm,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        run_id: str,
        sync_every: int,
        density: float = 1 / 64,
        error_decay: float = 0.95,
        outer_lr: float = 1.0,
        fragments: int = 1,
        overlap_steps: int = 0,
        batch_size_per_step: int | None = None,
        max_steps: int | None = None,
        model: torch.nn.Module | None = None,
        scheduler: Any = None,
        min_group_size: int = 1,
        max_group_size: int = 128,
        timeout: float | None = None,
        patience: float | None = None,
        reduction: str = "mean",
        max_norm_ratio: float | None = None,
        allow_state_sharing: bool = True,
        check_frozen: bool = True,
        allow_foreign_checkpoints: bool = True,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        process_group: Any = None,
    ) -> None:
        kept = arguments.amount("density", density, zero=False) * TILE
        if not 1 <= kept <= MOST_KEPT:
            raise ConfigError(
                f"density must be from 1/{TILE} to 1/4, not {density}. To send more, use DiLoCo "
                'with compression="int2".'
            )
        error_decay = arguments.amount("error_decay", error_decay, highest=1.0)
        outer_lr = arguments.amount("outer_lr", outer_lr, zero=False)
        if reduction == "trimmed_mean":
            raise ConfigError(
                'reduction="trimmed_mean" would trim away every sparse update, as few peers send '
                'the same entry. Use "centered_clip".'
            )
        options = Options(
            run_id,
            min_group_size,
            max_group_size,
            timeout,
            patience,
            TopK(round(kept), error_decay),
            reduction,
            allow_state_sharing,
            check_frozen,
            allow_foreign_checkpoints,
            max_steps=max_steps,
            max_norm_ratio=max_norm_ratio,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
        )

        def make(replica: Replica, every: int, parts: int, overlap: int) -> SparseLoCoAlgorithm:
            return SparseLoCoAlgorithm(replica, every, round(kept) / TILE, outer_lr, parts, overlap)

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

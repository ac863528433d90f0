"""zswarm.Optimizer: synchronous large-batch training, with peers that come and go."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.optim.algorithms.device_mean import Home
from zswarm.optim.algorithms.large_batch import LargeBatch
from zswarm.optim.algorithms.low_rank import LowRank
from zswarm.optim.algorithms.overlapped import Overlapped
from zswarm.optim.base import SwarmOptimizer
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.averagers import choose_codecs
from zswarm.optim.options import Options, batch_size
from zswarm.optim.state import tensor_views
from zswarm.optim.state.optimizer_list import members
from zswarm.optim.state.replica import Replica

if TYPE_CHECKING:
    from zswarm.swarm import Swarm
    from zswarm.tensors.compression import Compression

MAX_RANK = 256


class Optimizer(SwarmOptimizer):
    """Gathers gradients until the swarm has `target_batch_size` samples; then all take one step.

    The constructor adopts the run's state if the run exists. See docs/training.md.

    Args:
        swarm: Where to find the other peers. It may hold several runs.
        optimizer: A ready torch optimizer, which takes the global steps, or a list of them.
        run_id: Peers with the same one train one model.
        target_batch_size: The samples, or tokens, of a global step.
        batch_size_per_step: The default for step()'s `batch_size`.
        max_grad_norm: Clips the global gradient. Switch a framework's own clipping off.
        accumulate_on: Where the fp32 accumulator lives: "cpu", or "device" for the model's.
        low_rank: Send each gradient matrix as two factors of this rank, with error feedback.
        overlap: Run each round behind the next batches, whose gradients are then one global step
            stale.
        max_steps: The global step with which the run ends. See `finished`.
        model: Brings names, buffers and frozen parameters.
        scheduler: A scheduler, or a function that makes one from `optimizer`. It is stepped once
            a global step. For a list of optimizers: a list, or a function that is called for each.
        min_group_size: The contributors without which no global step is taken.
        max_group_size: More peers than this reduce in stages.
        timeout: Bounds the waiting in each call: the constructor, step() and load_state_dict().
            None allows 10 minutes for peers to appear, and any time while data moves.
        patience: How long a group waits for a batch to end. None goes by the measured pace.
        compression: A codec's name, a `Codec`, or a function from a parameter's name and size to
            one. Lossy codecs get error feedback.
        reduction: "mean", or the robust "trimmed_mean" or "centered_clip".
        max_norm_ratio: Leave a peer's contribution out of a step if its norm is over so many times
            the median of the others'. 10 suits a run with volunteers.
        allow_state_sharing: Whether joiners may download this peer's state.
        check_frozen: Whether frozen parameters must equal the other peers'.
        allow_foreign_checkpoints: With False, a peer that loads a checkpoint of another run cannot
            replace this run's model once it has taken a step.
        checkpoint_dir: A folder to resume from, and to save in: in the background, at the run's
            end and at close(). Peers may share it. See docs/checkpoints.md.
        checkpoint_every: The global steps between checkpoints. None saves about every 5 minutes.
        process_group: The ranks that act as this one peer. By default, the initialised world.

    Raises:
        ConfigError: An argument is wrong, the optimizer or model cannot be wrapped, or the newest
            checkpoint does not fit them.
        SchemaMismatchError: The run exists, with another model or other settings.
        NoDonorError: The run exists, but no peer gave its state. The model is untouched.
        ZswarmTimeout: The download outlasted `timeout`. The model is untouched.
    """

    def __init__(
        self,
        swarm: Swarm,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        run_id: str,
        target_batch_size: int,
        batch_size_per_step: int | None = None,
        max_grad_norm: float | None = None,
        accumulate_on: str | torch.device = "cpu",
        low_rank: int | None = None,
        overlap: bool = False,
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
        self.target_batch_size = batch_size("target_batch_size", target_batch_size)
        if max_grad_norm is not None:
            max_grad_norm = arguments.amount("max_grad_norm", max_grad_norm, zero=False)
        replica = Replica(optimizer, model)
        if max_grad_norm is not None:
            _require_norm_across_shards(replica.parameters[0])
        if any(isinstance(each, torch.optim.SparseAdam) for each in members(replica.optimizer)):
            raise ConfigError("optimizer is SparseAdam, but the global gradient is dense: use Adam")
        common = replica, self.target_batch_size, max_grad_norm, _home(accumulate_on)
        algorithm: LargeBatch
        if arguments.flag("overlap", overlap):
            _require_fit_for_overlap(replica, low_rank)
            algorithm = Overlapped(*common)
        elif low_rank is not None:
            _require_lossless(replica, compression)
            algorithm = LowRank(*common, arguments.whole("low_rank", low_rank, 1, MAX_RANK))
        else:
            algorithm = LargeBatch(*common)
        group = ReplicaGroup(process_group, replica.sharded)
        super().__init__(swarm, algorithm, options, group, scheduler, batch_size_per_step)


def _require_fit_for_overlap(replica: Replica, low_rank: int | None) -> None:
    if replica.sharded:
        raise ConfigError(
            "overlap must be False under FSDP, whose ranks can only sync inside step()"
        )
    if low_rank is not None:
        raise ConfigError(
            "overlap cannot be combined with low_rank, whose every round needs the result of the "
            "one before. Use low_rank alone: its rounds are short."
        )


def _require_lossless(replica: Replica, compression: Compression) -> None:
    if not all(codec.lossless for codec in choose_codecs(replica, compression).values()):
        raise ConfigError(
            "low_rank cannot be combined with lossy compression, whose error feedback would belong "
            "to an earlier basis. Lower the rank to send less."
        )


def _require_norm_across_shards(parameter: Any) -> None:
    """Otherwise the first global step would fail halfway."""
    if tensor_views.is_offloaded(parameter):
        backends = torch.distributed.get_backend_config(parameter.device_mesh.get_group(0))
        if "cpu" not in backends:
            raise ConfigError(
                "max_grad_norm under CPUOffloadPolicy adds up norms on the CPU, which the backend "
                f"'{backends}' cannot do: call init_process_group('cuda:nccl,cpu:gloo')"
            )


def _home(choice: Any) -> Home:
    if choice == "device":
        return "device"
    try:
        if isinstance(choice, str | torch.device) and torch.device(choice).type != "meta":
            return torch.empty(0, device=choice).device
    except (RuntimeError, AssertionError):
        pass
    raise arguments.refuse("accumulate_on", "'cpu', 'device' or a device of this machine", choice)

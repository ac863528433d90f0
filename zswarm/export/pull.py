"""zswarm.pull_weights: a run's model as named tensors, with no model code."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import psutil
from torch import Tensor

from zswarm import arguments
from zswarm.export import run_weights
from zswarm.export.run_reader import RunReader
from zswarm.optim import options
from zswarm.wire.schema import bare_name
from zswarm.wire.weights import weights_prefix

if TYPE_CHECKING:
    from zswarm.runtime.state_transfer.progress import Progress
    from zswarm.swarm import Swarm


@dataclass(frozen=True)
class PulledWeights:
    """What `pull_weights()` returns.

    Attributes:
        tensors: On the CPU, by their keys in the model's state_dict(). Tied ones are one object.
        local_epoch: The global steps that the model has taken.
        finished: Whether the run has ended with them.
        left_out: The keys that `tensors` lacks: frozen parameters, which a run does not send, and
            extra state that is no tensor.
    """

    tensors: dict[str, Tensor] = field(repr=False)
    local_epoch: int
    finished: bool
    left_out: tuple[str, ...]


def pull_weights(
    swarm: Swarm, run_id: str, *, timeout: float | None = None, progress: Progress = None
) -> PulledWeights:
    """Download a run's newest weights and buffers, once. This is what `zswarm pull` writes.

    Args:
        swarm: A member of the trainers' swarm.
        run_id: Names the run, whose optimizers must have been given `model`.
        timeout: As for `Follower.update`.
        progress: A function of (done, total) in bytes, True for a bar, or False for none. None
            shows a bar on a terminal.

    Raises:
        ConfigError: An argument is wrong.
        NoDonorError: No peer has the run, none could give it, or it is larger than this machine's
            memory.
        ZswarmTimeout: The download outlasted `timeout`.
    """
    timeout = options.timeout(timeout)
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise arguments.refuse("progress", "None, True, False or a function", progress)
    with contextlib.closing(RunReader(swarm, run_id, weights_prefix)) as reader:
        found = reader.download(run_weights.parse, psutil.virtual_memory().total, timeout, progress)
    assert found is not None  # as the reader held nothing
    tensors: dict[str, Tensor] = {}
    left_out: list[str] = []
    for tensor in found.state.tensors:
        if tensor.pieces:
            tensors |= dict.fromkeys(tensor.names or (tensor.key,), tensor.whole())
            tensor.pieces.clear()  # which frees the shards as they are put together
        else:
            left_out += tensor.names
    for key, value in found.state.extra_entries.items():
        if isinstance(value, Tensor) and not value.is_sparse:
            tensors.setdefault(bare_name(key), value)
        else:
            left_out.append(bare_name(key))
    return PulledWeights(tensors, found.history.step, found.history.finished, tuple(left_out))

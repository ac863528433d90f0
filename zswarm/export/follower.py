"""zswarm.Follower: a model that follows a run without training."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import TYPE_CHECKING

import torch

from zswarm import arguments
from zswarm.errors import ZswarmError
from zswarm.export import run_weights
from zswarm.export.model_writer import ModelWriter
from zswarm.export.run_reader import RunReader
from zswarm.export.run_weights import RunWeights
from zswarm.optim import options
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.state.serialization import digest
from zswarm.protocol.following import following_progress
from zswarm.runtime.state_transfer.joiner_driver import STATE_EXTRA_BYTES
from zswarm.wire.weights import weights_prefix

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

_WIDEST_ELEMENT = 16  # bytes, of complex128


class Follower:
    """Brings a model to a run's newest weights, for evaluation, serving or RL rollouts.

    It has no optimizer and joins no round, so no group waits for it. The model changes only inside
    `update()`; the constructor downloads nothing. See docs/export.md.

    Args:
        swarm: A member of the trainers' swarm. It must have no other part in this run.
        model: Has the names and shapes of the trainers' model. It may be on any device, and in
            another floating-point precision.
        run_id: Names the run, whose optimizers must have been given `model`.
        check_frozen: Whether frozen parameters, which are not sent, must equal the run's.

    Raises:
        ConfigError: An argument is wrong, or the model is sharded or has no values yet.
    """

    def __init__(
        self, swarm: Swarm, model: torch.nn.Module, *, run_id: str, check_frozen: bool = True
    ) -> None:
        self.swarm, self.model, self.run_id = swarm, model, run_id
        self._writer = ModelWriter(model, run_id, arguments.flag("check_frozen", check_frozen))
        self._reader = RunReader(swarm, run_id, weights_prefix, follows=True)
        self._weights: RunWeights | None = None  # in memory that is kept for differences anyway
        self._calls = threading.RLock()
        self._updating = False
        self._pid = os.getpid()
        self._detach = swarm.attach(self)

    @property
    def local_epoch(self) -> int:
        """The global steps that the model has taken. It is 0 before the first `update()`."""
        held = self._reader.machine.held
        return 0 if held is None else held.step

    @property
    def finished(self) -> bool:
        """Whether the run has ended, and the model holds its final weights."""
        held = self._reader.machine.held
        return held is not None and held.finished

    def update(self, timeout: float | None = None) -> bool:
        """Bring the model to the run's newest weights and buffers, whole or not at all.

        It does not wait for the run's next step. Do not run the model on another thread meanwhile.

        Args:
            timeout: Bounds the call, and is how long it waits for a run that has yet to start. None
                looks for the run for a fifth of `peer_timeout`, and goes on while bytes arrive.

        Returns:
            Whether the weights have changed.

        Raises:
            NoDonorError: No peer has the run, or none could give it. The model is untouched.
            ZswarmTimeout: The download outlasted `timeout`. The model is untouched.
            SchemaMismatchError: The model does not fit the run. It names the tensor, and the model
                is untouched.
            ZswarmError: The follower is closed.
        """
        timeout = options.timeout(timeout)
        with self._calls:
            if self._updating:
                raise ZswarmError("a signal handler or a hook cannot call update() inside update()")
            try:
                self._updating = True
                return self._update(timeout)
            finally:
                self._updating = False

    def _update(self, timeout: float | None) -> bool:
        limit = _WIDEST_ELEMENT * self._writer.elements + STATE_EXTRA_BYTES
        if (found := self._reader.download(run_weights.parse, limit, timeout)) is None:
            return False
        changed = self._weights is None or not _same(self._weights, found.state)
        with DeferredSignals():
            self._writer.write(found.state)
            self._weights = found.state
            self._reader.machine.adopted(found.history, found.donor)
        # Each record wakes every trainer, and only the end of the run is of interest to them.
        with contextlib.suppress(ZswarmError):  # the weights are in place, even after close()
            self._reader.publish(following_progress(found.history), at_once=self.finished)
        return changed

    def close(self) -> None:
        """Stop following, and free the copy of the weights. Closing the swarm does too.

        Another thread or a signal handler may call it. An `update()` that is waiting then raises.
        """
        if os.getpid() == self._pid:
            self._reader.close()
            self._weights = None
            self._detach()

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Follower('{self.run_id}', step {self.local_epoch})"


def _same(old: RunWeights, new: RunWeights) -> bool:
    before, after = old.values(), new.values()
    return (
        [(t.shape, t.dtype) for t in before] == [(t.shape, t.dtype) for t in after]
        and all(torch.equal(_bits(a), _bits(b)) for a, b in zip(before, after, strict=True))
        and digest(old.extra_entries) == digest(new.extra_entries)
    )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, device="cpu")

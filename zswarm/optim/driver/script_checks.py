"""Warns of what a script for one machine does, and a peer of a run should not."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.clipping_detector import ClippingDetector
from zswarm.optim.options import Options
from zswarm.tensors.codecs import Codec
from zswarm.tensors.compression import padded
from zswarm.text import printable
from zswarm.wire.limits import MIB

logger = logging.getLogger("zswarm.optim")

_MOVES_TO_WARN = 3  # a rate that is changed by hand now and then is no schedule


class ScriptChecks:
    """Each warning comes once, from rank 0. All ranks call `before_batch` and `after_call` alike.

    A method that takes local steps has a rate and a clipping for each of those, as plain torch has.
    """

    def __init__(self, algorithm: Algorithm, group: ReplicaGroup, options: Options) -> None:
        self._replica, self._group, self._options = algorithm.replica, group, options
        self._accumulates = not algorithm.rule.local_steps
        self._clipping: ClippingDetector | None = None
        if self._accumulates and (group.sharded or group.rank == 0):
            self._clipping = ClippingDetector(self._replica.parameters, group)
        self._batches = self._rate_moves = 0
        self._rates: list[Any] = []
        self._batch_step: int | None = None  # `local_epoch` as the latest batch came
        self._in_call = self._has_loader = False
        self._trainer = threading.current_thread()

    def check_buffers(self, algorithm: Algorithm, codecs: Mapping[str, Codec]) -> None:
        """At the start: whether the model's buffers, which travel whole, undo its compression."""
        rounds = algorithm.buffers[: algorithm.rule.fragments]
        slots = [slot for each in rounds for slot in each.slots]
        sizes = {s.name: s.shape.numel() * s.dtype.itemsize for s in slots if s.buffer}
        compressed = sum(
            codecs[s.name].wire_bytes(padded(s.shape.numel(), codecs[s.name]), s.dtype)
            for s in slots
            if not s.buffer
        )
        dense = 4 * sum(weights.numel() for weights in self._replica.weights())
        if compressed < dense / 2 and (total := sum(sizes.values())) > max(compressed, MIB):
            self._warn(
                f"the model's buffers travel uncompressed, and take {total / 1e6:.3g} MB of each "
                f"message beside {compressed / 1e6:.3g} MB for its parameters. The largest is "
                f"'{printable(max(sizes, key=sizes.__getitem__))}'. Register constant ones, such "
                "as masks and position tables, with persistent=False."
            )

    def before_batch(self, gradients: list[Tensor | None], from_loader: bool) -> None:
        """At the start of a step() that has a batch to count."""
        step = self._replica.history.step
        if self._accumulates and self._rate_moves < _MOVES_TO_WARN:
            self._check_rates(same_step=step == self._batch_step)
        if self._clipping is not None:
            self._clipping.note(gradients)
        self._batches += 1
        self._has_loader |= from_loader
        self._batch_step, self._in_call, self._trainer = step, True, threading.current_thread()

    def after_call(self) -> None:
        """At the end of a call that has not raised."""
        had_batch, self._in_call = self._in_call, False
        # Only a call that has taken a global step may wait for the device.
        stepped = had_batch and self._replica.history.step != self._batch_step
        if stepped and self._clipping is not None and (limit := self._clipping.find_limit()):
            self._clipping = None
            self._warn(
                f"the gradients arrive clipped to a norm of {limit:g}. Clipping each local batch "
                "changes the direction of the global gradient. Remove the script's clipping, and "
                f"pass max_grad_norm={limit:g} to zswarm.Optimizer."
            )

    def close(self) -> None:
        """A run that has an end takes care of it, and any peer may leave that run at any time."""
        history = self._replica.history
        step = history.step
        has_end = self._options.max_steps or history.finished or self._has_loader
        if self._batch_step == step and not has_end and not self._leaves_early():
            self._warn(
                f"the script has ended inside global step {step + 1}, after {self._batches} "
                "batches. Its last batches are not in the run's model, and the peers may end with "
                "different weights. A batch is not a global step: pass max_steps and loop until "
                "opt.finished, or take the batches from zswarm.DataLoader."
            )

    def _check_rates(self, same_step: bool) -> None:
        rates = [_readable(group.get("lr")) for group in self._replica.optimizer.param_groups]
        before, self._rates = self._rates, rates
        if same_step and rates != before:
            self._rate_moves += 1
            if self._rate_moves == _MOVES_TO_WARN:
                self._warn(
                    "the learning rate moves between global steps, so its schedule counts this "
                    f"peer's batches ({self._batches} so far, at global step {self._batch_step}) "
                    "and will be spent early. Compute the rate from opt.local_epoch, or pass "
                    "scheduler= and let zswarm step it."
                )

    def _leaves_early(self) -> bool:
        """Whether something else than the end of its loop has stopped the script."""
        elsewhere = self._trainer is not threading.current_thread() and self._trainer.is_alive()
        failed = sys.exc_info()[0] is not None or hasattr(sys, "last_value")  # the latter at exit
        return self._in_call or elsewhere or failed

    def _warn(self, text: str) -> None:
        if self._group.rank == 0:
            logger.warning("'%s': %s", self._options.run_id, text)


def _readable(rate: Any) -> Any:
    """None for a rate on a device, since reading it would wait."""
    if isinstance(rate, Tensor):
        return rate.tolist() if rate.device.type == "cpu" else None
    return rate if isinstance(rate, int | float) else None

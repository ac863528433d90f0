"""Keeps the training weights while a schedule-free optimizer's eval() puts others in the model.

Such an optimizer moves the weights in eval() and moves them back in train(), with rounding. Rounds,
joiners and checkpoints must see neither the move nor the rounding.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zswarm.optim.state import tensor_views
from zswarm.optim.state.optimizer_list import members
from zswarm.optim.state.replica_interface import ReplicaInterface


class EvaluationMode:
    """Takes over train() and eval() of the wrapped optimizers, which the script may still hold.

    Attributes:
        evaluating: Whether the script's latest call was eval().
    """

    def __init__(self, replica: ReplicaInterface) -> None:
        self._replica = replica
        self.evaluating = False
        self._paused = False
        self._shown: str | None = None  # the fingerprint of the weights that eval() has made
        self._flags: list[tuple[Callable[[], dict[str, Any]], str, Any]] = []
        self._optimizers = [
            member
            for member in members(replica.optimizer)
            if all(callable(getattr(type(member), name, None)) for name in ("train", "eval"))
        ]

    def take_over(self) -> bool:
        """The run's state is always that of training, so all peers start there.

        Returns whether there are such optimizers, and so whether the weights may have moved.
        """
        for optimizer in self._optimizers:
            optimizer.train()  # type: ignore[attr-defined]
        for optimizer in {*self._optimizers, self._replica.optimizer} if self._optimizers else ():
            vars(optimizer).update(
                train=functools.partial(self._train, optimizer),
                eval=functools.partial(self._train, optimizer, False),
            )
        return bool(self._optimizers)

    def _train(self, optimizer: Any, mode: bool = True) -> Any:
        if self.evaluating == mode:
            with self._replica.lock:
                self.evaluating = not mode
                self._switch()
        elif mode and not self._paused:  # a plain state that was saved after eval() may be loaded
            with self._replica.lock:
                self._call("train")
        return optimizer

    def forget(self) -> None:
        """A plain optimizer's state was loaded, which brings its own mode and no weights."""
        if self._shown is not None:
            self._replica.set_aside = None
        self.evaluating, self._shown, self._flags = False, None, []

    def _call(self, method: str) -> None:
        for optimizer in self._optimizers:
            getattr(type(optimizer), method)(optimizer)

    @contextlib.contextmanager
    def in_training(self) -> Iterator[None]:
        """The model holds the weights of training here. The script's calls take effect after it."""
        before, self._paused = self._paused, True
        try:
            self._switch()
            yield
        finally:
            self._paused = before
            self._switch()

    @contextlib.contextmanager
    def flags_of_training(self) -> Iterator[None]:
        """For saving, which takes the weights that are set aside. Hold the replica's lock."""
        now = [(holder, key, holder()[key]) for holder, key, _ in self._flags]
        try:
            for holder, key, value in self._flags:
                holder()[key] = value
            yield
        finally:
            for holder, key, value in now:
                holder()[key] = value

    def _switch(self) -> None:
        evaluate = self.evaluating and not self._paused
        if self._optimizers and evaluate != (self._shown is not None):
            with self._replica.lock, torch.no_grad():
                (self._enter if evaluate else self._leave)()

    def _enter(self) -> None:
        replica = self._replica
        live = replica.weights()
        holders: list[Callable[[], Any]] = [
            functools.partial(vars, optimizer) for optimizer in self._optimizers
        ]
        holders += [
            functools.partial(lambda index: replica.optimizer.param_groups[index], index)
            for index in range(len(replica.optimizer.param_groups))
        ]
        before = [(holder, key, value) for holder in holders for key, value in holder().items()]
        replica.set_aside = [tensor.to("cpu", copy=True) for tensor in live]
        try:
            self._call("eval")
        finally:
            self._flags = [(h, key, old) for h, key, old in before if h().get(key, old) is not old]
            self._shown = tensor_views.fingerprint(replica.parameters)

    def _leave(self) -> None:
        replica = self._replica
        # Weights that the script has loaded meanwhile are kept, as in plain torch.
        untouched = tensor_views.fingerprint(replica.parameters) == self._shown
        kept, replica.set_aside = replica.set_aside or [], None
        self._shown, self._flags = None, []
        try:
            self._call("train")
        finally:
            for weights, exact in zip(replica.weights(), kept if untouched else [], strict=False):
                weights.copy_(exact)

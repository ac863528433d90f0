"""Notices when the script puts other weights in the model between two calls of step().

Frameworks do so to evaluate an EMA, or to end with the best checkpoint. Such weights are not those
that the history names, so joiners, rounds and checkpoints must not take them for the run's.

    model.load_state_dict()   A hook has the replica hash its state first. The next step() compares.
    any other way             A few weights are copied as step() ends, and compared when a joiner,
                              a round or a checkpoint wants the state. `p.data.copy_()`, which EMA
                              libraries use, runs no hook and bumps no version counter.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from zswarm.optim.state import tensor_views
from zswarm.optim.state.replica_interface import ReplicaInterface

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_TENSORS = 8
_VALUES = 32  # of each
_MATCHES_NO_STATE = "replaced"


class WeightGuard:
    """Its state is guarded by the replica's lock."""

    def __init__(self, replica: ReplicaInterface, model: nn.Module | None) -> None:
        self._replica, self._model = weakref.proxy(replica), model
        self._hooks: list[RemovableHandle] = []
        # The sample that the last step() left. None inside step(), and after zswarm has loaded.
        self._left: Tensor | None = None
        self._swapped = False  # since the last step(), a load has found the weights replaced
        # Whether the script has trained on weights that it changed in place, as by clipping them.
        # Its changes then belong to the run. A tensor, so that step() need not wait for the device.
        self._edits_are_training = torch.tensor(False)
        self._cached_rows: tuple[object, list[Tensor]] = (None, [])  # see `_sample`

    def watch_loads(self) -> None:
        """Hook the modules that own trainable parameters, since each may be loaded by itself."""
        trained = set(map(id, self._replica.parameters))
        for module in self._model.modules() if self._model is not None else ():
            if isinstance(module, torch.jit.ScriptModule):
                continue  # it takes no hooks
            register = getattr(module, "register_load_state_dict_pre_hook", None)  # torch 2.5
            if register and not trained.isdisjoint(map(id, module.parameters(recurse=False))):
                self._hooks.append(register(_LoadHook(self)))

    def before_load(self) -> None:
        with self._replica.lock:
            if self._replica.unverified is None:
                # A load may undo a swap that was made in place. A hash would then be of the swap.
                self._swapped = self._swapped or self.replaced()
                if not self._swapped:
                    self._replica.watch_weights()

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds step(), in which zswarm itself changes the weights."""
        replica, found = self._replica, None
        with replica.lock:
            version = replica.history.head, replica.edits
            if self._left is not None and replica.unverified is None:
                differs = _differ(self._left, found := self._sample())
                self._edits_are_training = self._edits_are_training.to(differs.device) | differs
            self.forget()
        try:
            yield
        finally:
            with replica.lock:
                if found is not None and version == (replica.history.head, replica.edits):
                    self._left = found
                elif replica.unverified is None:
                    self._left = self._sample()

    def forget(self) -> None:
        """zswarm is about to change the weights."""
        self._left, self._swapped = None, False

    def replaced(self) -> bool:
        """Whether the model is known to hold other weights than the last step() left."""
        with self._replica.lock:
            if self._left is None or not _differ(self._left, self._sample()):
                return False
            return self._replica.unverified is not None or not self._edits_are_training

    def in_doubt(self) -> bool:
        """Whether the weights are replaced, or a load may be replacing them right now."""
        return self._left is not None and (self._replica.unverified is not None or self.replaced())

    def fingerprint(self) -> str | None:
        """For a checkpoint: what its state must hash to if it is the one that its history names."""
        unverified: str | None = self._replica.unverified
        return unverified or (_MATCHES_NO_STATE if self.replaced() else None)

    def _sample(self) -> Tensor:
        """A copy of a few values of a few tensors."""
        weights = self._replica.set_aside or self._replica.parameters
        chosen = weights[:: -(-len(weights) // _TENSORS)]
        # Making the views is most of the cost, so they are kept while the tensors stay in place.
        # Not on a device, where they would hold on to memory that the script has freed.
        plain = all(type(tensor) is nn.Parameter and tensor.is_cpu for tensor in chosen)
        places = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in chosen] if plain else None
        rows = self._cached_rows[1] if plain and places == self._cached_rows[0] else _rows(chosen)
        self._cached_rows = places, rows if plain else []
        return torch.cat(rows) if rows else torch.empty(0)


def _rows(tensors: list[Tensor]) -> list[Tensor]:
    """Views of the start of each one's middle row. An embedding's first may never change."""
    rows: list[Tensor] = []
    for tensor in map(tensor_views.real, tensors):
        if tensor.numel() and (not rows or tensor.device == rows[0].device):
            middle = tuple(size // 2 for size in tensor.shape[:-1])
            rows.append(tensor[middle][:_VALUES] if tensor.dim() else tensor[None])
    return rows


def _differ(before: Tensor, now: Tensor) -> Tensor:
    return (now != before.to(now)).any() if now.shape == before.shape else torch.tensor(True)


class _LoadHook:
    """Keeps neither the run alive, nor the model from being copied or pickled."""

    def __init__(self, guard: WeightGuard) -> None:
        self._guard = weakref.ref(guard)

    def __call__(self, *_: Any) -> None:
        if (guard := self._guard()) is not None:
            guard.before_load()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is no part of the run. It gets "".format, which takes any arguments, does nothing,
        # and can be unpickled where zswarm is not installed.
        return getattr, ("", "format")

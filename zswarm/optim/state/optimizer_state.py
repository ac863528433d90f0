"""Installs a saved optimizer state in the layout, dtype and device that the optimizer assumes.

Fused optimizers walk a parameter and its state as flat memory, and do not check their strides.
torch's own load_state_dict() keeps the saved strides, casts all state to the parameter's dtype,
and holds the old and the new state on the device at once.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zswarm.optim.state import tensor_views
from zswarm.optim.state.serialization import tensors_in
from zswarm.tensors.memory import memory_key


@torch.no_grad()
def install(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    *,
    copy: bool,
    cast: bool,
    in_place: bool = True,
) -> None:
    """Load `saved` into `optimizer`, tensor by tensor, so that a device's peak does not rise.

    The optimizer's present state tensors are overwritten or freed. The caller must hold none.

    Args:
        saved: A checked state_dict() with this rank's plain tensors. Its containers are used up.
        copy: Whether the tensors of `saved` must be left to the caller.
        cast: Whether floating state takes its parameter's dtype, as in torch. That is for a state
            that may come from a model of another dtype.
        in_place: With False the present state is left whole, for a load that may have to be undone.
    """
    parameters = _parameters_by_index(optimizer, saved)
    installer = _Installer(list(parameters.values()), saved["state"], copy, cast)
    for index in saved["state"]:
        parameter = installer.parameter = parameters.get(index)
        own = {index: optimizer.state.get(parameter)} if in_place and parameter is not None else {}
        installer.replace(saved["state"], own, index)
    with _shielded_from_casts(optimizer):
        optimizer.load_state_dict(saved)


def _parameters_by_index(
    optimizer: torch.optim.Optimizer, saved: dict[str, Any]
) -> dict[Any, Tensor]:
    groups = zip(saved["param_groups"], optimizer.param_groups, strict=False)
    return {
        index: parameter
        for theirs, mine in groups
        for index, parameter in zip(theirs["params"], mine["params"], strict=False)
    }


class _Installer:
    """Tensors that are one in the saved state stay one, and the others stay apart.

    Attributes:
        parameter: Whose state is next. None for the state that belongs to no parameter.
    """

    def __init__(self, parameters: list[Tensor], saved: Any, copy: bool, cast: bool) -> None:
        self.parameter: Tensor | None = None
        self._copy, self._cast = copy, cast
        counts = Counter(filter(None, map(_memory_key, tensors_in(saved))))
        self._tied: dict[object, Tensor | None] = {key: None for key, n in counts.items() if n > 1}
        # An old state tensor may be another's twin, or a parameter's, or a gradient's.
        others = [*parameters, *(p.grad for p in parameters if p.grad is not None)]
        self._in_use = {key[:2] for key in map(_memory_key, others) if key}

    def replace(self, saved: Any, old: dict[Any, Any], key: Any) -> None:
        """Replace the tensors under `saved[key]`, and those under `old[key]`, by installed ones."""
        value, known = saved[key], key in old
        if isinstance(value, dict):
            own = old[key] if isinstance(old.get(key), dict) else {}
            for inner in list(value):
                self.replace(value, own, inner)
            return
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            memory = _memory_key(value)
            if (installed := self._tied.get(memory)) is None:
                installed = self._tensor(tensor_views.local(value), old, key)
            if memory in self._tied:
                self._tied[memory] = installed
            saved[key] = installed
        elif type(value) in (list, tuple):
            own = dict(enumerate(old[key])) if type(old.get(key)) in (list, tuple) else {}
            _free(old, key)
            items = list(value)
            for position in range(len(items)):
                self.replace(items, own, position)
            saved[key] = type(value)(items)
        if known:  # an optimizer's own load_state_dict() may look at its present state
            old[key] = saved[key]

    def _tensor(self, saved: Tensor, old: dict[Any, Any], key: Any) -> Tensor:
        if self.parameter is None or key == "step":  # torch knows where a step count lives
            return saved.clone() if self._copy else saved
        part = tensor_views.local(self.parameter)
        cast = self._cast and saved.is_floating_point() and part.is_floating_point()
        dtype = part.dtype if cast else saved.dtype
        if tensor_views.is_opaque(saved):
            _free(old, key)
            return saved.to(part.device, dtype, copy=self._copy)
        mirrors = saved.shape == part.shape
        strides = tensor_views.dense_strides(part if mirrors else saved)

        def fits(tensor: Any) -> bool:
            if not isinstance(tensor, Tensor) or tensor_views.is_opaque(tensor):
                return False
            tensor = tensor_views.local(tensor)
            found = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            return found == (saved.shape, strides, dtype, part.device) and not tensor.is_inference()

        if fits(old.get(key)) and self._claim(old[key]):
            own: Tensor = old[key]
            tensor_views.local(own).copy_(saved)
            return own
        _free(old, key)  # before its successor is made
        if self._copy or not fits(saved):
            new = torch.empty_strided(saved.shape, strides, dtype=dtype, device=part.device)
            saved = new.copy_(saved)
        return tensor_views.shaped_like(self.parameter, saved) if mirrors else saved

    def _claim(self, own: Tensor) -> bool:
        """Whether it may be overwritten. If so, it may not be again."""
        if (key := _memory_key(own)) is None or key[:2] in self._in_use:
            return False
        self._in_use.add(key[:2])
        return True


def _memory_key(tensor: Tensor) -> tuple[object, ...] | None:
    return None if tensor_views.is_opaque(tensor) else memory_key(tensor_views.local(tensor))


def _free(old: dict[Any, Any], key: Any) -> None:
    if key in old:
        old[key] = None


@contextlib.contextmanager
def _shielded_from_casts(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Take out of the state what torch would cast or garble, and put it back right after.

    The hooks are the innermost, so the optimizer's own load_state_dict() and hooks see it whole.
    """
    hidden: list[tuple[Tensor, Any, Any]] = []

    def hide(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        state = dict(saved["state"])
        for index, parameter in _parameters_by_index(optimizer, saved).items():
            if not isinstance(state.get(index), dict):
                continue
            entry = state[index] = dict(state[index])
            for key, value in entry.items():
                if isinstance(value, Tensor):
                    if key != "step" and value.dtype != parameter.dtype:
                        hidden.append((parameter, key, value))
                        entry[key] = torch.empty(0, device=parameter.device)
                elif hasattr(value, "__iter__"):  # torch turns a text into a generator's repr
                    hidden.append((parameter, key, value))
                    entry[key] = None
        return {**saved, "state": state}

    def put_back(_: object) -> None:
        for parameter, key, value in hidden:
            optimizer.state[parameter][key] = value

    with contextlib.ExitStack() as hooks:
        # A wrapper that never ran Optimizer.__init__ has no hooks, and loads in its own way.
        with contextlib.suppress(AttributeError):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(hide))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, True))
        yield

"""This peer's copy of the model: parameters, buffers, the wrapped optimizer and their history."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zswarm.errors import ConfigError
from zswarm.optim.state import optimizer_state, tensor_views
from zswarm.optim.state.attributes import Attributes
from zswarm.optim.state.evaluation_mode import EvaluationMode
from zswarm.optim.state.lr_scheduler import SchedulerSlot, required_arguments
from zswarm.optim.state.model_buffers import ModelBuffers
from zswarm.optim.state.module_state import ChangedFrozen, ExtraEntries
from zswarm.optim.state.optimizer_list import OptimizerList, members, parameters_of
from zswarm.optim.state.weight_guard import WeightGuard
from zswarm.protocol.training.history import forked
from zswarm.text import printable
from zswarm.wire.training import History

UNFREEZING = (
    "To train some parameters only later, give them all to the optimizer with requires_grad=True, "
    "wrap it, and freeze them afterwards. They can then be unfrozen at any step"
)

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")
_REFUSED = {
    "LBFGS": "it evaluates the loss several times a step",
    "ZeroRedundancyOptimizer": "its state is spread over ranks. Use FSDP2 (fully_shard)",
    "AcceleratedOptimizer": "it is accelerate's wrapper. Wrap first, then call prepare(). Under "
    "FSDP2, prepare() the model alone, wrap a new optimizer, and call prepare_optimizer()",
    "LayerWiseDummyOptimizer": "it steps inside backward(). Choose one that is not layerwise",
    "Lomo": "it steps inside backward()",
    "AdaLomo": "it steps inside backward()",
    "SwarmOptimizer": "it is a zswarm optimizer already",
}


class Replica:
    """Finds the tensors that a run trains, and guards them against being read half changed.

    Attributes:
        parameters, names: The trainable parameters, which rounds carry.
        listed: All parameters of the optimizer's groups, in the order of its state_dict().
        frozen: The other parameters, and the buffers that cannot be averaged, by name. They are
            hashed once, and sent only if the script changes them.
        lock: Held while the state changes, and while a snapshot or a round reads it.
        edits: Counts changes that `history` does not show.
        unverified: The state's fingerprint while the script may still replace it, which is
            until the first step() after a start or a load.
        attributes, extra_entries, changed_frozen: The state outside the optimizer's state_dict().
        mode: Whether the optimizer's own eval() has moved the weights.
        guard: Notices when the script replaces the weights later.
        set_aside: This peer's weights, while the model holds others.
    """

    def __init__(self, optimizer: Any, model: nn.Module | None) -> None:
        given = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
        for each in given:
            _check(each, model)
        optimizer = given[0] if len(given) == 1 else OptimizerList(given)
        self.optimizer: torch.optim.Optimizer = optimizer
        self.schedule = SchedulerSlot(optimizer)
        self.lock = threading.RLock()
        self.history = History(secrets.token_hex(16))
        self.is_half_updated = False
        self.edits = 0
        self.unverified: str | None = None
        self.set_aside: list[Tensor] | None = None

        self.model = model = None if model is None else unwrapped(model)
        modules = () if model is None else model.modules()
        self._fsdp_modules: list[Any] = [m for m in modules if _is_a(m, "FSDPModule")]
        self.reshard()  # or the model would list other parameters than the optimizer
        named = {} if model is None else {id(p): (name, p) for name, p in model.named_parameters()}
        self.listed = parameters_of(self.optimizer)
        if self._fsdp_modules and not all(map(_has_memory, self.listed)):
            raise ConfigError(
                "the optimizer holds the whole copies of parameters that FSDP makes for a forward "
                "pass, and not the shards. Make it before any forward pass, or after reshard()."
            )
        labelled = {
            id(p): named.get(id(p), (f"#{index}", p)) for index, p in enumerate(self.listed)
        }
        self.names = [name for name, p in labelled.values() if p.requires_grad]
        self.parameters: list[Tensor] = [p for _, p in labelled.values() if p.requires_grad]
        self.frozen = {
            name: p
            for key, (name, p) in {**named, **labelled}.items()
            if key not in labelled or not p.requires_grad
        }
        if not self.parameters:
            raise ConfigError("optimizer has no parameter that requires a gradient")
        if model is not None and not any(id(p) in named for p in self.parameters):
            raise ConfigError(
                "model holds none of the optimizer's parameters. "
                "Make the optimizer after fully_shard() or whatever else replaces them."
            )
        for name, p in [*zip(self.names, self.parameters, strict=True), *self.frozen.items()]:
            if nn.parameter.is_lazy(p) or p.is_meta:
                raise ConfigError(
                    f"parameter '{printable(name)}' has no values yet: "
                    "load the weights, or run the lazy module once, before wrapping the optimizer"
                )
        for name, p in zip(self.names, self.parameters, strict=True):
            _require_writable(name, p)
        self._frozen_listed = [(n, p) for n, p in labelled.values() if not p.requires_grad]
        self._forms = [(p.shape, p.dtype) for p in self.parameters]
        self._placements = self._current_placements()
        self._buffers = ModelBuffers(model, self.parameters)
        self._buffers_checked_at = ""
        self.buffer_names = self._buffers.names
        self.changed_frozen = ChangedFrozen(self.frozen)
        self.frozen |= self._buffers.constants
        self.extra_entries = ExtraEntries(model, self.listed)
        self.attributes = [Attributes(member, self.listed) for member in members(optimizer)]
        self.mode = EvaluationMode(self)
        self.guard = WeightGuard(self, model)
        self.sharded = any(map(tensor_views.is_sharded, self.parameters))

    def weights(self) -> list[Tensor]:
        """Raises ConfigError if a parameter has changed its shape."""
        self._require_same_forms()
        return self.set_aside or [tensor_views.real(p) for p in self.parameters]

    def buffers(self) -> list[Tensor]:
        """To be written only inside `changing`. Raises ConfigError if one has changed its shape."""
        return self._buffers.values()

    def gradients(self) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for p in self.parameters:
            grad = p.grad
            if grad is not None and grad.layout != torch.strided:
                grad = grad.to_dense()
            if grad is not None and (type(grad) is not Tensor or not grad.is_floating_point()):
                grad = tensor_views.real(grad.resolve_conj())
            found.append(grad)
        return found

    def reshard(self) -> None:
        """Drop the whole parameters that FSDP2 keeps after a forward pass with no backward pass.

        Its next forward pass would use them, whatever the shards hold by then. Not collective.
        """
        for module in self._fsdp_modules:
            module.reshard()

    def fingerprint(self) -> str:
        return fingerprint(self.weights(), self.optimizer.state_dict()["state"])

    def watch_weights(self, fingerprint: str | None = None) -> None:
        """Remember the state's fingerprint, for the next step() to compare."""
        with self.lock:
            self.unverified = fingerprint or self.fingerprint()
            self.edits += 1

    @contextlib.contextmanager
    def changing(self, history: History) -> Iterator[None]:
        """Hold the lock for a change that ends at `history`.

        A change that breaks off leaves a state that no other peer has, and the history says so.
        """
        with self.lock:
            self.guard.forget()
            try:
                self.reshard()
                with self._buffers.writing():
                    yield
            except BaseException:
                self.history = forked(self.history, secrets.token_hex(16))
                self.is_half_updated = True
                raise
            self.history, self.is_half_updated = history, False

    def follow_changes(self) -> None:
        """At the start of step(): keep up with what the script has done to the model's tensors.

        Raises:
            ConfigError: It was something that the other peers cannot follow. Nothing has changed.
        """
        # A parameter that the run does not know would be trained on local gradients alone.
        if list(map(id, parameters_of(self.optimizer))) != list(map(id, self.listed)):
            if not self.sharded and any(
                map(tensor_views.is_sharded, parameters_of(self.optimizer))
            ):
                raise ConfigError(
                    "the optimizer's parameters were sharded after it was wrapped. With "
                    "accelerate's FSDP2, prepare() the model alone, then make and wrap the "
                    "optimizer, and pass that to prepare_optimizer()."
                )
            raise ConfigError(
                "the optimizer's parameters were replaced or added to after it was wrapped. "
                f"{UNFREEZING}."
            )
        for name, p in self._frozen_listed:
            if p.requires_grad:
                raise ConfigError(
                    f"parameter '{printable(name)}' was unfrozen, but it is not part of the run, "
                    f"as it was frozen when the optimizer was wrapped. {UNFREEZING}."
                )
        self._require_same_forms()
        if self._buffers_checked_at != self.history.head:  # it walks the whole model
            self._buffers.require_unchanged()
            self._buffers_checked_at = self.history.head
        self.follow_placements()

    def follow_placements(self) -> None:
        """Give the optimizer's state the devices and strides that the parameters have now."""
        if (placements := self._current_placements()) != self._placements:
            for name, p in zip(self.names, self.parameters, strict=True):
                _require_writable(name, p)
            with self.lock:
                for member in members(self.optimizer):
                    optimizer_state.install(member, member.state_dict(), copy=False, cast=False)
            self._placements = placements

    def _current_placements(self) -> list[tuple[object, ...]]:
        return [(p.stride(), p.device) for p in self.parameters]

    def _require_same_forms(self) -> None:
        """Another precision is no obstacle, since rounds convert every value anyway."""
        for name, p, (shape, dtype) in zip(self.names, self.parameters, self._forms, strict=True):
            if p.shape != shape or p.dtype.is_complex != dtype.is_complex:
                raise ConfigError(
                    f"parameter '{printable(name)}' changed from "
                    f"{tensor_views.describe(shape, dtype)} to "
                    f"{tensor_views.describe(p.shape, p.dtype)} after the optimizer was wrapped. "
                    "Convert or resize the model before wrapping."
                )


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel or torch.compile()."""
    while type(model).__name__ in _WRAPPERS:
        model = next(model.children())
    return model


def fingerprint(weights: Iterable[Tensor], state: Mapping[Any, Any]) -> str:
    """Of the weights and of the tensors in an optimizer's state."""
    entries = (state[index] for index in sorted(state, key=str))
    kept = [
        entry[key]
        for entry in entries
        if isinstance(entry, Mapping)
        for key in sorted(entry, key=str)
        if isinstance(entry[key], Tensor)
    ]
    return tensor_views.fingerprint([*weights, *kept])


def _check(optimizer: Any, model: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            "optimizer must be a ready torch.optim.Optimizer, or a list of them, "
            f"not a {type(optimizer).__name__}"
        )
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _REFUSED:
            raise ConfigError(f"optimizer cannot be wrapped, as {_REFUSED[kind.__name__]}.")
    if needed := required_arguments(optimizer):
        raise ConfigError(
            f"optimizer cannot be wrapped, as its step() needs '{needed[0]}', and zswarm has only "
            "gradients to give it."
        )
    if model is not None and not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    kinds = {type(p).__name__ for group in optimizer.param_groups for p in group["params"]}
    kinds |= {type(module).__name__ for module in model.modules()} if model is not None else set()
    if kinds & {"FlatParameter", "FullyShardedDataParallel"}:
        raise ConfigError("model uses the first FSDP, whose shards are opaque: use fully_shard()")
    if "DTensor" in kinds and not tensor_views.has_public_dtensor():
        raise ConfigError(
            f"model is sharded, and in torch {torch.__version__} FSDP2 is only a prototype: "
            "install torch 2.6 or later, or use DDP"
        )


def _is_a(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _has_memory(parameter: Tensor) -> bool:
    """FSDP frees a whole parameter by emptying its storage, and reading it then is a crash."""
    if tensor_views.is_sharded(parameter) or tensor_views.is_opaque(parameter):
        return True
    return not parameter.numel() or parameter.untyped_storage().nbytes() > 0


def _require_writable(name: str, parameter: Tensor) -> None:
    """Rounds and joiners write a trainable parameter's values in place."""
    if tensor_views.is_opaque(parameter):
        what, remedy = "sparse, or a subclass that wraps other tensors", "a plain dense tensor"
    elif parameter.is_conj():
        what, remedy = "a conjugate view", "its resolve_conj()"
    elif tensor_views.repeats(parameter):
        what, remedy = "expanded, so that its elements share memory", "its clone()"
    else:
        return
    raise ConfigError(
        f"parameter '{printable(name)}' is {what}. Make it of {remedy}, or freeze it before "
        "wrapping the optimizer."
    )

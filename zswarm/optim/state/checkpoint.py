"""Writes, checks and loads checkpoints. A joiner downloads the same dict.

The top level is the wrapped optimizer's own state_dict(), which frameworks look into. Everything
else is under "zswarm".
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.optim.state import compatibility, optimizer_list, optimizer_state
from zswarm.optim.state.hyperparameters import LOCAL_KEYS
from zswarm.optim.state.optimizer_list import members
from zswarm.optim.state.replica import Replica
from zswarm.optim.state.serialization import Decoder, Encoder
from zswarm.text import printable
from zswarm.wire.base import Name
from zswarm.wire.training import History

FORMAT = 1

_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)

State = dict[str, Any]
Shard = tuple[int, int]  # this rank's shard, and how many there are


class Checkpointed(Protocol):
    """A training method, as far as checkpoints know it."""

    replica: Replica

    @property
    def kind(self) -> str: ...
    def save(self, for_joiner: bool) -> dict[str, Any]: ...
    def check(self, saved: dict[str, Any]) -> None: ...
    def load(self, saved: dict[str, Any]) -> None: ...


def save(method: Checkpointed, shard: Shard, for_joiner: bool = False) -> State:
    """As with torch, the tensors are the live ones. Raises ConfigError for what it cannot hold."""
    replica = method.replica
    with replica.mode.flags_of_training():
        state, optimizers = _save_optimizers(replica)
    state["zswarm"] = {
        "format": FORMAT,
        "kind": method.kind,
        "shard": list(shard),
        "history": msgspec.to_builtins(replica.history),
        "parameters": dict(zip(replica.names, replica.weights(), strict=True)),
        "buffers": dict(zip(replica.buffer_names, replica.buffers(), strict=True)),
        # Weights that no longer match it were replaced by the script, unknown to the history.
        "fingerprint": replica.guard.fingerprint(),
        "scheduler": replica.schedule.save(),
        "optimizers": optimizers,
        "evaluating": replica.mode.evaluating and not for_joiner,
        "extra_entries": replica.extra_entries.save(for_joiner),
        "changed_frozen": replica.changed_frozen.save(for_joiner),
        "frozen_digests": replica.changed_frozen.digests() if for_joiner else {},
        **method.save(for_joiner),
    }
    return state


def _save_optimizers(replica: Replica) -> tuple[State, list[State]]:
    """The top level, and for each optimizer what its own state_dict() leaves out."""
    encoder, parts, others = Encoder(replica.listed), [], []
    for optimizer, attributes in zip(members(replica.optimizer), replica.attributes, strict=True):
        own, name = optimizer.state_dict(), type(optimizer).__name__
        # Frameworks look into these two, so they are plain dicts whatever their class.
        entries = {k: dict(v) if isinstance(v, dict) else v for k, v in own["state"].items()}
        rest = {**own, "param_groups": list(map(dict, own["param_groups"]))}
        del rest["state"]
        state = encoder.encode(entries, f"{name}.state")
        parts.append({"state": state, **encoder.encode(rest, f"{name}.state_dict()")})
        outside = attributes.save(encoder, own)
        others.append({"class": name, "attributes": outside, "shared": _shared_tensors(optimizer)})
    return optimizer_list.join(parts), others


def _shared_tensors(optimizer: torch.optim.Optimizer) -> list[list[tuple[int, str]]]:
    """For each tensor that is in the state more than once, its parameters' positions and keys."""
    places: dict[int, list[tuple[int, str]]] = {}
    for position, parameter in enumerate(optimizer_list.parameters_of(optimizer)):
        entry = optimizer.state.get(parameter)
        for key, value in entry.items() if isinstance(entry, Mapping) else ():
            if isinstance(value, Tensor) and isinstance(key, str):
                places.setdefault(id(value), []).append((position, key))
    return [group for group in places.values() if len(group) > 1]


def _share_again(optimizer: torch.optim.Optimizer, places: list[tuple[Tensor, str]]) -> None:
    entries = [(optimizer.state.get(parameter, {}), key) for parameter, key in places]
    for entry, key in entries:
        if key in entry:
            entry[key] = entries[0][0].get(entries[0][1], entry[key])


def check(method: Checkpointed, shard: Shard, state: Any) -> History:
    """Raise ConfigError, before anything has changed, if load() could not take this."""
    replica = method.replica
    with _reading():
        ours = state["zswarm"]
        if ours["format"] != FORMAT:
            raise ConfigError(
                f"the checkpoint has format {printable(repr(ours['format']), 20)}, and this "
                f"release of zswarm reads format {FORMAT}: upgrade zswarm"
            )
        if ours["kind"] != method.kind:
            raise ConfigError(
                f"the checkpoint is of kind {printable(repr(ours['kind']), 20)}, not "
                f"'{method.kind}': load its ['zswarm']['parameters'] into the model instead"
            )
        index, count = map(int, ours["shard"])
        if (index, count) != shard:
            raise ConfigError(
                f"the checkpoint holds shard {index} of {count}, and this rank needs shard "
                f"{shard[0]} of {shard[1]}: give each rank the file that it saved"
            )
        check_tensors("parameter", ours["parameters"], replica.names, replica.weights())
        check_tensors("buffer", ours["buffers"], replica.buffer_names, replica.buffers())
        _OptimizerLoad(replica, state, copy=False)
        replica.schedule.prepare(ours["scheduler"])
        replica.extra_entries.prepare(ours.get("extra_entries", {}))
        replica.changed_frozen.check(ours.get("changed_frozen", {}))
        msgspec.convert(ours.get("frozen_digests", {}), dict[str, str])
        msgspec.convert(ours.get("evaluating", False), bool)
        if not isinstance(ours["fingerprint"], str | None):
            raise TypeError("fingerprint")
        msgspec.convert(ours.get("run_id", ""), Name)
        method.check(ours)
        return msgspec.convert(ours["history"], History)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (*_DAMAGE, msgspec.ValidationError) as error:
        raise ConfigError(f"the checkpoint is damaged: {printable(repr(error), 200)}") from None


def check_tensors(what: str, saved: Any, names: Sequence[str], own: Sequence[Tensor]) -> None:
    """Tensors go by position, as in the wrapped optimizer's state."""
    if len(saved) != len(own):
        raise ConfigError(f"the checkpoint has {len(saved)} {what}s, and the model has {len(own)}")
    if set(saved) == set(names) and list(saved) != list(names):
        raise ConfigError(f"the checkpoint has the model's {what}s in another order")
    for name, theirs, mine in zip(names, saved.values(), own, strict=True):
        if not isinstance(theirs, Tensor):
            raise TypeError(name)
        if theirs.shape != mine.shape:
            raise ConfigError(
                f"{what} '{printable(name)}' is {tuple(mine.shape)} in the model, "
                f"{tuple(theirs.shape)} in the checkpoint"
            )


@torch.no_grad()
def begin_load(method: Checkpointed, state: State, copy: bool) -> Callable[[], None]:
    """The part of a load that runs the script's code, and so may fail. Hold the replica's lock.

    Args:
        state: It has passed `check`.
        copy: Whether its tensors must be left to the caller.

    Returns:
        The rest, which only copies tensors. Call it inside `Replica.changing`.

    Raises:
        ConfigError: Nothing has changed.
    """
    replica, ours = method.replica, state["zswarm"]
    optimizers = _OptimizerLoad(replica, state, copy)
    with _undone_on_failure() as undo:
        optimizers.note_present_state(undo)
        replica.extra_entries.prepare(ours.get("extra_entries", {}))(undo)
        replica.schedule.prepare(ours["scheduler"])(undo)
        optimizers.begin()

    @torch.no_grad()
    def finish() -> None:
        optimizers.finish()
        saved = [*ours["parameters"].values(), *ours["buffers"].values()]
        for mine, theirs in zip([*replica.weights(), *replica.buffers()], saved, strict=True):
            mine.copy_(theirs)
        changed, digests = ours.get("changed_frozen", {}), ours.get("frozen_digests", {})
        replica.changed_frozen.load(changed, digests, from_peer=not copy)
        replica.schedule.finish_load(ours["scheduler"])
        method.load(ours)
        replica.edits += 1

    return finish


@torch.no_grad()
def load_plain(replica: Replica, state: Any) -> None:
    """Load a plain optimizer's state_dict(), or raise ConfigError and change nothing."""
    with _reading():
        optimizers = _OptimizerLoad(replica, state, copy=True)
    with replica.lock:
        unverified = replica.unverified or replica.fingerprint()
        with _undone_on_failure() as undo:
            optimizers.note_present_state(undo)
            optimizers.begin()
        replica.watch_weights(unverified)  # so that the next step() sees an edit
        optimizers.finish()
        replica.mode.forget()


@contextlib.contextmanager
def _undone_on_failure() -> Iterator[contextlib.ExitStack]:
    try:
        with contextlib.ExitStack() as undo:
            yield undo
            undo.pop_all()
    except ConfigError:
        raise
    except Exception as error:
        raise load_refused(error) from error


def load_refused(error: Exception) -> ConfigError:
    return ConfigError(
        f"a load_state_dict() or one of its hooks raised {printable(repr(error), 300)}. "
        "Nothing has changed."
    )


class _OptimizerLoad:
    """The wrapped optimizers' part of a state, decoded and checked.

    torch's own loader takes whatever has passed the checks, so it runs last, and the old tensors
    are overwritten. A script's loader may fail, so it runs first, and they live until it returns.
    """

    def __init__(self, replica: Replica, state: Any, copy: bool) -> None:
        compatibility.check_groups(replica.optimizer, state)
        self._optimizers, self._copy = members(replica.optimizer), copy
        # A peer's state is for our dtypes. One from the script may be of another model's.
        self._cast = copy and not _has_our_dtypes(replica, state)
        self._may_fail = any(_runs_script_code(each, copy) for each in self._optimizers)
        # The script may still hold what wrapped.state_dict() gave it, to load that again.
        self._in_place = not self._may_fail and "zswarm" in state
        self._parts: list[State] = []
        self._assignments: list[Callable[[], None]] = []
        count = len(self._optimizers)
        others = state.get("zswarm", {}).get("optimizers", [{}] * count)
        if len(others) != count:
            raise ConfigError(
                f"the checkpoint is of {len(others)} optimizers, and this wrapper has {count}"
            )
        inner = {key: value for key, value in state.items() if key != "zswarm"}
        parts = optimizer_list.split(replica.optimizer, inner)
        decoder = Decoder(replica.listed, copy)
        for optimizer, attributes, part, other in zip(
            self._optimizers, replica.attributes, parts, others, strict=True
        ):
            decoded = _decode(optimizer, part, decoder)
            saved_by, plain = other.get("class"), "zswarm" not in state
            compatibility.check_entries(optimizer, decoded, saved_by, plain)
            for group, mine in zip(decoded["param_groups"], optimizer.param_groups, strict=True):
                group.update({key: mine[key] for key in LOCAL_KEYS[1:] if key in mine})
                for key, value in mine.items():
                    group.setdefault(key, value)  # what only this peer's scheduler has added
            self._parts.append(decoded)
            parameters = optimizer_list.parameters_of(optimizer)
            for group in other.get("shared", ()):
                places = [(parameters[position], str(key)) for position, key in group]
                self._assignments.append(functools.partial(_share_again, optimizer, places))
            if "attributes" in other:
                self._assignments.append(attributes.prepare(other["attributes"], decoder, decoded))

    def note_present_state(self, undo: contextlib.ExitStack) -> None:
        """Only the containers are copied."""
        for optimizer in self._optimizers:
            entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
            containers: list[Any] = [vars(optimizer), optimizer.state, *optimizer.param_groups]
            for container in (*containers, *entries):
                undo.callback(_refill, container, dict(container))

    def begin(self) -> None:
        if self._may_fail:
            self._install()

    def finish(self) -> None:
        if not self._may_fail:
            self._install()
        for assign in self._assignments:
            assign()

    def _install(self) -> None:
        for optimizer, part in zip(self._optimizers, self._parts, strict=True):
            optimizer_state.install(
                optimizer, part, copy=self._copy, cast=self._cast, in_place=self._in_place
            )


def _decode(optimizer: torch.optim.Optimizer, saved: State, decoder: Decoder) -> State:
    """In the order of _save_optimizers()."""
    own, name = optimizer.state_dict(), type(optimizer).__name__
    indices = (index for group in saved["param_groups"] for index in group["params"])
    parameters = dict(zip(indices, optimizer_list.parameters_of(optimizer), strict=True))
    state = {}
    for index, entry in saved["state"].items():
        if index in parameters:
            decoder.device = parameters[index].device
        where = f"{name}.state[{index!r}]"
        state[index] = decoder.decode(entry, own["state"].get(index), where, place=False)
    rest = {key: value for key, value in saved.items() if key != "state"}
    return {"state": state, **decoder.decode(rest, own, f"{name}.state_dict()")}


def _runs_script_code(optimizer: torch.optim.Optimizer, from_script: bool) -> bool:
    """In its load_state_dict(). A __setstate__() can be trusted with a peer's of its own class."""
    methods = ["load_state_dict", *["__setstate__"] * from_script]
    homes = [getattr(optimizer, method).__module__ for method in methods]
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    hooked = any(getattr(optimizer, name, None) for name in hooks)
    return hooked or not all(home.startswith("torch.optim.") for home in homes)


def _refill(container: Any, items: Mapping[Any, Any]) -> None:
    container.clear()
    container.update(items)


def _has_our_dtypes(replica: Replica, state: State) -> bool:
    saved = state["zswarm"]["parameters"].values() if "zswarm" in state else ()
    return [tensor.dtype for tensor in saved] == [tensor.dtype for tensor in replica.weights()]

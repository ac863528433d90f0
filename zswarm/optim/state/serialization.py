"""Turns any state into what both the wire and torch.load(weights_only=True) accept, and back.

Numbers, text, tensors, lists, tuples and dicts stay as they are. Another value becomes a tuple that
starts with TAG. Nothing is pickled, and no name is imported: an object is rebuilt only if its class
is one of a few from Python's library, or the loader has an object of that class in the same place,
or its script has passed the class to torch.serialization.add_safe_globals().
"""

from __future__ import annotations

import array
import collections
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import io
import itertools
import logging
import os
import random
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.optim.state import tensor_views
from zswarm.text import printable

logger = logging.getLogger("zswarm.optim")

# Stands for a function, a logger, a model or the like, which each peer's own script supplies.
OPAQUE = "<zswarm: not saved>"
TAG = "<zswarm>"

_MAX_DEPTH = 24  # an object takes two of the wire's 64 levels
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_LIBRARY_CLASSES = (
    *(bool, int, float, complex, str, list, tuple, dict, set, frozenset, range, slice),
    *(collections.deque, collections.Counter, collections.OrderedDict, collections.defaultdict),
    *(array.array, datetime.timedelta, decimal.Decimal, fractions.Fraction),
    *(random.Random, types.SimpleNamespace, torch.Size),
)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_SUPPLIED = (
    *(type, types.ModuleType, functools.partial, weakref.ref, io.IOBase, os.PathLike),
    *(logging.Logger, torch.nn.Module, torch.optim.Optimizer),
)
_SUPPLIED_PACKAGES = ("torch.distributed.", "threading.", "zswarm.")
_HANDLES = (torch.nn.Module, io.IOBase, threading.Thread, type(threading.Lock()))
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_ARRAY_KINDS = "biufcmMSU"  # not "O", whose bytes are pointers


class UnportableState(ConfigError):
    """A part of a state cannot be saved or rebuilt. No other donor would do better."""


class Encoder:
    """Encodes the parts of one state. An object that they share is written once.

    Args:
        parameters: References to these are kept as references.
        owner: The scheduler whose state this is. References to it are the script's.
    """

    def __init__(self, parameters: Sequence[Tensor] = (), owner: object = None) -> None:
        self._indices = {id(p): index for index, p in enumerate(parameters)}
        self._owner = owner
        self._seen: dict[int, tuple[int, object]] = {}  # holds them, so that no id is reused

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """Tensors are not copied. Raises UnportableState, which names the place by `where`."""
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else (TAG, "int", hex(value))
        if isinstance(value, Tensor):
            index = self._indices.get(id(value))
            return tensor_views.local(value) if index is None else (TAG, "parameter", index)
        if depth > _MAX_DEPTH:
            raise _unsavable(where, "is nested too deep, or holds itself")
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return self.encode(value.item(), where)
        if kind in (list, tuple):
            return kind(self.encode(v, f"{where}[{i}]", depth + 1) for i, v in enumerate(value))
        if kind in (dict, collections.Counter):
            items = {}
            for key, item in value.items():
                if not _is_plain_key(label := self.encode(key, where, depth + 1)):
                    raise _unsavable(where, f"has a {type(key).__name__} for a key")
                items[label] = self.encode(item, f"{where}[{label!r}]", depth + 1)
            # Format 1 holds MultiStepLR's Counter as a dict.
            return items if kind is dict else {**items, TAG: "Counter"}
        if isinstance(value, _CONSTANTS):
            return TAG, "constant", str(value).removeprefix("torch.")
        if isinstance(value, torch.device):
            return TAG, "device", value.type
        if isinstance(value, enum.Enum):
            return TAG, "enum", _name(kind), self.encode(value.value, where, depth + 1)
        if kind is type and value in _LIBRARY_CLASSES:
            return TAG, "class", _name(value)
        if value is self._owner or _is_supplied(value):
            return OPAQUE
        if isinstance(value, Iterator) and kind is not io.BytesIO:
            raise _unsavable(where, f"is an iterator ({kind.__name__}), whose position is hidden")
        if id(value) in self._seen:
            return TAG, "again", self._seen[id(value)][0]
        if (handle := _handle_in(value)) is not None and _name(kind) not in _allowed():
            _warn_of_own(kind.__name__, type(handle).__name__)
            return OPAQUE
        if (described := _describe(value, where)) is None:
            return OPAQUE  # a lock, a socket or another handle
        form, *parts = described
        number = len(self._seen)
        self._seen[id(value)] = number, value
        if form == "fixed":
            parts = [digest(Encoder().encode(parts, where, depth + 1))]
        return TAG, form, number, _name(kind), *(self.encode(p, where, depth + 1) for p in parts)


class Decoder:
    """Undoes one Encoder's work, part by part in the same order. It changes none of our objects.

    Args:
        copy: Whether the saved tensors must be left to the caller.
    """

    def __init__(self, parameters: Sequence[Tensor] = (), copy: bool = True) -> None:
        self._parameters, self._copy = parameters, copy
        self._built: dict[int, Any] = {}
        self.device = parameters[0].device if parameters else torch.device("cpu")

    def decode(self, saved: Any, own: Any, where: str, place: bool = True) -> Any:
        """Raises UnportableState, or for damage some LookupError, TypeError or ValueError.

        Args:
            own: What this peer has in the same place, or None.
            place: Whether tensors outside objects are copied and moved. Else the caller does so.
        """
        if isinstance(saved, str) and saved == OPAQUE:
            if own is None:
                raise _unloadable(
                    where,
                    "a function or an object that cannot be saved, and this peer has none there. "
                    "Make it in __init__, or keep numbers and tensors in its place",
                )
            return own
        if isinstance(saved, Tensor):
            return self._tensor(saved, own) if place else saved
        if isinstance(saved, Mapping):
            known = own if isinstance(own, Mapping) else {}
            items = {}
            for label, item in saved.items():
                if label != TAG:
                    key = self.decode(label, None, where)
                    items[key] = self.decode(item, known.get(key), f"{where}[{label!r}]", place)
            counts = TAG in saved or isinstance(own, collections.Counter)
            return collections.Counter(items) if counts else items
        if type(saved) not in (list, tuple):
            return saved  # a plain optimizer's state may hold live objects
        if saved and isinstance(saved[0], str) and saved[0] == TAG:
            return self._tagged(saved[1], saved[2:], own, where)
        owns = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        return type(saved)(
            self.decode(item, owns.get(i), f"{where}[{i}]", place) for i, item in enumerate(saved)
        )

    def _tensor(self, saved: Tensor, own: Any) -> Tensor:
        if not isinstance(own, Tensor):
            return saved.to(self.device if saved.dim() else saved.device, copy=self._copy)
        mine = tensor_views.local(own)
        placed = saved.to(mine.device, copy=self._copy)
        return tensor_views.shaped_like(own, placed) if saved.shape == mine.shape else placed

    def _tagged(self, form: str, parts: Sequence[Any], own: Any, where: str) -> Any:
        if form == "int":
            return int(parts[0], 16)
        if form == "parameter":
            return self._parameters[parts[0]]
        if form == "constant" and isinstance(vars(torch).get(parts[0]), _CONSTANTS):
            return vars(torch)[parts[0]]
        if form == "device":
            default = torch.device("cpu") if parts[0] == "cpu" else self.device
            return own if isinstance(own, torch.device) else default
        if form == "enum":
            if not issubclass(kind := _find_class(parts[0], own, where), enum.Enum):
                raise TypeError(where)
            return kind(self.decode(parts[1], None, where))
        if form == "class":
            return _find_class(parts[0], None, where)
        if form == "again":
            return self._built[parts[0]]
        number, name, *parts = parts
        if form in ("new", "call"):
            built = self._object(form, number, _find_class(name, own, where), parts, own, where)
        elif form == "fixed":
            if _name(type(own)) != name or Encoder().encode(own, where)[4:] != tuple(parts):
                raise _unloadable(
                    where,
                    f"a {printable(name, 100)}, which zswarm cannot rebuild, and this peer has no "
                    "equal one there. Keep numbers and tensors in its place",
                )
            built = own
        else:
            parts = [self.decode(part, None, where, place=False) for part in parts]
            device = own.device if isinstance(own, torch.Generator) else self.device
            built = _rebuild(form, parts, device)
        self._built[number] = built
        return built

    def _object(
        self, form: str, number: int, kind: Any, saved: Sequence[Any], own: Any, where: str
    ) -> Any:
        """Builds it as `copy` would. If ours is equal it stays, as the script may hold it too."""
        mine = _describe(own, where) if type(own) is kind else None
        owns = mine[1:] if mine is not None and mine[0] == form else (None,) * 4
        arguments = self.decode(saved[0], owns[0], where)
        if not _may_build(kind, form, arguments, mine):
            raise TypeError(where)
        built = kind.__new__(kind, *arguments) if form == "new" else kind(*arguments)
        self._built[number] = built  # before its state, which may refer to it
        state, items, pairs = (self.decode(saved[i], owns[i], where) for i in (1, 2, 3))
        if type(items) is not list or type(pairs) is not dict:
            raise TypeError(where)
        if _same((arguments, state, items, pairs), owns):
            return own
        if state is not None and hasattr(built, "__setstate__"):
            built.__setstate__(state)
        elif state is not None:
            attributes, slots = state if isinstance(state, tuple) else (state, None)
            if attributes:
                vars(built).update(attributes)
            for key, value in (slots or {}).items():
                if not inspect.ismemberdescriptor(getattr(kind, key, None)):
                    raise TypeError(where)
                object.__setattr__(built, key, value)
        for item in items:
            built.append(item)
        for key, value in pairs.items():
            built[key] = value
        return built


def digest(encoded: Any) -> str:
    """A hash of an encoded value, to tell whether it has changed."""

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return tuple(value.shape), tensor_views.fingerprint([value])
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        return list(map(outline, value)) if isinstance(value, list | tuple) else value

    return xxhash.xxh3_128_hexdigest(repr(outline(encoded)).encode())


def on_host(encoded: Any, copy: bool) -> Any:
    """An encoded value with its tensors on the CPU."""
    if isinstance(encoded, dict):
        return {key: on_host(item, copy) for key, item in encoded.items()}
    if isinstance(encoded, list | tuple):
        return type(encoded)(on_host(item, copy) for item in encoded)
    return encoded.to("cpu", copy=copy) if isinstance(encoded, Tensor) else encoded


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those in dicts, lists and tuples, and so all of an encoded value's."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _describe(value: Any, where: str) -> tuple[Any, ...] | None:
    """How to rebuild it: a form, and that form's parts. None if it cannot even be copied."""
    kind = type(value)
    if kind in (bytes, bytearray, io.BytesIO):
        return kind.__name__, _as_tensor(value.getvalue() if kind is io.BytesIO else value)
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in _ARRAY_KINDS:
            raise _unsavable(where, f"is a numpy array of {value.dtype}")
        shape = list(value.shape) if kind is np.ndarray else None
        return "array", _as_tensor(value.tobytes()), value.dtype.str, shape
    if isinstance(value, np.dtype) and value.kind in _ARRAY_KINDS:
        return "numpy dtype", value.str
    if kind is torch.Generator:
        return "torch generator", value.get_state(), value.device.type
    if kind is np.random.Generator:
        return "numpy generator", value.bit_generator.state
    if kind is np.random.RandomState:
        return "numpy random state", value.get_state(legacy=False)
    # Views of a configuration, such as Hydra's, would bring all of that with them.
    if not isinstance(value, _LIBRARY_CLASSES) and _name(kind) not in _allowed():
        if isinstance(value, Mapping):
            return "fixed", dict(value)
        if isinstance(value, Sequence):
            return "fixed", list(value)
    try:
        reduced: Any = value.__reduce_ex__(2)
    except Exception:
        return None
    if isinstance(reduced, str):  # a named constant
        return None
    make, arguments = reduced[:2]
    state, items, pairs = [*reduced[2:], None, None, None][:3]
    rest = state, list(items or ()), dict(pairs or ())
    if make is _NEW and arguments[0] is kind:
        return "new", arguments[1:], *rest
    return "call" if make is kind else "fixed", arguments, *rest


def _rebuild(form: str, parts: list[Any], device: torch.device) -> Any:
    for kind in (bytes, bytearray, io.BytesIO):
        if form == kind.__name__:
            return kind(parts[0].cpu().numpy().tobytes())
    if form == "numpy dtype":
        return np.dtype(str(parts[0]))
    if form == "array" and (dtype := np.dtype(str(parts[1]))).kind in _ARRAY_KINDS:
        flat = np.frombuffer(parts[0].cpu().numpy().tobytes(), dtype).copy()
        return flat[0] if parts[2] is None else flat.reshape(parts[2])
    if form == "torch generator":
        return torch.Generator("cpu" if parts[1] == "cpu" else device).set_state(parts[0].cpu())
    if form.startswith("numpy ") and parts[0]["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, parts[0]["bit_generator"])(0)
        if form == "numpy generator":
            bits.state = parts[0]
            return np.random.Generator(bits)
        legacy = np.random.RandomState(bits)
        legacy.set_state(parts[0])
        return legacy
    raise ValueError(f"a value of the form {form!r}")


def _may_build(kind: type, form: str, arguments: Any, own: tuple[Any, ...] | None) -> bool:
    """Only as an Encoder could have asked for. A few bytes must not buy much memory or time."""
    if type(arguments) is not tuple or any(isinstance(each, range) for each in arguments):
        return False
    if kind is fractions.Fraction:  # which would work out "1e999999999"
        return all(type(n) is int or (type(n) is str and "e" not in n.lower()) for n in arguments)
    if kind in _LIBRARY_CLASSES:
        return kind not in (bool, int, float, str, list, tuple, dict)  # these travel as they are
    if issubclass(kind, Tensor | np.ndarray):
        return False
    return _name(kind) in _allowed() or (own is not None and own[0] == form)


def _find_class(name: str, own: Any, where: str) -> Any:
    known = {**_allowed(), **{_name(kind): kind for kind in _LIBRARY_CLASSES}}
    if own is not None and not _is_supplied(own):
        known[_name(type(own))] = type(own)
    if name not in known:
        short = printable(name.rpartition(".")[2], 100)
        raise _unloadable(
            where,
            f"a {printable(name, 200)}, which this script has not allowed zswarm to rebuild. Call "
            f"torch.serialization.add_safe_globals([{short}]) first",
        )
    return known[name]


def _allowed() -> dict[str, type]:
    entries = torch.serialization.get_safe_globals()
    pairs = (entry if isinstance(entry, tuple) else (entry, None) for entry in entries)
    return {
        name: kind
        for kind, alias in pairs
        if isinstance(kind, type)
        for name in (_name(kind), alias)
        if name is not None
    }


def _name(kind: type) -> str:
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__  # under spawn
    return f"{module}.{kind.__qualname__}"


def _is_supplied(value: Any) -> bool:
    return type(value) is not io.BytesIO and (
        isinstance(value, _SUPPLIED)
        or inspect.isroutine(value)
        or _name(type(value)).startswith(_SUPPLIED_PACKAGES)
    )


def _handle_in(value: Any) -> object | None:
    """A model, file, lock or thread near the top of an object, as in a trainer or a log writer.

    Such an object is a part of the script. Sending it would bring a data set or a rank along.
    """
    level = [value] if hasattr(value, "__dict__") else []
    for _ in range(4):
        inside = [item for each in level for item in itertools.islice(_members(each), 256)]
        for item in inside:
            if isinstance(item, _HANDLES) and not isinstance(item, io.BytesIO):
                return item
        level = [item for item in inside if not _is_supplied(item)][:256]
    return None


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()


@functools.cache  # once for each class
def _warn_of_own(kind: str, handle: str) -> None:
    logger.warning(
        "each peer keeps its own %s, and checkpoints lack it, as it holds a %s. If it is state of "
        "the run, call torch.serialization.add_safe_globals([%s]) on all peers.",
        *(kind, handle, kind),
    )


def _is_plain_key(label: Any) -> bool:
    if isinstance(label, tuple):
        return all(map(_is_plain_key, label))
    return label is None or (isinstance(label, int | float | str) and label != OPAQUE)


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, int | float | str | bytes) and bool(one == other)


def _as_tensor(data: bytes | bytearray) -> Tensor:
    """torch 2.4 loads no bytes with weights_only=True."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _unsavable(where: str, why: str) -> UnportableState:
    return UnportableState(
        f"{printable(where, 200)} cannot reach a joiner or a checkpoint, as it {why}. Keep "
        "numbers, tensors and containers of them in its place."
    )


def _unloadable(where: str, what: str) -> UnportableState:
    return UnportableState(f"{printable(where, 200)} is {what}. Nothing has changed.")

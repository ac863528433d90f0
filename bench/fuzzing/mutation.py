"""Changes inputs as msgpack trees, since changed bytes seldom get past a decoder."""

from __future__ import annotations

import copy
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgpack

_EDGES = (
    *(None, True, False, "", "\x1b[2J\n", b"", b"\xff" * 16, []),
    *(-1, 0, 1, 2, 3, 255, 256, 2**16, 2**31, 2**36, 2**62, 2**64 - 1),
    *(0.0, 5e-324, 1e-9, 1.0, 600.0, 1e9, 1e300, math.inf, math.nan),
)


def _places(tree: Any) -> Iterator[tuple[Any, Any]]:
    """Each list or map in the tree, with each of its indices or keys."""
    if type(tree) in (list, dict):
        for index, item in enumerate(tree) if type(tree) is list else tree.items():
            yield tree, index
            yield from _places(item)


class Mutator:
    """A custom mutator for libFuzzer. One time in four, and without a tree, it changes bytes."""

    def __init__(
        self, seeds: list[bytes], preamble: int, mutate_bytes: Callable[[bytes, int], bytes]
    ) -> None:
        self._preamble, self._mutate_bytes = preamble, mutate_bytes
        # What the seeds hold at each index of a list with each tag: a field's plausible values.
        self._alike: defaultdict[object, list[Any]] = defaultdict(list)
        self._known: defaultdict[type, list[Any]] = defaultdict(list)
        for seed in seeds:
            for parent, index in _places(self._tree(seed)):
                self._alike[self._field(parent, index)].append(parent[index])
                self._known[type(parent[index])].append(parent[index])

    def __call__(self, data: bytes, max_size: int, seed: int) -> bytes:
        rng, tree = random.Random(seed), self._tree(data)
        if rng.random() < 0.25 or not (places := list(_places(tree))):
            return self._mutate_bytes(data, max_size)
        parent, index = rng.choice(places)
        old, choice = parent[index], rng.randrange(8)
        if choice == 0:
            del parent[index]
        elif choice == 1 and type(parent) is dict:
            parent[rng.choice([e for e in _EDGES if type(e) in (str, int)])] = copy.deepcopy(old)
        elif choice == 1:
            parent.insert(rng.randrange(len(parent) + 1), copy.deepcopy(old))
        elif choice == 2 and type(old) is bytes:
            parent[index] = self._mutate_bytes(old, max_size)
        elif choice == 2 and type(old) is int:
            parent[index] = min(max(old + rng.choice((-1, 1)), -1), 2**64 - 1)
        else:
            similar = [edge for edge in _EDGES if type(edge) is type(old)]
            field = self._alike[self._field(parent, index)]
            pool = rng.choice((_EDGES, similar, similar, field, field, self._known[type(old)]))
            parent[index] = rng.choice(pool or _EDGES)
        return (data[: self._preamble] + msgpack.packb(tree))[:max_size]

    def _tree(self, data: bytes) -> Any:
        try:
            tree = msgpack.unpackb(data[self._preamble :], strict_map_key=False)
            msgpack.packb(tree)
            copy.deepcopy(tree)
        except (ValueError, TypeError, RecursionError, msgpack.UnpackException):
            return None
        return tree

    @staticmethod
    def _field(parent: Any, index: Any) -> object:
        if type(parent) is dict:
            return index
        return (parent[0], index) if type(parent[0]) is str else type(parent[index])

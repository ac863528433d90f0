"""The targets of `bench.fuzz`. They are imported late, so that the fuzzer can instrument zswarm."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass

TARGETS = {  # and the module of each
    **dict.fromkeys(("messages", "greetings", "addresses", "values", "schemas"), "wire"),
    **dict.fromkeys(("frames", "relay", "shared"), "network"),
    **dict.fromkeys(("layouts", "chunks", "differences", "codecs", "sparse"), "tensors"),
    **dict.fromkeys(("keys", "certificates"), "members"),
    "peer": "machines",
    **dict.fromkeys(("progress", "metadata", "configs", "contributions"), "training"),
    "weights": "weights",
    **dict.fromkeys(("reports", "statuses", "histories"), "dashboard"),
}


@dataclass(frozen=True)
class Target:
    """`run` returns whether its input was accepted, and raises only for a finding."""

    run: Callable[[bytes], bool]
    seeds: Callable[[], list[bytes]]  # valid inputs
    preamble: int = 0  # bytes before the msgpack tree of an input


def load(name: str) -> Target:
    return getattr(importlib.import_module(f"{__name__}.{TARGETS[name]}"), name.upper())

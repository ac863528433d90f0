"""What the parts of a `Replica` use of it, stated here so that they need not import their owner."""

from __future__ import annotations

import threading
from typing import Protocol

import torch
from torch import Tensor

from zswarm.wire.training import History


class ReplicaInterface(Protocol):
    """`Replica` describes each member."""

    optimizer: torch.optim.Optimizer
    parameters: list[Tensor]
    set_aside: list[Tensor] | None
    lock: threading.RLock
    history: History
    edits: int
    unverified: str | None

    def weights(self) -> list[Tensor]: ...

    def watch_weights(self) -> None: ...

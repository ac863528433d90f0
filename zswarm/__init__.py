"""Train one PyTorch model on machines that are scattered, unequal and unreliable."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from zswarm._version import __version__
from zswarm.errors import (
    AuthError,
    ConfigError,
    JoinError,
    NoDonorError,
    NoGroupError,
    NonFiniteError,
    OutcomeUnknownError,
    RemoteError,
    RoundError,
    RoundTimeout,
    SchemaMismatchError,
    ZswarmError,
    ZswarmTimeout,
)
from zswarm.results import GroupRules, RoundResult, StepResult

if TYPE_CHECKING:
    from zswarm.averager import Averager
    from zswarm.export import Follower, Keeper, PulledWeights, pull_weights
    from zswarm.optim import DataLoader, DiLoCo, Optimizer, SparseLoCo
    from zswarm.runtime.state_transfer.source import LoadedState
    from zswarm.swarm import PeerInfo, Swarm
    from zswarm.tensors.codecs import Codec
    from zswarm.wire.member import Mode

# Loaded on first use, so that `import zswarm` needs neither torch nor ZeroMQ.
_LAZY = {
    "Averager": "zswarm.averager",
    "Codec": "zswarm.tensors.codecs",
    "DataLoader": "zswarm.optim",
    "DiLoCo": "zswarm.optim",
    "SparseLoCo": "zswarm.optim",
    "Follower": "zswarm.export",
    "Keeper": "zswarm.export",
    "LoadedState": "zswarm.runtime.state_transfer.source",
    "Mode": "zswarm.wire.member",
    "Optimizer": "zswarm.optim",
    "PeerInfo": "zswarm.swarm",
    "PulledWeights": "zswarm.export",
    "Swarm": "zswarm.swarm",
    "pull_weights": "zswarm.export",
}

__all__ = [
    "AuthError",
    "Averager",
    "Codec",
    "ConfigError",
    "DataLoader",
    "DiLoCo",
    "Follower",
    "GroupRules",
    "JoinError",
    "Keeper",
    "LoadedState",
    "Mode",
    "NoDonorError",
    "NoGroupError",
    "NonFiniteError",
    "Optimizer",
    "OutcomeUnknownError",
    "PeerInfo",
    "PulledWeights",
    "RemoteError",
    "RoundError",
    "RoundResult",
    "RoundTimeout",
    "SchemaMismatchError",
    "SparseLoCo",
    "StepResult",
    "Swarm",
    "ZswarmError",
    "ZswarmTimeout",
    "__version__",
    "pull_weights",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'zswarm' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

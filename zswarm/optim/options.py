"""The arguments that both optimizers take, and their checks."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.tensors.compression import Compression
from zswarm.wire import limits
from zswarm.wire.training import MAX_TALLY

MAX_RUN_ID = 128
MAX_BATCH = 2**48
FOLLOWER_SHARE = 0.03


def run_id(value: Any) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_RUN_ID and value.isprintable()):
        raise arguments.refuse("run_id", f"1 to {MAX_RUN_ID} printable characters", value)
    return value


def batch_size(argument: str, value: Any, lowest: int = 1) -> int:
    if hasattr(value, "numel") and value.numel() == 1:
        value = value.item()  # such as attention_mask.sum()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return arguments.whole(argument, value, lowest, MAX_BATCH)


def max_steps(value: Any) -> int | None:
    return None if value is None else arguments.whole("max_steps", value, 1, MAX_TALLY)


def timeout(value: Any) -> float | None:
    if arguments.timeout("timeout", value) == 0:
        raise arguments.refuse("timeout", "None or above 0", value)
    return arguments.timeout("timeout", value)


@dataclass
class Options:
    """See `Optimizer` for their meaning. Making one raises ConfigError for a wrong value."""

    run_id: str
    min_group_size: int
    max_group_size: int
    timeout: float | None
    patience: float | None
    compression: Compression
    reduction: str
    allow_state_sharing: bool
    check_frozen: bool
    allow_foreign_checkpoints: bool
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    max_steps: int | None = None
    max_norm_ratio: float | None = None
    batch_size_per_step: int | None = None  # the optimizer's setter checks it
    follower_share: float = FOLLOWER_SHARE  # and this

    def __post_init__(self) -> None:
        run_id(self.run_id)
        least, most = self.min_group_size, self.max_group_size
        self.min_group_size = arguments.whole("min_group_size", least, 1, limits.MAX_MEMBERS)
        # Newcomers and auxiliary peers come on top of a planned group.
        self.max_group_size = arguments.whole("max_group_size", most, 2, limits.MAX_GROUP // 2)
        self.timeout = timeout(self.timeout)
        self.max_steps = max_steps(self.max_steps)
        self.max_norm_ratio = arguments.max_norm_ratio(self.max_norm_ratio)
        if self.patience is not None:
            self.patience = arguments.amount("patience", self.patience, highest=1e6)
        arguments.flag("allow_state_sharing", self.allow_state_sharing)
        arguments.flag("check_frozen", self.check_frozen)
        arguments.flag("allow_foreign_checkpoints", self.allow_foreign_checkpoints)
        folder, every = self.checkpoint_dir, self.checkpoint_every
        if folder is not None and not (isinstance(folder, str | os.PathLike) and folder):
            raise arguments.refuse("checkpoint_dir", "None or the path of a folder", folder)
        if every is not None:
            self.checkpoint_every = arguments.whole("checkpoint_every", every, 1, 2**59)
            if folder is None:
                raise ConfigError("checkpoint_every needs a checkpoint_dir to save in")

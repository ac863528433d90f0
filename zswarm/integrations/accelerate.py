"""Does for a `zswarm.DataLoader` what accelerate's prepare() does for torch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device

from zswarm import arguments
from zswarm.optim import DataLoader


def prepare_loader(accelerator: Accelerator, loader: DataLoader) -> Iterator[Any]:
    """Yield the loader's batches on the accelerator's device, in whole accumulations.

    The loader gives each rank its own samples by itself, and ends with the run.

    Args:
        accelerator: Gives the device and `gradient_accumulation_steps`.
        loader: A `zswarm.DataLoader`, on the zswarm optimizer or on accelerate's wrapper of it.

    Raises:
        ConfigError: It is another kind of loader.
    """
    if not isinstance(loader, DataLoader):
        raise arguments.refuse("loader", "a zswarm.DataLoader", loader)
    loader.lookahead, loader.batches_per_step = 0, accelerator.gradient_accumulation_steps
    if not accelerator.device_placement:
        return iter(loader)
    early = accelerator.non_blocking
    return (send_to_device(batch, accelerator.device, non_blocking=early) for batch in loader)

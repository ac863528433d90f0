"""Reduces state to what both the wire and torch.load(weights_only=True) accept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from zswarm.optim.state.tensor_views import local

# Stands for functions and other objects, which each peer's own script supplies.
OPAQUE = "<zswarm: not saved>"


def plain(value: Any) -> Any:
    """Numbers, text, tensors and containers of them. The tensors are not copied."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return local(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    return OPAQUE


def restore(saved: Any, own: Any, copy: bool = True) -> Any:
    """Undo plain(), taking what it dropped from `own`. Without `copy`, tensors pass as is."""
    if isinstance(saved, str) and saved == OPAQUE:
        return own
    if isinstance(saved, Tensor):
        if not copy or not isinstance(own, Tensor):
            return saved.clone() if copy else saved
        mine = local(own)
        same = mine.data_ptr() == saved.data_ptr() and mine.shape == saved.shape
        return mine if same else saved.to(mine.device, copy=True)
    if isinstance(saved, Mapping):
        known = own if isinstance(own, Mapping) else {}
        items = {key: restore(item, known.get(key), copy) for key, item in saved.items()}
        return Counter(items) if isinstance(own, Counter) else items
    if isinstance(saved, list | tuple):
        fits = isinstance(own, list | tuple) and len(own) == len(saved)
        return type(saved)(restore(v, own[i] if fits else None, copy) for i, v in enumerate(saved))
    return saved

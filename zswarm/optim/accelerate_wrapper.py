"""Makes accelerate's optimizer wrapper pass on the settings of a zswarm optimizer.

The wrapper forwards only torch's own attributes, and keeps whatever else is assigned to it. It does
not make itself known to the optimizer inside, so its class is the only place to mend that.
"""

from __future__ import annotations

import sys
from typing import Any

SETTINGS = (
    "batch_size_per_step",
    "scheduler",
    "allow_state_sharing",
    "max_steps",
    "follower_share",
)


def forward_settings(kind: type) -> None:
    """From now on, wrappers of an optimizer of `kind` forward them. It imports nothing."""
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    for name in SETTINGS:
        if wrapper is not None and not hasattr(wrapper, name):
            setattr(wrapper, name, _Forwarded(name, kind))


class _Forwarded:
    """Around any other optimizer, it is an ordinary attribute of the wrapper."""

    def __init__(self, name: str, kind: type) -> None:
        self._name, self._kind = name, kind

    def _inner(self, wrapper: Any) -> Any:
        while wrapper is not None and not isinstance(wrapper, self._kind):
            wrapper = vars(wrapper).get("optimizer")  # a Trainer wraps again for each train()
        return wrapper

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self
        if (inner := self._inner(wrapper)) is not None:
            return getattr(inner, self._name)
        if self._name not in vars(wrapper):
            raise AttributeError(self._name)
        return vars(wrapper)[self._name]

    def __set__(self, wrapper: Any, value: Any) -> None:
        if (inner := self._inner(wrapper)) is not None:
            setattr(inner, self._name, value)
        else:
            vars(wrapper)[self._name] = value

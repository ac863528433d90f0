"""Checks of the public objects' arguments.

Each check takes the argument's name and its value. It returns the value as a plain Python type, or
raises a `ConfigError` that names the argument.
"""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

from zswarm.errors import ConfigError
from zswarm.text import printable
from zswarm.wire import limits

_LONGEST_WAIT = 1e9


def refuse(argument: str, wanted: str, value: object) -> ConfigError:
    """Build the error "`argument` must be `wanted`, not `value`"."""
    return ConfigError(f"{argument} must be {wanted}, not {printable(repr(value), 80)}")


def flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refuse(argument, "True or False", value)
    return value


def name(argument: str, value: object, *, empty: bool = False) -> str:
    """Text that is short enough to be sent as a prefix, key, topic or peer name."""
    if not isinstance(value, str) or not (empty or value) or len(value) > limits.MAX_NAME:
        raise refuse(argument, f"text of {1 - empty} to {limits.MAX_NAME} characters", value)
    if not value.isascii() and value.encode(errors="ignore").decode() != value:
        raise refuse(argument, "valid Unicode", value)
    return value


def whole(argument: str, value: Any, lowest: int, highest: int) -> int:
    """An integer within the bounds, both included. A bool is refused."""
    try:
        if not isinstance(value, bool) and lowest <= operator.index(value) <= highest:
            return operator.index(value)
    except TypeError:
        pass
    raise refuse(argument, f"a whole number from {lowest} to {highest}", value)


def amount(argument: str, value: Any, *, zero: bool = True, highest: float = 1e300) -> float:
    """A finite number that is not negative. A tensor or array of one value will do."""
    number = value
    if type(value) is not float and getattr(value, "shape", None) in ((), (1,)):
        number = value.item()
    kind = type(number)
    real = kind is float or (kind is not bool and isinstance(number, numbers.Real))
    if not real or not 0 <= number <= highest or (number == 0 and not zero):
        limit = "" if highest == 1e300 else f" and at most {highest:g}"
        raise refuse(
            argument, f"a finite number {'of 0 or more' if zero else 'above 0'}{limit}", value
        )
    return float(number)


def max_norm_ratio(value: object) -> float | None:
    if value is not None and amount("max_norm_ratio", value) <= 1:
        raise refuse("max_norm_ratio", "None or above 1, such as 10", value)
    return None if value is None else amount("max_norm_ratio", value)


def seconds(argument: str, value: object, *, zero: bool = True) -> float:
    return amount(argument, value, zero=zero, highest=_LONGEST_WAIT)


def timeout(argument: str, value: object) -> float | None:
    """Seconds, or None for no limit. Infinity becomes a very long time."""
    if value is None:
        return None
    return (
        _LONGEST_WAIT
        if isinstance(value, float) and value == math.inf
        else seconds(argument, value)
    )

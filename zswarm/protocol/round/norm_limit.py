"""Decides which contributions to a round are far too large, from the norms that members declare.

The host applies this to the plan, where those get weight 0. So all members have one answer before
any data moves, and a member that is left out sends nothing and still gets the result.

Each contributor is compared with the median of the others:

| contributors | compared with |
|---|---|
| three or more | the others |
| two | the other, or the usual norm of earlier rounds if that is larger |
| one, beside members without weight | the usual norm |
| one, alone | nothing |

A mean of fewer samples is noisier. So for a contributor with a quarter of another's weight, that
one's norm counts double.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from zswarm.wire.base import MAX_AMOUNT
from zswarm.wire.rounds import DeclaredNorm

MAJORITY = 3  # the fewest contributors among whom one can be outvoted


class _Reference(NamedTuple):
    norm: float
    weight: float


def too_large(members: Mapping[str, tuple[float, DeclaredNorm | None]]) -> dict[str, float]:
    """Those to leave out, each with its ratio. `members`: the weight and the norm of each.

    A member without a norm, or with a norm of 0, is neither judged nor compared with.
    """
    declared = [norm for _, norm in members.values() if norm is not None]
    if not declared or len(members) < 2:
        return {}
    # Medians, so that no minority can tighten the limit.
    limit = statistics.median_high(each.max_ratio for each in declared)
    judged = {
        peer: _Reference(norm.value, weight)
        for peer, (weight, norm) in members.items()
        if norm is not None and norm.value and weight
    }
    known = sorted(_Reference(d.usual, d.usual_weight) for d in declared if d.usual)
    usual = [known[len(known) // 2]] if known and len(judged) < MAJORITY else []
    found = {}
    for peer, own in judged.items():
        references = [other for name, other in judged.items() if name != peer] + usual
        allowed = [r.norm * math.sqrt(max(r.weight / own.weight, 1.0)) for r in references]
        if allowed and (ratio := own.norm / statistics.median_high(allowed)) > limit:
            found[peer] = min(ratio, MAX_AMOUNT)
    return found

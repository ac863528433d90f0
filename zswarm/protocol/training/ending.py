"""Decides whether a run has ended, and moves its end for a script that asks for another.

A round marks the history as finished when it reaches the largest `max_steps` among its members,
or completes the ledger. So all who apply that round agree, whatever their own settings.
"""

from __future__ import annotations

from zswarm.protocol.training import roster
from zswarm.protocol.training.data import ledger
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import DataPlan, History


def has_ended(history: History, max_steps: int, plan: DataPlan | None) -> bool:
    """For a peer with these settings. Where it has none, the history's own end holds."""
    known = history.ledger
    by_data = history.finished and ledger.is_complete(known)
    by_steps = history.step >= max_steps if max_steps else history.finished and not by_data
    if plan is not None and known is not None and (known.plan != plan or not history.finished):
        by_data = ledger.same_order(known.plan, plan) and ledger.covers(known, plan)
    return by_steps or by_data


def other_max_steps(own: int, others: Peers) -> str | None:
    """A peer with another `max_steps`, to which a newcomer must yield."""
    active = {name: others[name] for name in roster.trainers(others)}
    sides: dict[int, list[str]] = {}
    for name, peer in active.items():
        if peer.max_steps and not peer.tip.finished:
            sides.setdefault(peer.max_steps, []).append(name)

    def strength(steps: int) -> tuple[bool, int, int]:
        names = sides[steps]
        return any(active[n].established for n in names), len(names) + (steps == own), steps

    sides.setdefault(own, [])
    strongest = max(sides, key=strength)
    return None if strongest == own else min(sides[strongest])

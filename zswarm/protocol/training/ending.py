"""Decides whether a run has ended, and moves its end for a script that asks for another.

A round marks the history as finished when it reaches the largest `max_steps` among its members.
So all who apply that round agree, whatever their own settings.
"""

from __future__ import annotations

from zswarm.protocol.training import roster
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import History


def has_ended(history: History, max_steps: int) -> bool:
    """For a peer with these settings. One that has no `max_steps`, or 0, goes by the history."""
    return history.step >= max_steps if max_steps else history.finished


def other_max_steps(own: int, others: Peers) -> str | None:
    """A peer with another `max_steps`, to which a peer that has yet to train must yield."""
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

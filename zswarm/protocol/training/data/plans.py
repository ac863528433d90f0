"""Decides what happens when this peer's loader has other data than the run.

| the run's plan is in | this peer differs in | outcome |
|---|---|---|
| the ledger, and a peer that trains | anything | refused |
| the ledger only | its epochs | the history is amended, and the position stays |
| a ledger that another run wrote | its data | the history is amended, and the data begins anew |
| the run's own ledger | its data | refused |
| no ledger yet | anything | the side that has begun, or else the larger one, stays |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import astuple

from zswarm.protocol.training import roster
from zswarm.protocol.training.data.ledger import same_order
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import DataPlan, History, Leases


class Rival(NamedTuple):
    """A plan that this peer must yield to, and a peer that has it. None if only the ledger has."""

    plan: DataPlan
    peer: str | None


def find_rival(own: Leases, tip: History, others: Peers) -> Rival | None:
    ledger = tip.ledger
    if ledger is not None and ledger.plan == own.plan:
        return None
    sides: dict[DataPlan, dict[str, Leases]] = {own.plan: {"": own}}
    for name in roster.trainers(others):
        if (leases := others[name].leases) is not None and not others[name].tip.finished:
            sides.setdefault(leases.plan, {})[name] = leases
    if ledger is not None:
        if ledger.plan in sides:
            return Rival(ledger.plan, min(sides[ledger.plan]))
        may_change = ledger.inherited or same_order(ledger.plan, own.plan)
        return None if may_change else Rival(ledger.plan, None)

    def strength(plan: DataPlan) -> tuple[object, ...]:
        begun = any(each != Leases(plan) for each in sides[plan].values())
        return begun, len(sides[plan]), astuple(plan)

    strongest = max(sides, key=strength)
    return None if strongest == own.plan else Rival(strongest, min(sides[strongest]))


def difference(here: DataPlan, there: DataPlan) -> str:
    if here.length != there.length:
        return f"the dataset's length is {here.length} here, {there.length} there"
    if here.shuffle != there.shuffle:
        return f"shuffle is {here.shuffle} here, {there.shuffle} there"
    if here.seed != there.seed:
        return f"the loader's seed is {here.seed} here, {there.seed} there"
    ours, theirs = (f"{p.total / p.length:.10g}" if p.total else "None" for p in (here, there))
    return f"epochs is {ours} here, {theirs} there"


def explain_rival(
    run_id: str, me: str, own: DataPlan, rival: Rival, label: Callable[[str], str]
) -> str:
    holder = "its history" if rival.peer is None else label(rival.peer)
    return (
        f"the data of {label(me)} (this peer) does not fit the run '{run_id}' as {holder} has it: "
        f"{difference(own, rival.plan)}.\n"
        "Give all peers the whole dataset and the same epochs, shuffle and seed. To train on other "
        "data, load a checkpoint under a new run_id."
    )

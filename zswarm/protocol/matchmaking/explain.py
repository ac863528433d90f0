"""Explains why a step has no group, peer by peer, and detects the cases that cannot get one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from zswarm.protocol.matchmaking.grouping import NO_REDUCER, OPENING_LINKS
from zswarm.protocol.view import View
from zswarm.text import printable
from zswarm.wire.rounds import GroupRequest, Waiting

OTHER_MODEL = "different model"
UNREACHABLE = "alive, but cannot be reached from this peer"
_ROWS = 24
_RECENT = 600.0  # seconds for which a lost peer is worth a line


@dataclass(slots=True)
class Explanation:
    headline: str
    rows: list[tuple[str, str, str]]  # peer, its label, what it is doing
    remedy: str

    def __str__(self) -> str:
        shown = self.rows[:_ROWS]
        width = max((len(label) for _, label, _ in shown), default=0)
        lines = [self.headline, *(f"  {label:<{width}}  {text}" for _, label, text in shown)]
        if len(self.rows) > _ROWS:
            lines.append(f"  and {len(self.rows) - _ROWS} more")
        return "\n".join([*lines, self.remedy]).rstrip()


def outvoted(view: View, prefix: str, request: GroupRequest, patient: bool) -> bool:
    """Whether our schema is in the minority, so that our step should fail.

    If two schemas have equally many peers and neither has enough for a group, both fail. They do
    not while `patient`, if some peer may yet create the averager that breaks the tie.
    """
    offers = view.offers.get(prefix, {})
    sizes = Counter(offer.schema for offer in offers.values())
    anyone, ours = sizes.pop("", 0), sizes.pop(request.schema, 0)
    if not request.schema or not sizes:
        return False
    largest = max(sizes.values())
    if largest != ours:
        return largest > ours
    undecided = any(m.role == "peer" and peer not in offers for peer, m in view.live.items())
    return (ours == 1 < request.minimum or ours + anyone < request.minimum) and not (
        patient and undecided
    )


def explain(
    view: View,
    prefix: str,
    request: GroupRequest,
    host: str,
    waiting: Waiting | None,
    waited: float,
    now: float,
) -> Explanation:
    """The text of a `NoGroupError`, from our view and the host's last `Waiting`."""
    offers = view.offers.get(prefix, {})
    notes = dict(waiting.notes) if waiting is not None else {}
    me = view.me.id
    host_is_silent = waiting is None and host != me
    rows = [(me, f"{view.label(me)} (this peer)", printable(notes.get(me, "ready")))]
    others = sorted(view.live, key=lambda peer: (peer not in offers, view.label(peer)))
    for peer in others:
        member, offer = view.live[peer], offers.get(peer)
        if peer == me or (offer is None and member.role != "peer"):
            continue
        if request.expect is not None and peer not in request.expect and peer not in notes:
            continue
        if offer is None:
            text = notes.get(peer) or "alive, but has no averager with this prefix"
            if member.offers and peer not in notes:
                text += f"; it has {member.offers[0].prefix!r}"
        elif request.schema and offer.schema not in ("", request.schema):
            text = OTHER_MODEL
        elif peer in view.unreachable:
            text = UNREACHABLE
        elif peer == host and host_is_silent:
            text = "gathers the group, but has not answered"
        elif host == me and member.address is None and not (view.me.address or view.me.punches):
            text = "a client"
        elif host_is_silent:
            text = "alive"  # only the host knows who has called step()
        else:
            text = notes.get(peer, "alive, but has not called step()")
        rows.append((peer, view.label(peer), printable(text)))
    for peer, dead in sorted(view.dead.items(), key=lambda entry: -entry[1].at):
        if now - dead.at < _RECENT and any(o.prefix == prefix for o in dead.member.offers):
            text = f"gone for {now - dead.at:.0f} s: {printable(dead.death.reason)}"
            rows.append((peer, view.label(peer), text))

    reason = printable(waiting.reason) if waiting else f"no answer yet from {view.label(host)}"
    if lacks_reducer(view, prefix) or reason == NO_REDUCER:
        reason = NO_REDUCER
        remedy = f"Let one peer listen, or run `zswarm node --aux {printable(prefix)}` for them."
    elif reason == OPENING_LINKS:
        remedy = "That ends by itself within seconds, with the links or through a relay."
    elif len(view.live) == 1:
        remedy = "No other peer is in this swarm. Start them with this one among initial_peers."
    elif any(text == OTHER_MODEL for _, _, text in rows):
        remedy = "Give all peers the same tensors and compression, or each model its own prefix."
    elif any(text == UNREACHABLE for _, _, text in rows):
        remedy = "Check the route and the firewalls between the two machines."
    elif host_is_silent:
        remedy = "Raise timeout: a peer that stays silent for peer_timeout is passed over."
    else:
        remedy = "Lower min_group_size, or raise timeout if the others are only slow."
    return Explanation(f"no group for {prefix!r} after {waited:.3g} s: {reason}.", rows, remedy)


def lacks_reducer(view: View, prefix: str) -> bool:
    """Whether there are several averagers, all of them on clients that open no direct links."""
    offers = view.offers.get(prefix, {})
    return len(offers) > 1 and all(
        peer in view.clients and not view.clients[peer].punches for peer in offers
    )

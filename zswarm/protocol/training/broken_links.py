"""Decides which of two live peers stays out of rounds while the link between them is broken.

No round can hold both. Every peer publishes whom it cannot reach, and applies the same rule to the
same records, so each can tell by itself whether it is the one to stay out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import Phase

_IN_NO_ROUND = (Phase.ABSENT, Phase.STUCK, Phase.KEEPING)


def yields_to(me: str, in_rounds: bool, unreachable: Collection[str], others: Peers) -> list[str]:
    """The peers that stay in rounds although this one cannot reach them. Empty if it may stay.

    Peers that are in rounds keep their place, so the choice does not flip while the link is down.
    Then those with the fewest broken links stay, and then those with the lowest id.
    """
    rivals = {name: peer for name, peer in others.items() if peer.phase not in _IN_NO_ROUND}
    broken: dict[str, set[str]] = defaultdict(set)
    for name, targets in [(me, unreachable), *((n, p.unreachable) for n, p in rivals.items())]:
        for target in targets:
            if target != name and (target == me or target in rivals):
                broken[name].add(target)
                broken[target].add(name)
    if me not in broken:
        return []

    def precedence(name: str) -> tuple[bool, int, str]:
        if name == me:
            return not in_rounds, len(broken[name]), name
        return rivals[name].phase in (Phase.CUT_OFF, Phase.CATCHING_UP), len(broken[name]), name

    staying: set[str] = set()
    for name in sorted(broken, key=precedence):
        if broken[name].isdisjoint(staying):
            staying.add(name)
    return sorted(broken[me] & staying)

"""Splits more peers than a group holds into a tree of groups, which reduce in stages.

Peers are leaves of a binary trie over the hashes of their ids. A group is the largest subtree
that fits. Each sends one delegate to the next stage, until one group is left: its round is the
decision, and the result goes back down. Two peer lists that differ by a peer give plans that differ
only on that peer's path, so nobody has to agree on the list first.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from zswarm.protocol.digest import fingerprint
from zswarm.wire import limits

TOP = ""  # the name of the deciding group

_CLIENT, _JOINER = 2, 1

Members = Mapping[str, int]  # each peer's reluctance to be the delegate


def reluctance(client: bool, catching_up: bool) -> int:
    """A client may need a relay in the next stage, and a joiner is the likeliest to miss it."""
    return _CLIENT * client + _JOINER * catching_up


def delegate(members: Members) -> str:
    """The member that carries its group's mean to the next stage."""
    return min(members, key=lambda peer: (members[peer], peer))


def _split(units: dict[str, Members], size: int, node: str = TOP) -> dict[str, Members]:
    """Merge units, named by their paths in the trie, into groups. Each unit sends one peer."""
    if len(units) > size:
        halves = [{p: unit for p, unit in units.items() if p[len(node)] == bit} for bit in "01"]
        # A group of clients may have no reducer, so it stays with its neighbours while it can.
        served = all(
            any(r < _CLIENT for unit in half.values() for r in unit.values())
            for half in halves
            if half
        )
        if served or len(units) > limits.MAX_GROUP // 2:
            return {**_split(halves[0], size, node + "0"), **_split(halves[1], size, node + "1")}
    group = {(peer := delegate(unit)): unit[peer] for unit in units.values()}
    return {node: group} if group else {}


class TreePlan:
    """`stages` lists the groups of each stage by name, from the first stage to `TOP`."""

    def __init__(self, peers: Members, group_size: int) -> None:
        units: dict[str, Members] = {_path(peer): {peer: r} for peer, r in peers.items()}
        self.stages = [_split(units, group_size)]
        while TOP not in self.stages[-1]:
            self.stages.append(_split(self.stages[-1], group_size))

    def route(self, peer: str) -> list[tuple[str, Members]]:
        """The name and the members of each group that `peer` is in, from the first stage up."""
        path, found = _path(peer), []
        for groups in self.stages:
            name = next(path[:depth] for depth in range(len(path) + 1) if path[:depth] in groups)
            found.append((name, groups[name]))
            if delegate(groups[name]) != peer:
                break
        return found


@functools.lru_cache(maxsize=4096)
def _path(peer: str) -> str:
    return format(fingerprint(peer), "056b")

"""How more peers than a group holds reduce in stages.

Peers are leaves of a binary trie over the hashes of their ids. A group is the largest subtree
that fits. Each sends one delegate to the next stage, until one group is left: its round is the
decision, and the result goes back down. Two rosters that differ by a peer give plans that differ
only on that peer's path, so nobody has to agree on the roster first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from zswarm.protocol.digest import fingerprint


def _path(peer: str) -> str:
    return format(fingerprint(peer), "056b")


def _splits(units: Collection[str], size: int, node: str = "") -> set[str]:
    """The nodes of the trie that hold more than `size` units."""
    if len(units) <= size:
        return set()
    found = {node}
    for bit in "01":
        found |= _splits([unit for unit in units if unit[len(node)] == bit], size, node + bit)
    return found


def _leaf(splits: set[str], path: str) -> str:
    depth = 0
    while path[:depth] in splits:
        depth += 1
    return path[:depth]


def delegate(members: Iterable[str], followers: Collection[str]) -> str:
    """Who speaks for a group. A follower comes last, as it is the likeliest to miss the round."""
    return min(members, key=lambda peer: (peer in followers, peer))


class Plan:
    def __init__(self, roster: Iterable[str], group_size: int) -> None:
        units = {_path(peer) for peer in roster}
        self._splits = [_splits(units, group_size)]
        while self._splits[-1]:
            units = {_leaf(self._splits[-1], unit) for unit in units}
            self._splits.append(_splits(units, group_size))

    @property
    def stages(self) -> int:
        return len(self._splits)

    def cell(self, stage: int, peer: str) -> str:
        """The name of the group that carries a peer's contribution at this stage."""
        splits = self._splits[stage]
        return _leaf(splits, _path(peer)) if splits else ""

    def members(
        self, stage: int, me: str, present: Iterable[str], followers: Collection[str]
    ) -> set[str]:
        """Whom `me` meets at this stage, itself included."""
        cell = self.cell(stage, me)
        below = {peer for peer in present if self.cell(stage, peer) == cell}
        if stage == 0:
            return below | {me}
        groups: dict[str, list[str]] = {}
        for peer in below:
            groups.setdefault(self.cell(stage - 1, peer), []).append(peer)
        groups[self.cell(stage - 1, me)] = [me]
        return {delegate(group, followers) for group in groups.values()}

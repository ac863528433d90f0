"""The rule by which members that stay connected end a round the same way.

A member is *ready* once it knows that every member holds the whole result. Until then it may
abort whenever it likes. From then on it aborts only when told to, and never by a member that it
has *dropped* as dead or silent. Both readiness and drops are final.

A member commits when everyone within its reach is ready, where reach follows "has not dropped"
from member to member. Nobody in that set aborts on its own, and nobody in it listens to anyone
outside, so nobody in it ever aborts. Two members that never drop each other are in each other's
reach, and so cannot disagree.

The rule names no leader and needs no ballots. The leader only saves messages while all is well;
after a failure, every survivor sends what it knows to all others.
"""

from __future__ import annotations

from zswarm.wire.base import Malformed
from zswarm.wire.rounds import Table


class Commit:
    def __init__(self, size: int, me: int) -> None:
        self._size = size
        self._me = me
        self._dropped: dict[int, frozenset[int]] = {}  # for each member known to be ready

    @property
    def ready(self) -> bool:
        return self._me in self._dropped

    @property
    def troubled(self) -> bool:
        return any(self._dropped.values())

    @property
    def unanimous(self) -> bool:
        return len(self._dropped) == self._size

    @property
    def alone(self) -> bool:
        return len(self._dropped[self._me]) == self._size - 1

    def table(self) -> Table:
        return tuple((rank, tuple(sorted(gone))) for rank, gone in self._dropped.items())

    def become_ready(self) -> None:
        self._dropped.setdefault(self._me, frozenset())

    def drop(self, rank: int) -> None:
        self._dropped[self._me] |= {rank}

    def listens_to(self, rank: int) -> bool:
        return rank not in self._dropped.get(self._me, ())

    def heeds_abort(self, rank: int) -> bool:
        """The fence. Others may already have committed on our word that we dropped this member."""
        return self.listens_to(rank)

    def merge(self, table: Table) -> None:
        if any(rank >= self._size or max(gone, default=0) >= self._size for rank, gone in table):
            raise Malformed("a commit table with ranks that do not exist")
        for rank, gone in table:
            if rank != self._me:
                self._dropped[rank] = self._dropped.get(rank, frozenset()).union(gone)

    def decided(self) -> bool:
        if self.unanimous:
            return True
        if not self.troubled:
            return False
        reach, pending = {self._me}, [self._me]
        while pending:
            dropped = self._dropped.get(pending.pop())
            if dropped is None:
                return False
            fresh = [s for s in range(self._size) if s not in reach and s not in dropped]
            reach.update(fresh)
            pending += fresh
        return True

"""The commit rule, by which members that stay connected end a round the same way.

A member is *ready* once it knows that every member holds the whole result. Until then it may abort
for any reason. From then on it never aborts by itself, but only on another member's `Abort`.

A ready member does not wait for ever for one that is dead or silent. It *drops* that member, and
ignores any `Abort` from it afterwards. Readiness and drops are never taken back. Members tell each
other both, in a table.

To decide, a member starts from itself, adds every member that it has not dropped, then every member
that those have not dropped, and so on. It commits once all of this set are ready. That is safe:
nobody in the set aborts by itself, and nobody in it accepts an `Abort` from outside, so nobody in
it ever aborts. Two members that never drop each other are in each other's set, so they cannot
disagree.

The rule names no leader, so it needs no election. The leader only saves messages while all is well.
"""

from __future__ import annotations

from zswarm.wire.base import Malformed
from zswarm.wire.rounds import Table


class Commit:
    """One member's table: who is known to be ready, and whom each of those has dropped."""

    def __init__(self, size: int, me: int) -> None:
        self._size = size
        self._me = me
        self._dropped: dict[int, frozenset[int]] = {}  # for each member known to be ready

    @property
    def ready(self) -> bool:
        return self._me in self._dropped

    @property
    def troubled(self) -> bool:
        """Whether any member is known to have dropped another."""
        return any(self._dropped.values())

    @property
    def unanimous(self) -> bool:
        """Whether all members are known to be ready."""
        return len(self._dropped) == self._size

    @property
    def alone(self) -> bool:
        """Whether we have dropped all others."""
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
        """Not from a dropped member: others may have committed because we said we dropped it."""
        return self.listens_to(rank)

    def merge(self, table: Table) -> None:
        """Add another member's table. Only we speak for ourselves, so our own row is skipped."""
        if any(rank >= self._size or max(gone, default=0) >= self._size for rank, gone in table):
            raise Malformed("a commit table with ranks that do not exist")
        for rank, gone in table:
            if rank != self._me:
                self._dropped[rank] = self._dropped.get(rank, frozenset()).union(gone)

    def decided(self) -> bool:
        """Whether we may commit."""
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

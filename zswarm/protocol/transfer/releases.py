"""Tracks the leases that a joiner has released, until their last chunks have arrived."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from zswarm.protocol.machine import Context
from zswarm.wire.link import Lane
from zswarm.wire.transfer import Release


@dataclass(slots=True)
class Drain:
    """Chunks that were on their way at the release. Queued bytes cannot be recalled."""

    download: int
    owed: int
    expires: float


class Releases:
    """A donor with chunks still on their way is asked for no more, or retries would pile up."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.drains: dict[tuple[str, int], Drain] = {}  # by donor and ticket
        self._recent: deque[tuple[str, int]] = deque(maxlen=64)
        # By prefix and donor: the ticket under which that donor counts this peer as a follower.
        self._followed: dict[tuple[str, str], int] = {}

    def release(self, peer: str, ticket: int, download: int = 0, owed: int = 0) -> None:
        ctx = self.ctx
        if peer in ctx.view.live:
            self._recent.append((peer, ticket))
            if owed > 0:
                self.drains[peer, ticket] = Drain(download, owed, ctx.now + ctx.peer_timeout)
                ctx.wake(ctx.now + ctx.peer_timeout)
            self.send(peer, ticket)

    def send(self, peer: str, ticket: int) -> None:
        """Send the `Release` of a ticket, for the first time or again."""
        follows = any(at == peer and ticket == t for (_, at), t in self._followed.items())
        self.ctx.send(peer, Release(ticket, (peer, ticket) in self.drains, follows))

    def follow(self, prefix: str, peer: str, ticket: int) -> None:
        """Call it before `release`, which then tells the donor that this peer will be back."""
        self._followed[prefix, peer] = ticket

    def stop_following(self, prefix: str, but: Collection[str] = ()) -> None:
        for key in [key for key in self._followed if key[0] == prefix and key[1] not in but]:
            self.release(key[1], self._followed.pop(key))

    def draining(self, peer: str) -> bool:
        return any(donor == peer for donor, _ in self.drains)

    def late_chunk(self, peer: str, ticket: int) -> int | None:
        """The download that a chunk of a released lease belongs to, if one was still owed."""
        if (drain := self.drains.get((peer, ticket))) is None:
            return None
        drain.owed -= 1
        drain.expires = self.ctx.now + self.ctx.peer_timeout
        if not drain.owed:
            del self.drains[peer, ticket]
        return drain.download

    def tick(self) -> None:
        self.drains = {key: d for key, d in self.drains.items() if not self.ctx.due(d.expires)}

    def link_down(self, peer: str, lane: Lane) -> None:
        # Each release is repeated once. If that is lost too, the lease expires.
        for released in [entry for entry in self._recent if entry[0] == peer]:
            self._recent.remove(released)
            self.send(*released)
        if lane is Lane.BULK:
            self.drains = {key: drain for key, drain in self.drains.items() if key[0] != peer}

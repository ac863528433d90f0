"""The donor's side of state transfer: makes snapshots, and serves them to joiners under leases.

    preparing   A `Borrow` starts a lease, on a snapshot that is new or shared with other joiners.
                The snapshot is made -> granted.
    granted     `Pull` asks for chunks. It and `Renew` extend the lease by `peer_timeout`.
    ended       From either state: on `Release`, expiry, the joiner's death, a failed snapshot, or
                when sharing stops.

A snapshot lives exactly as long as some lease needs it, with one exception. A *follower* is a
joiner that will be back for later versions. While a prefix has any, its latest snapshot stays,
since the next is compared with it to find the differences. A follower counts until it takes that
back, dies, or has been away for `FOLLOWER_TTL`.

Followers may ask without end, so such a prefix can have a pause between two snapshots. Leases that
begin during the pause stay in `preparing`, and share the next snapshot.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.transfer.events import (
    ChunkRead,
    DropSnapshot,
    MakeSnapshot,
    ReadChunks,
    Share,
    SnapshotFailed,
    SnapshotMade,
    Unshare,
)
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.link import Connect, Lane
from zswarm.wire.transfer import (
    HASH_BYTES,
    MAX_LEASES,
    MAX_PULL_BYTES,
    Borrow,
    Decline,
    Drained,
    Grant,
    Holding,
    Inquire,
    Preparing,
    Pull,
    Release,
    Renew,
    StateChunk,
    Version,
    Why,
)

MAX_SNAPSHOTS = 2  # under lease, for each prefix
FOLLOWER_TTL = 900.0
LONGEST_PAUSE = 120.0
# Only the copy under the lock is timed. Making a whole snapshot, with its hashes and differences,
# takes about this many times as much CPU time, and so does sending one over TCP.
WORK_PER_COPY = 2.5


@dataclass(slots=True, eq=False)
class LeasedSnapshot:
    id: int
    prefix: str
    version: Version  # until it is made, the version at which it was asked for
    made: SnapshotMade | None = None
    begun: bool = False  # whether the driver has been told to make it


@dataclass(slots=True, eq=False)
class Lease:
    peer: str
    ticket: int
    snapshot: LeasedSnapshot
    wanted: Version  # the donor's version when the joiner asked
    expires: float


@dataclass(slots=True)
class SharedPrefix:
    """One prefix. Only its last snapshot can still be in the making."""

    share: Share
    snapshots: list[LeasedSnapshot] = field(default_factory=list)  # oldest first
    followers: dict[str, tuple[int, float]] = field(default_factory=dict)  # ticket and expiry
    made_at: float = 0.0  # when the latest snapshot was made
    locked_for: float = 0.0  # for how long that held up the state
    copies_sent: float = 0.0  # and the bytes sent since then, as a multiple of its size

    @property
    def latest(self) -> LeasedSnapshot | None:
        return next((snapshot for snapshot in reversed(self.snapshots) if snapshot.made), None)

    @property
    def kept(self) -> LeasedSnapshot | None:
        """The snapshot that stays for the followers."""
        return self.latest if self.followers else None


class Donor(StateMachine):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.prefixes: dict[str, SharedPrefix] = {}
        self.leases: dict[tuple[str, int], Lease] = {}  # by joiner and ticket
        # A Borrow that was overtaken by its own Release must not start a lease.
        self._ended: deque[tuple[str, int]] = deque(maxlen=1024)
        self._ids = itertools.count(1)
        self.messages = {
            Inquire: self._on_inquire,
            Borrow: self._on_borrow,
            Pull: self._on_pull,
            Renew: self._on_renew,
            Release: self._on_release,
        }
        self.commands = {
            Share: self._share,
            Unshare: self._unshare,
            SnapshotMade: self._made,
            SnapshotFailed: self._failed,
            ChunkRead: self._chunk_read,
        }

    def tick(self) -> None:
        for lease in [lease for lease in self.leases.values() if self.ctx.due(lease.expires)]:
            self.ctx.counters["state_leases_expired"] += 1
            self._end(lease, "ended")
        for shared in self.prefixes.values():
            away = [peer for peer, (_, at) in shared.followers.items() if self.ctx.due(at)]
            self._forget_followers(shared, away)
            self._begin_snapshot(shared)

    def peer_lost(self, peer: str, reason: str) -> None:
        for lease in [lease for lease in self.leases.values() if lease.peer == peer]:
            self._end(lease)
        for shared in self.prefixes.values():
            self._forget_followers(shared, shared.followers.keys() & {peer})

    def leave(self) -> None:
        for prefix in list(self.prefixes):
            self._unshare(Unshare(prefix))

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken."""
        leased = {lease.snapshot for lease in self.leases.values()}
        alive = {snapshot for shared in self.prefixes.values() for snapshot in shared.snapshots}
        kept = {shared.kept for shared in self.prefixes.values() if shared.kept}
        assert leased | kept == alive, "a snapshot that nobody needs, or a lease without its own"
        for shared in self.prefixes.values():
            assert len(leased.intersection(shared.snapshots)) <= MAX_SNAPSHOTS
            assert all(snapshot.made for snapshot in shared.snapshots[:-1])
            assert shared.share.sharing or not shared.snapshots

    def _share(self, share: Share) -> None:
        shared = self.prefixes.setdefault(share.prefix, SharedPrefix(share))
        shared.share = share
        if not share.sharing:
            self._end_all(shared, "private")

    def _unshare(self, command: Unshare) -> None:
        if shared := self.prefixes.get(command.prefix):
            self._end_all(shared, "absent")
            del self.prefixes[command.prefix]

    def _end_all(self, shared: SharedPrefix, why: Why) -> None:
        for lease in self._leases_on(shared.share.prefix):
            self._end(lease, why)
        self._forget_followers(shared, list(shared.followers))

    def _version_for(self, peer: str, asked: Inquire | Borrow) -> Version | None:
        """The version that this joiner can have. If none, it is told why."""
        share = shared.share if (shared := self.prefixes.get(asked.prefix)) else None
        if share is None:
            self.ctx.send(peer, Decline(asked.ticket, "absent"))
        elif share.version is None:
            self.ctx.send(peer, Decline(asked.ticket, "auxiliary"))
        elif not share.sharing:
            self.ctx.send(peer, Decline(asked.ticket, "private"))
        elif share.schema != asked.schema:
            self.ctx.send(peer, Decline(asked.ticket, "schema"), share.description)
        else:
            return share.version()
        return None

    def _on_inquire(self, peer: str, message: Inquire, _: Payload) -> None:
        if (version := self._version_for(peer, message)) is not None:
            self.ctx.send(peer, Holding(message.ticket, version))

    def _on_borrow(self, peer: str, message: Borrow, _: Payload) -> None:
        key = (peer, message.ticket)
        if key in self.leases or key in self._ended:
            if lease := self._renewed(*key):
                self._begin_snapshot(self.prefixes[lease.snapshot.prefix])
                self._report(lease)
            return
        if (version := self._version_for(peer, message)) is None:
            return
        others = self._leases_on(message.prefix)
        earlier = next((lease for lease in others if lease.peer == peer), None)
        if earlier is not None and earlier.ticket > message.ticket:
            self.ctx.send(peer, Decline(message.ticket, "ended"))
            return
        if earlier is None and len(others) >= MAX_LEASES:
            self.ctx.send(peer, Decline(message.ticket, "busy"))
            return
        if earlier is not None:  # its Release was lost
            self._end(earlier)
        snapshot = self._snapshot_for(message.prefix, version)
        expires = self.ctx.now + self.ctx.peer_timeout
        lease = self.leases[key] = Lease(peer, message.ticket, snapshot, version, expires)
        self.ctx.wake(expires)
        self._watch()
        if self.ctx.view.me.address is None:
            self.ctx.emit(Connect(peer, Lane.BULK))  # the joiner cannot dial a client
        self._report(lease)

    def _snapshot_for(self, prefix: str, version: Version) -> LeasedSnapshot:
        """Reuse the last snapshot if it is current, still being made, or we may hold no more."""
        shared = self.prefixes[prefix]
        if snapshots := shared.snapshots:
            last, leased = snapshots[-1], {lease.snapshot for lease in self._leases_on(prefix)}
            if last.made is None or last.version == version or len(leased) >= MAX_SNAPSHOTS:
                return last
        snapshots.append(LeasedSnapshot(next(self._ids), prefix, version))
        self._begin_snapshot(shared)
        return snapshots[-1]

    def _begin_snapshot(self, shared: SharedPrefix) -> None:
        """Have the snapshot made that leases wait for, once the pause after the last is over."""
        if not shared.snapshots or (snapshot := shared.snapshots[-1]).begun:
            return
        work = WORK_PER_COPY * shared.locked_for * (1 + shared.copies_sent)
        pause = shared.share.pause() * work if shared.share.pause else 0.0
        if self.ctx.due(shared.made_at + min(pause, LONGEST_PAUSE)):
            snapshot.begun = True
            self.ctx.counters["state_snapshots"] += 1
            previous = shared.latest.id if shared.latest and shared.share.differences else 0
            self.ctx.emit(MakeSnapshot(snapshot.id, snapshot.prefix, previous))

    def _made(self, made: SnapshotMade) -> None:
        leases = [lease for lease in self.leases.values() if lease.snapshot.id == made.snapshot]
        if not leases:
            return
        snapshot = leases[0].snapshot
        asked, snapshot.version, snapshot.made = snapshot.version, made.version, made
        shared = self.prefixes[snapshot.prefix]
        shared.made_at, shared.locked_for, shared.copies_sent = self.ctx.now, made.seconds, 0.0
        self._drop_unused(shared)
        # Joiners that came after the copy, when the state had moved on, get a newer one.
        late = [
            lease
            for lease in leases
            if lease.wanted not in (asked, made.version) and not asked < lease.wanted < made.version
        ]
        if late and shared.share.version is not None:
            version = shared.share.version()
            for lease in late:
                lease.wanted, lease.snapshot = version, self._snapshot_for(snapshot.prefix, version)
            self._drop_unused(shared)
        for lease in leases:
            self._report(lease)

    def _failed(self, failed: SnapshotFailed) -> None:
        for lease in list(self.leases.values()):
            if lease.snapshot.id == failed.snapshot:
                self._end(lease, "failed", failed.reason[: limits.MAX_TEXT])

    def _report(self, lease: Lease) -> None:
        ttl, made = self.ctx.peer_timeout, lease.snapshot.made
        if made is None:
            self.ctx.send(lease.peer, Preparing(lease.ticket, ttl))
        else:
            grant = Grant(lease.ticket, ttl, made.version, made.manifest, made.handle)
            self.ctx.send(lease.peer, grant)

    def _on_pull(self, peer: str, message: Pull, _: Payload) -> None:
        if (lease := self.leases.get((peer, message.ticket))) is not None:
            if lease.snapshot.made is None:
                raise Malformed("a pull before the grant")
            manifest = lease.snapshot.made.manifest
            if max(message.indices, default=0) >= manifest.chunks:
                raise Malformed("a pull of a chunk that does not exist")
            if len(message.indices) * manifest.chunk_bytes > MAX_PULL_BYTES:
                raise Malformed("a pull larger than any window")
            if len(message.old_hashes) not in (0, len(message.indices) * HASH_BYTES):
                raise Malformed("a pull without one old hash for each chunk")
        if lease := self._renewed(peer, message.ticket):
            asked = message.indices, message.pack, message.old_hashes
            self.ctx.emit(ReadChunks(lease.snapshot.id, peer, lease.ticket, *asked))

    def _chunk_read(self, read: ChunkRead) -> None:
        if (lease := self.leases.get((read.peer, read.ticket))) and (made := lease.snapshot.made):
            self.prefixes[lease.snapshot.prefix].copies_sent += read.wire_bytes / made.manifest.size
            self.ctx.counters["state_bytes_sent"] += read.wire_bytes
            chunk = StateChunk(
                read.ticket, read.index, read.packed, read.wire_bytes, read.difference
            )
            self.ctx.send(read.peer, chunk, read.payload, Lane.BULK)

    def _on_renew(self, peer: str, message: Renew, _: Payload) -> None:
        if self._renewed(peer, message.ticket) and self.ctx.view.me.address is None:
            self.ctx.emit(Connect(peer, Lane.BULK))  # again, in case the link was reset

    def _renewed(self, peer: str, ticket: int) -> Lease | None:
        """Extend a lease and return it. If it has ended, the joiner is told so."""
        lease = self.leases.get((peer, ticket))
        if lease is None:
            self.ctx.send(peer, Decline(ticket, "ended"))
        else:
            lease.expires = self.ctx.now + self.ctx.peer_timeout
        return lease

    def _on_release(self, peer: str, message: Release, _: Payload) -> None:
        if lease := self.leases.get((peer, message.ticket)):
            if message.follows:
                self._add_follower(self.prefixes[lease.snapshot.prefix], lease)
            self._end(lease)
        else:
            self._ended.append((peer, message.ticket))
            for shared in () if message.follows else self.prefixes.values():
                if peer in shared.followers and shared.followers[peer][0] == message.ticket:
                    self._forget_followers(shared, [peer])
        if message.drain:
            self.ctx.send(peer, Drained(message.ticket), lane=Lane.BULK)

    def _end(self, lease: Lease, why: Why | None = None, detail: str = "") -> None:
        del self.leases[lease.peer, lease.ticket]
        self._ended.append((lease.peer, lease.ticket))
        if why is not None:
            self.ctx.send(lease.peer, Decline(lease.ticket, why, detail))
        self._drop_unused(self.prefixes[lease.snapshot.prefix])
        self._watch()

    def _add_follower(self, shared: SharedPrefix, lease: Lease) -> None:
        if shared.share.differences:
            shared.followers[lease.peer] = lease.ticket, self.ctx.now + FOLLOWER_TTL
            self.ctx.wake(self.ctx.now + FOLLOWER_TTL)

    def _forget_followers(self, shared: SharedPrefix, peers: Collection[str]) -> None:
        for peer in peers:
            del shared.followers[peer]
        if peers:
            self._drop_unused(shared)

    def _drop_unused(self, shared: SharedPrefix) -> None:
        needed = {shared.kept, *(lease.snapshot for lease in self.leases.values())}
        for snapshot in [snapshot for snapshot in shared.snapshots if snapshot not in needed]:
            shared.snapshots.remove(snapshot)
            if snapshot.begun:
                self.ctx.emit(DropSnapshot(snapshot.id))

    def _leases_on(self, prefix: str) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.snapshot.prefix == prefix]

    def _watch(self) -> None:
        self.ctx.watch(self, (lease.peer for lease in self.leases.values()))

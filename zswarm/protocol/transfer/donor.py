"""The donor's side of state transfer: makes snapshots, and serves them to joiners under leases.

    preparing   A `Borrow` starts a lease, on a snapshot that is new or shared with other joiners.
                The snapshot is made -> granted.
    granted     `Pull` asks for chunks. It and `Renew` extend the lease by `peer_timeout`.
    ended       From either state: on `Release`, expiry, the joiner's death, a failed snapshot, or
                when sharing stops.

A snapshot lives exactly as long as some lease needs it.
"""

from __future__ import annotations

import itertools
from collections import deque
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

MAX_SNAPSHOTS = 2  # for each prefix


@dataclass(slots=True, eq=False)
class LeasedSnapshot:
    id: int
    prefix: str
    version: Version  # until it is made, the version at which it was asked for
    made: SnapshotMade | None = None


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

    def peer_lost(self, peer: str, reason: str) -> None:
        for lease in [lease for lease in self.leases.values() if lease.peer == peer]:
            self._end(lease)

    def leave(self) -> None:
        for prefix in list(self.prefixes):
            self._unshare(Unshare(prefix))

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken."""
        leased = {lease.snapshot for lease in self.leases.values()}
        alive = {snapshot for shared in self.prefixes.values() for snapshot in shared.snapshots}
        assert leased == alive, "a snapshot without a lease, or a lease without its snapshot"
        for shared in self.prefixes.values():
            assert len(shared.snapshots) <= MAX_SNAPSHOTS
            assert all(snapshot.made for snapshot in shared.snapshots[:-1])
            assert shared.share.sharing or not shared.snapshots

    def _share(self, share: Share) -> None:
        self.prefixes.setdefault(share.prefix, SharedPrefix(share)).share = share
        if not share.sharing:
            for lease in self._leases_on(share.prefix):
                self._end(lease, "private")

    def _unshare(self, command: Unshare) -> None:
        for lease in self._leases_on(command.prefix):
            self._end(lease, "absent")
        self.prefixes.pop(command.prefix, None)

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
        snapshots = self.prefixes[prefix].snapshots
        if snapshots:
            last = snapshots[-1]
            if last.made is None or last.version == version or len(snapshots) >= MAX_SNAPSHOTS:
                return last
        snapshots.append(LeasedSnapshot(next(self._ids), prefix, version))
        self.ctx.counters["state_snapshots"] += 1
        self.ctx.emit(MakeSnapshot(snapshots[-1].id, prefix))
        return snapshots[-1]

    def _made(self, made: SnapshotMade) -> None:
        leases = [lease for lease in self.leases.values() if lease.snapshot.id == made.snapshot]
        if not leases:
            return
        snapshot = leases[0].snapshot
        asked, snapshot.version, snapshot.made = snapshot.version, made.version, made
        # Joiners that came after the copy, when the state had moved on, get a newer one.
        late = [lease for lease in leases if lease.wanted not in (asked, made.version)]
        read_version = self.prefixes[snapshot.prefix].share.version
        if late and read_version is not None:
            version = read_version()
            for lease in late:
                lease.wanted, lease.snapshot = version, self._snapshot_for(snapshot.prefix, version)
            self._drop_if_unused(snapshot)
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
        if lease := self._renewed(peer, message.ticket):
            self.ctx.emit(
                ReadChunks(lease.snapshot.id, peer, lease.ticket, message.indices, message.pack)
            )

    def _chunk_read(self, read: ChunkRead) -> None:
        if (read.peer, read.ticket) in self.leases:
            self.ctx.counters["state_bytes_sent"] += read.wire_bytes
            chunk = StateChunk(read.ticket, read.index, read.packed, read.wire_bytes)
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
            self._end(lease)
        else:
            self._ended.append((peer, message.ticket))
        if message.drain:
            self.ctx.send(peer, Drained(message.ticket), lane=Lane.BULK)

    def _end(self, lease: Lease, why: Why | None = None, detail: str = "") -> None:
        del self.leases[lease.peer, lease.ticket]
        self._ended.append((lease.peer, lease.ticket))
        if why is not None:
            self.ctx.send(lease.peer, Decline(lease.ticket, why, detail))
        self._drop_if_unused(lease.snapshot)
        self._watch()

    def _drop_if_unused(self, snapshot: LeasedSnapshot) -> None:
        if not any(lease.snapshot is snapshot for lease in self.leases.values()):
            self.prefixes[snapshot.prefix].snapshots.remove(snapshot)
            self.ctx.emit(DropSnapshot(snapshot.id))

    def _leases_on(self, prefix: str) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.snapshot.prefix == prefix]

    def _watch(self) -> None:
        self.ctx.watch(self, (lease.peer for lease in self.leases.values()))

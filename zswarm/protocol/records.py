"""Holds the small expiring records of `Swarm.store()` and `Swarm.get()`.

The latest write wins, by a logical clock and then by the writer's id. `Membership` spreads them.

    live       From a local write, or from a newer one of another peer, until its ttl has passed.
    expired    A tombstone without a value, so that an older write cannot return. After one
               `peer_timeout`, or later if a write that it replaced would have lived on, it is gone.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from zswarm.protocol.digest import Digest, bucket, fingerprint
from zswarm.protocol.machine import Context, StateMachine
from zswarm.wire import limits
from zswarm.wire.gossip import Record

Slot = tuple[str, "str | None"]
_LAST_VERSION = 2**62


@dataclass(slots=True)
class RecordChanged:
    key: str


@dataclass(slots=True)
class _Entry:
    record: Record
    expires: float
    forget: float  # when its tombstone goes
    expired: bool = False


class Records(StateMachine):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.digest = Digest()
        self._keys: dict[str, dict[str | None, _Entry]] = {}
        self._due: list[tuple[float, int, Slot]] = []
        self._serial = 0
        self._clock = 0
        self._count = 0
        self._bytes = 0

    def write(self, key: str, subkey: str | None, value: bytes, ttl: float) -> Record | None:
        """Return the record to spread, or None if the table is full."""
        old = self._keys.get(key, {}).get(subkey)
        version = min(max(self._clock, old.record.version if old else 0) + 1, _LAST_VERSION)
        record = Record(key, subkey, value, version, self.ctx.me, ttl)
        return record if self.merge(record) else None

    def read(self, key: str) -> list[Record]:
        entries = self._keys.get(key, {}).values()
        return [entry.record for entry in entries if entry.expires > self.ctx.real]

    def time_left(self, record: Record) -> float:
        """The seconds until a record that `read` has just returned expires."""
        return self._keys[record.key][record.subkey].expires - self.ctx.real

    def merge(self, record: Record) -> bool:
        """Keep the record if it is newer than ours and there is room. Returns whether it is."""
        old = self._keys.get(record.key, {}).get(record.subkey)
        if old and (old.record.version, old.record.writer) >= (record.version, record.writer):
            return False
        growth = len(record.value) - (len(old.record.value) if old else 0)
        if self._bytes + growth > limits.MAX_RECORDS_BYTES or (
            old is None and self._count >= limits.MAX_RECORDS
        ):
            self.ctx.counters["records_refused"] += 1
            return False
        if record.version < _LAST_VERSION // 2:  # nobody can run the clock out for other keys
            self._clock = max(self._clock, record.version)
        expires = self.ctx.real + record.ttl
        entry = _Entry(record, expires, expires + self.ctx.peer_timeout)
        if old is None:
            self._count += 1
        else:
            entry.forget = max(entry.forget, old.forget)
            if not old.expired:
                self._toggle(old.record)
        self._bytes += growth
        self._keys.setdefault(record.key, {})[record.subkey] = entry
        self._toggle(record)
        self._schedule(expires, (record.key, record.subkey))
        self.ctx.emit(RecordChanged(record.key))
        return True

    def in_buckets(self, buckets: set[int]) -> Iterator[Record]:
        """The records to repair another peer with, each with the time that it has left."""
        for entries in self._keys.values():
            for entry in entries.values():
                if bucket(_place(entry.record)) in buckets:
                    left = min(max(0.0, entry.expires - self.ctx.real), entry.record.ttl)
                    yield replace(entry.record, ttl=left)

    def tick(self) -> None:
        while self._due and self.ctx.overdue(self._due[0][0]):
            at, _, (key, subkey) = heapq.heappop(self._due)
            entry = self._keys.get(key, {}).get(subkey)
            if entry is None:
                continue
            if not entry.expired and entry.expires <= at:
                self._toggle(entry.record)
                self._bytes -= len(entry.record.value)
                entry.record, entry.expired = replace(entry.record, value=b""), True
                self._schedule(entry.forget, (key, subkey))
                self.ctx.emit(RecordChanged(key))
            elif entry.expired and entry.forget <= at:
                self._count -= 1
                del self._keys[key][subkey]
                if not self._keys[key]:
                    del self._keys[key]

    def _schedule(self, at: float, slot: Slot) -> None:
        self._serial += 1
        heapq.heappush(self._due, (at, self._serial, slot))
        if len(self._due) > 2 * self._count + 64:  # rewrites leave their old deadlines behind
            entries = (entry for key in self._keys.values() for entry in key.values())
            self._due = sorted(
                (e.forget if e.expired else e.expires, -n, (e.record.key, e.record.subkey))
                for n, e in enumerate(entries)
            )
        self.ctx.wake(at - self.ctx.real + self.ctx.now)

    def _toggle(self, record: Record) -> None:
        place = _place(record)
        self.digest.toggle(place, fingerprint(f"{place}:{record.version}:{record.writer}"))


def _place(record: Record) -> str:
    return f"{record.key}\0{record.subkey}"

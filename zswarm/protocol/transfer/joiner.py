"""The joiner's side of state transfer: runs each prefix's load, and keeps a failed one's chunks.

loading    Entered on `Load`. A `LoadAttempt` finds donors and downloads.
           Every chunk is verified -> `Loaded`, and idle.
           The deadline passes or no donor is left -> `LoadFailed`, and partial or idle.
partial    The verified chunks are kept. A `Load` -> loading, which resumes from them.
           `PARTIAL_TTL` passes -> idle.
idle       Nothing is held. `CancelLoad` leads here from any state.

A load that `follows` also keeps its whole download, until the next one is whole. That next one
names the chunks at hand in its pulls, and donors answer with differences where they can.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import Literal

from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.transfer.candidates import LEASED, Candidate, CandidateState
from zswarm.protocol.transfer.download import DonorRequests, Download
from zswarm.protocol.transfer.events import (
    CancelLoad,
    ChunkStored,
    DropDownload,
    Load,
    Loaded,
    LoadFailed,
    LoadProgress,
    StoreChunk,
)
from zswarm.protocol.transfer.load_attempt import LoadAttempt
from zswarm.protocol.transfer.releases import Releases
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.link import Lane
from zswarm.wire.transfer import (
    HASH_BYTES,
    Decline,
    Drained,
    Grant,
    Holding,
    Preparing,
    StateChunk,
)

PARTIAL_TTL = 120.0  # how long a failed load's verified chunks wait for a retry


class Joiner(StateMachine):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.attempts: dict[str, LoadAttempt] = {}  # by prefix
        self.partials: dict[str, Download] = {}  # by prefix, while it has no attempt
        self.kept: dict[str, Download] = {}  # by prefix: the last whole download of a follower
        self._numbers = itertools.count(1)  # for tickets and downloads
        self._releases = Releases(ctx)
        self.messages = {
            Holding: self._on_holding,
            Decline: self._on_decline,
            Preparing: self._on_preparing,
            Grant: self._on_grant,
            StateChunk: self._on_chunk,
            Drained: self._on_drained,
        }
        self.commands = {Load: self._load, CancelLoad: self._cancel, ChunkStored: self._stored}

    def tick(self) -> None:
        self._releases.tick()
        for attempt in list(self.attempts.values()):
            self._advance(attempt)
        for prefix, partial in list(self.partials.items()):
            if self.ctx.overdue(partial.expires):
                self._cancel(CancelLoad(prefix))

    def peer_lost(self, peer: str, reason: str) -> None:
        for attempt in list(self.attempts.values()):
            candidate = attempt.candidates.get(peer)
            if candidate is not None and candidate.state is not CandidateState.OUT:
                attempt.exclude(candidate, f"is gone: {reason}")
                self._advance(attempt)

    def link_down(self, peer: str, lane: Lane, reason: str) -> None:
        self._releases.link_down(peer, lane)
        for attempt in self.attempts.values():
            requests = candidate.requests if (candidate := attempt.candidates.get(peer)) else None
            # Only a lane's first failure is answered at once, or a dead link would make this spin.
            if (
                attempt.download
                and requests
                and not requests.handle
                and lane not in requests.broken
            ):
                attempt.download.take_back(requests)
                requests.broken.add(lane)
                requests.window = 1
            attempt.pull()

    def leave(self) -> None:
        for prefix in [*self.attempts, *self.partials, *self.kept]:
            self._cancel(CancelLoad(prefix, stop_following=True))

    def leases(self) -> list[tuple[str, int]]:
        """The donor and ticket of each lease that this peer holds or has asked for."""
        return [(c.peer, c.ticket) for a in self.attempts.values() for c in a.in_state(*LEASED)]

    def _load(self, load: Load) -> None:
        if load.prefix in self.attempts:
            self._fail(self.attempts[load.prefix], "timeout")
        partial = self.partials.pop(load.prefix, None)
        kept = self.kept.get(load.prefix)
        attempt = LoadAttempt(self.ctx, load, partial, self._numbers, self._releases, kept)
        self.attempts[load.prefix] = attempt
        self._advance(attempt)

    def _cancel(self, command: CancelLoad) -> None:
        download = self.partials.pop(command.prefix, None)
        if (attempt := self.attempts.pop(command.prefix, None)) is not None:
            attempt.end()
            download = attempt.download
        if download is not None:
            self.ctx.emit(DropDownload(download.id))
        if command.stop_following:
            self._drop_kept(command.prefix)

    def _drop_kept(self, prefix: str, donors: Collection[str] = ()) -> None:
        """Also lets the donors that were followed, except these, free what they keep for us."""
        self._releases.stop_following(prefix, but=donors)
        if (download := self.kept.pop(prefix, None)) is not None:
            self.ctx.emit(DropDownload(download.id))

    def _advance(self, attempt: LoadAttempt) -> None:
        if self._finish(attempt):
            return
        if attempt.deadline < math.inf and self.ctx.overdue(attempt.deadline):
            self._fail(attempt, "timeout")
        elif not attempt.advance():
            self._fail(attempt, "no donor")
        else:
            self._finish(attempt)  # a retry can find that its last chunks were stored meanwhile

    def _finish(self, attempt: LoadAttempt) -> bool:
        download, version = attempt.download, attempt.version
        if download is None or version is None or not download.complete:
            return False
        del self.attempts[attempt.load.prefix]
        attempt.end()
        load, given = attempt.load, dict(download.given)
        if kept := load.follows:
            self._drop_kept(load.prefix, given)
            self.kept[load.prefix] = download
        self.ctx.emit(Loaded(load.load, download.id, version, given, attempt.wire_bytes, kept))
        return True

    def _fail(self, attempt: LoadAttempt, cause: Literal["timeout", "no donor"]) -> None:
        failed = LoadFailed(attempt.load.load, cause, attempt.describe_candidates())
        del self.attempts[attempt.load.prefix]
        attempt.end()
        if (download := attempt.download) is not None:
            failed.done, failed.total = download.done, download.manifest.size
            download.expires = self.ctx.real + PARTIAL_TTL
            self.partials[attempt.load.prefix] = download
            self.ctx.wake(self.ctx.now + PARTIAL_TTL)
        candidates = attempt.candidates.values()
        other = next((c for c in candidates if c.schema is not None), None)
        if other is not None and all(c.version is None for c in candidates):
            failed.cause = "schema"
            failed.other_schema = (self.ctx.view.label(other.peer), other.schema)
        self.ctx.emit(failed)

    def _find(
        self, peer: str, ticket: int, *states: CandidateState
    ) -> tuple[LoadAttempt, Candidate] | None:
        for attempt in self.attempts.values():
            candidate = attempt.candidates.get(peer)
            if candidate is not None and candidate.ticket == ticket and candidate.state in states:
                return attempt, candidate
        return None

    def _on_holding(self, peer: str, message: Holding, _: Payload) -> None:
        if found := self._find(peer, message.ticket, CandidateState.ASKED):
            attempt, candidate = found
            attempt.holding(candidate, message.version)
            self._advance(attempt)

    def _on_decline(self, peer: str, message: Decline, payload: Payload) -> None:
        if found := self._find(peer, message.ticket, CandidateState.ASKED, *LEASED):
            attempt, candidate = found
            attempt.declined(candidate, message, payload)
            self._advance(attempt)

    def _on_preparing(self, peer: str, message: Preparing, _: Payload) -> None:
        if found := self._find(peer, message.ticket, *LEASED):
            self._heard(found[1], message.ttl)
        else:
            self._releases.send(peer, message.ticket)

    def _on_grant(self, peer: str, message: Grant, _: Payload) -> None:
        if len(message.manifest.hashes) != message.manifest.chunks * HASH_BYTES:
            raise Malformed("a manifest without one hash for each chunk")
        found = self._find(peer, message.ticket, *LEASED)
        if found is None:
            self._releases.send(peer, message.ticket)
        elif found[1].state is CandidateState.BORROWING:
            attempt, candidate = found
            self._heard(candidate, message.ttl)
            attempt.granted(candidate, message)
            self._advance(attempt)

    def _heard(self, candidate: Candidate, ttl: float) -> None:
        candidate.heard_at, candidate.ttl = self.ctx.now, ttl
        candidate.resend_at = min(candidate.resend_at, self.ctx.now + max(ttl / 4, 0.01))
        self.ctx.wake(candidate.resend_at)

    def _on_chunk(self, peer: str, message: StateChunk, payload: Payload) -> None:
        if payload is None:
            raise Malformed("a chunk without its bytes")
        if (found := self._find(peer, message.ticket, CandidateState.SENDING)) is None:
            self._on_late_chunk(peer, message, payload)
            return
        attempt, candidate = found
        download, requests = attempt.download, candidate.requests
        assert download is not None and requests is not None
        if message.index >= download.manifest.chunks or requests.handle:
            raise Malformed("a chunk that was not asked for")
        if requests.owed > 0:  # repeating chunks unasked is no sign of life
            download.arrived(requests, message.index, message.wire_bytes, self.ctx.now)
        self._count(attempt, message.wire_bytes)
        self._store(download, peer, message, payload)
        attempt.pull()

    def _on_late_chunk(self, peer: str, message: StateChunk, payload: Payload) -> None:
        """Keep a chunk that was on its way at a timeout, so that even short retries progress."""
        if (number := self._releases.late_chunk(peer, message.ticket)) is None:
            return
        self.ctx.counters["state_bytes_received"] += message.wire_bytes
        for download in (*self.partials.values(), *(a.download for a in self.attempts.values())):
            if download is not None and download.id == number:
                self._store(download, peer, message, payload)
        self._pull_all()

    def _on_drained(self, peer: str, message: Drained, _: Payload) -> None:
        if self._releases.drains.pop((peer, message.ticket), None):
            self._pull_all()

    def _pull_all(self) -> None:
        for attempt in self.attempts.values():
            attempt.pull()

    def _store(self, download: Download, peer: str, chunk: StateChunk, payload: Payload) -> None:
        if chunk.index in download.missing:
            download.begin_store(chunk.index, peer, direct=False)
            form = chunk.packed, chunk.difference
            self.ctx.emit(StoreChunk(download.id, chunk.index, payload, *form))

    def _count(self, attempt: LoadAttempt, size: int) -> None:
        attempt.wire_bytes += size
        self.ctx.counters["state_bytes_received"] += size

    def _stored(self, stored: ChunkStored) -> None:
        for partial in self.partials.values():
            if partial.id == stored.download:
                partial.end_store(stored.index, stored.ok)
        for attempt in list(self.attempts.values()):
            if attempt.download is not None and attempt.download.id == stored.download:
                self._stored_for(attempt, attempt.download, stored)

    def _stored_for(self, attempt: LoadAttempt, download: Download, stored: ChunkStored) -> None:
        peer, direct = download.end_store(stored.index, stored.ok)
        candidate = attempt.candidates.get(peer)
        requests = candidate.requests if candidate else None
        if stored.ok:
            if candidate is not None:
                candidate.lapses = 0
            if direct:
                length = download.manifest.span(stored.index)[1]
                self._count(attempt, length)
                if requests is not None and requests.handle:
                    requests.arrived(stored.index, length, self.ctx.now)
            self.ctx.emit(LoadProgress(attempt.load.load, download.done, download.manifest.size))
        elif candidate is not None and not direct:
            self.ctx.counters["state_chunks_corrupt"] += 1
            attempt.exclude(candidate, "sent a chunk that does not match its hash")
        elif candidate is not None and requests is not None and requests.handle:
            candidate.requests = DonorRequests(
                self.ctx.now
            )  # another machine or user: the network takes over
        self._advance(attempt)

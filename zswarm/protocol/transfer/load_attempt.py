"""One load: ask who holds what, lease from the newest, and pull from those that agree."""

from __future__ import annotations

import math
from collections.abc import Iterator

from zswarm.protocol.machine import Context
from zswarm.protocol.transfer.candidates import (
    LEASED,
    Candidate,
    CandidateState,
    best_grant,
    explain,
    next_to_ask,
)
from zswarm.protocol.transfer.download import DonorRequests, Download
from zswarm.protocol.transfer.events import DropDownload, Load, OpenDownload
from zswarm.protocol.transfer.releases import Releases
from zswarm.protocol.transfer.stripe import pull_more
from zswarm.wire.base import Message, Payload
from zswarm.wire.limits import MIB
from zswarm.wire.link import Connect, Lane
from zswarm.wire.transfer import Borrow, Decline, Grant, Inquire, Renew, Version

MAX_DONORS = 8  # each makes a snapshot, and more would not fill a joiner's link any better
GRACE = 1.0  # for the other candidates, once one has answered
SNAPSHOT_PATIENCE = 300.0  # without a timeout, for a donor whose tensors stay locked
_RESEND = 1.0
_RECHECK = 2.0  # between questions to a spare
_MAX_LAPSES = 3


class LoadAttempt:
    def __init__(
        self,
        ctx: Context,
        load: Load,
        download: Download | None,
        numbers: Iterator[int],
        releases: Releases,
    ) -> None:
        self.ctx = ctx
        self.load = load
        self.download = download
        self.deadline = math.inf if load.timeout is None else ctx.real + load.timeout
        self.candidates: dict[str, Candidate] = {}
        self.version: Version | None = None  # set while a snapshot is chosen and has a donor
        self.wire_bytes = 0
        self._numbers = numbers
        self._releases = releases
        self._waiting_since = ctx.now
        self._grace_ends: float | None = None

    def at(self, *stages: CandidateState) -> list[Candidate]:
        return [c for c in self.candidates.values() if c.stage in stages]

    def advance(self) -> bool:
        """Do all that can be done now. False if no candidate is left."""
        for candidate in self.candidates.values():
            self._keep_up(candidate)
        if self.version is not None and not self.at(CandidateState.FEEDING):
            self._start_over()
        if self.version is None:
            self._choose()
        if self.version is not None:
            self._recruit(self.version)
            self.pull()
        active = [c.peer for c in self.candidates.values() if c.stage is not CandidateState.OUT]
        self.ctx.watch(self, active)
        return bool(active) or bool(self.download and self.download.storing)

    def pull(self) -> None:
        if self.download is not None:
            donors = [
                c for c in self.at(CandidateState.FEEDING) if not self._releases.draining(c.peer)
            ]
            pull_more(self.ctx, self.download, donors)

    def end(self) -> None:
        for candidate in self.at(*LEASED):
            self._move(candidate, CandidateState.SPARE)
        self.ctx.watch(self, ())

    def holding(self, candidate: Candidate, version: Version) -> None:
        first, candidate.version = candidate.version is None, version
        self._move(candidate, CandidateState.HOLDING)
        # Only a first answer overturns the choice: following every step would never finish.
        leased = self.at(*LEASED)
        if first and leased and all(candidate.rank > other.rank for other in leased):
            for other in leased:
                self._move(other, CandidateState.SPARE)

    def granted(self, candidate: Candidate, grant: Grant) -> None:
        if grant.manifest.size > self.load.max_bytes:
            size, limit = grant.manifest.size // MIB, self.load.max_bytes // MIB
            self.exclude(candidate, f"has a state of {size} MiB; this model's limit is {limit} MiB")
            return
        self._move(candidate, CandidateState.GRANTED)
        candidate.grant, candidate.version = grant, grant.version

    def declined(self, candidate: Candidate, decline: Decline, schema: Payload) -> None:
        if decline.why == "ended" and candidate.lapses < _MAX_LAPSES:
            candidate.lapses += 1  # one side was stalled for longer than the lease
            self._inquire(candidate)
        else:
            self.exclude(candidate, explain(decline))
            candidate.schema = schema if decline.why == "schema" else None

    def exclude(self, candidate: Candidate, reason: str) -> None:
        self._move(candidate, CandidateState.OUT)
        candidate.reason = reason

    def standings(self) -> tuple[tuple[str, str], ...]:
        rows = [(c.peer, c.reason or c.stage.value) for c in self.candidates.values()]
        unknown = sorted((self.load.donors or frozenset()).difference(self.ctx.view.live))
        rows += [(peer, "is not in the swarm") for peer in unknown if peer not in self.candidates]
        return tuple((self.ctx.view.label(peer), text) for peer, text in rows)

    def _move(self, candidate: Candidate, stage: CandidateState) -> None:
        if candidate.stage in LEASED and stage not in LEASED:
            feed, download = candidate.feed, self.download
            if feed is None or download is None:
                self._releases.release(candidate.peer, candidate.ticket)
            else:
                owed = 0 if feed.handle else feed.owed
                self._releases.release(candidate.peer, candidate.ticket, download.id, owed)
                download.take_back(feed)
            candidate.feed = candidate.grant = None
        candidate.stage = stage
        candidate.since = candidate.heard_at = self.ctx.now
        if stage is CandidateState.SPARE:
            self.ctx.wake(self.ctx.now + _RECHECK)

    def _inquire(self, candidate: Candidate) -> None:
        self._move(candidate, CandidateState.ASKED)
        candidate.ticket = next(self._numbers)
        self._send(candidate)

    def _borrow(self, candidates: list[Candidate], room: int) -> None:
        if len(candidates) > room:
            candidates = self.ctx.rng.sample(candidates, room)
        for candidate in candidates:
            self._move(candidate, CandidateState.BORROWING)
            self._send(candidate)

    def _send(self, candidate: Candidate) -> None:
        """Send the message of the candidate's stage. Each may be repeated."""
        ticket, load = candidate.ticket, self.load
        message: Message = Renew(ticket)
        if candidate.stage is CandidateState.ASKED:
            message = Inquire(ticket, load.prefix, load.schema)
        elif candidate.stage is CandidateState.BORROWING:
            message = Borrow(ticket, load.prefix, load.schema)
        self.ctx.send(candidate.peer, message)
        if candidate.stage in LEASED and not (candidate.feed and candidate.feed.handle):
            self.ctx.emit(Connect(candidate.peer, Lane.BULK))
        pause = min(_RESEND, self.ctx.peer_timeout / 4, candidate.ttl / 4)
        candidate.resend_at = self.ctx.now + max(pause, 0.01)
        self.ctx.wake(candidate.resend_at)

    def _keep_up(self, candidate: Candidate) -> None:
        """Repeat what may have been lost, and give up on a candidate that is past its time."""
        ctx, stage, feed = self.ctx, candidate.stage, candidate.feed
        if stage is CandidateState.SPARE and ctx.due(candidate.since + _RECHECK):
            self._inquire(candidate)
        elif stage is not CandidateState.ASKED and stage not in LEASED:
            return
        elif stage in (CandidateState.ASKED, CandidateState.BORROWING) and ctx.due(
            candidate.heard_at + 2 * ctx.peer_timeout
        ):
            self.exclude(candidate, f"did not answer for {2 * ctx.peer_timeout:g} s")
        elif (
            stage is CandidateState.BORROWING
            and self.load.timeout is None
            and ctx.due(candidate.since + SNAPSHOT_PATIENCE)
        ):
            self.exclude(candidate, f"made no snapshot in {SNAPSHOT_PATIENCE:g} s")
        elif feed is not None and feed.stalls and ctx.due(feed.heard_at + self._patience(feed)):
            self.exclude(candidate, f"sent no data for {self._patience(feed):.0f} s")
        elif ctx.due(candidate.resend_at):
            self._send(candidate)

    def _patience(self, feed: DonorRequests) -> float:
        """For a donor that answers pings. A dead or frozen one is lost much sooner."""
        return max(6 * self.ctx.peer_timeout, 60.0, 8 * feed.gap if feed.gap < math.inf else 0)

    def _start_over(self) -> None:
        self.version = None
        self._restart_grace()

    def _restart_grace(self) -> None:
        self._waiting_since, self._grace_ends = self.ctx.now, None

    def _grace_over(self) -> bool:
        """Stragglers get twice the time that the first answer took, and a margin."""
        if self._grace_ends is None:
            grace = GRACE + 2 * (self.ctx.now - self._waiting_since)
            self._grace_ends = self.ctx.now + min(grace, (self.deadline - self.ctx.real) / 4)
        return self.ctx.due(self._grace_ends)

    def _choose(self) -> None:
        borrowing, granted = self.at(CandidateState.BORROWING), self.at(CandidateState.GRANTED)
        if granted:
            partial = self.download.manifest if self.download else None
            best, copies = best_grant([c.grant for c in granted if c.grant], partial)
            if not borrowing or 2 * copies > len(borrowing) + len(granted) or self._grace_over():
                self._adopt(best)
        elif not borrowing:
            self._survey()

    def _survey(self) -> None:
        for spare in self.at(CandidateState.SPARE):
            spare.tried = None
            self._inquire(spare)
        if holders := self.at(CandidateState.HOLDING):
            if not self.at(CandidateState.ASKED) or self._grace_over():
                newest = max(holder.rank for holder in holders)
                self._borrow([holder for holder in holders if holder.rank == newest], MAX_DONORS)
                self._restart_grace()
        elif not self.at(CandidateState.ASKED):
            for peer in next_to_ask(self.ctx, self.load.prefix, self.load.donors, self.candidates):
                self.candidates[peer] = Candidate(peer)
                self._inquire(self.candidates[peer])
            self._restart_grace()

    def _adopt(self, grant: Grant) -> None:
        self.version = grant.version
        if self.download is None or self.download.manifest != grant.manifest:
            if self.download is not None:
                self.ctx.emit(DropDownload(self.download.id))
            self.download = Download(next(self._numbers), grant.manifest)
            self.ctx.emit(OpenDownload(self.download.id, self.load.prefix, grant.manifest))

    def _recruit(self, version: Version) -> None:
        """Add donors that have, or may have, the chosen bytes. The others wait as spares."""
        assert self.download is not None
        for candidate in self.at(CandidateState.GRANTED):
            if (grant := candidate.grant) and grant.manifest == self.download.manifest:
                self._move(candidate, CandidateState.FEEDING)
                candidate.feed = DonorRequests(
                    self.ctx.now, grant.handle if self.load.direct else ""
                )
            else:
                # Its edits may have changed since, but one snapshot in vain is enough.
                candidate.tried = candidate.rank
                self._move(candidate, CandidateState.SPARE)
        holders = self.at(CandidateState.HOLDING)
        alike = [c for c in holders if c.rank == version[:-1] and c.tried != c.rank]
        self._borrow(alike, max(MAX_DONORS - len(self.at(*LEASED)), 0))
        for candidate in self.at(CandidateState.HOLDING):
            self._move(candidate, CandidateState.SPARE)

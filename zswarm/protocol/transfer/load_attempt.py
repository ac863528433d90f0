"""One load: asks who holds which version, leases the newest, and downloads from those that match.

Each peer that is asked is a candidate, in one of these states:

    ASKED       `Holding` tells its version -> HOLDING.
    HOLDING     Its version is among the newest -> `Borrow`, and BORROWING. Otherwise -> SPARE.
    BORROWING   `Grant` brings its snapshot's manifest -> GRANTED.
    GRANTED     The manifest is the one that we download -> SENDING. Otherwise -> SPARE.
    SENDING     Chunks are pulled from it until the download is complete.
    SPARE       After a pause, or when no donor is left -> ASKED, under a new ticket.
    OUT         From any state: it declined, died, fell silent or sent a bad chunk. Final.
"""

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
from zswarm.protocol.transfer.events import DropDownload, Load, OpenDownload, VersionChosen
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
        previous: Download | None = None,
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
        self._previous = previous  # the whole download of a follower's last load
        self._waiting_since = ctx.now
        self._grace_ends: float | None = None

    def in_state(self, *states: CandidateState) -> list[Candidate]:
        return [c for c in self.candidates.values() if c.state in states]

    def advance(self) -> bool:
        """Do all that can be done now. False if no candidate is left."""
        for candidate in self.candidates.values():
            self._check_candidate(candidate)
        if self.version is not None and not self.in_state(CandidateState.SENDING):
            self._start_over()
        if self.version is None:
            self._choose()
        if self.version is not None:
            self._add_donors(self.version)
            self.pull()
        active = [c.peer for c in self.candidates.values() if c.state is not CandidateState.OUT]
        self.ctx.watch(self, active)
        return bool(active) or bool(self.download and self.download.storing)

    def pull(self) -> None:
        if self.download is not None:
            donors = [
                c
                for c in self.in_state(CandidateState.SENDING)
                if not self._releases.draining(c.peer)
            ]
            pull_more(self.ctx, self.download, donors)

    def end(self) -> None:
        for candidate in self.in_state(*LEASED):
            self._set_state(candidate, CandidateState.SPARE)
        self.ctx.watch(self, ())

    def holding(self, candidate: Candidate, version: Version) -> None:
        """A candidate has told us its version."""
        first, candidate.version = candidate.version is None, version
        self._set_state(candidate, CandidateState.HOLDING)
        # Only a first answer overturns the choice: following every step would never finish.
        leased = self.in_state(*LEASED)
        if first and leased and all(candidate.rank > other.rank for other in leased):
            for other in leased:
                self._set_state(other, CandidateState.SPARE)

    def granted(self, candidate: Candidate, grant: Grant) -> None:
        if grant.manifest.size > self.load.max_bytes:
            size, limit = grant.manifest.size // MIB, self.load.max_bytes // MIB
            self.exclude(candidate, f"has a state of {size} MiB; this model's limit is {limit} MiB")
            return
        self._set_state(candidate, CandidateState.GRANTED)
        candidate.grant, candidate.version = grant, grant.version

    def declined(self, candidate: Candidate, decline: Decline, schema: Payload) -> None:
        if decline.why == "ended" and candidate.lapses < _MAX_LAPSES:
            candidate.lapses += 1  # one side was stalled for longer than the lease
            self._inquire(candidate)
        else:
            self.exclude(candidate, explain(decline))
            candidate.schema = schema if decline.why == "schema" else None

    def exclude(self, candidate: Candidate, reason: str) -> None:
        self._set_state(candidate, CandidateState.OUT)
        candidate.reason = reason

    def describe_candidates(self) -> tuple[tuple[str, str], ...]:
        """Each peer's label, and why it has not given us the state."""
        rows = [(c.peer, c.reason or c.state.value) for c in self.candidates.values()]
        unknown = sorted((self.load.donors or frozenset()).difference(self.ctx.view.live))
        rows += [(peer, "is not in the swarm") for peer in unknown if peer not in self.candidates]
        return tuple((self.ctx.view.label(peer), text) for peer, text in rows)

    def _set_state(self, candidate: Candidate, state: CandidateState) -> None:
        """Change a candidate's state, and release its lease if the new state has none."""
        if candidate.state in LEASED and state not in LEASED:
            requests, download = candidate.requests, self.download
            if requests is None or download is None:
                self._releases.release(candidate.peer, candidate.ticket)
            else:
                owed = 0 if requests.handle else requests.owed
                # Copying from a donor's memory is quicker than finding the differences.
                if self.load.follows and not requests.handle:
                    self._releases.follow(self.load.prefix, candidate.peer, candidate.ticket)
                self._releases.release(candidate.peer, candidate.ticket, download.id, owed)
                download.take_back(requests)
            candidate.requests = candidate.grant = None
        candidate.state = state
        candidate.since = candidate.heard_at = self.ctx.now
        if state is CandidateState.SPARE:
            self.ctx.wake(self.ctx.now + _RECHECK)

    def _inquire(self, candidate: Candidate) -> None:
        self._set_state(candidate, CandidateState.ASKED)
        candidate.ticket = next(self._numbers)
        self._send(candidate)

    def _borrow(self, candidates: list[Candidate], room: int) -> None:
        if len(candidates) > room:
            candidates = self.ctx.rng.sample(candidates, room)
        for candidate in candidates:
            self._set_state(candidate, CandidateState.BORROWING)
            self._send(candidate)

    def _send(self, candidate: Candidate) -> None:
        """Send the message of the candidate's state. Each may be repeated."""
        ticket, load = candidate.ticket, self.load
        message: Message = Renew(ticket)
        if candidate.state is CandidateState.ASKED:
            message = Inquire(ticket, load.prefix, load.schema)
        elif candidate.state is CandidateState.BORROWING:
            message = Borrow(ticket, load.prefix, load.schema)
        self.ctx.send(candidate.peer, message)
        if candidate.state in LEASED and not (candidate.requests and candidate.requests.handle):
            self.ctx.emit(Connect(candidate.peer, Lane.BULK))
        pause = min(_RESEND, self.ctx.peer_timeout / 4, candidate.ttl / 4)
        candidate.resend_at = self.ctx.now + max(pause, 0.01)
        self.ctx.wake(candidate.resend_at)

    def _check_candidate(self, candidate: Candidate) -> None:
        """Repeat what may have been lost, and give up on a candidate that is past its time."""
        ctx, state, requests = self.ctx, candidate.state, candidate.requests
        if state is CandidateState.SPARE and ctx.due(candidate.since + _RECHECK):
            self._inquire(candidate)
        elif state is not CandidateState.ASKED and state not in LEASED:
            return
        elif state in (CandidateState.ASKED, CandidateState.BORROWING) and ctx.due(
            candidate.heard_at + 2 * ctx.peer_timeout
        ):
            self.exclude(candidate, f"did not answer for {2 * ctx.peer_timeout:g} s")
        elif (
            state is CandidateState.BORROWING
            and self.load.timeout is None
            and ctx.due(candidate.since + SNAPSHOT_PATIENCE)
        ):
            self.exclude(candidate, f"made no snapshot in {SNAPSHOT_PATIENCE:g} s")
        elif (
            requests is not None
            and requests.stalls
            and ctx.due(requests.heard_at + self._patience(requests))
        ):
            self.exclude(candidate, f"sent no data for {self._patience(requests):.0f} s")
        elif ctx.due(candidate.resend_at):
            self._send(candidate)

    def _patience(self, requests: DonorRequests) -> float:
        """Seconds to wait for data from a donor that is alive. A dead one is lost much sooner."""
        return max(
            6 * self.ctx.peer_timeout, 60.0, 8 * requests.gap if requests.gap < math.inf else 0
        )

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
        """Pick the snapshot to download, once most donors agree or the rest have had their time."""
        borrowing, granted = (
            self.in_state(CandidateState.BORROWING),
            self.in_state(CandidateState.GRANTED),
        )
        if granted:
            partial = self.download.manifest if self.download else None
            best, copies = best_grant([c.grant for c in granted if c.grant], partial)
            if not borrowing or 2 * copies > len(borrowing) + len(granted) or self._grace_over():
                self._adopt(best)
        elif not borrowing:
            self._ask_for_versions()

    def _ask_for_versions(self) -> None:
        """Borrow from the newest holders. If there are none, ask more peers."""
        for spare in self.in_state(CandidateState.SPARE):
            spare.tried = None
            self._inquire(spare)
        if holders := self.in_state(CandidateState.HOLDING):
            if not self.in_state(CandidateState.ASKED) or self._grace_over():
                newest = max(holder.rank for holder in holders)
                self._borrow([holder for holder in holders if holder.rank == newest], MAX_DONORS)
                self._restart_grace()
        elif not self.in_state(CandidateState.ASKED):
            for peer in next_to_ask(self.ctx, self.load.prefix, self.load.donors, self.candidates):
                self.candidates[peer] = Candidate(peer)
                self._inquire(self.candidates[peer])
            self._restart_grace()

    def _adopt(self, grant: Grant) -> None:
        """Download this snapshot. The chunks at hand are kept only if they belong to it."""
        self.version, manifest = grant.version, grant.manifest
        self.ctx.emit(VersionChosen(self.load.load, grant.version))
        if self.download is None or self.download.manifest != manifest:
            if self.download is not None:
                self.ctx.emit(DropDownload(self.download.id))
            number, old = next(self._numbers), self._previous
            if old is not None and old.manifest.chunk_bytes != manifest.chunk_bytes:
                old = None
            self.download = Download(number, manifest, old.manifest if old else None)
            self.ctx.emit(OpenDownload(number, self.load.prefix, manifest, old.id if old else 0))

    def _add_donors(self, version: Version) -> None:
        """Add donors that have, or may have, the chosen bytes. The others wait as spares."""
        assert self.download is not None
        for candidate in self.in_state(CandidateState.GRANTED):
            if (grant := candidate.grant) and grant.manifest == self.download.manifest:
                self._set_state(candidate, CandidateState.SENDING)
                candidate.requests = DonorRequests(
                    self.ctx.now, grant.handle if self.load.direct else ""
                )
            else:
                # Its bytes differ from ours. Do not make it copy this version again.
                candidate.tried = candidate.rank
                self._set_state(candidate, CandidateState.SPARE)
        holders = self.in_state(CandidateState.HOLDING)
        alike = [c for c in holders if c.rank == version[:-1] and c.tried != c.rank]
        self._borrow(alike, max(MAX_DONORS - len(self.in_state(*LEASED)), 0))
        for candidate in self.in_state(CandidateState.HOLDING):
            self._set_state(candidate, CandidateState.SPARE)

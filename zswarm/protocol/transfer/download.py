"""Tracks which chunks of a snapshot are here, and which donor is asked for each of the rest."""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field

from zswarm.wire.limits import MIB
from zswarm.wire.link import Lane
from zswarm.wire.transfer import HASH_BYTES, Manifest

_PACK_BELOW = 200 * MIB  # bytes a second; on a faster link lz4 costs more than it saves


@dataclass(slots=True)
class DonorRequests:
    """The chunks asked of one donor. Its window is the only flow control that they get."""

    heard_at: float  # the last arrival, or the first request after a pause
    handle: str = ""  # if set, chunks are copied from the donor's memory instead of pulled
    # index -> when it was asked for, and `arrivals` and `wire_bytes` at that time
    asked: dict[int, tuple[float, int, int]] = field(default_factory=dict)
    window: int = 2  # chunks
    latency: float = math.inf  # the shortest time from request to arrival
    gap: float = math.inf  # the present time between arrivals
    arrivals: int = 0
    wire_bytes: int = 0
    pack: bool = True
    stalls: int = 0  # since the last arrival
    broken: set[Lane] = field(default_factory=set)  # the lanes that failed since then
    probe: int | None = None  # asked for after a stall; earlier requests that it beats were lost
    owed: int = 0  # requests that got no chunk yet, those taken back included

    def ask(self, index: int, now: float) -> None:
        if not self.asked and not self.stalls:
            self.heard_at = now
        self.owed += 1
        self.asked[index] = (now, self.arrivals, self.wire_bytes)

    def arrived(self, index: int, wire_bytes: int, now: float) -> None:
        self.arrivals += 1
        self.owed -= 1
        self.wire_bytes += wire_bytes
        self.heard_at, self.stalls = now, 0
        self.broken.clear()
        if (request := self.asked.pop(index, None)) is None:
            return
        asked_at, arrivals, earlier_bytes = request
        took = max(now - asked_at, 1e-6)
        self.latency = min(self.latency, took)
        self.gap = took / (self.arrivals - arrivals)
        # Twice what the path holds: it doubles each round trip until a queue forms, then rests.
        # A fast path gets a few chunks more, to ride out the pauses of either side's threads.
        wanted = max((2 * self.latency + 0.005) / self.gap, min(0.2 / self.gap, 6), 2)
        self.window = min(round(wanted), self.window + 2)
        if self.wire_bytes - earlier_bytes > _PACK_BELOW * took:
            self.pack = False

    def wait(self, now: float) -> float:
        """A guess at how long the chunk asked for last will take."""
        silence = now - self.heard_at
        return len(self.asked) * (silence if self.gap == math.inf else max(self.gap, silence))


class Download:
    """The chunks of one manifest. It outlives a load that failed, so that a retry resumes."""

    def __init__(self, number: int, manifest: Manifest, previous: Manifest | None = None) -> None:
        self.id = number
        self.manifest = manifest
        self.previous = previous  # of the earlier download that differences refer to
        self.missing = set(range(manifest.chunks))  # neither verified nor being stored
        self.storing: dict[int, tuple[str, bool]] = {}  # index -> donor, and if copied directly
        self.given: Counter[str] = Counter()  # verified bytes
        self.done = 0
        self.expires = math.inf
        self._queue = deque(range(manifest.chunks))  # asked of nobody; some may have come since

    @property
    def complete(self) -> bool:
        return self.done == self.manifest.size

    def old_hashes(self, indices: list[int]) -> bytes:
        """For a `Pull`. A chunk that the earlier download lacks has zeros."""
        if (previous := self.previous) is None:
            return b""
        return b"".join(previous.hash_of(index) or bytes(HASH_BYTES) for index in indices)

    def take(self, count: int) -> list[int]:
        """Up to `count` missing chunks that no donor is being asked for."""
        taken: list[int] = []
        while self._queue and len(taken) < count:
            if (index := self._queue.popleft()) in self.missing and index not in taken:
                taken.append(index)
        return taken

    def take_back(self, requests: DonorRequests) -> None:
        """Make the chunks asked of one donor free to ask of any. One that still comes is used."""
        self._queue.extendleft(reversed(requests.asked))
        requests.asked.clear()

    def arrived(self, requests: DonorRequests, index: int, wire_bytes: int, now: float) -> None:
        if index == requests.probe and index in requests.asked:
            for lost in list(itertools.takewhile(lambda earlier: earlier != index, requests.asked)):
                del requests.asked[lost]
                self._queue.appendleft(lost)
            del requests.asked[index]  # its wait says nothing about the link
        requests.arrived(index, wire_bytes, now)

    def begin_store(self, index: int, donor: str, *, direct: bool) -> None:
        self.missing.remove(index)
        self.storing[index] = (donor, direct)

    def end_store(self, index: int, ok: bool) -> tuple[str, bool]:
        donor, direct = self.storing.pop(index)
        if ok:
            length = self.manifest.span(index)[1]
            self.done += length
            self.given[donor] += length
        else:
            self.missing.add(index)
            self._queue.appendleft(index)
        return donor, direct

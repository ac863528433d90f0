"""A model of membership and records: who hears whom, and who believes whom to be alive.

A record arrives at once over a working link, and within a beat through a third peer. A peer that
cannot be heard at all is dead after `peer_timeout`. One that is heard only through others is
unreachable. Each side comes to these beliefs by itself, so they differ for a while.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from zswarm.testing.sim.clock import Clock
from zswarm.wire.training import PeerProgress

_UNREACHABLE_AFTER = 0.6  # of peer_timeout


class SimHost:
    """One simulated process, which can freeze and crash, and what it believes of the others."""

    def __init__(self, clock: Clock, name: str, latency: float) -> None:
        self.clock, self.name, self.latency = clock, name, latency
        self.running = True
        self.frozen = False
        self.lag = 0.0  # added to all that it sends
        self.published: tuple[int, PeerProgress] | None = None  # with the record's version
        self.records: dict[str, tuple[int, PeerProgress]] = {}
        self.live = {name}
        self.unreachable: set[str] = set()
        self._inbox: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    @property
    def awake(self) -> bool:
        return self.running and not self.frozen

    def later(self, delay: float, fn: Callable[..., object], *args: Any) -> None:
        """Run something inside this process, which waits while it is frozen."""
        self.clock.after(delay, self._run, fn, args)

    def thaw(self) -> None:
        self.frozen = False
        inbox, self._inbox = self._inbox, []
        for fn, args in inbox:
            self._run(fn, args)

    def view_changed(self) -> None:
        raise NotImplementedError

    def _run(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self.frozen:
            self._inbox.append((fn, args))
        elif self.running:
            fn(*args)


class SimMembership:
    """The links between all hosts.

    Attributes:
        cuts: Counts the faults that hold up what one peer sends to another.
        bulk_cuts: The same for pairs whose pings and records still pass.
        on_beat: Called at each beat while anything is amiss, and when a death is seen at once.
    """

    def __init__(self, clock: Clock, peer_timeout: float) -> None:
        self._clock, self.peer_timeout = clock, peer_timeout
        self.hosts: dict[str, SimHost] = {}
        self.cuts: Counter[tuple[str, str]] = Counter()
        self.bulk_cuts: Counter[tuple[str, str]] = Counter()
        self.on_beat: Callable[[], object] = lambda: None
        self._silent_since: dict[tuple[str, str], float] = {}
        self._indirect_since: dict[tuple[str, str], float] = {}
        self._beating = False

    def linked(self, a: SimHost, b: SimHost) -> bool:
        cuts = self.cuts
        return not (cuts and (cuts[a.name, b.name] or cuts[b.name, a.name]))

    def moves_data(self, a: SimHost, b: SimHost) -> bool:
        bulk = self.bulk_cuts
        cut = bulk and (bulk[a.name, b.name] or bulk[b.name, a.name])
        return a.awake and b.awake and not cut and self.linked(a, b)

    def _hears(self, a: SimHost, b: SimHost) -> bool:
        return b.awake and (
            self.linked(a, b)
            or any(c.awake and self.linked(a, c) and self.linked(c, b) for c in self.hosts.values())
        )

    def join(self, host: SimHost) -> None:
        for other in self.hosts.values():
            if self._hears(host, other):
                host.live.add(other.name)
                other.live.add(host.name)
                if other.published is not None:
                    host.records[other.name] = other.published
        self.hosts[host.name] = host
        self.disturbed()

    def publish(self, host: SimHost, progress: PeerProgress) -> None:
        record = host.published = (host.published[0] + 1 if host.published else 0, progress)
        for other in self.hosts.values():
            if other is not host and other.running and not self.cuts.get((host.name, other.name)):
                delay = host.latency + other.latency + host.lag
                other.later(delay, self._deliver, other, host.name, record)

    def _deliver(self, host: SimHost, writer: str, record: tuple[int, PeerProgress]) -> None:
        if writer not in host.records or host.records[writer][0] < record[0]:
            host.records[writer] = record
            if writer in host.live:
                host.view_changed()

    def stop(self, host: SimHost, noticed: bool) -> None:
        """`noticed`: its connections close, as they do unless the machine loses power."""
        host.running = False
        for other in self.hosts.values() if noticed else ():
            if self.linked(host, other):
                other.later(host.latency + other.latency, self._bury, other, host.name)
        self.disturbed()

    def _bury(self, host: SimHost, dead: str) -> None:
        host.live.discard(dead)
        host.unreachable.discard(dead)
        host.view_changed()
        self.on_beat()

    def disturbed(self) -> None:
        """Call after each change to the hosts or the links."""
        if not self._beating:
            self._beating = True
            self._clock.after(self.peer_timeout / 5, self._beat)

    def _beat(self) -> None:
        self._beating = False
        changed: dict[SimHost, None] = {}
        for host, other in itertools.permutations(self.hosts.values(), 2):
            if host.awake and self._reconcile(host, other):
                changed[host] = None
        for host in changed:
            host.later(0.0, host.view_changed)
        self.cuts, self.bulk_cuts = +self.cuts, +self.bulk_cuts
        hosts = [host for host in self.hosts.values() if host.running]
        names = {host.name for host in hosts}
        if self.cuts or self.bulk_cuts or any(h.frozen or h.live != names for h in hosts):
            self.disturbed()
        self.on_beat()

    def _reconcile(self, host: SimHost, other: SimHost) -> bool:
        """Bring one belief up to date. Returns whether it has changed."""
        name, pair, now = other.name, (host.name, other.name), self._clock.now
        before = name in host.live, name in host.unreachable, host.records.get(name)
        if not self._hears(host, other):
            if now - self._silent_since.setdefault(pair, now) >= self.peer_timeout * 0.8:
                host.live.discard(name)
                host.unreachable.discard(name)
        else:
            self._silent_since.pop(pair, None)
            host.live.add(name)
            if other.published is not None and not other.lag:
                host.records[name] = other.published
            if self.linked(host, other):
                self._indirect_since.pop(pair, None)
                host.unreachable.discard(name)
            else:
                since = self._indirect_since.setdefault(pair, now)
                if now - since >= self.peer_timeout * (_UNREACHABLE_AFTER - 0.2):
                    host.unreachable.add(name)
        return before != (name in host.live, name in host.unreachable, host.records.get(name))

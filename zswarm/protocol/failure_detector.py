"""Finds out who has died: at once by a closed port, otherwise by silence that nobody disputes."""

from __future__ import annotations

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.membership import Membership
from zswarm.protocol.records import Records
from zswarm.wire.base import Payload
from zswarm.wire.gossip import Death, Gossip, IndirectPing, IndirectPong, Ping, Pong
from zswarm.wire.link import LinkDown

_PROBERS = 2
_MAX_ERRANDS = 256
_QUICK_REDIALS = 3  # a dying process may still accept the first
_CLIENT_GRACE = 0.3  # plus the round trips of a new connection
_RETRIES_A_TICK = 4


class FailureDetector(StateMachine):
    def __init__(self, ctx: Context, membership: Membership, records: Records) -> None:
        super().__init__(ctx)
        self._membership = membership
        self._records = records
        self._next_beat = 0.0
        self._ring_version = -1
        self._doubted: dict[str, None] = {}  # watched until they answer
        self._accused: set[str] = set()  # buried by others, and not heard from since
        self._redials: dict[str, int] = {}
        self._redial_by: dict[str, float] = {}  # clients, which we cannot dial ourselves
        self._errands: dict[str, dict[str, float]] = {}  # target -> who asked, and when
        membership.hearsay = self._on_hearsay
        self.messages = {
            Ping: self._on_ping,
            Pong: self._on_pong,
            IndirectPing: self._on_probe,
            IndirectPong: self._on_vouch,
        }

    def doubt(self, peer: str) -> None:
        if peer in self.ctx.view.live:
            self._doubted[peer] = None
            self.ctx.view.watched_since.setdefault(peer, self.ctx.now)
            self._ping(peer)

    def _on_hearsay(self, death: Death, old_news: bool) -> None:
        """Our own evidence outranks another's word, for the teller may be the one cut off."""
        ctx, view, peer = self.ctx, self.ctx.view, death.peer
        # A round may have only just begun to listen for a member that is perfectly well.
        needed = any(peer in peers for owner, peers in ctx.watched.items() if owner is not self)
        last_sign = view.last_sign(peer) if needed else view.heard.get(peer, 0.0)
        if not old_news and ctx.now - last_sign >= ctx.peer_timeout / 2:
            self._membership.bury(peer, death.reason, certain=False, witness=False)
        elif peer not in self._accused:
            self._accused.add(peer)
            ctx.send(peer, Gossip(deaths=(death,)))
            self.doubt(peer)
            # A client has no port whose refusal could confirm it. A listener that is in a round
            # with one has a connection to judge by, and a commit must not rest on less.
            if peer in view.clients and (view.me.address is None or not needed):
                self._expect_soon(peer)

    def _expect_soon(self, peer: str) -> None:
        ctx = self.ctx
        trips = ctx.view.round_trip
        grace = _CLIENT_GRACE + 8 * (trips.get(peer) or max(trips.values(), default=0.1))
        ctx.wake(self._redial_by.setdefault(peer, ctx.now + min(grace, ctx.peer_timeout)))

    def link_made(self, peer: str) -> None:
        if peer in self.ctx.view.live and peer not in self.ctx.view.round_trip:
            self._ping(peer)

    def link_failed(self, event: LinkDown) -> None:
        ctx, peer = self.ctx, event.peer
        member = ctx.view.live.get(peer)
        if member is None:
            return
        if event.refused:
            self._membership.bury(peer, "its process ended", certain=True)
            return
        self._redials[peer] = self._redials.get(peer, 0) + 1
        if self._redials[peer] <= _QUICK_REDIALS:
            self.doubt(peer)
        if peer in self._accused or (member.address is None and ctx.view.me.address is not None):
            self._expect_soon(peer)

    def tick(self) -> None:
        ctx, view = self.ctx, self.ctx.view
        beat = ctx.due(self._next_beat)
        if beat:
            self._next_beat = ctx.now + ctx.beat
            ctx.wake(self._next_beat)
            self._tidy()
        for peer, deadline in list(self._redial_by.items()):
            if ctx.due(deadline):
                del self._redial_by[peer]
                self._membership.bury(peer, "its connection closed", certain=False)
        watched = dict.fromkeys(self._doubted)
        for peers in ctx.watched.values():
            watched.update(dict.fromkeys(peers))
        watched.pop(ctx.me, None)
        pinged = False
        for peer in watched:
            if peer not in view.live:
                continue
            view.watched_since.setdefault(peer, ctx.now)
            silent_since = view.last_sign(peer)
            if ctx.due(silent_since + ctx.peer_timeout):
                reason = f"silent for {ctx.peer_timeout:g} s"
                self._membership.bury(peer, reason, certain=False)
            elif beat and ctx.now - silent_since > ctx.beat / 2:
                pinged = True
                self._ping(peer)
                if ctx.now - silent_since > 2 * ctx.beat:
                    self._ask_others(peer)
        if beat:
            view.watched_since = {p: at for p, at in view.watched_since.items() if p in watched}
            # Answers carry the digests that set off repairs, so one goes out even when all is busy.
            if not pinged and (live := [peer for peer in watched if peer in view.live]):
                self._ping(ctx.rng.choice(live))
        if view.dead and ((small := overlay.is_small(view)) or beat):
            self._retry_the_lost(_RETRIES_A_TICK if small else 1)

    def _tidy(self) -> None:
        ctx, view = self.ctx, self.ctx.view
        if self._ring_version != view.version:
            self._ring_version = view.version
            ctx.watch(self, overlay.watched(view))
        self._redials.clear()
        if self._errands:
            old = ctx.now - ctx.peer_timeout
            self._errands = {t: by for t, by in self._errands.items() if max(by.values()) > old}
        if len(view.heard) > len(view.live):  # senders that never became members
            view.heard = {peer: at for peer, at in view.heard.items() if peer in view.live}

    def peer_lost(self, peer: str, reason: str) -> None:
        self._settle(peer)

    def _retry_the_lost(self, most: int) -> None:
        """Partitions heal because the buried are pinged, ever more rarely."""
        ctx = self.ctx
        tries = 0
        for peer, grave in ctx.view.dead.items():
            if grave.retry_at <= ctx.now and not grave.death.left:
                age = ctx.now - grave.at
                pause = min(max(age / 4, ctx.beat), 6 * ctx.peer_timeout)
                grave.retry_at = ctx.now + pause * (8 if grave.certain else 1)
                if grave.member.address is not None:
                    self._ping(peer)
                    tries += 1
                    if tries == most:
                        return

    def _ping(self, peer: str) -> None:
        self.ctx.send(peer, Ping(self.ctx.real))

    def _ask_others(self, peer: str) -> None:
        ring = self.ctx.view.listeners
        drawn = self.ctx.rng.sample(ring, min(len(ring), _PROBERS + 2))
        for prober in [other for other in drawn if other not in (peer, self.ctx.me)][:_PROBERS]:
            self.ctx.send(prober, IndirectPing(peer))

    def _settle(self, peer: str) -> None:
        self._doubted.pop(peer, None)
        self._redial_by.pop(peer, None)
        self._accused.discard(peer)

    def _on_ping(self, sender: str, ping: Ping, _: Payload) -> None:
        self._settle(sender)
        digests = self.ctx.view.digest.total, self._records.digest.total
        self.ctx.send(sender, Pong(ping.stamp, *digests))

    def _on_pong(self, sender: str, pong: Pong, _: Payload) -> None:
        ctx, view = self.ctx, self.ctx.view
        self._settle(sender)
        if sender in view.live and pong.stamp is not None and pong.stamp <= ctx.real:
            # Queues only ever add to a round trip, so the estimate falls fast and rises slowly.
            sample = min(ctx.real - pong.stamp, ctx.peer_timeout)
            known = view.round_trip.get(sender, sample)
            view.round_trip[sender] = min(sample, known + (sample - known) / 8)
        for asker in self._errands.pop(sender, ()):
            ctx.send(asker, IndirectPong(sender))
        if (pong.members, pong.records) != (view.digest.total, self._records.digest.total):
            self._membership.sync(sender)

    def _on_probe(self, sender: str, probe: IndirectPing, _: Payload) -> None:
        known = probe.target in self.ctx.view.live and sender in self.ctx.view.live
        if known and len(self._errands) < _MAX_ERRANDS:
            self._errands.setdefault(probe.target, {})[sender] = self.ctx.now
            self._ping(probe.target)

    def _on_vouch(self, sender: str, vouch: IndirectPong, _: Payload) -> None:
        if vouch.target in self.ctx.view.live:
            self._settle(vouch.target)
            self.ctx.view.heard[vouch.target] = self.ctx.now

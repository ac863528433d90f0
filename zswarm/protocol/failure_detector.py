"""Finds out which peers have died, and which are alive but cannot be reached from here.

The scheme is that of SWIM: ping a peer, and if it does not answer, ask others to ping it. Only
watched peers are examined (see `Context.watch`). Each is in one of four states:

    healthy      It has answered our last ping.
    suspect      A ping of ours is unanswered. It is pinged again at every beat, and from the
                 next beat on, two other peers are asked to ping it as well.
    unreachable  Another peer got an answer, and our own next ping still got none. The peer is in
                 `view.unreachable`, and is pinged as a suspect is.
    dead         Nothing was heard of it for `peer_timeout`, not even through others. Or its port
                 refused a connection. It is in `view.dead`, and is pinged ever more rarely.

A suspect or unreachable peer stays watched until its `Pong` makes it healthy, or until it is dead.
Any message from a dead peer makes it healthy again.
"""

from __future__ import annotations

from collections.abc import Callable

from zswarm.protocol import overlay
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.membership import Membership
from zswarm.protocol.records import Records
from zswarm.wire.base import Payload
from zswarm.wire.gossip import Death, Gossip, IndirectPing, IndirectPong, Ping, Pong
from zswarm.wire.link import Disconnect, LinkDown

_INDIRECT_PINGERS = 2
_MAX_INDIRECT_TARGETS = 256
_TALKING_PEERS_A_BEAT = 3  # enough for the two successors on the ring and a host
_QUICK_REDIALS = 3  # a dying process may still accept the first
_CLIENT_GRACE = 0.3  # seconds, plus the round trips of a new connection
_DEAD_PINGS_A_TICK = 4


class FailureDetector(StateMachine):
    def __init__(
        self,
        ctx: Context,
        membership: Membership,
        records: Records,
        on_disconnect: Callable[[str], None],
    ) -> None:
        """`on_disconnect` is told of each live peer whose connections this machine closes."""
        super().__init__(ctx)
        self._membership = membership
        self._records = records
        self._on_disconnect = on_disconnect
        self._next_beat = 0.0
        self._ring_version = -1
        self._unanswered: dict[str, float] = {}  # suspect or unreachable -> our first such ping
        self._last_chances: dict[str, tuple[float, str]] = {}  # suspect -> deadline, who reached it
        self._disconnect_at: dict[str, float] = {}  # for each unreachable peer
        self._reported_dead: set[str] = set()  # by others, and not heard of since
        self._redials: dict[str, int] = {}  # during this beat
        self._reconnect_by: dict[str, float] = {}  # these are dead unless they answer by then
        self._indirect: dict[str, dict[str, float]] = {}  # target -> who asked us to ping, and when
        membership.on_death_report = self._on_death_report
        self.messages = {
            Ping: self._on_ping,
            Pong: self._on_pong,
            IndirectPing: self._on_indirect_ping,
            IndirectPong: self._on_indirect_pong,
        }

    # What the network and other peers report

    def link_made(self, peer: str) -> None:
        """Measure the round trip to a new acquaintance."""
        if peer in self.ctx.view.live and peer not in self.ctx.view.round_trip:
            self._ping(peer)

    def link_failed(self, event: LinkDown) -> None:
        """A refused port proves a death. Any other failure makes the peer a suspect."""
        view, peer = self.ctx.view, event.peer
        member = view.live.get(peer)
        if member is None:
            return
        if event.refused:
            self._membership.declare_dead(peer, "its process ended", certain=True)
            return
        self._redials[peer] = self._redials.get(peer, 0) + 1
        if self._redials[peer] <= _QUICK_REDIALS:
            self._suspect(peer)
        # We cannot dial a client. One that lives dials us again at once, if it can reach us.
        should_redial = member.address is None and view.me.address is not None
        if peer in self._reported_dead or (should_redial and peer not in view.unreachable):
            self._expect_answer_soon(peer)

    def peer_lost(self, peer: str, reason: str) -> None:
        self._stop_suspecting(peer)

    def _on_death_report(self, death: Death, old_news: bool) -> None:
        """Believe it only if the peer is silent here too: the reporter may be the one cut off."""
        ctx, view, peer = self.ctx, self.ctx.view, death.peer
        # A round may have only just begun to listen for a member that is perfectly well.
        needed = any(peer in peers for owner, peers in ctx.watched.items() if owner is not self)
        silent_since = view.silent_since(peer) if needed else view.heard.get(peer, 0.0)
        if not old_news and ctx.now - silent_since >= ctx.peer_timeout / 2:
            self._membership.declare_dead(peer, death.reason, certain=False, witness=False)
        elif peer not in self._reported_dead:
            self._reported_dead.add(peer)
            ctx.send(peer, Gossip(deaths=(death,)))  # if it lives, it refutes this to everyone
            self._suspect(peer)
            # A client has no port whose refusal could confirm the report. But a listener that is
            # in a round with it has a connection to judge by, and a commit must not rest on less.
            if peer in view.clients and (view.me.address is None or not needed):
                self._expect_answer_soon(peer)

    def _expect_answer_soon(self, peer: str) -> None:
        ctx = self.ctx
        grace = min(_CLIENT_GRACE + 8 * self._round_trip(peer), ctx.peer_timeout)
        ctx.wake(self._reconnect_by.setdefault(peer, ctx.now + grace))

    def _round_trip(self, peer: str) -> float:
        known = self.ctx.view.round_trip
        return known.get(peer) or max(known.values(), default=0.1)

    # The passing of time

    def tick(self) -> None:
        ctx, view = self.ctx, self.ctx.view
        beat = ctx.due(self._next_beat)
        if beat:
            self._next_beat = ctx.now + ctx.beat
            ctx.wake(self._next_beat)
            self._watch_the_ring()
            self._forget_old_entries()
        for peer, deadline in list(self._reconnect_by.items()):
            if ctx.due(deadline):
                del self._reconnect_by[peer]
                self._membership.declare_dead(peer, "its connection closed", certain=False)
        watched = dict.fromkeys(self._unanswered)
        for peers in ctx.watched.values():
            watched.update(dict.fromkeys(peers))
        watched.pop(ctx.me, None)
        for peer in watched:
            if peer in view.live:
                view.watched_since.setdefault(peer, ctx.now)
                if ctx.due(view.silent_since(peer) + ctx.peer_timeout):
                    reason = f"silent for {ctx.peer_timeout:g} s"
                    self._membership.declare_dead(peer, reason, certain=False)
        self._check_links()  # before this beat's pings, which a disconnect would throw away
        if beat:
            view.watched_since = {p: at for p, at in view.watched_since.items() if p in watched}
            self._ping_the_watched([peer for peer in watched if peer in view.live])
        if view.dead and ((small := overlay.is_small(view)) or beat):
            self._ping_the_dead(_DEAD_PINGS_A_TICK if small else 1)

    def _watch_the_ring(self) -> None:
        view = self.ctx.view
        if self._ring_version != view.version:
            self._ring_version = view.version
            self.ctx.watch(self, overlay.watched(view))

    def _forget_old_entries(self) -> None:
        view, old = self.ctx.view, self.ctx.now - self.ctx.peer_timeout
        self._redials.clear()
        if self._indirect:
            self._indirect = {t: by for t, by in self._indirect.items() if max(by.values()) > old}
        if len(view.heard) > len(view.live):  # senders that never became members
            view.heard = {peer: at for peer, at in view.heard.items() if peer in view.live}

    def _check_links(self) -> None:
        ctx, view = self.ctx, self.ctx.view
        for peer, (deadline, witness) in list(self._last_chances.items()):
            if not ctx.due(deadline):
                continue
            del self._last_chances[peer]
            if peer in view.live and not self._is_overdue(witness):
                view.set_reachable(peer, False)
                ctx.note(f"{view.label(peer)} is alive, but cannot be reached from here")
                self._disconnect_at[peer] = self._unanswered[peer] + ctx.peer_timeout
        # TCP doubles its pause after each lost packet, so an old connection could stay silent for
        # as long again as the outage lasted. A new one works as soon as the link does.
        for peer, deadline in list(self._disconnect_at.items()):
            if peer in view.live and ctx.now >= deadline:
                self._disconnect_at[peer] = ctx.now + ctx.peer_timeout
                ctx.emit(Disconnect(peer))
                self._on_disconnect(peer)

    def _ping_the_watched(self, peers: list[str]) -> None:
        ctx, view = self.ctx, self.ctx.view
        talking = []
        for peer in peers:
            silence = ctx.now - view.silent_since(peer)
            if peer in self._unanswered:
                self._ping(peer)
                # Of an unreachable peer we only need to know, in time, that it still lives.
                if self._is_overdue(peer) and (
                    peer not in view.unreachable or silence > 1.5 * ctx.beat
                ):
                    self._ask_others_to_ping(peer)
            elif silence > ctx.beat / 2:
                self._suspect(peer)
            elif ctx.now - view.heard.get(peer, 0.0) <= ctx.beat:
                talking.append(peer)
        # A peer that we hear may still not hear us. Its `Pong` also carries the digests that set
        # off repairs. A sample is enough, since the members of a round watch us in turn.
        if len(talking) > _TALKING_PEERS_A_BEAT:
            talking = ctx.rng.sample(talking, _TALKING_PEERS_A_BEAT)
        for peer in talking:
            self._suspect(peer)

    def _ping_the_dead(self, most: int) -> None:
        """Ping up to `most` dead listeners whose turn has come. This is how partitions heal."""
        ctx = self.ctx
        pinged = 0
        for peer, dead in ctx.view.dead.items():
            if dead.retry_at <= ctx.now and not dead.death.left:
                pause = min(max((ctx.now - dead.at) / 4, ctx.beat), 6 * ctx.peer_timeout)
                dead.retry_at = ctx.now + pause * (8 if dead.certain else 1)
                if dead.member.address is not None:
                    self._ping(peer)
                    pinged += 1
                    if pinged == most:
                        return

    # Suspects

    def _ping(self, peer: str) -> None:
        self.ctx.send(peer, Ping(self.ctx.real))

    def _suspect(self, peer: str) -> None:
        """Ping a live peer, and watch it until it answers."""
        ctx = self.ctx
        self._unanswered.setdefault(peer, ctx.now)
        ctx.view.watched_since.setdefault(peer, ctx.now)
        self._ping(peer)

    def _is_overdue(self, peer: str) -> bool:
        return self.ctx.now - self._unanswered.get(peer, self.ctx.now) > self.ctx.beat / 2

    def _ask_others_to_ping(self, peer: str) -> None:
        ctx, view = self.ctx, self.ctx.view
        count = min(len(view.listeners), _INDIRECT_PINGERS + 2 + len(view.unreachable))
        drawn = ctx.rng.sample(view.listeners, count)
        usable = [p for p in drawn if p not in (peer, ctx.me) and p not in view.unreachable]
        for other in usable[:_INDIRECT_PINGERS]:
            ctx.send(other, IndirectPing(peer))

    def _note_alive(self, peer: str) -> None:
        self._reconnect_by.pop(peer, None)
        self._reported_dead.discard(peer)

    def _stop_suspecting(self, peer: str) -> None:
        self._note_alive(peer)
        for table in (self._unanswered, self._last_chances, self._disconnect_at):
            table.pop(peer, None)

    # Messages

    def _on_ping(self, sender: str, ping: Ping, _: Payload) -> None:
        self._note_alive(sender)
        digests = self.ctx.view.digest.total, self._records.digest.total
        self.ctx.send(sender, Pong(ping.stamp, *digests))

    def _on_pong(self, sender: str, pong: Pong, _: Payload) -> None:
        ctx, view = self.ctx, self.ctx.view
        self._stop_suspecting(sender)
        # Or its next broken link might bring no ping, and a client would be judged unasked.
        self._redials.pop(sender, None)
        if sender in view.unreachable:
            view.set_reachable(sender, True)
            ctx.note(f"{view.label(sender)} can be reached again")
        elif sender in view.live and pong.stamp is not None and pong.stamp <= ctx.real:
            # Queues only ever add to a round trip, so the estimate falls fast and rises slowly.
            sample = min(ctx.real - pong.stamp, ctx.peer_timeout)
            known = view.round_trip.get(sender, sample)
            view.round_trip[sender] = min(sample, known + (sample - known) / 8)
        for asker in self._indirect.pop(sender, ()):
            ctx.send(asker, IndirectPong(sender))
        if (pong.members, pong.records) != (view.digest.total, self._records.digest.total):
            self._membership.sync(sender)

    def _on_indirect_ping(self, sender: str, request: IndirectPing, _: Payload) -> None:
        ctx, target = self.ctx, request.target
        known = target in ctx.view.live and sender in ctx.view.live
        if known and len(self._indirect) < _MAX_INDIRECT_TARGETS:
            self._indirect.setdefault(target, {})[sender] = ctx.now
            self._ping(target)
            # This makes the target try the link from its side. Either it learns of the fault too,
            # or it opens the connection that a firewall kept the asker from opening.
            ctx.send(target, IndirectPong(sender))

    def _on_indirect_pong(self, sender: str, answer: IndirectPong, _: Payload) -> None:
        ctx, view, peer = self.ctx, self.ctx.view, answer.target
        if peer not in view.live or peer == ctx.me:
            return
        self._note_alive(peer)
        view.heard[peer] = ctx.now
        if peer in view.unreachable or peer in self._last_chances:
            return
        # A peer that was only frozen answers everyone again now. So it gets one more ping, and
        # the time to answer that over a new connection. The sender is pinged as well: if neither
        # answers, the fault is in our own uplink and not in the link to this peer.
        if self._is_overdue(peer) and sender in view.live:
            deadline = ctx.now + 0.6 * ctx.beat + 4 * self._round_trip(peer)
            self._last_chances[peer] = deadline, sender
            ctx.wake(deadline)
            self._suspect(sender)
        self._suspect(peer)

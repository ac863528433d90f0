"""Gossip: spreads cards, deaths, records and revocations, and repairs what a peer has missed.

In our view, another peer is in one of these states:

    unknown    Its card arrives -> live.
    live       The failure detector declares it dead -> dead. It says goodbye -> left.
    dead       A message from it, or a newer card -> live. After an hour -> unknown.
    left       As dead, but only a newer card brings it back.
    revoked    Its member is revoked. As left, but nothing brings it back.

The owner signs each revocation by itself, and a peer keeps all that it has seen. So they may arrive
in any order, and an old message takes none back.

A peer that hears of its own death refutes it with a newer card. News is sent once and may be lost.
The repair is `Sync`: a peer whose digests differ from another's asks for the buckets that differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from zswarm.protocol import overlay
from zswarm.protocol.digest import bucket
from zswarm.protocol.machine import Context, StateMachine
from zswarm.protocol.records import Records
from zswarm.protocol.view import DeadPeer
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.gossip import Death, Gossip, Record, Sync
from zswarm.wire.link import Disconnect, Expel, RevocationFound
from zswarm.wire.member import Member, Revocation

News = Member | Death | Record | Revocation

_BATCH_SECONDS = 0.1  # how long a large swarm gathers news before passing it on
_DEATH_JITTER = 0.03  # many notice one death at once; the first to tell spares the rest
_REMEMBER_DEAD_SECONDS = 3600.0
_MAX_DEAD = 1024
_REVOKED = "it was revoked"
_BATCH_BYTES = limits.MAX_HEADER_BYTES // 2


@dataclass(slots=True)
class StoreRecord:
    key: str
    subkey: str | None
    value: bytes
    ttl: float


@dataclass(slots=True)
class StoreRefused:
    key: str


@dataclass(slots=True)
class MemberRevoked:
    """Action: this revocation is new here. If it names our own member, this peer should stop."""

    revocation: Revocation


class Membership(StateMachine):
    def __init__(
        self,
        ctx: Context,
        records: Records,
        sign: Callable[[Member], Member],
        verify: Callable[[Member], bool],
        verify_revocation: Callable[[Revocation], bool],
    ) -> None:
        super().__init__(ctx)
        self._records = records
        self._sign = sign
        self._verify = verify
        self._verify_revocation = verify_revocation
        self._news: list[News] = []
        self._flush_at = math.inf
        self._synced: dict[str, float] = {}  # when we last sent each peer a `Sync`
        self._answered: dict[str, tuple[float, int]] = {}  # since when, and how many `Sync`s
        self.lost: list[tuple[str, str]] = []  # deaths that the other machines have yet to hear
        self.on_death_report: Callable[[Death, bool], None] = lambda death, old_news: None
        self.repaired: Callable[[str], None] = lambda peer: None  # it has answered a `Sync`
        self.messages = {Gossip: self._on_gossip, Sync: self._on_sync}
        self.commands = {
            StoreRecord: self._on_store,
            RevocationFound: lambda found: self._learn_revocation(found.revocation),
        }

    @property
    def published(self) -> bool:
        """Whether others may know of us. Until then our card has incarnation 0."""
        return self.ctx.view.me.incarnation > 0

    def publish(self, **changes: Any) -> None:
        """Sign and spread our next card, with these fields changed."""
        me = self.ctx.view.me
        self.ctx.view.put(self._sign(replace(me, incarnation=me.incarnation + 1, **changes)))
        self._spread(self.ctx.view.me)

    def learn(self, member: Member) -> bool:
        """Keep a card if it is newer than ours. Returns whether it was, or raises `Malformed`."""
        view = self.ctx.view
        if member.id == self.ctx.me or member.incarnation == 0 or member.member in view.revoked:
            return False
        known = view.card(member.id)
        if known is not None and known.incarnation >= member.incarnation:
            return False
        if known is None and len(view.live) >= limits.MAX_MEMBERS - _MAX_DEAD:
            self.ctx.counters["members_refused"] += 1
            return False
        if not self._verify(member):
            raise Malformed(f"a forged card for {member.id}")
        arrived = member.id not in view.live
        view.put(member)
        if arrived and member.role != "observer":
            self.ctx.note(f"{view.label(member.id)} joined", member.id)
        if not overlay.is_small(view):
            self._spread(member)
        return True

    def declare_dead(self, peer: str, reason: str, *, certain: bool, witness: bool = True) -> None:
        """Move a live peer to `view.dead`, close its connections, and tell the others.

        `certain`: it left or its port is closed. `witness`: we saw this ourselves. In a small swarm
        only a witness tells the others, since they have all heard the same report.
        """
        ctx, view = self.ctx, self.ctx.view
        member = view.remove(peer)
        if member is None:
            return
        death = Death(peer, member.incarnation, reason[:200], left=False)
        view.dead[peer] = DeadPeer(member, death, ctx.now, certain, ctx.now + ctx.beat)
        if len(view.dead) > _MAX_DEAD:
            del view.dead[next(iter(view.dead))]
        view.unreachable.discard(peer)
        for table in (view.heard, view.watched_since, view.round_trip):
            table.pop(peer, None)
        if member.role != "observer":
            ctx.counters["peers_lost"] += 1
            ctx.note(f"{view.label(peer)} is gone: {reason}", peer)
        ctx.emit(Disconnect(peer))
        self.lost.append((peer, reason))
        if not overlay.is_small(view):
            self._spread(death)
        elif witness:
            self._queue(death, ctx.rng.uniform(0, _DEATH_JITTER))

    def revive(self, peer: str) -> None:
        """A dead peer has spoken. Tell it of its death, so that it refutes that to everyone."""
        dead = self.ctx.view.dead[peer]
        if not dead.death.left:
            self.ctx.view.put(dead.member)
            self.ctx.note(f"{self.ctx.view.label(peer)} is back", peer)
            self.ctx.send(peer, Gossip(deaths=(dead.death,)))

    def sync(self, peer: str, *, mutual: bool = True, force: bool = False) -> None:
        """Ask a peer for what it knows and we do not: at most once a beat, unless `force`."""
        ctx = self.ctx
        if self.published and (force or ctx.now >= self._synced.get(peer, -math.inf) + ctx.beat):
            self._synced[peer] = ctx.now
            members, records = ctx.view.digest.buckets, self._records.digest.buckets
            ctx.send(peer, Sync(ctx.view.me, tuple(members), tuple(records), mutual))

    def tick(self) -> None:
        ctx = self.ctx
        if self._news and ctx.due(self._flush_at):
            news, self._news, self._flush_at = self._news, [], math.inf
            self._send_news(overlay.neighbours(ctx.view), [n for n in news if self._still_true(n)])
        dead = ctx.view.dead
        while dead and ctx.now > (oldest := next(iter(dead.values()))).at + _REMEMBER_DEAD_SECONDS:
            del dead[oldest.member.id]
        if self._synced or self._answered:
            old = ctx.now - ctx.beat
            self._synced = {peer: at for peer, at in self._synced.items() if at > old}
            self._answered = {peer: use for peer, use in self._answered.items() if use[0] > old}

    def view_changed(self) -> None:
        """A client replaces the relays that it has lost."""
        view = self.ctx.view
        if self.published and view.me.address is None:
            relays = overlay.choose_relays(view)
            if relays and relays != view.me.relays:
                self.publish(relays=relays)

    def leave(self) -> None:
        if self.published:
            goodbye = Death(self.ctx.me, self.ctx.view.me.incarnation, "it left", left=True)
            self._send_news(overlay.neighbours(self.ctx.view), [*self._news, goodbye])

    def _learn_revocation(self, revocation: Revocation) -> None:
        ctx, view, name = self.ctx, self.ctx.view, revocation.member
        if name in view.revoked:
            return
        if not self._verify_revocation(revocation):
            raise Malformed("a revocation that the swarm's owner did not sign")
        view.revoke(revocation)
        ctx.emit(MemberRevoked(revocation))
        if name == view.me.member:
            return
        ctx.emit(Expel(revocation))  # before `Disconnect`, which would leave its peers untold
        for peer in [peer for peer, card in view.live.items() if card.member == name]:
            self.declare_dead(peer, _REVOKED, certain=True, witness=False)
        for dead in view.dead.values():
            if dead.member.member == name:
                dead.death = replace(dead.death, reason=_REVOKED, left=True)
        # Each peer passes it on, in a small swarm too: its sender may be gone in a moment.
        self._spread(revocation)

    def _on_store(self, store: StoreRecord) -> None:
        record = self._records.write(store.key, store.subkey, store.value, store.ttl)
        if record is None:
            self.ctx.emit(StoreRefused(store.key))
        else:
            self._spread(record)

    def _on_sync(self, sender: str, sync: Sync, _: Payload) -> None:
        ctx, view = self.ctx, self.ctx.view
        if sync.card.id != sender:
            raise Malformed("a sync with another peer's card")
        since, count = self._answered.get(sender, (ctx.now, 0))
        self._answered[sender] = (since, count + 1)
        if count >= 4:  # a small request must not buy unbounded answers
            ctx.counters["syncs_refused"] += 1
            return
        self.learn(sync.card)
        buckets = view.digest.differing(sync.members)
        news: list[News] = []
        if buckets:
            news += [revoked for name, revoked in view.revoked.items() if bucket(name) in buckets]
            news += [m for m in view.live.values() if m.incarnation and bucket(m.id) in buckets]
            news += [dead.death for peer, dead in view.dead.items() if bucket(peer) in buckets]
        if stale := self._records.digest.differing(sync.records):
            news += self._records.in_buckets(stale)
        self._send_news([sender], news, repair=True)
        if sync.mutual and (buckets or stale):
            self.sync(sender, mutual=False)

    def _on_gossip(self, sender: str, gossip: Gossip, _: Payload) -> None:
        view = self.ctx.view
        for revocation in gossip.revocations:
            self._learn_revocation(revocation)
        strangers: list[Member] = []
        for member in gossip.members:
            stranger = member.id not in view.live
            if self.learn(member):
                if stranger and gossip.repair and member.id != sender:
                    strangers.append(member)
            elif (dead := view.dead.get(member.id)) is not None and gossip.repair:
                dead.retry_at = min(dead.retry_at, self.ctx.now)  # alive for others: look again
                self.ctx.wake(self.ctx.now)
        if strangers and overlay.is_small(view):
            # Nobody forwards news in a small swarm, so the two sides are introduced here.
            new = {member.id for member in strangers}
            self._send_news([member.id for member in strangers], [view.me])
            others = (p for p in overlay.neighbours(view) if p != sender and p not in new)
            self._send_news(others, list(strangers), repair=True, last=False)
        for death in gossip.deaths:
            self._on_death(sender, death, gossip.repair)
        for record in gossip.records:
            if self._records.merge(record) and not gossip.repair and not overlay.is_small(view):
                self._spread(record)
        if gossip.last:
            self.repaired(sender)

    def _on_death(self, sender: str, death: Death, old_news: bool) -> None:
        ctx, view = self.ctx, self.ctx.view
        peer = death.peer
        if peer == ctx.me:
            if death.incarnation == view.me.incarnation:
                self.publish()
            ctx.send(sender, Gossip(members=(view.me,)))
            return
        member = view.live.get(peer)
        if peer == sender and death.left:
            self.declare_dead(peer, "it left", certain=True)  # its goodbye may not have reached all
            if (dead := view.dead.get(peer)) is not None:
                dead.death, dead.retry_at = replace(dead.death, left=True), math.inf
        elif member is None:
            # Another peer has announced this death first, so we need not.
            if self._news and overlay.is_small(view):
                self._news = [n for n in self._news if not (type(n) is Death and n.peer == peer)]
        elif death.incarnation >= member.incarnation:
            self.on_death_report(death, old_news)

    def _still_true(self, news: News) -> bool:
        """False for the death of a peer that came back while the news was queued."""
        return not isinstance(news, Death) or news.peer not in self.ctx.view.live

    def _spread(self, news: News) -> None:
        if overlay.is_small(self.ctx.view):
            self._send_news(overlay.neighbours(self.ctx.view), [news])
        else:
            self._queue(news, _BATCH_SECONDS)

    def _queue(self, news: News, delay: float) -> None:
        if len(self._news) < limits.MAX_MEMBERS:  # whatever is left out, a repair brings
            self._news.append(news)
        self._flush_at = min(self._flush_at, self.ctx.now + delay)
        self.ctx.wake(self._flush_at)

    def _send_news(
        self, peers: Iterable[str], news: list[News], *, repair: bool = False, last: bool = True
    ) -> None:
        """Send news in messages of bounded size. `last` marks the end of an answer to `Sync`."""
        if not news and not repair:
            return
        batches: list[list[News]] = [[]]
        size = 0
        for item in news:
            cost = _upper_size(item)
            if len(batches[-1]) == limits.MAX_GOSSIP_ITEMS or size + cost > _BATCH_BYTES:
                batches.append([])
                size = 0
            batches[-1].append(item)
            size += cost
        messages = [
            Gossip(
                tuple(item for item in batch if isinstance(item, Member)),
                tuple(item for item in batch if isinstance(item, Death)),
                tuple(item for item in batch if isinstance(item, Record)),
                repair,
                repair and last and batch is batches[-1],
                tuple(item for item in batch if isinstance(item, Revocation)),
            )
            for batch in batches
        ]
        for peer in peers:
            for message in messages:
                self.ctx.send(peer, message)


def _upper_size(news: News) -> int:
    if isinstance(news, Record):
        return len(news.value) + 2000
    return 4000 + 1000 * len(news.offers) if isinstance(news, Member) else 1000

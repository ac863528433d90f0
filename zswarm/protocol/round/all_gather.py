"""Brings every contributor's chunks to every other, each of which then reduces them itself.

Sparse chunks need this, since their sum is dense. A listener sends its chunks to the other
listeners itself. Each client has one listener as its *hub*, which passes on the client's chunks and
brings it everybody else's. So a chunk takes at most three hops:

    client -> its hub -> another listener -> that one's clients

A client that the host has given a share has direct links, and acts as a listener here.

On each member a chunk passes through these stages:

    arriving   `Broadcast`s come in, and our own is encoded. Each is passed on as credit allows.
    reducing   All have come -> `Reduce`, unless this member is auxiliary.
    finished   It is reduced and passed on -> `BroadcastCredit` to those who send to us.

A member may be sent chunks up to `window` beyond those that it has finished. Finishing a chunk
needs only the credit that earlier chunks gave, so no cycle of members can wait for each other.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from zswarm.protocol.machine import Context
from zswarm.protocol.round.exchange import Exchange
from zswarm.protocol.round.work import Encode, Encoded, Reduce, Reduced
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, Broadcast, BroadcastCredit, DataMessage, GroupMember


def hubs(members: Sequence[GroupMember]) -> list[int]:
    """Each rank's hub. Clients without a share go to the others by their shares."""
    sharers = [rank for rank, member in enumerate(members) if member.share > 0]
    clients = dict.fromkeys(sharers, 0)
    chosen = []
    for rank, member in enumerate(members):
        hub = rank
        if member.mode is Mode.CLIENT and not member.share:
            hub = min(sharers, key=lambda r: (clients[r] + 0.5) / members[r].share)
            clients[hub] += 1
        chosen.append(hub)
    return chosen


class AllGather(Exchange):
    def __init__(self, ctx: Context, begin: Begin, me: int, sizes: Sequence[int]) -> None:
        super().__init__(ctx, begin, me)
        members, hub = begin.members, hubs(begin.members)
        self._chunks = len(sizes)
        self._contributes = members[me].mode is not Mode.AUX
        takers = sorted({*self.contributors, *(hub[rank] for rank in self.contributors)})

        def sender(origin: int, taker: int) -> int:
            if hub[taker] != taker:
                return hub[taker]
            return origin if hub[origin] == taker else hub[origin]

        origins = [rank for rank, member in enumerate(members) if member.weight > 0]
        origins = origins if me in takers else []
        self._source = {origin: sender(origin, me) for origin in origins if origin != me}
        # Each member starts with another taker, so that no link is everyone's first.
        takers.sort(key=lambda rank: (rank - me) % len(members))
        self._targets = {
            origin: [t for t in takers if t not in (me, origin) and sender(origin, t) == me]
            for origin in origins
        }
        self._payloads: dict[int, dict[int, Payload]] = {origin: {} for origin in origins}
        self._have = dict.fromkeys(origins, 0)  # the chunks of each origin that came, in order
        self._sent = {(o, target): 0 for o, targets in self._targets.items() for target in targets}
        self._credit = {target: begin.window for _, target in self._sent}  # may go below this index
        self._next_encode = self._next_reduce = 0
        self._reduced: set[int] = set()
        self._finished = 0 if origins else self._chunks
        self._since = dict.fromkeys([*self._source.values(), *self._credit], ctx.now)

    @property
    def done(self) -> bool:
        return self._finished == self._chunks

    def owner(self, chunk: int) -> int:
        return self._me

    def start(self) -> None:
        self._encode_ahead()

    def owed(self) -> dict[int, float]:
        return {o: self._since[o] for o in self._late_origins() if self._source[o] == o}

    def awaited(self) -> dict[int, float]:
        hubs = [self._source[o] for o in self._late_origins() if self._source[o] != o]
        full = [target for (o, target), sent in self._sent.items() if sent < self._have[o]]
        return {rank: self._since[rank] for rank in hubs + full}

    def on_data(self, rank: int, message: DataMessage, payload: Payload) -> None:
        if isinstance(message, Broadcast):
            origin, index = message.origin, message.index
            if self._source.get(origin) != rank or payload is None:
                raise Malformed("a chunk that its sender is not to bring us")
            if not self._have[origin] <= index < self._limit or index in self._payloads[origin]:
                raise Malformed("a chunk that came twice, or is beyond the sender's credit")
            self._arrived(rank, payload)
            self._take(origin, index, payload)
        elif isinstance(message, BroadcastCredit) and rank in self._credit:
            self._arrived(rank, None)
            self._credit[rank] = max(self._credit[rank], message.count + self._begin.window)
            for origin in self._targets:
                self._pass_on(origin, rank)
            self._encode_ahead()
            self._advance()
        else:
            raise Malformed("a message that has no place in this all-gather")

    def on_encoded(self, event: Encoded) -> None:
        self.progress_at = self._ctx.now
        self._take(self._me, event.chunk, event.payload)

    def on_reduced(self, event: Reduced) -> None:
        self.progress_at = self._ctx.now
        self._reduced.add(event.chunk)
        self._note_outliers(event)
        self._advance()

    @property
    def _limit(self) -> int:
        """Our senders have the credit for the chunks below this."""
        return min(self._finished + self._begin.window, self._chunks)

    def _late_origins(self) -> list[int]:
        return [origin for origin in self._source if self._have[origin] < self._limit]

    def _encode_ahead(self) -> None:
        """As far as the fastest taker allows, so that it never waits for a slower one."""
        if self._me in self._have:
            credits = [self._credit[target] for target in self._targets[self._me]]
            while self._next_encode < min(max([self._limit, *credits]), self._chunks):
                self._ctx.emit(Encode(self._begin.round, self._next_encode))
                self._next_encode += 1

    def _take(self, origin: int, index: int, payload: Payload) -> None:
        """Workers may finish out of order, but chunks are passed on and reduced in order."""
        payloads = self._payloads[origin]
        payloads[index] = payload
        while self._have[origin] in payloads:
            self._have[origin] += 1
        for target in self._targets[origin]:
            self._pass_on(origin, target)
        self._advance()

    def _pass_on(self, origin: int, target: int) -> None:
        if (sent := self._sent.get((origin, target))) is not None:
            for index in range(sent, min(self._have[origin], self._credit[target])):
                message = Broadcast(self._begin.round, origin, index)
                self._send(target, message, self._payloads[origin][index])
                self._sent[origin, target] = index + 1

    def _advance(self) -> None:
        whole = min(self._have.values())
        while self._contributes and (index := self._next_reduce) < whole:
            self._next_reduce += 1
            rows = [
                self._payloads[r][index] if r in self._have else None for r in self.contributors
            ]
            self._ctx.emit(Reduce(self._begin.round, index, rows, index + 1 == self._chunks))
        if self._finished in self._reduced or not self._contributes:
            self._finish_up_to(min(itertools.chain([whole], self._sent.values())))

    def _finish_up_to(self, stop: int) -> None:
        before, limit = self._finished, self._limit
        while self._finished < stop and (self._finished in self._reduced or not self._contributes):
            self._reduced.discard(self._finished)
            for payloads in self._payloads.values():
                del payloads[self._finished]
            self._finished += 1
        # Once the credit covers the last chunk none is sent, so a small round has none at all.
        if self._finished > before and limit < self._chunks:
            for origin, source in self._source.items():
                if self._have[origin] == limit:
                    self._since[source] = self._ctx.now  # it was out of credit until now
            for source in dict.fromkeys(self._source.values()):
                self._send(source, BroadcastCredit(self._begin.round, self._finished), None)
            self._encode_ahead()

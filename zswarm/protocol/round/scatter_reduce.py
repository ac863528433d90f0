"""Moves one member's chunks out to their reducers, and brings the results back.

A chunk passes through these stages. Each capitalised word is an action of `work.py` or a message:

    contributor   Encode -> Chunk ->                               -> Stage
    reducer                          Reduce, once all came -> Result

A contributor may have `window` chunks at a reducer whose results it lacks. Each result is the
credit for one more, which bounds the bytes in flight both ways without a message of its own.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from zswarm.protocol.machine import Context
from zswarm.protocol.round.exchange import Exchange
from zswarm.protocol.round.work import Encode, Encoded, Reduce, Reduced, Stage
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, Chunk, DataMessage, Result


def split(sizes: Sequence[int], shares: Sequence[float]) -> list[range]:
    """The chunks that each rank reduces. Integer arithmetic gives all members the same answer."""
    parts = [round(share * 2**30) for share in shares]
    starts = [0, *itertools.accumulate(max(size, 1) for size in sizes)]
    total, whole = starts.pop(), sum(parts)
    bounds = [
        bisect.bisect_left(starts, -(-total * part // whole))
        for part in itertools.accumulate(parts, initial=0)
    ]
    return [range(low, high) for low, high in itertools.pairwise(bounds)]


class ScatterReduce(Exchange):
    def __init__(self, ctx: Context, begin: Begin, me: int, sizes: Sequence[int]) -> None:
        super().__init__(ctx, begin, me)
        self._sizes = sizes
        members = begin.members
        self._shares = split(sizes, [member.share for member in members])
        self._stops = [share.stop for share in self._shares]
        self._mine = self._shares[me]
        self._senders = [rank for rank in self.contributors if rank != me] if self._mine else []
        self._contributes = members[me].mode is not Mode.AUX

        # As a contributor. Workers may finish out of order, but chunks leave in order. For each
        # reducer, these hold the next chunk to encode, to send, and to get a result for.
        reducers = [i for i, share in enumerate(self._shares) if share and i != me]
        self._reducers = reducers if self._contributes else []
        self._asked = {rank: self._shares[rank].start for rank in self._reducers}
        self._sent = dict(self._asked)
        self._returned = dict(self._asked)
        self._encoded: dict[int, Payload] = {}

        # As a reducer.
        self._received = dict.fromkeys(self._senders, self._mine.start)
        self._waiting: dict[int, dict[int, Payload]] = {}
        self._next_reduce = self._answered = self._mine.start
        self._reduced: dict[int, Payload] = {}
        self._early: dict[int, dict[int, Payload]] = {}  # results that overtook earlier ones

        self._left = len(sizes) if self._contributes else len(self._mine)
        self._since = dict.fromkeys(self._senders + self._reducers, ctx.now)

    @property
    def done(self) -> bool:
        """Whether this member holds the whole result, or as an auxiliary peer its own share."""
        return self._left == 0

    def owner(self, chunk: int) -> int:
        return bisect.bisect_right(self._stops, chunk)

    def start(self) -> None:
        # Each member starts with another reducer, so that no link is everyone's first.
        order = sorted(self._reducers, key=lambda rank: (rank - self._me) % len(self._shares))
        for _ in range(min(self._begin.window, len(self._sizes))):
            for rank in order:
                self._ask(rank)
        self._reduce_ready()

    def owed(self) -> dict[int, float]:
        """Since when each member has kept us waiting for a chunk that it has the credit to send."""
        limit = min(self._answered + self._begin.window, self._mine.stop)
        return {rank: self._since[rank] for rank, at in self._received.items() if at < limit}

    def awaited(self) -> dict[int, float]:
        """Since when each reducer has kept us waiting for the result of a chunk that we sent."""
        return {s: self._since[s] for s, at in self._returned.items() if at < self._sent[s]}

    def on_data(self, rank: int, message: DataMessage, payload: Payload) -> None:
        if isinstance(message, Chunk):
            self._on_chunk(rank, message, payload)
        elif isinstance(message, Result):
            self._on_result(rank, message, payload)
        else:
            raise Malformed("a message of an all-gather in a scatter-reduce")

    def _on_chunk(self, rank: int, chunk: Chunk, payload: Payload) -> None:
        expected = self._received.get(rank)
        if expected is None or not expected <= chunk.index < self._mine.stop:
            raise Malformed("a chunk that is not ours to reduce, or that came twice")
        if chunk.index >= self._answered + self._begin.window:
            raise Malformed("a chunk beyond the sender's credit")
        if (payload is None) != (self._begin.members[rank].weight == 0):
            raise Malformed("a chunk whose payload does not go with its weight")
        self._waiting.setdefault(chunk.index, {})[rank] = payload
        while rank in self._waiting.get(expected, ()):
            expected += 1
        self._received[rank] = expected
        self._arrived(rank, payload)
        self._reduce_ready()

    def _on_result(self, rank: int, result: Result, payload: Payload) -> None:
        expected = self._returned.get(rank)
        if expected is None or not expected <= result.index < self._sent[rank] or payload is None:
            raise Malformed("a result that was not asked for")
        early = self._early.setdefault(rank, {})
        early[result.index] = payload
        self._arrived(rank, payload)
        self.meter.reported[rank] = result.rate
        while expected in early:
            self._returned[rank] = expected + 1
            self._ask(rank)
            self._ctx.emit(Stage(self._begin.round, expected, early.pop(expected)))
            expected += 1

    def on_encoded(self, event: Encoded) -> None:
        self._encoded[event.chunk] = event.payload
        self.progress_at = self._ctx.now
        self._flush(self.owner(event.chunk))

    def on_reduced(self, event: Reduced) -> None:
        ctx, begin = self._ctx, self._begin
        self._reduced[event.chunk] = event.payload
        self._note_outliers(event)
        while self._answered in self._reduced:
            index = self._answered
            payload = self._reduced.pop(index)
            for rank in self._senders:
                if self._received[rank] == index + begin.window:
                    self._since[rank] = ctx.now  # it was out of credit until now
                self._send(rank, Result(begin.round, index, self.meter.rate_from(rank)), payload)
            self._answered += 1
            self.on_staged()
        self._reduce_ready()

    def on_staged(self) -> None:
        self._left -= 1
        self.progress_at = self._ctx.now

    def _ask(self, rank: int) -> None:
        """Start encoding our next chunk for this reducer, if there is one."""
        index = self._asked[rank]
        if index == self._shares[rank].stop:
            return
        self._asked[rank] = index + 1
        if self._begin.members[self._me].weight > 0:
            self._ctx.emit(Encode(self._begin.round, index))
        else:
            self._encoded[index] = None
            self._flush(rank)

    def _flush(self, rank: int) -> None:
        """Send this reducer the chunks that are encoded, in order."""
        while (index := self._sent[rank]) < self._asked[rank] and index in self._encoded:
            self._send(rank, Chunk(self._begin.round, index), self._encoded.pop(index))
            self._sent[rank] = index + 1

    def _reduce_ready(self) -> None:
        """Start reducing the chunks that have come from every contributor."""
        limit = min(self._answered + self._begin.window, self._mine.stop, *self._received.values())
        while self._next_reduce < limit:
            index = self._next_reduce
            self._next_reduce += 1
            payloads = self._waiting.pop(index, {})
            in_order = [payloads.get(rank) for rank in self.contributors]
            self._ctx.emit(Reduce(self._begin.round, index, in_order, index + 1 == self._mine.stop))

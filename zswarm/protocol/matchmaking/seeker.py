"""Runs on a peer that wants a group: keeps one request open at the best peer that can form one.

A *ticket* numbers a request. It is new for each host that is tried, so that a late `Begin` or
`Leave` cannot be taken for part of the present request.

    asking     `Join` is repeated every beat, and the host answers `Waiting`.
               The view points to another host, the host is silent for `peer_timeout`, or our line
               of the grid has moved on -> `Leave`, and asking again under a new ticket.
               `Begin`, or the end of the step -> stopped.
    stopped    No host holds a ticket of ours.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from msgspec.structs import replace

from zswarm.protocol.machine import Context
from zswarm.protocol.matchmaking import host_ranking
from zswarm.protocol.matchmaking.grouping import READY
from zswarm.protocol.view import View
from zswarm.wire import limits
from zswarm.wire.rounds import Begin, ClientPaths, GroupRequest, Join, Leave, Waiting


class SeekerHistory:
    """What an averager remembers from one search for a group to the next."""

    def __init__(self) -> None:
        self.last_round = ""
        # Our line of the grid stays for a whole step, so that those who regroup find each other.
        self.cell: tuple[int, tuple[str, ...]] | None = None
        self.silent_hosts: dict[str, float] = {}  # until when we skip each
        self.dead_members: list[str] = []  # dead to us, though a host may think otherwise
        self._shunned: dict[str, tuple[float, int]] = {}  # until when, and how often so far

    def committed(self, begin: Begin) -> None:
        """Members that finished a round with us are no longer shunned."""
        self.last_round = begin.round
        if self._shunned:
            for member in begin.members:
                self._shunned.pop(member.peer, None)

    def shun(self, peer: str, now: float, peer_timeout: float) -> None:
        """Keep a peer that stalled a round out of our groups for a while.

        The first three times last two timeouts each, so that a passing fault is soon forgiven.
        Then the time doubles, so that a peer that always stalls costs ever less.
        """
        until, strikes = self._shunned.get(peer, (0.0, 0))
        if until <= now:  # else the host had no choice but to try it again, which proves nothing
            strikes += 1
        self._shunned[peer] = now + peer_timeout * 2 ** min(max(strikes - 2, 1), 5), strikes

    def avoided(self, view: View, now: float) -> tuple[str, ...]:
        """The peers that we ask the host not to group us with."""
        if self.dead_members:
            self.dead_members = [
                peer for peer in dict.fromkeys(self.dead_members[-8:]) if peer in view.dead
            ]
        peers = [peer for peer, (until, _) in self._shunned.items() if until > now]
        # A broken path between two clients is harmless: the host lets neither of them reduce.
        am_client = view.me.address is None
        cut_off = sorted(p for p in view.unreachable if not (am_client and p in view.clients))
        return tuple(dict.fromkeys([*self.dead_members, *peers, *cut_off]))[: limits.MAX_GROUP]

    def forget(self, peer: str) -> None:
        """A peer starts afresh when it returns from the dead, or its link returns."""
        self._shunned.pop(peer, None)
        self.silent_hosts.pop(peer, None)


class Seeker:
    """One search for a group. `Steps` makes a new one for each attempt of a step."""

    def __init__(
        self,
        ctx: Context,
        prefix: str,
        request: GroupRequest,
        history: SeekerHistory,
        tickets: Callable[[], int],
    ) -> None:
        self._ctx = ctx
        self._prefix = prefix
        self._original = request
        self._history = history
        self._tickets = tickets
        self._ticket = 0  # 0 while no host holds one of ours
        self._turns = 0  # lines of the grid that we gave up on
        self._answered_at = ctx.now
        self._repeat_at = math.inf
        self.request = request
        self.host = ctx.me
        self.waiting: Waiting | None = None
        self.started = ctx.now
        self.patient_until = ctx.now + request.patience  # the end of matchmaking_time

    def holds(self, host: str, ticket: int) -> bool:
        """Whether this is our present ticket, at our present host."""
        return host == self.host and ticket == self._ticket != 0

    def update(self) -> None:
        """Choose the host by the present view, and send it our current request."""
        ctx, view, history, original = self._ctx, self._ctx.view, self._history, self._original
        dimension, expect = -1, original.expect
        if expect is None:
            if history.cell is None and (slots := host_ranking.assign_slots(view, self._prefix)):
                turn = original.rounds + self._turns
                history.cell = host_ranking.choose_cell(
                    slots, ctx.me, turn, original.target, original.minimum
                )
            dimension, expect = history.cell or (-1, None)
        if history.silent_hosts:
            history.silent_hosts = {
                peer: until for peer, until in history.silent_hosts.items() if until > ctx.now
            }
        host = host_ranking.choose_host(view, self._prefix, expect, history.silent_hosts)
        if host != self.host or dimension != self.request.cell or not self._ticket:
            self.stop()
            self.host, self._ticket, self.waiting = host, self._tickets(), None
            self._answered_at = ctx.now
            ctx.watch(self, [host])
        self.request = replace(
            original,
            expect=expect,
            cell=dimension,
            last_round=history.last_round,
            avoid=history.avoided(view, ctx.now),
            round_trip=max(view.round_trip.values(), default=0.0),
            digest=view.digest.total,
            paths=_client_paths(view) if view.me.punches else None,
        )
        patience = max(0.0, self.patient_until - ctx.now)
        ctx.send(host, Join(self._prefix, self._ticket, replace(self.request, patience=patience)))
        self._repeat_at = ctx.now + ctx.beat
        ctx.wake(self._repeat_at)

    def tick(self) -> None:
        ctx = self._ctx
        if ctx.due(self._answered_at + ctx.peer_timeout):
            self._history.silent_hosts[self.host] = ctx.now + 2 * ctx.peer_timeout
            self.stop()
        elif self.request.cell >= 0 and ctx.due(self._turn_at()):
            # The others on our line have probably gone on to the next dimension. A round with them
            # there also corrects our count of rounds.
            self._history.cell = None
            self._turns += 1
            self.patient_until = ctx.now + self._original.patience
            self.stop()
        elif not ctx.due(self._repeat_at):
            return
        self.update()

    def _turn_at(self) -> float:
        """When to give up on our line of the grid, and try the next dimension.

        A peer that is alone on its line leaves early, while the other line still waits for it.
        """
        notes = self.waiting.notes if self.waiting is not None else ()
        if sum(note == READY for _, note in notes) == 1:
            return self.patient_until - self._original.patience * 0.6 + self._ctx.beat / 4
        return self.patient_until + self._ctx.beat

    def repeat_soon(self) -> None:
        """Send `Join` again before the next beat, but not in a tight loop."""
        self._repeat_at = min(self._repeat_at, self._ctx.now + self._ctx.beat / 20)
        self._ctx.wake(self._repeat_at)

    def on_waiting(self, waiting: Waiting) -> None:
        self.waiting, self._answered_at = waiting, self._ctx.now
        if self.request.cell >= 0:
            self._ctx.wake(self._turn_at())

    def stop(self, in_group: bool = False) -> None:
        """Give up our ticket. `in_group`: the host has used it, so it needs no `Leave`."""
        if self._ticket and not in_group and self.host in self._ctx.view.live:
            self._ctx.send(self.host, Leave(self._prefix, self._ticket))
        self._ticket = 0
        self._ctx.watch(self, ())


def _client_paths(view: View) -> ClientPaths:
    unreachable = [peer for peer in view.unreachable if peer in view.clients]
    lists = (view.direct, view.punching, unreachable)
    return ClientPaths(*(tuple(sorted(peers))[: limits.MAX_GROUP] for peers in lists))

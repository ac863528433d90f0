"""Imitates `net/hole_punch.py` on the simulated network: attempts, deadlines and silent links."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from zswarm.testing.sim.clock import Clock
from zswarm.testing.sim.network import Network, Pipe, SimEndpoint
from zswarm.wire.link import DirectLinkDown, DirectLinkUp, Lane, PreparePunch, Punch, PunchPrepared
from zswarm.wire.punching import PunchPort

_SILENT_CHECKS = 4


@dataclass(slots=True, eq=False)
class _Attempt:
    source: SimEndpoint
    target: SimEndpoint
    number: int
    nonce: bytes
    dialling: bytes = b""  # the nonce of the port that it dials
    deadline: float = 0.0
    pipe: Pipe | None = None


class SimHolePuncher:
    """One for a whole network. Only a "random" NAT or a fault prevents a link."""

    def __init__(self, clock: Clock, network: Network, peer_timeout: float) -> None:
        self._clock, self._network, self._timeout = clock, network, peer_timeout
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        self._nonces = itertools.count()
        network.on_closed = self._on_closed

    def prepare(self, source: SimEndpoint, action: PreparePunch) -> None:
        self._network.break_link(source, action.peer, Lane.BULK)
        nonce = next(self._nonces).to_bytes(16, "big")
        attempt = _Attempt(source, self._network.stations[action.peer], action.attempt, nonce)
        self._attempts[source.id, action.peer] = attempt
        self._set_deadline(attempt)
        self._clock.after(8 * source.latency, self._on_port_seen, attempt)

    def punch(self, source: SimEndpoint, action: Punch) -> None:
        if (attempt := self._attempts.get((source.id, action.peer))) is not None:
            attempt.dialling = action.port.nonce
            self._set_deadline(attempt)
            self._clock.after(3 * (source.latency + attempt.target.latency), self._dial, attempt)

    def _is_current(self, attempt: _Attempt) -> bool:
        current = self._attempts.get((attempt.source.id, attempt.target.id))
        return current is attempt and attempt.source.running

    def _on_port_seen(self, attempt: _Attempt) -> None:
        if self._is_current(attempt):
            port = PunchPort("tcp://inner:1", "tcp://outer:1", attempt.nonce)
            attempt.source.handle(PunchPrepared(attempt.target.id, attempt.number, port))

    def _dial(self, attempt: _Attempt) -> None:
        source, target = attempt.source, attempt.target
        other = self._attempts.get((target.id, source.id))
        if (
            self._is_current(attempt)
            and attempt.pipe is None
            and other is not None
            and self._is_current(other)
            and (other.dialling, other.nonce) == (attempt.nonce, attempt.dialling)
            and "random" not in (source.nat, target.nat)
            and self._network.reaches(source, target)
            and not (source.frozen or target.frozen)
        ):
            pipe = self._network.establish(source, target, Lane.BULK)
            attempt.pipe, other.pipe = pipe, pipe.back
            for end in (attempt, other):
                self._clock.after(0.0, end.source.handle, DirectLinkUp(end.target.id, end.number))
                self._check(end, 0)

    def _check(self, attempt: _Attempt, silent_checks: int) -> None:
        if not self._is_current(attempt):
            return
        assert attempt.pipe is not None
        if not attempt.source.frozen:
            silent_checks = silent_checks + 1 if self._network.is_silent(attempt.pipe.back) else 0
        if silent_checks >= _SILENT_CHECKS:
            self._network.break_link(attempt.source, attempt.target.id, Lane.BULK)
        else:
            self._clock.after(self._timeout / 6, self._check, attempt, silent_checks)

    def _set_deadline(self, attempt: _Attempt) -> None:
        attempt.deadline = self._clock.now + self._timeout / 2
        self._clock.at(attempt.deadline, self._on_deadline, attempt, attempt.deadline)

    def _on_deadline(self, attempt: _Attempt, deadline: float) -> None:
        if self._is_current(attempt) and attempt.pipe is None and attempt.deadline == deadline:
            self._end(attempt, "no packet got through")

    def _on_closed(self, pipe: Pipe) -> None:
        attempt = self._attempts.get((pipe.source.id, pipe.target.id))
        if attempt is not None and attempt.pipe is pipe:
            self._end(attempt, "closed")

    def _end(self, attempt: _Attempt, reason: str) -> None:
        del self._attempts[attempt.source.id, attempt.target.id]
        down = DirectLinkDown(attempt.target.id, attempt.number, reason)
        self._clock.after(0.0, attempt.source.handle, down)

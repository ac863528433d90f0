"""Tries all of a peer's addresses, with staggered starts, and takes the first that works."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable

from zswarm.errors import ConfigError
from zswarm.net.connect import ConnectAttempt, ConnectFailure
from zswarm.net.context import TransportContext
from zswarm.net.reactor import Timer
from zswarm.wire import limits
from zswarm.wire.address import Address, parse_address
from zswarm.wire.link import Lane

_HEAD_START = 0.25  # seconds that each address gets before the next is tried beside it
_IPS_PER_NAME = 4

Failures = dict[Address, ConnectFailure]


def dialable(texts: Iterable[str | None]) -> list[Address]:
    """Parse addresses that came from another peer. Drops invalid, repeated and excess ones."""
    found = []
    for text in dict.fromkeys(texts):
        try:
            found.append(parse_address(text, argument="address"))
        except ConfigError:
            continue
    return list(dict.fromkeys(found))[: limits.MAX_DIAL_ADDRESSES]


def describe(failures: Failures) -> str:
    return "; ".join(f"{address}: {failure.reason}" for address, failure in failures.items())


class Dial:
    """One dial of a peer, which resolves names and runs a `ConnectAttempt` for each IP address.

    It calls `on_success` or `on_failure` once, never from the constructor. `on_success` must accept
    or close its attempt. `expected` is the id that must answer, or None for any. `known` is where
    the peer was reached before: a refusal there probably means that it has died, so the other
    addresses get less time. `joins` names the stream that the connection is for, if any.
    """

    def __init__(
        self,
        context: TransportContext,
        addresses: list[Address],
        lane: Lane,
        expected: str | None,
        on_success: Callable[[ConnectAttempt], object],
        on_failure: Callable[[Failures], None],
        *,
        timeout: float,
        known: Address | None = None,
        joins: bytes | None = None,
    ) -> None:
        self._context, self._lane, self._expected = context, lane, expected
        self._on_success, self._on_failure, self._known = on_success, on_failure, known
        self._addresses, self._joins = addresses, joins
        self._untried: deque[tuple[Address, str | None]] = deque((a, None) for a in addresses)
        self._resolving: dict[Address, Callable[[list[str]], None]] = {}
        self._attempts: list[ConnectAttempt] = []
        self._failures: Failures = {}
        self._head_start = min(_HEAD_START, timeout / (2 * len(addresses)))
        self._started = context.reactor.now()
        self._ends = self._started + timeout
        self._deadline = context.reactor.call_at(self._ends, self._time_out)
        self._next: Timer = context.reactor.call_later(0, self._advance)

    def cancel(self) -> None:
        self._deadline.cancel()
        self._next.cancel()
        for attempt in self._attempts:
            attempt.close()
        for address, callback in self._resolving.items():
            self._context.resolver.forget(address.host, callback)
        self._attempts.clear()
        self._resolving.clear()

    def _advance(self) -> None:
        self._next.cancel()
        if not self._untried:
            if not self._attempts and not self._resolving:
                self._give_up()
            return
        self._next = self._context.reactor.call_later(self._head_start, self._advance)
        address, ip = self._untried.popleft()
        if ip is None:
            self._resolving[address] = callback = functools.partial(self._resolved, address)
            self._context.resolver.lookup(address.host, callback)
        else:
            self._attempts.append(
                ConnectAttempt(
                    self._context,
                    address,
                    ip,
                    self._lane,
                    self._expected,
                    self._joins,
                    self._finished,
                )
            )

    def _resolved(self, address: Address, ips: list[str]) -> None:
        if self._resolving.pop(address, None) is None:
            return
        usable = [ip for ip in ips if not Address(ip, 0).is_wildcard][:_IPS_PER_NAME]
        if not usable:
            self._failures[address] = ConnectFailure(
                f"the name '{address.host}' was not found; check its spelling, or use an IP address"
            )
        self._untried.extendleft((address, ip) for ip in reversed(usable))
        self._advance()

    def _finished(self, attempt: ConnectAttempt, failure: ConnectFailure | None) -> None:
        self._attempts.remove(attempt)
        if failure is None:
            self.cancel()
            self._on_success(attempt)
            return
        self._record(attempt.address, failure)
        if failure.refused and attempt.address == self._known:
            # The refusal took two round trips. This leaves the others time for a whole greeting.
            now = self._context.reactor.now()
            self._deadline.cancel()
            self._ends = min(self._ends, now + _HEAD_START + 3 * (now - self._started))
            self._deadline = self._context.reactor.call_at(self._ends, self._time_out)
            self._head_start = 0
        self._advance()

    def _record(self, address: Address, failure: ConnectFailure) -> None:
        """Keep one failure for each address: the first, unless a later one is more telling."""
        earlier = self._failures.get(address)
        vague = failure.refused or failure.reason.startswith("cannot connect")
        if earlier is None or failure.denied or (earlier.refused and not vague):
            self._failures[address] = failure

    def _time_out(self) -> None:
        seconds = self._ends - self._started
        for attempt in self._attempts:
            self._record(attempt.address, attempt.timeout_failure(seconds))
        for address in self._resolving:
            self._failures[address] = ConnectFailure(
                f"the name '{address.host}' was not found within {seconds:.3g} s; "
                "check this machine's DNS, or use an IP address"
            )
        self._give_up()

    def _give_up(self) -> None:
        self.cancel()
        untried = ConnectFailure("no time was left to try it")
        self._on_failure(
            {address: self._failures.get(address, untried) for address in self._addresses}
        )

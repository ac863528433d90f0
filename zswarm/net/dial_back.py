"""Greets a peer by its address, and checks which of a peer's addresses can be dialled.

A peer cannot know which of its addresses others can reach. So it sends `DialBack` to a peer that it
has greeted, which dials each of them and answers with `DialledBack`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from zswarm.errors import ConfigError
from zswarm.net.connect import ConnectAttempt
from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.dial import Dial, Failures, describe, dialable
from zswarm.net.interfaces import InterfaceWatcher
from zswarm.net.link import CLOSED, Link
from zswarm.net.rate_limit import RateLimit
from zswarm.net.reactor import Timer
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.address import Address, parse_address
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.greeting import DialBack, DialledBack
from zswarm.wire.link import Greet, Greeted, GreetFailed, Lane

DIAL_BACK_SECONDS = 3.0
_GRACE = 0.2  # for better addresses, once a worse one has worked


class DialBackService:
    """Both sides of a dial-back. `Transport` hands it `Greet` actions and the two messages."""

    def __init__(
        self, context: TransportContext, pool: ConnectionPool, interfaces: InterfaceWatcher
    ) -> None:
        self._context, self._pool = context, pool
        self._interfaces = interfaces
        self.port: int | None = None  # ours, if it is worth trying on the host that others see
        self._dials: dict[object, Dial] = {}
        self._asked: dict[Link, tuple[str, Timer]] = {}
        self._checks: dict[Link, _DialBackCheck] = {}
        self._dial_backs = RateLimit(limits.MAX_DIAL_BACKS_PER_SECOND, context.reactor.now)
        pool.on_removed.append(self._on_removed)

    def greet(self, action: Greet) -> None:
        context, key = self._context, object()
        try:
            address = parse_address(action.address, argument="address")
        except ConfigError as error:
            context.emit(GreetFailed(action.address, str(error)))
            return

        def on_success(attempt: ConnectAttempt) -> None:
            del self._dials[key]
            self._on_greeted(action, attempt)

        def on_failure(failures: Failures) -> None:
            del self._dials[key]
            failure = failures[address]
            context.emit(GreetFailed(action.address, failure.reason, failure.denied))

        self._dials[key] = Dial(
            context,
            [address],
            Lane.CONTROL,
            None,
            on_success,
            on_failure,
            timeout=context.dial_timeout,
        )

    def close(self) -> None:
        for dial in self._dials.values():
            dial.cancel()
        for check in self._checks.values():
            check.cancel()

    def on_dial_back(self, link: Link, message: DialBack, payload: Payload) -> None:
        if link in self._checks or not self._dial_backs.allows():
            self._context.counters.throttled += 1
            link.send_link_message(DialledBack(None))
            return
        seen = [str(Address(link.host, message.port))] if message.port else []
        same_machine = Address(link.host, 0).is_loopback
        # A remote peer's loopback address would lead to ourselves. A local peer's works, but only
        # for this machine, so it ranks last.
        candidates = [
            a for a in dialable([*seen, *message.addresses]) if same_machine or not a.is_loopback
        ]
        candidates.sort(key=lambda address: address.is_loopback)
        if not candidates:
            link.send_link_message(
                DialledBack((), "it listens only on loopback, which others cannot reach")
            )
            return

        def answer(result: DialledBack) -> None:
            del self._checks[link]
            link.send_link_message(result)

        self._checks[link] = _DialBackCheck(self._context, link.peer, candidates, answer)

    def on_dialled_back(self, link: Link, message: DialledBack, payload: Payload) -> None:
        if link not in self._asked:
            raise Malformed("an answer to no question")
        address, timer = self._asked.pop(link)
        timer.cancel()
        reachable = (
            None if message.reachable is None else tuple(map(str, dialable(message.reachable)))
        )
        problem = printable(message.problem, limits.MAX_TEXT)
        self._context.emit(Greeted(address, link.member, reachable, problem))

    def _on_greeted(self, action: Greet, attempt: ConnectAttempt) -> None:
        context = self._context
        if attempt.member.id == context.identity.peer_id:
            attempt.close()
            context.emit(Greeted(action.address, attempt.member))
            return
        link = self._pool.accept(attempt)
        if not action.dial_back or not self._interfaces.addresses or not link.open:
            context.emit(Greeted(action.address, link.member))
            return
        unanswered = functools.partial(self.on_dialled_back, link, DialledBack(None), None)
        timer = context.reactor.call_later(DIAL_BACK_SECONDS + context.dial_timeout, unanswered)
        self._asked[link] = action.address, timer
        # The card may name us by what no interface shows, such as a host name.
        own = dialable([*self._interfaces.addresses, context.card().address])
        link.send_link_message(DialBack(tuple(map(str, own)), self.port))

    def _on_removed(self, link: Link) -> None:
        if (check := self._checks.pop(link, None)) is not None:
            check.cancel()
        if link in self._asked:
            address, timer = self._asked.pop(link)
            timer.cancel()
            self._context.emit(GreetFailed(address, f"{CLOSED} during the greeting"))


class _DialBackCheck:
    """Dials all of a peer's candidate addresses at once, and calls `answer` once.

    Candidates come best first. The check ends as soon as the best that has not failed works, or
    shortly after any works, since an address behind a firewall takes its whole timeout to fail.
    """

    def __init__(
        self,
        context: TransportContext,
        peer: str,
        candidates: list[Address],
        answer: Callable[[DialledBack], None],
    ) -> None:
        self._reactor, self._candidates, self._answer = context.reactor, candidates, answer
        self._working: set[Address] = set()
        self._failures: Failures = {}
        self._grace: Timer | None = None
        self._dials = [
            Dial(
                context,
                [at],
                Lane.CONTROL,
                peer,
                self._on_success,
                self._on_failure,
                timeout=DIAL_BACK_SECONDS,
            )
            for at in candidates
        ]

    def cancel(self) -> None:
        if self._grace is not None:
            self._grace.cancel()
        for dial in self._dials:
            dial.cancel()

    def _on_success(self, attempt: ConnectAttempt) -> None:
        attempt.close()
        self._working.add(attempt.address)
        self._grace = self._grace or self._reactor.call_later(_GRACE, self._finish)
        self._review()

    def _on_failure(self, failures: Failures) -> None:
        self._failures.update(failures)
        self._review()

    def _review(self) -> None:
        best = next((at for at in self._candidates if at not in self._failures), None)
        if best is None or best in self._working:
            self._finish()

    def _finish(self) -> None:
        self.cancel()
        reachable = tuple(str(at) for at in self._candidates if at in self._working)
        problem = "" if reachable else describe(self._failures)[: limits.MAX_TEXT]
        self._answer(DialledBack(reachable, problem))

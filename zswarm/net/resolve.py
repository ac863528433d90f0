"""Turns host names into IP addresses."""

from __future__ import annotations

import functools
import socket
import threading
from collections.abc import Callable

from zswarm.net.reactor import Reactor
from zswarm.wire import limits
from zswarm.wire.address import Address


def resolve(host: str) -> list[str]:
    """The IP addresses of a host, IPv4 first; none if it is unknown. Blocks for a name."""
    if (known := _without_lookup(host)) is not None:
        return known
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)


def is_local(address: Address) -> bool:
    """Whether the address leads to loopback and nowhere else."""
    found = resolve(address.host)
    return bool(found) and all(Address(ip, 0).is_loopback for ip in found)


def _without_lookup(host: str) -> list[str] | None:
    address = Address(host, 0)
    if address.ip is not None:
        return [host]
    return ["127.0.0.1", "::1"] if address.is_loopback else None


class Resolver:
    """Looks names up for `Dial` without blocking the I/O thread.

    Each look-up runs on a daemon thread, because it cannot be interrupted.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._waiting: dict[str, list[Callable[[list[str]], None]]] = {}
        self._running: set[str] = set()

    def lookup(self, host: str, done: Callable[[list[str]], None]) -> None:
        """Call `done` on the I/O thread with the IP addresses; at once if no look-up is needed."""
        if (known := _without_lookup(host)) is not None:
            done(known)
        else:
            self._waiting.setdefault(host, []).append(done)
            self._start()

    def forget(self, host: str, done: Callable[[list[str]], None]) -> None:
        if done in (waiting := self._waiting.get(host, [])):
            waiting.remove(done)
            if not waiting:
                del self._waiting[host]

    def _start(self) -> None:
        for host in self._waiting:
            if host not in self._running and len(self._running) < limits.MAX_LOOKUPS:
                self._running.add(host)
                threading.Thread(
                    target=self._look_up, args=(host,), name="zswarm-resolve", daemon=True
                ).start()

    def _look_up(self, host: str) -> None:
        self._reactor.call(functools.partial(self._finish, host, resolve(host)))

    def _finish(self, host: str, found: list[str]) -> None:
        self._running.discard(host)
        for done in self._waiting.pop(host, []):
            done(found)
        self._start()

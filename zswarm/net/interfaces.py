"""Finds this machine's IP addresses, and notices when they change."""

from __future__ import annotations

import contextlib
import socket

import psutil

from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.link import AddressesChanged

# Reserved for documentation, so only the default route leads there.
_OFF_NETWORK = ("203.0.113.1", "2001:db8::1")


class InterfaceWatcher:
    """Knows where this peer listens, and emits `AddressesChanged`. Polls on the I/O thread.

    TCP does not report that a connection's local address has vanished: the connection just falls
    silent. So the watcher also drops this peer's connections once its machine has *moved*: an
    address that they used is gone, and another one leads to the same peers. While there is no
    other, the connections stay, because they survive if the old address comes back.

    Attributes:
        addresses: Where others may reach the listener, best first. Empty for a client.
    """

    def __init__(self, context: TransportContext, pool: ConnectionPool, interval: float) -> None:
        self._context, self._pool, self._interval = context, pool, interval
        self.addresses: tuple[str, ...] = ()
        self._follows: Address | None = None  # the listener's, if `addresses` can change
        self._mapped: Address | None = None  # the router's, if it forwards our port
        self._hosts = interface_hosts()
        self._lost_hosts: set[str] = set()
        self._used: dict[str, str] = {}  # a local IP address -> one remote that it has talked to
        context.reactor.call_later(interval, self._poll)

    def listen(self, bound: Address, announce: Address | None) -> None:
        """Set `addresses` for a listener that has just been bound."""
        if announce is not None:
            self._set_addresses([announce.host], announce.port or bound.port)
        elif bound.is_loopback:
            self._set_addresses([bound.host], bound.port)
        else:
            self._follows = bound
            self._set_addresses(self._listening_hosts(bound), bound.port)

    def set_mapped(self, mapped: Address | None) -> bool:
        """Put first the address that a router forwards. Returns whether `addresses` changed."""
        assert self._follows is not None
        before, self._mapped = self.addresses, mapped
        self._set_addresses(self._listening_hosts(self._follows), self._follows.port)
        return self.addresses != before

    def _listening_hosts(self, bound: Address) -> list[str]:
        hosts = [] if self._mapped is None else [self._mapped.host]
        if not bound.is_wildcard:
            return [] if bound.host in self._lost_hosts else [*hosts, bound.host]
        hosts += [host for host in self._hosts if ":" in bound.host or ":" not in host]
        return hosts[: limits.MAX_DIAL_ADDRESSES - 1] or ["127.0.0.1"]

    def _set_addresses(self, hosts: list[str], port: int) -> None:
        self.addresses = tuple(str(Address(host, port)) for host in hosts)
        self._pool.on_loopback = bool(hosts) and Address(hosts[0], port).is_loopback

    def _poll(self) -> None:
        self._context.reactor.call_later(self._interval, self._poll)
        self._pool.follow_moved_peers()
        fresh = self._hosts_of_new_links()
        if self._follows is None and not self._used and not fresh:
            return  # all of this peer's traffic is on loopback
        before, self._hosts = self._hosts, interface_hosts()
        self._lost_hosts = {*self._lost_hosts, *before}.difference(self._hosts)
        # Linux also answers for an interface that is down. Such an address must not count as lost
        # again with each new link.
        self._used.update((host, fresh[host]) for host in (*before, *self._hosts) if host in fresh)
        replaced = self._replaced_hosts()
        if not self._hosts or (self._hosts == before and not replaced):
            return
        if self._follows is not None:
            self._set_addresses(self._listening_hosts(self._follows), self._follows.port)
        # The event goes first, so that every new connection is greeted with our next card.
        self._context.emit(AddressesChanged(self.addresses, moved=bool(replaced)))
        if replaced:
            self._used.clear()
            self._pool.start_over(replaced)

    def _hosts_of_new_links(self) -> dict[str, str]:
        """The local and the remote IP address of links made since the last poll, loopback aside."""
        found = {}
        for link in self._pool.all_links():
            if not link.inspected and link.descriptor is not None:
                link.inspected = True
                if (local := link.descriptor.local_address()) and _routable(local.host):
                    found[local.host] = link.host
        return found

    def _replaced_hosts(self) -> dict[str, str]:
        """Each used address that is gone, with the one that the system now uses in its place."""
        gone = {old: remote for old, remote in self._used.items() if old not in self._hosts}
        sources = {old: _source_host(remote) for old, remote in gone.items()}
        return {old: new for old, new in sources.items() if new not in ("", old)}


def interface_hosts() -> list[str]:
    """IP addresses under which other machines may reach this one, the default routes' first."""
    hosts = [_source_host(remote) for remote in _OFF_NETWORK]
    with contextlib.suppress(OSError):
        down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
        families = (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items():
            if name not in down:
                hosts += (entry.address for entry in entries if entry.family in families)
    return [host for host in dict.fromkeys(hosts) if _routable(host)]


def _source_host(remote: str) -> str:
    """The local IP address that a packet to `remote` would have. Empty if there is no route."""
    family = socket.AF_INET6 if ":" in remote else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((remote, 9))  # sends nothing: it only consults the routing table
        return str(sock.getsockname()[0])
    return ""


def _routable(host: str) -> bool:
    ip = Address(host, 0).ip
    if ip is None or ip.is_loopback or ip.is_unspecified:
        return False
    return ip.version == 4 or not ip.is_link_local

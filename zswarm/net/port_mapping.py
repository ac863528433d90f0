"""Asks the router of this network to forward the listener's port, over UPnP."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

from zswarm import system
from zswarm.errors import ConfigError
from zswarm.text import printable
from zswarm.wire.address import Address

logger = logging.getLogger("zswarm")

LEASE_SECONDS = 300  # for so long a mapping outlives a peer that was killed
_RENEWALS_PER_LEASE = 5
_SEARCH_MILLISECONDS = 2000
_START_SECONDS = 15.0  # a router that is slower than this is heard later
_CLOSE_SECONDS = 5.0
_DESCRIPTION = "zswarm"  # shown on the router's page, and how we know a mapping as ours
_REFUSALS = {
    "OnlyPermanentLeasesSupported": "it has only permanent mappings, which would outlive a crash",
    "ConflictInMappingEntry": "the port is taken, or its rules do not allow it",
}


class _NoMapping(Exception):
    """Why the router does not forward the port, as a clause for the user."""


class PortMapping:
    """Holds the lease on one TCP port of the router. `Transport` makes one for its listener.

    The router's port has the same number as the listener's. miniupnpc blocks, so a thread of this
    object makes every call: it asks, renews, and removes the mapping after `stop`. That thread
    calls `on_address` after each try, with `address`. A try that fails is repeated at the next
    renewal with a new search, since the router may have restarted or the machine moved.

    Attributes:
        address: The router's outer address and the port. None while there is no mapping.
        problem: Why there is none.

    Raises:
        ConfigError: miniupnpc is not installed.
    """

    def __init__(self, bound: Address, on_address: Callable[[Address | None], None]) -> None:
        try:
            import miniupnpc
        except ImportError:
            raise ConfigError(
                "port_mapping needs the package miniupnpc: pip install 'zswarm[upnp]'"
            ) from None
        self._make_client = miniupnpc.UPnP
        self._bound, self._on_address = bound, on_address
        self._router: Any = None  # the client of the router that has last forwarded the port
        self._leased = False  # whether that forward is ours to remove
        self._tried, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="zswarm-upnp", daemon=True)
        self.address: Address | None = None
        self.problem = ""

    def start(self) -> None:
        """Start asking, and wait for the outcome of the first try."""
        self._thread.start()
        system.wait_in_slices(self._tried.wait, _START_SECONDS)

    def stop(self) -> None:
        """Have the mapping removed. Does not wait."""
        self._stopped.set()

    def wait_until_removed(self) -> None:
        """Call after `stop`. If the router is silent, its lease ends the mapping."""
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._report(self._renew_or_search(), "")
            except _NoMapping as reason:
                self._report(None, printable(str(reason), 300))
            self._tried.set()
            self._stopped.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE)
        self._remove()

    def _report(self, address: Address | None, problem: str) -> None:
        if problem and problem != self.problem:
            logger.warning("no port mapping: %s.", problem)
        if address is not None and address != self.address:
            logger.info("the router forwards %s to this peer.", address)
            if address.ip is not None and not address.ip.is_global:
                logger.warning(
                    "the router forwards %s, which is not a public address: it is itself behind "
                    "NAT, so the internet may not reach this peer.",
                    address,
                )
        self.address, self.problem = address, problem
        self._on_address(address)

    def _renew_or_search(self) -> Address:
        if self.address is not None:
            try:
                return self._ask(self._router)
            except _NoMapping:
                pass
        return self._ask(self._search())

    def _search(self) -> Any:
        interface = None if self._bound.is_wildcard else self._bound.host
        # No minissdpd: its cache may name the router of a network that this machine has left.
        router = self._make_client(
            multicastif=interface, minissdpdsocket="", discoverdelay=_SEARCH_MILLISECONDS
        )
        try:
            router.discover()
            router.selectigd()
        except Exception:  # miniupnpc raises nothing narrower, and here its text says nothing
            raise _NoMapping(
                "no router answered. Switch UPnP on in the router, or forward a port by hand"
            ) from None
        return router

    def _ask(self, router: Any) -> Address:
        """Make or renew the mapping."""
        port = self._bound.port
        try:
            outer = Address(router.externalipaddress(), port)
            entry = router.getspecificportmapping(port, "TCP")
        except Exception as error:
            raise _NoMapping(
                f"the router does not tell its outer address ({error}). It may be offline, or "
                "itself behind NAT"
            ) from None
        if outer.ip is None or outer.ip.is_unspecified or outer.is_loopback:
            raise _NoMapping(
                "the router has no public address. It is offline, or itself behind NAT"
            )
        if entry is not None:
            host, inner_port, description, *_ = entry
            if (host, inner_port) != (router.lanaddr, port):
                raise _NoMapping(
                    f"port {port} of the router is taken, for {host}:{inner_port}. "
                    "Listen on another port"
                )
            if description != _DESCRIPTION:
                # The user's own forward, which a lease must not replace.
                self._router, self._leased = router, False
                return outer
        try:
            router.addportmapping(
                port, "TCP", router.lanaddr, port, _DESCRIPTION, "", LEASE_SECONDS
            )
        except Exception as error:
            raise _NoMapping(
                f"the router refused port {port} ({_REFUSALS.get(str(error), error)}). "
                "Check its UPnP settings, or forward a port by hand"
            ) from None
        self._router, self._leased = router, True
        return outer

    def _remove(self) -> None:
        router, port = self._router, self._bound.port
        if not self._leased:
            return
        try:
            # After a restart of the router, the port may have gone to someone else.
            entry = router.getspecificportmapping(port, "TCP")
            if entry is None or entry[:3] == (router.lanaddr, port, _DESCRIPTION):
                router.deleteportmapping(port, "TCP")
        except Exception as error:
            logger.info(
                "the router did not remove the mapping of port %d (%s); its lease ends it.",
                port,
                printable(str(error)),
            )

"""Inspects a swarm and its links, as `zswarm doctor`, `zswarm bench` and the dashboard do.

Any thread may call these functions, but not a callback of `Swarm.watch`. Those that ask a swarm
raise `ZswarmError` once it has closed.
"""

from __future__ import annotations

import contextlib
from typing import Any

from zswarm import arguments
from zswarm.net.resolve import is_local, resolve
from zswarm.runtime import nat_probe
from zswarm.runtime.link_probe import LinkProbe, LinkSpeed
from zswarm.runtime.membership_watcher import MembershipWatcher
from zswarm.runtime.nat_probe import NatReport
from zswarm.runtime.rpc import REPORT_TOPIC
from zswarm.runtime.status_report import StatusReporter
from zswarm.swarm import PeerInfo, Swarm
from zswarm.wire.address import parse_address
from zswarm.wire.base import Malformed
from zswarm.wire.link import TcpReport
from zswarm.wire.values import decode_value

__all__ = [
    "LinkSpeed",
    "NatReport",
    "TcpReport",
    "fetch_report",
    "initial_peer_id",
    "is_local",
    "measure_link",
    "own_info",
    "probe_nat",
    "read_expiring",
    "resolve",
    "try_direct_link",
    "was_lost",
    "why_no_port_mapping",
    "why_unreachable",
]


def measure_link(
    swarm: Swarm, peer_id: str, *, seconds: float = 1.5, timeout: float = 5.0
) -> LinkSpeed:
    """Measure the round trip and the bandwidth to one peer. This fills the link while it runs.

    Args:
        swarm: This end of the link.
        peer_id: The other end.
        seconds: For how long to send, each way. A link with a long round trip gets up to three
            times that.
        timeout: The seconds to wait for the answer to any one probe.

    Raises:
        RemoteError: The peer is gone, or answers wrongly.
        ZswarmTimeout: The peer does not answer in time.
    """
    seconds = arguments.seconds("seconds", seconds, zero=False)
    timeout = arguments.seconds("timeout", timeout, zero=False)
    swarm.engine.check_may_block("measure_link()")
    return swarm.engine.service(LinkProbe).measure(peer_id, seconds, timeout)


def probe_nat(swarm: Swarm) -> NatReport:
    """Ask up to two listeners how they see one port of this machine. It takes at most 5 s."""
    swarm.engine.check_may_block("probe_nat()")
    return nat_probe.probe_nat(swarm.engine)


def try_direct_link(swarm: Swarm, peer_id: str) -> str:
    """As a client, try to open a direct link to another. It takes at most 15 s.

    Returns:
        Why there is no link, or an empty string if there is one.
    """
    swarm.engine.check_may_block("try_direct_link()")
    return nat_probe.try_direct_link(swarm.engine, peer_id)


def fetch_report(swarm: Swarm, peer_id: str, timeout: float | None = 30.0) -> Any:
    """Ask a peer, which may be this one, what it is doing.

    Returns:
        Its version, averagers, recent rounds and counters, as a dict. Nothing checks the answer:
        another peer can send any value.

    Raises:
        RemoteError: The peer is gone.
        ZswarmTimeout: It does not answer within `timeout` seconds.
    """
    if peer_id == swarm.peer_id:
        return swarm.engine.service(StatusReporter).report()
    return swarm.request(peer_id, REPORT_TOPIC, None, timeout)


def read_expiring(swarm: Swarm, key: str) -> dict[str | None, tuple[Any, float]]:
    """The readable values under a key, by subkey, each with the seconds until it expires."""
    found = {}
    records = swarm.engine.query(
        lambda peer: [(each, peer.records.time_left(each)) for each in peer.records.read(key)]
    )
    for record, left in records:
        with contextlib.suppress(Malformed, ImportError):  # a tensor, and no torch here
            found[record.subkey] = decode_value(record.value), left
    return found


def own_info(swarm: Swarm) -> PeerInfo:
    """This peer as the others see it in `Swarm.peers()`."""
    me = swarm.engine.query(lambda peer: peer.view.me)
    return PeerInfo(me.id, me.name, me.address, me.role, None, me.offers, me.member, me.punches)


def initial_peer_id(swarm: Swarm, address: str) -> str | None:
    """The id of the peer that answered at one of the initial addresses. None if none has."""
    key = str(parse_address(address, argument="address"))
    initial = swarm.engine.query(lambda peer: peer.joining.initial_peers.get(key))
    return None if initial is None else initial.peer


def was_lost(swarm: Swarm, peer_id: str) -> bool:
    """Whether a peer counts as dead although it has not said that it leaves."""
    dead = swarm.engine.query(lambda peer: peer.view.dead.get(peer_id))
    return dead is not None and not dead.death.left


def why_no_port_mapping(swarm: Swarm) -> str:
    """Return why the router forwards no port although it was asked to, or an empty string."""
    mapping = swarm.engine.transport.port_mapping
    return "" if mapping is None else mapping.problem


def why_unreachable(swarm: Swarm) -> str:
    """Why this peer, which wanted to listen, has become a client. Empty if it has not."""
    return swarm.engine.service(MembershipWatcher).unreachable

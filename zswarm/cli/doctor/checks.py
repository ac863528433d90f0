"""The individual checks of `zswarm doctor`."""

from __future__ import annotations

import math
import socket
from dataclasses import dataclass
from typing import Literal

from zswarm._version import __version__
from zswarm.cli.exits import Exit
from zswarm.cli.options import OBSERVER_JOIN_SECONDS, JoinOptions
from zswarm.cli.terminal import duration, number
from zswarm.dashboard.parse import read_report
from zswarm.diagnostics import (
    LinkSpeed,
    fetch_report,
    is_local,
    measure_link,
    why_no_port_mapping,
    why_unreachable,
)
from zswarm.errors import AuthError, ConfigError, JoinError, ZswarmError
from zswarm.swarm import Swarm
from zswarm.text import printable
from zswarm.wire.address import Address, parse_address

PORT_SECONDS = 3.0

_PROBE_SECONDS, _FILL_SECONDS = 2.5, 0.8
_LONG_ROUND_TRIP, _THIN_LINK = 0.15, 20.0
_SHORT_ROUND_TRIP = 0.005  # below it, TCP recovers from a loss at once
_PACKET_BITS = 1448 * 8
_NEAR_LOSS_LIMIT = 8.0  # a short measurement still gains from TCP's fast start
_LOSS_BEYOND_BBR = 0.15
_ALLOW_BBR = (
    "zswarm spreads its data over more connections, but BBR does better. If {machine} runs Linux, "
    "allow it there: `sudo modprobe tcp_bbr; sudo sysctl "
    "net.ipv4.tcp_allowed_congestion_control='reno cubic bbr'`. "
)
_MEND_LINK = "To lose fewer packets, try a cable in place of Wi-Fi, or a route without the VPN."


@dataclass(frozen=True)
class Check:
    """One line of the output, and one object of --json. `subject` is what was checked."""

    subject: str
    name: str
    verdict: Literal["ok", "warn", "FAIL", "skip"]
    detail: str
    remedy: str = ""
    exit_code: int = Exit.OK


def unreachable(subject: object, name: str, detail: str, remedy: str = "") -> Check:
    """A failed check whose exit code says that a peer cannot be reached."""
    return Check(str(subject), name, "FAIL", detail, remedy, Exit.UNREACHABLE)


def check_name(address: Address, ips: list[str] | None) -> Check:
    """Judge the outcome of a name look-up. `ips` is None if it took too long."""
    if ips:
        detail = "an IP address" if address.ip else f"{address.host} is {', '.join(ips[:4])}"
        return Check(str(address), "name", "ok", detail)
    detail = "was not found" if ips is not None else "got no answer from the name server"
    remedy = "Check its spelling and this machine's DNS, or use the IP address."
    return unreachable(address, "name", f"{address.host} {detail}", remedy)


def check_port(address: Address, ips: list[str]) -> Check:
    """Open a plain TCP connection, to tell a closed port from a firewall."""
    errors: list[OSError] = []
    for ip in ips[:2]:
        try:
            socket.create_connection((ip, address.port), PORT_SECONDS / len(ips[:2])).close()
            return Check(str(address), "port", "ok", f"{address.port} is open")
        except OSError as error:
            errors.append(error)
    if isinstance(errors[0], ConnectionRefusedError):
        detail = f"connection refused: nothing listens on port {address.port}"
        remedy = (
            "Start the peer, and check the port. For other machines to reach it, it needs "
            f"--listen :{address.port} (listen= in Python)."
        )
    elif isinstance(errors[0], TimeoutError):
        detail = f"no answer within {PORT_SECONDS:g} s: the machine is down, or a firewall drops it"
        remedy = f"Allow TCP port {address.port} in its firewall, or forward it on its router."
    else:
        detail = f"cannot connect: {str(errors[0].strerror).lower()}"
        remedy = "Check the address, and this machine's network or VPN."
    return unreachable(address, "port", detail, remedy)


def check_join(join_options: JoinOptions) -> tuple[Check, Swarm | None]:
    """Join through the one address in the options. The caller closes the swarm, if there is one."""
    subject = str(join_options.peers[0])
    try:
        swarm = join_options.observe(join_timeout=OBSERVER_JOIN_SECONDS)
    except ConfigError:
        if join_options.secret or join_options.insecure:
            raise
        remedy = "Pass the swarm's key with --secret-file, or --insecure if it has none."
        detail = "none was given, and that peer is on another machine"
        return Check(subject, "secret", "FAIL", detail, remedy, Exit.DENIED), None
    except JoinError as error:
        reason = str(error).partition(f"{subject}: ")[2].partition("\n")[0] or str(error)
        detail, _, remedy = reason.partition("; ")
        remedy = remedy and f"{remedy[0].upper()}{remedy[1:]}."
        if isinstance(error, AuthError):
            return Check(subject, "secret", "FAIL", detail, remedy, Exit.DENIED), None
        name = "version" if "protocol version" in reason else "greeting"
        return unreachable(subject, name, detail, remedy), None
    if join_options.secret:
        return Check(subject, "secret", "ok", "accepted, and the traffic is encrypted"), swarm
    if is_local(join_options.peers[0]):
        return Check(subject, "secret", "ok", "none, on this machine"), swarm
    detail = "none: anyone who can reach the swarm can join it and read its traffic"
    return Check(subject, "secret", "warn", detail, "Make one with `zswarm keygen`."), swarm


def check_version(subject: str, swarm: Swarm, peer: str) -> Check:
    try:
        report = read_report(fetch_report(swarm, peer, _PROBE_SECONDS))
    except ZswarmError as error:
        return unreachable(subject, "version", printable(str(error)))
    if report is not None and report.version == __version__:
        detail = f"{swarm.label(peer)} runs zswarm {__version__}, as this machine does"
        return Check(subject, "version", "ok", detail)
    theirs = report.version if report else "of an unknown release"
    detail = f"{swarm.label(peer)} runs zswarm {theirs}, and this machine {__version__}"
    return Check(subject, "version", "warn", detail, "Install the same release on both.")


def check_link(subject: str, swarm: Swarm, peer: str) -> list[Check]:
    try:
        link = measure_link(swarm, peer, seconds=_FILL_SECONDS, timeout=_PROBE_SECONDS)
    except ZswarmError as error:
        remedy = "If small messages pass and large ones do not, lower the MTU of the VPN or tunnel."
        return [Check(subject, "bandwidth", "FAIL", printable(str(error)), remedy, Exit.FAILED)]
    local = is_local(parse_address(subject, argument="--peers"))  # only a busy CPU resends there
    far = "Every round costs several round trips: sync less often, as DiLoCo does."
    thin = 'Send less with compression="int8", or less often with DiLoCo.'
    speeds = f"{number(link.upload)} Mbit/s up, {number(link.download)} Mbit/s down"
    return [
        _ok_or_warn(
            subject,
            "round trip",
            duration(link.round_trip),
            link.round_trip > _LONG_ROUND_TRIP,
            far,
        ),
        _ok_or_warn(
            subject, "bandwidth", speeds, min(link.upload, link.download) < _THIN_LINK, thin
        ),
        *([] if local else check_loss(subject, link, swarm.label(peer))),
    ]


def check_loss(subject: str, link: LinkSpeed, other: str) -> list[Check]:
    """One check if packets were lost, which warns if that, and not the link's rate, is the limit.

    A full link loses packets too, but they queue first, and it is far faster than the loss allows.
    """
    shares, limited, without_bbr = [], False, []
    for way, sender, rate, tcp in (
        ("up", "this machine", link.upload, link.upload_tcp),
        ("down", other, link.download, link.download_tcp),
    ):
        if tcp is None or not 0 < tcp.resent <= tcp.packets:
            continue
        loss = tcp.resent / tcp.packets
        shares.append(f"{number(100 * loss)}% {way}")
        # The rate in Mbit/s that this loss leaves to TCP without BBR, by Mathis's formula.
        allowed = 1.22 * _PACKET_BITS / max(link.round_trip, 1e-6) / math.sqrt(loss) / 1e6
        near_it = (
            1 / _NEAR_LOSS_LIMIT < rate / (allowed * max(tcp.connections, 1)) < _NEAR_LOSS_LIMIT
        )
        if not tcp.queueing and (loss > _LOSS_BEYOND_BBR if tcp.bbr else near_it):
            limited = True
            without_bbr += [] if tcp.bbr else [sender]
    if not shares or link.round_trip < _SHORT_ROUND_TRIP:
        return []
    detail = f"{', '.join(shares)}: " + ("it limits the bandwidth" if limited else "not the limit")
    allow = _ALLOW_BBR.format(machine=" or ".join(without_bbr)) if without_bbr else ""
    return [_ok_or_warn(subject, "packet loss", detail, limited, allow + _MEND_LINK)]


def check_dial_back(
    join_options: JoinOptions, listen: str | None, announce: str | None, port_mapping: bool
) -> Check:
    """Listen as a script would, and have the swarm try that address."""
    subject, name = "this machine", "dial-back"
    intended = bool(listen or announce or port_mapping)
    bound = parse_address(listen, argument="--listen", listening=True)
    if not (announce or port_mapping) and all(map(is_local, (bound, *join_options.peers))):
        return Check(subject, name, "skip", "not needed within one machine")
    try:
        with join_options.observe(
            client_mode=False,
            listen=listen,
            announce=announce,
            port_mapping=port_mapping,
            join_timeout=OBSERVER_JOIN_SECONDS,
        ) as swarm:
            address, problem = swarm.address, why_unreachable(swarm)
            if refusal := why_no_port_mapping(swarm):
                problem = f"no port mapping: {refusal}"
    except JoinError as error:
        return unreachable(subject, name, printable(str(error)))
    if address is not None:
        return Check(subject, name, "ok", f"the swarm reaches it at {address}")
    detail = f"the swarm cannot reach it, so it would be a client: {printable(problem, 600)}"
    remedy = (
        "A client trains, but needs a listener to meet others. To be one, open or forward a "
        "TCP port, and pass it as --listen :PORT and --announce HOST:PORT."
    )
    if not intended:
        remedy += " Or have the router forward one, with --port-mapping."
    if intended:
        return Check(subject, name, "FAIL", detail, remedy, Exit.FAILED)
    return Check(subject, name, "warn", detail, remedy)


def _ok_or_warn(subject: str, name: str, detail: str, poor: bool, remedy: str) -> Check:
    return Check(subject, name, "warn" if poor else "ok", detail, remedy if poor else "")

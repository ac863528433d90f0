"""Chooses where a peer listens, and refuses to go beyond this machine without a secret."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zswarm.errors import ConfigError
from zswarm.net.resolve import is_local, resolve
from zswarm.wire.address import WILDCARD, Address, parse_address


@dataclass(frozen=True)
class BindConfig:
    """Where to listen (None for a client), and which address to give to others instead."""

    listen: Address | None
    announce: Address | None
    dial_back: bool  # whether to have another peer check that it can reach us


def choose_bind_config(
    peers: Sequence[Address],
    listen: object,
    announce: object,
    client: bool,
    remote_allowed: bool,
    port_mapping: bool = False,
) -> BindConfig:
    """Work out the addresses from the arguments of `Swarm`, or raise `ConfigError`.

    `remote_allowed` says that there is a secret, or that the user has passed `insecure=True`.
    """
    listen, announce = (None if _blank(value) else value for value in (listen, announce))
    for argument, value in (
        ("listen", listen),
        ("announce", announce),
        ("port_mapping", port_mapping or None),
    ):
        if client and value is not None:
            raise ConfigError(f"{argument} does not go with client_mode: a client never listens")
    remote = check_remote_allowed(peers, remote_allowed)
    if client:
        return BindConfig(None, None, dial_back=False)
    if remote_allowed:
        # Debian resolves a machine's own name to loopback. Other machines use that name too.
        remote = [peer for peer in peers if not peer.is_loopback]
    public = None if announce is None else parse_address(announce, argument="announce")
    exposed = public is not None and not is_local(public)
    if listen is not None:
        bound = parse_address(listen, argument="listen", listening=True)
    elif remote or exposed or port_mapping:
        ipv6 = any(":" in address.host for address in (*remote, *([public] if public else ())))
        bound = Address("::" if ipv6 else WILDCARD, public.port if public else 0)
    else:
        only_ipv6 = bool(peers) and all(":" in peer.host for peer in peers)
        bound = Address("::1" if only_ipv6 else "127.0.0.1", public.port if public else 0)
    local = is_local(bound)
    if port_mapping:
        _check_port_mapping(bound, public, remote_allowed)
    if not remote_allowed and (exposed or not local):
        raise _needs_secret_error(f"announce is {public}" if exposed else f"listen is {bound}")
    # Under torchrun every rank of a machine runs the same line, so each takes the next port.
    rank = os.environ.get("LOCAL_RANK", "") if "WORLD_SIZE" in os.environ else ""
    if rank.isdecimal() and int(rank):
        bound = _shifted(bound, int(rank))
        public = None if public is None else _shifted(public, int(rank))
    return BindConfig(bound, public, dial_back=public is not None or bool(remote) or not local)


def check_remote_allowed(peers: Sequence[Address], remote_allowed: bool) -> list[Address]:
    """Return those of the peers that are on other machines. Raises if that is not allowed."""
    remote = [peer for peer in peers if not is_local(peer)]
    if remote and not remote_allowed:
        unknown = "" if resolve(remote[0].host) else " (a name that was not found)"
        raise _needs_secret_error(f"initial_peers has {remote[0]}{unknown}")
    return remote


def _check_port_mapping(bound: Address, announce: Address | None, remote_allowed: bool) -> None:
    if announce is not None:
        raise ConfigError(
            "announce does not go with port_mapping: the router tells the address. Leave one out."
        )
    if is_local(bound) or (":" in bound.host and not bound.is_wildcard):
        raise ConfigError(
            f"listen is {bound}, and port_mapping needs an IPv4 address that the router can reach. "
            "Leave listen out, or give only :PORT."
        )
    if not remote_allowed:
        raise _needs_secret_error("port_mapping opens a port of the router")


def _blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _shifted(address: Address, rank: int) -> Address:
    if address.port + rank > 65535:
        raise ConfigError(f"listen: port {address.port} leaves none for local rank {rank}")
    return replace(address, port=address.port + rank) if address.port else address


def _needs_secret_error(what: str) -> ConfigError:
    return ConfigError(
        f"{what}, which is beyond this machine, so the swarm needs a secret. Make one with "
        "`zswarm keygen` and give it to every peer as secret= (or --secret-file). On a network "
        "that you trust, insecure=True (or --insecure) waives it."
    )

"""Where a peer listens, and whether it may do so without a secret."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zswarm.errors import ConfigError
from zswarm.net.resolve import is_local, resolve
from zswarm.wire.address import WILDCARD, Address, parse_address


@dataclass(frozen=True)
class BindConfig:
    listen: Address | None
    announce: Address | None
    dial_back: bool  # whether others may be unable to reach us


def choose_bind_config(
    peers: Sequence[Address], listen: object, announce: object, client: bool, admitted: bool
) -> BindConfig:
    """`admitted`: there is a secret, or the user has waived it."""
    listen, announce = (None if _blank(value) else value for value in (listen, announce))
    for argument, value in (("listen", listen), ("announce", announce)):
        if client and value is not None:
            raise ConfigError(f"{argument} does not go with client_mode: a client never listens")
    remote = check_remote_allowed(peers, admitted)
    if client:
        return BindConfig(None, None, dial_back=False)
    if admitted:
        # Debian resolves a machine's own name to loopback. Other machines use that name too.
        remote = [peer for peer in peers if not peer.is_loopback]
    public = None if announce is None else parse_address(announce, argument="announce")
    exposed = public is not None and not is_local(public)
    if listen is not None:
        bound = parse_address(listen, argument="listen", listening=True)
    elif remote or exposed:
        ipv6 = any(":" in address.host for address in (*remote, *([public] if public else ())))
        bound = Address("::" if ipv6 else WILDCARD, public.port if public else 0)
    else:
        only_ipv6 = bool(peers) and all(":" in peer.host for peer in peers)
        bound = Address("::1" if only_ipv6 else "127.0.0.1", public.port if public else 0)
    local = is_local(bound)
    if not admitted and (exposed or not local):
        raise _closed(f"announce is {public}" if exposed else f"listen is {bound}")
    # Under torchrun every rank of a machine runs the same line, so each takes the next port.
    rank = os.environ.get("LOCAL_RANK", "") if "WORLD_SIZE" in os.environ else ""
    if rank.isdecimal() and int(rank):
        bound = _shifted(bound, int(rank))
        public = None if public is None else _shifted(public, int(rank))
    return BindConfig(bound, public, dial_back=public is not None or bool(remote) or not local)


def check_remote_allowed(peers: Sequence[Address], admitted: bool) -> list[Address]:
    """Return those of the peers that are on other machines."""
    remote = [peer for peer in peers if not is_local(peer)]
    if remote and not admitted:
        unknown = "" if resolve(remote[0].host) else " (a name that was not found)"
        raise _closed(f"initial_peers has {remote[0]}{unknown}")
    return remote


def _blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _shifted(address: Address, rank: int) -> Address:
    if address.port + rank > 65535:
        raise ConfigError(f"listen: port {address.port} leaves none for local rank {rank}")
    return replace(address, port=address.port + rank) if address.port else address


def _closed(what: str) -> ConfigError:
    return ConfigError(
        f"{what}, which is beyond this machine, so the swarm needs a secret. Make one with "
        "`zswarm keygen` and give it to every peer as secret= (or --secret-file). On a network "
        "that you trust, insecure=True (or --insecure) waives it."
    )

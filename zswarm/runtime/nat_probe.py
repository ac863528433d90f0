"""Finds out what kind of NAT this machine is behind, and tries a direct link through it."""

from __future__ import annotations

import queue
from dataclasses import dataclass
from typing import Literal

from zswarm.protocol.direct_links import State, TryDirectLink
from zswarm.protocol.peer import Peer
from zswarm.runtime.engine import Engine
from zswarm.runtime.membership_watcher import MembershipWatcher
from zswarm.wire.address import Address

_POLL_SECONDS = 0.1

NatKind = Literal["none", "port-preserving", "port-changing", "port-randomising", "unknown"]


@dataclass(frozen=True)
class NatReport:
    """What became of one of this machine's ports on its way to up to two listeners.

    Attributes:
        kind: "port-randomising" if the two saw different ports, so that no other client can know
            where to dial. With one listener that cannot be told from "port-changing". "unknown" if
            no listener answered.
        inner: The address on this machine.
        seen: The address that each listener saw.
    """

    kind: NatKind
    inner: str | None
    seen: tuple[str, ...]


def probe_nat(engine: Engine) -> NatReport:
    reports: queue.SimpleQueue[NatReport] = queue.SimpleQueue()

    def done(inner: Address | None, seen: list[Address]) -> None:
        own = None if inner is None else str(inner)
        reports.put(NatReport(_kind(inner, seen), own, tuple(map(str, seen))))

    engine.query(lambda _: engine.transport.hole_puncher.observe(done))
    while True:
        try:
            return reports.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            engine.check()


def try_direct_link(engine: Engine, peer_id: str) -> str:
    """Wait for the end of one attempt, which the network's deadlines bound. Empty if it worked."""

    def outcome(peer: Peer) -> str | None:
        pair = peer.direct_links.pairs.get(peer_id)
        if pair is None:
            return "one of the two is gone, or is no client that opens direct links"
        return pair.problem if pair.state in (State.IDLE, State.UP) else None

    engine.post(TryDirectLink(peer_id))
    watcher, view = engine.service(MembershipWatcher), engine.peer.view
    while (problem := engine.query(outcome)) is None:
        watcher.wait(lambda: peer_id in view.direct, _POLL_SECONDS)
    return problem


def _kind(inner: Address | None, seen: list[Address]) -> NatKind:
    # A listener on our own side of the NAT tells nothing about it.
    translated = {address for address in seen if address != inner}
    if inner is None or not seen:
        return "unknown"
    if not translated:
        return "none"
    if len(translated) > 1:
        return "port-randomising"
    return "port-preserving" if translated.pop().port == inner.port else "port-changing"

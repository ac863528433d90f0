"""Builds this peer's counters, and its report for `zswarm status` and the dashboard."""

from __future__ import annotations

import time
from typing import Any

from zswarm._version import __version__
from zswarm.protocol.peer import Peer
from zswarm.runtime.averaging.averager_registry import AveragerRegistry
from zswarm.runtime.averaging.step_driver import StepDriver
from zswarm.runtime.engine import Engine
from zswarm.runtime.rpc import REPORT_TOPIC, RpcService

_EVENTS = 20


class StatusReporter:
    """Collects what the parts of one swarm know, and serves it to any peer that asks.

    Any thread may call it. `zswarm.dashboard.parse` reads the report.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rpc = engine.service(RpcService)
        self._averagers = engine.service(AveragerRegistry)
        self._started = time.monotonic()
        self._rpc.handlers[REPORT_TOPIC] = lambda sender, value: self.report()

    def stats(self) -> dict[str, int]:
        """The counters of `Swarm.stats()`."""
        return self._engine.query(self._stats)

    def report(self) -> dict[str, Any]:
        """What this peer is doing, with its recent rounds, failures and membership events."""
        return self._engine.query(self._report) | self._averagers.round_log.export()

    def round_in_flight(self, prefixes: list[str]) -> str:
        """The id of a round that this peer is in under one of these prefixes, or else ""."""

        def find(peer: Peer) -> str:
            steps = (peer.steps.steps.get(prefix) for prefix in prefixes)
            return next((step.round.id for step in steps if step and step.round), "")

        return self._engine.query(find)

    def stop(self, error: BaseException) -> None:
        """Nothing to do: callers wait in `Engine.query`, which fails them."""

    # On the I/O thread

    def _stats(self, peer: Peer) -> dict[str, int]:
        network, own = self._engine.transport.stats(), peer.ctx.counters
        return {
            "peers": len(peer.view.live) - 1,
            # The machines' counters appear with their first count, and these two always must.
            "peers_lost": 0,
            "rounds_aborted": 0,
            "undelivered": self._rpc.undelivered,
            **own,
            **self._averagers.round_log.counters,
            **network,
            "malformed": network.get("malformed", 0) + own["malformed"] + self._rpc.malformed,
        }

    def _report(self, peer: Peer) -> dict[str, Any]:
        now = time.monotonic()
        return {
            "version": __version__,
            "uptime": now - self._started,
            "peer_timeout": peer.ctx.peer_timeout,
            "bandwidth": peer.steps.bandwidth.total * 8e-6,  # Mbit/s; 0 until measured
            "averagers": [self._describe(peer, each, now) for each in self._averagers.drivers()],
            "events": [
                {"age": now - at, "text": text, "about": about}
                for at, text, about in list(peer.ctx.log)[-_EVENTS:]
            ],
            "stats": self._stats(peer),
        }

    def _describe(self, peer: Peer, driver: StepDriver, now: float) -> dict[str, Any]:
        prefix = driver.info.prefix
        step, why = peer.steps.steps.get(prefix), peer.steps.explain(prefix)
        return {
            "prefix": prefix,
            "rounds": driver.rounds,
            "state": "idle" if not step else "averaging" if step.round else "waiting",
            "seconds": now - (driver.last_step or self._started),
            "waiting": "" if why is None else str(why),
        }

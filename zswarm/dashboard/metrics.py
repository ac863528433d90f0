"""Converts an `Overview` into Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from zswarm.dashboard.life import Life
from zswarm.dashboard.overview import Overview, PeerRow, Run

_RUN_GAUGES: dict[str, tuple[str, Callable[[Run], float | None]]] = {
    "step": ("Global steps taken.", lambda run: run.step),
    "peers": ("Live peers of the run.", lambda run: run.peers),
    "samples": ("Samples gathered toward the next global step.", lambda run: run.samples),
    "target_samples": ("Samples in a global step.", lambda run: run.target),
    "samples_per_second": ("Of all peers together.", lambda run: run.samples_per_second),
    "total_samples": ("Samples in the run's model.", lambda run: run.total_samples),
    "age_seconds": ("Since the newest news of the run.", lambda run: run.age),
    "since_advance_seconds": ("Since a batch or a round counted.", lambda run: run.since_advance),
    "done_ratio": ("The share done of a run with an end.", lambda run: run.done),
    "time_left_seconds": ("An estimate, while it trains.", lambda run: run.time_left),
    "epoch": ("Passes over the data so far.", lambda run: run.epoch),
    "unattributed_samples": (
        "Samples in the model that are listed under no name.",
        lambda run: run.contributions.unattributed if run.contributions else None,
    ),
}
_PEER_GAUGES: dict[str, tuple[str, Callable[[PeerRow], float | None]]] = {
    "up": ("1 if the peer answered.", lambda peer: peer.answered),
    "slow": ("1 if the peer is a straggler.", lambda peer: peer.slow),
    "waiting": ("1 if the peer waits for others.", lambda peer: peer.state == "waiting"),
    "step": ("The peer's global step.", lambda peer: peer.step),
    "samples_per_second": ("The peer's speed.", lambda peer: peer.samples_per_second),
    "age_seconds": ("Of the peer's figures.", lambda peer: peer.age),
    "round_trip_seconds": ("Between this node and the peer.", lambda peer: peer.round_trip),
    "bandwidth_bytes_per_second": (
        "As measured in the peer's rounds.",
        lambda peer: peer.bandwidth and peer.bandwidth * 1e6 / 8,
    ),
}
# A fixed list, so that no peer can invent metrics.
_PEER_COUNTERS = {
    "rounds": ("rounds", "Committed rounds."),
    "rounds_aborted": ("rounds_aborted", "Rounds that failed or were repeated."),
    "steps_failed": ("steps_failed", "Calls of step() that raised."),
    "sent_bytes": ("bytes_sent", "Bytes sent."),
    "received_bytes": ("bytes_received", "Bytes received."),
    "malformed_messages": ("malformed", "Messages that were dropped as malformed."),
    "denied_connections": ("denied", "Connections that failed the handshake."),
}


class PrometheusCollector(Collector):
    """The metrics of one `Overview`. The /metrics route makes one for each request."""

    def __init__(self, overview: Overview) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        overview = self._overview
        peers = GaugeMetricFamily("zswarm_peers", "Live peers, without observers.", labels=["mode"])
        modes: Counter[str] = Counter(peer.mode for peer in overview.peers)
        for mode in ("node", "client", "aux", "meeting point"):
            peers.add_metric([mode], modes[mode])
        yield peers
        findings = GaugeMetricFamily(
            "zswarm_findings", "What needs attention.", labels=["severity"]
        )
        for severity in ("problem", "warning"):
            findings.add_metric([severity], sum(f.severity == severity for f in overview.findings))
        yield findings
        text = "1 on fresh evidence that the swarm advances, with no finding."
        yield GaugeMetricFamily("zswarm_well", text, overview.health == "well")
        yield from self._runs()
        yield from self._contributions()
        yield from self._peers()
        phases = GaugeMetricFamily(
            "zswarm_last_round_seconds", "The latest round, by phase.", labels=["prefix", "phase"]
        )
        for prefix, round_ in {r.prefix: r for r in reversed(overview.rounds)}.items():
            for phase, seconds in msgspec.structs.asdict(round_.phases).items():
                phases.add_metric([prefix, phase], seconds)
        yield phases

    def _runs(self) -> Iterator[Metric]:
        runs = self._overview.runs
        for name, (text, read) in _RUN_GAUGES.items():
            family = GaugeMetricFamily(f"zswarm_run_{name}", text, labels=["run"])
            for run in runs:
                if (value := read(run)) is not None:
                    family.add_metric([run.id], value)
            yield family
        family = GaugeMetricFamily(
            "zswarm_run_reported",
            "The mean of what peers pass to report().",
            labels=["run", "name"],
        )
        for run in runs:
            for reading in run.readings:
                if (latest := reading.not_finite or reading.value) is not None:
                    family.add_metric([run.id, reading.name], float(latest))
        yield family
        text = "1 for the run's present state. None is 1 while that is not known."
        family = GaugeMetricFamily("zswarm_run_life", text, labels=["run", "life"])
        for run in runs:
            for life in get_args(Life):
                family.add_metric([run.id, life], run.life == life and not run.stale)
        yield family

    def _contributions(self) -> Iterator[Metric]:
        """Gauges, since they go back with a run that resumes from a checkpoint."""
        for unit in ("samples", "steps"):
            text = f"The {unit} of the run's model to which this name has contributed."
            family = GaugeMetricFamily(
                f"zswarm_run_contributed_{unit}", text, labels=["run", "name"]
            )
            for run in self._overview.runs:
                for entry in run.contributions.names if run.contributions else ():
                    family.add_metric([run.id, entry.name], getattr(entry, unit))
            yield family

    def _peers(self) -> Iterator[Metric]:
        peers, labels = self._overview.peers, ["peer", "name"]
        for name, (text, read) in _PEER_GAUGES.items():
            gauge = GaugeMetricFamily(f"zswarm_peer_{name}", text, labels=labels)
            for peer in peers:
                if (value := read(peer)) is not None:
                    gauge.add_metric([peer.id, peer.name], float(value))
            yield gauge
        for name, (key, text) in _PEER_COUNTERS.items():
            counter = CounterMetricFamily(f"zswarm_peer_{name}", text, labels=labels)
            for peer in peers:
                if key in peer.stats:
                    counter.add_metric([peer.id, peer.name], peer.stats[key])
            yield counter

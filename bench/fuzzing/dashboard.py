"""Targets for what the dashboard reads: reports, trainers' records, and a node's history.

Whatever is accepted goes on into a history, an overview, the terminal's lines and the metrics.
"""

from __future__ import annotations

import json
from typing import Any

import click
import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from bench.fuzzing import Target
from zswarm.cli.status import render
from zswarm.dashboard import parse
from zswarm.dashboard.aggregate import build_overview
from zswarm.dashboard.history import archive
from zswarm.dashboard.history.events import events_of
from zswarm.dashboard.history.swarm_history import SwarmHistory
from zswarm.dashboard.metrics import PrometheusCollector
from zswarm.dashboard.peer_state import PeerState
from zswarm.net.identity import Identity
from zswarm.swarm import PeerInfo
from zswarm.wire.training import Contribution, History, TrainingStatus

_NOW = 1.7e9
_ODD, _SOUND = (PeerInfo(Identity().peer_id, name, "tcp://127.0.0.1:1") for name in "ab")
_TABLE = History("0" * 32, 3, 3, 96, origin="ab", contributions=(Contribution("a", 64, 2),))

SOUND_RECORD = msgspec.to_builtins(
    TrainingStatus(
        *("run", _ODD.peer_id, 3),
        state="waiting",
        waiting="why",
        waited=9,
        metrics={"loss": 1.0, "lr": 0.1},
        history=[[2, 2.0], [3, 1.0]],
        curves={"lr": [[3, 0.1]]},
        reported={"lr": 2.0},
        ttl=20,
        origin="ab",
        total_samples=96,
        done=0.5,
        time_left=60,
        epoch=0.5,
        batch_speed=10,
    )
)
SOUND_REPORT = {
    "version": "1",
    "uptime": 9,
    "peer_timeout": 10,
    "bandwidth": 5,
    "stats": {"rounds": 1},
    "averagers": [{"prefix": "net", "state": "waiting", "seconds": 9, "waiting": "why"}],
    "rounds": [
        {
            "age": 1,
            "prefix": "run/0.0",
            "round": "r",
            "peers": [_ODD.peer_id, _SOUND.peer_id],
            "phases": {"transfer": 1.0},
            "slowest": _SOUND.peer_id,
            "outliers": {_SOUND.peer_id: 1000.0},
            "left_out": [_SOUND.peer_id],
        }
    ],
    "failures": [{"age": 1, "prefix": "net", "reason": "why"}],
    "events": [{"age": 1, "text": "x is gone: why", "about": "x"}],
}


def show(record: Any, report: Any, history: SwarmHistory | None = None) -> SwarmHistory:
    """Show a peer that says these things beside a sound one, while they live and afterwards."""
    history = history or SwarmHistory()
    records = parse.read_training([(record, 19.0), (SOUND_RECORD | {"peer": _SOUND.peer_id}, 19.0)])
    peers = [
        PeerState(info, parse.read_report(said))
        for info, said in ((_ODD, report), (_SOUND, SOUND_REPORT))
    ]
    for peer in peers:
        peer.training = [r for r in records if r.peer == peer.id and not r.closed]
        history.add_events(events_of(peer.report, peer.name, _NOW) if peer.report else ())
    for live in peers, []:
        history.update(records, [peer.id for peer in live], lambda _: [(_TABLE, 0.0)], _NOW)
        _check_outputs(history, live)
        archive.decode(archive.encode(history.export(_NOW)))  # a node can read its own file
    return history


def _check_outputs(history: SwarmHistory, peers: list[PeerState]) -> None:
    overview = build_overview(_SOUND, peers, history, [], _NOW)
    json.dumps(msgspec.to_builtins(overview), allow_nan=False)
    assert all(click.unstyle(line).isprintable() for line in render(overview))
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(overview))
    assert b"\x1b" not in generate_latest(registry)


def _value(data: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        return None


def _reports(data: bytes) -> bool:
    show(SOUND_RECORD, report := _value(data))
    return parse.read_report(report) is not None


def _statuses(data: bytes) -> bool:
    show(record := _value(data), SOUND_REPORT)
    return bool(parse.read_training([(record, 0.0)]))


def _histories(data: bytes) -> bool:
    """The input is msgpack, whose structure the mutator knows. What is not goes in as it is."""
    try:
        value = _value(data)
        past = archive.decode(data if value is None else msgspec.json.encode(value))
    except (ValueError, TypeError):
        return False
    history = SwarmHistory()
    history.adopt(past)
    _check_outputs(history, [])
    show(SOUND_RECORD, SOUND_REPORT, history)
    return True


def _history_seeds() -> list[bytes]:
    stored = archive.encode(show(SOUND_RECORD, SOUND_REPORT).export(_NOW))
    return [msgspec.msgpack.encode(json.loads(stored))]


REPORTS = Target(_reports, lambda: [msgspec.msgpack.encode(SOUND_REPORT)])
STATUSES = Target(_statuses, lambda: [msgspec.msgpack.encode(SOUND_RECORD)])
HISTORIES = Target(_histories, _history_seeds)

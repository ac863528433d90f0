"""Asks the peers what they are doing, when somebody wants to know."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from zswarm.dashboard import parse
from zswarm.dashboard.aggregate import digest
from zswarm.dashboard.loss_curves import LossCurves
from zswarm.dashboard.mismatches import Mismatches
from zswarm.dashboard.overview import Overview
from zswarm.dashboard.parse import PeerReport, Training
from zswarm.dashboard.peer_state import PeerState
from zswarm.errors import ZswarmTimeout
from zswarm.runtime.averaging.averager_registry import AveragerRegistry
from zswarm.runtime.rpc import REPORT_TOPIC
from zswarm.swarm import PeerInfo, Swarm
from zswarm.text import printable

ANSWER_SECONDS = 2.0
MOST_ASKED = 256  # in one survey; in a larger swarm, the peers take turns

_THREADS = 32
_FRESH_SECONDS = 0.5
_PEERS_PER_SECOND = 50  # the most that viewers can make us ask, on average


@dataclass(frozen=True)
class _Answer:
    at: float
    report: PeerReport | None
    silence: str
    seconds: float


class OverviewCollector:
    """Sends nothing between calls of `survey`, and many callers share one survey."""

    def __init__(self, swarm: Swarm, timeout: float = ANSWER_SECONDS) -> None:
        self._swarm, self._timeout = swarm, timeout
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "zswarm-survey")
        self._mismatches = Mismatches(swarm, timeout)
        self._curves = LossCurves()
        self._lock = threading.Lock()
        self._asking: dict[str, concurrent.futures.Future[_Answer]] = {}
        self._answers: dict[str, _Answer] = {}
        self._latest: Overview | None = None
        self._stale_at = -math.inf

    def follow_training(self) -> list[Training]:
        """Extend the loss curves. A local look-up."""
        try:
            records = parse.read_training(self._swarm.get(parse.TRAINING_KEY))
        except ImportError:  # a tensor in a record, and no torch here
            records = []
        self._curves.extend(records)
        return records

    def survey(self) -> Overview:
        with self._lock:
            if self._latest is None or time.monotonic() >= self._stale_at:
                peers = self._sightings()
                self._latest = digest(
                    self._swarm.address, peers, self._curves, self._mismatches.find(peers)
                )
                asked = min(len(peers), MOST_ASKED)
                self._stale_at = time.monotonic() + max(_FRESH_SECONDS, asked / _PEERS_PER_SECOND)
            return self._latest

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> OverviewCollector:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _members(self) -> list[PeerInfo]:
        me = self._swarm.engine.query(lambda peer: peer.view.me)
        own = PeerInfo(me.id, me.name, me.address, me.role, None, me.offers)
        return [info for info in (own, *self._swarm.peers()) if info.role != "observer"]

    def _sightings(self) -> list[PeerState]:
        asked = self._members()
        self._canvass([info.peer_id for info in asked])
        # One that we failed to reach may have been buried meanwhile, and is still news.
        members = {info.peer_id: info for info in asked if self._unreachable(info.peer_id)}
        members.update((info.peer_id, info) for info in self._members())
        training: dict[str, list[Training]] = defaultdict(list)
        for record in self.follow_training():
            training[record.peer].append(record)
        now, sightings = time.monotonic(), []
        for peer, info in members.items():
            sighting = PeerState(info, training=training[peer])
            if (answer := self._answers.get(peer)) is not None:
                sighting.report, sighting.silence = answer.report, answer.silence
                sighting.age = now - answer.at
                # Peers that always have something to say to each other never ping.
                if info.round_trip is None and answer.report and peer != self._swarm.peer_id:
                    sighting.info = replace(info, round_trip=answer.seconds)
            sightings.append(sighting)
        return sightings

    def _unreachable(self, peer: str) -> bool:
        if peer not in self._answers or not self._answers[peer].silence:
            return False
        grave = self._swarm.engine.query(lambda me: me.view.dead.get(peer))
        return grave is not None and not grave.death.left

    def _canvass(self, peers: list[str]) -> None:
        self._collect()
        known = self._answers = {p: self._answers[p] for p in peers if p in self._answers}
        idle = [peer for peer in peers if peer not in self._asking]
        idle.sort(key=lambda peer: known[peer].at if peer in known else -math.inf)
        chosen = idle[: MOST_ASKED - len(self._asking)]
        quiet = {peer for peer, answer in known.items() if answer.silence}
        for peer in sorted(chosen, key=quiet.__contains__):
            self._asking[peer] = self._pool.submit(self._ask, peer)
        # Peers known to be silent do not hold up the view of the rest.
        awaited = [future for peer, future in self._asking.items() if peer not in quiet]
        concurrent.futures.wait(awaited, 2 * self._timeout)
        self._collect()

    def _collect(self) -> None:
        for peer in [peer for peer, future in self._asking.items() if future.done()]:
            future = self._asking.pop(peer)
            if not future.cancelled():
                self._answers[peer] = future.result()

    def _ask(self, peer: str) -> _Answer:
        swarm, report, began = self._swarm, None, time.monotonic()
        try:
            if peer == swarm.peer_id:
                value = swarm.engine.service(AveragerRegistry).report()
            else:
                value = swarm.request(peer, REPORT_TOPIC, None, self._timeout)
            report = parse.read_report(value)
            silence = "" if report else "its report is unreadable"
        except ZswarmTimeout:
            silence = f"no answer within {self._timeout:g} s"
        except Exception as error:
            silence = printable(str(error).partition(f"{REPORT_TOPIC!r}: ")[2] or str(error))
        now = time.monotonic()
        return _Answer(now, report, silence, now - began)

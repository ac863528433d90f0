"""Asks the peers for their reports, and builds an `Overview` from the answers."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from zswarm import diagnostics
from zswarm.dashboard import parse
from zswarm.dashboard.aggregate import build_overview
from zswarm.dashboard.loss_curves import LossCurves
from zswarm.dashboard.mismatches import MismatchFinder
from zswarm.dashboard.overview import Overview
from zswarm.dashboard.parse import PeerReport
from zswarm.dashboard.peer_state import PeerState
from zswarm.errors import ZswarmTimeout
from zswarm.runtime.rpc import REPORT_TOPIC
from zswarm.swarm import PeerInfo, Swarm
from zswarm.text import printable
from zswarm.wire.training import STATUS_KEY, TrainingStatus

ANSWER_SECONDS = 2.0
MOST_ASKED = 256  # for one overview; in a larger swarm, the peers take turns

_THREADS = 32
_FRESH_SECONDS = 0.5
_PEERS_PER_SECOND = 50  # the most that viewers can make us ask, on average


@dataclass(frozen=True)
class _Answer:
    """The outcome of asking one peer."""

    at: float  # by time.monotonic()
    report: PeerReport | None
    error: str  # why there is no report
    seconds: float  # that the request took


class OverviewCollector:
    """The source of the `Overview` for the dashboard, `zswarm status` and `zswarm doctor`.

    Any thread may call it. It sends requests only inside `overview`, from a thread pool of its own,
    and callers that come close together share one result.

    Args:
        swarm: Any member of the swarm to look at.
        timeout: The seconds that a peer has to answer.
    """

    def __init__(self, swarm: Swarm, timeout: float = ANSWER_SECONDS) -> None:
        self._swarm, self._timeout = swarm, timeout
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "zswarm-collect")
        self._mismatches = MismatchFinder(swarm, timeout)
        self._curves = LossCurves()
        self._lock = threading.Lock()
        self._asking: dict[str, concurrent.futures.Future[_Answer]] = {}
        self._answers: dict[str, _Answer] = {}
        self._latest: Overview | None = None
        self._stale_at = -math.inf

    def update_training(self) -> list[TrainingStatus]:
        """Read the optimizers' records, and extend the loss curves. This sends nothing."""
        try:
            records = parse.read_training(self._swarm.get(STATUS_KEY))
        except ImportError:  # a tensor in a record, and no torch here
            records = []
        self._curves.extend(records)
        return records

    def overview(self) -> Overview:
        """Return the latest overview, or ask the peers again if it is stale."""
        with self._lock:
            if self._latest is None or time.monotonic() >= self._stale_at:
                peers = self._peer_states()
                self._latest = build_overview(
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
        own = diagnostics.own_info(self._swarm)
        return [info for info in (own, *self._swarm.peers()) if info.role != "observer"]

    def _peer_states(self) -> list[PeerState]:
        asked = self._members()
        self._ask_peers([info.peer_id for info in asked])
        # One that we failed to reach may count as dead by now. Show it all the same.
        members = {info.peer_id: info for info in asked if self._lost_while_asked(info.peer_id)}
        members.update((info.peer_id, info) for info in self._members())
        training: dict[str, list[TrainingStatus]] = defaultdict(list)
        for record in self.update_training():
            training[record.peer].append(record)
        now, states = time.monotonic(), []
        for peer, info in members.items():
            state = PeerState(info, training=training[peer])
            if (answer := self._answers.get(peer)) is not None:
                state.report, state.error = answer.report, answer.error
                state.age = now - answer.at
                # Peers that always have something to say to each other never ping.
                if info.round_trip is None and answer.report and peer != self._swarm.peer_id:
                    state.info = replace(info, round_trip=answer.seconds)
            states.append(state)
        return states

    def _lost_while_asked(self, peer: str) -> bool:
        if peer not in self._answers or not self._answers[peer].error:
            return False
        return diagnostics.was_lost(self._swarm, peer)

    def _ask_peers(self, peers: list[str]) -> None:
        """Ask up to `MOST_ASKED` peers, those with the oldest answers first, and wait for them."""
        self._take_answers()
        known = self._answers = {p: self._answers[p] for p in peers if p in self._answers}
        idle = [peer for peer in peers if peer not in self._asking]
        idle.sort(key=lambda peer: known[peer].at if peer in known else -math.inf)
        chosen = idle[: MOST_ASKED - len(self._asking)]
        quiet = {peer for peer, answer in known.items() if answer.error}
        for peer in sorted(chosen, key=quiet.__contains__):
            self._asking[peer] = self._pool.submit(self._ask, peer)
        # Peers known to be silent do not hold up the view of the rest.
        awaited = [future for peer, future in self._asking.items() if peer not in quiet]
        concurrent.futures.wait(awaited, 2 * self._timeout)
        self._take_answers()

    def _take_answers(self) -> None:
        for peer in [peer for peer, future in self._asking.items() if future.done()]:
            future = self._asking.pop(peer)
            if not future.cancelled():
                self._answers[peer] = future.result()

    def _ask(self, peer: str) -> _Answer:
        swarm, report, began = self._swarm, None, time.monotonic()
        try:
            report = parse.read_report(diagnostics.fetch_report(swarm, peer, self._timeout))
            error = "" if report else "its report is unreadable"
        except ZswarmTimeout:
            error = f"no answer within {self._timeout:g} s"
        except Exception as raised:
            error = printable(str(raised).partition(f"{REPORT_TOPIC!r}: ")[2] or str(raised))
        now = time.monotonic()
        return _Answer(now, report, error, now - began)

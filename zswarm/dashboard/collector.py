"""Asks the peers for their reports, and builds an `Overview` from the answers."""

from __future__ import annotations

import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zswarm import diagnostics
from zswarm.dashboard import parse
from zswarm.dashboard.aggregate import build_overview
from zswarm.dashboard.history import archive
from zswarm.dashboard.history.events import events_of
from zswarm.dashboard.history.swarm_history import SwarmHistory
from zswarm.dashboard.mismatches import MismatchFinder
from zswarm.dashboard.overview import Overview
from zswarm.dashboard.parse import PeerReport, TrainerRecord
from zswarm.dashboard.peer_state import PeerState
from zswarm.errors import ZswarmError, ZswarmTimeout
from zswarm.runtime.rpc import REPORT_TOPIC
from zswarm.swarm import PeerInfo, Swarm
from zswarm.text import printable
from zswarm.wire import training

logger = logging.getLogger("zswarm")

HISTORY_TOPIC = "zswarm/history"  # -> a node's `Archive`, encoded
ANSWER_SECONDS = 2.0
MOST_ASKED = 256  # for one overview; in a larger swarm, the peers take turns

_MOST_HISTORIES = 4
_HISTORY_SECONDS = 20.0  # for an answer that may have megabytes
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
        history: One that a `Recorder` keeps. Without it, the swarm's nodes are asked for theirs.
    """

    def __init__(
        self, swarm: Swarm, timeout: float = ANSWER_SECONDS, history: SwarmHistory | None = None
    ) -> None:
        self._swarm, self._timeout = swarm, timeout
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "zswarm-collect")
        self._mismatches = MismatchFinder(swarm, timeout)
        self._history, self._lacks_history = history or SwarmHistory(), history is None
        self._lock, self._following = threading.Lock(), threading.Lock()
        self._asking: dict[str, concurrent.futures.Future[_Answer]] = {}
        self._answers: dict[str, _Answer] = {}
        self._latest: Overview | None = None
        self._stale_at = -math.inf

    def follow(self) -> list[TrainerRecord]:
        """Bring the history up to date, and return the trainers' records. This sends nothing."""
        swarm = self._swarm
        with self._following:  # or older records could follow newer ones into the history
            live = {info.peer_id for info in self._members()}
            values, now = diagnostics.read_expiring(swarm, training.STATUS_KEY), time.time()
            records = parse.read_training(values.values())
            self._history.update(records, live, self._contributions, now)
        own = parse.read_report(diagnostics.fetch_report(swarm, swarm.peer_id))
        if own is not None and diagnostics.own_info(swarm).role != "observer":
            self._history.add_events(events_of(own, printable(swarm.name, 60), time.time()))
        return records

    def overview(self) -> Overview:
        """Return the latest overview, or ask the peers again if it is stale."""
        with self._lock:
            if self._latest is None or time.monotonic() >= self._stale_at:
                peers = self._peer_states()
                viewer, mismatches = diagnostics.own_info(self._swarm), self._mismatches.find(peers)
                self._latest = build_overview(viewer, peers, self._history, mismatches, time.time())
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
        nodes = [info.peer_id for info in asked if info.role == "node" and self._lacks_history]
        histories = {n: self._pool.submit(self._adopt_history, n) for n in nodes[:_MOST_HISTORIES]}
        self._ask_peers([info.peer_id for info in asked])
        silent = {peer for peer, answer in self._answers.items() if answer.error}
        concurrent.futures.wait([histories[node] for node in histories.keys() - silent])
        self._lacks_history = False
        # One that we failed to reach may count as dead by now. Show it all the same.
        members = {info.peer_id: info for info in asked if self._lost_while_asked(info.peer_id)}
        members.update((info.peer_id, info) for info in self._members())
        states = {peer: self._state_of(info) for peer, info in members.items()}
        now = time.time()  # to which the ages in `states` refer
        self._assign(states, self.follow())
        self._history.add_events(
            event
            for state in states.values()
            if state.report is not None
            for event in events_of(state.report, state.name, now - state.age)
        )
        return list(states.values())

    def _state_of(self, info: PeerInfo) -> PeerState:
        if (answer := self._answers.get(info.peer_id)) is None:
            return PeerState(info)
        # Peers that always have something to say to each other never ping.
        if info.round_trip is None and answer.report and info.peer_id != self._swarm.peer_id:
            info = replace(info, round_trip=answer.seconds)
        return PeerState(info, answer.report, time.monotonic() - answer.at, answer.error)

    def _assign(self, states: dict[str, PeerState], records: Sequence[TrainerRecord]) -> None:
        """Give each trainer its records, and each other peer its duty in a run."""
        for record in records:
            if (state := states.get(record.peer)) is not None and not record.closed:
                state.training.append(record)
                for rank in states.keys() & record.ranks:
                    states[rank].duty = "rank", record.run_id
            elif state is not None and record.finished:
                state.duty = "finished", record.run_id
        unknown = {peer for peer, state in states.items() if not (state.training or state.duty)}
        for run_id in self._history.run_ids() if unknown else ():
            values = diagnostics.read_expiring(self._swarm, training.progress_key(run_id))
            for peer in unknown & values.keys():
                progress = training.decode_progress(values[peer][0])
                if progress is not None and progress.phase is training.Phase.KEEPING:
                    states[peer].duty = "keeping", run_id
                elif progress is not None and progress.phase is training.Phase.FOLLOWING:
                    states[peer].duty = "following", run_id

    def _contributions(self, run_id: str) -> list[tuple[training.History, float]]:
        """The tables that peers have published for a run, each with its age."""
        values = diagnostics.read_expiring(self._swarm, training.contributions_key(run_id))
        return [
            (table, training.CONTRIBUTIONS_TTL - time_left)
            for value, time_left in values.values()
            if (table := training.decode_contributions(value)) is not None
        ]

    def _adopt_history(self, node: str) -> None:
        try:
            past = archive.decode(self._swarm.request(node, HISTORY_TOPIC, None, _HISTORY_SECONDS))
        except (ZswarmTimeout, ValueError) as error:
            logger.warning(
                "the history of %s is missing, and with it the runs that have ended: %s",
                self._swarm.label(node),
                "no answer" if isinstance(error, ZswarmTimeout) else printable(str(error)),
            )
        except (ZswarmError, ImportError):
            pass  # it need not have one
        else:
            self._history.adopt(past, time.time() - past.written_at)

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
        if now - began > 2 * self._timeout:
            # It was this process that froze. Its report would date the peer's events too late.
            report, error = None, ""
        return _Answer(now, report, error, now - began)

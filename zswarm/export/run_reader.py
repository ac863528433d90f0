"""Carries out the decisions of `protocol/following.py`: reads the records, and downloads."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from zswarm import system
from zswarm.errors import ConfigError, NoDonorError, ZswarmError, ZswarmTimeout
from zswarm.optim import options
from zswarm.optim.driver.progress_tracker import read_progress
from zswarm.optim.driver.state_transfer import MetadataSource
from zswarm.protocol.following import Fetch, Following, GiveUp, UpToDate, Wait, following_progress
from zswarm.runtime.futures import Cancellable
from zswarm.runtime.state_transfer.exchange import LoadedState, Progress
from zswarm.runtime.state_transfer.joiner_driver import JoinerDriver
from zswarm.runtime.state_transfer.progress import reporter
from zswarm.swarm import Swarm
from zswarm.text import printable
from zswarm.wire import training
from zswarm.wire.base import Malformed
from zswarm.wire.training import History, PeerProgress, Phase

T = TypeVar("T")

_RECORD_TTL = 3600.0  # a follower that makes no call for this long is no longer waited for
_REFRESH = 60.0
_MAX_ROWS = 20
BAD_DATA = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, Malformed)

_opening = threading.Lock()


@dataclass(frozen=True)
class Downloaded(Generic[T]):
    """A state, as the caller's `parse` has made it. `donor` gave most, and `record` is its own."""

    state: T
    history: History
    donor: str
    record: PeerProgress


class _Failed(Exception):
    """These donors gave nothing, and others may."""


class RunReader:
    """One thread at a time calls `look`, `wait` and `download`. Any may call `close`.

    Args:
        prefix: Gives the prefix of state transfer for a run and a shard.
        follows: Keep each download, so that the next can be a difference.
        keeps: See `Following`.

    Raises:
        ConfigError: An argument is wrong, or the swarm takes part in that run already.
    """

    def __init__(
        self,
        swarm: Swarm,
        run_id: str,
        prefix: Callable[[str, int], str],
        *,
        follows: bool = False,
        keeps: bool = False,
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise ConfigError(f"swarm must be a zswarm.Swarm, not a {type(swarm).__name__}")
        self.swarm, self.run_id = swarm, options.run_id(run_id)
        self.machine = Following(swarm.peer_timeout, random.Random(), swarm.label, keeps)
        self.closed = False
        self._prefix, self._follows = prefix, follows
        self._joiner = swarm.engine.service(JoinerDriver)
        self._prefixes: set[str] = set()
        self._lock = threading.RLock()  # so that no load or record starts behind close()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._record = following_progress(None)
        self._published_at = -math.inf
        with _opening:
            own = read_progress(swarm, run_id).get(swarm.peer_id)
            if own is not None and own.phase is not Phase.LEFT:
                raise ConfigError(
                    f"this swarm already has an open optimizer, Follower or Keeper of the run "
                    f"'{run_id}'. Call close() on that one, or use a second Swarm."
                )
            self.publish()
        self._unwatch = swarm.watch(training.progress_key(run_id), self.wake)

    def publish(self, record: PeerProgress | None = None, at_once: bool = True) -> None:
        """Set this peer's record in the run, or renew it. It goes out now, or once that is due."""
        with self._lock:
            self.require_open()
            self._record, now = record or self._record, time.monotonic()
            if (record is not None and at_once) or now >= self._published_at + _REFRESH:
                self._store(self._record)
                self._published_at = now

    def _store(self, record: PeerProgress, ttl: float = _RECORD_TTL) -> None:
        key = training.progress_key(self.run_id)
        self.swarm.store(key, training.encode(record), ttl, self.swarm.peer_id)

    def require_open(self) -> None:
        if self.closed:
            raise ZswarmError(f"the follower of '{self.run_id}' is closed, or its swarm is")

    def look(self) -> None:
        """Give the machine the others' present records, and renew our own."""
        self.publish()
        peers = read_progress(self.swarm, self.run_id)
        peers.pop(self.swarm.peer_id, None)
        self.machine.learn(peers, self.swarm.engine.query(lambda p: frozenset(p.view.unreachable)))

    def wake(self, *_: object) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def wait(self, until: float) -> None:
        """Until that time, or until a record or a download has changed."""

        def woken(seconds: float | None) -> bool:
            with contextlib.suppress(queue.Empty):
                return self._wakes.get(timeout=seconds) is None
            return False

        system.wait_in_slices(woken, max(min(until - time.monotonic(), _REFRESH), 0.0))

    def download(
        self,
        parse: Callable[[list[Any]], tuple[T, History]],
        max_bytes: int,
        timeout: float | None,
        progress: Progress = False,
    ) -> Downloaded[T] | None:
        """Fetch the run's newest state. None if it is the one that the machine has `adopted`.

        Args:
            parse: Checks what the shards gave. If it raises as bad data would, or raises
                `NoDonorError`, other donors are tried.
            max_bytes: For all shards together.

        Raises:
            NoDonorError, ZswarmTimeout: As `Follower.update` does.
        """
        machine, began = self.machine, time.monotonic()
        self.swarm.engine.check_may_block("a download of the run's weights")
        machine.begin(began, timeout)
        with reporter(progress, self.run_id) as report:
            while True:
                self.look()
                decision = machine.decide(time.monotonic())
                if isinstance(decision, UpToDate):
                    return None
                if isinstance(decision, GiveUp):
                    raise self._no_donor(decision, time.monotonic() - began)
                if isinstance(decision, Wait):
                    self.wait(decision.until)
                    continue
                try:
                    if found := self._fetch(decision, parse, max_bytes, report):
                        return found
                except _Failed as failure:
                    machine.failed(decision, str(failure), time.monotonic())
                except ZswarmTimeout as error:
                    raise ZswarmTimeout(
                        f"the download of the run '{self.run_id}' took over {timeout:g} s: "
                        f"{_reasons_in(error)}.\nNothing has changed. Raise the timeout, or leave "
                        "it out to go on while bytes arrive. A trainer pauses between two copies "
                        "of its weights, by its optimizer's follower_share."
                    ) from None

    def _fetch(
        self,
        fetch: Fetch,
        parse: Callable[[list[Any]], tuple[T, History]],
        max_bytes: int,
        report: Callable[[int, int], object],
    ) -> Downloaded[T] | None:
        parts = self._load_shards(fetch, max_bytes, report)
        try:
            state, history = parse([part.metadata for part in parts])
        except NoDonorError as error:
            raise _Failed(str(error)) from None
        except BAD_DATA as error:
            raise _Failed(f"gave a malformed state: {printable(repr(error), 200)}") from None
        if not self.machine.accepts(fetch, history):
            return None
        donor = next((name for name in parts[0].donors if name in fetch.donors), min(fetch.donors))
        return Downloaded(state, history, donor, fetch.donors[donor])

    def _load_shards(
        self, fetch: Fetch, max_bytes: int, report: Callable[[int, int], object]
    ) -> list[LoadedState]:
        """All shards at once, since a job that trains has each version only for one step."""
        jobs = [peer.shards or (name,) for name, peer in fetch.donors.items()]
        count, deadline = len(jobs[0]), self.machine.deadline
        versions: dict[int, tuple[int, ...]] = {}
        counts: dict[int, tuple[int, int]] = {}
        loads: list[Cancellable[LoadedState]] = []

        def note(table: dict[int, Any], shard: int, *value: int) -> None:
            table[shard] = value
            self.wake()

        try:
            for shard in range(count):
                with self._lock:
                    self.require_open()
                    self._prefixes.add(prefix := self._prefix(self.run_id, shard))
                    load = self._joiner.start(
                        prefix,
                        MetadataSource(),
                        None if deadline == math.inf else max(deadline - time.monotonic(), 0.0),
                        functools.partial(note, counts, shard),
                        frozenset(job[shard] for job in jobs),
                        max_bytes=-(-max_bytes // count),
                        follows=self._follows,
                        # The last number of a version only counts the rank's own edits.
                        on_version=lambda v, shard=shard: note(versions, shard, *v[:-1]),  # type: ignore[misc]
                    )
                    loads.append(load)
                load.add_done_callback(self.wake)
            while True:
                ended = [load.result() for load in loads if load.done()]
                if len(sizes := list(counts.copy().values())) == count:
                    report(*map(sum, zip(*sizes, strict=True)))
                if len(set(versions.copy().values())) > 1:
                    raise _Failed("took a step between the snapshots of its ranks")
                if len(ended) == count:
                    return ended
                self.wait(math.inf)
                self.look()
                if self.machine.is_hopeless(fetch):
                    raise _Failed("got stuck, or was cut off, during the download")
        except NoDonorError as error:
            raise _Failed(_reasons_in(error)) from None
        finally:
            for load in loads:
                if not load.cancel():
                    load.exception()  # it is about to free the prefix for another load

    def _no_donor(self, decision: GiveUp, seconds: float) -> NoDonorError:
        held = self.machine.held
        outcome = f"This peer still has step {held.step}." if held else ""
        if decision.reasons:
            rows = [f"  {name}: {why}" for name, why in decision.reasons.items()]
            head = f"no peer gave the run '{self.run_id}' in {seconds:.0f} s."
            return NoDonorError("\n".join([head, *rows[:_MAX_ROWS], outcome]).strip())
        if held is not None:
            advice = "Its peers have left, and `zswarm node --keep` would have held it."
        elif runs := self._other_runs():
            advice = f"Check run_id: the swarm has {runs}."
        else:
            advice = "Check run_id and the initial peers, or give a timeout to wait for its start."
        return NoDonorError(
            f"no other peer has the run '{self.run_id}'. {advice} {outcome}".strip()
        )

    def _other_runs(self) -> str:
        records, runs = self.swarm.get(training.STATUS_KEY), set()
        for record in records.values() if isinstance(records, dict) else ():
            with contextlib.suppress(msgspec.ValidationError):
                if not (status := msgspec.convert(record, training.TrainingStatus)).closed:
                    runs.add(status.run_id)
        return ", ".join(f"'{printable(run)}'" for run in sorted(runs - {self.run_id})[:_MAX_ROWS])

    def close(self) -> None:
        """End any download, and free what is kept for differences, here and at the donors."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            for prefix in self._prefixes:
                self._joiner.close(prefix)
            self._unwatch()
            self.wake()
            with contextlib.suppress(ZswarmError):  # the swarm may have stopped
                self._store(msgspec.structs.replace(self._record, phase=Phase.LEFT), _REFRESH)


def _reasons_in(error: ZswarmError) -> str:
    """What a failed load says of its progress and its donors, without its prefix and its advice."""
    head, *rows = str(error).split("\n")
    reasons = [row.strip().partition("  ")[2].strip() for row in rows if row.startswith("  ")]
    if isinstance(error, ZswarmTimeout) or not reasons:
        return head.rpartition(": ")[2].removesuffix(".")
    return "; ".join(dict.fromkeys(reasons))

"""zswarm.Keeper: holds a run's newest whole state on disk, and serves it."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import psutil

from zswarm import arguments
from zswarm.errors import NoDonorError, ZswarmError
from zswarm.export.kept_state import KeptFiles, KeptState, RunFacts
from zswarm.export.run_reader import Downloaded, RunReader
from zswarm.export.run_weights import history_of
from zswarm.optim.driver.config_exchange import ask_config
from zswarm.optim.driver.state_transfer import (
    MetadataSource,
    Reading,
    is_unverified,
    version_of,
    weights_of,
)
from zswarm.protocol.following import KeeperSchedule, keeping_progress
from zswarm.runtime.state_transfer.donor_driver import DonorDriver
from zswarm.text import printable
from zswarm.wire import training
from zswarm.wire.training import History
from zswarm.wire.weights import state_prefix, weights_prefix

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm")

_LOOK_EVERY = 0.05  # at most, however quickly the trainers' records change


class Keeper:
    """Keeps a run alive while no trainer does. This is what `zswarm node --keep` runs.

    On a thread of its own it downloads the run's state and writes it to `directory`. It gives its
    newest to joiners, followers and `zswarm pull`, from the moment that it is made. It needs no
    model code and joins no round, and the run goes on without it. See docs/export.md.

    Args:
        swarm: A member of the trainers' swarm, with no other part in this run.
        run_id: Names the run, which need not have started.
        directory: Holds the two newest states. Other runs and trainers may share it.
        every: The least seconds between two downloads. The final state is fetched at once.
        max_bytes: A larger state is refused. None is half of this machine's memory.

    Raises:
        ConfigError: An argument is wrong, the directory cannot be written to, or a newer release
            wrote the state in it.
    """

    def __init__(
        self,
        swarm: Swarm,
        *,
        run_id: str,
        directory: str | os.PathLike[str],
        every: float = 60.0,
        max_bytes: int | None = None,
    ) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise arguments.refuse("directory", "the path of a folder", directory)
        every = arguments.seconds("every", every, zero=False)
        max_bytes = psutil.virtual_memory().total // 2 if max_bytes is None else max_bytes
        self._max_bytes = arguments.whole("max_bytes", max_bytes, 1, 2**62)
        self.swarm, self.run_id = swarm, run_id
        self._state: KeptState | None = None
        self._shared: set[str] = set()
        self._lock = threading.RLock()  # so that nothing is offered behind close()
        self._stop = threading.Event()
        self._trouble = ""
        self._pid = os.getpid()
        self._reader = RunReader(swarm, run_id, state_prefix, keeps=True)
        try:
            self._schedule = KeeperSchedule(every, swarm.peer_timeout)
            self._donor = swarm.engine.service(DonorDriver)
            self._files = KeptFiles(directory, run_id)
            if (stored := self._files.newest()) is not None:
                self._offer(stored)
        except BaseException:
            self._reader.close()
            raise
        self._thread = threading.Thread(target=self._run, name="zswarm-keeper", daemon=True)
        self._detach = swarm.attach(self)
        self._thread.start()

    @property
    def local_epoch(self) -> int:
        """The global steps in the state that it serves. It is 0 while it has none."""
        return 0 if self._state is None else self._state.history.step

    @property
    def finished(self) -> bool:
        """Whether that state is the run's final one."""
        return self._state is not None and self._state.history.finished

    def close(self) -> None:
        """Stop downloading and serving. A write that has begun ends first. The files stay."""
        if os.getpid() != self._pid:
            return
        self.swarm.engine.check_may_block("close()")
        with self._lock, contextlib.suppress(ZswarmError):  # the swarm may have stopped
            if not self._stop.is_set():
                self._stop.set()
                self._reader.close()
                self._detach()
                for prefix in self._shared:
                    self._donor.unshare(prefix)
                self.swarm.on(training.config_topic(self.run_id), None)
        self._thread.join()

    def __enter__(self) -> Keeper:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Keeper('{self.run_id}', step {self.local_epoch})"

    def _run(self) -> None:
        while not self._stop.wait(_LOOK_EVERY) and self.swarm.running:
            try:
                self._advance()
            except Exception as error:
                if not self._stop.is_set() and self.swarm.running:
                    self._report(error)

    def _advance(self) -> None:
        reader = self._reader
        reader.look()
        began, kept = time.monotonic(), False
        if began < (due_at := self._schedule.due_at(reader.machine.wanted())):
            reader.wait(due_at)
            return
        try:
            if found := reader.download(_parse, self._max_bytes, None):
                self._keep(found)
                kept = True
        finally:
            self._schedule.ended(began, time.monotonic(), kept)

    def _keep(self, found: Downloaded[list[Any]]) -> None:
        record, known = found.record, self._state.facts if self._state else None
        same = known is not None and (known.config, known.frozen) == (record.config, record.frozen)
        sections = known.sections if known and same else []
        sections = sections or ask_config(self.swarm, found.donor, self.run_id)
        protects = self._reader.machine.is_protected(found.history)
        facts = RunFacts(record.config, record.frozen, protects, sections)
        state = KeptState(found.history, facts, found.state)
        try:
            state, self._trouble = self._files.write(state), ""
            logger.info("keeping step %d of '%s'", found.history.step, self.run_id)
        except OSError as error:
            self._warn(
                f"'{self.run_id}' cannot be written to {self._files.folder}: "
                f"{printable(str(error))}. Its newest state is served from memory, and a restart "
                "would go back to the one on the disk."
            )
        self._offer(state)

    def _offer(self, state: KeptState) -> None:
        """Serve this state from now on."""
        swarm, run_id, facts = self.swarm, self.run_id, state.facts
        with self._lock:
            self._reader.require_open()
            self._state = state
            # Downloads that are under way keep their snapshots of the state before.
            for shard in range(len(state.shards)):
                for prefix, whole in ((state_prefix, True), (weights_prefix, False)):
                    if (name := prefix(run_id, shard)) not in self._shared:
                        self._shared.add(name)
                        source = _KeptSource(self._served, shard, whole)
                        self._donor.share(name, source, True, differences=not whole)
            sections = training.encode(facts.sections)
            swarm.on(training.config_topic(run_id), lambda sender, value: sections)
            self._reader.machine.adopted(state.history, protects=facts.protects)
            about = len(state.shards), facts.config, facts.frozen, facts.protects
            self._reader.publish(keeping_progress(swarm.peer_id, state.history, *about))
            key, ttl = training.contributions_key(run_id), training.CONTRIBUTIONS_TTL
            swarm.store(key, training.encode_contributions(state.history), ttl, swarm.peer_id)

    def _served(self) -> KeptState:
        assert self._state is not None
        return self._state

    def _report(self, error: Exception) -> None:
        if isinstance(error, NoDonorError) and self._reader.machine.wanted() is None:
            return  # the last trainer has left in the middle of a download
        if isinstance(error, ZswarmError):
            self._warn(f"cannot keep '{self.run_id}' up to date: {error}")
        else:
            logger.exception("cannot keep '%s' up to date", self.run_id)
            self._stop.wait(self.swarm.peer_timeout)

    def _warn(self, text: str) -> None:
        if text != self._trouble:
            logger.warning("%s", text)
        self._trouble = text


class _KeptSource(MetadataSource):
    """One shard of the keeper's state, `whole` or its weights. A state never changes in place."""

    def __init__(self, state: Callable[[], KeptState], shard: int, whole: bool) -> None:
        self._state, self._shard, self._whole = state, shard, whole

    def version(self) -> tuple[int, ...]:
        return version_of(self._state().history)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reading]:
        state = self._state()
        shard = state.shards[self._shard]
        yield version_of(state.history), [], shard if self._whole else weights_of(shard["zswarm"])


def _parse(shards: list[Any]) -> tuple[list[Any], History]:
    """What can be checked with no model. A joiner checks the rest, as it does any donor's."""
    if any(map(is_unverified, shards)):
        raise NoDonorError("has new weights, and has not called step() since")
    return shards, history_of([shard["zswarm"] for shard in shards])

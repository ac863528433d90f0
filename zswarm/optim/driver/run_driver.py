"""Sets up and closes everything that one rank needs for a run, and passes the script's calls on."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zswarm.errors import ConfigError, ZswarmError
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.averagers import RunAveragers, choose_codecs
from zswarm.optim.driver.background import BackgroundThread
from zswarm.optim.driver.checkpointer import Checkpointer
from zswarm.optim.driver.config_exchange import ConfigExchange
from zswarm.optim.driver.dispatcher import Dispatcher
from zswarm.optim.driver.foreground import run_call
from zswarm.optim.driver.linger import wait_for_laggards
from zswarm.optim.driver.progress_tracker import ProgressTracker
from zswarm.optim.driver.ranks import LeadingRank, follow_rank_0
from zswarm.optim.driver.reporter import Reporter
from zswarm.optim.driver.script_checks import ScriptChecks
from zswarm.optim.driver.signals import DeferredSignals
from zswarm.optim.driver.state_transfer import StateTransfer
from zswarm.optim.driver.task_runner import TaskRunner
from zswarm.optim.options import Options
from zswarm.optim.state import tensor_views, weight_probe
from zswarm.optim.state.run_config import RunConfig
from zswarm.protocol.training import events
from zswarm.protocol.training.config_mismatch import ConfigMismatch
from zswarm.protocol.training.coordinator import Coordinator
from zswarm.protocol.training.linger import Linger
from zswarm.protocol.training.run_state import RunSettings

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

BACKLOG_ROUNDS = 64
BACKLOG_BYTES = 1 << 30


class RunDriver:
    """Only rank 0 has a coordinator and its threads. The other ranks follow its commands.

    Attributes:
        batch_spent: Whether the latest call has used up the batch, even if it raised.
        refusal: Why it has not taken the batch.
    """

    def __init__(
        self, swarm: Swarm, algorithm: Algorithm, options: Options, group: ReplicaGroup
    ) -> None:
        self._swarm, self._algorithm, self._options, self._group = swarm, algorithm, options, group
        self.runner = TaskRunner(algorithm, group, options.run_id)
        self._leader = LeadingRank(group, self.runner)
        self._checkpointer = Checkpointer(self.runner, group, options)
        self._script_checks = ScriptChecks(algorithm, group, options)
        self.dispatcher: Dispatcher | None = None
        self._reporter: Reporter | None = None
        self.batch_spent = False
        self.refusal: events.Refusal | None = None
        self._linger: Callable[[float | None], None] | None = None  # until close() has called it
        self.closed = False
        self._closing = threading.RLock()
        self._closers: list[Callable[[], object]] = [self.runner.close]  # called last to first

    def open(self, batch_size: int) -> None:
        """A collective call. If it raises, the caller closes this driver."""
        swarm, group, replica = self._swarm, self._group, self._algorithm.replica
        codecs = choose_codecs(replica, self._options.compression)
        config = self._describe([codecs[name].name for name in replica.names])
        ranks = group.gather((swarm.peer_id, swarm.address, config.digest, replica.history))
        peers, addresses, digests, histories = zip(*ranks, strict=True)
        if len(set(digests)) > 1:
            raise ConfigError(
                "the ranks of process_group have different models or settings. To make each rank "
                "a peer of its own, give each a process group that holds only itself."
            )
        replica.history = histories[0]
        with group.raising_together():
            if group.sharded and group.rank > 0 and addresses[0] is not None:
                swarm.connect([addresses[0]])
            if self.runner.communicates:
                self._open_connections(codecs)
        self._script_checks.check_buffers(self._algorithm, codecs)
        self._checkpointer.resume()
        self._closers.insert(1, self._checkpointer.close)  # once the others have stopped waiting
        with group.raising_together():
            if group.rank == 0:
                self._open_coordinator(config, peers, batch_size)
        self._closers.insert(0, swarm.attach(self))
        self._closers.append(self._script_checks.close)
        if self.runner.communicates:
            self._linger = functools.partial(self._wait_for_laggards, config, peers)

    def _describe(self, codecs: list[str]) -> RunConfig:
        options, group, replica = self._options, self._group, self._algorithm.replica
        frozen, replica.changed_frozen.shared = None, options.check_frozen
        if options.check_frozen:
            own = [tensor_views.fingerprint([p]) for p in replica.frozen.values()]
            frozen = group.gather(own) if group.sharded else [own]
        settings = {
            "the number of FSDP shards": group.shard[1],
            "max_group_size": options.max_group_size,
            "reduction": options.reduction,
            **self._algorithm.settings(),
        }
        if options.max_norm_ratio is not None:
            settings["max_norm_ratio"] = options.max_norm_ratio
        return RunConfig(replica, self._algorithm.kind, settings, codecs, frozen)

    def _open_connections(self, codecs: dict[str, Any]) -> None:
        swarm, algorithm, options, runner = self._swarm, self._algorithm, self._options, self.runner
        runner.measures_norms = options.max_norm_ratio is not None
        runner.averagers = RunAveragers(swarm, algorithm.buffers, options, self._group, codecs)
        algorithm.feedback = runner.averagers
        self._closers += [runner.averagers.close, algorithm.leave_rounds]
        runner.transfer = StateTransfer(swarm, algorithm, options, self._group.shard)
        self._closers.append(runner.transfer.close)

    def _open_coordinator(self, config: RunConfig, ranks: tuple[str, ...], batch_size: int) -> None:
        swarm, algorithm, options = self._swarm, self._algorithm, self._options
        largest = max(1, *(buffer.nbytes for buffer in algorithm.buffers))
        settings = RunSettings(
            options.run_id,
            swarm.peer_id,
            config.digest,
            config.frozen,
            swarm.peer_timeout,
            backlog_limit=min(BACKLOG_ROUNDS, max(2, BACKLOG_BYTES // largest)),
            timeout=options.timeout,
            patience=options.patience,
            min_group_size=options.min_group_size,
            max_group_size=options.max_group_size,
            shards=ranks if self._group.sharded else (),
            sharing=options.allow_state_sharing,
            batch_size=batch_size * self._group.size,
            allow_foreign_checkpoints=options.allow_foreign_checkpoints,
            probe_labels=tuple(map(weight_probe.labels, algorithm.probed_names())),
            max_steps=options.max_steps or 0,
            max_norm_ratio=options.max_norm_ratio,
        )
        coordinator = Coordinator(
            settings,
            algorithm.rule,
            algorithm.model_state(),
            label=swarm.label,
            name_of=self._credited_name,
            rng=random.Random(),  # the script's own generator stays untouched
            now=time.monotonic(),
        )
        dispatcher = self.dispatcher = Dispatcher(swarm, coordinator)
        self.runner.on_event = dispatcher.handle
        algorithm.access.wake = lambda: dispatcher.for_trainer.put(None)
        self._configs = ConfigExchange(swarm, options.run_id, config)
        self._closers.append(self._configs.close)
        self._closers.append(ProgressTracker(swarm, dispatcher).close)
        self._closers.append(BackgroundThread(dispatcher, self._leader, self.runner).close)
        averagers = self.runner.averagers
        self._reporter = Reporter(swarm, dispatcher, self._configs, algorithm, ranks, averagers)
        self._closers.append(self._reporter.close)
        self._closers.append(algorithm.access.close)  # before the threads that may wait for it
        # First of all, so that the others stop waiting for us and no new task starts.
        self._closers.append(lambda: dispatcher.handle(events.Closed()))

    def _credited_name(self, peer: str) -> str:
        card = self._swarm.engine.peer.view.card(peer)
        return "" if card is None else card.member or card.name

    def require_open(self) -> None:
        if self.closed:
            raise ZswarmError(
                f"the optimizer of '{self._options.run_id}' is closed, or its swarm is"
            )
        self._swarm.engine.check()
        if self.dispatcher is not None and self.dispatcher.failure is not None:
            raise ZswarmError(*self.dispatcher.failure.args) from self.dispatcher.failure.__cause__

    def call(self, called: object, signals: DeferredSignals) -> None:
        """A collective call: returns on all ranks, or raises on all."""
        if isinstance(called, events.StepCalled) and called.usable:
            self._script_checks.before_batch(self.runner.gradients, bool(called.positions))
        if self.dispatcher is None:
            end = follow_rank_0(self._group, self.runner, signals)
        else:
            end = self._lead(self.dispatcher, called, signals, self._group.size > 1)
            self._leader.end_call(end)
            if isinstance(called, events.StepCalled) and self._reporter is not None:
                self._reporter.note_step(called, end)
        self.batch_spent, self.refusal = end.batch_spent, end.refusal
        if end.error is not None:
            try:
                raise end.error
            finally:
                del end  # or its traceback would keep itself alive through this frame
        self._script_checks.after_call()
        self._checkpointer.after_call()

    def load(self, checkpoint: dict[str, Any], signals: DeferredSignals) -> None:
        """Not a collective call. It also works after close()."""
        dispatcher = self.dispatcher
        if dispatcher is None or dispatcher.coordinator.closed:
            self.runner.load_checkpoint(checkpoint)
        elif error := self._lead(dispatcher, events.LoadCalled(checkpoint), signals, False).error:
            raise error

    def _lead(
        self, dispatcher: Dispatcher, called: object, signals: DeferredSignals, others_wait: bool
    ) -> events.EndCall:
        end = run_call(called, dispatcher, self._leader, self.runner, signals, others_wait)
        dispatcher.flush_logs()
        began, end = end is not None, end or events.EndCall(refusal="error")
        if isinstance(end.error, ConfigMismatch):
            end.error = self._configs.refusal(end.error.peer)
        elif not began or (dispatcher.coordinator.closed and isinstance(end.error, ZswarmError)):
            try:
                self.require_open()
            except ZswarmError as why:  # it knows better why the coordinator has stopped
                end.error = why
        return end

    def report(self, metrics: dict[str, float]) -> None:
        if self._reporter is not None:
            self._reporter.report(self._algorithm.replica.history.step, metrics)

    def note_scaler_check(self) -> None:
        if self._reporter is not None:
            self._reporter.note_scaler_check()

    def set_sharing(self, sharing: bool) -> None:
        with DeferredSignals():
            if self.runner.communicates:
                self.runner.transfer.share(sharing)
            if self.dispatcher is not None:
                self.dispatcher.handle(events.SharingChanged(sharing))

    def tell(self, event: object) -> None:
        """Hand the coordinator an event that is no call. Other ranks have none to tell."""
        if self.dispatcher is not None:
            with DeferredSignals():
                self.dispatcher.handle(event)

    def draw(self, wanted: events.DataWanted) -> events.DataDrawn:
        """On rank 0. A closed run gives nothing, and the wait that follows raises on all ranks."""
        assert self.dispatcher is not None
        self.dispatcher.drawn = events.DataDrawn()
        self.tell(wanted)
        return self.dispatcher.drawn

    def close(self, linger: float | None = None) -> None:
        """`linger`: see `Linger`. A second call, as from a signal handler, does not wait."""
        self._swarm.engine.check_may_block("close()")
        wait, self._linger = self._linger, None
        try:
            if wait is not None:
                wait(self._options.timeout if linger is None else linger)
        finally:
            self._leave()

    def _wait_for_laggards(
        self, config: RunConfig, ranks: tuple[str, ...], seconds: float | None
    ) -> None:
        final, options = self._algorithm.replica.history, self._options
        if final.finished and options.allow_state_sharing:
            linger = Linger(final, config.digest, config.frozen, seconds, time.monotonic())
            with contextlib.suppress(ZswarmError):  # the swarm may have stopped
                wait_for_laggards(
                    self._swarm, options.run_id, linger, self._algorithm.access, ranks
                )

    def _leave(self) -> None:
        with DeferredSignals(), self._closing:
            self.closed = True
            while self._closers:
                with contextlib.suppress(ZswarmError):  # the swarm may have stopped
                    self._closers.pop()()

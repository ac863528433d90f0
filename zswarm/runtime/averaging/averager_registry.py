"""Keeps the open averagers of one swarm, and routes the state machines' actions to them."""

from __future__ import annotations

import threading

from zswarm.errors import ConfigError, ZswarmError
from zswarm.protocol.round.work import Abandon, Encode, Prepare, Reduce, Stage
from zswarm.protocol.step_events import (
    AveragerOpened,
    CloseAverager,
    OpenAverager,
    StepDone,
    StepFailed,
)
from zswarm.runtime.averaging.round_executor import RoundExecutor, Work
from zswarm.runtime.averaging.schema_exchange import SchemaExchange
from zswarm.runtime.averaging.step_driver import StepDriver
from zswarm.runtime.engine import Engine
from zswarm.runtime.round_log import RoundLog
from zswarm.wire import limits
from zswarm.wire.base import Message
from zswarm.wire.rounds import Result


class AveragerRegistry:
    """Finds the averager that an action is meant for, by its prefix or by its round's id.

    There is one for each swarm. `Averager` calls `open` and `close` off the I/O thread. The
    action handlers run on the I/O thread, and take no lock.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._schemas = engine.service(SchemaExchange)
        self._lock = threading.Lock()
        self._drivers: dict[str, StepDriver] = {}  # by prefix
        self._executors: dict[str, RoundExecutor] = {}  # by the id of a running round
        self.round_log = RoundLog(engine.peer.view.label)
        engine.on(AveragerOpened, self._on_opened)
        engine.on(Prepare, self._on_prepare)
        engine.on(Encode, self._on_work)
        engine.on(Reduce, self._on_work)
        engine.on(Stage, self._on_work)
        engine.on(Abandon, self._on_abandon)
        engine.on(StepDone, self._on_done)
        engine.on(StepFailed, lambda failed: self._drivers[failed.prefix].on_failed(failed))
        engine.transport.receive_into(self._destination)

    def drivers(self) -> list[StepDriver]:
        return list(self._drivers.values())

    def open(self, driver: StepDriver) -> None:
        """Register an averager and announce it. `driver.opened` is set once its hosts know."""
        prefix = driver.info.prefix
        with self._lock:
            self._engine.check()
            if prefix in self._drivers:
                raise ConfigError(
                    f"prefix {prefix!r} already has an averager on this swarm: close that one, "
                    "or choose another prefix"
                )
            if len(self._drivers) >= limits.MAX_OFFERS:
                raise ConfigError(f"prefix: a swarm has at most {limits.MAX_OFFERS} averagers")
            self._drivers[prefix] = driver
            self._schemas.publish(prefix, driver.schema)
            self._engine.post(OpenAverager(driver.info))

    def close(self, driver: StepDriver) -> None:
        """End an averager's step and withdraw it. Returns once its tensors are at rest."""
        driver.close(withdraw=lambda: self._withdraw(driver.info.prefix))

    def stop(self, error: BaseException) -> None:
        with self._lock:
            drivers, self._drivers = self.drivers(), {}
        self._executors.clear()
        for driver in drivers:
            driver.stop(error)

    def _withdraw(self, prefix: str) -> None:
        # The machines go first: they fail a pending step, and that action needs the driver.
        try:
            self._engine.query(lambda _: self._engine.dispatch(CloseAverager(prefix)))
        except ZswarmError:
            return  # the swarm has stopped, and that has ended everything
        with self._lock:
            self._drivers.pop(prefix, None)
            self._schemas.withdraw(prefix)

    # On the I/O thread

    def _on_opened(self, opened: AveragerOpened) -> None:
        if (driver := self._drivers.get(opened.prefix)) is not None:
            driver.opened.set()

    def _on_prepare(self, prepare: Prepare) -> None:
        driver = self._drivers[prepare.begin.prefix]
        self._executors[prepare.begin.round] = driver.executor
        driver.on_prepare(prepare.begin)

    def _on_work(self, work: Work) -> None:
        if (executor := self._executors.get(work.round)) is not None:
            executor.do(work)

    def _destination(self, message: Message, size: int) -> memoryview | None:
        if type(message) is Result and (executor := self._executors.get(message.round)):
            return executor.lend_slot(message, size)
        return None

    def _on_abandon(self, abandon: Abandon) -> None:
        if (executor := self._executors.pop(abandon.round, None)) is not None:
            executor.abandon(abandon.retire_staging)

    def _on_done(self, done: StepDone) -> None:
        self._executors.pop(done.begin.round, None)
        self._drivers[done.prefix].on_done(done)

"""Routes the machines' actions to the averagers of one swarm, and tells others about them."""

from __future__ import annotations

import threading
import time
from typing import Any

from zswarm._version import __version__
from zswarm.errors import ConfigError, RemoteError, ZswarmError
from zswarm.protocol.peer import Peer
from zswarm.protocol.round.work import Abandon, Encode, Prepare, Reduce, Stage
from zswarm.protocol.step_events import (
    AveragerOpened,
    CloseAverager,
    OpenAverager,
    StepDone,
    StepFailed,
)
from zswarm.runtime.averaging.round_executor import RoundExecutor, Work
from zswarm.runtime.averaging.step_driver import StepDriver
from zswarm.runtime.engine import Engine
from zswarm.runtime.link_probe import GAUGE_TOPIC, LinkProbe
from zswarm.runtime.round_log import RoundLog
from zswarm.runtime.rpc import REPORT_TOPIC, SCHEMA_TOPIC, RpcService
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.schema import Schema

_KEPT_SCHEMAS = 4


class AveragerRegistry:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.mailroom = engine.service(RpcService)
        self.journal = RoundLog(engine.peer.view.label)
        self._lock = threading.Lock()
        self._steppers: dict[str, StepDriver] = {}
        self._rounds: dict[str, RoundExecutor] = {}
        # Those of closed averagers too: whoever differed may ask just after the close.
        self._schemas: dict[str, Schema] = {}
        self._started = time.monotonic()
        self.mailroom.handlers[SCHEMA_TOPIC] = self._give_schema
        self.mailroom.handlers[REPORT_TOPIC] = lambda sender, value: self.report()
        self.gauge = LinkProbe(self.mailroom)
        self.mailroom.handlers[GAUGE_TOPIC] = self.gauge.answer
        engine.on(AveragerOpened, self._on_opened)
        engine.on(Prepare, self._on_prepare)
        engine.on(Encode, self._on_work)
        engine.on(Reduce, self._on_work)
        engine.on(Stage, self._on_work)
        engine.on(Abandon, self._on_abandon)
        engine.on(StepDone, self._on_done)
        engine.on(StepFailed, lambda failed: self._steppers[failed.prefix].on_failed(failed))

    def open(self, stepper: StepDriver) -> None:
        prefix = stepper.offer.prefix
        with self._lock:
            self.engine.check()
            if prefix in self._steppers:
                raise ConfigError(
                    f"prefix {prefix!r} already has an averager on this swarm: close that one, "
                    "or choose another prefix"
                )
            if len(self._steppers) >= limits.MAX_OFFERS:
                raise ConfigError(f"prefix: a swarm has at most {limits.MAX_OFFERS} averagers")
            self._steppers[prefix] = stepper
            self.engine.post(OpenAverager(stepper.offer))

    def close(self, stepper: StepDriver) -> None:
        def withdraw(_: Peer) -> None:
            self.engine.dispatch(CloseAverager(stepper.offer.prefix))

        try:
            self.engine.query(withdraw)
        except ZswarmError:
            return  # the swarm has stopped, and that has ended everything
        with self._lock:
            self._steppers.pop(stepper.offer.prefix, None)
            self._remember(stepper.schema)

    def stop(self, error: BaseException) -> None:
        with self._lock:
            steppers, self._steppers = list(self._steppers.values()), {}
        self._rounds.clear()
        for stepper in steppers:
            stepper.stop(error)

    def fetch_schema(self, peers: list[str], digest: str, timeout: float | None = None) -> Schema:
        """Ask these peers in turn. Blocks."""
        if (known := self._schemas.get(digest)) is not None:
            return known
        problem = "nobody has it"
        for peer in peers:
            try:
                seconds = timeout or self.engine.peer_timeout
                data = self.mailroom.request(peer, SCHEMA_TOPIC, digest, seconds)
                schema = Schema.decode(data if isinstance(data, bytes) else b"")
            except (ZswarmError, Malformed) as error:
                problem = str(error)
                continue
            if schema.digest == digest:
                with self._lock:
                    self._remember(schema)
                return schema
        raise RemoteError(f"could not learn the group's schema: {problem}")

    def stats(self) -> dict[str, int]:
        def collect(peer: Peer) -> dict[str, int]:
            network, own = self.engine.transport.stats(), peer.ctx.counters
            malformed = network.get("malformed", 0) + own["malformed"] + self.mailroom.malformed
            return {
                "peers": len(peer.view.live) - 1,
                "peers_lost": 0,
                "rounds_aborted": 0,
                "undelivered": self.mailroom.undelivered,
                **own,
                **self.journal.counters,
                **network,
                "malformed": malformed,
            }

        return self.engine.query(collect)

    def report(self) -> dict[str, Any]:
        def collect(peer: Peer) -> dict[str, Any]:
            now = time.monotonic()
            averagers = []
            for prefix, stepper in list(self._steppers.items()):
                step, why = peer.steps.steps.get(prefix), peer.steps.explain(prefix)
                averagers.append(
                    {
                        "prefix": prefix,
                        "rounds": stepper.rounds,
                        "state": "idle" if not step else "averaging" if step.round else "waiting",
                        "seconds": now - (stepper.last_step or self._started),
                        "waiting": "" if why is None else str(why),
                    }
                )
            return {
                "version": __version__,
                "uptime": now - self._started,
                "bandwidth": peer.steps.bandwidth.value * 8e-6,  # Mbit/s; 0 until measured
                "averagers": averagers,
                "events": [
                    {"age": now - at, "text": text} for at, text in list(peer.ctx.log)[-20:]
                ],
                "stats": self.stats(),
            }

        return self.engine.query(collect) | self.journal.export()

    def _remember(self, schema: Schema | None) -> None:
        if schema is not None:
            self._schemas[schema.digest] = schema
            if len(self._schemas) > _KEPT_SCHEMAS:
                del self._schemas[next(iter(self._schemas))]

    def _give_schema(self, sender: str, digest: Any) -> bytes | None:
        with self._lock:
            schemas = [*(s.schema for s in self._steppers.values()), *self._schemas.values()]
        return next((s.encode() for s in schemas if s is not None and s.digest == digest), None)

    def _on_opened(self, opened: AveragerOpened) -> None:
        if (stepper := self._steppers.get(opened.prefix)) is not None:
            stepper.opened.set()

    def _on_prepare(self, prepare: Prepare) -> None:
        stepper = self._steppers[prepare.begin.prefix]
        self._rounds[prepare.begin.round] = stepper.arithmetic
        stepper.on_prepare(prepare.begin)

    def _on_work(self, work: Work) -> None:
        if (arithmetic := self._rounds.get(work.round)) is not None:
            arithmetic.do(work)

    def _on_abandon(self, abandon: Abandon) -> None:
        if (arithmetic := self._rounds.pop(abandon.round, None)) is not None:
            arithmetic.abandon(abandon.retire_staging)

    def _on_done(self, done: StepDone) -> None:
        self._rounds.pop(done.begin.round, None)
        self._steppers[done.prefix].on_done(done)

"""The threaded half of send() and request(): runs handlers, and wakes waiting callers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zswarm.errors import ConfigError, RemoteError, ZswarmTimeout
from zswarm.net import descriptor_budget
from zswarm.protocol.rpc import CancelSend, SendFinished, SendValue, ValueArrived, ValueHandled
from zswarm.runtime.engine import Engine
from zswarm.runtime.futures import result_of
from zswarm.runtime.signal_safety import wait_for
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.rpc import Kind
from zswarm.wire.values import decode_value, encode_value

logger = logging.getLogger("zswarm")

Handler = Callable[[str, Any], Any]
SCHEMA_TOPIC = "zswarm/schema"  # a digest -> that schema, encoded
REPORT_TOPIC = "zswarm/report"  # -> what this peer is doing
REVOKED_TOPIC = "zswarm/revoked"  # a member's name -> whether this peer has its revocation
OWN_TOPICS = (SCHEMA_TOPIC, REPORT_TOPIC, REVOKED_TOPIC)
_BACKLOG_BYTES = 64 * limits.MIB  # for one peer; beyond it send() waits
_OVERHEAD_BYTES = (
    4 * limits.KIB
)  # counted for each value, so that a flood of tiny values is bounded too


@dataclass(slots=True)
class _PendingCall:
    """A value on its way out. Only a request has an `answer` that somebody waits for."""

    peer: str
    topic: str
    kind: Kind
    cost: int
    answer: concurrent.futures.Future[SendFinished] | None


class RpcService:
    """Encodes values for the machine in `protocol/rpc.py`, and decodes those that it delivers.

    There is one for each swarm. `send` and `request` run on the caller's thread, the `_on_...`
    methods on the I/O thread, and the topics' handlers in a pool.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids = itertools.count(1)
        # Taken directly: Ctrl-C can strike inside a Condition's own `with`, and leave it locked.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._pending: dict[int, _PendingCall] = {}
        self._backlog: dict[str, int] = {}  # the bytes of pending calls, by peer
        # Arrived sends, by sender and topic. One task works through each queue, to keep order.
        self._send_queues: dict[tuple[str, str], deque[ValueArrived]] = {}
        self.handlers: dict[str, Handler] = {}
        self.undelivered = 0
        self.malformed = 0
        engine.on(ValueArrived, self._on_arrived)
        engine.on(SendFinished, self._on_finished)

    def send(self, peer: str, topic: str, value: Any) -> None:
        data = _encode(value)
        with self._lock:
            patience = 0 if self._engine.reactor.on_thread() else 30 * self._engine.peer_timeout
            if not wait_for(
                self._changed, lambda: self._backlog.get(peer, 0) < _BACKLOG_BYTES, patience
            ):
                raise ZswarmTimeout(f"{self._label(peer)} has taken nothing for {patience:g} s")
            self._post(peer, "send", topic, data)

    def request(self, peer: str, topic: str, value: Any, timeout: float | None) -> Any:
        answer: concurrent.futures.Future[SendFinished] = concurrent.futures.Future()
        value_id = self._post(peer, "request", topic, _encode(value), answer=answer)
        who = f"{self._label(peer)} for {topic!r}"
        try:
            settled = result_of(answer, timeout)
        except concurrent.futures.TimeoutError:
            raise ZswarmTimeout(
                f"no reply from {who} within {timeout:g} s. Raise timeout if it is only slow."
                f"{descriptor_budget.shortage_note()}"
            ) from None
        finally:
            if not answer.done():
                self._engine.post(CancelSend(value_id))
        if settled.reply is None:
            raise RemoteError(f"no reply from {who}: {printable(settled.error, limits.MAX_TEXT)}")
        try:
            return decode_value(settled.reply)
        except Malformed as error:
            self.malformed += 1
            raise RemoteError(f"a bad reply from {who}: {printable(str(error))}") from None

    def backlog(self, peer: str) -> int:
        """The bytes that this peer has yet to take."""
        return self._backlog.get(peer, 0)

    def flush(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the sends and replies that are still on their way."""
        with self._lock:
            self._changed.wait_for(
                lambda: all(sent.kind == "request" for sent in self._pending.values()), timeout
            )

    def stop(self, error: BaseException) -> None:
        with self._lock:
            waiting, self._pending = list(self._pending.values()), {}
            self._backlog.clear()
            self.handlers.clear()
            self._changed.notify_all()
        for sent in waiting:
            if sent.answer is not None:
                sent.answer.set_exception(error)

    def _label(self, peer: str) -> str:
        return self._engine.peer.view.label(peer)

    def _post(
        self,
        peer: str,
        kind: Kind,
        topic: str,
        data: bytes,
        answers: int = 0,
        answer: concurrent.futures.Future[SendFinished] | None = None,
    ) -> int:
        """Give an encoded value to the machine, and return its id. `answers` is a request's id."""
        with self._lock:
            if kind != "reply":
                self._engine.check()
            value_id, cost = next(self._ids), len(data) + _OVERHEAD_BYTES
            self._pending[value_id] = _PendingCall(peer, topic, kind, cost, answer)
            self._backlog[peer] = self._backlog.get(peer, 0) + cost
            self._engine.post(SendValue(value_id, peer, kind, topic, data, answers))
        return value_id

    def _on_finished(self, settled: SendFinished) -> None:
        with self._lock:
            sent = self._pending.pop(settled.value_id, None)
            if sent is None:
                return
            self._backlog[sent.peer] -= sent.cost
            if not self._backlog[sent.peer]:
                del self._backlog[sent.peer]
            self._changed.notify_all()
        if sent.answer is not None:
            sent.answer.set_result(settled)
        elif settled.error and sent.kind == "send":
            self.undelivered += 1
            # Warn of the 1st, 2nd, 4th, 8th... failure only.
            level = logging.WARNING if self.undelivered.bit_count() == 1 else logging.DEBUG
            who, why = self._label(sent.peer), printable(settled.error)
            logger.log(level, "a value sent to %s for %r failed: %s", who, sent.topic, why)

    def _on_arrived(self, arrived: ValueArrived) -> None:
        if arrived.topic not in self.handlers:
            error = f"it has no handler for this topic; call swarm.on({arrived.topic!r}, ...) there"
            self._engine.dispatch(ValueHandled(arrived.peer, arrived.value_id, error))
        elif arrived.kind == "request":
            # zswarm's own topics must be answered even if the user's handlers fill their pool.
            start = self._engine.spawn if arrived.topic in OWN_TOPICS else self._engine.serve
            start(functools.partial(self._handle, arrived))
        else:
            key = (arrived.peer, arrived.topic)
            with self._lock:
                idle = key not in self._send_queues
                self._send_queues.setdefault(key, deque()).append(arrived)
            if idle:
                self._engine.serve(functools.partial(self._handle_queue, key))

    def _handle_queue(self, key: tuple[str, str]) -> None:
        while True:
            with self._lock:
                if not self._send_queues[key]:
                    del self._send_queues[key]
                    return
                arrived = self._send_queues[key].popleft()
            self._handle(arrived)

    def _handle(self, arrived: ValueArrived) -> None:
        self._engine.post(ValueHandled(arrived.peer, arrived.value_id, self._run_handler(arrived)))

    def _run_handler(self, arrived: ValueArrived) -> str:
        """Run the topic's handler, and send any reply. Returns the error for the sender, or ""."""
        handler = self.handlers.get(arrived.topic)
        if handler is None:
            return "its handler was removed"
        if (
            arrived.kind == "request"
            and self._backlog.get(arrived.peer, 0) > limits.MAX_INBOX_BYTES
        ):
            return "too many of its replies are waiting to be taken"
        try:
            value = decode_value(arrived.data)
        except Malformed as error:
            self.malformed += 1
            return f"the value is malformed: {error}"
        except (ImportError, MemoryError) as error:
            return f"it cannot read the value: {error!r}"
        try:
            reply = handler(arrived.peer, value)
            if arrived.kind == "request":
                self._post(arrived.peer, "reply", arrived.topic, _encode(reply), arrived.value_id)
        except BaseException as error:  # even SystemExit: the caller must hear of it
            logger.debug("the handler for %r raised", arrived.topic, exc_info=True)
            text = f"its handler raised {type(error).__name__}"
            with contextlib.suppress(Exception):  # its __str__ is the user's code too
                text += f": {error}"
            return text.encode(errors="backslashreplace").decode()
        return ""


def _encode(value: Any) -> bytes:
    data = encode_value(value)
    if len(data) > limits.MAX_VALUE_BYTES:
        raise ConfigError(
            f"value takes {len(data)} bytes, over the limit of {limits.MAX_VALUE_BYTES}: split it"
        )
    return data

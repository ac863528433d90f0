"""Carries the values of `Swarm.send()` and `Swarm.request()`, in parts and with flow control.

At the sender a value is in one of these states:

    queued      The window to its peer has room -> in flight.
    in flight   Each `Credit` makes room for more parts. The last one comes when the receiver's
                handler has finished -> finished, or for a request -> awaiting its reply.
    finished    Also from any state on a `Refusal`, a cancel, a broken link or the peer's death.
                Exactly one `SendFinished` says how it went.

The receiver collects the parts, emits `ValueArrived`, and counts the bytes against its inbox until
`ValueHandled`.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from zswarm.protocol.machine import Context, StateMachine
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.link import Connect, Lane
from zswarm.wire.rpc import Credit, Kind, Refusal, ValuePart

_PART_BYTES = limits.MIB
_SMALL_BYTES = 16 * limits.KIB  # may share the control connection
_WINDOW_BYTES = 8 * limits.MIB
_WINDOW_VALUES = 256
_STALE_TIMEOUTS = 30  # peer timeouts without a credit or a part; only a relay loses one unnoticed


@dataclass(slots=True)
class SendValue:
    value_id: int
    peer: str
    kind: Kind
    topic: str
    data: bytes
    answers: int = 0


@dataclass(slots=True)
class CancelSend:
    """Nobody waits for this value any more."""

    value_id: int


@dataclass(slots=True)
class ValueHandled:
    """The handler of a `ValueArrived` has finished, with this error if any."""

    peer: str
    value_id: int
    error: str = ""


@dataclass(slots=True)
class ValueArrived:
    peer: str
    value_id: int
    kind: Kind
    topic: str
    data: bytearray


@dataclass(slots=True)
class SendFinished:
    """A value was handled, answered or lost."""

    value_id: int
    reply: bytearray | None = None
    error: str = ""


@dataclass(slots=True)
class _OutgoingValue:
    value: SendValue
    lane: Lane
    sent: int = 0
    taken: int = 0


@dataclass(slots=True)
class _Outbox:
    progress_at: float
    queue: deque[_OutgoingValue] = field(default_factory=deque)
    in_flight: dict[int, _OutgoingValue] = field(default_factory=dict)


@dataclass(slots=True)
class _IncomingValue:
    first: ValuePart
    data: bytearray
    progress_at: float


class Rpc(StateMachine):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        # Replies have outboxes of their own, so they never wait behind the requests they answer.
        self._outboxes: dict[tuple[str, bool], _Outbox] = {}
        self._unfinished: dict[int, SendValue] = {}
        self._incoming: dict[tuple[str, int], _IncomingValue] = {}
        self._held: dict[str, dict[int, int]] = {}  # sender -> unhandled value -> its bytes
        self._held_bytes = 0
        self.messages = {
            ValuePart: self._on_part,
            Credit: self._on_credit,
            Refusal: self._on_refusal,
        }
        self.commands = {
            SendValue: self._on_send,
            CancelSend: self._on_cancel,
            ValueHandled: self._on_handled,
        }

    def tick(self) -> None:
        ctx = self.ctx
        if self._unfinished or self in ctx.watched:
            ctx.watch(self, dict.fromkeys(value.peer for value in self._unfinished.values()))
        stale = ctx.now - _STALE_TIMEOUTS * ctx.peer_timeout
        for (peer, replies), outbox in list(self._outboxes.items()):
            # A value that is all sent may only be waiting for a slow handler. A reply has none.
            if outbox.progress_at < stale and (outbox.queue or replies):
                self._fail_all(peer, "it has stopped taking messages")
        for (peer, value_id), incoming in list(self._incoming.items()):
            if incoming.progress_at < stale:
                self._refuse(peer, value_id, "the rest never arrived")

    def peer_lost(self, peer: str, reason: str) -> None:
        self._fail_all(peer, f"it is gone: {reason}")

    def link_down(self, peer: str, lane: Lane, reason: str) -> None:
        self._fail_all(peer, f"the connection failed: {reason}")

    def _fail_all(self, peer: str, reason: str) -> None:
        for replies in (False, True):
            self._outboxes.pop((peer, replies), None)
        for value in [value for value in self._unfinished.values() if value.peer == peer]:
            self._finish(value.value_id, error=reason)
        for key in [key for key in self._incoming if key[0] == peer]:
            self._release(*key)

    # Sending

    def _on_send(self, value: SendValue) -> None:
        self._unfinished[value.value_id] = value
        view = self.ctx.view
        if value.peer in view.dead or (value.peer not in view.live and value.kind != "reply"):
            self._finish(value.value_id, error="it is not in the swarm; see swarm.peers()")
            return
        key = (value.peer, value.kind == "reply")
        outbox = self._outboxes.setdefault(key, _Outbox(self.ctx.now))
        outbox.queue.append(
            _OutgoingValue(value, Lane.BULK if len(value.data) > _SMALL_BYTES else Lane.CONTROL)
        )
        self._send_parts(key)

    def _send_parts(self, key: tuple[str, bool]) -> None:
        outbox = self._outboxes[key]
        room = _WINDOW_BYTES - sum(o.sent - o.taken for o in outbox.in_flight.values())
        while outbox.queue and room > 0:
            outgoing = outbox.queue[0]
            value = outgoing.value
            if value.value_id not in outbox.in_flight:
                # Lanes overtake each other, and only sends promise an order.
                if len(outbox.in_flight) >= _WINDOW_VALUES or (
                    value.kind == "send"
                    and any(other.lane != outgoing.lane for other in outbox.in_flight.values())
                ):
                    break
                outbox.in_flight[value.value_id] = outgoing
            data = memoryview(value.data)[outgoing.sent : outgoing.sent + _PART_BYTES]
            part = ValuePart(
                value.value_id,
                value.kind,
                value.topic,
                value.answers,
                len(value.data),
                outgoing.sent,
            )
            self.ctx.send(value.peer, part, data, outgoing.lane)
            outgoing.sent += len(data)
            room -= len(data)
            if outgoing.sent == len(value.data):
                outbox.queue.popleft()
        if not outbox.queue and not outbox.in_flight:
            del self._outboxes[key]

    def _on_credit(self, sender: str, credit: Credit, _: Payload) -> None:
        value = self._unfinished.get(credit.value_id)
        if value is None or value.peer != sender:
            return
        key = (sender, value.kind == "reply")
        outbox = self._outboxes.get(key)
        if outbox is None or (outgoing := outbox.in_flight.get(credit.value_id)) is None:
            return
        outgoing.taken = max(outgoing.taken, min(credit.taken, outgoing.sent))
        outbox.progress_at = self.ctx.now
        if outgoing.taken == len(value.data):
            del outbox.in_flight[value.value_id]
            if value.kind != "request":
                self._finish(value.value_id)
        if key in self._outboxes:
            self._send_parts(key)

    def _on_refusal(self, sender: str, refusal: Refusal, _: Payload) -> None:
        if (value := self._unfinished.get(refusal.value_id)) is not None and value.peer == sender:
            self._finish(refusal.value_id, error=refusal.reason)

    def _on_cancel(self, command: CancelSend) -> None:
        value = self._unfinished.get(command.value_id)
        if value is None:
            return
        self._finish(value.value_id, error="withdrawn")
        if len(value.data) > _PART_BYTES:  # a part out of place makes the receiver drop the rest
            part = ValuePart(value.value_id, value.kind, value.topic, 0, 0, len(value.data))
            self.ctx.send(value.peer, part, b"", Lane.BULK)

    def _finish(self, value_id: int, reply: bytearray | None = None, error: str = "") -> None:
        value = self._unfinished.pop(value_id)
        self.ctx.emit(SendFinished(value_id, reply, error))
        key = (value.peer, value.kind == "reply")
        if (outbox := self._outboxes.get(key)) is not None:
            outbox.in_flight.pop(value_id, None)
            if error or reply is not None:
                outbox.queue = deque(o for o in outbox.queue if o.value is not value)
            self._send_parts(key)

    # Receiving

    def _on_part(self, sender: str, part: ValuePart, payload: Payload) -> None:
        if payload is None:
            raise Malformed("a part without its bytes")
        data = memoryview(payload).cast("B")
        key = (sender, part.value_id)
        if part.value_id in self._held.get(sender, ()) and key not in self._incoming:
            return  # the handler already has it
        incoming = self._incoming.get(key) or _IncomingValue(part, bytearray(), self.ctx.now)
        size = len(incoming.data) + len(data)
        if part.offset != len(incoming.data) or size > incoming.first.size:
            self._refuse(sender, part.value_id, "part of the value was lost on the way")
            return
        held = self._held.setdefault(sender, {})
        if self._held_bytes + len(data) > limits.MAX_INBOX_BYTES or (
            part.value_id not in held and len(held) >= limits.MAX_INBOX_VALUES
        ):
            self._refuse(sender, part.value_id, "its inbox is full; send less at a time")
            return
        # Memory grows by the bytes that arrive, never by the size that was announced.
        incoming.data += data
        incoming.progress_at = self.ctx.now
        held[part.value_id] = size
        self._held_bytes += len(data)
        first = incoming.first
        if size < first.size:
            self._incoming[key] = incoming
            self.ctx.send(sender, Credit(part.value_id, size))
            if part.offset == 0 and sender != self.ctx.me:
                self.ctx.emit(Connect(sender, Lane.BULK))
            return
        self._incoming.pop(key, None)
        if first.kind != "reply":
            self.ctx.emit(
                ValueArrived(sender, first.value_id, first.kind, first.topic, incoming.data)
            )
            return
        self._on_handled(ValueHandled(sender, first.value_id))
        asked = self._unfinished.get(first.answers)
        if asked is not None and asked.peer == sender and asked.kind == "request":
            self._finish(first.answers, reply=incoming.data)

    def _on_handled(self, done: ValueHandled) -> None:
        """The last credit waits for the handler, so a slow one holds the sender back."""
        if done.error:
            self._refuse(done.peer, done.value_id, done.error)
        else:
            self.ctx.send(done.peer, Credit(done.value_id, self._release(done.peer, done.value_id)))

    def _refuse(self, peer: str, value_id: int, reason: str) -> None:
        self._release(peer, value_id)
        self.ctx.send(peer, Refusal(value_id, reason[: limits.MAX_TEXT]))

    def _release(self, peer: str, value_id: int) -> int:
        self._incoming.pop((peer, value_id), None)
        held = self._held.get(peer, {})
        size = held.pop(value_id, 0)
        self._held_bytes -= size
        if not held:
            self._held.pop(peer, None)
        return size

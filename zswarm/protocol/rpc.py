"""Carries the values of send() and request(), in order, under byte credits from the receiver."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from zswarm.protocol.machine import Context, StateMachine
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.link import Connect, Lane
from zswarm.wire.rpc import Credit, Kind, Refusal, ValuePart

_PIECE = limits.MIB
_SMALL = 16 * limits.KIB  # may share the control connection
_WINDOW_BYTES = 8 * limits.MIB
_WINDOW_LETTERS = 256
_STALE = 30  # peer timeouts without a credit or a piece; only a relay loses one unnoticed


@dataclass(slots=True)
class SendValue:
    letter: int
    peer: str
    kind: Kind
    topic: str
    data: bytes
    answers: int = 0


@dataclass(slots=True)
class CancelSend:
    """Nobody waits for this letter any more."""

    letter: int


@dataclass(slots=True)
class ValueHandled:
    """The handler of an `ValueArrived` has finished, with this error if any."""

    peer: str
    letter: int
    error: str = ""


@dataclass(slots=True)
class ValueArrived:
    peer: str
    letter: int
    kind: Kind
    topic: str
    data: bytearray


@dataclass(slots=True)
class SendFinished:
    """A letter was handled, answered or lost."""

    letter: int
    reply: bytearray | None = None
    error: str = ""


@dataclass(slots=True)
class _OutgoingValue:
    post: SendValue
    lane: Lane
    sent: int = 0
    taken: int = 0


@dataclass(slots=True)
class _Outbox:
    progress_at: float
    queue: deque[_OutgoingValue] = field(default_factory=deque)
    flying: dict[int, _OutgoingValue] = field(default_factory=dict)


@dataclass(slots=True)
class _IncomingValue:
    first: ValuePart
    data: bytearray
    progress_at: float


class Rpc(StateMachine):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        # Replies have outboxes of their own, so they never wait behind the letters they unblock.
        self._outboxes: dict[tuple[str, bool], _Outbox] = {}
        self._open: dict[int, SendValue] = {}  # our letters that are not settled
        self._partial: dict[tuple[str, int], _IncomingValue] = {}
        self._held: dict[str, dict[int, int]] = {}  # sender -> unfinished letter -> its bytes
        self._held_bytes = 0
        self.messages = {
            ValuePart: self._on_piece,
            Credit: self._on_credit,
            Refusal: self._on_refusal,
        }
        self.commands = {
            SendValue: self._on_post,
            CancelSend: self._on_withdraw,
            ValueHandled: self._on_handled,
        }

    def tick(self) -> None:
        ctx = self.ctx
        if self._open or self in ctx.watched:
            ctx.watch(self, dict.fromkeys(post.peer for post in self._open.values()))
        stale = ctx.now - _STALE * ctx.peer_timeout
        for (peer, replies), outbox in list(self._outboxes.items()):
            if outbox.progress_at < stale and (outbox.queue or replies):  # no handler delays those
                self._lose(peer, "it has stopped taking messages")
        for (peer, letter), partial in list(self._partial.items()):
            if partial.progress_at < stale:
                self._refuse(peer, letter, "the rest never arrived")

    def peer_lost(self, peer: str, reason: str) -> None:
        self._lose(peer, f"it is gone: {reason}")

    def link_down(self, peer: str, lane: Lane, reason: str) -> None:
        self._lose(peer, f"the connection failed: {reason}")

    def _lose(self, peer: str, reason: str) -> None:
        for replies in (False, True):
            self._outboxes.pop((peer, replies), None)
        for post in [post for post in self._open.values() if post.peer == peer]:
            self._settle(post.letter, error=reason)
        for key in [key for key in self._partial if key[0] == peer]:
            self._release(*key)

    # Sending

    def _on_post(self, post: SendValue) -> None:
        self._open[post.letter] = post
        view = self.ctx.view
        if post.peer in view.dead or (post.peer not in view.live and post.kind != "reply"):
            self._settle(post.letter, error="it is not in the swarm; see swarm.peers()")
            return
        key = (post.peer, post.kind == "reply")
        outbox = self._outboxes.setdefault(key, _Outbox(self.ctx.now))
        outbox.queue.append(
            _OutgoingValue(post, Lane.BULK if len(post.data) > _SMALL else Lane.CONTROL)
        )
        self._pump(key)

    def _pump(self, key: tuple[str, bool]) -> None:
        outbox = self._outboxes[key]
        room = _WINDOW_BYTES - sum(letter.sent - letter.taken for letter in outbox.flying.values())
        while outbox.queue and room > 0:
            letter = outbox.queue[0]
            post = letter.post
            if post.letter not in outbox.flying:
                # Lanes overtake each other, and only sends promise an order.
                if len(outbox.flying) >= _WINDOW_LETTERS or (
                    post.kind == "send"
                    and any(other.lane != letter.lane for other in outbox.flying.values())
                ):
                    break
                outbox.flying[post.letter] = letter
            data = memoryview(post.data)[letter.sent : letter.sent + _PIECE]
            piece = ValuePart(
                post.letter, post.kind, post.topic, post.answers, len(post.data), letter.sent
            )
            self.ctx.send(post.peer, piece, data, letter.lane)
            letter.sent += len(data)
            room -= len(data)
            if letter.sent == len(post.data):
                outbox.queue.popleft()
        if not outbox.queue and not outbox.flying:
            del self._outboxes[key]

    def _on_credit(self, sender: str, credit: Credit, _: Payload) -> None:
        post = self._open.get(credit.letter)
        if post is None or post.peer != sender:
            return
        key = (sender, post.kind == "reply")
        outbox = self._outboxes.get(key)
        if outbox is None or (letter := outbox.flying.get(credit.letter)) is None:
            return
        letter.taken = max(letter.taken, min(credit.taken, letter.sent))
        outbox.progress_at = self.ctx.now
        if letter.taken == len(post.data):
            del outbox.flying[post.letter]
            if post.kind != "request":
                self._settle(post.letter)
        if key in self._outboxes:
            self._pump(key)

    def _on_refusal(self, sender: str, refusal: Refusal, _: Payload) -> None:
        if (post := self._open.get(refusal.letter)) is not None and post.peer == sender:
            self._settle(refusal.letter, error=refusal.reason)

    def _on_withdraw(self, command: CancelSend) -> None:
        post = self._open.get(command.letter)
        if post is None:
            return
        self._settle(post.letter, error="withdrawn")
        if len(post.data) > _PIECE:  # a piece out of place makes the receiver drop the rest
            piece = ValuePart(post.letter, post.kind, post.topic, 0, 0, len(post.data))
            self.ctx.send(post.peer, piece, b"", Lane.BULK)

    def _settle(self, number: int, reply: bytearray | None = None, error: str = "") -> None:
        post = self._open.pop(number)
        self.ctx.emit(SendFinished(number, reply, error))
        key = (post.peer, post.kind == "reply")
        if (outbox := self._outboxes.get(key)) is not None:
            outbox.flying.pop(number, None)
            if error or reply is not None:
                outbox.queue = deque(letter for letter in outbox.queue if letter.post is not post)
            self._pump(key)

    # Receiving

    def _on_piece(self, sender: str, piece: ValuePart, payload: Payload) -> None:
        if payload is None:
            raise Malformed("a piece without its bytes")
        data = memoryview(payload).cast("B")
        key = (sender, piece.letter)
        if piece.letter in self._held.get(sender, ()) and key not in self._partial:
            return  # the handler already has it
        partial = self._partial.get(key) or _IncomingValue(piece, bytearray(), self.ctx.now)
        size = len(partial.data) + len(data)
        if piece.offset != len(partial.data) or size > partial.first.size:
            self._refuse(sender, piece.letter, "part of the value was lost on the way")
            return
        held = self._held.setdefault(sender, {})
        if self._held_bytes + len(data) > limits.MAX_INBOX_BYTES or (
            piece.letter not in held and len(held) >= limits.MAX_INBOX_VALUES
        ):
            self._refuse(sender, piece.letter, "its inbox is full; send less at a time")
            return
        # Memory grows by the bytes that arrive, never by the size that was announced.
        partial.data += data
        partial.progress_at = self.ctx.now
        held[piece.letter] = size
        self._held_bytes += len(data)
        first = partial.first
        if size < first.size:
            self._partial[key] = partial
            self.ctx.send(sender, Credit(piece.letter, size))
            if piece.offset == 0 and sender != self.ctx.me:
                self.ctx.emit(Connect(sender, Lane.BULK))
            return
        self._partial.pop(key, None)
        if first.kind != "reply":
            self.ctx.emit(ValueArrived(sender, first.letter, first.kind, first.topic, partial.data))
            return
        self._on_handled(ValueHandled(sender, first.letter))
        asked = self._open.get(first.answers)
        if asked is not None and asked.peer == sender and asked.kind == "request":
            self._settle(first.answers, reply=partial.data)

    def _on_handled(self, done: ValueHandled) -> None:
        """The last credit waits for the handler, so a slow one holds the sender back."""
        if done.error:
            self._refuse(done.peer, done.letter, done.error)
        else:
            self.ctx.send(done.peer, Credit(done.letter, self._release(done.peer, done.letter)))

    def _refuse(self, peer: str, letter: int, reason: str) -> None:
        self._release(peer, letter)
        self.ctx.send(peer, Refusal(letter, reason[: limits.MAX_TEXT]))

    def _release(self, peer: str, letter: int) -> int:
        self._partial.pop((peer, letter), None)
        held = self._held.get(peer, {})
        size = held.pop(letter, 0)
        self._held_bytes -= size
        if not held:
            self._held.pop(peer, None)
        return size

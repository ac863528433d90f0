"""What a `Round` asks of the part that moves its data: scatter-reduce, or all-gather."""

from __future__ import annotations

from abc import ABC, abstractmethod

from zswarm.protocol.machine import Context
from zswarm.protocol.round.bandwidth import BandwidthMeter
from zswarm.protocol.round.work import Encoded, Reduced
from zswarm.wire.base import Payload
from zswarm.wire.link import Lane
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, DataMessage


class Exchange(ABC):
    """One member's part. It decides nothing about failures, and only says who keeps it waiting.

    Attributes:
        contributors: The ranks that adopt the result, in order.
        progress_at: When data last moved, or some arithmetic ended.
        outliers: By rank, those whose values were far larger than the others'.
    """

    def __init__(self, ctx: Context, begin: Begin, me: int) -> None:
        self._ctx, self._begin, self._me = ctx, begin, me
        self._lane = Lane.BULK if begin.bulk else Lane.CONTROL
        self._since: dict[int, float] = {}  # for each partner, when it last did what was due
        self.contributors = [i for i, m in enumerate(begin.members) if m.mode is not Mode.AUX]
        self.progress_at = ctx.now
        self.meter = BandwidthMeter(begin.window)
        self.bytes_sent = self.bytes_received = 0
        self.outliers: dict[int, float] = {}

    @property
    def partners(self) -> list[int]:
        return list(self._since)

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether this member holds the whole result, and has sent all that it must."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def owner(self, chunk: int) -> int:
        """The rank that reduces a chunk for this member."""

    @abstractmethod
    def owed(self) -> dict[int, float]:
        """Since when each member has kept us waiting for data that depends on nobody else."""

    @abstractmethod
    def awaited(self) -> dict[int, float]:
        """The same for what a member can send only after it has heard from a third."""

    @abstractmethod
    def on_data(self, rank: int, message: DataMessage, payload: Payload) -> None:
        """Raises `Malformed`."""

    @abstractmethod
    def on_encoded(self, event: Encoded) -> None: ...

    @abstractmethod
    def on_reduced(self, event: Reduced) -> None: ...

    def on_staged(self) -> None:
        self.progress_at = self._ctx.now

    def _send(self, rank: int, message: DataMessage, payload: Payload) -> None:
        self._ctx.send(self._begin.members[rank].peer, message, payload, self._lane)
        self.bytes_sent += _length(payload)

    def _arrived(self, rank: int, payload: Payload) -> None:
        self._since[rank] = self.progress_at = self._ctx.now
        if payload is not None:
            self.bytes_received += (size := _length(payload))
            self.meter.arrived(rank, size, self._ctx.real)

    def _note_outliers(self, event: Reduced) -> None:
        if event.outliers is not None:
            self.outliers = {self.contributors[i]: factor for i, factor in event.outliers.items()}


def _length(payload: Payload) -> int:
    if payload is None:
        return 0
    size: int | None = getattr(payload, "nbytes", None)
    return len(payload) if size is None else size

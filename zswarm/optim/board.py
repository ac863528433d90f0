"""The run's standings, kept as one record for each peer."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from zswarm.optim.standing import Phase, Standing
from zswarm.protocol.membership import StoreRecord
from zswarm.wire.base import Malformed
from zswarm.wire.values import decode_value, encode_value

if TYPE_CHECKING:
    from zswarm.protocol.peer import Peer
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm.optim")

_TTL = 300.0
_REFRESH = 60.0
_GAP_PER_PEER = 0.004  # between two reports of mere progress, as each reaches every peer
_MAX_GAP = 1.0
_EAGER_UP_TO = 32

_decoder = msgspec.msgpack.Decoder(Standing)


@dataclass(frozen=True)
class View:
    """The live others, by whether their terms fit ours."""

    fellows: dict[str, Standing] = field(default_factory=dict)
    strangers: dict[str, Standing] = field(default_factory=dict)
    heard: dict[str, float] = field(default_factory=dict)

    def ages(self) -> dict[str, float]:
        now = time.monotonic()
        return {peer: now - when for peer, when in self.heard.items()}


class Board:
    """Args:
    own: This peer's first standing, which is not posted.
    on_news: Called on the I/O thread with the new view, or with None if there may be one.
    on_delay: Called when a standing is held back, so that flush() has work.
    """

    def __init__(
        self,
        swarm: Swarm,
        run_id: str,
        own: Standing,
        on_news: Callable[[View | None], None],
        on_delay: Callable[[], None],
    ) -> None:
        self.own = own
        self._swarm = swarm
        self._key = f"zswarm/run/{run_id}"
        self._on_news, self._on_delay = on_news, on_delay
        self._lock = threading.RLock()
        self._view = View()
        self._stale = True
        self._known: dict[str, tuple[int, Standing | None, float]] = {}
        self._own_at = time.monotonic()
        self._sent_at: float | None = None
        self._held = False
        self._unwatch = swarm.watch(self._key, self._changed)

    def _changed(self) -> None:
        """In a small swarm the view is kept current, so step() never waits for the I/O thread."""
        peer = self._swarm.engine.peer
        if len(peer.view.live) > _EAGER_UP_TO:
            self._stale = True
            self._on_news(None)
        elif self._read(peer):
            self._on_news(self._view)

    def view(self) -> View:
        self._swarm.engine.check()
        if self._stale:
            self._swarm.engine.query(self._read)
        return self._view

    def _read(self, me: Peer) -> bool:
        """On the I/O thread. Returns whether anything has changed."""
        known, view = {}, View()
        for record in me.records.read(self._key):
            peer = record.writer
            if record.subkey != peer or peer == self._swarm.peer_id or peer not in me.view.live:
                continue
            entry = self._known.get(peer)
            if entry is None or entry[0] != record.version:
                entry = record.version, _decode(record.value), time.monotonic()
            known[peer] = entry
            _, standing, heard = entry
            if standing is not None and standing.phase is not Phase.LEFT:
                (view.fellows if self.own.fits(standing) else view.strangers)[peer] = standing
                view.heard[peer] = heard
        changed = view.heard != self._view.heard
        self._known, self._view, self._stale = known, view, False
        return changed

    def post(self, standing: Standing) -> None:
        """A new phase or chain goes out at once. Progress alone is rate-limited."""
        with self._lock:
            before, now = self.own, time.monotonic()
            if before.phase is Phase.LEFT:
                return
            self.own, self._own_at = standing, now
            progress = before.phase is standing.phase is Phase.TRAINING and (
                (before.tip, before.applied) == (standing.tip, standing.applied)
            )
            if not progress or self._sent_at is None or now >= self._sent_at + self._gap():
                self._send(now)
            elif not self._held:
                self._held = True
                self._on_delay()

    def amend(self, **changes: Any) -> None:
        with self._lock:
            self.own = replace(self.own, **changes)
            if self._sent_at is not None:
                self._send(time.monotonic())

    def flush(self) -> float:
        """Send what was held back or is about to expire. Returns the time until the next call."""
        with self._lock:
            if self._sent_at is None or self.own.phase is Phase.LEFT:
                return math.inf
            now = time.monotonic()
            left = self._sent_at + (self._gap() if self._held else _REFRESH) - now
            if left > 0:
                return left
            self._send(now)
            return _REFRESH

    def _gap(self) -> float:
        return min(_MAX_GAP, _GAP_PER_PEER * max(4, len(self._known)))

    def _send(self, now: float) -> None:
        standing = replace(self.own, elapsed=min(self.own.elapsed + now - self._own_at, 1e9))
        first, self._sent_at, self._held = self._sent_at is None, now, False
        encoded = msgspec.msgpack.encode(standing)
        swarm = self._swarm
        if first:  # only store() tells of a refusal, and it waits for the I/O thread to do so
            swarm.store(self._key, encoded, ttl=_TTL, subkey=swarm.peer_id)
        else:
            swarm.engine.post(StoreRecord(self._key, swarm.peer_id, encode_value(encoded), _TTL))

    def close(self) -> None:
        self._unwatch()
        self.amend(phase=Phase.LEFT)


def _decode(value: bytes) -> Standing | None:
    try:
        return _decoder.decode(decode_value(value))
    except (Malformed, msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        logger.debug("dropped a malformed standing: %r", error)
        return None

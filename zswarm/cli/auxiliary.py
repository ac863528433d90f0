"""`zswarm node --aux`: reduces for the given prefixes, and for any that appear under them."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator

from zswarm.averager import Averager
from zswarm.errors import ZswarmError
from zswarm.swarm import Swarm
from zswarm.wire import limits

logger = logging.getLogger("zswarm")

LINGER_SECONDS = 10.0  # a prefix whose peers restart is not worth closing and opening
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


@contextlib.contextmanager
def assisting(
    swarm: Swarm, prefixes: Iterable[str], linger: float = LINGER_SECONDS
) -> Iterator[None]:
    """Run auxiliary averagers within a `with` block. The given prefixes are open when it begins.

    One for `PREFIX/...` opens when another peer has that prefix, and closes once none has had it
    for `linger` seconds.
    """
    with contextlib.ExitStack() as stack:
        roots = list(dict.fromkeys(prefixes))
        for prefix in roots:
            stack.callback(_AuxiliaryWorker(swarm, prefix).close)
        stack.callback(_PrefixFollower(swarm, roots, linger).close)
        yield


class _AuxiliaryWorker:
    """Steps one auxiliary averager on its own thread. A step waits until a contributor comes."""

    def __init__(self, swarm: Swarm, prefix: str) -> None:
        self._averager = Averager(swarm, None, prefix=prefix, auxiliary=True, helper=True)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="zswarm-aux", daemon=True)
        self._thread.start()
        logger.info("reducing for %r", prefix)

    def close(self) -> None:
        self._closed.set()
        self._averager.close()
        self._thread.join()

    def _run(self) -> None:
        averager, pause = self._averager, _FIRST_PAUSE
        while not self._closed.is_set() and averager.swarm.running:
            try:
                result = averager.step()
            except Exception as error:
                if not self._closed.is_set():
                    ours = not isinstance(error, ZswarmError)
                    logger.warning("reducing for %r: %s", averager.prefix, error, exc_info=ours)
                self._closed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = _FIRST_PAUSE
                logger.debug("a round of %r had %d members", averager.prefix, len(result.peers))


class _PrefixFollower:
    """Keeps one worker for each prefix under the roots that some other peer has.

    Its thread wakes whenever the members change.
    """

    def __init__(self, swarm: Swarm, roots: list[str], linger: float) -> None:
        self._swarm, self._roots, self._linger = swarm, roots, linger
        self._under = tuple(f"{root.removesuffix('/')}/" for root in roots)
        self._workers: dict[str, _AuxiliaryWorker] = {}
        self._unused_since: dict[str, float] = {}
        self._changed = threading.Event()
        self._closed = self._full = False
        # Nobody writes this key. A watch also fires when a peer or its averagers change.
        self._unwatch = swarm.watch("zswarm/aux", self._changed.set)
        self._thread = threading.Thread(target=self._run, name="zswarm-aux", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._unwatch()
        self._closed = True
        self._changed.set()
        self._thread.join()
        for worker in self._workers.values():
            worker.close()

    def _run(self) -> None:
        while not self._closed and self._swarm.running:
            try:
                self._follow()
            except Exception as error:
                if self._swarm.running:
                    logger.warning("cannot reduce for a new prefix: %s", error)
            due = min(self._unused_since.values(), default=math.inf) + self._linger
            self._changed.wait(None if due == math.inf else max(0.01, due - time.monotonic()))
            self._changed.clear()

    def _follow(self) -> None:
        wanted = {
            offer.prefix
            for peer in self._swarm.peers()
            for offer in peer.offers
            if not offer.helper and offer.prefix.startswith(self._under)
        }.difference(self._roots)
        now, since = time.monotonic(), self._unused_since
        self._unused_since = {p: since.get(p, now) for p in self._workers if p not in wanted}
        for prefix, at in list(self._unused_since.items()):
            if now - at >= self._linger:
                del self._unused_since[prefix]
                self._workers.pop(prefix).close()
                logger.info("no longer reducing for %r", prefix)
        new = sorted(wanted.difference(self._workers))
        room = limits.MAX_OFFERS - len(self._roots) - len(self._workers)
        if len(new) > room and not self._full:
            logger.warning("a node reduces for at most %d prefixes", limits.MAX_OFFERS)
        self._full = len(new) > room
        for prefix in new[:room]:
            if not self._closed:
                self._workers[prefix] = _AuxiliaryWorker(self._swarm, prefix)

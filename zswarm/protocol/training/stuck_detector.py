"""Notices that this peer's own trainer is stuck while the others are waiting for it.

The failure detector cannot: the I/O thread still answers pings. But that thread also runs this
machine, so a live peer always either comes to a round or says that it will not.

    working --(a task runs, and a peer waits for us)--> awaited --(peer_timeout)--> stuck
       ^---------------------------- the task ends --------------------------------+
"""

from __future__ import annotations

from collections import defaultdict, deque

from zswarm.protocol.training.events import Group
from zswarm.protocol.training.run_state import RunState
from zswarm.wire.training import Phase


class StuckDetector:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self.stuck = False
        self._awaited_since: float | None = None
        self._durations: defaultdict[type, deque[float]] = defaultdict(lambda: deque(maxlen=3))

    def task_ended(self) -> None:
        run = self._run
        self._durations[type(run.task)].append(run.now - run.task_began)
        self.stuck, self._awaited_since = False, None

    def check(self, catching_up: bool, shard_partners: Group | None) -> bool:
        """Called while a task runs. Returns True at the moment when this peer becomes stuck."""
        run = self._run
        if self.stuck:
            return False
        if self._awaited_since is None:
            if not self._is_awaited(catching_up, shard_partners):
                return False
            self._awaited_since = run.now
        # Work that is always slow on this machine is not stuck. One hang does not count as slow.
        usual = min(self._durations[type(run.task)], default=0.0)
        self.stuck = run.due(self._awaited_since + run.settings.peer_timeout + 2 * usual)
        return self.stuck

    def _is_awaited(self, catching_up: bool, shard_partners: Group | None) -> bool:
        run = self._run
        for name, peer in run.others.items():
            if peer.phase is Phase.CATCHING_UP and not catching_up and shard_partners is None:
                return True  # it may need our state
            if peer.phase is not Phase.CALLING:
                continue
            if shard_partners is None or peer.tip.order > run.tip.order:
                return True
            # Shards move for as long as it takes. Only a partner that has started over is waiting.
            if name in shard_partners.parts and peer.failures > shard_partners.parts[name].failures:
                return True
        return False

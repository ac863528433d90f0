"""A simulated `zswarm node --keep`: no model, no rounds, only the newest state that it got."""

from __future__ import annotations

import random

from zswarm.protocol.training import roster
from zswarm.testing.sim.clock import Clock
from zswarm.testing.sim.training.driver import SimDonor
from zswarm.testing.sim.training.model import Checkpoint
from zswarm.testing.sim.training.network import SimMembership
from zswarm.wire.training import History, PeerProgress, Phase

_NOTHING = History("0" * 32)


class SimKeeper(SimDonor):
    """Attributes:
    state: What it has on its disk.
    """

    def __init__(
        self, clock: Clock, rng: random.Random, net: SimMembership, name: str, shards: int
    ) -> None:
        super().__init__(clock, name, latency=0.002)
        self._rng, self._net = rng, net
        self._shards = (name,) * shards if shards > 1 else ()
        self.state: Checkpoint | None = None
        self._fetching = False
        net.join(self)
        self._publish()

    def donation(self) -> Checkpoint | None:
        return self.state

    def view_changed(self) -> None:
        if not self._fetching and self._best_donor() is not None:
            self._fetching = True
            self.later(self._rng.choice((0.1, 0.5, 2.0)), self._fetch)

    def _best_donor(self) -> SimDonor | None:
        peers = {
            name: record[1]
            for name, record in self.records.items()
            if name in self.live and record[1].phase not in (Phase.LEFT, Phase.FOLLOWING)
        }
        best = roster.best_history(peers.values())
        if best is None or not best.rounds or (self.state and best.order <= self._tip().order):
            return None
        hosts = (self._net.hosts[name] for name in roster.donors({best.head}, peers))
        return next((host for host in hosts if isinstance(host, SimDonor)), None)

    def _fetch(self) -> None:
        self._fetching = False
        donor = self._best_donor()
        if donor is not None and self._net.moves_data(self, donor):
            state = donor.donation()
            if state and not state.unverified and state.history.order > self._tip().order:
                self.state = state
                self._publish()
        self.view_changed()

    def _tip(self) -> History:
        return self.state.history if self.state else _NOTHING

    def _publish(self) -> None:
        phase, tip = Phase.KEEPING if self.state else Phase.FOLLOWING, self._tip().for_progress()
        self.clock.note(f"{self.name} keeps {tip.rounds}:{tip.head:.4}")
        record = PeerProgress("c", "", phase, tip, tip.head, established=True, shards=self._shards)
        self._net.publish(self, record)

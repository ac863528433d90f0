"""Carries out `Linger`: the wait in close() for peers that lack the final model."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

from zswarm.optim.algorithms.device_access import DeviceAccess
from zswarm.optim.driver.progress_tracker import read_progress
from zswarm.optim.driver.reporter import WARN_AFTER
from zswarm.protocol.training.linger import Linger

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

logger = logging.getLogger("zswarm.optim")

_POLL = 0.05


def wait_for_laggards(
    swarm: Swarm, run_id: str, linger: Linger, access: DeviceAccess, own_ranks: tuple[str, ...]
) -> None:
    """Blocks. It holds no lock and no signal back, so Ctrl-C ends it."""
    warn_at: float | None = time.monotonic() + WARN_AFTER
    while True:
        records = read_progress(swarm, run_id)
        others = {name: peer for name, peer in records.items() if name not in own_ranks}
        names = ", ".join(map(swarm.label, linger.lacking(others)[:8]))
        served = swarm.engine.query(lambda peer: {name for name, _ in peer.donor.leases})
        if linger.is_over(others, now := time.monotonic(), served):
            break
        if warn_at is not None and now >= warn_at:
            warn_at = None
            logger.warning("'%s' has ended, and close() waits until %s has it", run_id, names)
        access.serve()
        time.sleep(_POLL)
    if names:
        logger.warning("'%s' has ended, and this peer leaves before %s has it", run_id, names)

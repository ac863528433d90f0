"""What a loader uses of its optimizer: the run's positions, on every rank alike."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable

from zswarm.errors import ConfigError
from zswarm.optim.data.pending import PendingBatches
from zswarm.optim.distributed import commands
from zswarm.optim.distributed.replica_group import ReplicaGroup
from zswarm.optim.driver.run_driver import RunDriver
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training.events import DataPlanned, DataReturned, DataWanted
from zswarm.wire.training import DataPlan, Ledger, Ranges

logger = logging.getLogger("zswarm.optim")

_POLL = 0.005


class DataFeed:
    """Used only by the thread that trains.

    Args:
        wait: The optimizer's method that makes an `AwaitData` call.

    Attributes:
        plan, token: Those of the newest loader. None without one.
    """

    def __init__(
        self,
        driver: RunDriver,
        group: ReplicaGroup,
        replica: Replica,
        wait: Callable[[DataWanted], None],
    ) -> None:
        self._driver, self._group, self._replica = driver, group, replica
        self._wait = weakref.WeakMethod(wait)  # so that a dropped optimizer is freed at once
        self.rank, self.ranks = group.rank, group.size
        self.pending = PendingBatches(replica.parameters, driver.tell)
        self.plan: DataPlan | None = None
        self.token: object = None
        self._warned_of_other_data = False

    @property
    def ledger(self) -> Ledger | None:
        return self._replica.history.ledger

    def attach(self, plan: DataPlan, settings: object) -> object:
        """A collective call. All ranks must have the same `settings`. Returns the new `token`."""
        if len(set(self._group.gather((plan, settings)))) > 1:
            raise ConfigError(
                "the ranks of this job have different loaders. Give each the whole dataset, which "
                "zswarm shares out, and the same batch_size, epochs, seed and number of workers."
            )
        self.plan, self.token = plan, object()
        self.pending.clear()
        self._driver.tell(DataPlanned(plan))
        return self.token

    def draw(self, wanted: DataWanted) -> Ranges:
        """A collective call. It waits only for a claim that is under way, which takes a moment."""
        if self.rank > 0:
            told = self._group.receive()
            assert isinstance(told, commands.SharePositions)
            return told.positions
        while (drawn := self._driver.draw(wanted)).claiming and not drawn.positions:
            time.sleep(_POLL)
        if self.ranks > 1:
            self._group.send(commands.SharePositions(drawn.positions))
        return drawn.positions

    def give_back(self, positions: Ranges) -> None:
        if positions:
            self._driver.tell(DataReturned(positions))

    def wait(self, wanted: DataWanted) -> None:
        """A collective call, in which the model may take global steps. See `AwaitData`."""
        wait = self._wait()
        assert wait is not None  # the loader holds the optimizer
        wait(wanted)

    def note_other_data(self, run_id: str) -> None:
        """A step() counts a batch that no loader has given."""
        if (self.plan or self.ledger) and not self._warned_of_other_data:
            self._warned_of_other_data = True
            logger.warning(
                "'%s' takes its data from zswarm.DataLoader, but step() has got a batch from "
                "elsewhere, or one batch twice. It is trained on, and counts toward no epoch.",
                run_id,
            )

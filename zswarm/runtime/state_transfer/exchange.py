"""One prefix's entry point to state transfer: shares its state, and loads that of others."""

from __future__ import annotations

import contextlib
import math
import numbers
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

from zswarm.errors import ConfigError, ZswarmError
from zswarm.runtime.state_transfer.donor_driver import DonorDriver
from zswarm.runtime.state_transfer.joiner_driver import JoinerDriver
from zswarm.runtime.state_transfer.progress import Progress
from zswarm.runtime.state_transfer.source import LoadedState, StateSource

if TYPE_CHECKING:
    from zswarm.runtime.engine import Engine
    from zswarm.runtime.futures import Cancellable

__all__ = ["LoadedState", "Progress", "StateExchange", "StateSource"]


class StateExchange:
    """Connects one `StateSource` to the swarm's `DonorDriver` and `JoinerDriver`.

    An averager or an optimizer owns one, and calls it from any thread. `source` is None for an
    auxiliary peer, which has no state.
    """

    def __init__(
        self, engine: Engine, prefix: str, source: StateSource | None, *, sharing: bool
    ) -> None:
        self._engine = engine
        self._prefix = prefix
        self._source = source
        self._lock = threading.Lock()
        self._closed = False
        self._donor = engine.service(DonorDriver)
        self._joiner = engine.service(JoinerDriver)
        self.sharing = sharing

    @property
    def sharing(self) -> bool:
        """Whether joiners may have the state. Switching it off ends their downloads."""
        return self._sharing

    @sharing.setter
    def sharing(self, sharing: bool) -> None:
        if not isinstance(sharing, bool):
            raise ConfigError(f"allow_state_sharing must be True or False, not {sharing!r}")
        with self._lock:
            self._sharing = sharing
            if not self._closed:
                self._donor.share(self._prefix, self._source, sharing)
        # A joiner that asks once we have returned must find the change in force.
        with contextlib.suppress(ZswarmError):  # a swarm that has stopped shares nothing
            self._engine.query(lambda _: None)

    def load(
        self,
        *,
        timeout: float | None,
        progress: Progress,
        donors: Collection[str] | None = None,
    ) -> Cancellable[LoadedState]:
        """Start to download the newest state, and apply it once all of it is verified.

        `timeout` covers the download and the wait for `source.editing`. `donors` limits whom to
        ask. The future's `cancel()` works until the state is being applied.
        """
        if self._source is None:
            raise ConfigError("an auxiliary peer holds no state, so it cannot load one")
        if timeout is not None and (
            isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout >= 0
        ):
            raise ConfigError(f"timeout must be None or a number of seconds, not {timeout!r}")
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise ConfigError(
                f"progress must be None, True, False or a function of (done, total), "
                f"not {progress!r}"
            )
        if isinstance(donors, str):
            raise ConfigError("donors must be a collection of peer ids, not one string")
        with self._lock:
            self._engine.check()
            if self._closed:
                raise ZswarmError(f"'{self._prefix}' is closed")
            return self._joiner.start(
                self._prefix,
                self._source,
                None if timeout is None or math.isinf(timeout) else float(timeout),
                progress,
                None if donors is None else frozenset(donors),
            )

    def close(self) -> None:
        """End all leases and any load, and free the snapshots and the partial download."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._donor.unshare(self._prefix)
            self._joiner.close(self._prefix)

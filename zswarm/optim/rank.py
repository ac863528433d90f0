"""One rank's part in a run: the orders that change its model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from zswarm.errors import ConfigError, ZswarmError
from zswarm.optim import checkpoint, shards
from zswarm.optim.conductor import Conductor
from zswarm.optim.exchange import Exchange
from zswarm.optim.history import History
from zswarm.optim.lanes import Lanes, choose_codecs
from zswarm.optim.method import Method, Update
from zswarm.optim.options import Options
from zswarm.optim.seat import Seat
from zswarm.optim.site import Site
from zswarm.optim.terms import Terms

if TYPE_CHECKING:
    from zswarm.results import RoundResult
    from zswarm.runtime.state_transfer.exchange import LoadedState
    from zswarm.swarm import Swarm


class Rank:
    """Under DDP only rank 0 has lanes and an exchange. Only rank 0 ever has a conductor.

    Attributes:
        gradients: Those of the step() in progress.
    """

    def __init__(
        self, swarm: Swarm, method: Method, options: Options, site: Site, batch_size: int
    ) -> None:
        self.method, self.site, self.replica = method, site, method.replica
        self.gradients: list[Tensor | None] = []
        self.last_round: RoundResult | None = None
        self.last_load: LoadedState | None = None
        self.closed = False
        self.lanes: Lanes | None = None
        self.exchange: Exchange | None = None
        self.conductor: Conductor | None = None
        site.obey(
            take_batch=lambda size: method.take_batch(self.gradients, size),
            stage=method.stage,
            discard=self._discard,
            apply=self._apply,
            install=self._install,
            copy_state=self._copy_state,
            relabel=self._relabel,
            watch_weights=self.watch_weights,
            compare_weights=self._compare_weights,
        )
        self._closing = threading.RLock()
        self._detach: Callable[[], None] = lambda: None
        try:
            self._open(swarm, options, batch_size)
            self._detach = swarm.attach(self)
            site.conduct(lambda: self.conducting.join())
        except BaseException:
            self.close()
            raise

    @property
    def conducting(self) -> Conductor:
        assert self.conductor is not None
        return self.conductor

    def _open(self, swarm: Swarm, options: Options, batch_size: int) -> None:
        method, site = self.method, self.site
        codecs = choose_codecs(method, options.compression)
        terms = Terms(method, options, site, [codecs[name].name for name in self.replica.names])
        cards = site.gather((swarm.peer_id, swarm.address, terms.digest, self.replica.history))
        peers, addresses, digests, histories = zip(*cards, strict=True)
        if len(set(digests)) > 1:
            raise ConfigError(
                "the ranks of process_group have different models or settings. To make each rank "
                "a peer of its own, give each a process group that holds only itself."
            )
        self.replica.history = histories[0]
        trouble = ""
        try:
            if site.sharded and site.rank > 0 and addresses[0] is not None:
                swarm.connect([addresses[0]])
            if site.sharded or site.rank == 0:
                self.lanes = Lanes(swarm, method, options, site, codecs)
                self.exchange = Exchange(swarm, method, options, site)
        except ZswarmError as error:
            if site.size == 1:
                raise
            trouble = f"rank {site.rank}: {error}"
        if trouble := next(filter(None, site.gather(trouble)), ""):
            raise ConfigError(trouble)
        if site.rank == 0 and self.lanes and self.exchange:
            ranks = peers if site.sharded else ()
            seat = Seat(swarm, method, options, site, terms, ranks, batch_size * site.size)
            self.conductor = Conductor(seat, self.lanes, self.exchange)

    def _discard(self) -> None:
        self.method.discard()
        if self.conductor is not None:
            self.conductor.seat.discards += 1

    def _apply(self, update: Update) -> None:
        with self.replica.changing():
            self.method.apply(update)
            self.replica.history = update.history
        if update.history.step != update.parent.step:
            self.last_round = update.result

    def _install(self, state: Any, history: History, loaded: LoadedState) -> None:
        if self.exchange is not None:
            state = self.exchange.take().metadata
        with self.replica.lock:
            self.load(state, history, copy=False)
            self.replica.unverified, self.last_load = None, loaded

    def _copy_state(self, state: checkpoint.State) -> None:
        if self.site.rank > 0:
            self.load(state, checkpoint.check(self.method, self.site.shard, state), copy=False)

    def load(self, state: checkpoint.State, history: History, copy: bool) -> None:
        with self.replica.changing():
            other_chain = history.head != self.replica.history.head
            checkpoint.load(self.method, state, history, copy)
        if other_chain:
            self.method.discard()
            self.last_round = None
            if self.lanes is not None:
                self.lanes.forget_residuals()

    def _relabel(self, history: History, edited: bool) -> None:
        with self.replica.lock:
            if edited:
                self.method.discard()
                self.method.rebase()
            self.replica.history, self.replica.unverified = history, None
            self.replica.edits += 1

    def watch_weights(self, fingerprint: str | None = None) -> None:
        with self.replica.lock:
            self.replica.unverified = fingerprint or self.replica.fingerprint()
            self.replica.edits += 1

    def _compare_weights(self) -> list[tuple[str, bool, str, list[float]]]:
        """Each rank's fingerprint, whether it has changed, its head, and some of its gradient."""
        replica = self.replica
        now = replica.fingerprint()
        edited = replica.unverified not in (None, now)
        probe = shards.sample([grad for grad in self.gradients if grad is not None], 256)
        return self.site.gather((now, edited, replica.history.head, probe))

    def close(self) -> None:
        with self._closing:
            if self.closed:
                return
            self.closed = True
            for part in (self.conductor, self.lanes, self.exchange):
                if part is not None:
                    with contextlib.suppress(ZswarmError):  # the swarm may have stopped
                        part.close()
            self.replica.schedule.release()
            for scratch in self.method.scratches:
                scratch.release()
            self._detach()

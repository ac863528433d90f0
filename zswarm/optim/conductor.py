"""What rank 0 does inside the optimizer's calls."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator

from msgspec.structs import replace

from zswarm.errors import ConfigError, NoDonorError, NonFiniteError, SchemaMismatchError
from zswarm.optim import checkpoint, standing
from zswarm.optim.caller import Caller
from zswarm.optim.catchup import CatchUp
from zswarm.optim.deputy import Deputy
from zswarm.optim.exchange import Exchange
from zswarm.optim.herald import Herald
from zswarm.optim.history import YIELDS, digest
from zswarm.optim.lanes import Lanes
from zswarm.optim.method import Update
from zswarm.optim.seat import Seat, Wait
from zswarm.optim.standing import Phase
from zswarm.runtime.state_transfer.exchange import Progress

logger = logging.getLogger("zswarm.optim")

_LOSSES_TO_WARN = 3


def _alike(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and math.dist(ours, theirs) <= 0.01 * math.hypot(*ours)


class Conductor:
    def __init__(self, seat: Seat, lanes: Lanes, exchange: Exchange) -> None:
        self.seat = seat
        self._lanes, self._exchange = lanes, exchange
        self._caller = Caller(seat, lanes)
        self._deputy = Deputy(seat, lanes, self._caller)
        self._herald = Herald(seat)
        self._handed_over = False
        self._unseated = 0  # local steps since the trainer last had the turn
        self._lost = 0  # batches in a row

    def join(self) -> None:
        """Adopt the run's state if there is a run, and otherwise begin one."""
        seat = self.seat
        self._herald.require_fitting_terms(newcomer=True)
        with self.turn(), self._wait(seat.options.timeout) as wait:
            found = standing.best_chain(seat.others()) is not None
            if not self._catch_up(wait, forced=True, starting=True) and (
                found or not seat.options.allow_state_sharing
            ):
                seat.site.everywhere("relabel", replace(seat.tip, merit=YIELDS), False)
                seat.rewind()
            seat.site.everywhere("watch_weights")
            seat.pace.batch_began(measure=False)

    def reload(self, timeout: float | None, progress: Progress) -> None:
        seat = self.seat
        with self.turn(), self._wait(timeout) as wait:
            if not self._catch_up(wait, forced=True, progress=progress):
                raise NoDonorError(
                    f"no other peer is in the run '{seat.options.run_id}' with this model and "
                    "these settings. Check initial_peers and run_id."
                )
            seat.site.everywhere("watch_weights")
            seat.pace.batch_began(measure=False)

    def step(self, size: int, usable: bool, unverified: bool) -> None:
        seat, method = self.seat, self.seat.method
        local = method.target is None
        if unverified:
            with self.turn():
                usable = self._verify(usable) and usable
        if local and usable:
            # A local step is kept whatever a round has done meanwhile, so it needs no turn.
            seat.site.everywhere("take_batch", size)
        if size:
            seat.pace.batch_ended(size)
        seat.status.seen += size
        if self._unseated < method.overlap - 1 and seat.turn.locked():
            self._unseated += 1
            seat.pace.batch_began()
            return
        with self.turn(measure=True), self._wait(seat.options.timeout) as wait:
            self._unseated = 0
            if not seat.established:
                self._herald.require_fitting_terms()
            moved = self._settle(wait)
            if not local and usable:
                self._count_loss(moved or seat.tip.drifted)
                if not self._lost:
                    seat.site.shardwise("take_batch", size)
            if local or not moved or seat.tip.drifted:
                self._sync(wait, usable)

    def _sync(self, wait: Wait, hopeful: bool) -> None:
        seat = self.seat
        while self._caller.due(wait, hopeful):
            overlap = seat.method.overlap > 0
            own = seat.site.shardwise("stage", seat.tip, True, overlap)
            if overlap:
                seat.announce(Phase.READY)
                self._handed_over = True
                self._deputy.take_over(own)
                return
            if update := self._caller.call(wait, own, keep=False):
                self._apply(update)
            if not (update and seat.tip.drifted):
                break
        self._settle(wait)

    def _settle(self, wait: Wait) -> bool:
        """Bring the model to the run's latest state. Returns whether that changed it."""
        seat = self.seat
        if standing.behind(seat.tip, seat.others()):
            before = seat.replica.history
            logger.info("'%s' is behind at step %d", seat.options.run_id, seat.tip.step)
            wait.restart()
            self._catch_up(wait)
            wait.restart()
            return seat.replica.history != before
        return self._replay()

    def _catch_up(
        self, wait: Wait, forced: bool = False, starting: bool = False, progress: Progress = None
    ) -> bool:
        self._exchange.progress = progress
        self._replay()  # so that no progress is lost if the download fails
        caught_up = CatchUp(self.seat, self._lanes, self._exchange, wait, forced, starting).run()
        self._replay()
        return caught_up

    def _replay(self) -> bool:
        moved = bool(self.seat.backlog)
        while self.seat.backlog:
            self._apply(self.seat.backlog.popleft())
        return moved

    def _apply(self, update: Update) -> None:
        seat = self.seat
        assert update.parent.head == seat.replica.history.head
        if update.flats is None and not seat.site.sharded:
            update.flats = seat.method.scratches[seat.method.fragment(update.parent)].flats
        seat.site.everywhere("apply", update)

    def _verify(self, usable: bool) -> bool:
        """Account for what the script did to the weights. Returns whether the batch still holds."""
        seat, site = self.seat, self.seat.site
        prints, edits, heads, probes = zip(*site.everywhere("compare_weights"), strict=True)
        if usable and not site.sharded and not all(_alike(probes[0], p) for p in probes[1:]):
            raise ConfigError(
                "the ranks of process_group act as one peer, but their gradients differ. Wrap the "
                "model in DistributedDataParallel, and do not call step() under no_sync(); or give "
                "each rank a process group that holds only itself."
            )
        if site.sharded and len(set(heads)) > 1:
            raise ConfigError("the ranks have loaded different checkpoints: load one on all ranks")
        shards = site.shard[1]
        edited = any(edits[:shards])
        history = seat.replica.history
        if edited:
            history = history.edited(digest(*prints[:shards]))
        site.everywhere("relabel", history, edited)
        if edited:
            seat.rewind()
        if site.sharded or len(set(zip(prints, heads, strict=True))) == 1:
            return True
        site.everywhere("copy_state", checkpoint.save(seat.method, site.shard))
        return False

    def _count_loss(self, lost: bool) -> None:
        self._lost = self._lost + 1 if lost else 0
        if self._lost == _LOSSES_TO_WARN:
            logger.warning(
                "'%s': the run took a global step during each of this peer's last %d batches, so "
                "none of them counted. Use smaller batches here, or a larger target_batch_size.",
                *(self.seat.options.run_id, self._lost),
            )

    def _wait(self, timeout: float | None) -> Wait:
        return Wait(self.seat, timeout, foreground=True)

    @contextlib.contextmanager
    def turn(self, measure: bool = False, collective: bool = True) -> Iterator[None]:
        """Keep the deputy out, and tell the others afterwards where this peer stands."""
        seat, deputy = self.seat, self._deputy
        deputy.yielding = True
        try:
            while not seat.turn.acquire(timeout=0.25):
                seat.require_open()
                if collective:
                    seat.site.pulse()
        finally:
            deputy.yielding = False
        phase = Phase.TRAINING
        try:
            seat.require_open()
            failure, deputy.failure = deputy.failure, None
            if failure is not None:
                raise failure
            yield
        except (NonFiniteError, SchemaMismatchError, NoDonorError):
            phase = Phase.OUT
            raise
        finally:
            if measure:
                seat.pace.batch_began()
            handed_over, self._handed_over = self._handed_over, False
            if not handed_over:
                self._leave_turn(phase)

    def _leave_turn(self, phase: Phase) -> None:
        seat = self.seat
        try:
            if not seat.backlog or seat.backlog[0].parent.head != seat.replica.history.head:
                seat.rewind()  # an interrupt has come between a commit and its application
            if not seat.closed:
                seat.announce(phase)
        finally:
            seat.turn.release()
        if not seat.closed and seat.summoned(seat.others()):
            seat.nudge.set()

    def close(self) -> None:
        seat = self.seat
        seat.closed = True
        with contextlib.ExitStack() as stack:
            for close in (seat.status.close, self._herald.close, self._deputy.close):
                stack.callback(close)
            seat.board.close()

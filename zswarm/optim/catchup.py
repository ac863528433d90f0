"""How a peer gets onto the run's chain.

It takes the best chain's head first, and joins that chain's rounds with weight 0 while it
downloads a state. The results that the state lacks are then replayed. So the run need not stop,
and donors keep nothing for a joiner.
"""

from __future__ import annotations

import dataclasses
import logging
import random

from zswarm.errors import NoDonorError, NoGroupError, ZswarmError, ZswarmTimeout
from zswarm.optim import standing
from zswarm.optim.exchange import Exchange, UnsettledDonor
from zswarm.optim.history import History
from zswarm.optim.lanes import Lanes
from zswarm.optim.meeting import Meeting
from zswarm.optim.seat import Seat, Wait
from zswarm.optim.standing import Phase, Standings

logger = logging.getLogger("zswarm.optim")

_RETRY_AFTER = 0.5
_MAX_DONORS = 4


class CatchUp:
    """One go at it, by the thread that trains.

    Args:
        forced: Load even if this peer's chain is the best.
        starting: Give up on donors that have yet to call step(), rather than wait for them.
    """

    def __init__(
        self,
        seat: Seat,
        lanes: Lanes,
        exchange: Exchange,
        wait: Wait,
        forced: bool = False,
        starting: bool = False,
    ) -> None:
        self._seat, self._lanes, self._exchange, self._wait = seat, lanes, exchange, wait
        self._forced, self._starting = forced, starting
        self._asked: dict[str, str] = {}  # the donors, and the heads that they offered
        self._unsettled: dict[str, str] = {}  # each donor's head when it was found so
        self._trouble = ""
        self._retry_at = 0.0

    def run(self) -> bool:
        """Returns whether a state was installed. The backlog then holds what it lacks."""
        seat, installed = self._seat, False
        seat.site.shardwise("discard")
        try:
            while not installed:
                seat.rewind()
                others = seat.others()
                best = standing.best_chain(others)
                if best is None or not (self._forced or best.rank > seat.tip.rank):
                    return False
                if self._starting and self._unsettled and not self._donors({best.head}, others):
                    return False
                if self._wait.expired:
                    raise self._failure()
                installed = self._follow(best)
                if not installed:
                    seat.site.shardwise("abandon")
            return True
        except ZswarmError:
            if not seat.closed:
                seat.site.shardwise("abandon")
            raise
        finally:
            if not installed:
                self._exchange.abandon()
                seat.rewind()

    def _follow(self, start: History) -> bool:
        """Returns False if the thread of rounds from `start` breaks."""
        seat, wait = self._seat, self._wait
        seat.tip = start
        heads = {start.head}
        seat.announce(Phase.FOLLOWING)
        while True:
            others = seat.others()
            download = self._exchange.download
            if download is not None and download.done():
                return self._install(heads)
            best = standing.best_chain(others)
            if best is None or best.rank > seat.tip.rank or best.rank < start.rank:
                return False
            if download is None:
                self._require_a_sharer(others)
                if wait.expired:
                    raise self._failure()
                if wait.seconds >= self._retry_at and (donors := self._donors(heads, others)):
                    self._fetch(donors, others)
            if seat.room > 0 and standing.callers(seat.tip, others) and self._attend():
                heads.add(seat.tip.head)
            else:
                wait.pause("loading", self._explain)

    def _attend(self) -> bool:
        seat = self._seat
        own = seat.method.stage(seat.tip, current=False, lasting=True)
        try:
            update = Meeting(seat, self._lanes, self._wait, own, calling=False).attend(keep=True)
        except NoGroupError as error:
            self._trouble = str(error)
            return False
        if update is not None:
            seat.backlog.append(update)
            seat.announce(Phase.FOLLOWING)
        return update is not None

    def _donors(self, heads: set[str], others: Standings) -> set[str]:
        return {
            peer
            for peer in standing.donors(heads, others)
            if self._unsettled.get(peer) != others[peer].applied
        }

    def _fetch(self, donors: set[str], others: Standings) -> None:
        seat = self._seat
        # Each donor stops training to copy its state. The script's own generator stays untouched.
        donors = set(random.Random().sample(sorted(donors), min(len(donors), _MAX_DONORS)))
        self._asked = {peer: others[peer].applied for peer in donors}
        ranks = [others[peer].shards or (peer,) for peer in donors]
        ranks = [peers for peers in ranks if len(peers) == seat.site.shard[1]]
        seat.site.shardwise("fetch", ranks, self._wait.left)
        assert self._exchange.download is not None
        self._exchange.download.add_done_callback(lambda _: seat.news.set())

    def _install(self, heads: set[str]) -> bool:
        seat = self._seat
        found = seat.site.shardwise("inspect")
        for error in found:
            if isinstance(error, ZswarmError):
                self._note(error)
                return False
        history: History = found[0]
        if any(other != history for other in found):
            return False
        if history.head in heads:
            while seat.backlog and seat.backlog[0].parent.head != history.head:
                seat.backlog.popleft()
        elif history.rank > seat.tip.rank:
            seat.backlog.clear()
            seat.tip = history
        else:
            self._note(NoDonorError("it gave the state of another chain"))
            return False
        assert self._exchange.download is not None
        loaded = self._exchange.download.result()
        state = None if seat.site.sharded else loaded.metadata
        receipt = dataclasses.replace(loaded, metadata={"local_epoch": history.step})
        seat.site.everywhere("install", state, history, receipt)
        logger.info(
            "'%s' loaded step %d from %s, and replays %d rounds",
            *(seat.options.run_id, history.step, seat.labels(loaded.donors), len(seat.backlog)),
        )
        return True

    def _note(self, error: ZswarmError) -> None:
        if isinstance(error, ZswarmTimeout):
            raise error
        self._trouble = str(error)
        self._retry_at = self._wait.seconds + _RETRY_AFTER
        download = self._exchange.download
        if isinstance(error, UnsettledDonor) and download and not download.exception():
            for peer in self._asked.keys() & download.result().donors:
                self._unsettled[peer] = self._asked[peer]
            self._retry_at = 0.0

    def _require_a_sharer(self, others: Standings) -> None:
        """Peers that share and are on a lesser chain cannot get onto this one either."""
        tip = self._seat.tip
        owners = {
            name: peer
            for name, peer in others.items()
            if peer.phase is not Phase.FOLLOWING and peer.tip.rank[:2] >= tip.rank[:2]
        }
        lagging = any(
            peer.sharing and peer.tip.rounds == tip.rounds - 1 and peer.phase is not Phase.OUT
            for peer in others.values()
        )
        if owners and not lagging and not any(peer.sharing for peer in owners.values()):
            raise NoDonorError(
                f"the run '{self._seat.options.run_id}' is at step {tip.step} on "
                f"{self._seat.labels(owners)}, with allow_state_sharing off. "
                "Switch it on for one of them, or use another run_id."
            )

    def _explain(self) -> str:
        seat = self._seat
        if self._exchange.download is not None:
            return f"downloading step {seat.tip.step} from {seat.labels(self._asked)}"
        ahead = [name for name, peer in seat.others().items() if peer.tip.head == seat.tip.head]
        why = self._trouble or "it applies the latest rounds at its next step()"
        return f"{seat.labels(ahead) or 'a peer'} cannot give step {seat.tip.step} yet: {why}"

    def _failure(self) -> NoDonorError:
        why = self._explain() if self._seat.phase is Phase.FOLLOWING else "time ran out"
        if self._asked and not self._trouble:
            why = f"the run moved on before a download from {self._seat.labels(self._asked)} ended"
        return NoDonorError(
            f"could not catch up with the run '{self._seat.options.run_id}' in "
            f"{self._wait.seconds:.0f} s: {why}.\n"
            "The model is untouched. Try again, or raise timeout."
        )

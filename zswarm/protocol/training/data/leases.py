"""Shares the positions out among the peers, so that two rarely compute the same batch.

    free --> claimed --(a moment, in which a rival can show)--> reserved --> drawn --> counted
      ^                                                            ^           |
      |                                                            +-----------+ not finite
      +------------------------------------------------------------------------+ dropped, left out

Each peer publishes its `Leases`. Those of a peer that is dead, absent or catching up are free.
Where two overlap, both apply the same rules to the same records:

| this peer has | the other has | who keeps them |
|---|---|---|
| anything less than counted | counted | the other |
| claimed or reserved | drawn | the other, unless this peer knew that when it claimed |
| claimed | reserved | the other, unless this peer is idle and has claimed to take work over |
| claimed, or reserved | the same | the lower id |
| drawn, from the other's reserve | drawn | the other, which drew before it saw the claim |
| drawn | drawn | whoever counts them first |
| counted | counted | whoever has counted more; the other drops all its batches |

Records lag, so both may keep them. The ledger then voids the round, and by then the records agree.

Positions that a round has left out as too large are for other peers to try. This one claims them
again once a round has accepted it, or when nobody else wants them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec.structs import replace

from zswarm.protocol.training import roster
from zswarm.protocol.training.data import ledger, plans, ranges, sample_order
from zswarm.protocol.training.data.counted import CountedBatches
from zswarm.protocol.training.data.ranges import common, first, minus, pieces, size, union, union_of
from zswarm.protocol.training.data.retries import TRIES, Retries
from zswarm.protocol.training.events import DataWanted, ModelState
from zswarm.protocol.training.patience import BatchTimer
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import (
    MAX_LEASE_RANGES,
    DataPlan,
    DataReport,
    History,
    Leases,
    PeerProgress,
    Ranges,
)

LEASE_SECONDS = 1.0  # of this peer's work in one claim

# A claim is used once a rival's answer could have come. The quickest round so far bounds that time.
_MIN_CLAIM_SECONDS, _MAX_CLAIM_SECONDS = 0.03, 0.5
_MAX_BACK_OFF = 4.0  # seconds before another try to take over
_DRAW_SECONDS = 0.1  # of work in one draw, at most, unless one step takes longer
_CLAIM_PIECES = 16
_SKIP_PIECES = MAX_LEASE_RANGES // 4
_COUNTED_PIECES = MAX_LEASE_RANGES - _SKIP_PIECES
_SHOWN = 16  # indices of a skipped batch


class RunView(Protocol):
    """What the leases use of `RunState`, which describes each member."""

    me: str
    run_id: str
    now: float
    tip: History
    model: ModelState
    timer: BatchTimer
    others: dict[str, PeerProgress]

    def willing_peers(self) -> Peers: ...
    def due(self, at: float) -> bool: ...
    def log(self, level: Literal["info", "warning"], text: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Staged:
    """What a round in preparation holds of this peer's batches. `newest` is None for none."""

    fragment: int
    newest: int | None
    skipped: Ranges
    report: DataReport | None


class DataLeases:
    """This peer's positions. Without a loader it has no `plan`, and only mirrors the batches."""

    def __init__(self, run: RunView, fragments: int) -> None:
        self._run = run
        self.plan: DataPlan | None = None
        self.counted = CountedBatches(fragments)
        self.claimed: Ranges = ()
        self.reserved: Ranges = ()
        self.drawn: Ranges = ()
        self._skipped: Ranges = ()  # they go into the ledger with the next round
        self._retries = Retries()
        self._left_out: Ranges = ()  # since a round last accepted this peer's batches
        self._claim_ripe_at = math.inf
        self._claim_seconds = _MIN_CLAIM_SECONDS
        self._quickest_round = _MAX_CLAIM_SECONDS
        self._takes_over = False
        self._back_off = 0.0
        self._contested = True  # others may be claiming the lowest free positions right now
        # What each other peer held when this one took it over: leased, and drawn.
        self._overruled: dict[str, tuple[Ranges, Ranges]] = {}
        self._unchanged: tuple[object, float] = None, 0.0  # the others' leases, and since when
        # As of the last review
        self._reviewed: tuple[object, object] = None, None
        self._peers: dict[str, Leases] = {}
        self._uncounted: Ranges = ()  # what neither the ledger nor another peer has counted

    @property
    def has_begun(self) -> bool:
        """Whether `plan` is the run's, as far as this peer knows."""
        holds = self.reserved or self.drawn or self.counted.positions or self._run.tip.ledger
        return bool(holds) and self._fits_the_ledger()

    def record(self) -> Leases | None:
        if self.plan is None:
            return None
        sets = self.claimed, self.reserved, self.drawn, self._offered()
        claimed, reserved, drawn, counted = (each[: 2 * MAX_LEASE_RANGES] for each in sets)
        return Leases(
            self.plan, claimed, reserved, drawn, counted, self._takes_over and bool(claimed)
        )

    def news(self) -> tuple[object, object]:
        """What the others must learn at once, and what may wait for a moment."""
        last = () if self.reserved else self.counted.positions
        return (self.plan, self.claimed, self.counted.spoiled, last), (self.reserved, self.drawn)

    def _offered(self) -> Ranges:
        return union(() if self.counted.spoiled else self.counted.positions, self._skipped)

    # The loader

    def set_plan(self, plan: DataPlan) -> None:
        """A new loader has none of the batches that an earlier one drew."""
        if plan != self.plan:
            self.counted.spoiled |= bool(self.counted.positions)
            self.plan, self._skipped, self._retries = plan, (), Retries()
            self._left_out = ()
        self.give_up()

    def give_up(self) -> None:
        """Forget the leases, which the others do not honour while this peer is out of the run."""
        self.claimed = self.reserved = self.drawn = ()
        self._contested, self._reviewed = True, (None, None)

    def draw(self, wanted: DataWanted) -> Ranges:
        """The positions for whole steps, or for a short one, or none if there are too few."""
        available, pace = self._available(wanted), self._run.timer.pace
        plenty = size(available) // (2 * wanted.size)
        steps = min(wanted.most_steps, plenty, int(_DRAW_SECONDS / pace) if pace else 1)
        count = min(size(available), max(steps, 1) * wanted.size)
        # Each batch gets as many. Fewer positions than batches go into every one of them.
        even = count - count % wanted.batches or min(count, wanted.batch_size)
        drawn = first(available, even)
        self.reserved, self.drawn = minus(self.reserved, drawn), union(self.drawn, drawn)
        return drawn

    def can_draw(self, wanted: DataWanted) -> bool:
        return bool(self._available(wanted))

    def release(self, positions: Ranges) -> None:
        self.drawn = minus(self.drawn, positions)

    def not_finite(self, positions: Ranges) -> None:
        """A drawn batch has given no usable gradient."""
        positions = common(positions, self.drawn)
        self.release(positions)
        self._retry(positions)

    def _retry(self, positions: Ranges) -> None:
        if positions and self.plan is not None:
            positions = self._count_try(self.plan, positions, "no finite gradient")
            self.reserved, self._reviewed = union(self.reserved, positions), (None, None)

    def _count_try(self, plan: DataPlan, positions: Ranges, gave: str) -> Ranges:
        """Skip those that have used up their tries, and return the others."""
        hopeless = self._retries.failed(positions)
        if hopeless and pieces(skipped := union(self._skipped, hopeless)) <= _SKIP_PIECES:
            self._skipped, positions = skipped, minus(positions, hopeless)
            shown = sorted(sample_order.indices(plan, first(hopeless, _SHOWN)))
            self._run.log(
                "warning",
                f"'{self._run.run_id}' skips a batch of {size(hopeless)} samples, which gave "
                f"{gave} in {TRIES} tries. Look at the dataset's items "
                f"{', '.join(map(str, shown))}{' and more' * (size(hopeless) > _SHOWN)}.",
            )
        return positions

    # Claims

    def _available(self, wanted: DataWanted) -> Ranges:
        if not self._fits_the_ledger():
            return ()
        self.review()
        self._claim_ahead(wanted)
        rested = minus(self.reserved, self._retries.resting)
        if size(rested) >= wanted.size:
            return rested[: 4 * _CLAIM_PIECES]
        return self.reserved[: 4 * _CLAIM_PIECES] if wanted.short and not self.claimed else ()

    def _claim_ahead(self, wanted: DataWanted) -> None:
        """Claim before the reserve is used up, so that the wait for rivals costs no time."""
        assert self.plan is not None
        run, step = self._run, wanted.size
        if self.claimed or pieces(self.reserved) > _CLAIM_PIECES:
            return
        rate = step / run.timer.pace if run.timer.pace else 0.0
        peers = len(run.others) + 1
        # Long leases keep a round's report short. Short ones keep the epochs apart.
        goal = max(
            min(rate * LEASE_SECONDS, self.plan.length / peers), size(self.counted.positions)
        )
        goal = max(goal, (wanted.ahead + 2) * step)
        if size(minus(self.reserved, self._retries.resting)) >= goal:
            return
        leased = (union(p.claimed, p.reserved, p.drawn) for p in self._peers.values())
        own = self.reserved, self.drawn, self.counted.positions, self._skipped
        free = minus(self._uncounted, union(*own, *leased, self._left_out))
        # Near the end everybody leaves some for the others.
        share = max(size(free) / (2 * peers), 2 * rate * self._claim_seconds)
        count = max(int(min(goal, share)) // step, 1) * step
        if self._contested:
            before_us = sum(name < run.me for name in roster.trainers(run.willing_peers()))
            free = ranges.after(free, before_us * count) or free
        if not (self.reserved or self.drawn):
            self._overruled = {}
        self._claim(first(free, count), takes_over=False)

    def take_over(self, wanted: DataWanted, patience: float) -> None:
        """With nothing free, claim half of a peer's reserve, or the batches of one that is late."""
        run = self._run
        if self.claimed or self.reserved or not self._fits_the_ledger():
            return
        peers, uncounted = self._peers, minus(self._uncounted, self.counted.positions)
        uncounted = minus(uncounted, union(self._skipped, self.drawn))
        if self._left_out:
            held = (union(p.claimed, p.reserved, p.drawn) for p in peers.values())
            uncounted = minus(uncounted, common(self._left_out, union_of(held)))
        reserves = (common(peer.reserved, uncounted) for peer in peers.values())
        if largest := max(reserves, key=size, default=()):
            taken = ranges.after(largest, size(largest) // wanted.size // 2 * wanted.size)
        else:
            if self._unchanged[0] != peers:
                self._unchanged = peers, run.now
            if not uncounted or not run.due(self._unchanged[1] + max(patience, self._back_off)):
                return
            taken = uncounted
        self._unchanged = None, 0.0
        self._overruled = {
            name: (common(union(peer.claimed, peer.reserved), taken), common(peer.drawn, taken))
            for name, peer in peers.items()
        }
        self._claim(taken, takes_over=True)

    def _claim(self, positions: Ranges, takes_over: bool) -> None:
        if positions:
            self._takes_over = takes_over
            self.claimed, self._contested = positions[: 2 * _CLAIM_PIECES], False
            alone = not roster.trainers(self._run.willing_peers())
            self._claim_ripe_at = self._run.now + (0 if alone else self._claim_seconds)
            self.advance()

    def advance(self) -> None:
        """After each event."""
        if self.claimed and self._run.due(self._claim_ripe_at):
            self.review()
            self.claimed, self.reserved = (), union(self.reserved, self.claimed)

    # The others

    def review(self) -> None:
        """Give up what the ledger or another peer has a better right to."""
        run = self._run
        if self.plan is None or (self._reviewed[0] is run.tip and self._reviewed[1] is run.others):
            return
        self._reviewed = run.tip, run.others
        unused = ledger.remaining(run.tip.ledger, self.plan)
        self._retries.forget(run.tip.ledger.done if run.tip.ledger else ())
        self._left_out = common(self._left_out, unused)
        self._peers = peers = self._leases_in_force()
        self._uncounted = minus(unused, union_of(peer.counted for peer in peers.values()))
        own = union(self.claimed, self.reserved, self.drawn, self.counted.positions, self._skipped)
        leased = (each for p in peers.values() for each in (p.claimed, p.reserved, p.drawn))
        if minus(own, self._uncounted) or any(minus(own, each) != own for each in leased):
            self._yield_overlaps(unused)

    def _yield_overlaps(self, unused: Ranges) -> None:
        run, peers, own = self._run, self._peers, self.counted.positions
        rank = size(self._offered()), run.me
        stronger = (p.counted for name, p in peers.items() if (size(p.counted), name) > rank)
        may_count = minus(unused, union_of(stronger))
        self.counted.spoiled |= bool(minus(own, may_count))
        self._skipped = common(self._skipped, may_count)
        claimed, reserved, self.drawn = (
            common(each, self._uncounted) for each in (self.claimed, self.reserved, self.drawn)
        )
        for name, peer in peers.items():
            leased, drawn = self._overruled.get(name, ((), ()))
            in_use, their_claim = minus(peer.drawn, drawn), minus(peer.claimed, leased)
            self.drawn = minus(self.drawn, common(in_use, leased))
            their_reserve, lower_id = minus(peer.reserved, leased), name < run.me
            claimed = minus(claimed, union(in_use, their_reserve, their_claim if lower_id else ()))
            taken_over = their_claim if peer.takes_over else ()
            reserved = minus(reserved, union(in_use, taken_over, their_reserve if lower_id else ()))
        self._contested |= claimed != self.claimed
        if self._takes_over and self.claimed and not claimed:
            # The rival may have yielded to this claim too. In step, both would do so for ever.
            self._back_off = min(2 * self._back_off or self._claim_seconds, _MAX_BACK_OFF)
        self.claimed, self.reserved = claimed, reserved

    def _leases_in_force(self) -> dict[str, Leases]:
        others, found = self._run.willing_peers(), {}
        for name in roster.trainers(others):
            leases = others[name].leases
            if leases is None or leases.plan != self.plan:
                continue
            if others[name].tip.head != self._run.tip.head:  # its record lags, so this may be gone
                leases = replace(leases, drawn=union(leases.drawn, leases.counted), counted=())
            found[name] = leases
        return found

    def _fits_the_ledger(self) -> bool:
        known = self._run.tip.ledger
        return self.plan is not None and (known is None or known.plan == self.plan)

    def rival(self) -> plans.Rival | None:
        """The plan that this peer's must yield to. It then gives up all that it holds."""
        run = self._run
        if self.plan is None or (run.tip.ledger is not None and self._fits_the_ledger()):
            return None
        own = self.record()
        assert own is not None
        rival = plans.find_rival(own, run.tip, run.willing_peers())
        if rival is not None:
            self.counted.spoiled |= bool(self.counted.positions)
            self._skipped = ()
            self.give_up()
        return rival

    # step() and rounds

    def admits(self, positions: Ranges) -> bool:
        """Whether a batch of these positions may be counted."""
        if not positions:
            return True
        self.review()
        if minus(positions, self.drawn):
            return False
        fits = pieces(union(self.counted.positions, positions)) <= _COUNTED_PIECES
        return fits and self._fits_the_ledger() and not self.counted.spoiled

    def add(self, samples: int, positions: Ranges) -> None:
        """The model has taken a batch. A record that came meanwhile may have spoiled it."""
        self.counted.add(samples, positions, self._run.model.history.step)
        if positions:
            if minus(positions, self.drawn):
                self._reviewed = None, None
            self.release(positions)
            self._retries.succeeded()

    def step_failed(self) -> None:
        """A local step has raised, and may be in the weights. Its samples will come again."""
        self.counted.spoiled |= self.plan is not None

    def follow(self, model: ModelState) -> None:
        """After each task, which may have found that a counted batch was not finite."""
        if model.bad_batches:
            for positions in self.counted.remove(model.bad_batches):
                self._retry(positions)

    def must_drop(self, level: bool) -> bool:
        """Whether this peer's batches must not count. `level`: the model has applied `tip`."""
        counted, run = self.counted, self._run
        if self.plan is None and run.tip.ledger is None:
            return counted.spoiled
        self.review()
        # A checkpoint may bring local steps whose positions nobody knows.
        unknown = level and counted.unsent != run.model.samples
        counted.spoiled |= unknown or (bool(counted.positions) and not self._fits_the_ledger())
        return counted.spoiled

    def round_is_due(self) -> bool:
        """Whether all that remains has been counted by somebody, or our report is getting full."""
        if not self._fits_the_ledger():
            return False
        self.review()
        if pieces(self.counted.positions) > _COUNTED_PIECES // 2:
            return True
        return not (self.reserved or self.drawn or minus(self._uncounted, self._offered()))

    def stage(self, fragment: int, contributes: bool) -> Staged:
        """Describe what has just been put in the round buffer."""
        counted, partial = self.counted.contribution(fragment) if contributes else ((), ())
        newest = self.counted.newest if contributes else None
        if self.plan is None or not self._fits_the_ledger():
            return Staged(fragment, newest, (), None)
        flush, skipped = self.round_is_due(), self._skipped
        report = DataReport(self.plan, union(counted, skipped), partial, size(skipped), flush)
        return Staged(
            fragment, newest, skipped, report if report != DataReport(self.plan) else None
        )

    def may_send(self, staged: Staged) -> bool:
        """False once another peer has proved to have a better right to some of these positions."""
        if staged.report is None:
            return True
        spoiled = self.must_drop(level=False) and staged.newest is not None
        return not (spoiled or minus(staged.skipped, self._skipped))

    def note_round(self, seconds: float) -> None:
        """A round with other peers has taken this long."""
        self._quickest_round = min(self._quickest_round, seconds)
        self._claim_seconds = max(self._quickest_round, _MIN_CLAIM_SECONDS)

    def left_out(self, staged: Staged) -> Staged:
        """A round has left these batches out. Returns what it has taken of this peer: nothing."""
        self.counted.spoiled = True  # later local steps build on them
        if (report := staged.report) is not None and report.plan == self.plan:
            positions = minus(union(report.counted, report.partial), staged.skipped)
            positions = self._count_try(report.plan, positions, "far too large a gradient")
            self._left_out, self._reviewed = union(self._left_out, positions), (None, None)
        return Staged(staged.fragment, None, (), None)

    def committed(self, staged: Staged, decided: DataReport | None) -> None:
        self._skipped, self._back_off = minus(self._skipped, staged.skipped), 0.0
        if staged.newest is not None:
            self.counted.mark_sent(staged.fragment, staged.newest)
            self._left_out = ()
        elif decided is not None and decided.flush and self.counted.unsent[staged.fragment]:
            self.counted.spoiled = True  # or the end would wait for batches that we cannot send

"""Decides whether the waiting seekers make a group, and if not, why not."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from zswarm.wire import limits
from zswarm.wire.member import Mode
from zswarm.wire.rounds import GroupRequest

READY = "ready"
NO_REDUCER = "nobody can reduce, as all are clients"
OPENING_LINKS = "clients are opening direct links"
# Peers that arrive together stay together, even if matchmaking_time was over before they came.
_LINGER_SECONDS = 0.25


@dataclass(slots=True)
class WaitingSeeker:
    peer: str
    ticket: int
    request: GroupRequest
    mode: Mode
    arrived: float
    patient_until: float  # the end of its matchmaking_time
    refreshed: float  # when its last `Join` came
    mixing_until: float = 0.0  # until when a full group may wait for a better mix of peers


@dataclass(slots=True)
class GroupDecision:
    """A group in rank order, or else the reason why there is none."""

    group: list[WaitingSeeker] = field(default_factory=list)
    early: bool = False  # it closes early, which is right only if we know every averager
    reason: str = ""
    review_at: float = math.inf  # when the mere passing of time may change this decision
    shunned: list[str] = field(default_factory=list)  # left out to keep peers apart
    gave_up: bool = False  # it goes on without the peers that are missing


def decide(
    party: Sequence[WaitingSeeker],
    missing: Sequence[str],
    missing_helpers: Sequence[str],
    is_coming: Callable[[str], bool],
    now: float,
    lines: Mapping[str, Sequence[str]],
) -> GroupDecision:
    """Decide on one party: a full group, a smaller one if waiting is over, or none yet.

    Args:
        party: Seekers with one schema and key, in order of arrival. Not all are helpers.
        missing: Live averagers that could join, and are not seeking.
        missing_helpers: The same for helpers.
        is_coming: Whether a missing peer is likely to ask for this round.
        now: The host's `Context.now`.
        lines: Each peer's line of the grid, if the averagers fill one. Otherwise empty.
    """
    regular = [seeker for seeker in party if not seeker.request.helper]
    needed = min(len(regular), max(max(s.request.minimum for s in regular), 1))
    deadline = max(
        min(seeker.patient_until for seeker in regular),
        min(regular[needed - 1].arrived + _LINGER_SECONDS, regular[needed - 1].patient_until),
    )
    expired = now >= deadline - 1e-6
    review_at = math.inf if expired else deadline

    kept, shunned = _without_conflicts(party)
    if shunned and expired and _shortfall(_satisfied(kept)):
        kept, shunned = list(party), []  # one more try with them is better than no group
    regular = [seeker for seeker in kept if not seeker.request.helper]
    helpers = [seeker for seeker in kept if seeker.request.helper]
    target = min((s.request.target or limits.MAX_GROUP for s in regular), default=1)
    # A seeker whose minimum is above the smallest target cannot share a group with the seeker of
    # that target, so the two kinds are decided on apart.
    fitting = [s for s in regular if max(s.request.minimum, s.request.min_contributors) <= target]
    if 0 < len(fitting) < len(regular):
        demanding = {s.peer for s in regular} - {s.peer for s in fitting}
        decisions = [
            decide(side, missing, missing_helpers, is_coming, now, {})
            for side in (
                [s for s in kept if s.peer not in demanding],
                [s for s in kept if s.peer in demanding or s.request.helper],
            )
        ]
        return min(decisions, key=lambda decision: (not decision.group, decision.review_at))

    if len(regular) >= target and not (shunned and missing and not expired):
        mixing_until = min(min(seeker.mixing_until for seeker in regular), deadline)
        patient = now < mixing_until - 1e-6
        mix = patient and any(is_coming(peer) for peer in missing)
        groups = math.ceil((len(regular) + len(missing)) / target)
        full = line = _complete_line(regular, lines) if lines else []
        # A line is waited for just as long as any other good mix.
        if not line and not (lines and mix):
            full = _pick(regular, target, math.ceil(target / groups), strict=mix)
        if len(full) < target:
            reason = "waiting for peers of other groups, so that the groups mix"
            return GroupDecision(reason=reason, review_at=mixing_until, shunned=shunned)
        full = _with_reducer(full, kept)
        if not _shortfall(full):
            return GroupDecision(_within_limits(full), gave_up=not (patient or line))

    group = _satisfied(regular[:target] + helpers[: max(target - len(regular), 0)])
    group = _with_reducer(group, kept) if group else group
    if reason := _shortfall(group or kept or party, alone=not missing):
        return GroupDecision(reason=reason, review_at=review_at, shunned=shunned)
    if not group:
        reason = "the peers that are ready failed each other in an earlier round"
        return GroupDecision(reason=reason, review_at=review_at, shunned=shunned)
    if expired:
        return GroupDecision(_within_limits(group), gave_up=True)
    if not missing and (not missing_helpers or len(group) >= target):
        early = len(group) < target
        return GroupDecision(_within_limits(group), early=early, review_at=review_at)
    absent = len(missing) + len(missing_helpers)
    reason = f"{len(group)} ready, waiting for {absent} more until matchmaking_time has passed"
    return GroupDecision(reason=reason, review_at=review_at, shunned=shunned)


def _shortfall(group: Sequence[WaitingSeeker], alone: bool = True) -> str:
    """Why these seekers are no group, or an empty string. `alone`: nobody else is expected."""
    requests = [seeker.request for seeker in group if not seeker.request.helper]
    if not requests:
        return "only helpers are ready"
    contributors = sum(not request.auxiliary for request in requests)
    if len(requests) < len(group) and not contributors:
        return "no contributor is ready"
    if (needed := max(request.minimum for request in requests)) > len(group):
        return f"{needed} peers needed, {len(group)} ready"
    if (needed := max(request.min_contributors for request in requests)) > contributors:
        return f"{needed} contributors needed, {contributors} ready"
    if not may_reduce(group) and (len(group) > 1 or not alone):
        return NO_REDUCER
    return ""


def may_reduce(group: Sequence[WaitingSeeker]) -> list[WaitingSeeker]:
    """The listeners, and the clients that are willing and that all the others can reach."""
    paths = {seeker.peer: seeker.request.paths for seeker in group if seeker.request.paths}
    unable: set[str] = set()
    if any(path.unreachable for path in paths.values()):
        inside = {seeker.peer for seeker in group}
        for peer, path in paths.items():
            if broken := inside.intersection(path.unreachable):
                unable |= {peer, *broken}
    return [
        seeker
        for seeker in group
        if seeker.mode is not Mode.CLIENT or (seeker.peer in paths and seeker.peer not in unable)
    ]


def links_awaited_until(group: Sequence[WaitingSeeker]) -> float:
    """Until when to wait for a direct link between two members. -inf if none is under way."""
    punching = {peer for s in group if s.request.paths for peer in s.request.paths.punching}
    if not any(seeker.peer in punching for seeker in group):
        return -math.inf
    return min(min(s.patient_until, s.arrived + s.request.link_patience) for s in group)


def _satisfied(seekers: Sequence[WaitingSeeker]) -> list[WaitingSeeker]:
    """Those who accept a group of this size. One who asks for more does not hold up the rest."""
    group = list(seekers)
    while True:
        contributors = sum(not seeker.request.auxiliary for seeker in group)
        content = [
            seeker
            for seeker in group
            if (contributors > 0 if seeker.request.helper else seeker.request.minimum <= len(group))
            and seeker.request.min_contributors <= contributors
        ]
        if len(content) == len(group):
            return group
        group = content


def _without_conflicts(party: Sequence[WaitingSeeker]) -> tuple[list[WaitingSeeker], list[str]]:
    shunned = left_out(party)
    return [seeker for seeker in party if seeker.peer not in shunned], shunned


def left_out(party: Sequence[WaitingSeeker], absent: Sequence[str] = ()) -> list[str]:
    """Whom to leave out so that nobody shares a group with a peer that it avoids.

    The peer in the most conflicts goes first. `absent` peers count as if they had joined the party.
    """
    if not any(seeker.request.avoid for seeker in party):
        return []
    kept = dict.fromkeys(absent, ()) | {seeker.peer: seeker.request.avoid for seeker in party}
    shunned: list[str] = []
    while complaints := {
        (peer, other)
        for peer, avoided in kept.items()
        for other in avoided
        if other in kept and other != peer
    }:
        conflicts = Counter(p for pair in {frozenset(pair) for pair in complaints} for p in pair)
        accused = Counter(other for _, other in complaints)
        shunned.append(max(conflicts, key=lambda peer: (conflicts[peer], accused[peer], peer)))
        del kept[shunned[-1]]
    return shunned


def _complete_line(
    seekers: Sequence[WaitingSeeker], lines: Mapping[str, Sequence[str]]
) -> list[WaitingSeeker]:
    """The first line whose peers all ask for the same round, or none."""
    by_peer = {seeker.peer: seeker for seeker in seekers}
    for seeker in seekers:
        line = [by_peer[peer] for peer in lines[seeker.peer] if peer in by_peer]
        if len(line) == len(lines[seeker.peer]) and len({s.request.rounds for s in line}) == 1:
            return line
    return []


def _pick(
    seekers: Sequence[WaitingSeeker], size: int, quota: int, strict: bool
) -> list[WaitingSeeker]:
    """Pick a group that mixes well, as in Moshpit SGD.

    Its peers have all had the same number of rounds, and at most `quota` come from any one earlier
    group. If there is no such group, return none if `strict`, and otherwise the nearest to it, with
    the peers that have had the fewest rounds first.
    """
    taken: Counter[str] = Counter()
    waves: dict[int, list[WaitingSeeker]] = {}
    spare: list[WaitingSeeker] = []
    for seeker in sorted(seekers, key=lambda seeker: seeker.request.rounds):
        last = seeker.request.last_round
        taken[last] += 1
        fresh = not last or taken[last] <= quota
        (waves.setdefault(seeker.request.rounds, []) if fresh else spare).append(seeker)
    for wave in waves.values():
        if len(wave) >= size:
            return wave[:size]
    return [] if strict else [*itertools.chain(*waves.values()), *spare][:size]


def _with_reducer(
    group: list[WaitingSeeker], everyone: Sequence[WaitingSeeker]
) -> list[WaitingSeeker]:
    """Give a group of clients a listener: add a helper, or else replace the last client.

    Without any listener, a group in which nobody may reduce takes a client that may.
    """
    if len(group) < 2 or any(seeker.mode is not Mode.CLIENT for seeker in group):
        return group
    listeners = [seeker for seeker in everyone if seeker.mode is not Mode.CLIENT]
    for seeker in listeners:
        if seeker.request.helper:
            return [*group[: limits.MAX_GROUP - 1], seeker]
    if listeners:
        return [*group[:-1], listeners[0]]
    if may_reduce(group):
        return group
    inside = {seeker.peer for seeker in group}
    changed = ([*group[:-1], s] for s in everyone if s.request.paths and s.peer not in inside)
    return next(filter(may_reduce, changed), group)


def _within_limits(group: list[WaitingSeeker]) -> list[WaitingSeeker]:
    """Sort a group into rank order, and trim it until its gathered values fit one message.

    Listeners come first, so that one of them leads. Then come the clients that may reduce, as
    all the others reach those. Otherwise the order is by id.
    """
    able = {seeker.peer for seeker in may_reduce(group)}
    members = sorted(group, key=lambda s: (s.mode is Mode.CLIENT, s.peer not in able, s.peer))
    while sum(len(seeker.request.gather) for seeker in members) > limits.MAX_GROUP_GATHER_BYTES:
        members.pop()
    return members

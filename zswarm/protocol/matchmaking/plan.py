"""Plans a group's round: each member's share of the reducing, the chunk size and the window."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from zswarm.protocol.matchmaking.grouping import WaitingSeeker
from zswarm.protocol.matchmaking.reducers import reducing_clients
from zswarm.protocol.round import norm_limit
from zswarm.wire import limits
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Begin, GroupMember, GroupRequest

_FAST = 125e6  # bytes a second; above this, measurements show CPU noise more than links
_NOISE = 1.7  # measured links within this factor of the best count as equal to it
_UNKNOWN = 12.5e6  # bytes a second, assumed until any member has a figure
_CHUNK_SECONDS = 0.02
_SMALLEST_CHUNK = 1 << 14
_LARGEST_CHUNK = 1 << 19
_BRIEF_SECONDS = 0.004  # a chunk that is sent sooner costs more overhead than it saves
_EARLY_CHUNKS = 4096  # of all members, that may reach one before its `Begin` does
_LAN_ROUND_TRIP = 0.008  # a first ping between busy peers takes a few milliseconds anywhere
_WINDOW_BYTES = 8 * limits.MIB
_CONTROL_BYTES = 32 * limits.KIB  # up to this, a round uses the control connection
# Beside clients that reduce, an auxiliary peer is often a meeting point on a thin link. Until it is
# measured it counts as so much slower than they are. Below the second factor it gets no share.
_UNTRIED_AUX, _SLOW_AUX = 0.25, 0.5


def shares(modes: Sequence[Mode], bandwidths: Sequence[float]) -> list[float]:
    """Split the reducing so that the slowest link is done soonest.

    With n contributors, a node with share f moves 1 + (n - 2) f payloads each way and an
    auxiliary peer n f. The shares that fit into a time t grow with t, so bisection finds the
    time at which they add up to one.
    """
    n = sum(mode is not Mode.AUX for mode in modes)
    best = max(bandwidths)
    speeds = [max(bandwidth / best, 1e-9) for bandwidth in bandwidths]

    def fitting(time: float) -> list[float]:
        return [
            max(0.0, (time * speed - 1) / (n - 2))
            if mode is Mode.NODE
            else (time * speed / n if mode is Mode.AUX else 0.0)
            for mode, speed in zip(modes, speeds, strict=True)
        ]

    reducers = {(m, s) for m, s in zip(modes, speeds, strict=True) if m is not Mode.CLIENT}
    if n == 0 or not reducers:
        return [0.0] * len(modes)
    if n <= 2 and Mode.NODE in modes:  # a node moves one payload whatever its share
        parts = [float(mode is Mode.NODE) for mode in modes]
    elif len(reducers) == 1:
        parts = [float(mode is not Mode.CLIENT) for mode in modes]
    else:
        low, high = 0.0, n / max(speed for _, speed in reducers)
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (middle, high) if sum(fitting(middle)) < 1 else (low, middle)
        parts = fitting(high)
    total = sum(parts)
    return [part / total for part in parts]


def bandwidths(group: Sequence[WaitingSeeker]) -> list[float]:
    """Each member's bandwidth for planning, in bytes a second.

    A declared figure stands. A measured one that is close to the best counts as equal to it, since
    the difference is noise. A member with no figure gets the median.
    """
    requests = [seeker.request for seeker in group]
    best = min(max((w.bandwidth for w in requests if not w.declared), default=0.0), _FAST)
    figures = [
        best if not w.declared and w.bandwidth and w.bandwidth * _NOISE >= best else w.bandwidth
        for w in requests
    ]
    known = [figure for figure in figures if figure > 0]
    usual = statistics.median(known) if known else _UNKNOWN
    return [max(figure or usual, 1000.0) for figure in figures]


def is_bulk(group: Sequence[WaitingSeeker]) -> bool:
    """Whether the round's data takes the bulk lane."""
    return any(max(s.request.wire_bytes, s.request.dense_bytes) > _CONTROL_BYTES for s in group)


def _share_out(group: Sequence[WaitingSeeker]) -> tuple[list[float], list[float]]:
    """Each member's share, and the bandwidths of those that will move data."""
    speeds, clients = bandwidths(group), reducing_clients(group, is_bulk(group))
    modes = [Mode.NODE if seeker.peer in clients else seeker.mode for seeker in group]
    active = dict(enumerate(speeds))
    if clients:
        usual = statistics.median(
            speed for speed, mode in zip(speeds, modes, strict=True) if mode is Mode.NODE
        )
        for rank, seeker in enumerate(group):
            if seeker.mode is Mode.AUX and not seeker.request.bandwidth:
                active[rank] = usual * _UNTRIED_AUX
            elif seeker.mode is Mode.AUX and speeds[rank] < usual * _SLOW_AUX:
                del active[rank]
    speeds = list(active.values())
    parts = dict(zip(active, shares([modes[rank] for rank in active], speeds), strict=True))
    return [parts.get(rank, 0.0) for rank in range(len(group))], speeds


def _on_unmeasured_lan(requests: Sequence[GroupRequest]) -> bool:
    """Before any round, short round trips are the only sign of fast links.

    It chooses only the size of chunks. Their deadlines still allow for a slow link.
    """
    trips = [request.round_trip for request in requests if request.round_trip]
    measured = any(request.bandwidth for request in requests)
    return not measured and bool(trips) and statistics.median_low(trips) < _LAN_ROUND_TRIP


def plan(prefix: str, round_id: str, group: Sequence[WaitingSeeker]) -> Begin:
    """The `Begin` for a group, which is in rank order."""
    requests = [seeker.request for seeker in group]
    parts, speeds = _share_out(group)
    elements = max(request.elements for request in requests)
    wire_bytes = max(request.wire_bytes for request in requests)
    dense_bytes = max(request.dense_bytes for request in requests)
    width = min(max(max(wire_bytes, dense_bytes) / max(elements, 1), 0.5), 4.0)
    narrow = [max(w.narrowest, 1000.0) for w in requests if 0 < w.narrowest < w.bandwidth]
    slowest, partners = min(speeds + narrow), max(len(group) - 1, 1)
    reducers = max(sum(part > 0 for part in parts), 1)

    # Where the CPU is the limit and not the links, few large chunks cost least.
    cpu_bound = min([w.bandwidth for w in requests] + narrow) >= 2 * _FAST and width == 4
    if cpu_bound:
        fitting = min(3 * _WINDOW_BYTES / partners / width, limits.MAX_CHUNK_ELEMENTS)
        if not all(request.in_place or request.auxiliary for request in requests):
            fitting /= 2  # the copies in flight take history too
    else:  # small enough to pipeline on the slowest link
        fitting = max(elements / (16 * reducers), slowest * _BRIEF_SECONDS / width)
        fitting = min(fitting, slowest * _CHUNK_SECONDS / width, _LARGEST_CHUNK)
        fitting = min(fitting, _WINDOW_BYTES / partners / width)
        if _on_unmeasured_lan(requests):
            fitting = _LARGEST_CHUNK
    fitting = min(fitting, elements / (4 * reducers))  # and to balance the shares
    chunk_elements = max(1 << round(math.log2(max(fitting, 1))), _SMALLEST_CHUNK)
    chunk_bytes = chunk_elements * width

    # A credit comes back after two trips, and TCP needs slack beyond that to grow.
    # Both ends report a long link, so one long trip among short ones was only a busy CPU.
    round_trip = sorted(request.round_trip for request in requests)[
        -2 if cpu_bound and group[1:] else -1
    ]
    in_flight = max(min(_WINDOW_BYTES, slowest), 4 * min(max(speeds), 10 * _FAST) * round_trip)
    in_flight = min(in_flight, limits.MAX_WINDOW_BYTES / 8)
    window = max(int(in_flight / partners / chunk_bytes), 2 if cpu_bound else 3)

    asked = {s.peer: (s.request.weight, s.request.norm) for s in group if not s.request.auxiliary}
    ratios = norm_limit.too_large(asked)
    weights = {peer: weight for peer, (weight, _) in asked.items() if peer not in ratios}
    begin = Begin(
        prefix=prefix,
        round=round_id,
        members=tuple(
            GroupMember(
                s.peer, s.ticket, s.mode, weights.get(s.peer, 0.0), part, ratios.get(s.peer, 0.0)
            )
            for s, part in zip(group, parts, strict=True)
        ),
        schema=max(request.schema for request in requests),
        chunk_elements=chunk_elements,
        window=min(window, 4096),
        chunk_seconds=min(
            min(chunk_bytes, max(wire_bytes, dense_bytes)) * partners / slowest, 600.0
        ),
        bulk=is_bulk(group),
        rounds=min(max(request.rounds for request in requests) + 1, 2**62),
    )
    senders = sum(member.weight > 0 for member in begin.members)
    # Each way, an all-gather brings the others' messages. Scatter-reduce moves about one message
    # and one dense result, however many there are.
    if dense_bytes and (senders - 1) * wire_bytes <= wire_bytes + dense_bytes:
        return _as_all_gather(begin, elements, wire_bytes, slowest, round_trip)
    return begin


def _as_all_gather(
    begin: Begin, elements: int, wire_bytes: int, slowest: float, round_trip: float
) -> Begin:
    """Sparse chunks are small, so they span many elements, and many may be in flight."""
    size = len(begin.members)
    chunk_bytes = max(wire_bytes * min(_LARGEST_CHUNK / max(elements, 1), 1.0), 1.0)
    in_flight = min(slowest * (1 + 4 * round_trip), _WINDOW_BYTES)
    window = min(int(in_flight / size / chunk_bytes), _EARLY_CHUNKS // size)
    # A hub sends every member's chunk to each of its clients.
    copies = size * (1 + sum(m.mode is Mode.CLIENT and not m.share for m in begin.members))
    return replace(
        begin,
        all_gather=True,
        chunk_elements=_LARGEST_CHUNK,
        window=min(max(window, 3), limits.MAX_WINDOW_BYTES // _LARGEST_CHUNK),
        chunk_seconds=min(chunk_bytes * copies / slowest, 600.0),
    )

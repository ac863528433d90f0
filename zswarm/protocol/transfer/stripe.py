"""Spreads a download over its donors, so that each gives as much as its speed allows."""

from __future__ import annotations

import math

from zswarm.protocol.machine import Context
from zswarm.protocol.transfer.candidates import Candidate
from zswarm.protocol.transfer.download import DonorRequests, Download
from zswarm.protocol.transfer.events import CopyChunks
from zswarm.wire.limits import MIB
from zswarm.wire.transfer import MAX_PULL_BYTES, Pull

RELAYED_BYTES = 16 * MIB  # in flight from all relayed donors together
BACKLOG_BYTES = 16 * MIB  # arrived and not yet verified; beyond it nothing more is asked for
_COPY_BATCH = 4  # chunks; two batches run at once
_TAIL_CHECK = 0.1


def pull_more(ctx: Context, download: Download, donors: list[Candidate]) -> None:
    """Ask each donor for as many chunks as its window has room for."""
    chunk_bytes = download.manifest.chunk_bytes
    all_requests = [(donor, donor.requests) for donor in donors if donor.requests is not None]
    relayed = [donor for donor in donors if _is_relayed(ctx, donor.peer)]
    for donor, requests in all_requests:
        if requests.asked and not requests.handle and ctx.due(_stall_at(ctx, requests)):
            _probe(ctx, download, donor, requests)
        if not requests.handle and len(download.storing) * chunk_bytes > BACKLOG_BYTES:
            continue
        limit = RELAYED_BYTES // len(relayed) if donor in relayed else MAX_PULL_BYTES
        window = min(requests.window, max(limit // chunk_bytes, 1))
        if requests.handle:
            room = _COPY_BATCH if len(requests.asked) <= _COPY_BATCH else 0
        else:
            room = window - len(requests.asked)
        indices = download.take(room)
        if not indices and not requests.asked and not requests.stalls and download.missing:
            indices = _take_over(ctx, download, requests, [other for _, other in all_requests])
        if indices:
            _ask(ctx, download, donor, requests, indices)


def _ask(
    ctx: Context, download: Download, donor: Candidate, requests: DonorRequests, indices: list[int]
) -> None:
    for index in indices:
        requests.ask(index, ctx.now)
    if requests.handle:
        for index in indices:
            download.begin_store(index, donor.peer, direct=True)
        ctx.emit(CopyChunks(download.id, requests.handle, tuple(indices)))
    else:
        pull = Pull(donor.ticket, tuple(indices), requests.pack, download.old_hashes(indices))
        ctx.send(donor.peer, pull)
        ctx.wake(_stall_at(ctx, requests))


def _is_relayed(ctx: Context, peer: str) -> bool:
    card = ctx.view.card(peer)
    both_clients = ctx.view.me.address is None and (card is None or card.address is None)
    return both_clients and peer not in ctx.view.direct


def _stall_at(ctx: Context, requests: DonorRequests) -> float:
    """When a donor's silence counts as a stall. The pause doubles with each stall in a row."""
    pause = max(ctx.peer_timeout / 4, 1.0)
    if requests.gap < math.inf:
        pause = max(pause, 4 * max(requests.gap, requests.latency))
    return requests.heard_at + pause * (2 << min(requests.stalls, 20)) - pause


def _probe(ctx: Context, download: Download, donor: Candidate, requests: DonorRequests) -> None:
    """Ask for one more chunk, to tell a slow link from one that has lost our requests."""
    requests.stalls += 1
    requests.window = 1
    if fresh := download.take(1):
        requests.probe = fresh[0]
        _ask(ctx, download, donor, requests, fresh)
    else:
        download.take_back(requests)


def _take_over(
    ctx: Context, download: Download, idle: DonorRequests, all_requests: list[DonorRequests]
) -> list[int]:
    """At the end, an idle donor is asked for a chunk that a much slower one still owes."""
    ctx.wake(ctx.now + _TAIL_CHECK)
    own = _TAIL_CHECK if idle.latency == math.inf else max(idle.latency, idle.gap)
    for slow in sorted(all_requests, key=lambda requests: requests.wait(ctx.now), reverse=True):
        if slow.wait(ctx.now) <= 2 * own + _TAIL_CHECK / 2:
            break
        # The slow donor stays charged for these, so that it is asked for nothing more.
        owed = [
            index
            for index in reversed(slow.asked)
            if index in download.missing
            and not any(
                index in requests.asked for requests in all_requests if requests is not slow
            )
        ]
        if owed:
            return owed[: min(idle.window, max(len(owed) // 2, 1), _COPY_BATCH)]
    return []

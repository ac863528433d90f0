"""Spreads a download over its donors, so that each gives as much as its speed allows."""

from __future__ import annotations

import math

from zswarm.protocol.machine import Context
from zswarm.protocol.transfer.candidates import Candidate
from zswarm.protocol.transfer.download import DonorRequests, Download
from zswarm.protocol.transfer.events import CopyChunks
from zswarm.wire.limits import MIB
from zswarm.wire.transfer import MAX_PULL_BYTES, Pull

RELAYED_BYTES = 16 * MIB  # on their way from all donors together that no direct link reaches
BACKLOG_BYTES = 16 * MIB  # arrived and not yet verified; beyond it nothing more is asked for
_COPY_BATCH = 4  # chunks; two batches run at once
_TAIL_CHECK = 0.1


def pull_more(ctx: Context, download: Download, donors: list[Candidate]) -> None:
    chunk_bytes = download.manifest.chunk_bytes
    feeds = [(donor, donor.feed) for donor in donors if donor.feed is not None]
    relayed = [donor for donor in donors if _is_relayed(ctx, donor.peer)]
    for donor, feed in feeds:
        if feed.asked and not feed.handle and ctx.due(_stall_at(ctx, feed)):
            _probe(ctx, download, donor, feed)
        if not feed.handle and len(download.storing) * chunk_bytes > BACKLOG_BYTES:
            continue
        limit = RELAYED_BYTES // len(relayed) if donor in relayed else MAX_PULL_BYTES
        window = min(feed.window, max(limit // chunk_bytes, 1))
        if feed.handle:
            room = _COPY_BATCH if len(feed.asked) <= _COPY_BATCH else 0
        else:
            room = window - len(feed.asked)
        indices = download.take(room)
        if not indices and not feed.asked and not feed.stalls and download.missing:
            indices = _take_over(ctx, download, feed, [other for _, other in feeds])
        if indices:
            _ask(ctx, download, donor, feed, indices)


def _ask(
    ctx: Context, download: Download, donor: Candidate, feed: DonorRequests, indices: list[int]
) -> None:
    for index in indices:
        feed.ask(index, ctx.now)
    if feed.handle:
        for index in indices:
            download.begin_store(index, donor.peer, direct=True)
        ctx.emit(CopyChunks(download.id, feed.handle, tuple(indices)))
    else:
        ctx.send(donor.peer, Pull(donor.ticket, tuple(indices), feed.pack))
        ctx.wake(_stall_at(ctx, feed))


def _is_relayed(ctx: Context, peer: str) -> bool:
    card = ctx.view.card(peer)
    return ctx.view.me.address is None and (card is None or card.address is None)


def _stall_at(ctx: Context, feed: DonorRequests) -> float:
    pause = max(ctx.peer_timeout / 4, 1.0)
    if feed.gap < math.inf:
        pause = max(pause, 4 * max(feed.gap, feed.latency))
    return feed.heard_at + pause * (2 << min(feed.stalls, 20)) - pause


def _probe(ctx: Context, download: Download, donor: Candidate, feed: DonorRequests) -> None:
    """The link is slow, or lost something without notice. One further chunk will tell which."""
    feed.stalls += 1
    feed.window = 1
    if fresh := download.take(1):
        feed.probe = fresh[0]
        _ask(ctx, download, donor, feed, fresh)
    else:
        download.take_back(feed)


def _take_over(
    ctx: Context, download: Download, idle: DonorRequests, feeds: list[DonorRequests]
) -> list[int]:
    """At the end, an idle donor is asked for a chunk that a much slower one still owes."""
    ctx.wake(ctx.now + _TAIL_CHECK)
    own = _TAIL_CHECK if idle.latency == math.inf else max(idle.latency, idle.gap)
    for slow in sorted(feeds, key=lambda feed: feed.wait(ctx.now), reverse=True):
        if slow.wait(ctx.now) <= 2 * own + _TAIL_CHECK / 2:
            break
        # The slow donor stays charged for these, so that it is asked for nothing more.
        owed = [
            index
            for index in reversed(slow.asked)
            if index in download.missing
            and not any(index in feed.asked for feed in feeds if feed is not slow)
        ]
        if owed:
            return owed[: min(idle.window, max(len(owed) // 2, 1), _COPY_BATCH)]
    return []

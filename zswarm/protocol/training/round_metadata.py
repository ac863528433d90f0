"""Merges the metadata that a group's members sent, in the same way on every member."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from zswarm.protocol.training import contributions
from zswarm.protocol.training.data import ledger
from zswarm.wire.training import MAX_LISTED, MAX_TALLY, DataReport, Hyperparameters, RoundMetadata


def merge(parts: Mapping[str, RoundMetadata], weights: Mapping[str, float]) -> RoundMetadata:
    """The metadata of a whole group. `weights` are those that the round reports."""
    order = sorted(parts)
    counted = [parts[peer] for peer in order if weights[peer] > 0]
    used = 0
    for part in counted:
        used |= int.from_bytes(part.used, "little")
    listed: dict[str, float] = {}
    for peer in order:
        for contributor, weight in (parts[peer].weights or {peer: weights[peer]}).items():
            listed[contributor] = max(weight, listed.get(contributor, 0.0))
    return RoundMetadata(
        samples=min(round(math.fsum(weights[peer] for peer in order)), MAX_TALLY),
        used=used.to_bytes((used.bit_length() + 7) // 8, "little"),
        hyper=_commonest([part.hyper for part in counted if part.hyper]),
        weights=listed,
        max_steps=max(part.max_steps for part in parts.values()),
        data=ledger.merge(data_reports(parts)),
        norm=statistics.median_high([part.norm for part in counted if part.norm] or [0.0]),
    )


def data_reports(parts: Mapping[str, RoundMetadata]) -> list[DataReport]:
    return [report for peer in sorted(parts) if (report := parts[peer].data) is not None]


def is_empty(decided: RoundMetadata) -> bool:
    """Whether a round would change nothing: neither the model nor the ledger."""
    report = decided.data
    return not (decided.samples or (report is not None and (report.counted or report.flush)))


def counts_twice(parts: Mapping[str, RoundMetadata]) -> bool:
    """Whether two delegates carry one peer's samples.

    A peer that gives up after the first stage starts over, while its old delegate may go on.
    """
    carried = [peer for part in parts.values() for peer, weight in part.weights.items() if weight]
    return len(carried) != len(set(carried))


def for_next_stage(merged: RoundMetadata, own: RoundMetadata) -> RoundMetadata:
    """A group's metadata as its delegate sends it on, with the fields that describe the sender."""
    listed = dict(sorted(merged.weights.items())[:MAX_LISTED])
    return replace(
        merged,
        weights=listed,
        credits=contributions.carried(merged.credits),
        shards=own.shards,
        reluctance=own.reluctance,
        failures=own.failures,
    )


def _commonest(choices: list[Hyperparameters]) -> Hyperparameters:
    """The first among equals. One member's odd rate must not get past a robust reduction."""
    if not choices:
        return {}
    votes = list(map(msgspec.msgpack.encode, choices))
    return choices[votes.index(Counter(votes).most_common(1)[0][0])]

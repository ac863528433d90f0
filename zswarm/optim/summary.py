"""The small facts that travel beside a round's tensors, and how a group merges them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from zswarm.optim.history import Tally
from zswarm.wire.base import Amount, Name, PeerId

MAX_LISTED = 768  # contributors named in a summary, which has to fit in a round's gather

# For each key of the parameter groups, one value for all groups or one for each.
Hyper = dict[str, list[int | float | tuple[float, ...] | None]]


class Summary(Struct, frozen=True, array_like=True):
    """One peer's contribution, or all that a group holds."""

    samples: Tally = 0
    used: bytes = b""  # a bit for each parameter that got a gradient
    hyper: Hyper = {}
    low: Annotated[tuple[float, ...], Meta(max_length=1024)] = ()  # of a sample of the weights
    high: Annotated[tuple[float, ...], Meta(max_length=1024)] = ()
    sketch: Tally = 0  # a hash of a sample of the gradient; 0 for none
    weights: dict[PeerId, Amount] = {}  # of the contributors, once there is more than one stage
    shards: tuple[PeerId, ...] = ()
    reluctance: Tally = 0  # to be its group's delegate
    failures: Tally = 0  # as in its standing, where more mean that it has left this attempt
    decision: Name = ""  # on the way down: the id of the deciding round

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


_decoder = msgspec.msgpack.Decoder(Summary)


def decode(gathered: object) -> Summary:
    """Every member gets the same bytes, so all read a malformed summary as the same empty one."""
    try:
        return _decoder.decode(gathered) if isinstance(gathered, bytes) else Summary()
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Summary()


def merge(summaries: Mapping[str, Summary], weights: Mapping[str, float]) -> Summary:
    """The same on every member, as it depends only on what the round reports."""
    order = sorted(summaries)
    counted = [summaries[peer] for peer in order if weights[peer] > 0]
    used = 0
    for summary in counted:
        used |= int.from_bytes(summary.used, "little")
    probes = [s for s in summaries.values() if s.low and len(s.low) == len(s.high)]
    listed: dict[str, float] = {}
    for peer in order:
        listed.update(summaries[peer].weights or {peer: weights[peer]})
    return Summary(
        samples=min(round(math.fsum(weights[peer] for peer in order)), 2**59),
        used=used.to_bytes((used.bit_length() + 7) // 8, "little"),
        hyper=_commonest([summary.hyper for summary in counted if summary.hyper]),
        low=tuple(map(min, zip(*(probe.low for probe in probes), strict=False))),
        high=tuple(map(max, zip(*(probe.high for probe in probes), strict=False))),
        weights=listed,
    )


def _commonest(choices: list[Hyper]) -> Hyper:
    """The first among equals. One member's odd rate must not get past a robust reduction."""
    ballots = list(map(msgspec.msgpack.encode, choices))
    return choices[ballots.index(Counter(ballots).most_common(1)[0][0])] if choices else {}


def for_next_stage(summary: Summary, own: Summary) -> Summary:
    listed = dict(sorted(summary.weights.items())[:MAX_LISTED])
    return replace(
        summary, weights=listed, shards=own.shards, reluctance=own.reluctance, failures=own.failures
    )


def spread(summary: Summary) -> float:
    """How far the members' weights are apart, relative to their size."""
    pairs = list(zip(summary.low, summary.high, strict=False))
    size = math.hypot(*(max(abs(low), abs(high)) for low, high in pairs))
    return math.hypot(*(high - low for low, high in pairs)) / size if size else 0.0

"""Counts the samples and the global steps that each name has added to a history.

    a peer's weight --(`of_members`)--> `RoundMetadata.credits` --(`credited`)--> `History`

A name is the member's where peers are invited, and otherwise the peer's own. Samples that cannot be
listed exactly stay *unattributed*, so the counts always add up to the history's samples.

The table belongs to a model's history, and travels with its state. Progress records leave it out,
since each peer sends one to every other many times a step. So a joiner's backlog lacks it too, and
a round is credited only when it is applied.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from zswarm.protocol.training.history import digest
from zswarm.protocol.training.tasks import Update
from zswarm.wire.training import (
    MAX_CARRIED_CREDIT_BYTES,
    MAX_CONTRIBUTOR_NAME_BYTES,
    MAX_CONTRIBUTORS,
    MAX_TALLY,
    Contribution,
    History,
    RoundMetadata,
)

_ENTRY_BYTES = 7  # beside a name: its length, and a count below 2**32


def listed_name(name: str) -> str:
    """A long name is cut, and ends with a hash so that it stays apart from others."""
    if len(encoded := name.encode()) <= MAX_CONTRIBUTOR_NAME_BYTES:
        return name
    start = encoded[: MAX_CONTRIBUTOR_NAME_BYTES - 9].decode(errors="ignore")
    return f"{start}~{digest(name)[:8]}"


def of_members(
    parts: Mapping[str, RoundMetadata], weights: Mapping[str, float], name_of: Callable[[str], str]
) -> dict[str, int]:
    """The samples of a first stage, by name.

    What a peer calls itself counts only if its card has not arrived. For an honest peer the two
    are the same, so all members get the same answer.
    """
    credits: Counter[str] = Counter()
    for peer, part in parts.items():
        if (samples := int(weights[peer])) and (name := name_of(peer) or part.name):
            credits[listed_name(name)] += samples
    return _bounded(credits)


def of_delegates(
    parts: Mapping[str, RoundMetadata], weights: Mapping[str, float]
) -> dict[str, int]:
    """The samples of a later stage. No delegate can give out more than its group's weight."""
    credits: Counter[str] = Counter()
    for peer, part in parts.items():
        if sum(part.credits.values()) <= weights[peer]:
            credits.update(part.credits)
    return _bounded(credits)


def _bounded(credits: Mapping[str, int]) -> dict[str, int]:
    return {name: min(samples, MAX_TALLY) for name, samples in sorted(credits.items())}


def carried(credits: Mapping[str, int]) -> dict[str, int]:
    """The largest credits, as many as fit beside the rest of a delegate's metadata."""
    kept, room = {}, MAX_CARRIED_CREDIT_BYTES
    for name, samples in sorted(credits.items(), key=lambda entry: (-entry[1], entry[0])):
        if (room := room - len(name.encode()) - _ENTRY_BYTES) < 0:
            break
        kept[name] = samples
    return kept


def credited(before: History, update: Update) -> History:
    """The history after `update`, for a model that is at `before`."""
    table, credits = {entry.name: entry for entry in before.contributions}, update.metadata.credits
    # A repair of drift adds no samples, and of a step in fragments only the last round does.
    if sum(credits.values()) <= update.history.samples - before.samples:
        for name, samples in sorted(credits.items()):
            if not samples or name != listed_name(name):
                continue  # no honest delegate sends these
            if (known := table.get(name)) is not None:
                steps = min(known.steps + 1, MAX_TALLY)
                table[name] = Contribution(name, known.samples + samples, steps)
            elif len(table) < MAX_CONTRIBUTORS:
                table[name] = Contribution(name, samples, 1)
    return replace(update.history, contributions=tuple(table.values()))

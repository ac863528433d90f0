"""Words a failed step for its caller."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from zswarm.errors import (
    NoGroupError,
    NonFiniteError,
    OutcomeUnknownError,
    RoundError,
    RoundTimeout,
    SchemaMismatchError,
    ZswarmError,
)
from zswarm.protocol.matchmaking.explain import OTHER_MODEL, Explanation
from zswarm.protocol.membership import StoreRecord
from zswarm.protocol.step_events import StepFailed
from zswarm.wire.values import encode_value

if TYPE_CHECKING:
    from zswarm.runtime.averaging.averager_registry import AveragerRegistry
    from zswarm.runtime.averaging.round_executor import RoundExecutor
    from zswarm.wire.schema import Schema

_SCHEMA_SECONDS = 1.5  # for all that we ask of the others, as the caller's time may be up


def step_error(
    failed: StepFailed, schema: Schema | None, arithmetic: RoundExecutor, board: AveragerRegistry
) -> ZswarmError:
    """May ask other peers for their schemas, so call it off the I/O thread."""
    prefix, text = failed.prefix, failed.text
    earlier = "".join(f"\nAn earlier attempt failed: {why}." for why in failed.setbacks[-3:])
    if isinstance(text, Explanation):
        difference = "" if schema is None else _name_differences(text, prefix, schema, board)
        if failed.failure == "schema":
            text.headline = f"the model of {prefix!r} differs from the others'{difference}."
            _leave_word(prefix, text.headline, board)
        kind = SchemaMismatchError if failed.failure == "schema" else NoGroupError
        return kind(f"{text}{earlier}")
    if failed.failure == "cancelled":
        return ZswarmError(f"the step of {prefix!r} has ended: {text}")
    if failed.failure == "unknown":
        return OutcomeUnknownError(
            f"a round of {prefix!r} failed: {text}. The tensors are untouched, but the others "
            "may have averaged them in. Call load_state_from_peers() to catch up."
        )
    if failed.failure == "timeout":
        return RoundTimeout(
            f"the step of {prefix!r} ran out of time while its round was {text}. The tensors "
            f"are untouched. Raise timeout, or pass None to go on while data moves.{earlier}"
        )
    if failed.failure == "nonfinite":
        current = arithmetic.current
        known = current is not None and failed.chunk < len(current.sizes)
        name = current.nonfinite_name(failed.chunk) if current and known else None
        if name is not None and schema is not None:
            entry = next(entry for entry in schema.entries if entry.name == name)
            return NonFiniteError(
                f"{schema.label(entry)} holds NaN or infinity, so the group of {prefix!r} "
                "went on without this peer. Repair it, or call load_state_from_peers()."
            )
    error = RoundError(f"a round of {prefix!r} failed: {text}. The tensors are untouched.{earlier}")
    error.__cause__, arithmetic.error = arithmetic.error, None
    return error


def _leave_word(prefix: str, reason: str, board: AveragerRegistry) -> None:
    """This peer's script is about to end, and `zswarm status` should still be able to say why."""
    me = board.engine.peer.view.me
    note = {"peer": me.id, "name": me.name, "prefix": prefix, "reason": reason}
    board.engine.post(StoreRecord("zswarm/mismatch", me.id, encode_value(note), 120.0))


def _name_differences(why: Explanation, prefix: str, ours: Schema, board: AveragerRegistry) -> str:
    """Fill in how the other models differ, and return the commonest difference."""
    offers = board.engine.query(lambda p: dict(p.view.offers.get(prefix, {})))
    parties: dict[str, list[str]] = {}
    for peer, _, text in why.rows:
        if text == OTHER_MODEL and peer in offers:
            parties.setdefault(offers[peer].schema, []).append(peer)
    found: dict[str, str] = {}
    deadline = time.monotonic() + _SCHEMA_SECONDS
    for digest, peers in sorted(parties.items(), key=lambda party: -len(party[1]))[:3]:
        asked = peers[:3]
        seconds = max(deadline - time.monotonic(), 0.01) / len(asked)
        try:
            theirs = board.fetch_schema(asked, digest, seconds)
        except ZswarmError:
            continue
        if difference := ours.difference(theirs):
            found.update(dict.fromkeys(peers, f": {difference}"))
    why.rows = [(peer, label, text + found.get(peer, "")) for peer, label, text in why.rows]
    return next(iter(found.values()), "")

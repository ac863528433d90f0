"""Turns a failed step into the exception that its caller gets."""

from __future__ import annotations

import time

import msgspec

from zswarm.errors import (
    NoGroupError,
    NonFiniteError,
    OutcomeUnknownError,
    RoundError,
    RoundTimeout,
    SchemaMismatchError,
    ZswarmError,
)
from zswarm.net import descriptor_budget
from zswarm.protocol.matchmaking.explain import OTHER_MODEL, Explanation
from zswarm.protocol.membership import StoreRecord
from zswarm.protocol.step_events import StepFailed
from zswarm.runtime.averaging.round_executor import RoundExecutor
from zswarm.runtime.averaging.schema_exchange import SchemaExchange
from zswarm.runtime.engine import Engine
from zswarm.wire.schema import Schema
from zswarm.wire.training import MISMATCH_KEY, MISMATCH_TTL, MismatchNote
from zswarm.wire.values import encode_value

_SCHEMA_SECONDS = 1.5  # for all that we ask of the others, as the caller's time may be up


def step_error(
    failed: StepFailed, schema: Schema | None, executor: RoundExecutor, engine: Engine
) -> ZswarmError:
    """Build the exception. It may ask other peers for their schemas, so never on the I/O thread."""
    prefix, text = failed.prefix, failed.text
    earlier = "".join(f"\nAn earlier attempt failed: {why}." for why in failed.setbacks[-3:])
    earlier += descriptor_budget.shortage_note()
    if isinstance(text, Explanation):
        difference = "" if schema is None else _name_differences(text, prefix, schema, engine)
        if failed.failure == "schema":
            text.headline = f"the model of {prefix!r} differs from the others'{difference}."
            _publish_mismatch(prefix, text.headline, engine)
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
        current = executor.current
        known = current is not None and failed.chunk < len(current.sizes)
        name = current.nonfinite_name(failed.chunk) if current and known else None
        if name is not None and schema is not None:
            entry = next(entry for entry in schema.entries if entry.name == name)
            return NonFiniteError(
                f"{schema.label(entry)} holds NaN or infinity, so the group of {prefix!r} "
                "went on without this peer. Repair it, or call load_state_from_peers()."
            )
    error = RoundError(f"a round of {prefix!r} failed: {text}. The tensors are untouched.{earlier}")
    error.__cause__, executor.error = executor.error, None
    return error


def _publish_mismatch(prefix: str, reason: str, engine: Engine) -> None:
    """Store the reason as a record, so that `zswarm status` shows it after this script ends."""
    me = engine.peer.view.me
    note = msgspec.to_builtins(MismatchNote(me.id, me.name, prefix, reason))
    engine.post(StoreRecord(MISMATCH_KEY, me.id, encode_value(note), MISMATCH_TTL))


def _name_differences(why: Explanation, prefix: str, ours: Schema, engine: Engine) -> str:
    """Add to each row of `why` how that peer's model differs. Returns the commonest difference."""
    offers = engine.query(lambda p: dict(p.view.offers.get(prefix, {})))
    peers_by_schema: dict[str, list[str]] = {}
    for peer, _, text in why.rows:
        if text == OTHER_MODEL and peer in offers:
            peers_by_schema.setdefault(offers[peer].schema, []).append(peer)
    found: dict[str, str] = {}
    deadline = time.monotonic() + _SCHEMA_SECONDS
    for digest, peers in sorted(peers_by_schema.items(), key=lambda party: -len(party[1]))[:3]:
        asked = peers[:3]
        seconds = max(deadline - time.monotonic(), 0.01) / len(asked)
        try:
            theirs = engine.service(SchemaExchange).fetch(asked, digest, seconds)
        except ZswarmError:
            continue
        if difference := ours.difference(theirs):
            found.update(dict.fromkeys(peers, f": {difference}"))
    why.rows = [(peer, label, text + found.get(peer, "")) for peer, label, text in why.rows]
    return next(iter(found.values()), "")

"""How a model's history grows with each round, and what happens to it when weights are replaced."""

from __future__ import annotations

import hashlib

from msgspec.structs import replace

from zswarm.wire.training import MAX_TALLY, PREFERRED, YIELDS, History


def digest(*parts: object) -> str:
    return hashlib.blake2b("\n".join(map(str, parts)).encode(), digest_size=16).hexdigest()


def extended(
    history: History, round_id: str, samples: int, steps: int, drifted: bool = False
) -> History:
    """The history after one more round."""
    head = digest(history.head, round_id)
    return History(
        head,
        history.step + steps,
        history.rounds + 1,
        min(history.samples + samples, MAX_TALLY),
        drifted=drifted,
        origin=history.origin or head[:16],
        source=history.source,
        ledger=history.ledger,
    )


def amended(history: History, fragments: int, **changes: object) -> History:
    """The same model with another end. Peers that make the same change get the same head.

    It counts as one round for each fragment, so it wins over `history` and keeps their turn.
    """
    head = digest(history.head, sorted(changes.items()))
    return replace(history, head=head, rounds=history.rounds + fragments, **changes)


def edited(history: History, fingerprint: str) -> History:
    """The history of a peer whose script has replaced the weights.

    Before any training the script's weights are meant to replace the random ones, and peers that
    load the same file get the same head. Later the run's own weights win.
    """
    if history.rounds == 0:
        return History(digest(fingerprint), merit=PREFERRED)
    return forked(history, fingerprint)


def imported(history: History, source: str, run_id: str) -> History:
    """The history of a checkpoint that the run `source` wrote, as the run `run_id` knows it.

    That run's end is not this one's. Its ledger holds if this run has the same data.
    """
    if source == run_id or history.rounds == 0:
        return history
    ledger = history.ledger and replace(history.ledger, inherited=True)
    origin = digest(history.head, run_id)[:16]
    return replace(history, origin=origin, source=source, finished=False, ledger=ledger)


def forked(history: History, salt: str) -> History:
    """A history that no other peer has, and that loses to every other of its length."""
    return replace(history, head=digest(history.head, salt), merit=YIELDS)

"""Messages of state transfer.

joiner                      donor
  Inquire           ->                          nothing is copied yet
                    <-      Holding | Decline
  Borrow            ->                          repeated until it is settled
                    <-      Preparing, then Grant | Decline
  Pull, Renew       ->
                    <-      StateChunk | Decline
  Release           ->
                    <-      Drained             if chunks were on their way
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from zswarm.wire.base import Count, Message, Name, Part, Seconds, Text, Token
from zswarm.wire.limits import KIB, MIB

HASH_BYTES = 16
MIN_CHUNK_BYTES = 64 * KIB
MAX_CHUNK_BYTES = 8 * MIB
MAX_CHUNKS = 65536
MAX_PULL_BYTES = 32 * MIB  # what a joiner may have asked of one donor and not yet received
MAX_PULL_CHUNKS = MAX_PULL_BYTES // MIN_CHUNK_BYTES
MAX_LEASES = 256  # on one prefix of one donor

# Greater is newer. The last number counts local edits, so it does not rank donors.
Version = Annotated[tuple[Count, ...], Meta(max_length=4)]
Why = Literal["absent", "auxiliary", "private", "schema", "busy", "failed", "ended"]


class Manifest(Part, frozen=True):
    """Describes a snapshot's bytes and nothing else, so equal bytes give equal manifests."""

    size: Annotated[int, Meta(ge=1, le=MAX_CHUNKS * MAX_CHUNK_BYTES)]
    chunk_bytes: Annotated[int, Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]
    hashes: Annotated[bytes, Meta(max_length=MAX_CHUNKS * HASH_BYTES)]  # xxh3_128 of each chunk

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_bytes)

    def span(self, index: int) -> tuple[int, int]:
        """A chunk's offset and length."""
        start = index * self.chunk_bytes
        return start, min(self.chunk_bytes, self.size - start)

    def hash_of(self, index: int) -> bytes:
        return self.hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]


class Inquire(Message, frozen=True):
    """From a joiner to each candidate donor: could it give this state?

    The ticket goes on to name the lease, if one follows.
    """

    ticket: Count
    prefix: Name
    schema: Token


class Holding(Message, frozen=True):
    """From a donor, in answer to `Inquire`: it could, and its state has this version."""

    ticket: Count
    version: Version


class Decline(Message, frozen=True):
    """From a donor, in answer to any request, or when it ends a lease.

    With `why="schema"` the payload is the donor's encoded schema.
    """

    ticket: Count
    why: Why
    detail: Text = ""


class Borrow(Message, frozen=True):
    """From a joiner to a donor that it has chosen: asks for a lease on a snapshot of its state."""

    ticket: Count
    prefix: Name
    schema: Token


class Preparing(Message, frozen=True):
    """From a donor, in answer to `Borrow`: the lease exists, but its snapshot is not made yet."""

    ticket: Count
    ttl: Seconds  # the lease ends after this much silence from the joiner


class Grant(Message, frozen=True):
    """From a donor, once the snapshot of a lease is made: the joiner may pull."""

    ticket: Count
    ttl: Seconds
    version: Version
    manifest: Manifest
    handle: Annotated[str, Meta(max_length=64)] = ""  # opens the snapshot on the donor's machine


class Pull(Message, frozen=True):
    """From a joiner that holds a lease: asks for these chunks."""

    ticket: Count
    indices: Annotated[tuple[Count, ...], Meta(max_length=MAX_PULL_CHUNKS)]
    pack: bool  # the link is slow enough for lz4 to pay
    # From a follower: for each index, the hash of the chunk that it has from an earlier snapshot.
    old_hashes: Annotated[bytes, Meta(max_length=MAX_PULL_CHUNKS * HASH_BYTES)] = b""


class StateChunk(Message, frozen=True):
    """From a donor, for each index of a `Pull`. The payload is that chunk of the snapshot."""

    ticket: Count
    index: Count
    packed: bool
    wire_bytes: Annotated[int, Meta(ge=0, le=MAX_CHUNK_BYTES)]
    difference: bool = False  # the payload is the difference from the joiner's earlier chunk


class Renew(Message, frozen=True):
    """From a joiner, regularly, so that its lease does not expire."""

    ticket: Count


class Release(Message, frozen=True):
    """From a joiner that has finished or given up: ends the lease."""

    ticket: Count
    drain: bool = False  # chunks are still on their way: say when they are through
    # It will be back for a later version, so the donor may keep what differences need. A second
    # `Release` of the same ticket, without this, takes that back.
    follows: bool = False


class Drained(Message, frozen=True):
    """From a donor, if a `Release` asked for it. It follows the last chunk on the bulk lane."""

    ticket: Count


MESSAGES = (
    Inquire,
    Holding,
    Decline,
    Borrow,
    Preparing,
    Grant,
    Pull,
    StateChunk,
    Renew,
    Release,
    Drained,
)

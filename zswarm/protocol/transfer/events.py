"""The commands and actions between the transfer machines and their driver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from zswarm.wire.base import Payload
from zswarm.wire.transfer import Manifest, Version

# Commands to the donor


@dataclass(slots=True)
class Share:
    """Serve a prefix, or change whether it is shared. Switching off ends its leases."""

    prefix: str
    schema: str  # a digest
    version: Callable[[], Version] | None  # reads the current version; None: an auxiliary peer
    sharing: bool = True
    description: Payload = None  # the encoded schema, for joiners that have another


@dataclass(slots=True)
class Unshare:
    prefix: str


@dataclass(slots=True)
class SnapshotMade:
    """Answers `MakeSnapshot`. The version is the one copied, which may be past the one asked."""

    snapshot: int
    version: Version
    manifest: Manifest
    handle: str = ""


@dataclass(slots=True)
class SnapshotFailed:
    """Answers `MakeSnapshot` or `ReadChunks`. `DropSnapshot` follows."""

    snapshot: int
    reason: str


@dataclass(slots=True)
class ChunkRead:
    """Answers `ReadChunks`, once for each index."""

    peer: str
    ticket: int
    index: int
    payload: Payload
    wire_bytes: int
    packed: bool = False


# Actions of the donor


@dataclass(slots=True)
class MakeSnapshot:
    snapshot: int
    prefix: str


@dataclass(slots=True)
class DropSnapshot:
    """Free a snapshot, or stop making it. Exactly one follows each `MakeSnapshot`."""

    snapshot: int


@dataclass(slots=True)
class ReadChunks:
    """Read chunks for a joiner. The driver may skip some; the joiner asks again."""

    snapshot: int
    peer: str
    ticket: int
    indices: tuple[int, ...]
    pack: bool


# Commands to the joiner


@dataclass(slots=True)
class Load:
    """One `Loaded` or `LoadFailed` follows, unless `CancelLoad` comes first."""

    load: int  # the driver's number for this call
    prefix: str
    schema: str
    max_bytes: int  # a larger snapshot is refused
    timeout: float | None = None
    donors: frozenset[str] | None = None
    direct: bool = False  # try to read donors' snapshots without the network


@dataclass(slots=True)
class CancelLoad:
    """End the prefix's load, if it has one, and drop its partial download."""

    prefix: str


@dataclass(slots=True)
class ChunkStored:
    """Answers `StoreChunk`, and `CopyChunks` once for each index."""

    download: int
    index: int
    ok: bool  # False: the hash was wrong, or the snapshot could not be read directly


# Actions of the joiner


@dataclass(slots=True)
class OpenDownload:
    """Set up room for a snapshot. One `DropDownload` or `Loaded` follows."""

    download: int
    prefix: str
    manifest: Manifest


@dataclass(slots=True)
class StoreChunk:
    """Check a chunk against the manifest and keep it. Two stores of one index never overlap."""

    download: int
    index: int
    payload: Payload
    packed: bool


@dataclass(slots=True)
class CopyChunks:
    """Like `StoreChunk`, but straight from the snapshot of a donor on this machine."""

    download: int
    handle: str
    indices: tuple[int, ...]


@dataclass(slots=True)
class DropDownload:
    download: int


@dataclass(slots=True)
class LoadProgress:
    load: int
    done: int  # verified bytes
    total: int


@dataclass(slots=True)
class Loaded:
    """Every chunk is verified and every lease released. The download now belongs to the driver."""

    load: int
    download: int
    version: Version
    given: dict[str, int]  # verified bytes by donor, those of earlier attempts included
    wire_bytes: int  # received or copied during this load


@dataclass(slots=True)
class LoadFailed:
    load: int
    cause: Literal["timeout", "no donor", "schema"]
    peers: tuple[tuple[str, str], ...]  # each candidate's label, and how it stood
    done: int = 0  # bytes kept for a retry
    total: int = 0
    # With cause "schema": the label of a donor that has another, and its encoded schema.
    other_schema: tuple[str, Payload] | None = None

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
    differences: bool = False  # keep the latest snapshot for followers, to send them differences
    # Reads how long to pause after a snapshot, as a multiple of the time to make and to send it.
    pause: Callable[[], float] | None = None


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
    seconds: float = 0.0  # for which the state was locked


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
    difference: bool = False


# Actions of the donor


@dataclass(slots=True)
class MakeSnapshot:
    snapshot: int
    prefix: str
    previous: int = 0  # if set, note how the new snapshot differs from this one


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
    old_hashes: bytes = b""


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
    follows: bool = False  # keep the download, so that the next load can fetch differences


@dataclass(slots=True)
class CancelLoad:
    """End the prefix's load, if it has one, and drop its partial download."""

    prefix: str
    stop_following: bool = False  # drop the download that was kept for differences too


@dataclass(slots=True)
class ChunkStored:
    """Answers `StoreChunk`, and `CopyChunks` once for each index."""

    download: int
    index: int
    ok: bool  # False: the hash was wrong, or the snapshot could not be read directly


# Actions of the joiner


@dataclass(slots=True)
class OpenDownload:
    """Set up room for a snapshot. One `DropDownload` follows, or a `Loaded` that is not `kept`."""

    download: int
    prefix: str
    manifest: Manifest
    previous: int = 0  # the kept download that differences refer to


@dataclass(slots=True)
class StoreChunk:
    """Check a chunk against the manifest and keep it. Two stores of one index never overlap."""

    download: int
    index: int
    payload: Payload
    packed: bool
    difference: bool = False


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
class VersionChosen:
    """The load is about to download this version. It chooses again if it loses those donors."""

    load: int
    version: Version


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
    kept: bool = False  # the next download needs its bytes unchanged, until `DropDownload`


@dataclass(slots=True)
class LoadFailed:
    load: int
    cause: Literal["timeout", "no donor", "schema"]
    peers: tuple[tuple[str, str], ...]  # each candidate's label, and how it stood
    done: int = 0  # bytes kept for a retry
    total: int = 0
    # With cause "schema": the label of a donor that has another, and its encoded schema.
    other_schema: tuple[str, Payload] | None = None

"""The errors that `ChunkOps` raises. Importing this does not import torch."""

from __future__ import annotations

from zswarm.errors import RoundError


class NonFinite(Exception):
    """The data of the contributor at `index` holds NaN or infinity."""

    def __init__(self, index: int | None) -> None:
        super().__init__(f"contributor {index} holds NaN or infinity")
        self.index = index


class BadPayload(Exception):
    """Bytes from the contributor at `index`, or from a reducer if None, cannot be decoded."""

    def __init__(self, index: int | None, reason: str) -> None:
        super().__init__(reason)
        self.index = index
        self.reason = reason


class Superseded(RoundError):
    """A call came for an attempt that a newer one, or `release()`, has ended. It did nothing."""

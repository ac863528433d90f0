"""Keys that two peers derive from their identities: for one connection, or across a relay."""

from __future__ import annotations

import hashlib
import hmac
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from zswarm.net.identity import Identity, verify
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.member import Member

_TAG_BYTES = 16
_POSITION = struct.Struct("<Qq")
_NONCE = struct.Struct("<QHH")


def _derive(key: bytes, purpose: bytes) -> bytes:
    return hashlib.blake2b(purpose, key=key, digest_size=32).digest()


class Session:
    """The proofs and keys of one greeting. `ConnectAttempt` and `Listener` each make one.

    Only the owners of the two cards can compute them. They cover the whole `Hello` and both nonces,
    so no proof fits another connection. The constructor and `check` raise `Malformed`.
    """

    def __init__(
        self, identity: Identity, other: Member, hello: bytes, nonce: bytes, *, dialling: bool
    ) -> None:
        if not verify(other):
            raise Malformed("a card that its peer did not sign")
        listener = other.key if dialling else identity.key
        key = _derive(identity.agree(other.key), b"link" + listener + _derive(nonce, hello))
        ours, theirs = (b"dialler", b"listener") if dialling else (b"listener", b"dialler")
        self.proof = _derive(key, b"proof " + ours)
        self._expected = _derive(key, b"proof " + theirs)
        self.sending = Tagger(_derive(key, b"tag " + ours))
        self.receiving = Tagger(_derive(key, b"tag " + theirs))

    def check(self, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self._expected):
            raise Malformed("a greeting without the keys of the peer that it names")


class Tagger:
    """Authenticates one direction of a link: each header, its position and its payload's size.

    CURVE alone would not do, because all members of a swarm have the same CURVE keys.
    """

    __slots__ = ("_count", "_keyed")

    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=_TAG_BYTES)
        self._count = 0

    def tag(self, header: bytes, size: int) -> bytes:
        self._count += 1
        state = self._keyed.copy()
        state.update(_POSITION.pack(self._count, size) + header)
        return state.digest()

    def strip(self, tagged: bytes, size: int) -> bytes | None:
        """The header without its tag, or None if the tag is wrong."""
        header = tagged[:-_TAG_BYTES]
        return header if hmac.compare_digest(self.tag(header, size), tagged[-_TAG_BYTES:]) else None


class Envelopes:
    """Seals relayed messages between us and one peer, for `Relay`.

    The header is encrypted. The payload is authenticated but stays readable. Identities last for
    one start, so a message number that only grows is enough against replay.
    """

    def __init__(self, identity: Identity, key: bytes) -> None:
        shared = identity.agree(key)
        self._sending = AESGCM(_derive(shared, b"relay" + identity.key + key))
        self._receiving = AESGCM(_derive(shared, b"relay" + key + identity.key))
        self.latest = [0, 0]  # the number opened last, by lane

    def seal(self, number: int, lane: int, header: bytes, payload: Payload) -> bytes:
        return self._sending.encrypt(_NONCE.pack(number, lane, payload is None), header, payload)

    def open(self, number: int, lane: int, sealed: bytes, payload: Payload) -> bytes:
        if number <= self.latest[lane]:
            raise Malformed("a relayed message that came twice, or late")
        nonce = _NONCE.pack(number, lane, payload is None)
        try:
            header = self._receiving.decrypt(nonce, sealed, payload)
        except InvalidTag:
            raise Malformed("a relayed message that its sender did not seal") from None
        self.latest[lane] = number
        return header

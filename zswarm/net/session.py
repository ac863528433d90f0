"""Keys that two peers derive from their identities: for one connection, or across a relay.

docs/security.md describes the construction. Change the two together.
"""

from __future__ import annotations

import hashlib
import hmac
import struct
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from zswarm.net.identity import Identity
from zswarm.net.payload_buffers import bytes_buffer
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.frames import NO_PAYLOAD
from zswarm.wire.member import Member

TAG_BYTES = 16
_USES_OF_A_KEY = 1 << 16
_SIZE = struct.Struct("<q")
_ENVELOPE_NONCE = struct.Struct("<QHH")
_HEADER_ALONE, _HEADER, _PAYLOAD = range(3)  # the parts of an envelope, in their nonces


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
        if not identity.accepts_card(other):
            raise Malformed("a card that its peer did not sign, or that no invitation backs")
        listener = other.key if dialling else identity.key
        key = _derive(identity.agree(other.key), b"link" + listener + _derive(nonce, hello))
        ours, theirs = (b"dialler", b"listener") if dialling else (b"listener", b"dialler")
        self.proof = _derive(key, b"proof " + ours)
        self._expected = _derive(key, b"proof " + theirs)
        self.name = _derive(key, b"name")  # public: by it, further connections join a stream
        self.sending = Cipher(_derive(key, b"seal " + ours))
        self.receiving = Cipher(_derive(key, b"seal " + theirs))

    def matches(self, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self._expected)

    def check(self, proof: bytes) -> None:
        if not self.matches(proof):
            raise Malformed("a greeting without the keys of the peer that it names")


class Cipher:
    """AES-256-GCM for one direction of one connection, under a key that only its two ends have.

    CURVE alone would not do, because all members of a swarm have the same CURVE keys. The nonce is
    a count that both ends keep, so whatever is lost, repeated or out of order does not open. A
    connection may carry more than one key safely can, so the key is renewed now and then.
    """

    __slots__ = ("_aes", "_key", "_uses")

    def __init__(self, key: bytes) -> None:
        self._key, self._aes, self._uses = key, AESGCM(key), 0

    def seal_into(self, plain: Payload, associated: bytes, out: memoryview) -> None:
        """`out` is `TAG_BYTES` longer than `plain`."""
        nonce = self._next_nonce()
        self._aes.encrypt_into(nonce, plain, associated, out)

    def open_into(self, sealed: Payload, associated: bytes, out: memoryview) -> None:
        """Raises `Malformed`, and `out` then holds rubbish."""
        nonce = self._next_nonce()
        _open_into(self._aes, nonce, sealed, associated, out)

    def seal(self, header: bytes, payload: Payload) -> tuple[bytes, memoryview | None]:
        """A whole message. Its header is bound to the presence and the size of its payload."""
        size = NO_PAYLOAD if payload is None else len(payload) + TAG_BYTES
        nonce = self._next_nonce()
        header = self._aes.encrypt(nonce, header, _SIZE.pack(size))
        if payload is None:
            return header, None
        self.seal_into(payload, b"", sealed := memoryview(bytearray(size)))
        return header, sealed

    def open(self, header: bytes, payload: Payload) -> tuple[bytes, memoryview | None]:
        """The inverse of `seal`. Raises `Malformed`."""
        size = NO_PAYLOAD if payload is None else len(payload)
        self.open_into(header, _SIZE.pack(size), opened := _room_for(header, bytes_buffer))
        if payload is None:
            return bytes(opened), None
        self.open_into(payload, b"", plain := _room_for(payload, bytes_buffer))
        return bytes(opened), plain

    def _next_nonce(self) -> bytes:
        """Call it before reading `_aes`, which it may replace."""
        self._uses += 1
        if not self._uses % _USES_OF_A_KEY:
            self._key = _derive(self._key, b"next")
            self._aes = AESGCM(self._key)
        return self._uses.to_bytes(12, "little")


class Envelopes:
    """Seals relayed messages between us and one peer, for `Relay`.

    Identities last for one start, so a message number that only grows is enough against replay,
    and for a nonce. `new` gives the buffers for payloads.
    """

    def __init__(
        self, identity: Identity, key: bytes, new: Callable[[int], memoryview] = bytes_buffer
    ) -> None:
        shared = identity.agree(key)
        self._sending = AESGCM(_derive(shared, b"relay" + identity.key + key))
        self._receiving = AESGCM(_derive(shared, b"relay" + key + identity.key))
        self._new = new
        self.latest = [0, 0]  # the number opened last, by lane

    def seal(
        self, number: int, lane: int, header: bytes, payload: Payload
    ) -> tuple[bytes, memoryview | None]:
        part = _HEADER_ALONE if payload is None else _HEADER
        header = self._sending.encrypt(_ENVELOPE_NONCE.pack(number, lane, part), header, None)
        if payload is None:
            return header, None
        nonce = _ENVELOPE_NONCE.pack(number, lane, _PAYLOAD)
        sealed = self._new(len(payload) + TAG_BYTES)
        self._sending.encrypt_into(nonce, payload, None, sealed)
        return header, sealed

    def open(
        self, number: int, lane: int, header: bytes, payload: Payload
    ) -> tuple[bytes, memoryview | None]:
        """The inverse of `seal`. Raises `Malformed`."""
        if number <= self.latest[lane]:
            raise Malformed("a relayed message that came twice, or late")
        nonce = _ENVELOPE_NONCE.pack(number, lane, _HEADER_ALONE if payload is None else _HEADER)
        _open_into(self._receiving, nonce, header, b"", opened := _room_for(header, bytes_buffer))
        plain = None
        if payload is not None:
            nonce, plain = (
                _ENVELOPE_NONCE.pack(number, lane, _PAYLOAD),
                _room_for(payload, self._new),
            )
            _open_into(self._receiving, nonce, payload, b"", plain)
        self.latest[lane] = number
        return bytes(opened), plain


def _room_for(sealed: Payload, new: Callable[[int], memoryview]) -> memoryview:
    if len(sealed) < TAG_BYTES:
        raise Malformed("a sealed message without a tag")
    return new(len(sealed) - TAG_BYTES)


def _open_into(
    aes: AESGCM, nonce: bytes, sealed: Payload, associated: bytes, out: memoryview
) -> None:
    try:
        aes.decrypt_into(nonce, sealed, associated, out)
    except InvalidTag:
        raise Malformed("a message that its sender did not seal") from None

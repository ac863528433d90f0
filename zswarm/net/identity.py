"""A peer's keys, the id that they give it, and its signed card."""

from __future__ import annotations

import base64
import hashlib

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from zswarm.net.invitation import Invitation, is_certified, is_signed_by
from zswarm.wire.base import Malformed
from zswarm.wire.member import Certificate, Member, Revocation


class Identity:
    """One peer's keys, new for each `Swarm`: Ed25519 to sign cards, X25519 to agree on keys.

    `key` is both public keys, and `peer_id` is its hash. With an `invitation` they are certified
    as that member's, and so must those of all other peers be. Any thread may use it.
    """

    def __init__(self, invitation: Invitation | None = None) -> None:
        self._signing = Ed25519PrivateKey.generate()
        self._exchange = X25519PrivateKey.generate()
        self.key = (
            self._signing.public_key().public_bytes_raw()
            + self._exchange.public_key().public_bytes_raw()
        )
        self.peer_id = peer_id_of(self.key)
        self._owner = None if invitation is None else invitation.owner
        self._certificate = None if invitation is None else invitation.certify(self.key)

    def sign(self, member: Member) -> Member:
        """Return the card with our id, key, certificate and signature."""
        member = msgspec.structs.replace(
            member, id=self.peer_id, key=self.key, certificate=self._certificate
        )
        return msgspec.structs.replace(member, signature=self._signing.sign(_signed_part(member)))

    def accepts_card(self, card: Member) -> bool:
        """Whether a card is genuine and of this swarm. Revocations are the view's business."""
        # Errors and pages show a peer's name, so none may pass for another member's there.
        named = card.member is None or card.name.startswith(f"{card.member}/")
        return named and verify(card) and self.accepts_certificate(card.certificate, card.key)

    def accepts_certificate(self, certificate: Certificate | None, peer_key: bytes) -> bool:
        if self._owner is None or certificate is None:
            return self._owner is None and certificate is None
        return is_certified(self._owner, certificate, peer_key)

    def accepts_revocation(self, revocation: Revocation) -> bool:
        return self._owner is not None and is_signed_by(self._owner, revocation)

    def agree(self, key: bytes) -> bytes:
        """The secret that only we and the owner of `key` can compute."""
        try:
            return self._exchange.exchange(X25519PublicKey.from_public_bytes(key[32:]))
        except ValueError:
            raise Malformed("an unusable public key") from None


def peer_id_of(key: bytes) -> str:
    digest = hashlib.blake2b(key, digest_size=15, person=b"zswarm id").digest()
    return base64.b32encode(digest).decode().lower()


def verify(member: Member) -> bool:
    """Whether the card was issued by the peer that it names."""
    if len(member.key) != 64 or member.id != peer_id_of(member.key):
        return False
    try:
        key = Ed25519PublicKey.from_public_bytes(member.key[:32])
        key.verify(member.signature, _signed_part(member))
    except (InvalidSignature, ValueError):
        return False
    return True


def _signed_part(card: Member) -> bytes:
    # Spelt out, so that a field appended later, which older peers drop, breaks no signature.
    offers = [(offer.prefix, offer.schema, offer.auxiliary, offer.helper) for offer in card.offers]
    who = (card.id, card.key, card.name, card.incarnation, card.role, card.certificate)
    where = (card.address, card.alternates, card.relays, card.moves, card.hole_punching)
    return msgspec.msgpack.encode(("zswarm card", who, where, offers))

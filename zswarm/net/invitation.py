"""The keys of a swarm with an owner, and what they sign: invitations, certificates, revocations.

    the owner's key    signs  a member's name and key        in an invitation
                       signs  a member's name alone          in a revocation
    a member's key     signs  the keys of each of its peers  in a certificate, on that peer's card

These keys outlive a start, so they only ever sign. docs/security.md describes the construction.
Change the two together.
"""

from __future__ import annotations

import functools
import hashlib
import re
import unicodedata
from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta

from zswarm.errors import ConfigError
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Part
from zswarm.wire.greeting import Endpoints
from zswarm.wire.member import Certificate, MemberName, PublicKey, Revocation, Signature

OWNER = "owner"  # the member that the owner's own peers run as

_Secret = Annotated[bytes, Meta(min_length=32, max_length=32)]


class Invitation(Part, frozen=True):
    """All that a member needs to start peers. Its fields are those of the file, in order."""

    root: _Secret  # of the CURVE keys, and the same for all members
    owner: PublicKey
    name: MemberName
    private_key: _Secret
    signature: Signature  # the owner's
    peers: Endpoints = ()

    def __repr__(self) -> str:
        return f"Invitation({self.name!r})"

    def certify(self, peer_key: bytes) -> Certificate:
        """Vouch for the keys that one of this member's peers has made for its start."""
        key = Ed25519PrivateKey.from_private_bytes(self.private_key)
        vouched = key.sign(_statement("peer", self.owner, self.name, peer_key))
        return Certificate(self.name, key.public_key().public_bytes_raw(), self.signature, vouched)


class OwnerKey:
    """The owner's one secret. Each invitation follows from it and a name, and can be made again."""

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._key = Ed25519PrivateKey.from_private_bytes(self._derive("sign"))
        self.public = self._key.public_key().public_bytes_raw()

    def invite(self, name: str, peers: tuple[str, ...] = ()) -> Invitation:
        private = self._derive(f"member {name}")
        public = Ed25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()
        signature = self._key.sign(_statement("invite", self.public, name, public))
        return Invitation(self._derive("root"), self.public, name, private, signature, peers)

    def revoke(self, name: str) -> Revocation:
        return Revocation(name, self._key.sign(_statement("revoke", self.public, name)))

    def _derive(self, purpose: str) -> bytes:
        return hashlib.blake2b(purpose.encode(), key=self._seed, digest_size=32).digest()


def member_name(name: object) -> str:
    """Check a name to invite or to revoke, and return it in lower case. Raises `ConfigError`."""
    if not isinstance(name, str):
        raise ConfigError(f"a member's name must be a str, not {type(name).__name__}.")
    # One spelling for each name, so that `revoke Alice` cannot miss alice.
    name = unicodedata.normalize("NFKC", name.strip()).lower()
    if len(name) > limits.MAX_MEMBER_NAME or not re.fullmatch(r"(?!_)\w[\w.@+-]*", name):
        remedy = (
            "In a peer's name, the member is the part before the slash."
            if "/" in name
            else f"Use up to {limits.MAX_MEMBER_NAME} letters, digits and any of _.@+-, starting "
            "with a letter or a digit."
        )
        raise ConfigError(f"'{printable(name, 60)}' cannot be a member's name. {remedy}")
    if name == OWNER:
        raise ConfigError(f"'{OWNER}' is the name of the owner's own peers. Choose another.")
    return name


# Cached, since each new card of a peer carries the same certificate.
@functools.lru_cache(maxsize=limits.MAX_MEMBERS)
def is_certified(owner: bytes, certificate: Certificate, peer_key: bytes) -> bool:
    """Whether the owner has invited this member, and the member has vouched for this peer."""
    name, member_key = certificate.member, certificate.key
    return _signed(
        owner, certificate.by_owner, _statement("invite", owner, name, member_key)
    ) and _signed(member_key, certificate.by_member, _statement("peer", owner, name, peer_key))


def is_signed_by(owner: bytes, revocation: Revocation) -> bool:
    return _signed(owner, revocation.signature, _statement("revoke", owner, revocation.member))


def _statement(kind: str, owner: bytes, name: str, key: bytes = b"") -> bytes:
    return msgspec.msgpack.encode((f"zswarm {kind}", owner, name, key))


def _signed(public_key: bytes, signature: bytes, statement: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, statement)
    except (InvalidSignature, ValueError):
        return False
    return True

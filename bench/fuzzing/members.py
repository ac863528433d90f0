"""Targets for a swarm with an owner: the text of keys, and what its keys sign."""

from __future__ import annotations

import base64

import msgspec

from bench.fuzzing import Target
from zswarm.errors import ConfigError
from zswarm.net import secret
from zswarm.net.identity import Identity
from zswarm.net.invitation import Invitation, OwnerKey, member_name
from zswarm.wire import codec
from zswarm.wire.address import parse_addresses
from zswarm.wire.base import Malformed
from zswarm.wire.gossip import Gossip
from zswarm.wire.member import Member

_SEED = bytes(range(32))
_OWNER = OwnerKey(_SEED)
_INVITATIONS = (_OWNER.invite("alice", ("tcp://192.0.2.1:7000",)), _OWNER.invite("zoë"))
_REVOCATIONS = (_OWNER.revoke("eve"), _OWNER.revoke("bob"))
_US = Identity(_OWNER.invite("carol"))
_PEERS = [Identity(invitation) for invitation in _INVITATIONS]
_CARDS = [
    peer.sign(Member(peer.peer_id, name=f"{invitation.name}/pc", incarnation=1))
    for peer, invitation in zip(_PEERS, _INVITATIONS, strict=True)
]


def _key(data: bytes) -> bool:
    """A key's text or, to get past the checksum, the body of an invitation."""
    if data[:1] >= b"\x80":
        text = secret._encode(secret._INVITATION, data)
    else:
        text = data.decode(errors="ignore")
        _name(text)
    try:
        key = secret._parse(secret._tidy(text), "the key")
        if isinstance(key, Invitation):
            assert key.owner == _OWNER.public
            assert key.private_key == _OWNER.invite(key.name).private_key, "another's name"
            parse_addresses(key.peers, argument="the invitation")
    except ConfigError as error:
        assert str(error).isprintable()
        assert base64.b32encode(_SEED[:10]).decode() not in str(error).upper(), "it quotes the key"
        return False
    return key is not None


def _name(text: str) -> None:
    try:
        name = member_name(text)
    except ConfigError as error:
        assert str(error).isprintable()
    else:
        assert name.isprintable() and member_name(name) == name, "two spellings of one name"


def _key_seeds() -> list[bytes]:
    texts = [secret._encode(prefix, _SEED) for prefix in (secret._SHARED, secret._OWNER)]
    texts += map(secret.invitation_text, _INVITATIONS)
    return [*(text.encode() for text in texts), *map(msgspec.msgpack.encode, _INVITATIONS)]


def _signed(data: bytes) -> bool:
    """Gossip, of which only what the keys did sign may be accepted."""
    try:
        gossip = codec.decode(data)
    except Malformed:
        return False
    if not isinstance(gossip, Gossip):
        return False
    verdicts = []
    for card in gossip.members:
        verdicts.append(_US.accepts_card(card))
        assert not verdicts[-1] or _who(card) in map(_who, _CARDS), "a forged card"
        vouched = any((card.certificate, card.key) == (c.certificate, c.key) for c in _CARDS)
        assert _US.accepts_certificate(card.certificate, card.key) == vouched
    for revocation in gossip.revocations:
        verdicts.append(_US.accepts_revocation(revocation))
        assert verdicts[-1] == (revocation in _REVOCATIONS), "a forged revocation"
    return bool(verdicts) and all(verdicts)


def _who(card: Member) -> tuple[object, ...]:
    return card.id, card.key, card.name, card.certificate


def _signed_seeds() -> list[bytes]:
    pairs = zip(_CARDS, _REVOCATIONS, strict=True)
    return [codec.encode(Gossip((card,), revocations=(revoked,))) for card, revoked in pairs]


KEYS = Target(_key, _key_seeds)
CERTIFICATES = Target(_signed, _signed_seeds)

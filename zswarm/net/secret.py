"""A swarm's secret: a passphrase, a shared key, an owner's key or an invitation, and its file."""

from __future__ import annotations

import base64
import codecs
import functools
import hashlib
import logging
import os
import re
import secrets
import unicodedata

import msgspec
import zmq
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from zmq.utils import z85

from zswarm import system
from zswarm.errors import ConfigError
from zswarm.net.invitation import OWNER, Invitation, OwnerKey, is_certified
from zswarm.text import is_quoted, printable, unquoted
from zswarm.wire.base import DECODE_ERRORS

logger = logging.getLogger("zswarm.net")

_FAMILY = "zswarm-key-"
_SHARED = _FAMILY + "v1:"
_OWNER = _FAMILY + "v2:owner:"
_INVITATION = _FAMILY + "v2:member:"
_KEY_BYTES = 32
_CHECKSUM_BYTES = 3
# What a mail program may put into a long line: marks of a reply, and soft line breaks.
_MAIL_MARKS = re.compile(r"[>=\xad\u200b]")
_MAX_FILE_BYTES = 64 * 1024
_BLANK = re.compile(r"\A[\s\ufeff\u200b]+|[\s\ufeff\u200b]+\Z")


class Secret:
    """What `Swarm` derives from a key, a passphrase, or the path of a file that holds one.

    Every member derives the same four CURVE keys, and keeps even the two "public" ones to itself.
    The constructor raises `ConfigError` for a value that is empty or a damaged key.

    Attributes:
        invitation: In a swarm with an owner, the member that this peer runs as.
        owner_key: Set if that member is the owner.
    """

    def __init__(self, value: str | bytes | os.PathLike[str]) -> None:
        if isinstance(value, os.PathLike):
            value = read_key_file(value)
        if not isinstance(value, str | bytes):
            raise ConfigError(f"secret must be a str or bytes, not {type(value).__name__}.")
        if _names_key_file(value):
            raise ConfigError(
                "secret is the name of a key file, which would make a weak passphrase. "
                "Pass it as a pathlib.Path, or to a command as --secret-file."
            )
        key = _key_of(value)
        self.owner_key = key if isinstance(key, OwnerKey) else None
        member = key.invite(OWNER) if isinstance(key, OwnerKey) else key
        self.invitation = member if isinstance(member, Invitation) else None
        root = member.root if isinstance(member, Invitation) else member
        self.server_public, self.server_private = _key_pair(root, b"server")
        self.client_public, self.client_private = _key_pair(root, b"client")

    def __repr__(self) -> str:
        return "Secret(<hidden>)"

    def admits(self, client_key: bytes) -> bool:
        """Whether a dialler's CURVE key shows that it knows the secret."""
        return secrets.compare_digest(client_key, z85.decode(self.client_public))

    def require_owner(self, verb: str) -> OwnerKey:
        """The owner's key, or a `ConfigError` that says who may `verb`."""
        if self.owner_key is not None:
            return self.owner_key
        if self.invitation is not None:
            raise ConfigError(
                f"only the swarm's owner can {verb}, and this key is the invitation of "
                f"'{self.invitation.name}'. Use the key from `zswarm keygen --owner`."
            )
        raise ConfigError(
            f"a shared secret cannot {verb} anyone. Start a swarm with an owner: "
            "`zswarm keygen --owner owner.key`."
        )


def generate_key() -> str:
    """Return a new key for all peers of a swarm to share."""
    return _encode(_SHARED, secrets.token_bytes(_KEY_BYTES))


def generate_owner_key() -> str:
    """Return the key of a new swarm's owner, who invites and revokes its members."""
    return _encode(_OWNER, secrets.token_bytes(_KEY_BYTES))


def invitation_text(invitation: Invitation) -> str:
    return _encode(_INVITATION, msgspec.msgpack.encode(invitation))


def write_key_file(path: str | os.PathLike[str], key: str | None = None) -> None:
    """Write a key, by default a new shared one, to a new file that only this user can read."""
    try:
        fd = system.create_private_file(os.path.expanduser(path))
        with open(fd, "w", encoding="utf-8") as file:
            file.write((key or generate_key()) + "\n")
    except FileExistsError:
        raise ConfigError(
            f"{_shown(path)} exists already, and may be a swarm's only key. "
            "Choose another name, or delete it first."
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot write {_shown(path)}: {error.strerror}.") from None


def read_key_file(path: str | os.PathLike[str]) -> str:
    """Return the key or passphrase in a file, however an editor saved it."""
    if _FAMILY in os.fspath(path).lower() and ":" in os.path.basename(path):
        raise ConfigError("the secret file's name is itself a key; give the path of its file.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read {_shown(path)}: {error.strerror}. Copy it from another member, "
            "or make one for a new swarm with `zswarm keygen`."
        ) from None
    text = _text(data) if len(data) <= _MAX_FILE_BYTES else None
    if text is None:
        raise ConfigError(
            f"{_shown(path)} is not a short UTF-8 or UTF-16 text. Make one with `zswarm keygen`."
        )
    text = _tidy(text)
    _parse(text, _shown(path))
    return text


def _names_key_file(value: str | bytes) -> bool:
    try:
        path = os.path.expanduser(unquoted(os.fsdecode(value)))
        return os.path.isfile(path) and _FAMILY in read_key_file(path).lower()
    except ValueError:  # a ConfigError too
        return False


def _shown(path: str | os.PathLike[str]) -> str:
    return f"the secret file '{printable(os.fspath(path))}'"


def _text(data: bytes) -> str | None:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeError:
        return None
    return None if "\0" in text else text


def _tidy(text: str) -> str:
    """Remove what editors add, so that copies of one secret stay equal."""
    lines = (_BLANK.sub("", line) for line in unicodedata.normalize("NFC", text).splitlines())
    return "\n".join(line for line in lines if line)


def _key_of(value: str | bytes) -> bytes | OwnerKey | Invitation:
    """For a shared key or a passphrase, the 32 bytes that all CURVE keys derive from."""
    if isinstance(value, bytes):
        text = _text(value)
        if text is None:
            return _stretch(value)
        value = text
    text = _tidy(value)
    if key := _parse(text, "secret"):
        return key
    # Removing them would shut this peer out of a swarm whose passphrase has always had them.
    if is_quoted(text):
        logger.warning(
            "the passphrase begins and ends with quotes, which count as part of it. If an env file "
            "has left them there, remove them, on every peer that has them."
        )
    return _stretch(text.encode(errors="surrogatepass"))


def _parse(text: str, what: str) -> bytes | OwnerKey | Invitation | None:
    """What a generated key holds, or None for a passphrase. Errors never quote the text."""
    if not text:
        raise ConfigError(f"{what} is empty. Give a passphrase, or a key from `zswarm keygen`.")
    if not unquoted(text):
        raise ConfigError(
            f'{what} is only a pair of quotes, as an env file leaves them in ZSWARM_SECRET="". '
            "Remove them, or give a key from `zswarm keygen`."
        )
    key = "".join(unquoted(text).split()).strip("'\"").lower()
    if _FAMILY not in key:
        # As a passphrase, a mangled invitation would found a swarm of its own, without a word.
        if _has_lost_prefix(_MAIL_MARKS.sub("", key)):
            raise ConfigError(
                f"{what} is a zswarm key whose beginning is missing or changed. Copy it again, "
                f"whole, from '{_FAMILY}' on."
            )
        return None
    key = _MAIL_MARKS.sub("", key)
    if not key.startswith(_FAMILY) or key.count(_FAMILY) > 1:
        raise ConfigError(f"{what} holds other text beside a zswarm key. Keep one key alone.")
    if re.match(_FAMILY + r"v(?![12]:)[0-9]+:", key):
        raise ConfigError(f"{what} is a key in a newer format. Upgrade zswarm.")
    kind, _, letters = key.rpartition(":")
    try:
        return _decode(kind + ":", *_body_and_checksum(letters))
    except (ValueError, *DECODE_ERRORS):
        noun = "invitation" if key.startswith(_INVITATION) else "key"
        raise ConfigError(
            f"{what} is a zswarm {noun} that was truncated or mistyped. Copy it again, whole."
        ) from None


def _has_lost_prefix(key: str) -> bool:
    """Whether the text ends as an owner's key or an invitation does: with their checksum."""
    try:
        body, checksum = _body_and_checksum(key.rpartition(":")[2])
    except ValueError:
        return False
    return len(body) >= _KEY_BYTES and checksum in (
        _checksum(_OWNER, body),
        _checksum(_INVITATION, body),
    )


def _body_and_checksum(letters: str) -> tuple[bytes, bytes]:
    data = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)
    return data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]


def _encode(prefix: str, body: bytes) -> str:
    return prefix + base64.b32encode(body + _checksum(prefix, body)).decode().lower().rstrip("=")


def _decode(prefix: str, body: bytes, checksum: bytes) -> bytes | OwnerKey | Invitation:
    if checksum != _checksum(prefix, body):
        raise ValueError("a wrong checksum")
    if prefix == _INVITATION:
        invitation = msgspec.msgpack.decode(body, type=Invitation)
        if is_certified(invitation.owner, invitation.certify(b""), b""):
            return invitation
    elif prefix in (_SHARED, _OWNER) and len(body) == _KEY_BYTES:
        return body if prefix == _SHARED else OwnerKey(body)
    raise ValueError("no key of its kind")


def _checksum(prefix: str, body: bytes) -> bytes:
    covered = body if prefix == _SHARED else prefix.encode() + body
    return hashlib.sha256(covered).digest()[:_CHECKSUM_BYTES]


@functools.lru_cache(maxsize=16)
def _stretch(passphrase: bytes) -> bytes:
    # Members share nothing but the passphrase, so the salt has to be a constant.
    return Scrypt(b"zswarm passphrase v1", _KEY_BYTES, n=2**16, r=8, p=1).derive(passphrase)


def _key_pair(root: bytes, side: bytes) -> tuple[bytes, bytes]:
    digest = hashlib.blake2b(side, key=root, digest_size=32, person=b"zswarm curve").digest()
    private: bytes = z85.encode(digest)
    return zmq.curve_public(private), private

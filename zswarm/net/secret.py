"""A swarm's secret: a generated key or a passphrase, and the file that holds it."""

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

import zmq
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from zmq.utils import z85

from zswarm import system
from zswarm.errors import ConfigError
from zswarm.text import is_quoted, printable, unquoted

logger = logging.getLogger("zswarm.net")

_FAMILY = "zswarm-key-"
_PREFIX = _FAMILY + "v1:"
_KEY_BYTES = 32
_MAX_FILE_BYTES = 64 * 1024
_BLANK = re.compile(r"\A[\s\ufeff\u200b]+|[\s\ufeff\u200b]+\Z")


class Secret:
    """The CURVE keys of a swarm, which `Swarm` derives from a generated key or a passphrase.

    Every member derives the same four keys, and keeps even the two "public" ones to itself. The
    constructor raises `ConfigError` for a value that is empty or a damaged key.
    """

    def __init__(self, value: str | bytes) -> None:
        if not isinstance(value, str | bytes):
            raise ConfigError(f"secret must be a str or bytes, not {type(value).__name__}.")
        if _names_key_file(value):
            raise ConfigError(
                "secret is the name of a key file, which would make a weak passphrase. "
                "Pass it as a pathlib.Path, or to a command as --secret-file."
            )
        root = _root(value)
        self.server_public, self.server_private = _key_pair(root, b"server")
        self.client_public, self.client_private = _key_pair(root, b"client")

    def __repr__(self) -> str:
        return "Secret(<hidden>)"

    def admits(self, client_key: bytes) -> bool:
        """Whether a dialler's CURVE key shows that it knows the secret."""
        return secrets.compare_digest(client_key, z85.decode(self.client_public))


def generate_key() -> str:
    key = secrets.token_bytes(_KEY_BYTES)
    return _PREFIX + base64.b32encode(key + _checksum(key)).decode().lower()


def write_key_file(path: str | os.PathLike[str]) -> None:
    """Write a new key to a new file that only its owner can read."""
    try:
        fd = system.create_private_file(os.path.expanduser(path))
        with open(fd, "w", encoding="ascii") as file:
            file.write(generate_key() + "\n")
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


def _root(value: str | bytes) -> bytes:
    """The 32 bytes that all CURVE keys derive from."""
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


def _parse(text: str, what: str) -> bytes | None:
    """The bytes of a generated key, or None for a passphrase. Errors never quote the text."""
    if not text:
        raise ConfigError(f"{what} is empty. Give a passphrase, or a key from `zswarm keygen`.")
    if not unquoted(text):
        raise ConfigError(
            f'{what} is only a pair of quotes, as an env file leaves them in ZSWARM_SECRET="". '
            "Remove them, or give a key from `zswarm keygen`."
        )
    key = "".join(unquoted(text).split()).strip("'\"").lower()
    if _FAMILY not in key:
        return None
    if not key.startswith(_FAMILY) or key.count(_FAMILY) > 1:
        raise ConfigError(f"{what} holds other text beside a zswarm key. Keep one key alone.")
    if re.match(_FAMILY + r"v(?!1:)[0-9]+:", key):
        raise ConfigError(f"{what} is a key in a newer format. Upgrade zswarm.")
    try:
        data = base64.b32decode(key.removeprefix(_PREFIX), casefold=True)
    except ValueError:
        data = b""
    if data[_KEY_BYTES:] != _checksum(data[:_KEY_BYTES]):
        raise ConfigError(
            f"{what} is a zswarm key that was truncated or mistyped. Copy it again, whole."
        )
    return data[:_KEY_BYTES]


def _checksum(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:3]


@functools.lru_cache(maxsize=16)
def _stretch(passphrase: bytes) -> bytes:
    # Members share nothing but the passphrase, so the salt has to be a constant.
    return Scrypt(b"zswarm passphrase v1", _KEY_BYTES, n=2**16, r=8, p=1).derive(passphrase)


def _key_pair(root: bytes, side: bytes) -> tuple[bytes, bytes]:
    digest = hashlib.blake2b(side, key=root, digest_size=32, person=b"zswarm curve").digest()
    private: bytes = z85.encode(digest)
    return zmq.curve_public(private), private

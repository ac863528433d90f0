"""What a machine remembers of a swarm with an owner: who was revoked, and whom it has invited.

Each swarm has a folder, named after its owner's public key, under `ZSWARM_STATE_DIR` or else the
user's state folder. Each fact is a JSON file of its own, which never changes. So the peers of one
machine can share the folder without a lock.
"""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Literal

import msgspec
import platformdirs

from zswarm.net.invitation import is_signed_by
from zswarm.text import printable, unquoted
from zswarm.wire.member import MemberName, Revocation

logger = logging.getLogger("zswarm")

_Kind = Literal["invited", "revoked"]


class _Entry(msgspec.Struct):
    format: Literal[1]
    member: MemberName
    signature: bytes = b""  # the owner's, of a revocation


class MemberFiles:
    """One swarm's folder. The methods that add to it raise `OSError`."""

    def __init__(self, owner: bytes) -> None:
        self._owner = owner
        base = unquoted(os.environ.get("ZSWARM_STATE_DIR", "")) or platformdirs.user_state_dir(
            "zswarm", appauthor=False
        )
        self.folder = Path(os.path.expanduser(base), _file_name(owner))

    def invited(self) -> list[str]:
        return sorted(entry.member for entry in self._read("invited"))

    def revocations(self) -> list[Revocation]:
        return [Revocation(entry.member, entry.signature) for entry in self._read("revoked")]

    def add_invited(self, name: str) -> None:
        self._write("invited", _Entry(1, name))

    def add_revocation(self, revocation: Revocation) -> None:
        self._write("revoked", _Entry(1, revocation.member, revocation.signature))

    def _read(self, kind: _Kind) -> list[_Entry]:
        entries = []
        for path in sorted(self.folder.glob(f"*.{kind}")):
            try:
                entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
                revocation = Revocation(entry.member, entry.signature)
                if kind == "revoked" and not is_signed_by(self._owner, revocation):
                    raise ValueError("the owner has not signed it")
            except (OSError, ValueError, msgspec.DecodeError) as error:
                logger.warning(
                    "ignoring %s, which is damaged or from a later release (%s). Other peers "
                    "repeat every revocation that they know.",
                    printable(str(path)),
                    printable(str(error)),
                )
            else:
                entries.append(entry)
        return entries

    def _write(self, kind: _Kind, entry: _Entry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(msgspec.json.encode(entry))
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.folder / f"{_file_name(entry.member.encode())}.{kind}")


def _file_name(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:24]

"""Makes, writes and reads the keys that `Swarm(secret=...)` takes, as the commands do.

A swarm has either one key that all share, or an owner's key and an invitation for each member.
Each function that takes a key takes its text, or the `pathlib.Path` of its file.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zswarm.errors import ConfigError
from zswarm.net.invitation import member_name
from zswarm.net.member_files import MemberFiles
from zswarm.net.secret import (
    Secret,
    generate_key,
    generate_owner_key,
    invitation_text,
    read_key_file,
    write_key_file,
)
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.address import parse_addresses

__all__ = [
    "KeyInfo",
    "describe_key",
    "generate_key",
    "generate_owner_key",
    "invite",
    "member_name",
    "read_key_file",
    "revoke",
    "write_key_file",
]

_Key = str | os.PathLike[str]


@dataclass(frozen=True)
class KeyInfo:
    """What a key is, and what this machine remembers of its swarm.

    Attributes:
        kind: "shared" for a shared key or a passphrase, "owner", or "member" for an invitation.
        member: The name that its peers run under. None for a shared key.
        peers: The addresses in an invitation.
        invited: The names that were invited on this machine, whether or not they are revoked.
        revoked: The revoked names that this machine has heard of.
    """

    kind: Literal["shared", "owner", "member"]
    member: str | None = None
    peers: tuple[str, ...] = ()
    invited: tuple[str, ...] = ()
    revoked: tuple[str, ...] = ()


def describe_key(key: _Key) -> KeyInfo:
    """Raises `ConfigError` if the key is damaged."""
    secret = Secret(key)
    if (invitation := secret.invitation) is None:
        return KeyInfo("shared")
    files = MemberFiles(invitation.owner)
    return KeyInfo(
        "member" if secret.owner_key is None else "owner",
        invitation.name,
        invitation.peers,
        tuple(files.invited()),
        tuple(sorted(revocation.member for revocation in files.revocations())),
    )


def invite(
    owner_key: _Key, name: str, peers: str | Iterable[str] = (), path: str | Path | None = None
) -> str:
    """Return an invitation, and note its name on this machine. This sends nothing.

    Args:
        owner_key: From `generate_owner_key`.
        name: The member's, which is taken in lower case. A name that was invited before gives
            another copy of the same membership.
        peers: Addresses that serve the member as initial peers when it gives none.
        path: A new file to write it to as well.

    Raises:
        ConfigError: The key is not an owner's, the name is invalid or revoked, or the file exists.
    """
    owner, name = Secret(owner_key).require_owner("invite"), member_name(name)
    addresses = tuple(map(str, parse_addresses(peers, argument="peers")))
    if len(addresses) > limits.MAX_DIAL_ADDRESSES:
        raise ConfigError(f"an invitation holds at most {limits.MAX_DIAL_ADDRESSES} addresses.")
    files = MemberFiles(owner.public)
    if owner.revoke(name) in files.revocations():
        raise ConfigError(f"'{name}' is revoked, which is for good. Invite another name.")
    text = invitation_text(owner.invite(name, addresses))
    if path is not None:
        write_key_file(path, text)
    try:
        files.add_invited(name)
    except OSError as error:
        if path is not None:  # or the next try would find that the file exists
            os.unlink(os.path.expanduser(path))
        raise _cannot_note(files, error) from None
    return text


def revoke(owner_key: _Key, name: str) -> None:
    """Note on this machine that a member is revoked. This sends nothing.

    The next peer that starts on this machine tells the swarm. `Swarm.revoke` does so at once.

    Raises:
        ConfigError: The key is not an owner's, or the name is invalid.
    """
    owner = Secret(owner_key).require_owner("revoke")
    revocation, files = owner.revoke(member_name(name)), MemberFiles(owner.public)
    try:
        files.add_revocation(revocation)
    except OSError as error:
        raise _cannot_note(files, error) from None


def _cannot_note(files: MemberFiles, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot write to {printable(str(files.folder))}: {error.strerror}. "
        "Set ZSWARM_STATE_DIR to a folder in which to keep the list of members."
    )

"""Carries out what follows from a revocation: keeps it on disk, and stops a peer that it names."""

from __future__ import annotations

import functools
import logging
import time

from zswarm.errors import AuthError, ZswarmError, ZswarmTimeout
from zswarm.net.member_files import MemberFiles
from zswarm.protocol import overlay
from zswarm.protocol.membership import MemberRevoked
from zswarm.runtime.engine import Engine
from zswarm.runtime.rpc import REVOKED_TOPIC, RpcService
from zswarm.text import printable
from zswarm.wire.link import RevocationFound
from zswarm.wire.member import Revocation

logger = logging.getLogger("zswarm")

_ASK_SECONDS = 2.0
_PAUSE_SECONDS = 0.05


class RevocationService:
    """One for each swarm that has an owner. `Swarm` calls `load` before it joins."""

    _files: MemberFiles

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rpc = engine.service(RpcService)
        self._stored: set[str] = set()
        self._rpc.handlers[REVOKED_TOPIC] = self._has_revoked
        engine.on(MemberRevoked, self._on_revoked)

    def stop(self, error: BaseException) -> None:
        """Nothing to do: `revoke` waits in `RpcService`, which fails it."""

    def load(self, owner: bytes) -> None:
        """Hand the machines what earlier peers on this machine have learnt.

        Call it before the I/O thread starts, so that no greeting ends first.
        """
        self._files = MemberFiles(owner)
        for revocation in self._files.revocations():
            self._stored.add(revocation.member)
            self._engine.post(RevocationFound(revocation))

    def revoke(self, revocation: Revocation, timeout: float) -> None:
        """Spread a revocation, and wait until another peer has it. That one tells the rest."""
        deadline = time.monotonic() + timeout
        self._store(revocation)
        self._engine.post(RevocationFound(revocation))
        while neighbours := self._engine.query(lambda peer: overlay.neighbours(peer.view)):
            for peer in neighbours:
                if (left := deadline - time.monotonic()) <= 0:
                    raise ZswarmTimeout(
                        f"no peer confirmed the revocation within {timeout:g} s. This peer goes on "
                        "spreading it while it runs; check the links with `zswarm doctor`."
                    )
                try:
                    seconds = min(left, _ASK_SECONDS)
                    if self._rpc.request(peer, REVOKED_TOPIC, revocation.member, seconds) is True:
                        return
                except ZswarmError:
                    self._engine.check()
            time.sleep(_PAUSE_SECONDS)

    def _has_revoked(self, sender: str, member: object) -> bool:
        return isinstance(member, str) and member in self._engine.peer.view.revoked

    def _on_revoked(self, action: MemberRevoked) -> None:
        revocation, name = action.revocation, printable(action.revocation.member)
        if revocation.member == self._engine.peer.view.me.member:
            # This ends the I/O thread, and every call on the swarm then raises it.
            raise AuthError(
                f"the swarm's owner has revoked the invitation of '{name}', which this peer uses. "
                "Ask the owner for a new one."
            )
        if revocation.member not in self._stored:
            logger.info("the swarm's owner has revoked '%s'", name)
            self._engine.spawn(functools.partial(self._store, revocation))

    def _store(self, revocation: Revocation) -> None:
        try:
            self._files.add_revocation(revocation)
            self._stored.add(revocation.member)
        except OSError as error:
            logger.warning(
                "cannot note in %s that '%s' is revoked (%s), so after a restart this machine "
                "relies on other peers to know it. Set ZSWARM_STATE_DIR to a folder that lasts.",
                printable(str(self._files.folder)),
                printable(revocation.member),
                error.strerror,
            )

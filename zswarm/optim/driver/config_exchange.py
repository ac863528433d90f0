"""Tells other peers this one's model and settings, and names how theirs differ."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import msgspec

from zswarm.errors import SchemaMismatchError, ZswarmError
from zswarm.optim.state.run_config import RunConfig
from zswarm.wire import limits, training

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

_ASK_TIMEOUT = 3.0


def ask_config(swarm: Swarm, peer: str, run_id: str) -> training.ConfigSections:
    """That peer's model and settings, or no sections if it does not tell. Blocks."""
    try:
        answer = swarm.request(peer, training.config_topic(run_id), None, timeout=_ASK_TIMEOUT)
    except ZswarmError:
        answer = None
    return training.decode_config(answer)


class ConfigExchange:
    def __init__(self, swarm: Swarm, run_id: str, config: RunConfig) -> None:
        self._swarm, self._run_id, self._config = swarm, run_id, config
        self._topic = training.config_topic(run_id)
        swarm.on(self._topic, lambda sender, value: training.encode(config.sections))

    def difference(self, peer: str) -> str:
        """Asks that peer, so it blocks."""
        theirs = ask_config(self._swarm, peer, self._run_id)
        found = training.config_difference(self._config.sections, theirs)
        return found + self._config.advice(theirs) if found else "it did not say how"

    def refusal(self, peer: str) -> SchemaMismatchError:
        """The error for this peer, which has to yield to that one."""
        swarm = self._swarm
        error = SchemaMismatchError(
            f"this peer does not fit the run '{self._run_id}' as {swarm.label(peer)} has it: "
            f"{self.difference(peer)}.\n"
            "Use the same model and settings on all peers, or another run_id."
        )
        # This peer is about to exit, and `zswarm status` should still be able to say why.
        reason = str(error)[: limits.MAX_TEXT]
        note = msgspec.to_builtins(
            training.MismatchNote(swarm.peer_id, swarm.name, self._run_id, reason)
        )
        with contextlib.suppress(ZswarmError):
            swarm.store(training.MISMATCH_KEY, note, training.MISMATCH_TTL, swarm.peer_id)
        return error

    def close(self) -> None:
        self._swarm.on(self._topic, None)

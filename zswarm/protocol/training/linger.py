"""Keeps a peer of a finished run in close() while another peer still lacks the final model.

    waiting --(nobody lacks it any more, or the time is up)--> over

It needs only the others' records, so each rank of an FSDP job can run one for its own shard.
"""

from __future__ import annotations

from collections.abc import Collection

from zswarm.protocol.training.config_mismatch import matches
from zswarm.protocol.training.deadline import DEFAULT_TIMEOUT
from zswarm.protocol.training.roster import Peers
from zswarm.wire.training import History, Phase

LINGER = 60.0  # for a peer that has yet to ask, as during an evaluation


class Linger:
    """Args:
    config, frozen: This peer's digests, as in `PeerProgress`.
    seconds: Bounds the wait. None: `LINGER`, and up to `DEFAULT_TIMEOUT` during a download.
    """

    def __init__(
        self, final: History, config: str, frozen: str, seconds: float | None, now: float
    ) -> None:
        self._final, self._config, self._frozen = final, config, frozen
        self._ends = now + (LINGER if seconds is None else seconds)
        self._download_ends = now + (DEFAULT_TIMEOUT if seconds is None else seconds)

    def lacking(self, others: Peers) -> list[str]:
        """The peers without the final model. One that has the last round in its backlog has it."""
        final = self._final
        return sorted(
            name
            for name, peer in others.items()
            if peer.phase is not Phase.LEFT
            and not 0 < peer.max_steps <= peer.tip.step < final.step  # it has ended earlier
            and (peer.phase is Phase.FOLLOWING or matches(self._config, self._frozen, peer))
            and (
                peer.tip.order < final.order
                or (peer.phase is Phase.CATCHING_UP and peer.tip.head == final.head)
            )
        )

    def is_over(self, others: Peers, now: float, served: Collection[str] = ()) -> bool:
        """`served` are downloading from this peer, which a keeper's record does not show."""
        lacking = self.lacking(others)
        downloading = any(others[n].phase is Phase.CATCHING_UP or n in served for n in lacking)
        return not lacking or now >= (self._download_ends if downloading else self._ends)

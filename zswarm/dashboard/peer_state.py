"""What the dashboard knows of one peer."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from zswarm.dashboard.parse import AveragerState, PeerReport
from zswarm.swarm import PeerInfo
from zswarm.text import printable
from zswarm.wire.training import TrainingStatus


@dataclass
class PeerState:
    """A peer's entry in the member list, its latest report, and its optimizers' records.

    With neither `report` nor `error`, the peer has not been asked yet.
    """

    info: PeerInfo
    report: PeerReport | None = None
    age: float = 0.0  # of the report
    error: str = ""  # why there is none
    training: list[TrainingStatus] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.info.peer_id

    @property
    def name(self) -> str:
        return printable(self.info.name, 60) or self.id[:8]

    @property
    def averagers(self) -> list[AveragerState]:
        """Its averagers, without helpers, for which a long wait is normal."""
        helping = {offer.prefix for offer in self.info.offers if offer.helper}
        averagers = self.report.averagers if self.report else ()
        return [averager for averager in averagers if averager.prefix not in helping]


def list_names(peers: Collection[PeerState], most: int = 4) -> str:
    """The peers' names for a sentence, such as "a, b, c, d and 3 more"."""
    names = sorted(peer.name for peer in peers)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def quoted(prefix: str) -> str:
    return f"'{printable(prefix, 80)}'"

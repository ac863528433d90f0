"""What the dashboard knows of one peer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from zswarm.dashboard.parse import AveragerState, PeerReport, TrainerRecord
from zswarm.swarm import PeerInfo
from zswarm.text import printable


@dataclass
class PeerState:
    """A peer's entry in the member list, its latest report, and its optimizers' records.

    With neither `report` nor `error`, the peer has not been asked yet.
    """

    info: PeerInfo
    report: PeerReport | None = None
    age: float = 0.0  # of the report
    error: str = ""  # why there is none
    training: list[TrainerRecord] = field(default_factory=list)
    # What a peer without such a record does for a run, if anything, and that run's id.
    duty: tuple[Literal["rank", "following", "keeping", "finished"], str] | None = None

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
